"""Notices that this rank waits too long in one group, or has skipped a step, and logs it."""

import abc
import concurrent.futures
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from bucketred import _C
from bucketred._diagnostics.options import Insight
from bucketred._monitor import reports, status_query, threads, watchdog
from bucketred._monitor.status_query import Answers, Position

_log = logging.getLogger("bucketred")

_SHORTEST_NAP = 0.02

# Ranks are asked so many at a time, the lowest first. One that finds a crowd of lower ranks waiting
# leaves the rest to them, so that a stall costs a number of questions that is linear in the ranks.
_BATCH, _CROWD = 64, 8

_WITNESSES = 8  # The ranks that are asked whether they have skipped a step too.
_SECONDS_TO_CATCH_UP = 2.0  # For those, to end the round that this rank has ended.
_STORE_PATIENCE_SECONDS = 2.0

# Places, as `RankStatus` words them.
_OUTSIDE = ("outside forward and backward", "between forward and backward")
_BETWEEN_ROUNDS = ("at a sharded step or a checkpoint", "between two steps of steps()")


def patience_of(stall_seconds: object = None) -> float:
    """For the waits before the arguments are checked. A bad value is raised then, on all ranks."""
    with contextlib.suppress(ValueError):
        return Insight.of(False, stall_seconds, False, None).patience()
    return math.inf


class _StallInspector(abc.ABC):
    """The watchdog's thread calls `look`. Each report has a thread of its own, since it may
    wait."""

    def __init__(self, rank_status: _C.RankStatus, rank: int, patience: float) -> None:
        self.rank_status, self._rank, self._patience = rank_status, rank, patience
        self._reported_at = -math.inf
        self._reported_wait = 0.0
        self._report: concurrent.futures.Future[None] | None = None
        watchdog.add(self)

    def set_patience(self, seconds: float) -> None:
        self._patience = seconds
        _C.wake_watch()

    def look(self) -> float:
        now, waited = time.monotonic(), self._own().wait_ms / 1000
        is_reported = now - waited < self._reported_at
        due = max(self._patience, 2 * self._reported_wait * is_reported)
        if waited >= due and self._begin(self._describe_stall):
            self._reported_at, self._reported_wait, due = now, waited, 2 * waited
        # This wait may end, and another begin.
        return max(min(due - waited, self._patience), _SHORTEST_NAP)

    def _own(self) -> Position:
        return Position.read(self.rank_status.tell())

    def _begin(self, describe: Callable[[], str | None]) -> bool:
        def report() -> None:
            if text := describe():
                _log.warning("%s", text)

        if self._report and not self._report.done():
            return False
        try:
            self._report = threads.start(report, "bucketred-report")[1]
        except RuntimeError:
            return False  # There is no thread to be had.
        return True

    def _has_ended(self, before: Position) -> bool:
        return self._own().wait_ms < max(before.wait_ms, 1)

    @abc.abstractmethod
    def _describe_stall(self) -> str | None:
        """None if the wait has ended meanwhile."""


