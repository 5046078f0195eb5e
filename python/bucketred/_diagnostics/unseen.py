"""Watches for an optimizer's step on gradients that no round has seen.

Those that were assigned by hand are compared between the ranks, and raise if they differ. A step on
those of a local backward, or in a hook, gets one warning: local SGD does that on purpose.

[Note: watched gradients]
A pass over all parameters would be a large part of the step of a model of tiny tensors. So a round
notes the gradients of only a few, and the next round moves on to others. A step compares those, and
reads two flags. Only for a suspect step are the optimizer's parameters and their values inspected.
An optimizer that keeps passing inspections of one kind gets them ever more rarely. Each kind has
its own backoff: a harmless edit in every step must not hide one step after `no_sync()`. The ranks
must compare at the same steps, so all watch the same gradients, and count anew after a regroup.

The references to those gradients are weak, because a gradient that is kept loses its bucket.
"""

import functools
import os
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from bucketred import _compat
from bucketred._comm.foreign import is_capturing
from bucketred._diagnostics.assigned import StoreBarrier
from bucketred._reducer.listener import Listener
from bucketred._reducer.optimizer_steps import clock, parameters_of, steps_of
from bucketred._reducer.reducer import Reducer

_LONGEST_PAUSE = 250  # So that the period is prime, and no periodic fault always escapes.

_LOCAL = (
    "It is left from a backward that stayed local: one inside no_sync(), or of a forward inside "
    "it. Run the last forward and backward of a step outside no_sync(), or call model.reduce() on "
    "every rank before the step."
)
_BY_HAND = (
    "It was assigned to .grad by hand. Unless it is the same on all ranks already, call "
    "model.reduce() on every rank between the assignment and the step."
)
_IN_A_HOOK = (
    "The step runs in a hook during backward, before the mean exists. Step after backward() has "
    "returned, or use torch's _apply_optimizer_in_backward, whose steps bucketred runs on the mean."
)

# A parameter, its gradient, and that gradient's version.
_Watched = tuple[torch.Tensor, "weakref.ref[torch.Tensor] | None", int]


