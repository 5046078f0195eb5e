"""Writing to this rank's slices, which the others may be reading. See [Note: the fence]."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from bucketred import _C
from bucketred._agreement import name_values
from bucketred._errors import Error, MismatchError
from bucketred._handle import Handle

if TYPE_CHECKING:
    from bucketred._runtime import Runtime

_runtimes: "weakref.WeakKeyDictionary[_C.Depot, weakref.ref[Runtime]]" = weakref.WeakKeyDictionary()


def register(depot: _C.Depot, runtime: "Runtime") -> None:
    _runtimes[depot] = weakref.ref(runtime)


def runtime_of(home: _C.Home | None) -> "Runtime | None":
    return _runtimes[home.depot]() if home and home.depot and home.depot in _runtimes else None


def runtimes() -> list["Runtime"]:
    """Those of stage 3 that are in use, the oldest first."""
    alive = (reference() for reference in _runtimes.values())
    return [runtime for runtime in alive if runtime and runtime.handle.is_open]


def depots_of(tensors: Iterable[torch.Tensor]) -> set[_C.Depot]:
    return {home.depot for home in map(_C.home_of, tensors) if home and home.depot}


@contextlib.contextmanager
def writing(
    handle: Handle,
    depots: set[_C.Depot],
    call: str,
    mine: Any = None,
    problem: str | None = None,
) -> Iterator[None]:
    """Collective. It raises on all ranks, before anything is written, unless all bring the same."""
    handle.assemble()
    for depot in depots:
        depot.begin_writing()
    brought = handle.agree(call, mine, problem)
    if any(each != brought[0] for each in brought):
        raise MismatchError(
            f"{call} is for {name_values(brought)}. Each rank writes its own slice of every "
            "parameter, so change the same ones, in the same order, on every rank."
        )
    try:
        yield
    finally:
        end_writing(handle, depots, call)


def end_writing(handle: Handle, depots: set[_C.Depot], call: str, mine: Any = None) -> list[Any]:
    """The second meeting. Returns what each rank has brought to it."""
    for depot in depots:
        depot.end_writing()
    brought = handle.agree(call, mine)
    for depot in depots:
        depot.forget()
    return brought


def write(home: _C.Home, whole: torch.Tensor) -> None:
    """Inside `writing`, or before any rank can read."""
    own = home.slice()
    own.copy_(whole.reshape(-1).narrow(0, home.start(), len(own)))
    home.is_blank = False


def assign(home: _C.Home, whole: torch.Tensor) -> None:
    """Collective. Each rank keeps its slice of its own tensor."""
    runtime = runtime_of(home)
    if runtime is None or home.depot is None:
        raise Error(f"{home.name} has outlived its sharded module. Work on a .clone() of it.")
    if whole.is_meta:
        raise Error(f"The new value of {home.name} is on the meta device. Give a real one.")
    with writing(runtime.connected(), {home.depot}, "copy_() to a sharded parameter", home.name):
        write(home, whole)
