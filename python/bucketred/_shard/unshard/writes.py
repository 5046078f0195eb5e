"""Writing to this rank's slices, which the others may be reading. See [Note: writing shares]."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from bucketred import _C
from bucketred._comm.agreement import name_values
from bucketred._errors import Error, MismatchError
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState, state_of
from bucketred._shard.unshard import compare

Caches = set[_C.UnshardCache]
Storages = Collection[_C.ShardedStorage]

_versions: "weakref.WeakKeyDictionary[object, Version]" = weakref.WeakKeyDictionary()

_WRITE = "A write to a sharded parameter"


def unshard_caches_of(tensors: Iterable[torch.Tensor]) -> Caches:
    storages = map(_C.sharded_storage, tensors)
    return {each.unshard_cache for each in storages if each and each.unshard_cache}


class Version:
    """It lasts until the slices of a parameter, or those of a whole unshard cache, are written."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[Any] = weakref.WeakSet()  # Each `WholeCopy` to refresh then.


def versions_of(storage: _C.ShardedStorage) -> list[Version]:
    return [_versions.setdefault(key, Version()) for key in (storage, storage.unshard_cache) if key]


@contextlib.contextmanager
def writing(
    reducer: Reducer,
    caches: Caches,
    call: str,
    mine: Any = None,
    problem: str | None = None,
    *,
    only: Storages | None = None,
) -> Iterator[None]:
    """Collective. It raises on all ranks, before anything is written, if their `mine` differs.

    A write that names the `only` storages that it changes takes no time for the rest of the model.
    """
    if only is None:
        reducer.assemble()
    else:
        reducer.listener(ShardState).assemble_once()
    for cache in caches:
        cache.begin_writing()
    by_rank = reducer.agree(call, mine, problem)
    if any(each != by_rank[0] for each in by_rank):
        raise MismatchError(
            f"{call} is for {name_values(by_rank)}. Each rank writes its own slice of every "
            "parameter, so change the same ones, in the same order, on every rank."
        )
    try:
        yield
    finally:
        end_writing(reducer, caches, call, only=only)


def end_writing(
    reducer: Reducer, caches: Caches, call: str, mine: Any = None, only: Storages | None = None
) -> list[Any]:
    """Collective. Lets the ranks read again, and returns each one's `mine`."""
    for cache in caches:
        cache.end_writing()
    by_rank = reducer.agree(call, mine)
    for cache in caches:
        cache.forget()
    for each in caches if only is None else only:
        for whole in list(_versions.pop(each).copies) if each in _versions else ():
            whole.refresh()
    _C.refresh_scopes()
    return by_rank


def write(storage: _C.ShardedStorage, whole: torch.Tensor, span: range | None = None) -> None:
    """Inside `writing`, or before any rank can read. `span` is the elements that have changed."""
    own, start = storage.slice(), storage.start()
    first, stop = start, start + len(own)
    if span is not None:
        first, stop = max(first, span.start), min(stop, span.stop)
    if first < stop:
        own[first - start : stop - start].copy_(whole.reshape(-1)[first:stop])
    storage.is_uninitialized = False


def assign(
    storage: _C.ShardedStorage, device: torch.device, whole: torch.Tensor, span: range | None
) -> bool:
    """Collective. Returns whether all ranks gave the same bits, which the slices now have.

    Values that differ by more than rounding raise, since each rank keeps a slice of its own.
    `device` is the parameter's.
    """
    state = state_of(storage)
    if state is None or storage.unshard_cache is None:
        raise Error(f"{storage.name} has outlived its sharded module. Work on a .clone() of it.")
    if whole.is_meta:
        raise Error(f"The new value of {storage.name} is on the meta device. Give a real one.")
    reducer, flat, what = state.reducer.connected(), whole.detach().reshape(-1), storage.name
    changed = flat if span is None else flat[span.start : span.stop]
    if span is not None and len(span) < len(flat):
        what = f"elements {span.start} to {span.stop - 1} of {storage.name}"
    with writing(reducer, {storage.unshard_cache}, _WRITE, what, only=[storage]):
        are_alike = len(set(reducer.agree(_WRITE, compare.checksum(changed)))) == 1
        if not are_alike:
            _check_close(reducer, storage, changed.to(device, storage.slice().dtype))
        write(storage, flat, span)
    return are_alike


def _check_close(reducer: Reducer, storage: _C.ShardedStorage, mine: torch.Tensor) -> None:
    reducer.broadcast(first := mine.clone(), 0)
    are_close = reducer.agree(_WRITE, compare.is_rounding(first, mine))
    if others := [rank for rank, is_close in enumerate(are_close) if not is_close]:
        raise MismatchError(
            f"{storage.name} is given other values on {_C.name_ranks(others)} than on rank 0, and "
            "a sharded parameter has one value for all ranks. Write the same on every rank, or do "
            "it inside model.gathered(..., edit=True), where rank 0's values win."
        )