@dataclass
class _Backoff:
    """When one kind of inspection is due for one optimizer."""

    clean: int = 0
    pause: int = 0

    def is_due(self) -> bool:
        self.pause -= 1
        return self.pause < 0

    def note_clean(self) -> None:
        self.clean += 1
        self.pause = min(self.clean**2 // 16, _LONGEST_PAUSE)


@dataclass
class _Record:
    """What is known of one optimizer."""

    alive: "weakref.ref[Optimizer]"
    kind: str  # The name of its class.
    groups: int = -1
    ids: frozenset[int] = frozenset()  # Of its parameters.
    stepped: dict[str, torch.Tensor] | None = None  # Those of them that the wrapper reduces.
    compared_after: int = -1  # The last round after which it stepped twice, and all ranks compared.
    no_syncs: int = 0  # The `no_sync()` contexts that had ended before its last suspect step.
    backoffs: dict[object, _Backoff] = field(default_factory=lambda: defaultdict(_Backoff))


class UnseenGradients(Listener):
    """One wrapper's. It is off for a sharded one, whose step reduces what is left by itself."""

    def __init__(self) -> None:
        self._is_on = self._has_warned = self._raises = False
        self._barrier = StoreBarrier()
        self._named: list[tuple[str, torch.Tensor]] = []
        self._parameters: list[torch.Tensor] = []
        self._watched: dict[int, _Watched] = {}
        # Of the watched gradients, as `no_sync()` began. None if it was not used since the round.
        self._versions: dict[int, int] | None = None
        self._records: dict[int, _Record] = {}
        self._after_no_sync: dict[int, _Watched] = {}  # As the last `no_sync()` ended.
        self._rounds = self._rounds_of_roster = self._no_syncs = 0  # A sync of values is a round.
        self._round_at = 0  # By the clock of optimizer steps.
        self._suspect_steps = 0  # Since the last round.
        self._finished_backward: int | None = None
        self._is_in_comm_hook = False

    def on_connect(self, reducer: Reducer) -> None:
        """The gradients that are there count as seen: `attach` keeps those of a stock wrapper."""
        self._is_on = reducer.process_group.size() > 1 and not reducer.settings.stage
        self._raises = bool(reducer.shared_settings["check_drift"])
        self.on_roster_change(reducer)
        self._watched = _watch(self._parameters)

    def on_roster_change(self, reducer: Reducer) -> None:
        if not self._is_on:
            return
        self._named = list(reducer.tensors.replicated.items())
        self._parameters = [parameter for _, parameter in sorted(self._named)]
        self._rounds_of_roster = 0
        for record in list(self._records.values()):
            record.stepped, record.compared_after = None, -1
            record.backoffs.clear()

    def on_no_sync_change(self, reducer: Reducer) -> None:
        if not reducer.no_sync:
            self._after_no_sync = _watch(each[0] for each in self._watched.values())
            self._no_syncs += 1
        elif self._versions is None:
            self._versions = self._current_versions()

    def _current_versions(self) -> dict[int, int]:
        gradients = ((key, p.grad) for key, (p, _, _) in self._watched.items())
        return {key: -1 if each is None else _compat.version_of(each) for key, each in gradients}

    def on_comm_hook_begin(self, reducer: Reducer) -> None:
        """The hook may step an optimizer itself."""
        self._is_in_comm_hook = True

    def on_values_synced(self, reducer: Reducer) -> None:
        """The end of `join()` is about to put older gradients back."""
        self._watched, self._suspect_steps = {}, 0
        self._rounds, self._round_at = self._rounds + 1, next(clock)

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        if not self._is_on:
            return
        self._watched = _watch(_window(self._parameters, self._rounds_of_roster))
        self._rounds, self._round_at = self._rounds + 1, next(clock)
        self._rounds_of_roster += 1
        self._finished_backward = _compat.running_backward()
        self._suspect_steps, self._versions, self._is_in_comm_hook = 0, None, False
        if reducer.no_sync:
            self.on_no_sync_change(reducer)

    def on_step_begin(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        if not has_closure:
            self._check(reducer, optimizer, is_over=False)

    def on_step_end(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:  # It has made its gradients inside the step.
            self._check(reducer, optimizer, is_over=True)

    def _check(self, reducer: Reducer, optimizer: Optimizer, is_over: bool) -> None:
        if not (self._is_on and reducer.is_connected) or self._is_in_comm_hook:
            return
        record, watched, steps = self._record_of(optimizer), self._watched, steps_of(optimizer)
        checked_at = steps.previous_at if is_over else steps.finished_at
        if not steps.has_closure:  # The latest step was checked as it began, and may hold a round.
            checked_at = min(checked_at, steps.began_at)
        follows_round = self._rounds > 0 and checked_at < self._round_at
        replaced = []
        for key in watched if len(watched) < len(record.ids) else record.ids:
            if key not in watched or key not in record.ids:
                continue
            parameter, noted, _ = watched[key]
            gradient = parameter.grad
            if gradient is not None and (noted is None or noted() is not gradient):
                replaced.append(parameter)
        is_early = _compat.running_backward() not in (None, self._finished_backward)
        if follows_round and not (replaced or is_early) and self._versions is None:
            return
        # A nested optimizer may hold another part of the parameters on each rank.
        if reducer.group.is_inherited or is_capturing() or _compat.is_in_nested_step():
            return

        if is_early:
            early = self._stepped(record).values()
            unseen = (p for p in early if not _compat.has_optimizer_in_backward(p))
            self._warn(reducer, record, unseen, _IN_A_HOOK)
        elif local := self._local(reducer, record, replaced, follows_round):
            self._warn(reducer, record, local, _LOCAL)
        elif replaced or not follows_round:
            self._check_assigned(reducer, record, replaced, follows_round)
        watched.update(_watch(replaced))
        record.no_syncs = self._no_syncs

    def _record_of(self, optimizer: Optimizer) -> _Record:
        key, records = id(optimizer), self._records
        if (record := records.get(key)) is None:
            alive = weakref.ref(optimizer, lambda _: records.pop(key))
            record = records[key] = _Record(alive, type(optimizer).__name__)
        if record.groups != len(groups := getattr(optimizer, "param_groups", ())):
            record.groups, record.stepped = len(groups), None
            record.ids = frozenset(map(id, parameters_of(optimizer)))
        return record

    def _stepped(self, record: _Record) -> dict[str, torch.Tensor]:
        if record.stepped is None:
            record.stepped = {name: p for name, p in self._named if id(p) in record.ids}
        return record.stepped

    def _local(
        self, reducer: Reducer, record: _Record, replaced: list[torch.Tensor], follows_round: bool
    ) -> Collection[torch.Tensor]:
        """The optimizer's parameters that a local backward may have reached."""
        if self._versions is None or not reducer.group.native.is_accumulating():
            return []
        stepped, others = self._stepped(record).values(), self._parameters
        if not follows_round or all(p.grad is None for p in others if id(p) not in record.ids):
            return stepped
        changes = self._versions.items() - self._current_versions().items()
        moved = {key for key, _ in changes} | set(map(id, replaced))
        return [p for p in stepped if id(p) in moved]

    def _check_assigned(
        self, reducer: Reducer, record: _Record, replaced: list[torch.Tensor], follows_round: bool
    ) -> None:
        """Collective if all ranks are here. Without a round before it, any gradient is suspect."""
        if not (stepped := self._stepped(record)):
            return
        suspects = replaced if follows_round else stepped.values()
        self._suspect_steps += 1
        step = self._rounds, self._suspect_steps
        if reducer.no_sync or self._were_assigned_in_no_sync(record) or not self._raises:
            return self._warn(reducer, record, self._changed(suspects), _BY_HAND)
        if reducer.group.join_sync.is_open:
            # A rank that has joined does not come, and would hang if another raised alone.
            is_suspect = not (follows_round or self._is_harmless(suspects))
            if not (is_suspect and self._barrier.should_exchange(reducer, step, lambda: True)):
                return self._warn(reducer, record, self._changed(suspects), _BY_HAND)
            return self._compare(reducer, record)

        # A loop without rounds has nothing else to guard it, so each of its steps is compared.
        is_roundless = not follows_round and record.compared_after == self._rounds
        backoff = record.backoffs[follows_round]
        if not is_roundless:
            if all(p.grad is None for p in suspects) or not backoff.is_due():
                return
            is_harmless = functools.partial(self._is_harmless, suspects)
            if not self._barrier.should_exchange(reducer, step, is_harmless):
                if not follows_round:
                    self._barrier.compare_in_store(reducer, step, record.kind, stepped)
                return self._warn(reducer, record, self._changed(suspects), _BY_HAND)
        if not follows_round:
            record.compared_after = self._rounds
        self._compare(reducer, record)
        if not is_roundless:
            backoff.note_clean()

    def _compare(self, reducer: Reducer, record: _Record) -> None:
        if error := self._barrier.find_difference(reducer, record.kind, self._stepped(record)):
            record.backoffs.clear()
            raise error

    def _were_assigned_in_no_sync(self, record: _Record) -> bool:
        if record.no_syncs == self._no_syncs or self._versions is None:
            return False
        left = [each for key, each in self._after_no_sync.items() if key in record.ids]
        return all(p.grad is None or (noted and noted() is p.grad) for p, noted, _ in left)

    def _changed(self, suspects: Collection[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Leaves out those whose gradient still has the values of the last mean. If some are
        watched, only those are considered."""
        known = [self._watched[id(p)] for p in suspects if id(p) in self._watched]
        if not known:
            yield from suspects
        for parameter, noted, version in known:
            old, new = noted() if noted else None, parameter.grad
            is_kept = old is not None and new is not None and (old is new or _are_equal(old, new))
            if old is None or not is_kept or _compat.version_of(old) != version:
                yield parameter

    def _is_harmless(self, suspects: Collection[torch.Tensor]) -> bool:
        return _first_with_gradient(self._changed(suspects)) is None

    def _warn(
        self, reducer: Reducer, record: _Record, suspects: Iterable[torch.Tensor], cause: str
    ) -> None:
        backoff = record.backoffs[cause]
        if self._has_warned or not backoff.is_due():
            return
        if (tensor := _first_with_gradient(suspects)) is None:
            return backoff.note_clean()
        self._has_warned = reducer.ranks_may_differ = True
        warnings.warn(
            f"{record.kind} steps {reducer.tensors.name_of(tensor)} on a gradient "
            f"that no round has seen, so the ranks' weights may drift apart. {cause}",
            stacklevel=_level_of_user(),
        )


def _window(parameters: list[torch.Tensor], rounds: int) -> list[torch.Tensor]:
    """The parameters to watch, by the roster's age. All at first, as most mistakes show early."""
    size = 32 if rounds < 64 else 8
    if rounds < 2 or len(parameters) <= size:
        return parameters
    # Each lap begins one further on, as only every other round may be followed by a step.
    windows = -(-len(parameters) // size)
    first = (rounds + rounds // windows) % windows * size
    return parameters[first : first + size]


def _watch(parameters: Iterable[torch.Tensor]) -> dict[int, _Watched]:
    return {
        id(p): (p, None, -1)
        if (gradient := p.grad) is None
        else (p, weakref.ref(gradient), _compat.version_of(gradient))
        for p in parameters
    }


def _first_with_gradient(parameters: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """A gradient of zeros does not count, since it is the same on all ranks."""
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.detach().coalesce().values()
        if gradient is not None and (not _is_plain(gradient) or gradient.any()):
            return parameter
    return None


def _are_equal(old: torch.Tensor, new: torch.Tensor) -> bool:
    return _is_plain(old) and _is_plain(new) and old.device == new.device and old.equal(new)


def _is_plain(gradient: torch.Tensor) -> bool:
    is_dense = type(gradient) is torch.Tensor and gradient.layout == torch.strided
    return is_dense and gradient.itemsize > 1 and not gradient.is_meta


def _level_of_user() -> int:
    """For the caller's `stacklevel`: the first frame that is neither torch's nor ours."""
    packages = (torch.__file__, os.path.dirname(__file__))
    folders = tuple(os.path.dirname(package) + os.sep for package in packages)
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(folders):
        frame, level = frame.f_back, level + 1
    return level
