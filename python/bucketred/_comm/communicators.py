"""The reducer's own communicators, so that its traffic is never mistaken for the user's."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from bucketred import _C
from bucketred._comm.identity import digest_of
from bucketred._comm.mesh import Communicator, Mesh
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.peer_monitor import PeerMonitor

_DRAIN_SECONDS = 30
_FLUSH_SECONDS = 0.05  # NCCL's kernels end before its network thread has sent their last bytes.

atexit.register(_C.Aborter.note_python_exits)
# An abort that is slow cuts the process's exit short, so serving must come first. Finalizers run
# from the newest, as C's handlers do: this follows every `_close_nccl`, so its handler leads.
weakref.finalize(_C, _C.serve_shares_at_exit)


class Communicators:
    """A mesh's open connections: one communicator for control exchanges, and those for devices.
    The native transport owns this, and calls `connect` under the native group's lock.

    Gloo has one for each type of device. NCCL has one for each card, since from torch 2.15 it
    serves no more. The ranks pair them in the order of their first use.
    """

    are_for_transactions = False

    def __init__(
        self,
        mesh: Mesh,
        *,
        host_is_in_background: bool = False,
        abort_signal: _C.AbortSignal | None = None,
    ) -> None:
        """Collective. Without an abort signal, it starts a peer monitor that requires all ranks."""
        self.mesh = mesh
        self._made: list[Communicator] = []
        rule = None
        if not abort_signal:
            secret, rank = digest_of(mesh.name), mesh.rank
            with mesh.listening():  # Without a port, Gloo says what is wrong, or does without.
                self.monitor = PeerMonitor(
                    secret, rank, rank, mesh.peer_timeout, mesh.stall_seconds
                )
            abort_signal = rule = _C.AbortOnLoss(self.monitor)
            keys = [f"{mesh.name}/peer_monitor/{each}" for each in range(len(mesh.ranks))]
            mesh.store.set(keys[rank], self.monitor.address)
        self.abort_signal: _C.AbortSignal = abort_signal
        with _starting_batch_threads() if host_is_in_background else contextlib.nullcontext():
            self.host = self._construct("gloo", torch.device("cpu"), "host").group
        if rule:  # All have given their address by now. In a stall, the store may be frozen.
            addresses = [each.decode() for each in mesh.store.multi_get(keys)]
            self.monitor.stall_inspector.addresses = dict(enumerate(addresses))
            weakref.finalize(self, rule.leave).atexit = False
            rule.watch(addresses)

    def connect(self, device: torch.device) -> Communicator:
        backend = self.mesh.backends.get(device.type, "gloo")
        with _starting_batch_threads() if backend == "gloo" else contextlib.nullcontext():
            made = self._construct(backend, device, f"{device.type}{len(self._made)}")
        self._made.append(made)
        return made

    def _construct(self, backend: str, device: torch.device, purpose: str) -> Communicator:
        card = device if device.index is not None else None
        construct = partial(self.mesh.new_communicator, purpose, {device.type: backend}, card)
        try:
            if backend == "gloo":  # Only its constructor waits for the others.
                return threads.run_interruptibly(construct, self.abort_signal)
            made = construct()
        except Error:
            raise
        except RuntimeError as error:
            raise PeerLost(
                f"bucketred could not connect the ranks over {backend}. If they are on several "
                "hosts, set GLOO_SOCKET_IFNAME to the network interface that joins them: the "
                f"ledger travels over Gloo, also beside NCCL. The back end said: {error}"
            ) from error
        if made.aborter:
            weakref.finalize(self, _close_nccl, made, device, self.abort_signal, os.getpid())
        return made


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that are started inside get their share of a core, and do not preempt on waking.

    Gloo's socket thread otherwise preempts the worker that holds the socket's lock, and spins on
    that lock for the rest of its time slice. With a core to spare, this changes nothing.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _close_nccl(
    nccl: Communicator, device: torch.device, abort_signal: _C.AbortSignal, process: int
) -> None:
    """Lets the last round finish, unless a rank is lost, and starts the abort.

    An orderly shutdown waits for the other ranks, whose wrappers may be collected much later.
    """
    assert nccl.aborter is not None
    try:
        if os.getpid() == process and not abort_signal.is_aborted:
            with contextlib.suppress(RuntimeError):  # After a device error, CUDA is unusable.
                done = torch.cuda.current_stream(device).record_event()
                deadline = time.monotonic() + _DRAIN_SECONDS
                while not (abort_signal.is_aborted or done.query()) and time.monotonic() < deadline:
                    time.sleep(0.001)
            let_nccl_flush(nccl.group, abort_signal)
    finally:
        nccl.aborter.start()


def let_nccl_flush(group: dist.ProcessGroup, abort_signal: _C.AbortSignal) -> None:
    if group.size() > 1 and not abort_signal.is_aborted:
        time.sleep(_FLUSH_SECONDS)
