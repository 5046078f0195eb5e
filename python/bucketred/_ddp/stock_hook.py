"""The comm hook for a stock DDP."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._comm.rendezvous import meet
from bucketred._ddp import arguments, stock_shards
from bucketred._util import forks


class HookState:
    """The state for `allreduce_hook`. It connects the ranks when it gets its first bucket.

    Args:
        group: The ranks to average over, or None for all. It should be the wrapper's group.
        reduce_dtype: The type in which dense buckets travel and are summed, if not their own.
        transport: As for `bucketred.DDP`.
    """

    __module__ = "bucketred"

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        reduce_dtype: torch.dtype | None = None,
        transport: str = "auto",
    ) -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is {group!r}. Pass a process group that this rank is a member of, or None."
            )
        arguments.check_dtypes(reduce_dtype)
        shared_memory.check_transport(transport)
        self._transport = shared_memory.resolve(transport)
        self._asked_for = transport
        self.process_group, self.reduce_dtype = group, reduce_dtype
        self._native: list[_C.StockHook] = []

    def _connected(self, device: torch.device) -> _C.StockHook:
        if not self._native:
            group = arguments.resolve_group(self.process_group, None)
            mesh = meet(group, device).mesh
            communicators = Communicators(mesh, host_is_in_background=device.type == "cpu")
            memory = shared_memory.connect_through(communicators, self._transport)
            self._rank_status = communicators.abort_signal.rank_status
            self._native.append(_C.StockHook(communicators, memory, self.reduce_dtype))
            forks.never_destroy_in_child(self._native[0])
            weakref.finalize(self, _close, self._native, weakref.ref(self))
        return self._native[0]

    def __reduce__(self) -> tuple[Any, ...]:
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return HookState, (group, self.reduce_dtype, self._asked_for)


def _close(natives: list[_C.StockHook], state: "weakref.ref[HookState]") -> None:
    """Its threads may need the GIL, so they have to end, or stop, before the interpreter does."""
    is_exiting = state() is not None
    for native in natives:
        if is_exiting and not forks.is_inherited(native) and not native.finish_or_abandon():
            forks.leak(native)
    natives.clear()


def disconnect(state: object) -> None:
    """Frees its communicators. If another wrapper shares the state, that one reconnects it."""
    if isinstance(state, HookState):
        state._native.clear()


def transport_of(state: object) -> str:
    return state._asked_for if isinstance(state, HookState) else "auto"


def check_state(state: object) -> None:
    if not isinstance(state, HookState):
        raise TypeError(
            f"bucketred.allreduce_hook was given a {type(state).__name__} as its state. Call "
            "register_comm_hook(bucketred.HookState(group), bucketred.allreduce_hook)."
        )


def allreduce_hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of a stock DDP. Buckets that differ between ranks are a `MismatchError`.

    It runs after stock's reducer, so it cannot cure that reducer's errors. `attach` can.
    """
    check_state(state)
    if not isinstance(bucket, dist.GradBucket):
        raise TypeError(
            f"bucketred.allreduce_hook was given a {type(bucket).__name__}, not a GradBucket. If "
            'torch._dynamo.config.optimize_ddp is "python_reducer", leave it at its default.'
        )
    stock_shards.check_can_average(bucket)
    native = state._connected(bucket.buffer().device)
    state._rank_status.note_hooked_bucket(bucket.index() == 0, bucket.is_last())
    return native.submit(bucket, _compat.has_joined_and_is_uncounted())


allreduce_hook.__module__ = "bucketred"
