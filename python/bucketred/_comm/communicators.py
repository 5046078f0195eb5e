"""The reducer's own communicators, so that its traffic is never mistaken for the user's."""

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from bucketred import _C
from bucketred._comm.identity import digest_of
from bucketred._comm.mesh import Communicator, Mesh
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.stall_inspector import StallInspector

_DRAIN_SECONDS = 30
_FLUSH_SECONDS = 0.05  # NCCL's kernels end before its network thread has sent their last bytes.

atexit.register(_C.Aborter.note_python_exits)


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
        """Collective. Without an abort signal, it starts a peer monitor and a stall inspector."""
        self.mesh = mesh
        self._made: list[Communicator] = []
        peer_monitor = None if abort_signal else _post_peer_monitor(mesh)
        self.abort_signal = abort_signal or peer_monitor or _C.AbortSignal()
        if not abort_signal:
            rank_status, secret = self.abort_signal.rank_status, digest_of(mesh.name)
            self.stall_inspector = StallInspector(
                rank_status, mesh.rank, secret, mesh.stall_seconds
            )
        with _starting_batch_threads() if host_is_in_background else contextlib.nullcontext():
            self.host = self._construct("gloo", torch.device("cpu"), "host").group
        if not abort_signal:  # All have given theirs by now. In a stall, the store may be frozen.
            given = mesh.store.multi_get([_key_of(mesh, rank) for rank in range(len(mesh.ranks))])
            self.stall_inspector.addresses = {
                rank: each.decode() for rank, each in enumerate(given)
            }
        if peer_monitor:
            weakref.finalize(self, peer_monitor.leave).atexit = False
            peer_monitor.watch(
                {rank: self.stall_inspector.addresses[rank] for rank in peer_monitor.neighbours()}
            )

    def connect(self, device: torch.device) -> Communicator:
        backend = self.mesh.backends.get(device.type, "gloo")
        with _starting_batch_threads() if backend == "gloo" else contextlib.nullcontext():
            made = self._construct(backend, device, f"{device.type}{len(self._made)}")
        self._made.append(made)
        return made

    def _construct(self, backend: str, device: torch.device, purpose: str) -> Communicator:
        def construct() -> Communicator:
            card = device if device.index is not None else None
            return self.mesh.new_communicator(purpose, {device.type: backend}, card)

        try:  # Only Gloo's constructor waits for the others.
            made = (
                threads.run_beside(construct, self.abort_signal)
                if backend == "gloo"
                else construct()
            )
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


def _post_peer_monitor(mesh: Mesh) -> _C.PeerMonitor | None:
    """None if it cannot open a port. Gloo then says what is wrong, or does without."""
    peer_monitor = None
    with contextlib.suppress(RuntimeError), mesh.listening():
        peer_monitor = _C.PeerMonitor(
            digest_of(mesh.name), mesh.rank, len(mesh.ranks), mesh.peer_timeout
        )
    mesh.store.set(_key_of(mesh, mesh.rank), peer_monitor.address if peer_monitor else "none")
    return peer_monitor


def _key_of(mesh: Mesh, rank: int) -> str:
    return f"{mesh.name}/peer_monitor/{rank}"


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
        if os.getpid() == process and not abort_signal.is_tripped:
            with contextlib.suppress(RuntimeError):  # After a device error, CUDA is unusable.
                done = torch.cuda.current_stream(device).record_event()
                deadline = time.monotonic() + _DRAIN_SECONDS
                while not (abort_signal.is_tripped or done.query()) and time.monotonic() < deadline:
                    time.sleep(0.001)
            let_nccl_flush(nccl.group, abort_signal)
    finally:
        nccl.aborter.start()


def let_nccl_flush(group: dist.ProcessGroup, abort_signal: _C.AbortSignal) -> None:
    if group.size() > 1 and not abort_signal.is_tripped:
        time.sleep(_FLUSH_SECONDS)
