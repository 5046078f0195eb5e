"""The reducer's own communicators, so that its traffic is never mistaken for the user's."""

import atexit
import contextlib
import dataclasses
import hashlib
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import identity
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.stall_inspector import MeetingStallInspector, StallInspector, patience_of
from bucketred._util import environment

_DRAIN_SECONDS = 30
_FLUSH_SECONDS = 0.05  # NCCL's kernels end before its network thread has sent their last bytes.
_LONGEST_TEXT = 320

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK_INTERFACE, LOOPBACK_ADDRESS = "lo", "127.0.0.1"

# The user's groups whose ranks have found, when they last met, that loopback joins them.
_on_one_host: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()

atexit.register(_C.Aborter.note_python_exits)


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the group's back end for each type of device."""
    return dict(item.split(":") for item in str(dist.get_backend_config(group)).split(","))


def gather_numbers(
    group: dist.ProcessGroup,
    device: torch.device,
    mine: list[int],
    patience: float | None = None,
    check: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """For each of the numbers, every rank's. It uses the user's group, on the host if that can.
    `check` is called during the wait, and may raise."""
    backends = backends_of(group)
    if "cpu" in backends:
        device = torch.device("cpu")
    elif group.bound_device_id is not None:  # It takes tensors on that card only.
        device = group.bound_device_id
    elif device.type not in backends:
        device = torch.device(next(iter(backends)))
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    store, size = _compat.group_store(group), group.size()
    stall_inspector = MeetingStallInspector(store, group.rank(), size, patience_of(patience))

    def gather() -> list[list[int]]:
        if stream is not None:  # This thread has no device yet.
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        sent = torch.tensor(mine, device=device)
        gathered = [torch.empty_like(sent) for _ in range(size)]
        with stall_inspector.present():
            dist.all_gather(gathered, sent, group=group)
            return torch.stack(gathered).t().tolist()

    try:
        return threads.run_beside(gather, stall_inspector.abort_signal, check)
    except BaseException as error:
        if stall_inspector.abort_signal.is_interrupted or not isinstance(error, RuntimeError):
            _C.sever(group)  # The collective is left behind, and the others must not count on it.
        elif backends[device.type] == "gloo":
            raise PeerLost(
                "A rank has died, or did not come to meet the others before the process group's "
                f"timeout. The back end said: {error}"
            ) from error
        raise


def gather_texts(
    group: dist.ProcessGroup, device: torch.device, mine: str, patience: float | None = None
) -> list[str]:
    """The same for a short text."""
    data = mine.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
    columns = gather_numbers(group, device, list(data), patience)
    return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in zip(*columns, strict=True)]


class Meeting(NamedTuple):
    name: int  # For a new site. It is random, since a store may hold the keys of a restarted run.
    has_one_token: bool
    has_one_digest: bool


def meet(
    group: dist.ProcessGroup,
    device: torch.device,
    token: int = 0,
    digest: int = 0,
    patience: float | None = None,
    check: Callable[[], None] = lambda: None,
) -> Meeting:
    """Collective."""
    job_id = identity.given()
    mine = [secrets.randbits(62) + 1, digest_of(job_id) if job_id else 0, _host(), token, digest]
    names, jobs, hosts, *brought = gather_numbers(group, device, mine, patience, check)
    if len(set(jobs) - {0}) > 1:
        others = [r for r, job in zip(_compat.ranks_of(group), jobs, strict=True) if job != jobs[0]]
        raise Error(
            f"This process group mixes ranks of different jobs: the id on {_C.name_ranks(others)} "
            "is not the first rank's. Give each job a port of its own, or give these ranks one id "
            f"with {identity.HOW_TO_SET}."
        )
    (_on_one_host.add if hosts[0] and len(set(hosts)) == 1 else _on_one_host.discard)(group)
    return Meeting(names[0], *(len(set(numbers)) == 1 for numbers in brought))


def _host() -> int:
    """The same for ranks that share a loopback interface, or 0 if this one must not use that.

    Clones of a machine may have one name. But if that has one address too, and the ranks reach
    each other there, they are on one host.
    """
    if os.environ.get(INTERFACE_VARIABLE) or os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        return 0  # With several nodes, a replacement may come from another machine.
    name, addresses, network = socket.gethostname(), [], 0
    with contextlib.suppress(OSError, UnicodeError):
        addresses = sorted({str(found[4][0]) for found in socket.getaddrinfo(name, None)})
    with contextlib.suppress(OSError):
        network = os.stat("/proc/thread-self/ns/net").st_ino
    return digest_of(repr((name, addresses, network)))


def digest_of(text: str) -> int:
    return int.from_bytes(
        hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:7], "little"
    )


