"""One of the user's optimizers, run on the regions that this rank owns."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn, optim

from bucketred._compat import optimizers as compat
from bucketred._compat import other_optimizers
from bucketred._errors import Error
from bucketred._shard.counters import Counters
from bucketred._shard.owned_param import OwnedParam
from bucketred._shard.traits import ELEMENTWISE, MODES, Traits

_REFUSED = ("step", "state_dict", "load_state_dict")

Stepped = dict[OwnedParam, torch.Tensor]
Batches = dict[tuple[int, bool], list[OwnedParam]]  # By group, and whether it is their first step.


def check_unclaimed(optimizer: optim.Optimizer) -> None:
    own_step = vars(optimizer).get("step")
    if getattr(own_step, "__name__", "") == refuse_use.__name__:
        raise Error("This optimizer has been sharded already. Make a new one.")
    if own_step and not compat.is_schedulers_wrapper(own_step):
        raise Error(
            "This optimizer's step has been replaced, and sharding would pass the replacement by. "
            "Shard it first, and wrap the optimizer that shard() returns."
        )


@compat.as_schedulers_wrapper
def refuse_use(*args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "This optimizer has been sharded. Use the one that bucketred.shard() returned: "
        "model, optimizer = bucketred.shard(module, optimizer)."
    )


class LocalOptimizer:
    """Calls a method of a shallow copy of the original, for a few regions at a time, on the user's
    thread. The step hooks are left to the sharded optimizer, which runs them once for all."""

    def __init__(self, original: optim.Optimizer, traits: Traits) -> None:
        self.original, self.traits = original, traits
        self._inner = self.copy()
        self._step = compat.unhooked_step(type(original))
        self._is_adam = self._step is compat.unhooked_step(optim.Adam)
        self._is_adagrad = self._step is compat.unhooked_step(optim.Adagrad)
        self._is_alone = False  # A rehearsal of its step has called no collective.
        # From `begin` on:
        self._method = "step"
        self.groups: dict[int, dict[str, Any]] = {}  # By their number among those of all members.
        self.counters = Counters([])
        self._places: dict[int, int] = {}  # Each group's among those of the counters.
        self._overrides: dict[torch.Tensor, dict[str, Any]] = {}
        self._names: dict[torch.Tensor, str] = {}
        self._idle_groups: list[int] = []  # Those that each call gets, if only empty.
        self._filler: list[torch.Tensor] = []  # What such a group then holds.

    def claim(self) -> None:
        """The sharded optimizer has taken the state of the original's parameters."""
        original = self.original
        loose = compat.named_entries(original.state)
        original.state = collections.defaultdict(dict, loose)
        for name in _REFUSED:
            vars(original)[name] = types.MethodType(refuse_use, original)

    def copy(self) -> optim.Optimizer:
        inner = compat.unhooked_copy(self.original)
        for name in (*_REFUSED, *MODES, "add_param_group"):
            vars(inner).pop(name, None)
        inner.state, inner.param_groups = collections.defaultdict(dict), []
        return inner

    def begin(self, method: str, groups: dict[int, dict[str, Any]]) -> None:
        """Ahead of the calls of `step` that make up one of this method. It changes nothing."""
        self._method, self.groups = method, groups
        self._overrides = other_optimizers.overrides_of(self.original, is_step=True)
        if self.traits.is_vouched:
            named = (group for group in groups.values() if "param_names" in group)
            pairs = (zip(group["params"], group["param_names"], strict=False) for group in named)
            self._names = {parameter: name for each in pairs for parameter, name in each}
        if not self.traits.has_counters:
            return
        self.counters = Counters([vars(self.original), self.original.state, *groups.values()])
        self._places = {number: place for place, number in enumerate(groups, 2)}
        self._idle_groups, self._filler = list(groups), []
        if not self.traits.is_vouched:
            self._rehearse()
            del self._idle_groups[1:]  # Schedule-free optimizers read their mode from the first.
            return
        if self._is_alone or method != "step":
            return self._rehearse_unknown()
        try:
            with compat.eager_and_alone():
                self._rehearse_unknown()
        except compat.CollectiveCalled:
            raise Error(
                f"{type(self.original).__name__} exchanges data between the ranks by itself, and "
                "sharded ranks step different tensors. Use its class for a single device."
            ) from None
        self._is_alone = True

    def _rehearse_unknown(self) -> None:
        """It may find a group by its position, and may fail on an empty one."""
        with contextlib.suppress(Exception):
            return self._rehearse()
        parameters = (p for group in self.groups.values() for p in group["params"])
        for first in itertools.islice(parameters, 1):
            self._filler = [nn.Parameter(torch.empty(0, device=first.device))]
        with contextlib.suppress(Exception):
            return self._rehearse()
        self._idle_groups = []

    def _rehearse(self) -> None:
        self._call({(number, False): [] for number in self.groups}, {}, {})

    def step(self, stepped: Stepped, states: dict[Any, Any]) -> None:
        """Takes tensors of one type and device, with gradients. `states` is keyed by parameter."""
        is_bare = self.traits == ELEMENTWISE
        may_split = not (self.traits.is_whole or self.traits.has_counters)
        given = stepped if is_bare else {e: _stand_in(e.parameter, t) for e, t in stepped.items()}
        batches: Batches = {(number, False): [] for number in self._idle_groups}
        for each in given if self.traits.is_vouched and self.traits.is_whole else ():
            if marks := self.original.state.pop(each.parameter, None):  # By `add_param_group`.
                states[each.parameter].update(each.place_state(marks, False, True))
        befores = {each: states.get(each.parameter) for each in given}
        own_states = {given[each]: state for each, state in befores.items() if state}
        for each, state in befores.items():
            if self._is_adagrad and not state:  # In torch 2.11, only its constructor makes state.
                start = self._inner.defaults["initial_accumulator_value"]
                fused = self.groups[each.group]["fused"]
                fresh = optim.Adagrad([given[each]], initial_accumulator_value=start, fused=fused)
                own_states.update(fresh.state)
            # Fused SGD cannot take a first step and a later one in one call.
            batches.setdefault((each.group, may_split and not state), []).append(each)
        own_states = self._call(batches, given, own_states)
        for each, tensor in stepped.items():
            state = own_states.get(given[each], {})
            if self.traits.is_vouched:
                _copy_aliases(state, tensor.grad)  # Its memory serves the next gradient.
                vars(each.parameter).update(vars(given[each]))
            if not is_bare and given[each].data_ptr() != tensor.data_ptr():
                _copy_aliases(state, tensor)  # It has assigned to `.data`, and may keep the old.
                tensor.copy_(given[each])
            each.end_step(tensor)
            if state and state is not befores[each]:
                if each.is_offloaded and not (each.is_whole or self.traits.is_vouched):
                    state = each.place_state(state, False, False)  # In pinned memory.
                states[each.parameter] = state

    def _call(self, batches: Batches, given: Stepped, states: dict[Any, Any]) -> dict[Any, Any]:
        """Each batch becomes a group. Returns the states, by the tensors that were given."""
        has_counters, example = self.traits.has_counters, next(iter(given), None)
        inner = self.copy() if has_counters else self._inner
        if has_counters:
            states.update(compat.named_entries(self.original.state))
        inner.state = states = collections.defaultdict(dict, states)
        for (number, _), owned in batches.items():
            options = self._options_of(self.groups[number], example)
            if self._names and "param_names" in self.groups[number]:
                options["param_names"] = [self._names.get(each.parameter) for each in owned]
            tensors = [given[each] for each in owned] or list(self._filler)
            inner.param_groups.append({**options, "params": tensors})
        try:
            with contextlib.ExitStack() as stack:
                if self.traits.is_whole:
                    known = (each for each in given if each.parameter in self._overrides)
                    overrides = {given[each]: self._overrides[each.parameter] for each in known}
                    other_optimizers.set_overrides(inner, overrides)
                if has_counters:
                    numbers = (self._places[number] for number, _ in batches)
                    copies = dict(zip(numbers, inner.param_groups, strict=True))
                    copies |= {0: vars(inner), 1: states}
                    stack.enter_context(self.counters.watch(copies, is_rehearsal=not given))
                elif self.traits.is_vouched:
                    stack.enter_context(_refusing_counters(inner))
                if self.traits.is_vouched:
                    stack.enter_context(_known_as_parameters(inner, given))
                self._step(inner) if self._method == "step" else getattr(inner, self._method)()
            return states
        finally:
            inner.state, inner.param_groups = collections.defaultdict(dict), []

    def _options_of(self, group: dict[str, Any], example: OwnedParam | None) -> dict[str, Any]:
        options = {key: value for key, value in group.items() if key != "param_names"}
        if example is None:
            return options
        if example.is_offloaded:
            options = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
            if "capturable" in options:
                options["capturable"] = False
        # Left to choose, torch makes a dozen passes on a CPU, where its fused kernel makes one.
        if self._is_adam and example.device.type == "cpu" and not example.dtype.is_complex:
            is_default = options["foreach"] is None and options["fused"] is None
            has_numbers = all(isinstance(beta, float) for beta in options["betas"])
            if is_default and has_numbers and not options["capturable"]:
                options["fused"] = True
        return options


