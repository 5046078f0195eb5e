"""The user's optimizers inside one sharded optimizer. Each group belongs to one of them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

from bucketred._compat import optimizers as compat
from bucketred._compat import other_optimizers
from bucketred._errors import Error
from bucketred._shard import homes
from bucketred._shard.local_optimizer import LocalOptimizer
from bucketred._shard.optimizer_list import best_for, check_is_new
from bucketred._shard.owned_param import Groups, OwnedParam
from bucketred._shard.traits import Traits


class Members:
    """An update is `begin`, any number of `step`, `report`, and `end`, on the user's thread."""

    def __init__(self, originals: Sequence[optim.Optimizer], traits: Sequence[Traits]) -> None:
        self.members = [LocalOptimizer(*pair) for pair in zip(originals, traits, strict=True)]
        self.has_whole = any(each.is_whole for each in traits)
        self.buffer: torch.Tensor | None = None  # The caller drops it at the end of a step.
        self._active: list[LocalOptimizer] = []  # Those in the update.
        self._by_number: list[LocalOptimizer] = []  # Of each group, in the update.
        # By `id`. It keeps the group alive, so that no other gets that id.
        self._by_group = {
            id(group): (each, group)
            for each in self.members
            for group in each.original.param_groups
        }

    # Groups.

    def member_of(self, group: dict[str, Any]) -> LocalOptimizer:
        if len(self.members) == 1:
            return self.members[0]
        if id(group) not in self._by_group:
            self._by_group[id(group)] = self._choose(group), group
        return self._by_group[id(group)][0]

    def needs_whole_tensors(self, group: dict[str, Any]) -> bool:
        return self.member_of(group).traits.is_whole

    def _choose(self, group: dict[str, Any]) -> LocalOptimizer:
        return self.members[best_for(group, [each.original for each in self.members])]

    def add_group(self, group: Any, groups: Groups, member: LocalOptimizer | None) -> None:
        """To `groups`, and to the member, whose class checks it and fills in its defaults."""
        if len(self.members) > 1 and isinstance(group, dict):
            check_is_new(group, groups)
            member = member or self._choose(group)
        member = member or self.members[0]
        original = member.original
        type(original).add_param_group(original, group)
        added = original.param_groups[-1]
        self._by_group[id(added)] = member, added
        if groups is not original.param_groups:
            groups.append(added)

    def loads_of(self, owned: list[OwnedParam], groups: Groups) -> list[homes.Load]:
        overrides = {each: other_optimizers.overrides_of(each.original) for each in self.members}
        loads = []
        for each in owned:
            group, parameter = groups[each.group], each.parameter
            member = self.member_of(group)
            override = overrides[member].get(parameter, {})
            load = homes.load_of(member.original, member.traits, group, parameter.shape, override)
            loads.append(load._replace(state=load.state * each.dtype.itemsize / 4))
        return loads

    # Step hooks, for a list. A lone optimizer shares its own with the sharded one.

    def run_pre_hooks(self, *_: Any) -> None:
        for member in self.members:
            compat.run_step_hooks(member.original, are_pre_hooks=True)

    def run_post_hooks(self, *_: Any) -> None:
        for member in self.members:
            compat.run_step_hooks(member.original, are_pre_hooks=False)

    # An update.

    def begin(self, method: str, groups: Groups) -> list[LocalOptimizer]:
        """Returns the members that have this method. If it raises, nothing has changed."""
        self._active = [each for each in self.members if hasattr(type(each.original), method)]
        self._by_number = list(map(self.member_of, groups))
        for member in self._active:
            own = {n: group for n, group in enumerate(groups) if self._by_number[n] is member}
            with torch.inference_mode(False), torch.no_grad():
                member.begin(method, own)
        return self._active

    def reserve(self, owned: list[OwnedParam]) -> list[int]:
        """Makes room for gradients in the masters' type, and returns their offsets. One buffer
        serves a whole step: separate ones would leave holes between the first step's moments, which
        malloc cannot fill."""
        offsets = [0, *itertools.accumulate((each.region.numel + 15) & ~15 for each in owned)]
        buffer, numel, kind = self.buffer, offsets.pop(), (owned[0].dtype, owned[0].device)
        if buffer is None or len(buffer) < numel or (buffer.dtype, buffer.device) != kind:
            buffer = self.buffer = None
            self.buffer = torch.empty(numel, dtype=kind[0], device=kind[1])
        return offsets

    def step(self, owned: list[OwnedParam], states: dict[Any, Any], unscale: float | None) -> None:
        """Takes regions of one type and device. Without `unscale` they get no gradients."""
        offsets = [0] * len(owned) if unscale is None else self.reserve(owned)
        by_member: dict[LocalOptimizer, dict[OwnedParam, torch.Tensor]] = {}
        try:
            for each, offset in zip(owned, offsets, strict=True):
                stepped = each.begin_step()
                by_member.setdefault(self._by_number[each.group], {})[each] = stepped
                if unscale is not None and self.buffer is not None:
                    stepped.grad = each.read_gradient(self.buffer, offset, unscale)
            for member, tensors in by_member.items():
                member.step(tensors, states)
        finally:
            for tensors in by_member.values():
                for stepped in tensors.values():
                    stepped.grad = None

    def report(self, states: dict[Any, Any]) -> list[Any]:
        """What the other ranks need of this one's calls. It suits JSON."""
        return [[each.counters.changes(), _for_schedule(each, states)] for each in self._active]

    def end(self, reports: list[list[Any]]) -> None:
        """Takes each rank's. See [Note: counters]."""
        for member, *answers in zip(self._active, *reports, strict=True):
            if key := member.counters.apply([each for changes, _ in answers for each in changes]):
                raise Error(
                    f"{type(member.original).__name__} couples tensors: it computes {key!r} from "
                    "those that it is given, and a rank has only some. This step may be wrong. Use "
                    "it with bucketred.DDP, or keep that value in the state of each parameter."
                )
            for number, state in (each for _, states in answers for each in states):
                member.original.state[member.groups[number]["params"][0]] = state


def _for_schedule(member: LocalOptimizer, states: dict[Any, Any]) -> list[tuple[int, Any]]:
    if not other_optimizers.is_adafactor(member.original):
        return []
    return [
        (number, other_optimizers.state_for_schedule(group, state))
        for number, group in member.groups.items()
        if group["params"] and "RMS" in (state := states.get(group["params"][0], {}))
    ]
