"""The one thread of a process that looks after its waits. See [Note: Ctrl-C]."""

import atexit
import logging
import os
import signal
import threading
import time
import weakref
from typing import Protocol

from bucketred import _C
from bucketred._monitor import threads
from bucketred._monitor.status_query import Position

_log = logging.getLogger("bucketred")

_LONGEST_NAP = 3600.0
_MOST_SIGNALS = 3  # In one wait, for a handler of the user's that cannot run.


class Lookable(Protocol):
    def look(self) -> float:
        """Must not wait. Returns the seconds until it should be called again."""


class _Watchdog:
    def __init__(self) -> None:
        self._sentries: dict[int, weakref.ref[Lookable]] = {}
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_over = False
        self._signals: list[float] = []  # When those came.

    def add(self, stall_inspector: Lookable) -> None:
        sentries, key = self._sentries, id(stall_inspector)
        sentries[key] = weakref.ref(stall_inspector, lambda _: sentries.pop(key, None))
        with self._starting:
            if self._thread is None and not self._is_over:
                thread = threading.Thread(target=self._run, name="bucketred-watchdog", daemon=True)
                thread.start()
                self._thread = thread
        _C.wake_watch()

    def end(self) -> None:
        """A thread that came back from native code while the interpreter exits would abort it."""
        self._is_over = True
        if self._thread:
            _C.wake_watch()
            self._thread.join()

    def _run(self) -> None:
        main_thread = threading.main_thread().ident or 0
        while not self._is_over:
            self._judge(_C.keep_watch(self._look(), main_thread))

    def _judge(self, struck: list[_C.AbortSignal]) -> None:
        if struck and self._should_end(struck):
            for abort_signal in struck:
                abort_signal.interrupt()

    def _look(self) -> float:
        sentries = (reference() for reference in self._sentries.copy().values())
        return min(
            [
                _LONGEST_NAP,
                *(stall_inspector.look() for stall_inspector in sentries if stall_inspector),
            ]
        )

    def _should_end(self, struck: list[_C.AbortSignal]) -> bool:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            return True
        if threads.is_main_waiting_in_python():
            return False
        now = time.monotonic()
        waited = max(Position.read(each.rank_status.tell()).wait_ms for each in struck) / 1000
        self._signals = [*(came for came in self._signals if came > now - waited), now]
        if (left := _MOST_SIGNALS - len(self._signals)) > 0:
            _log.warning(
                "bucketred: This rank waits for others, and the program's handler of SIGINT cannot "
                "run until that is over. To end the wait and leave the group, press Ctrl-C %s.",
                "once more" if left == 1 else f"{left} more times",
            )
        return left <= 0


_watchdog = _Watchdog()


def add(stall_inspector: Lookable) -> None:
    """It is held weakly."""
    _watchdog.add(stall_inspector)


def _start_afresh() -> None:
    global _watchdog
    _watchdog = _Watchdog()


atexit.register(lambda: _watchdog.end())
os.register_at_fork(after_in_child=_start_afresh)
