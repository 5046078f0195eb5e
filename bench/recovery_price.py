"""What `min_ranks` costs while no rank is lost."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

import bucketred
from bucketred.bench._models import WORKLOADS
from bucketred.bench._report import Cell, Spread, Table
from bucketred.bench._run import Run, require
from bucketred.bench._training import Training, generator_for
from recovery_job import Job, Seat, pss_mib

MAIN_MODEL = "transformer"
_ACCUMULATED = 4  # Batches in a step that accumulates.
_WARM_UP = 3
_MEMORY_STEPS = 6


def _step(model: bucketred.DDP, batches: int, number: int) -> None:
    generator = generator_for(number)
    model.zero_grad()
    for _ in range(batches - 1):
        with model.no_sync():
            model(generator).backward()
    model(generator).backward()


def _have_same_gradients(one: bucketred.DDP, other: bucketred.DDP) -> bool:
    for ours, theirs in zip(one.parameters(), other.parameters(), strict=True):
        if ours.grad is None or theirs.grad is None:
            if ours.grad is not theirs.grad:
                return False
        elif not (ours.grad - theirs.grad).abs().max() <= 1e-4 * theirs.grad.abs().max():
            return False
    return True


def _timing_rank(seat: Seat, name: str, batches: int, transport: str, repetitions: int) -> None:
    seat.join()
    run = Run(torch.device("cpu"), [name], repetitions, deepspeed=False)
    training = Training(run, WORKLOADS[name])
    wrap = partial(bucketred.DDP, transport=transport)
    models = {
        # On another group: wrappers that take turns on one would cost each other their overlap.
        "without": wrap(training.module(), process_group=run.second_group),
        "with": wrap(training.module(), min_ranks=seat.size - 1),
    }

    def seconds(model: bucketred.DDP, number: int) -> float:
        return run.seconds(partial(_step, model, batches, number))

    timers = {label: partial(seconds, model) for label, model in models.items()}
    run.interleave(timers, range(_WARM_UP))
    for number in range(_WARM_UP, _WARM_UP + repetitions):
        times = run.interleave(timers, range(number, number + 1))
        if seat.rank == 0:
            seat.tell("timed", **{label: each for label, (each,) in times.items()})
    require(_have_same_gradients(*models.values()), "A step with min_ranks")
    dist.barrier()
    seat.tell("done")
    seat.wait_for_the_end()


def _time(ranks: int, name: str, batches: int, transport: str, count: int) -> dict[str, Cell]:
    without, with_it = [], []
    with Job(ranks) as job:
        job.start_all(_timing_rank, name, batches, transport, count)
        while (event := next(job.events("a step"))).kind == "timed":
            without.append(event["without"])
            with_it.append(event["with"])
    return {
        "Without, ms": Spread.of(without, 1e3),
        "With min_ranks, ms": Spread.of(with_it, 1e3),
        "Ratio": Spread.of_ratios(with_it, without),
        "Ratio of the worst": max(with_it) / max(without),
        "Steps": count,
    }


def measure_time(
    transports: list[str], models: list[str], ranks: int, repetitions: int | None
) -> Iterator[Table]:
    cases = [(name, 1) for name in models]
    if MAIN_MODEL in models:
        cases.insert(models.index(MAIN_MODEL) + 1, (MAIN_MODEL, _ACCUMULATED))
    rows = []
    for name, batches in cases:
        usual = WORKLOADS[name].repetitions // (1 if (name, batches) == (MAIN_MODEL, 1) else 2)
        title = name if batches == 1 else f"{name}, {batches} batches under no_sync"
        for transport in transports:
            cells = _time(ranks, name, batches, transport, repetitions or min(usual, 50))
            rows.append({"Model": title, "Transport": transport, **cells})
    note = "A step is zero_grad, forward and backward. Both wrappers take turns in one job."
    yield Table(f"A healthy step on {ranks} ranks, without and with min_ranks", rows, note)


def _memory_rank(seat: Seat, batches: int, transport: str, min_ranks: int | None) -> None:
    seat.join()
    model = bucketred.DDP(WORKLOADS[MAIN_MODEL].build(), transport=transport, min_ranks=min_ranks)
    for number in range(_WARM_UP + _MEMORY_STEPS):
        if number == _WARM_UP:
            seat.tell("warm")
        _step(model, batches, number)
    seat.tell("done")
    seat.wait_for_the_end()


def _peak_mib(ranks: int, batches: int, transport: str, min_ranks: int | None) -> float:
    with Job(ranks) as job:
        pids, samples = job.start_all(_memory_rank, batches, transport, min_ranks), []

        def sample() -> None:
            samples.append(statistics.fmean(map(pss_mib, pids)))

        next(job.events("the warm-up"))
        sample()
        next(each for each in job.events("the last step", sample) if each.kind == "done")
    return max(samples)


def measure_memory(transports: list[str], ranks: int) -> Iterator[Table]:
    with torch.device("meta"):
        gradients = sum(each.nbytes for each in WORKLOADS[MAIN_MODEL].build().parameters()) / 2**20
    rows: list[dict[str, Cell]] = []
    for batches in (1, _ACCUMULATED):
        for transport in transports:
            without, with_it = (_peak_mib(ranks, batches, transport, k) for k in (None, ranks - 1))
            rows.append(
                {
                    "Transport": transport,
                    "Batches a step": batches,
                    "Without, MiB": without,
                    "With min_ranks, MiB": with_it,
                    "Ratio": with_it / without,
                    "Added, in copies of the gradients": (with_it - without) / gradients,
                }
            )
    note = (
        f"The highest sample of the ranks' mean PSS in {_MEMORY_STEPS} steps, each figure from a "
        f"job of its own. The gradients are {gradients:.0f} MiB."
    )
    yield Table(f"Peak memory of one of {ranks} ranks, with the {MAIN_MODEL}", rows, note)
