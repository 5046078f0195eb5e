"""Refuses at the first step an optimizer whose state no checkpoint could hold."""

import contextlib
import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from bucketred import _compat
from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._reducer.reducer import Reducer
from bucketred._shard import traits
from bucketred._shard.extras import Extras, watch_attributes
from bucketred._shard.layout import Constants, FlatLayout
from bucketred._shard.members import Members
from bucketred._shard.optimizer_list import members_of
from bucketred._shard.owned_param import Groups, OwnedParam, ParamTable
from bucketred._shard.unshard import writes
from bucketred._util import serialize

States = dict[Any, Any]  # An optimizer's `state`.

_CALL = "step()"
_NUMBERS_AND_TEXT = (type(None), bool, int, float, str)


class SaveCheck:
    """One optimizer's, for the thread that steps it. Its checks are due on all ranks at once."""

    def __init__(self) -> None:
        self._steps = self._groups = 0  # Of the groups, those that have passed.
        self._stepped: set[int] = set()
        self._is_due, self._has_passed = True, False
        self._classes: set[type] = {*_NUMBERS_AND_TEXT, torch.Tensor, torch.nn.Parameter}

    def is_due(self, stepped: Iterable[object]) -> bool:
        """Call it once a step. State appears in a parameter's first, and an optimizer may add to it
        later, so steps 2, 4, 8 and so on are checked too."""
        self._steps, before = self._steps + 1, len(self._stepped)
        self._stepped.update(map(id, stepped))
        self._is_due |= len(self._stepped) > before or self._steps.bit_count() == 1
        return self._is_due

    def note_passed(self) -> None:
        """Until then, every step is checked."""
        self._is_due, self._has_passed = False, True

    def check(self, value: Any, what: str) -> None:
        """Raises what `save` would. Of each subclass of tensors, only one is tried."""
        if type(value) in self._classes:
            return
        if type(value) in (dict, list, tuple):
            for each in (*value, *value.values()) if isinstance(value, dict) else value:
                self.check(each, what)
            return
        serialize.encode(value, f"No checkpoint can hold this optimizer. {what}")
        if isinstance(value, torch.Tensor):
            self._classes.add(type(value))

    def problem_with(self, groups: Groups) -> Error | None:
        """Ahead of a step."""
        try:
            for number, group in enumerate(groups[self._groups :], self._groups):
                for key in (key for key in group if key != "params"):
                    self.check(group[key], f"The {key!r} of its group {number}")
        except Error as error:
            return error
        self._groups = len(groups)
        return None


class WholeSaveCheck(SaveCheck):
    """For an optimizer that is not sharded, which is saved through its `state_dict`."""

    def __init__(self, optimizer: Optimizer, reducer: Reducer) -> None:
        super().__init__()
        self._optimizer, self._reducer = optimizer, reducer
        unknown = [each for each in members_of(optimizer) if not traits.known(type(each))]
        self._is_known = not unknown
        for each in unknown:
            watch_attributes(each)

    def before_step(self) -> None:
        if self._is_known and len(groups := self._optimizer.param_groups) != self._groups:
            self._reducer.agree(_CALL, problem=self.problem_with(groups))

    def after_step(self) -> None:
        """Collective, while the gradients are there."""
        parameters, problem = parameters_of(self._optimizer), None
        if self._is_known or not self.is_due(p for p in parameters if p.grad is not None):
            return
        try:
            self.check(self._optimizer.state_dict(), "Its state_dict()")
        except Exception as error:
            problem = _of_state_dict(error)
        self._reducer.agree(_CALL, problem=problem)
        self.note_passed()


