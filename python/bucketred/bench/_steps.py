"""A training step of the bare model, of stock DDP's settings and of bucketred."""

import gc
import inspect
import statistics
from collections.abc import Iterator
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.bench._allocations import recording
from bucketred.bench._models import Workload
from bucketred.bench._run import Moment, Run, gather, require
from bucketred.bench._table import Cell, Spread, Table
from bucketred.bench._training import BARE, Training, Wrap, bare, step, workloads, wrong_ones

_MIB = 2**20
_WORDS = {
    "gradient_as_bucket_view": "views",
    "batched_grad_copy": "batched",
    "find_unused_parameters": "find unused",
    "static_graph": "static",
}


def _stock(workload: Workload) -> dict[str, Wrap]:
    settings = [{}, {"gradient_as_bucket_view": True, **workload.stock_needs}]
    if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
        settings.append({**settings[1], "batched_grad_copy": True})
    settings.append({"gradient_as_bucket_view": True, "static_graph": True})
    labelled = {", ".join(["stock", *(_WORDS[flag] for flag in each)]): each for each in settings}
    return {label: partial(DistributedDataParallel, **flags) for label, flags in labelled.items()}


def _ours(run: Run) -> dict[str, Wrap]:
    """One wrapper a group: two that take turns at random would cost each other their overlap. On
    NCCL, so would a second group."""
    wraps: dict[str, Wrap] = {"bucketred": bucketred.DDP}
    if run.device.type == "cpu":
        group = run.second_group
        wraps["bucketred, c10d"] = partial(bucketred.DDP, process_group=group, transport="c10d")
    return wraps


def _contenders(
    run: Run, workload: Workload, training: Training
) -> tuple[dict[str, Wrap], dict[str, str]]:
    """Those that can train it, and the errors of the others."""
    stock = _stock(workload)
    failures = {label: text for label, wrap in stock.items() if (text := training.failure(wrap))}
    working = {label: wrap for label, wrap in stock.items() if label not in failures}
    return {BARE: bare, **working, **_ours(run)}, failures


def _tail(run: Run, model: nn.Module) -> float:
    """Seconds from the last gradient to the end of backward: what did not overlap. The last rank
    has the shortest, and that has no wait for another rank in it."""
    arrivals: list[Moment] = []
    hooks = [
        parameter.register_post_accumulate_grad_hook(lambda _: arrivals.append(Moment(run.device)))
        for parameter in model.parameters()
    ]
    tails = []
    for number in range(min(5, run.repetitions(5))):
        step(model, number)
        tails.append(Moment(run.device).seconds_since(arrivals[-1]))
    for hook in hooks:
        hook.remove()
    return statistics.median(map(min, zip(*gather(tails), strict=True)))


def _counters(model: bucketred.DDP, repetitions: int) -> dict[str, Cell]:
    stats = model.stats()
    rounds = stats["recent"][-repetitions:]
    early, resent = (
        statistics.fmean(each[key] for each in rounds) for key in ("early_launches", "bytes_resent")
    )
    return {
        "Buckets sent in backward": f"{early:.1f} of {stats['buckets']}",
        "MiB sent twice": resent / _MIB,
    }


def _table(run: Run, workload: Workload) -> Table:
    training = Training(run, workload)
    wraps, failures = _contenders(run, workload, training)
    models = training.warm_up(wraps)
    times = training.time(models)
    wrong = wrong_ones(models)
    require(not any(label.startswith("bucketred") for label in wrong), "bucketred's step")
    failures.update(dict.fromkeys(wrong, "It runs, and its gradients are not the mean"))

    costs = {key: [a - b for a, b in zip(times[key], times[BARE], strict=True)] for key in times}
    stock = [label for label in times if label.startswith("stock") and label not in wrong]
    best = min(stock, key=lambda label: statistics.median(costs[label]), default=None)
    rows: list[dict[str, Cell]] = [{"Wrapper": BARE, "Step, ms": Spread.of(times[BARE], 1e3)}]
    for label in (*_stock(workload), *_ours(run)):
        if label in failures:
            rows.append({"Wrapper": label, "Step, ms": "fails"})
            continue
        model, row = models[label], dict[str, Cell](Wrapper=label)
        counters = _counters(model, len(times[label])) if isinstance(model, bucketred.DDP) else {}
        row["Step, ms"] = Spread.of(times[label], 1e3)
        row["Cost, ms"] = Spread.of(costs[label], 1e3)
        if best:
            share = Spread.of_medians(costs[label], costs[best]) if counters else None
            row["Share of stock's cost"] = share
            speed = Spread.of_ratios(times[best], times[label]) if counters else None
            row["Times as fast as stock"] = speed
        rows.append({**row, "Tail, ms": 1e3 * _tail(run, model), **counters})

    notes = [f'Stock\'s best is "{best}".' if best else "No setting of stock's can train it."]
    notes += [f'"{label}" fails: {text}.' for label, text in failures.items()]
    return Table(training.title, rows, "\n".join(notes), ["Step, ms"], "ms a step, less is better")


def measure(run: Run) -> Iterator[Table]:
    for workload in workloads(run):
        yield _table(run, workload)
        gc.collect()


def _memory(run: Run, module: nn.Module, wrap: Wrap) -> tuple[float, float]:
    """Bytes of tensors beyond the weights: after the last steps, and at their peak."""
    with recording(run.device) as usage:
        # The profiler misses frees on Gloo's threads, which is where a broadcast's memory goes.
        model = wrap(module, init_sync=False)
        for number in range(5):
            if number == 3:
                usage.begin("steady")
            step(model, number)
    return usage.held, usage.peaks["steady"]


def measure_memory(run: Run) -> Iterator[Table]:
    for workload in workloads(run):
        training, rows = Training(run, workload), []
        for label, wrap in _contenders(run, workload, training)[0].items():
            held, peak = map(max, zip(*gather(_memory(run, training.module(), wrap)), strict=True))
            rows.append(dict[str, Cell](Wrapper=label, Held=held / _MIB, Peak=peak / _MIB))
        note = "MiB of tensors beyond the weights on one rank: after a step, and at its peak."
        yield Table(f"Memory. {training.title}", rows, note)
