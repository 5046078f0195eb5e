"""The monitor of peers (see [Note: heartbeats]), and the stall inspectors, which log that this rank
waits too long in one group, or has skipped a step."""

import abc
import concurrent.futures
import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._C import RankActivity, StatusSnapshot
from bucketred._monitor import reports, threads, watchdog

_log = logging.getLogger("bucketred")

_SHORTEST_SLEEP = 0.02

# Ranks are asked a batch at a time, the lowest first. One that finds many lower ranks waiting
# leaves the rest to them, so that a stall costs a number of queries that is linear in the ranks.
_BATCH, _MANY = 64, 8

_SAMPLED_RANKS = 8  # Those that are asked whether they wait, or have skipped a step too.
_SECONDS_TO_CATCH_UP = 2.0  # For them, to end the round that this rank has ended.
_STORE_TIMEOUT_SECONDS = 2.0
_PRESENCE_KEY = "bucketred/meeting/{}"  # Of a rank.


class PeerMonitor(_C.PeerMonitor):
    """It opens a port, and watches nobody until a membership rule says whom. The rule also gives
    the stall inspector the addresses of all ranks. Any thread may use it."""

    def __init__(
        self, secret: int, rank: int, token: int, peer_timeout: float | None, stall_seconds: float
    ) -> None:
        super().__init__(secret, token, peer_timeout)
        self.stall_inspector = StallInspector(self.rank_status, rank, secret, stall_seconds)


class _StallInspector(abc.ABC):
    """The watchdog's thread calls `check`. Each report may block, so it gets a thread."""

    def __init__(self, rank_status: _C.RankStatus, rank: int, stall_seconds: float) -> None:
        self.rank_status, self._rank, self._stall_seconds = rank_status, rank, stall_seconds
        self._reported_at, self._reported_wait = -math.inf, 0.0
        self._report: concurrent.futures.Future[None] | None = None
        watchdog.add(self.check)

    def set_stall_seconds(self, seconds: float) -> None:
        self._stall_seconds = seconds
        _C.wake_watchdog()

    def check(self) -> float:
        """Each report of one wait comes twice as late as the last."""
        now, waited = time.monotonic(), self.rank_status.snapshot().wait_ms / 1000
        is_reported = now - waited < self._reported_at
        due = max(self._stall_seconds, 2 * self._reported_wait * is_reported)
        if waited >= due and self._start_report(self._describe_stall):
            self._reported_at, self._reported_wait, due = now, waited, 2 * waited
        # This wait may end, and another begin.
        return max(min(due - waited, self._stall_seconds), _SHORTEST_SLEEP)

    def _start_report(self, describe: Callable[[], str | None]) -> bool:
        def report() -> None:
            if text := describe():
                _log.warning("%s", text)

        if self._report and not self._report.done():
            return False
        with contextlib.suppress(RuntimeError):  # No thread may be left to start.
            self._report = threads.start(report, "bucketred-report")[1]
            return True
        return False

    def _wait_has_ended(self, before: StatusSnapshot) -> bool:
        return self.rank_status.snapshot().wait_ms < max(before.wait_ms, 1)

    @abc.abstractmethod
    def _describe_stall(self) -> str | None:
        """None if the wait has ended meanwhile."""


