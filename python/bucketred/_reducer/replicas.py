"""Averages each shard over the ranks that hold the same slice, and over no others.

With FSDP or tensor parallelism across the whole group there are none. With a group that spans two
copies of a sharded model, or runs across them, each set of such ranks gets a reducer of its own.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._comm.agreement import agree
from bucketred._comm.membership import Membership
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.inner_shards import Shard, find_shards

MakeOptions = Callable[[bool], _C.Options]  # From whether the group is to use shared memory.


@dataclass
class _Team:
    """The ranks that hold the same slices, each slice standing in as a plain parameter."""

    stand_ins: dict[str, nn.Parameter]
    reducer: Any


class ShardReplicas:
    def __init__(
        self,
        module: nn.Module,
        ignored: set[str],
        group: ReducerGroup,
        transport: str,
        make: Callable[..., Any],
    ) -> None:
        self._module, self._ignored, self._make = module, ignored, make
        self._transport = transport
        self._group = weakref.ref(group)  # The wrapper's reducer decides when the group goes.
        self._places: dict[int, dict[str, str]] = {}
        self._teams: list[_Team] = []

    @torch.no_grad()
    def regroup(self) -> None:
        """Collective over the wrapper's group."""
        group = self._group()
        assert group is not None
        shards = find_shards(self._module, self._ignored)
        mine = {shard.name: shard.place for shard in shards}
        places = agree(group.native, "the search for replicas of FSDP's slices", mine)
        if places == self._places:
            return
        self._places = places

        # Sorted by name, the teams come in one order on all ranks, so none waits in a circle.
        teams: dict[tuple[int, ...], list[Shard]] = {}
        for shard in sorted(shards, key=lambda shard: shard.name):
            members = tuple(r for r, held in places.items() if held.get(shard.name) == shard.place)
            if len(members) > 1:
                teams.setdefault(members, []).append(shard)
        self._teams = [self._form(group, members, held) for members, held in teams.items()]

    def _form(self, group: ReducerGroup, members: tuple[int, ...], shards: list[Shard]) -> _Team:
        stand_ins = {
            shard.name: nn.Parameter(shard.local(), shard.parameter.requires_grad)
            for shard in shards
        }
        axis = group.mesh.axis("replicas", members)
        theirs = ReducerGroup(Membership(group.membership.member_group, axis))
        uses_shared_memory = theirs.uses_shared_memory(self._transport)
        return _Team(
            stand_ins, self._make(_compat.holder_of(stand_ins), theirs, uses_shared_memory)
        )

    @torch.no_grad()
    def reduce(self) -> None:
        if not self._teams:
            return
        shards = {shard.name: shard for shard in find_shards(self._module, self._ignored)}
        for team in self._teams:
            # Each gradient shares its memory with its shard's, so the mean is written there.
            for name, stand_in in team.stand_ins.items():
                stand_in.data = shards[name].local()
                stand_in.grad = shards[name].local_gradient()
            team.reducer.reduce()
            for name, stand_in in team.stand_ins.items():
                if stand_in.grad is not None and shards[name].parameter.grad is None:
                    shards[name].set_gradient(stand_in.grad.clone())
                stand_in.grad = None
