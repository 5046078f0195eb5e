"""Asks ranks where they are. The thread of their lines answers: see [Note: lines]."""

import contextlib
import errno
import json
import selectors
import socket
import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass

_MESSAGE = struct.Struct("=II16s")  # As in csrc/monitor/heartbeat_links.h.
_QUESTION, _ANSWER = 0x100, 0x101
_LONGEST_ANSWER = 4096
_PATIENCE_SECONDS = 2.0

SILENT = "no answer, so frozen or cut off"
GONE = "ended, or no longer in this group"
UNREACHABLE = "cannot be asked"


@dataclass(frozen=True)
class Position:
    """What `RankStatus::tell` says."""

    place: str
    is_in_round: int
    rounds: int
    buckets: int
    dropped: int
    skipped_before: int
    stay_ms: int
    wait_ms: int
    other_wait_ms: int

    @staticmethod
    def read(text: str | bytes) -> "Position":
        position = Position(**json.loads(text))
        place, *numbers = vars(position).values()
        if not isinstance(place, str) or not all(isinstance(each, int) for each in numbers):
            raise ValueError("This is no position.")
        return position


Answers = dict[int, Position | str]  # By rank. A text says why there is no position.


def ask(addresses: Mapping[int, str], secret: int) -> Answers:
    """All at once, so that ranks that are frozen cost one wait between them."""
    answers: Answers = dict.fromkeys(addresses, SILENT)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())
        for rank, address in addresses.items():
            try:
                line = _connect(address, stack)
                selector.register(line, selectors.EVENT_WRITE, (rank, line, bytearray()))
            except (OSError, ValueError) as error:
                answers[rank] = _explain(error)
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                rank, line, received = key.data
                try:
                    if key.events == selectors.EVENT_WRITE:
                        line.send(_MESSAGE.pack(_QUESTION, 0, struct.pack("=QQ", 0, secret)))
                        selector.modify(line, selectors.EVENT_READ, key.data)
                    elif position := _receive(line, received):
                        answers[rank] = position
                        selector.unregister(line)
                except (OSError, ValueError, TypeError) as error:
                    answers[rank] = _explain(error)
                    selector.unregister(line)
    return answers


def _connect(address: str, stack: contextlib.ExitStack) -> socket.socket:
    host, port = address.split(" ")
    family, kind, _, _, place = socket.getaddrinfo(
        host, int(port), type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    line = stack.enter_context(socket.socket(family, kind))
    line.setblocking(False)
    if (code := line.connect_ex(place)) not in (0, errno.EINPROGRESS):
        raise OSError(code, "connect")
    return line


def _receive(line: socket.socket, received: bytearray) -> Position | None:
    """Heartbeats and news may come between the parts of an answer."""
    if not (more := line.recv(_LONGEST_ANSWER)):
        raise ConnectionResetError
    received += more
    text, whole = b"", len(received) - len(received) % _MESSAGE.size
    for kind, left, part in _MESSAGE.iter_unpack(bytes(received[:whole])):
        if kind == _ANSWER:
            text += part[:left]
            if left <= len(part):
                return Position.read(text)
    if len(received) > _LONGEST_ANSWER:
        raise ValueError("The answer does not end.")
    return None


def _explain(error: Exception) -> str:
    return GONE if isinstance(error, ConnectionError) else UNREACHABLE
