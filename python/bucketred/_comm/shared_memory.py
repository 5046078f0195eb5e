"""How the ranks of one host come to hold one segment of shared memory. See [Note: the segment].

The segment has no name, so rank 0 hands its descriptor to the others over a Unix socket, which has
no file either and is closed again at once. Any process could connect to it meanwhile. Only one of
the same user, that has the secret which the ranks have shared, is given the descriptor.
"""

import contextlib
import functools
import hmac
import os
import secrets
import socket
import struct
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from bucketred import _C
from bucketred._comm.agreement import ControlChannel, agree
from bucketred._comm.communicators import Communicators
from bucketred._comm.mesh import Mesh
from bucketred._errors import Error

T = TypeVar("T")

VARIABLE = "BUCKETRED_TRANSPORT"
_CALL = "the choice of a transport"
_TRANSPORTS = ("auto", "shm", "c10d")
_SECRET_BYTES = 32
_PATIENCE_SECONDS = 10  # For what another rank has said is sent.


class Unavailable(Exception):
    """The ranks cannot share memory. All of them raise it, with the same text."""

    def __init__(self, reason: str, *, is_expected: bool = False) -> None:
        super().__init__(reason)
        self.is_expected = is_expected


def check_transport(transport: object, name: str = "transport") -> None:
    if transport not in _TRANSPORTS:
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
    agree(channel, _CALL, same={"transport": transport})
    if transport == "c10d":
        return None
    try:
        return _SegmentExchange(channel, mesh.rank, len(mesh.ranks)).connect(
            mesh.timeout, abort_signal
        )
    except Unavailable as problem:
        if transport == "shm":
            raise Error(
                f'transport="shm" needs ranks that share memory, but {problem}. Pass "auto" or '
                '"c10d".'
            ) from None
        if not problem.is_expected:
            _warn_once(str(problem))
        return None


def connect_through(communicators: Communicators, transport: str) -> _C.SharedMemory | None:
    """As `connect`, for ranks that have no native group to talk over."""
    channel = _C.Transport(communicators, None)
    return connect(transport, channel, communicators.mesh, communicators.abort_signal)


_warned = False


def _warn_once(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            "bucketred falls back from shared memory to c10d, which is slower on one host, "
            f'because {reason}. To choose that and not be warned, pass transport="c10d", or set '
            f"{VARIABLE}=c10d.",
            stacklevel=1,
        )


class _SegmentExchange:
    """The ranks go through each step together, so all get the segment or all do without."""

    def __init__(self, channel: ControlChannel, rank: int, size: int) -> None:
        self._channel, self._rank, self._size = channel, rank, size

    def connect(self, timeout: timedelta, abort_signal: _C.AbortSignal) -> _C.SharedMemory:
        hosts = set(self._gather(socket.gethostname()))
        if len(hosts) > 1:
            raise Unavailable(f"they are on {len(hosts)} hosts", is_expected=True)
        with contextlib.ExitStack() as stack:
            segment = self._receive_segment(stack)
        self._together("see the other ranks", functools.partial(self._check_present, segment))
        cores, threads = zip(
            *self._gather([sorted(os.sched_getaffinity(0)), torch.get_num_threads()]), strict=True
        )
        has_spare_cores = len(set().union(*cores)) >= sum(threads) + self._size
        return _C.SharedMemory(segment, timeout, has_spare_cores, abort_signal)

    def _receive_segment(self, stack: contextlib.ExitStack) -> _C.Segment:
        name, secret = self._gather([secrets.token_hex(16), secrets.token_hex(_SECRET_BYTES)])[0]
        address, secret = f"\0bucketred-{name}", bytes.fromhex(secret)
        unix = self._together("open a Unix socket", lambda: stack.enter_context(_socket()))

        def listen() -> int:
            unix.bind(address)
            unix.listen(socket.SOMAXCONN)
            descriptor = _C.Segment.create(self._size)
            stack.callback(os.close, descriptor)
            return descriptor

        def call() -> None:
            unix.connect(address)
            if _user_of(unix) != os.geteuid():
                raise PermissionError("it runs as another user")
            unix.sendall(secret)

        def hand_over() -> None:
            for _ in range(self._size - 1):
                with _next_rank(unix, secret) as caller:
                    socket.send_fds(caller, [b"."], [descriptor])

        # A process loses its lock when it closes any descriptor of the file, so there is only one.
        def take() -> _C.Segment:
            if self._rank == 0:
                mine = os.dup(descriptor)
            elif received := socket.recv_fds(unix, 1, 1)[1]:
                mine = received[0]
            else:
                raise OSError("no descriptor came: the limit on open files may be reached")
            stack.close()
            return _C.Segment(mine, self._rank, self._size)

        is_first = self._rank == 0
        descriptor = self._together("make the segment", listen if is_first else lambda: -1)
        self._together(
            "reach rank 0, which has the same host name and may be in another container",
            _nothing if is_first else call,
        )
        self._together("hand the segment over", hand_over if is_first else _nothing)
        return self._together("open the segment", take)

    def _check_present(self, segment: _C.Segment) -> None:
        if not all(map(segment.is_present, range(self._size))):
            raise OSError("their locks on the segment do not show")

    def _together(self, purpose: str, action: Callable[[], T]) -> T:
        """No rank goes on unless the action has worked on all."""
        problem = None
        try:
            result = action()
        except (OSError, RuntimeError) as error:
            problem = f"could not {purpose} ({str(error) or type(error).__name__})"
        problems = self._gather(problem)
        if found := next(filter(None, problems), None):
            ranks = [rank for rank, each in enumerate(problems) if each == found]
            raise Unavailable(f"{_C.name_ranks(ranks)} {found}")
        return result

    def _gather(self, mine: object) -> list[Any]:
        return list(agree(self._channel, _CALL, mine).values())


def _nothing() -> None:
    pass


def _socket() -> socket.socket:
    unix = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    unix.settimeout(_PATIENCE_SECONDS)
    return unix


def _user_of(unix: socket.socket) -> int:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(
        unix.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    return int(user)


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
