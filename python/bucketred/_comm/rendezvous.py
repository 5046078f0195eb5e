"""The few collectives that we run on the user's process group, to find a mesh of our own."""

import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import identity
from bucketred._comm.identity import digest_of
from bucketred._comm.mesh import INTERFACE_VARIABLE, LOOPBACK_INTERFACE, Mesh, backends_of
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.options import stall_seconds_or_never
from bucketred._monitor.peer_monitor import MeetingStallInspector

_LONGEST_TEXT = 320


def gather_numbers(
    group: dist.ProcessGroup,
    device: torch.device,
    mine: list[int],
    stall_seconds: object = None,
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
    stall_inspector = MeetingStallInspector(group, stall_seconds_or_never(stall_seconds))

    def gather() -> list[list[int]]:
        if stream is not None:  # This thread has no device yet.
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        sent = torch.tensor(mine, device=device)
        gathered = [torch.empty_like(sent) for _ in range(group.size())]
        with stall_inspector.present():
            dist.all_gather(gathered, sent, group=group)
            return torch.stack(gathered).t().tolist()

    try:
        return threads.run_interruptibly(gather, stall_inspector.abort_signal, check)
    except BaseException as error:
        if stall_inspector.abort_signal.is_interrupted or not isinstance(error, RuntimeError):
            # The collective is left behind, and the others must not count on it. A member_group
            # has its sockets in its `plain` group.
            _C.sever(getattr(group, "plain", group))
        elif backends[device.type] == "gloo":
            raise PeerLost(
                "A rank has died, or did not come to meet the others before the process group's "
                f"timeout. The back end said: {error}"
            ) from error
        raise


def gather_texts(
    group: dist.ProcessGroup, device: torch.device, mine: str, stall_seconds: object = None
) -> list[str]:
    """Every rank's short text."""
    data = mine.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
    columns = gather_numbers(group, device, list(data), stall_seconds)
    return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in zip(*columns, strict=True)]


class Meeting(NamedTuple):
    mesh: Mesh
    has_one_token: bool
    has_one_digest: bool


def meet(
    group: dist.ProcessGroup,
    device: torch.device,
    token: int = 0,
    digest: int = 0,
    stall_seconds: object = None,
    check: Callable[[], None] = lambda: None,
) -> Meeting:
    """Collective. Also finds out whether all ranks have brought the same token, and digest.

    The mesh's name is random, since the store may hold the keys of a run that was restarted.
    """
    job_id = identity.given()
    mine = [secrets.randbits(62) + 1, digest_of(job_id) if job_id else 0, _host_id(), token, digest]
    names, jobs, hosts, *brought = gather_numbers(group, device, mine, stall_seconds, check)
    if len(set(jobs) - {0}) > 1:
        others = [r for r, job in zip(_compat.ranks_of(group), jobs, strict=True) if job != jobs[0]]
        raise Error(
            f"This process group mixes ranks of different jobs: the id on {_C.name_ranks(others)} "
            "is not the first rank's. Give each job a port of its own, or give these ranks one id "
            f"with {identity.HOW_TO_SET}."
        )
    mesh = Mesh.of(group, f"bucketred/{names[0]:x}", stall_seconds_or_never(stall_seconds))
    if hosts[0] and len(set(hosts)) == 1:
        mesh = dataclasses.replace(mesh, interface=LOOPBACK_INTERFACE)
    return Meeting(mesh, *(len(set(numbers)) == 1 for numbers in brought))


def _host_id() -> int:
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
