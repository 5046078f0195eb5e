"""A training step of the bare model, of stock DDP's settings and of bucketred."""

import gc
import inspect
import statistics
from collections.abc import Iterator
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.bench._models import SmallTensors, Workload
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import MIB, Moment, Run, gather, recording, require
from bucketred.bench._training import BARE, Training, Wrap, bare, step, workloads, wrong_ones

_FLAG_LABELS = {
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
    labelled = {
        ", ".join(["stock", *(_FLAG_LABELS[flag] for flag in each)]): each for each in settings
    }
    return {label: partial(DistributedDataParallel, **flags) for label, flags in labelled.items()}


def _ours(run: Run) -> dict[str, Wrap]:
    """One wrapper a group: two that take turns at random would cost each other their overlap. On
    NCCL, so would a second group."""
    wraps: dict[str, Wrap] = {"bucketred": bucketred.DDP}
    if run.device.type == "cpu":
        group = run.second_group
        wraps["bucketred, c10d"] = partial(bucketred.DDP, process_group=group, transport="c10d")
    return wraps


def _contenders(training: Training) -> tuple[dict[str, Wrap], dict[str, str]]:
    """Those that can train it, and the errors of the others."""
    stock = _stock(training.workload)
    failures = {label: text for label, wrap in stock.items() if (text := training.failure(wrap))}
    working = {label: wrap for label, wrap in stock.items() if label not in failures}
    return {BARE: bare, **working, **_ours(training.run)}, failures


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


def _counters(model: bucketred.DDP, repetitions: int) -> Row:
    stats = model.stats()
    rounds = stats["recent"][-repetitions:]
    early, resent = (
        statistics.fmean(each[key] for each in rounds) for key in ("early_launches", "bytes_resent")
    )
    return {
        "Buckets sent in backward": f"{early:.1f} of {stats['buckets']}",
        "MiB sent twice": resent / MIB,
    }


def _table(run: Run, workload: Workload) -> Table:
    training = Training(run, workload)
    wraps, failures = _contenders(training)
    models = training.warm_up(wraps)
    times = training.time(models)
    wrong = wrong_ones(models)
    require(not any(label.startswith("bucketred") for label in wrong), "bucketred's step")
    failures.update(dict.fromkeys(wrong, "It runs, and its gradients are not the mean"))

    costs = {key: [a - b for a, b in zip(times[key], times[BARE], strict=True)] for key in times}
    stock = [label for label in times if label.startswith("stock") and label not in wrong]
    best = min(stock, key=lambda label: statistics.median(costs[label]), default=None)
    rows: list[Row] = [{"Wrapper": BARE, "Step, ms": Spread.of(times[BARE], 1e3)}]
    for label in (*_stock(workload), *_ours(run)):
        if label in failures:
            rows.append({"Wrapper": label, "Step, ms": "fails"})
            continue
        model, row = models[label], Row(Wrapper=label)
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
        for label, wrap in _contenders(training)[0].items():
            held, peak = map(max, zip(*gather(_memory(run, training.module(), wrap)), strict=True))
            rows.append(Row(Wrapper=label, Held=held / MIB, Peak=peak / MIB))
        note = "MiB of tensors beyond the weights on one rank: after a step, and at its peak."
        yield Table(f"Memory. {training.title}", rows, note)


def _plan_again(run: Run, model: bucketred.DDP) -> float:
    """Replaces one parameter, and times the round that has to look at all of them anew."""
    layer = model.get_submodule("module.layers.0")
    layer.register_parameter("bias", nn.Parameter(layer.get_parameter("bias").detach().clone()))
    model.zero_grad()
    gather(None)
    return max(gather(run.seconds(model.reduce)))


def _scaling_row(run: Run, count: int) -> Row:
    workload = Workload("", partial(SmallTensors, count), repetitions=200 if count < 5000 else 40)
    training = Training(run, workload)
    stock = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    models = training.warm_up({BARE: bare, "Stock": stock, "bucketred": bucketred.DDP})
    times = training.time(models)
    require(not wrong_ones(models), "The step")
    ours, micro = models["bucketred"], 1e6 / count
    assert isinstance(ours, bucketred.DDP)

    row: Row = {"Parameters": count, "Bare step": Spread.of(times[BARE], micro)}
    for label in ("Stock", "bucketred"):
        costs = [a - b for a, b in zip(times[label], times[BARE], strict=True)]
        row[f"{label}'s cost"] = Spread.of(costs, micro)
    rounds = ours.stats()["recent"][-len(times[BARE]) :]
    row["Check for changes"] = Spread.of((each["check_seconds"] for each in rounds), micro)
    plans = [_plan_again(run, ours) for _ in range(min(7, run.repetitions(7)))]
    return {**row, "New plan": Spread.of(plans, micro)}


def measure_scaling(run: Run) -> Iterator[Table]:
    """How the work for each parameter grows with their number."""
    rows = [_scaling_row(run, count) for count in (2_000, 20_000)]
    yield Table("Microseconds a parameter, for tensors of 256 floats", rows)


def _hooked(stock: Wrap, transport: str, module: nn.Module) -> nn.Module:
    model = stock(module)
    assert isinstance(model, DistributedDataParallel)
    model.register_comm_hook(bucketred.HookState(transport=transport), bucketred.allreduce_hook)
    return model


def _hook_row(run: Run, workload: Workload) -> Row:
    training = Training(run, workload)
    stock = partial(DistributedDataParallel, gradient_as_bucket_view=True, **workload.stock_needs)
    if training.failure(stock):
        return {"Model": workload.title, "Built-in, ms": "fails"}
    hooks = {"Hook": "auto", "Hook on c10d": "c10d"}
    wraps = {label: partial(_hooked, stock, transport) for label, transport in hooks.items()}
    models = training.warm_up({BARE: bare, "Built-in": stock, **wraps})
    times = training.time(models)
    require(not wrong_ones(models), "The comm hook's step")
    ratios = {label: Spread.of_ratios(times[label], times["Built-in"]) for label in hooks}
    return {"Model": workload.title, "Built-in, ms": Spread.of(times["Built-in"], 1e3), **ratios}


def measure_hook(run: Run) -> Iterator[Table]:
    """A step of stock DDP with its built-in all-reduce, and with `bucketred.allreduce_hook`."""
    yield Table(
        "The comm hook in a stock DDP with bucket views",
        [_hook_row(run, workload) for workload in workloads(run, ["transformer", "moe", "small"])],
        "The hook's columns are its step's time over that of the built-in all-reduce.",
    )