class StallInspector(_StallInspector):
    """For ranks that have lines."""

    def __init__(self, rank_status: _C.RankStatus, rank: int, secret: int, patience: float) -> None:
        self.addresses: dict[int, str] = {}  # By rank, once they are known.
        self._secret = secret
        self._skip_seen: float = 0
        super().__init__(rank_status, rank, patience)

    def look(self) -> float:
        nap, own = super().look(), self._own()
        if own.skipped_before > self._skip_seen:
            if not self._begin(lambda: self._describe_skip(own)):
                return _SHORTEST_NAP
            self._skip_seen = max(self._skip_seen, own.skipped_before)
        return nap

    def _ask(self, ranks: list[int], addresses: dict[int, str]) -> Answers:
        return status_query.ask({rank: addresses[rank] for rank in ranks}, self._secret)

    def is_awaited_in_a_round(self) -> bool:
        """Whether one of the next few ranks waits in a round that this rank has not begun."""
        return any(it.is_in_round for it in self._level_witnesses())

    def is_awaited(self) -> bool:
        """Whether one has long waited for a ledger, while no thread of this rank is at work."""
        waiting = (it for it in self._level_witnesses() if it.wait_ms > _SECONDS_TO_CATCH_UP * 1000)
        is_waited_for = any(it.is_in_round or it.place in _BETWEEN_ROUNDS for it in waiting)
        return is_waited_for and self._own().place in _OUTSIDE

    def _level_witnesses(self) -> list[Position]:
        own, addresses = self._own(), self.addresses
        others = sorted(addresses.keys() - {self._rank}, key=lambda r: (r < self._rank, r))
        answers = self._ask(others[:_WITNESSES], addresses).values()
        return [it for it in answers if isinstance(it, Position) and it.rounds == own.rounds]

    def _describe_stall(self) -> str | None:
        own, addresses = self._own(), self.addresses
        if not addresses:
            return reports.stall_at_start(self._rank, own.wait_ms / 1000, None)
        others = sorted(addresses.keys() - {self._rank})
        answers: Answers = {self._rank: own}
        for start in range(0, len(others), _BATCH):
            lower = [r for r, it in answers.items() if r < self._rank and reports.is_waiting(it)]
            if len(lower) >= _CROWD:
                return reports.stall_in_crowd(self._rank, own, min(lower))
            answers |= self._ask(others[start : start + _BATCH], addresses)
            if self._has_ended(own):
                return None
        return reports.stall(self._rank, own, answers)

    def _describe_skip(self, own: Position) -> str | None:
        """None if the others have skipped that step too, or as many. It is said once."""
        addresses = self.addresses
        others = sorted(addresses.keys() - {self._rank}, key=lambda r: (r < self._rank, r))
        deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
        while True:
            answers = self._ask(others[:_WITNESSES], addresses)
            fewer = {
                rank: position.rounds
                for rank, position in sorted(answers.items())
                if isinstance(position, Position) and position.dropped < own.dropped
                if position.skipped_before < own.skipped_before
            }
            if behind := [rank for rank, rounds in fewer.items() if rounds >= own.skipped_before]:
                self._skip_seen = math.inf
                return reports.skipped_step(self._rank, own.skipped_before, behind)
            if not fewer or time.monotonic() > deadline:
                return None
            time.sleep(_SHORTEST_NAP)


class MeetingStallInspector(_StallInspector):
    """For ranks that meet on the user's group, and have no lines yet. Each that has come holds a
    key in the store."""

    def __init__(self, store: dist.Store, rank: int, size: int, patience: float) -> None:
        self.abort_signal, self._store, self._size = _C.AbortSignal(), store, size
        super().__init__(self.abort_signal.rank_status, rank, patience)

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        with contextlib.suppress(RuntimeError):
            self._store.set(_key_of(self._rank), "here")
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(_key_of(self._rank))

    def _describe_stall(self) -> str | None:
        own = self._own()
        # The store may be frozen with its host, or held by NCCL, which waits in it.
        _, asked = threads.start(self._find_absent, "bucketred-report")
        concurrent.futures.wait([asked], _STORE_PATIENCE_SECONDS)
        if self._has_ended(own):
            return None
        absent = asked.result() if asked.done() and not asked.exception() else None
        if isinstance(absent, int):
            return reports.stall_in_crowd(self._rank, own, absent)
        return reports.stall_at_start(self._rank, own.wait_ms / 1000, absent)

    def _find_absent(self) -> list[int] | int:
        """Or the first of a crowd."""
        present: list[int] = []
        absent: list[int] = []
        for rank in range(self._size):
            if rank >= _BATCH and len(present) >= _CROWD and present[_CROWD - 1] < self._rank:
                return present[0]
            (present if self._store.check([_key_of(rank)]) else absent).append(rank)
        return absent


def _key_of(rank: int) -> str:
    return f"bucketred/meeting/{rank}"
