"""A wrapper's unshard cache, and the choice of its gather backend."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from torch import nn

from bucketred import _C
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._reducer.reducer import Reducer
from bucketred._util import forks

T = TypeVar("T")
Unit = list[nn.Parameter]

_PATIENCE = timedelta(seconds=60)  # For a read on an ordered back end that no other rank serves.
_PATIENCE_AT_EXIT = timedelta(seconds=5)


class Unsharder:
    """Making one is collective. The units' parameters are sharded already, and get their values
    afterwards. The user's thread calls it."""

    def __init__(
        self, reducer: Reducer, units: list[Unit], cap: int, transport: str, offloads: bool
    ) -> None:
        self._group = reducer.group
        self.is_ordered = self._group.native.is_ordered(reducer.number)
        self._sizes = [sum(parameter.nbytes for parameter in unit) for unit in units]
        self.unshard_cache = self._make_unshard_cache(reducer, units, cap, transport, offloads)
        forks.never_destroy_in_child(self.unshard_cache)

    def _make_unshard_cache(
        self, reducer: Reducer, units: list[Unit], cap: int, transport: str, offloads: bool
    ) -> _C.UnshardCache:
        group, mesh = self._group, self._group.mesh
        shards = {shard.parameter: shard for shard in reducer.shards()}
        members = [[shards[parameter] for parameter in unit] for unit in units]
        is_on_host = offloads or all(unit[0].is_cpu for unit in units)
        if is_on_host and not self.is_ordered and group.uses_shared_memory(transport):
            channel = group.native
            if memory := shared_memory.connect(transport, channel, mesh, group.abort_signal):
                return _allocate(reducer, _C.UnshardCache.shared, members, mesh.rank, cap, memory)
        native = _allocate(reducer, _C.Unit.with_shares, members, mesh.rank, offloads)
        if self.is_ordered:
            patience = min(_PATIENCE, mesh.timeout / 2)
            return _C.UnshardCache.ordered(
                members, native, cap, group.native, reducer.number, patience
            )
        mail = Communicators(
            mesh.axis("weights"),
            host_is_in_background=True,
            abort_signal=group.abort_signal,
        )
        _serve_until_all_are_done()
        return _C.UnshardCache.served(members, native, cap, mail)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        if not self.is_ordered:
            yield
            return
        _C.begin_serving(self._group.native)
        try:
            yield
        finally:
            _C.end_serving(self._group.native)

    def stats(self) -> dict[str, int]:
        return {
            "units": len(self._sizes),
            "largest_unit_bytes": max(self._sizes, default=0),
            **self.unshard_cache.counts(),
            "waited_turns": _C.ordered_waits(self._group.native) if self.is_ordered else 0,
        }


def _allocate(reducer: Reducer, make: Callable[..., T], *arguments: Any) -> T:
    """Raises on all ranks if one has no room."""
    problem = None
    try:
        made = make(*arguments)
    except RuntimeError as error:
        problem = f"there is no room for the slices of the weights: {error}"
    reducer.agree("bucketred.shard(...)", problem=problem)
    return made


@functools.cache
def _serve_until_all_are_done() -> None:
    """A script may well end with one rank saving the model."""
    atexit.register(_C.finish_serving, _PATIENCE_AT_EXIT)