def _stand_in(parameter: nn.Parameter, stepped: torch.Tensor) -> torch.Tensor:
    """Optimizers read marks such as `use_muon` from a parameter, and skip one that is frozen."""
    stand_in = nn.Parameter(stepped)
    vars(stand_in).update(vars(parameter))
    stand_in.grad = stepped.grad
    return stand_in


def _copy_aliases(state: dict[Any, Any], reused: torch.Tensor | None) -> None:
    def is_alias(tensor: torch.Tensor) -> bool:
        return reused is not None and compat.are_aliases(tensor, reused)

    for key, value in state.items():
        if any(map(is_alias, compat.tensors_in(value))):
            state[key] = compat.map_tensors(lambda t: t.clone() if is_alias(t) else t, value)


@contextlib.contextmanager
def _refusing_counters(inner: optim.Optimizer) -> Iterator[None]:
    places: list[dict[Any, Any]] = [vars(inner), *inner.param_groups]
    befores = [dict(place) for place in places]
    yield
    changed = [key for key in inner.state if isinstance(key, str)]
    for place, before in zip(places, befores, strict=True):
        changed += [k for k, v in place.items() if type(v) in (int, float) and v != before.get(k)]
    if changed:
        raise Error(
            f"{type(inner).__name__} keeps {changed[0]!r} outside the state of its parameters, "
            "which elementwise=True rules out. Pass per_tensor=True in its place."
        )


@contextlib.contextmanager
def _known_as_parameters(inner: optim.Optimizer, given: Stepped) -> Iterator[None]:
    """Tables that an optimizer keeps by parameter, or by its `id`, serve the stand-ins too."""

    def entries() -> Iterator[tuple[Any, Any, Any]]:
        for name, table in vars(inner).items():
            if isinstance(table, dict | set) and table and name != "state":
                example = next(iter(table))
                for each, tensor in given.items() if isinstance(example, torch.Tensor) else ():
                    yield table, each.parameter, tensor
                for each, tensor in given.items() if type(example) is int else ():
                    yield table, id(each.parameter), id(tensor)

    for table, real, alias in entries():
        if real in table:
            table.update({alias: table[real]} if isinstance(table, dict) else [alias])
    try:
        yield
    finally:
        for table, real, alias in entries():
            if alias in table and isinstance(table, dict):
                table[real] = table.pop(alias)
            elif alias in table:
                table ^= {alias} if real in table else {alias, real}
