"""One thread a process, which runs the stall inspectors and ends waits: see [Note: Ctrl-C]."""

import atexit
import logging
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable

from bucketred import _C
from bucketred._monitor import threads

_log = logging.getLogger("bucketred")

_LONGEST_SLEEP = 3600.0
_MOST_SIGNALS = 3  # In one wait, for a handler of the user's that cannot run.

Check = Callable[[], float]  # It must not block, and returns the seconds until it is due again.


class _Watchdog:
    def __init__(self) -> None:
        self._checks: dict[object, weakref.WeakMethod[Check]] = {}
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._signal_times: list[float] = []

    def add(self, check: Check) -> None:
        """Takes a bound method, and holds its object weakly."""
        checks, key = self._checks, object()
        checks[key] = weakref.WeakMethod(check, lambda _: checks.pop(key, None))
        with self._starting:
            if self._thread is None and not self._is_stopped:
                thread = threading.Thread(target=self._run, name="bucketred-watchdog", daemon=True)
                thread.start()
                self._thread = thread
        _C.wake_watchdog()

    def stop(self) -> None:
        """A thread that came back from native code while the interpreter exits would abort it."""
        self._is_stopped = True
        if self._thread:
            _C.wake_watchdog()
            self._thread.join()

    def _run(self) -> None:
        main_thread = threading.main_thread().ident or 0
        while not self._is_stopped:  # No variable keeps an inspector or a signal across the sleep.
            self._handle_sigint(_C.watchdog_sleep(self._run_checks(), main_thread))

    def _run_checks(self) -> float:
        checks = (reference() for reference in self._checks.copy().values())
        return min([_LONGEST_SLEEP, *(check() for check in checks if check)])

    def _handle_sigint(self, waits: list[_C.AbortSignal]) -> None:
        if waits and self._should_end(waits):
            for abort_signal in waits:
                abort_signal.interrupt()

    def _should_end(self, waits: list[_C.AbortSignal]) -> bool:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            return True
        if threading.main_thread() in threads.waiting_in_python:  # Signal handlers run there.
            return False
        now = time.monotonic()
        waited = max(each.rank_status.snapshot().wait_ms for each in waits) / 1000
        self._signal_times = [*(came for came in self._signal_times if came > now - waited), now]
        if (left := _MOST_SIGNALS - len(self._signal_times)) > 0:
            _log.warning(
                "bucketred: This rank waits for others, and the program's handler of SIGINT cannot "
                "run until that is over. To end the wait and leave the group, press Ctrl-C %s.",
                "once more" if left == 1 else f"{left} more times",
            )
        return left <= 0


_watchdog = _Watchdog()
add = _watchdog.add
atexit.register(_watchdog.stop)
os.register_at_fork(after_in_child=lambda: _Watchdog.__init__(_watchdog))  # It has no thread.
