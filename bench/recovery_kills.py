"""The time from `kill -9` until training has gone on."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import recovery_ranks
from bucketred.bench._report import Cell, Spread, Table
from recovery_job import Event, Job, now
from recovery_ranks import FATAL_STEP, HEALTHY_STEPS, RANKS

Start = Callable[[Job, int | None], None]


@dataclass(frozen=True)
class Kill:
    victim: int
    moment: float | None  # A share of a healthy forward and backward. None is the last gradient.


@dataclass(frozen=True)
class Outcome:
    """In seconds, on the slowest survivor."""

    healthy: float  # Forward and backward, before the kill.
    until_used: float  # To the end of the first backward whose gradients are used.
    until_mended: float  # The same, of one in which the dead process had no part.
    dropped_steps: int


class Trial:
    """One job, and one kill."""

    def __init__(self, job: Job, kill: Kill) -> None:
        self._job, self._kill = job, kill
        self._survivors = [rank for rank in range(RANKS) if rank != kill.victim]
        self._events: list[Event] = []

    def run(self) -> Outcome:
        began = self._await("began", self._kill.victim, step=FATAL_STEP)
        if self._kill.moment is None:
            for rank in range(RANKS):
                self._await("at the end", rank)
        else:
            due = began.time + self._kill.moment * self._healthy(self._kill.victim)
            time.sleep(max(0, due - now()))
        killed = self._job.kill(began.rank, began.pid)

        used, mended = (
            [self._await("ended", rank, killed, is_used=True, **more) for rank in self._survivors]
            for more in ({}, {"is_mended": True})
        )
        if any(each["is_mended"] for each in self._seen("ended") if each.time < killed):
            self._job.fail("A rank was left out before any was killed")
        if len({(each["step"], each["weights"]) for each in mended}) > 1:
            self._job.fail("The survivors' weights differ")
        return Outcome(
            max(map(self._healthy, self._survivors)),
            max(each.time for each in used) - killed,
            max(each.time for each in mended) - killed,
            max(map(self._dropped_before, mended)),
        )

    def _seen(self, kind: str, rank: int | None = None) -> list[Event]:
        return [each for each in self._events if each.kind == kind and rank in (None, each.rank)]

    def _await(self, kind: str, rank: int, after: float = 0, **facts: object) -> Event:
        coming = self._job.events(f'"{kind}" of rank {rank}')
        while True:
            for event in self._seen(kind, rank):
                if event.time > after and facts.items() <= event.facts.items():
                    return event
            self._events.append(next(coming))

    def _healthy(self, rank: int) -> float:
        return statistics.median(
            self._await("ended", rank, step=step).time - self._await("began", rank, step=step).time
            for step in HEALTHY_STEPS
        )

    def _dropped_before(self, end: Event) -> int:
        steps = [each["step"] for each in self._seen("began", end.rank) if each.time < end.time]
        fatal = [step for step in steps if step >= FATAL_STEP]
        return len(fatal) - len(set(fatal))


def _try(start: Start, kill: Kill) -> Outcome:
    with Job(RANKS) as job:
        start(job, kill.victim if kill.moment is None else None)
        return Trial(job, kill).run()


def _row(label: str, outcomes: list[Outcome]) -> dict[str, Cell]:
    used = [each.until_used for each in outcomes]
    mended = [each.until_mended for each in outcomes]
    return {
        "Contender": label,
        "Healthy step, ms": Spread.of((each.healthy for each in outcomes), 1e3),
        "After the kill, ms": Spread.of(used, 1e3),
        "Worst": 1e3 * max(used),
        "Until one without it, ms": Spread.of(mended, 1e3),
        "Its worst": 1e3 * max(mended),
        "Steps dropped": sum(each.dropped_steps for each in outcomes),
    }


def measure(transports: list[str], peers: list[str], kills: int, seed: int) -> Iterator[Table]:
    ours: dict[str, Start] = {
        f"bucketred, {transport}": partial(recovery_ranks.start_bucketred, transport=transport)
        for transport in transports
    }
    theirs = {"torchft": recovery_ranks.start_torchft, "torchrun": recovery_ranks.start_torchrun}
    starts = {**ours, **{name: theirs[name] for name in peers}}
    anywhere: dict[str, list[Outcome]] = {label: [] for label in starts}
    at_the_end: dict[str, list[Outcome]] = {label: [] for label in ours}

    draw = random.Random(seed)
    for number in range(kills):
        # One moment from each equal part of the step, so that few kills still cover all of it.
        victim, moment = (seed + number) % RANKS, (number + draw.random()) / kills
        trials = [(label, Kill(victim, moment), anywhere) for label in starts]
        trials += [(label, Kill(victim, None), at_the_end) for label in ours]
        for label, kill, outcomes in draw.sample(trials, len(trials)):
            outcomes[label].append(_try(starts[label], kill))

    rows = [_row(label, outcomes) for label, outcomes in anywhere.items()]
    times = {label: [each.until_mended for each in anywhere[label]] for label in anywhere}
    for row, label in zip(rows, anywhere, strict=True):
        for own in ours if label in peers else ():
            row[f"Over {own}"] = Spread.of_ratios(times[label], times[own])
    note = (
        f"{kills} kills each. A healthy step is forward and backward on all {RANKS} ranks. The "
        "time after the kill ends with the first backward whose gradients are used. If the rank "
        "had given its share by then, the next backward pays for the recovery, so the ratios "
        "are of the times until one without it."
    )
    if "torchft" in peers:
        settings = (f"{key}={value}" for key, value in recovery_ranks.TORCHFT_LIGHTHOUSE.items())
        note += (
            f"\ntorchft has {', '.join(settings)}, a heartbeat every "
            f"{recovery_ranks.TORCHFT_HEARTBEAT_MS} ms, and "
            f"{recovery_ranks.TORCHFT_TIMEOUT.total_seconds():g} s for a collective."
        )
    yield Table(f"One of {RANKS} ranks is killed, anywhere in forward or backward", rows, note)
    if ours:
        yield Table(
            "It is killed when the survivors have their last gradient",
            [_row(label, outcomes) for label, outcomes in at_the_end.items()],
            "Nothing is left to compute, so this is the recovery alone.",
        )
