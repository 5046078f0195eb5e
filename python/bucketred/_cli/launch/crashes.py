"""The exception that ended a worker. The worker writes it to a file, and its agent reads that."""

import atexit
import contextlib
import hashlib
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bucketred._comm.identity import is_replacement
from bucketred._elastic import membership
from bucketred._errors import Error, PeerLost

# ":FOLDER". The worker puts its process id in front, so that its children write nothing.
FOLDER_VARIABLE = "_BUCKETRED_CRASHES"

_LONGEST_HEADLINE = 300
_SIGNAL_BASE = 128  # A shell exits with this plus the signal that has ended its command.

# A device's libraries raise plain RuntimeErrors too.
_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP|NCCL|cuDNN)( driver| runtime)? error|\b(CUBLAS|CUDNN)_STATUS_|\bECC error"
    r"|CUDA unknown error|No CUDA GPUs are available"
)
_CAUSED_BY_SCRIPT = re.compile(r"out of memory|ALLOC_FAILED|device-side assert|(?i:\binvalid[ _])")

# What Gloo raises in the script's own collective when a peer is lost.
_CUT_OFF = re.compile(r"Connection (closed|reset) by peer|pair closure|gloo.*Broken pipe")


@dataclass(frozen=True)
class Crash:
    headline: str
    fingerprint: str  # Equal for the same exception.
    traceback: str = ""
    is_excused: bool = False  # It is a PeerLost or the device's, and so no fault of the script's.
    follows_loss: bool = False  # Another rank's loss has caused it, so a repeat proves nothing.
    is_refusal: bool = False  # This replacement could not join, which harms no member.

    @staticmethod
    def of(error: BaseException) -> "Crash":
        chains = list(_chains(error))
        links = [link for chain in chains for link in chain]
        headline = f"{type(error).__name__}: {_text_of(error)}".strip().partition("\n")[0]
        is_excused = all(any(map(_is_excused, chain)) for chain in chains)
        is_outside = is_replacement() and not membership.has_joined()
        return Crash(
            headline.rstrip(":")[:_LONGEST_HEADLINE],
            hashlib.sha256(ascii(list(map(_describe, links))).encode()).hexdigest()[:16],
            "".join(traceback.format_exception(error)),
            is_excused,
            follows_loss=all(any(map(_follows_loss, chain)) for chain in chains),
            is_refusal=is_outside and (is_excused or any(map(_is_refusal, links))),
        )


def take(folder: Path, rank: int, code: int) -> Crash | None:
    """For the agent, about a worker that has ended with that code. None if it has finished, or a
    signal has ended it. A worker may die of a signal after its exception, as it shuts down."""
    path, crash = folder / f"{rank}.json", None
    with contextlib.suppress(OSError, ValueError):
        crash = Crash(**json.loads(path.read_text()))
    path.unlink(missing_ok=True)
    if crash is None and code > 0 and code - _SIGNAL_BASE not in signal.valid_signals():
        return Crash(f"exit code {code}", f"rank {rank} code {code}")
    return crash


def record_for_agent() -> None:
    """A worker calls it as it imports the package."""
    owner, _, folder = os.environ.get(FOLDER_VARIABLE, "").partition(":")
    process, rank = os.getpid(), os.environ.get("RANK")
    if not (folder and rank) or owner not in ("", str(process)):
        return
    os.environ[FOLDER_VARIABLE] = f"{process}:{folder}"
    path, next_hook = Path(folder, f"{rank}.json"), sys.excepthook

    def record() -> None:
        error: Any = getattr(sys, "last_value", None)  # Python sets it before it calls any hook.
        if os.getpid() == process and _has_ended_the_script(error):
            with contextlib.suppress(OSError):
                path.write_text(json.dumps(asdict(Crash.of(error))))

    def record_first(*exception: Any) -> None:
        record()
        next_hook(*exception)

    # The hook comes before a shutdown that may hang or abort, but a script may set its own.
    sys.excepthook = record_first
    atexit.register(record)


def _has_ended_the_script(error: Any) -> bool:
    """A debugger or a test runner sets `sys.last_value` too. Ctrl-C is a signal."""
    if not isinstance(error, BaseException) or isinstance(error, KeyboardInterrupt):
        return False
    return error.__traceback__ is not None and error.__traceback__.tb_frame.f_back is None


def _chains(error: BaseException | None) -> Iterator[list[BaseException]]:
    """Yields the exception with its causes, then the one that was being handled with its causes,
    and so on."""
    seen: set[int] = set()
    chain: list[BaseException] = []
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        chain.append(error)
        if error.__cause__ is None:
            yield chain
            chain = []
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if chain:
        yield chain


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _describe(error: BaseException) -> tuple[object, ...]:
    """Its type, line and message. Words with digits, such as a step's number, are left out."""
    frames = list(traceback.walk_tb(error.__traceback__))[-1:]
    place = [(os.path.basename(frame.f_code.co_filename), line) for frame, line in frames]
    words = _text_of(error).partition("\n")[0].split()
    return type(error).__name__, place, [word for word in words if not re.search(r"\d", word)]


def _is_excused(error: BaseException) -> bool:
    text = _text_of(error).partition("\n")[0]  # The rest is the same advice for every CUDA error.
    is_from_device = isinstance(error, torch.AcceleratorError) or (
        isinstance(error, RuntimeError) and _DEVICE_ERROR.search(text) is not None
    )
    return isinstance(error, PeerLost) or (is_from_device and not _CAUSED_BY_SCRIPT.search(text))


def _is_refusal(error: BaseException) -> bool:
    """No rank answers a replacement's collective on the default group, so that times out."""
    frames = list(traceback.walk_tb(error.__traceback__))[-1:]
    is_collectives = any(f.f_globals.get("__name__") == dist.barrier.__module__ for f, _ in frames)
    return is_collectives or isinstance(error, Error | dist.DistError)


def _follows_loss(error: BaseException) -> bool:
    is_cut_off = isinstance(error, RuntimeError) and _CUT_OFF.search(_text_of(error)) is not None
    return is_cut_off or isinstance(error, PeerLost | dist.DistBackendError)