@dataclasses.dataclass(frozen=True)
class Site:
    """Where and how a set of ranks meets."""

    store: dist.Store
    name: str  # Never used before in this store.
    ranks: list[int]  # Global.
    global_rank: int  # Torch forgets it when the default group is destroyed.
    backends: dict[str, str]
    card: torch.device | None  # The one that the user's group is bound to.
    timeout: timedelta
    high_priority: bool
    peer_timeout: float | None
    patience: float  # The seconds after which a wait is a stall.
    interface: str | None = None  # For Gloo and heartbeats, in place of the default.

    @staticmethod
    def beside(
        group: dist.ProcessGroup,
        name: str,
        peer_timeout: float | None = None,
        patience: float | None = None,
    ) -> "Site":
        ranks = _compat.ranks_of(group)
        return Site(
            _compat.group_store(group),
            name,
            ranks,
            ranks[group.rank()],
            backends_of(group),
            group.bound_device_id,
            _compat.group_timeout(group),
            _compat.has_high_priority(group),
            peer_timeout,
            patience_of(patience),
            LOOPBACK_INTERFACE if group in _on_one_host else None,
        )

    @property
    def rank(self) -> int:
        return self.ranks.index(self.global_rank)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Around the opening of a port for heartbeats, which follows Gloo's variable."""
        return environment.variables({INTERFACE_VARIABLE: self.interface} if self.interface else {})

    def within(self, name: str, members: list[int]) -> "Site":
        ranks = [self.ranks[member] for member in members]
        return dataclasses.replace(self, name=f"{self.name}/{name}", ranks=ranks)

    def spec(
        self, purpose: str, card: torch.device | None, survives_loss: bool = False
    ) -> _compat.GroupSpec:
        name = f"{self.name}/{purpose}"
        return _compat.GroupSpec(
            dist.PrefixStore(name, self.store),
            name,
            self.ranks,
            self.rank,
            self.timeout,
            self.high_priority,
            card,
            survives_loss,
            self.interface,
        )


class Communicator(NamedTuple):
    group: dist.ProcessGroup
    is_ordered: bool  # It needs one launch order with all others.
    aborter: _C.Aborter | None  # On NCCL.


class Communicators:
    """One for the ledger, and those for devices. The native transport owns this.

    Gloo has one for each type of device. NCCL has one for each card, since from torch 2.15 it
    serves no more. The ranks pair them in the order of their first use.
    """

    are_for_transactions = False

    def __init__(
        self,
        site: Site,
        *,
        host_is_in_background: bool = False,
        abort_signal: _C.AbortSignal | None = None,
    ) -> None:
        """Without an abort signal, it posts a peer monitor and a stall inspector of its own."""
        self.site = site
        self._made: list[Communicator] = []
        peer_monitor = None if abort_signal else _post_peer_monitor(site)
        self.abort_signal = abort_signal or peer_monitor or _C.AbortSignal()
        if not abort_signal:
            rank_status, secret = self.abort_signal.rank_status, digest_of(site.name)
            self.stall_inspector = StallInspector(rank_status, site.rank, secret, site.patience)
        with _starting_batch_threads() if host_is_in_background else contextlib.nullcontext():
            self.host = self._construct("gloo", torch.device("cpu"), "host").group
        if not abort_signal:  # All have given theirs by now. In a stall, the store may be frozen.
            given = site.store.multi_get([_key_of(site, rank) for rank in range(len(site.ranks))])
            self.stall_inspector.addresses = {
                rank: each.decode() for rank, each in enumerate(given)
            }
        if peer_monitor:
            weakref.finalize(self, peer_monitor.leave).atexit = False
            peer_monitor.watch(
                {rank: self.stall_inspector.addresses[rank] for rank in peer_monitor.neighbours()}
            )

    def connect(self, device: torch.device) -> Communicator:
        backend = self.site.backends.get(device.type, "gloo")
        if not _compat.can_construct(backend):
            raise Error(
                f"bucketred cannot open a communicator of its own on the {backend} back end. "
                "Use a process group on nccl or gloo."
            )
        with _starting_batch_threads() if backend == "gloo" else contextlib.nullcontext():
            made = self._construct(backend, device, f"{device.type}{len(self._made)}")
        self._made.append(made)
        return made

    def _construct(self, backend: str, device: torch.device, purpose: str) -> Communicator:
        spec = self.site.spec(purpose, device if device.index is not None else None)

        def construct() -> Communicator:
            return construct_communicator(spec, backend, device, spec.store)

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


def construct_communicator(
    spec: _compat.GroupSpec, backend: str, device: torch.device, store: dist.Store
) -> Communicator:
    group = _compat.construct_group(spec, {device.type: backend}, {backend: store})
    aborter = None
    if backend.startswith("nccl"):
        waits_block = spec.survives_loss or _compat.nccl_waits_block()
        aborter = _C.Aborter(group, spec.timeout if waits_block else None)
    return Communicator(group, backend != "gloo", aborter)


def _post_peer_monitor(site: Site) -> _C.PeerMonitor | None:
    """None if it cannot open a port. Gloo then says what is wrong, or does without."""
    peer_monitor = None
    with contextlib.suppress(RuntimeError), site.listening():
        peer_monitor = _C.PeerMonitor(
            digest_of(site.name), site.rank, len(site.ranks), site.peer_timeout
        )
    site.store.set(_key_of(site, site.rank), peer_monitor.address if peer_monitor else "none")
    return peer_monitor


def _key_of(site: Site, rank: int) -> str:
    return f"{site.name}/peer_monitor/{rank}"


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