class ShardedSaveCheck(SaveCheck):
    """Only the state of a vouched optimizer is in doubt, and only a step shows what it is."""

    def __init__(self, table: ParamTable, local: Members, extras: Extras) -> None:
        super().__init__()
        self._table, self._local, self._extras = table, local, extras
        self._is_vouched = any(each.traits.is_vouched for each in local.members)
        self._entries: set[tuple[Any, type]] = set()  # Of this rank's state: keys and classes.
        self._tables = self._versions_in_tables()

    @contextlib.contextmanager
    def watching(self, owned: list[OwnedParam], groups: Groups, states: States) -> Iterator[None]:
        """Collective, around an update. If it refuses a run's first, it also takes that back."""
        if not (self._is_vouched and owned):
            yield
            return
        is_first = not (self._has_passed or any(map(_has_elements, states.values())))
        undo, problem = None, None
        try:
            undo = self._back_up(owned, groups, states) if is_first else None
        except Exception as error:  # Of the class's own `state_dict` or `load_state_dict`.
            problem = _of_state_dict(error)
        if not self._has_passed:
            self._table.reducer.agree(_CALL, problem=problem)
        yield
        entries = {(key, type(state[key])) for state in states.values() for key in state}
        is_due, self._entries = self.is_due(owned) or entries != self._entries, entries
        answers = self._table.reducer.agree(_CALL, [is_due, is_first])
        self._is_due, can_undo = any(due for due, _ in answers), all(can for _, can in answers)
        if not self._is_due:
            return
        try:
            self._check_states(groups, states)
        except Error:
            if undo and can_undo:
                undo()
            raise
        self.note_passed()

    def _back_up(
        self, owned: list[OwnedParam], groups: Groups, states: States
    ) -> Callable[[], None]:
        """On the host."""
        reducer, shards = self._table.reducer, [each.shard for each in owned]
        weights = [shard.weights().to("cpu", copy=True) for shard in shards]
        masters = {e: e.master.to("cpu", copy=True) for e in owned if e.master is not None}
        old_states = {parameter: copy.deepcopy(state) for parameter, state in states.items()}
        old_groups = [dict(group) for group in groups]
        restore_extras = self._extras.prepare(self._extras.describe() if self._extras.exist else {})

        def write(begin: int, end: int) -> None:
            for shard, values in zip(shards[begin:end], weights[begin:end], strict=True):
                FlatLayout().write_weights(shard, values, is_master=True)

        def undo() -> None:
            caches = writes.unshard_caches_of(each.parameter for each in owned)
            with writes.writing(reducer, caches, _CALL), torch.no_grad():
                reducer.update(shards, write)
            for each in owned:
                each.load_master(masters.get(each))
            states.clear()
            states.update(old_states)
            for group, old in zip(groups, old_groups, strict=True):
                group.update(old)
            restore_extras()

        return undo

    def _versions_in_tables(self) -> set[tuple[str, int, int]]:
        """Of the tensors in attributes that are dicts by parameter. Those that no step makes or
        changes, such as masks, are no state."""
        ids = set(map(id, self._table.reducer.parameters().values()))
        vouched = (each.original for each in self._local.members if each.traits.is_vouched)
        return {
            (name, id(tensor), _compat.version_of(tensor))
            for optimizer in vouched
            for name, table in vars(optimizer).items()
            if isinstance(table, dict) and name != "state"
            for key, value in table.items()
            if (key if type(key) is int else id(key)) in ids
            for tensor in compat.tensors_in(value)
            if tensor.numel() > 1 and id(tensor) not in ids
        }

    def _check_states(self, groups: Groups, states: States) -> None:
        reducer, problem = self._table.reducer, None
        names = {parameter: name for name, parameter in reducer.parameters().items()}
        owned = [each for each in self._table.owned.values() if states.get(each.parameter)]
        try:
            for each in owned:
                self.check(states[each.parameter], f"Its state for {names[each.parameter]}")
            if self._extras.exist:
                self.check(self._extras.describe(), "Its state_dict()")
            for name, _, _ in self._versions_in_tables() - self._tables:
                raise Error(
                    "No checkpoint can hold this optimizer. It keeps tensors for its parameters in "
                    f"self.{name}. Keep them in self.state[parameter]."
                )
        except Exception as error:
            problem = _of_state_dict(error)
        constants = constants_of(reducer.agree(_CALL, odd_sizes(owned, states), problem))
        # Of a parameter's other tensors, a checkpoint holds those of its first slice.
        mine: list[list[Any]] = []
        for each in (each for each in owned if not each.is_whole):
            state = states[each.parameter]
            for key in state.keys() - each.region.elementwise(state, constants):
                if tensors := [t for t in compat.tensors_in(state[key]) if t.dim()]:
                    data = serialize.encode([t.to("cpu", copy=True) for t in tensors], "The state")
                    shapes = sorted({str(tensor.shape) for tensor in tensors})
                    mine.append([str(key), f"group {each.group}", shapes])
                    mine.append([str(key), names[each.parameter], zlib.crc32(data)])
        seen: dict[tuple[str, str], Any] = {}
        for key, where, form in itertools.chain(*reducer.agree(_CALL, mine)):
            if seen.setdefault((key, where), form) != form:
                raise Error(
                    f"No checkpoint can hold this optimizer. Its {key!r} for {where} differs from "
                    "slice to slice, and is no tensor with one element for each of the slice's. "
                    "Pass per_tensor=True in place of elementwise=True."
                )


def odd_sizes(owned: Iterable[OwnedParam], states: States) -> list[tuple[str, int]]:
    """The keys and lengths of the vectors in the state of slices that have another length."""
    found = {
        (key, len(value))
        for each in owned
        if not each.is_whole
        for key, value in states.get(each.parameter, {}).items()
        if isinstance(key, str) and isinstance(value, torch.Tensor) and value.dim() == 1
        if len(value) != each.region.numel
    }
    return sorted(found)


def constants_of(by_rank: list[Any]) -> Constants:
    """From each rank's `odd_sizes`."""
    return {(key, size) for each in by_rank for key, size in each}


def _of_state_dict(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    return Error(f"No checkpoint can hold this optimizer. Its state_dict(): {error!r}")


def _has_elements(value: Any) -> bool:
    return any(tensor.numel() > 1 for tensor in compat.tensors_in(value))
