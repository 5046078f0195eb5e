"""The reducer's own communicators, so that its traffic is never mistaken for the user's."""

import contextlib
import dataclasses
import hashlib
import os
import secrets
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._errors import Error, PeerLost

_DRAIN_SECONDS = 30
_FLUSH_SECONDS = 0.05  # NCCL's kernels end before its network thread has sent their last bytes.
_LONGEST_TEXT = 320


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the group's back end for each type of device."""
    return dict(item.split(":") for item in str(dist.get_backend_config(group)).split(","))


def gather_numbers(
    group: dist.ProcessGroup, device: torch.device, mine: list[int]
) -> list[list[int]]:
    """For each of the numbers, every rank's. It uses the user's group, on the host if that can."""
    backends = backends_of(group)
    if "cpu" in backends:
        device = torch.device("cpu")
    elif device.type not in backends:
        device = group.bound_device_id or torch.device(next(iter(backends)))
    sent = torch.tensor(mine, device=device)
    gathered = [torch.empty_like(sent) for _ in range(group.size())]
    dist.all_gather(gathered, sent, group=group)
    return torch.stack(gathered).t().tolist()


def gather_texts(group: dist.ProcessGroup, device: torch.device, mine: str) -> list[str]:
    """The same for a short text."""
    data = mine.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
    columns = gather_numbers(group, device, list(data))
    return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in zip(*columns, strict=True)]


class Meeting(NamedTuple):
    name: int  # For a new site. It is random, since a store may hold the keys of a restarted run.
    has_one_token: bool
    has_one_digest: bool


def meet(
    group: dist.ProcessGroup, device: torch.device, token: int = 0, digest: int = 0
) -> Meeting:
    """Collective."""
    names, *brought = gather_numbers(group, device, [secrets.randbits(62) + 1, token, digest])
    return Meeting(names[0], *(len(set(numbers)) == 1 for numbers in brought))


def digest_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where and how a set of ranks meets."""

    store: dist.Store
    name: str  # Never used before in this store.
    ranks: list[int]  # Global.
    backends: dict[str, str]
    timeout: timedelta
    high_priority: bool
    peer_timeout: float | None

    @staticmethod
    def beside(group: dist.ProcessGroup, name: str, peer_timeout: float | None = None) -> "Site":
        return Site(
            _compat.group_store(group),
            name,
            dist.get_process_group_ranks(group),
            backends_of(group),
            _compat.group_timeout(group),
            _compat.has_high_priority(group),
            peer_timeout,
        )

    @property
    def rank(self) -> int:
        return self.ranks.index(dist.get_rank())

    def within(self, name: str, members: list[int]) -> "Site":
        ranks = [self.ranks[member] for member in members]
        return dataclasses.replace(self, name=f"{self.name}/{name}", ranks=ranks)


class Communicators:
    """One for the ledger, and one for each type of device. The native transport owns this."""

    are_for_transactions = False

    def __init__(
        self,
        site: Site,
        *,
        host_is_in_background: bool = False,
        tripwire: _C.Tripwire | None = None,
    ) -> None:
        """Without a tripwire, it posts a lookout of its own."""
        self.site = site
        self._groups: list[dist.ProcessGroup] = []
        lookout = None if tripwire else _post_lookout(site)
        self.tripwire = tripwire or lookout or _C.Tripwire()
        with _starting_batch_threads() if host_is_in_background else contextlib.nullcontext():
            self.host = self._construct("gloo", torch.device("cpu"), "host")
        if lookout:  # All ranks have given their addresses by now.
            weakref.finalize(self, lookout.leave).atexit = False
            addresses = {rank: site.store.get(_key_of(site, rank)) for rank in lookout.neighbours()}
            lookout.watch({rank: address.decode() for rank, address in addresses.items()})

    def connect(self, device: torch.device) -> tuple[dist.ProcessGroup, bool]:
        """Returns the communicator, and whether it needs one launch order with all others."""
        backend = self.site.backends.get(device.type, "gloo")
        if not _compat.can_construct(backend):
            raise Error(
                f"bucketred cannot open a communicator of its own on the {backend} back end. "
                "Use a process group on nccl or gloo."
            )
        with _starting_batch_threads() if backend == "gloo" else contextlib.nullcontext():
            group = self._construct(backend, device, device.type)
        if backend.startswith("nccl"):
            weakref.finalize(self, _close_nccl, group, device, self.tripwire)
        return group, backend != "gloo"

    def _construct(self, backend: str, device: torch.device, purpose: str) -> dist.ProcessGroup:
        site = self.site
        name = f"{site.name}/{purpose}"
        try:
            group = _compat.construct_group(
                backend, device.type, site.store, name, site.ranks, site.timeout, site.high_priority
            )
        except RuntimeError as error:
            raise PeerLost(
                f"bucketred could not connect the ranks over {backend}. If they are on several "
                "hosts, set GLOO_SOCKET_IFNAME to the network interface that joins them: the "
                f"ledger travels over Gloo, also beside NCCL. The back end said: {error}"
            ) from error
        self._groups.append(group)
        return group


def _post_lookout(site: Site) -> _C.Lookout | None:
    """None if it cannot open a port. Gloo then says what is wrong, or does without."""
    lookout = None
    with contextlib.suppress(RuntimeError):
        lookout = _C.Lookout(digest_of(site.name), site.rank, len(site.ranks), site.peer_timeout)
    site.store.set(_key_of(site, site.rank), lookout.address if lookout else "none")
    return lookout


def _key_of(site: Site, rank: int) -> str:
    return f"{site.name}/lookout/{rank}"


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


def _close_nccl(group: dist.ProcessGroup, device: torch.device, tripwire: _C.Tripwire) -> None:
    """Lets the last round finish, unless a rank is lost, and aborts.

    An orderly shutdown waits for the other ranks, whose wrappers may be collected much later.
    """
    try:
        done = torch.cuda.current_stream(device).record_event()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not (tripwire.is_tripped or done.query()) and time.monotonic() < deadline:
            time.sleep(0.001)
    except RuntimeError:
        return  # CUDA is unusable: after a device error, or in a forked child.
    if group.size() > 1 and not tripwire.is_tripped:
        time.sleep(_FLUSH_SECONDS)
    group.abort()


def foreign_collectives() -> int:
    """Moves whenever the user launches a collective on a back end that keeps them in order."""
    return _count_collectives(but_on="gloo")


def all_collectives() -> int:
    return _count_collectives(but_on=None)


def _count_collectives(but_on: str | None) -> int:
    try:
        return sum(
            _compat.collectives_launched(group, device_type)
            for group in _compat.listed_groups()
            for device_type, backend in backends_of(group).items()
            if backend != but_on
        )
    except RuntimeError:
        return time.monotonic_ns()  # A back end that does not count may be in use at any time.


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