class StallInspector(_StallInspector):
    """It learns what the other ranks are doing from their peer monitors."""

    def __init__(
        self, rank_status: _C.RankStatus, rank: int, secret: int, stall_seconds: float
    ) -> None:
        self.addresses: dict[int, str] = {}  # By rank, once they are known. Replace it whole.
        self._secret = secret
        self._skip_seen: float = 0
        super().__init__(rank_status, rank, stall_seconds)

    def check(self) -> float:
        seconds, own = super().check(), self.rank_status.snapshot()
        if own.skipped_before > self._skip_seen:
            if not self._start_report(lambda: self._describe_skip(own)):
                return _SHORTEST_SLEEP
            self._skip_seen = max(self._skip_seen, own.skipped_before)
        return seconds

    def is_awaited_in_a_round(self) -> bool:
        """Whether one of the next few ranks waits in a round that this rank has not begun."""
        return any(it.is_in_round for it in self._sample_with_equal_rounds())

    def is_awaited(self) -> bool:
        """Whether one of them has long waited for a ledger, while this rank's group is idle."""
        is_waited_for = any(
            it.is_in_round or it.activity in (RankActivity.assembly, RankActivity.boundary)
            for it in self._sample_with_equal_rounds()
            if it.wait_ms > _SECONDS_TO_CATCH_UP * 1000
        )
        activity = self.rank_status.snapshot().activity
        return is_waited_for and activity in (RankActivity.outside, RankActivity.after_forward)

    def _sample(self) -> dict[int, StatusSnapshot]:
        """Asks the few ranks that follow this one, and returns those that reply."""
        addresses = self.addresses
        others = sorted(addresses.keys() - {self._rank}, key=lambda r: (r < self._rank, r))
        replies = _C.query_status({r: addresses[r] for r in others[:_SAMPLED_RANKS]}, self._secret)
        return {rank: it for rank, it in replies.items() if isinstance(it, StatusSnapshot)}

    def _sample_with_equal_rounds(self) -> list[StatusSnapshot]:
        rounds = self.rank_status.snapshot().rounds
        return [it for it in self._sample().values() if it.rounds == rounds]

    def _describe_stall(self) -> str | None:
        own, addresses = self.rank_status.snapshot(), self.addresses
        if not addresses:
            return reports.stall_at_start(self._rank, own, None)
        others = sorted(item for item in addresses.items() if item[0] != self._rank)
        replies: reports.Replies = {self._rank: own}
        for start in range(0, len(others), _BATCH):
            lower = [r for r, it in replies.items() if r < self._rank and reports.is_waiting(it)]
            if len(lower) >= _MANY:
                return reports.stall_among_many(self._rank, own, min(lower))
            replies |= _C.query_status(dict(others[start : start + _BATCH]), self._secret)
            if self._wait_has_ended(own):
                return None
        return reports.stall(self._rank, own, replies)

    def _describe_skip(self, own: StatusSnapshot) -> str | None:
        """None if the others have skipped that step too, or as many. It is reported only once."""
        deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
        while True:
            fewer = {
                rank: it.rounds
                for rank, it in self._sample().items()
                if it.dropped < own.dropped and it.skipped_before < own.skipped_before
            }
            if behind := sorted(rank for rank in fewer if fewer[rank] >= own.skipped_before):
                self._skip_seen = math.inf
                return reports.skipped_step(self._rank, own.skipped_before, behind)
            if not fewer or time.monotonic() > deadline:
                return None
            time.sleep(_SHORTEST_SLEEP)


class MeetingStallInspector(_StallInspector):
    """For ranks that meet on the user's group, and have no peer monitors yet. Each that has come
    holds a key in the store."""

    def __init__(self, group: dist.ProcessGroup, stall_seconds: float) -> None:
        self.abort_signal = _C.AbortSignal()
        self._store, self._size = _compat.group_store(group), group.size()
        super().__init__(self.abort_signal.rank_status, group.rank(), stall_seconds)

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        with contextlib.suppress(RuntimeError):
            self._store.set(_PRESENCE_KEY.format(self._rank), "here")
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(_PRESENCE_KEY.format(self._rank))

    def _describe_stall(self) -> str | None:
        own = self.rank_status.snapshot()
        # The store may be frozen with its host, or held by NCCL, which waits in it.
        _, asked = threads.start(self._find_absent, "bucketred-report")
        concurrent.futures.wait([asked], _STORE_TIMEOUT_SECONDS)
        if self._wait_has_ended(own):
            return None
        absent = asked.result() if asked.done() and not asked.exception() else None
        if isinstance(absent, int):
            return reports.stall_among_many(self._rank, own, absent)
        return reports.stall_at_start(self._rank, own, absent)

    def _find_absent(self) -> list[int] | int:
        """The absent ranks or, if many lower ranks wait too, the lowest of those."""
        present: list[int] = []
        for rank in range(self._size):
            if rank >= _BATCH and len(present) >= _MANY and present[_MANY - 1] < self._rank:
                return present[0]
            if self._store.check([_PRESENCE_KEY.format(rank)]):
                present.append(rank)
        return sorted(set(range(self._size)) - set(present))
