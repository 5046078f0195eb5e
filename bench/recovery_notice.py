"""The time from `kill -9` to the last survivor's PeerLost, without `min_ranks`."""

import time
from collections.abc import Iterator

import torch
from torch import nn

import bucketred
from bucketred.bench._report import Cell, Table
from recovery_job import Job, Seat

SIZES = [3, 8, 32]
_KILLS = 3


def _rank(seat: Seat, transport: str, victim: int, waiters: list[int]) -> None:
    """No rank ends, which would wake the others."""
    seat.join()
    model = bucketred.DDP(nn.Linear(64, 64), transport=transport)
    model(torch.ones(64)).sum().backward()
    seat.tell("ready")
    if seat.rank in waiters:
        try:
            model(torch.ones(64)).sum().backward()
        except bucketred.PeerLost as error:
            seat.tell("raised", is_named=f"Rank {victim} has died" in str(error))
    seat.wait_for_the_end()


def _seconds(size: int, transport: str, victim: int, waiters: list[int]) -> float:
    with Job(size) as job:
        pids, events = job.start_all(_rank, transport, victim, waiters), job.events("a rank")
        for _ in range(size):
            next(events)
        time.sleep(0.1)
        killed = job.kill(victim, pids[victim])
        raised = [next(events) for _ in waiters]
        if not all(each["is_named"] for each in raised):
            job.fail("A survivor has not named the dead rank")
        return max(each.time for each in raised) - killed


def measure(transports: list[str]) -> Iterator[Table]:
    rows: list[dict[str, Cell]] = []
    for transport in transports:
        for size in SIZES:
            row: dict[str, Cell] = {"Transport": transport, "Ranks": size}
            for label in ("All wait", "One waits"):
                times = []
                for victim in range(_KILLS):
                    others = [rank for rank in range(size) if rank != victim]
                    waiters = others if label == "All wait" else [others[size // 3]]
                    times.append(_seconds(size, transport, victim, waiters))
                row[f"{label}, ms"] = 1e3 * max(times)
            rows.append(row)
    note = f"The worst of {_KILLS} kills. Survivors that do not wait are outside the reducer."
    yield Table("From the kill to the last PeerLost, without min_ranks", rows, note)
