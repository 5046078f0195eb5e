"""How the ranks of one host come to hold one segment of shared memory. See [Note: the segment].

The segment has no name, so rank 0 hands its descriptor to the others over a Unix socket, which has
no file either and is closed again at once. Any process could connect to it meanwhile. Only one of
the same user, that has the secret which the ranks have shared, is given the descriptor.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bucketred import _C
from bucketred._comm.agreement import ControlChannel, agree
from bucketred._comm.communicators import Communicators
from bucketred._comm.mesh import Mesh
from bucketred._errors import Error

VARIABLE = "BUCKETRED_TRANSPORT"
_CALL = "the choice of a transport"
_SECRET_BYTES = 32
_TIMEOUT_SECONDS = 10  # For what another rank has said is sent.

_warned = False


class _Unavailable(Exception):
    """The ranks cannot share memory. All of them raise it, with the same text."""


def check_transport(transport: object, name: str = "transport") -> None:
    if transport not in ("auto", "shm", "c10d"):
        raise ValueError(f'{name} is {transport!r}. Give "auto", "shm" or "c10d".')


def resolve(transport: str) -> str:
    """The environment decides what the program leaves open."""
    if transport == "auto":
        transport = os.environ.get(VARIABLE, "").strip().lower() or "auto"
        check_transport(transport, VARIABLE)
    return transport


def connect(
    transport: str, channel: ControlChannel, mesh: Mesh, abort_signal: _C.AbortSignal
) -> _C.SharedMemory | None:
    """Collective. None means c10d."""
    global _warned
    agree(channel, _CALL, same={"transport": transport})
    if transport == "c10d":
        return None
    hosts = set(_gather(channel, socket.gethostname()))
    try:
        if len(hosts) > 1:
            raise _Unavailable(f"they are on {len(hosts)} hosts")
        segment = _share_segment(channel, mesh.rank, len(mesh.ranks))
    except _Unavailable as problem:
        if transport == "shm":
            raise Error(
                f'transport="shm" needs ranks that share memory, but {problem}. Pass "auto" or '
                '"c10d".'
            ) from None
        if len(hosts) == 1 and not _warned:
            _warned = True
            warnings.warn(
                "bucketred falls back from shared memory to c10d, which is slower on one host, "
                f'because {problem}. To choose that and not be warned, pass transport="c10d", or '
                f"set {VARIABLE}=c10d.",
                stacklevel=1,
            )
        return None
    mine = [sorted(os.sched_getaffinity(0)), torch.get_num_threads()]
    cores, threads = zip(*_gather(channel, mine), strict=True)
    has_spare_cores = len(set().union(*cores)) >= sum(threads) + len(mesh.ranks)
    return _C.SharedMemory(segment, mesh.timeout, has_spare_cores, abort_signal)


def connect_through(communicators: Communicators, transport: str) -> _C.SharedMemory | None:
    """As `connect`, for ranks that have no native group to talk over."""
    channel = _C.Transport(communicators, None)
    return connect(transport, channel, communicators.mesh, communicators.abort_signal)


def _share_segment(channel: ControlChannel, rank: int, size: int) -> _C.Segment:
    """The ranks go through each step together, so all get the segment or all do without."""
    name, secret = _gather(channel, [secrets.token_hex(16), secrets.token_hex(_SECRET_BYTES)])[0]
    address, secret = f"\0bucketred-{name}", bytes.fromhex(secret)

    def open_socket() -> socket.socket:
        unix = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        unix.settimeout(_TIMEOUT_SECONDS)
        return unix

    def listen() -> int:
        unix.bind(address)
        unix.listen(socket.SOMAXCONN)
        descriptor = _C.Segment.create(size)
        stack.callback(os.close, descriptor)
        return descriptor

    def call() -> None:
        unix.connect(address)
        if _user_of(unix) != os.geteuid():
            raise PermissionError("it runs as another user")
        unix.sendall(secret)

    def hand_over() -> None:
        for _ in range(size - 1):
            with _next_rank(unix, secret) as caller:
                socket.send_fds(caller, [b"."], [descriptor])

    # A process loses its lock when it closes any descriptor of the file, so there is only one.
    def take() -> _C.Segment:
        received = [os.dup(descriptor)] if rank == 0 else socket.recv_fds(unix, 1, 1)[1]
        if not received:
            raise OSError("no descriptor came: the limit on open files may be reached")
        stack.close()
        return _C.Segment(received[0], rank, size)

    def check_locks() -> None:
        if not all(map(segment.is_present, range(size))):
            raise OSError("their locks on the segment do not show")

    together = partial(_together, channel)
    reach = "reach rank 0, which has the same host name and may be in another container"
    with contextlib.ExitStack() as stack:
        unix = together("open a Unix socket", open_socket)
        descriptor = together("make the segment", listen if rank == 0 else None)
        together(reach, None if rank == 0 else call)
        together("hand the segment over", hand_over if rank == 0 else None)
        segment = together("open the segment", take)
    together("see the other ranks", check_locks)
    return segment


def _together(channel: ControlChannel, purpose: str, action: Callable[[], object] | None) -> Any:
    """Returns the action's result. No rank goes on unless it has worked on all that have one."""
    problem = None
    try:
        result = action() if action else None
    except (OSError, RuntimeError) as error:
        problem = f"could not {purpose} ({str(error) or type(error).__name__})"
    problems = _gather(channel, problem)
    if found := next(filter(None, problems), None):
        ranks = [rank for rank, each in enumerate(problems) if each == found]
        raise _Unavailable(f"{_C.name_ranks(ranks)} {found}")
    return result


def _gather(channel: ControlChannel, mine: object) -> list[Any]:
    return list(agree(channel, _CALL, mine).values())


def _user_of(unix: socket.socket) -> int:
    ucred = struct.Struct("iII")  # The process, the user and the group.
    return int(ucred.unpack(unix.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ucred.size))[1])


def _next_rank(listener: socket.socket, secret: bytes) -> socket.socket:
    """All ranks have sent the secret by now, so a caller that has not is none of them."""
    while True:
        caller, _ = listener.accept()
        caller.setblocking(False)
        with contextlib.suppress(OSError):
            is_ours = _user_of(caller) == os.geteuid()
            if is_ours and hmac.compare_digest(caller.recv(_SECRET_BYTES), secret):
                return caller
        caller.close()
