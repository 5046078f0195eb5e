"""Matches an optimizer's parameter groups with the shards of its model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from bucketred._reducer.reducer import Reducer
from bucketred._shard.layout import StateLayout
from bucketred._shard.owned_param import OwnedParam


class ParamTable:
    """Either side may change between steps. Only the user's thread calls it, never collectively."""

    def __init__(self, reducer: Reducer, layout: StateLayout, offloads: bool) -> None:
        self.reducer, self.layout, self._offloads = reducer, layout, offloads
        # Those of one type and device are together, in an order that is the same on all ranks.
        self.owned: dict[nn.Parameter, OwnedParam] = {}
        self.unsharded: list[nn.Parameter] = []  # In a group, and not among the shards.
        self._absent: dict[nn.Parameter, OwnedParam] = {}  # Those that once were, and may return.
        self._seen: object = None

    def refresh(self, groups: list[dict[str, Any]]) -> bool:
        """Returns whether anything has changed."""
        now = self.reducer.rosters, [list(map(id, group["params"])) for group in groups]
        if now == self._seen:
            return False
        numbers = {p: number for number, group in enumerate(groups) for p in group["params"]}
        known = self._absent | self.owned
        kinds: dict[object, list[OwnedParam]] = {}
        for shard in self.reducer.shards():
            if (parameter := shard.parameter) in numbers:
                each = known.get(parameter) or OwnedParam(shard, self.layout, self._offloads)
                each.refresh(shard, numbers[parameter])
                kinds.setdefault((parameter.dtype, parameter.device), []).append(each)
        self.owned = {each.parameter: each for kind in kinds.values() for each in kind}
        self.unsharded = [parameter for parameter in numbers if parameter not in self.owned]
        self._absent = {p: known[p] for p in self.unsharded if p in known}
        self._seen = now
        return True

    def with_gradients(self) -> list[OwnedParam]:
        return [each for each in self.owned.values() if each.shard.is_in_grad()]

    def find_problem(self, needed: Iterable[OwnedParam]) -> str | None:
        """A change that sharding cannot follow."""
        for each in needed:
            if each.change:
                return (
                    f"{self.name_of(each.parameter)} {each.change}, and its optimizer state is "
                    "sharded for what it was. Undo that, or put a new Parameter in its place and "
                    "pass it to add_param_group(), or shard the module again with a new optimizer."
                )
        for parameter in self.unsharded:
            if parameter.grad is not None:
                return (
                    f"the optimizer has a parameter of shape {list(parameter.shape)} with a "
                    "gradient that the model does not shard. Register it in the module, or take it "
                    "out of the optimizer."
                )
        return None

    def name_of(self, parameter: nn.Parameter) -> str:
        named = self.reducer.parameters().items()
        return next((name for name, each in named if each is parameter), "a parameter")
