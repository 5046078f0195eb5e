"""What a survivor and the store hold, before and after many ranks were killed and replaced."""

import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import bucketred
from bucketred.bench._report import Cell, Table
from recovery_job import Event, Job, Seat, now, pss_mib

_RANKS = 3
_WITNESS = 1  # The one that is never killed. So rank 0 is among those that are.
_WARM_UP = 4
_CENSUS_SECONDS = 1.5
_AS_REPLACEMENT = {"BUCKETRED_REPLACEMENT": "1", "TORCH_GLOO_LAZY_INIT": "1"}
_MUST_NOT_GROW = ("Threads", "Descriptors", "Segments", "Store keys")


class Heavy(nn.Module):
    """Four buckets of 4 MiB and next to no arithmetic, so most kills fall inside a bucket."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(2**20) for _ in range(4))

    def forward(self, generator: torch.Generator) -> torch.Tensor:
        sums = torch.stack([weight.sum() for weight in self.weights])
        return sums @ torch.randn(len(sums), generator=generator)


def _rank(seat: Seat, transport: str) -> None:
    seat.join()
    module = Heavy()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    model = bucketred.DDP(module, min_ranks=_RANKS - 1, transport=transport, bucket_cap_mb=4)
    for step in model.steps(None, optimizer=optimizer):
        began = now()
        optimizer.zero_grad()
        model(seat.generator(step)).backward()
        optimizer.step()
        if seat.rank == _WITNESS:
            generation = model.stats()["generation"]
            seat.tell("stepped", ranks=model.ranks, generation=generation, seconds=now() - began)


def _step_of(job: Job, ranks: int) -> Event:
    """The next one, whose mean is over that many."""
    asked, events = now(), job.events(f"a step on {ranks} ranks")
    return next(each for each in events if each.time > asked and len(each["ranks"]) == ranks)


def _count(job: Job, pid: int) -> dict[str, float]:
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {
        "Threads": len(os.listdir(f"/proc/{pid}/task")),
        "Descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "Segments": len({line.split()[4] for line in maps if "memfd:bucketred" in line}),
        "Store keys": job.store.num_keys(),
        "PSS, MiB": pss_mib(pid),
    }


def _census(job: Job) -> dict[str, float]:
    """The least of each over some steps, since an old generation is dropped in the background."""
    counts: list[dict[str, float]] = []
    deadline = now() + _CENSUS_SECONDS
    while len(counts) < 3 or now() < deadline:
        step = _step_of(job, _RANKS)
        counts.append({"Generation": step["generation"], **_count(job, step.pid)})
    return {name: min(each[name] for each in counts) for name in counts[0]}


def _churn(transport: str, kills: int, seed: int) -> list[dict[str, float]]:
    """Returns a census from after the warm-up, and one from the end."""
    draw, censuses = random.Random(seed), []
    with Job(_RANKS) as job:
        pids = job.start_all(_rank, transport)
        for count in (_WARM_UP, kills):
            for _ in range(count):
                victim = draw.choice([rank for rank in range(_RANKS) if rank != _WITNESS])
                time.sleep(draw.random() * _step_of(job, _RANKS)["seconds"])
                job.kill(victim, pids[victim])
                _step_of(job, _RANKS - 1)
                pids[victim] = job.start(victim, _rank, transport, **_AS_REPLACEMENT)
                _step_of(job, _RANKS)
            censuses.append(_census(job))
    return censuses


def measure(transports: list[str], kills: int, seed: int) -> Iterator[Table]:
    rows: list[dict[str, Cell]] = []
    leaks = []
    for transport in transports:
        before, after = _churn(transport, kills, seed)
        rows.append({"Transport": transport, "When": "After the warm-up", **before})
        rows.append({"Transport": transport, "When": "At the end", **after})
        leaks += [
            f"{name} on {transport} grew from {before[name]} to {after[name]}."
            for name in _MUST_NOT_GROW
            if after[name] > before[name]
        ]
    note = "Each loss and each replacement makes a generation. The counts are one survivor's."
    yield Table(f"What is held over {kills} kills and replacements", rows, note)
    if leaks:
        sys.exit(" ".join(leaks))
