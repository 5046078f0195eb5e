"""Threads for calls that may block in native code, and that their caller may have to abandon."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from bucketred import _C

T = TypeVar("T")

_SECONDS_TO_END = 0.2  # For a thread that has been told to.
_POLL_SECONDS = 0.005

_running: set[threading.Thread] = set()
waiting_in_python: list[threading.Thread] = []  # Those inside `waiting`.


def start(
    action: Callable[[], T], name: str = "bucketred-connecting"
) -> tuple[threading.Thread, "Future[T]"]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error.with_traceback(None))
        finally:
            _running.discard(threading.current_thread())

    thread = threading.Thread(target=run, name=name, daemon=True)
    _running.add(thread)
    thread.start()
    return thread, future


@contextlib.contextmanager
def waiting(abort_signal: _C.AbortSignal) -> Iterator[None]:
    """Around a wait for other ranks that is written in Python."""
    waiting_in_python.append(threading.current_thread())
    try:
        with _C.Wait(abort_signal):
            yield
    finally:
        waiting_in_python.remove(threading.current_thread())


def run_interruptibly(
    action: Callable[[], T], abort_signal: _C.AbortSignal, check: Callable[[], None] = lambda: None
) -> T:
    """Runs an action that waits for other ranks. Its thread is abandoned at Ctrl-C, or if
    `check` raises."""
    thread, future = start(action)
    try:
        with waiting(abort_signal):
            while not wait([future], _POLL_SECONDS).done:
                if abort_signal.is_interrupted:
                    abort_signal.check()
                check()
        return future.result()
    finally:
        thread.join(_SECONDS_TO_END if future.done() else 0)
        del future  # Its error's traceback holds this frame.


@atexit.register
def await_all() -> None:
    """A thread that came back from torch while the interpreter exits would abort the process."""
    for thread in list(_running):
        if thread is not threading.current_thread() and thread.is_alive():
            thread.join(_SECONDS_TO_END)
