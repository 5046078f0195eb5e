"""What a load or an export asks of a checkpoint, whoever wrote it."""

import abc
import copy
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from bucketred._checkpoint import random_states, schema


class Group(NamedTuple):
    """A parameter group of the optimizer that is being loaded."""

    parameters: dict[str, torch.Tensor]
    options: dict[str, Any]
    owner: Optimizer  # The user's own.


class Source(abc.ABC):
    """A checkpoint as one rank sees it, by the keys of `schema`. One that stored nothing sees rank
    0's items."""

    contents: dict[str, Any]
    is_resized: bool
    differing: Collection[str] = ()  # The keys of which some rank has stored its own value.
    _rank = 0
    _new_member: int | None = None  # This rank's number, if it stored nothing.
    _own_streams: Collection[str] = ()  # The default generators that differ between the ranks.

    @abc.abstractmethod
    def __contains__(self, key: str) -> bool: ...

    @abc.abstractmethod
    def form(self, key: str) -> torch.Tensor | None:
        """A tensor with the item's shape and dtype and no elements, unless it is an object."""

    @abc.abstractmethod
    def value(self, key: str) -> Any: ...

    @abc.abstractmethod
    def elements(self, key: str, shape: torch.Size, start: int, stop: int) -> torch.Tensor:
        """A row-major range of a tensor, which must have this shape."""

    def whole(self, key: str, shape: torch.Size) -> torch.Tensor:
        return self.elements(key, shape, 0, shape.numel()).view(shape)

    def record(self, key: str, has_form: schema.Form) -> dict[str, Any]:
        record: dict[str, Any] = self.value(key)
        return record

    def bytes_in(self, key: str) -> int:
        """Of an object, as it is stored, where that is known."""
        return 0

    def habits(self) -> list[int]:
        """A run is as right without them."""
        habits = self.value(schema.HABITS) if schema.HABITS in self else []
        return habits if schema.are_habits(habits) else []

    def optimizer_for(self, kind: str, groups: Sequence[Group]) -> dict[str, Any] | None:
        """The optimizer's part of the contents. Call it before reading any of its state."""
        saved: dict[str, Any] | None = self.contents["optimizer"]
        return saved

    def as_rank(self, rank: int) -> "Source":
        view = copy.copy(self)
        view._rank, view._new_member = rank, None
        return view

    def own_value(self, key: str) -> Any:
        """As `value`, but with random states of its own for a rank that stored nothing."""
        value = self.value(key)
        if self._new_member is None or not (digests := random_states.digests_in(value)):
            return value
        if (size := self.contents["ranks"]) > 1:
            digests -= random_states.digests_in(self.as_rank(size - 1).value(key))
        else:
            defaults = self.contents.get("generators", {})
            own = {defaults.get(name) for name in self._own_streams}
            if digests - own:
                warnings.warn(
                    f"One rank saved the checkpoint, so rank {self._new_member} gets a copy of a "
                    f"random state in its {key}, and will draw the same numbers. If the ranks are "
                    "to draw different ones, seed each with a number of its own after restoring.",
                    stacklevel=1,
                )
            digests &= own
        return random_states.reseeded(value, digests, self._new_member)
