"""Writing to this rank's slices, which the others may be reading. See [Note: the fence]."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from bucketred import _C
from bucketred._comm.agreement import name_values
from bucketred._errors import Error, MismatchError
from bucketred._reducer.reducer import Reducer, open_reducers
from bucketred._shard.unshard import changes

if TYPE_CHECKING:
    from bucketred._shard.state import ShardState
    from bucketred._shard.unshard.entries import Mirror

_states: "weakref.WeakKeyDictionary[_C.UnshardCache, weakref.ref[ShardState]]" = (
    weakref.WeakKeyDictionary()
)
_versions: "weakref.WeakKeyDictionary[_C.UnshardCache | _C.Home, Version]" = (
    weakref.WeakKeyDictionary()
)
_rounds_at_write: "weakref.WeakKeyDictionary[Reducer, int]" = weakref.WeakKeyDictionary()

_WRITE = "A write to a sharded parameter"
_FEW = 512  # With up to so many parameters, an empty round costs no more than the meetings.


def register(unshard_cache: _C.UnshardCache, state: "ShardState") -> None:
    _states[unshard_cache] = weakref.ref(state)


def state_of(home: _C.Home | None) -> "ShardState | None":
    return (
        _states[home.unshard_cache]()
        if home and home.unshard_cache and home.unshard_cache in _states
        else None
    )


def reducers() -> list[Reducer]:
    """Those of stage 3 that are in use, the oldest first."""
    states = [reference() for reference in _states.values()]
    return [each for each in open_reducers() if any(s in states for s in each.listeners.values())]


def unshard_caches_of(tensors: Iterable[torch.Tensor]) -> set[_C.UnshardCache]:
    return {home.unshard_cache for home in map(_C.home_of, tensors) if home and home.unshard_cache}


class Version:
    """It lasts until the slices of a parameter, or those of a whole unshard cache, are written."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[Mirror] = weakref.WeakSet()  # These are then read again.


def versions_of(home: _C.Home) -> list[Version]:
    return [_versions.setdefault(each, Version()) for each in (home, home.unshard_cache) if each]


@contextlib.contextmanager
def writing(
    reducer: Reducer,
    unshard_caches: set[_C.UnshardCache],
    call: str,
    mine: Any = None,
    problem: str | None = None,
    *,
    only: Collection[_C.Home] | None = None,
) -> Iterator[None]:
    """Collective. It raises on all ranks, before anything is written, unless all bring the same.

    A write that names the `only` homes that it changes takes no time for the rest of the model.
    """
    if only is None or _needs_assembly(reducer):
        reducer.assemble()
        _rounds_at_write[reducer] = reducer.group.native.rounds_run()
    for unshard_cache in unshard_caches:
        unshard_cache.begin_writing()
    brought = reducer.agree(call, mine, problem)
    if any(each != brought[0] for each in brought):
        raise MismatchError(
            f"{call} is for {name_values(brought)}. Each rank writes its own slice of every "
            "parameter, so change the same ones, in the same order, on every rank."
        )
    try:
        yield
    finally:
        end_writing(reducer, unshard_caches, call, only=only)


def _needs_assembly(reducer: Reducer) -> bool:
    """`assemble` serves the ranks that have more micro-batches, but takes time for every parameter.
    So in a large model, of many writes with no round between them, only the first calls it."""
    group = reducer.group
    follows_a_write = _rounds_at_write.get(reducer) == group.native.rounds_run()
    return not follows_a_write or len(reducer.tensors.replicated) <= _FEW or group.join_sync.is_open


def end_writing(
    reducer: Reducer,
    unshard_caches: set[_C.UnshardCache],
    call: str,
    mine: Any = None,
    *,
    only: Collection[_C.Home] | None = None,
) -> list[Any]:
    """The second meeting. Returns what each rank has brought to it."""
    for unshard_cache in unshard_caches:
        unshard_cache.end_writing()
    brought = reducer.agree(call, mine)
    for unshard_cache in unshard_caches:
        unshard_cache.forget()
    for each in unshard_caches if only is None else only:
        for mirror in list(_versions.pop(each).copies) if each in _versions else ():
            mirror.refresh()
    return brought


def write(home: _C.Home, whole: torch.Tensor, span: range | None = None) -> None:
    """Inside `writing`, or before any rank can read. `span` is the elements that have changed."""
    own, start = home.slice(), home.start()
    first, stop = start, start + len(own)
    if span is not None:
        first, stop = max(first, span.start), min(stop, span.stop)
    if first < stop:
        own[first - start : stop - start].copy_(whole.reshape(-1)[first:stop])
    home.is_blank = False


def assign(home: _C.Home, device: torch.device, whole: torch.Tensor, span: range | None) -> bool:
    """Collective. Returns whether all ranks brought the same bits, which the slices now have.

    Values that differ by more than rounding raise, since each rank keeps a slice of its own.
    `device` is the parameter's.
    """
    state = state_of(home)
    if state is None or home.unshard_cache is None:
        raise Error(f"{home.name} has outlived its sharded module. Work on a .clone() of it.")
    if whole.is_meta:
        raise Error(f"The new value of {home.name} is on the meta device. Give a real one.")
    reducer, flat, what = state.reducer.connected(), whole.detach().reshape(-1), home.name
    changed = flat if span is None else flat[span.start : span.stop]
    if span is not None and len(span) < len(flat):
        what = f"elements {span.start} to {span.stop - 1} of {home.name}"
    with writing(reducer, {home.unshard_cache}, _WRITE, what, only=[home]):
        are_alike = len(set(reducer.agree(_WRITE, changes.checksum(changed)))) == 1
        if not are_alike:
            _check_close(reducer, home, changed.to(device, home.slice().dtype))
        write(home, flat, span)
    return are_alike


def _check_close(reducer: Reducer, home: _C.Home, mine: torch.Tensor) -> None:
    reducer.broadcast(first := mine.clone(), 0)
    are_close = reducer.agree(_WRITE, changes.is_rounding(first, mine))
    if others := [rank for rank, is_close in enumerate(are_close) if not is_close]:
        raise MismatchError(
            f"{home.name} is given other values on {_C.name_ranks(others)} than on rank 0, and a "
            "sharded parameter has one value for all ranks. Write the same on every rank, or do it "
            "inside model.gathered(..., edit=True), where rank 0's values win."
        )
