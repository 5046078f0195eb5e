"""Lines up an optimizer's parameter groups with the shards of its model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from bucketred import _C
from bucketred._runtime import Runtime
from bucketred._zero.slices import Slice


class Lineup:
    """Either side may change between steps. Nothing here is collective."""

    def __init__(self, runtime: Runtime, offloads: bool) -> None:
        self.runtime, self._offloads = runtime, offloads
        self.slices: dict[nn.Parameter, Slice] = {}  # In the order of the roster.
        self.group_numbers: dict[Slice, int] = {}
        self.strays: list[nn.Parameter] = []  # In a group, and not among the shards.
        self._absent: dict[nn.Parameter, Slice] = {}  # Strays that had a slice, and may return.
        self._shards: list[_C.Shard] = []
        self._members: list[list[int]] = []

    def refresh(self, groups: list[dict[str, Any]]) -> None:
        shards = self.runtime.handle.shards()
        members = [list(map(id, group["params"])) for group in groups]
        if shards == self._shards and members == self._members:
            return
        self._shards, self._members = shards, members
        numbers = {p: number for number, group in enumerate(groups) for p in group["params"]}
        known, self.slices = self._absent | self.slices, {}
        for shard in shards:
            if shard.parameter in numbers:
                found = known.get(shard.parameter) or Slice(shard, self._offloads)
                found.shard, self.slices[shard.parameter] = shard, found
        self.group_numbers = {each: numbers[each.parameter] for each in self.slices.values()}
        self.strays = [parameter for parameter in numbers if parameter not in self.slices]
        self._absent = {stray: known[stray] for stray in self.strays if stray in known}

    def with_gradients(self) -> list[Slice]:
        """Those of one type and device are together, in an order that is the same on all ranks."""
        kinds: dict[object, list[Slice]] = {}
        for parameter, each in self.slices.items():
            if each.shard.is_in_grad():
                kinds.setdefault((parameter.dtype, parameter.device), []).append(each)
        return [each for kind in kinds.values() for each in kind]

    def find_problem(self, needed: Iterable[Slice]) -> str | None:
        """A change that sharding cannot follow."""
        for each in needed:
            if change := each.catch_up():
                return (
                    f"{self.name_of(each.parameter)} {change}, and its optimizer state is sharded "
                    "for what it was. Undo that, or put a new Parameter in its place and pass it "
                    "to add_param_group(), or shard the module again with a new optimizer."
                )
        for stray in self.strays:
            if stray.grad is not None:
                return (
                    f"the optimizer has a parameter of shape {list(stray.shape)} with a gradient "
                    "that the model does not shard. Register it in the module, or take it out of "
                    "the optimizer."
                )
        return None

    def name_of(self, parameter: nn.Parameter) -> str:
        named = self.runtime.parameters().items()
        return next((name for name, each in named if each is parameter), "a parameter")
