"""Times a step of the bare model, of stock DDP's fast settings and of bucketred, interleaved.

    torchrun --standalone --nproc-per-node 2 bench/step.py [small transformer moe tower]

A step is zero_grad, forward and backward, and takes as long as its slowest rank. Each repetition
runs every contender once, on the same data, in a shuffled order. The ratio is the median over
repetitions of bucketred's time divided by that of the stock setting with the lowest median.
Figures in brackets are quartiles.
"""

import argparse
import inspect
import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile, record_function

import bucketred
from models import WORKLOADS, Workload

Wrap = Callable[..., nn.Module]

WARM_UP_STEPS = 12
MIB = 2**20


def contenders(workload: Workload) -> dict[str, Wrap]:
    stock = partial(DistributedDataParallel, gradient_as_bucket_view=True, **workload.stock_needs)
    wraps: dict[str, Wrap] = {"bare": lambda module, **_: module, "stock, views": stock}
    if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
        wraps["stock, views + batched copy"] = partial(stock, batched_grad_copy=True)
    return {**wraps, "bucketred": bucketred.DDP}


def build(workload: Workload, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return workload.build().to(device)


def step(model: nn.Module, number: int, device: torch.device) -> None:
    model.zero_grad()
    generator = torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())
    model(generator, device).backward()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_steps(
    models: dict[str, nn.Module], repetitions: int, device: torch.device
) -> dict[str, list[float]]:
    """Milliseconds. All contenders end on the same data, so their gradients can be compared."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for number in range(WARM_UP_STEPS, WARM_UP_STEPS + repetitions):
        for name in random.Random(number).sample(list(models), len(models)):
            dist.all_reduce(torch.zeros(1, device=device))
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            began = time.perf_counter()
            step(models[name], number, device)
            times[name].append(1000 * (time.perf_counter() - began))
    slowest = torch.tensor(list(times.values()), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return dict(zip(times, slowest.tolist(), strict=True))


def check_gradients(bare: nn.Module, model: nn.Module) -> None:
    for (name, local), reduced in zip(bare.named_parameters(), model.parameters(), strict=True):
        mean = torch.zeros_like(local) if local.grad is None else local.grad / dist.get_world_size()
        dist.all_reduce(mean)
        got = torch.zeros_like(mean) if reduced.grad is None else reduced.grad
        if (got - mean).abs().max() > 1e-3 * mean.abs().max() + 1e-12:
            raise SystemExit(f"The gradient of {name} is not the mean over ranks.")


def measure_memory(workload: Workload, wrap: Wrap, device: torch.device) -> tuple[float, float]:
    """MiB of tensors beyond the weights: after the last steps, and at their peak."""
    module, steady = build(workload, device), 4
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        # The profiler misses frees on Gloo's threads, which is where a broadcast's memory goes.
        model = wrap(module, init_sync=False)
        for number in range(steady):
            step(model, number, device)
        with record_function("steady"):
            for number in range(steady, 2 * steady):
                step(model, number, device)
    assert recording.profiler is not None and recording.profiler.kineto_results is not None
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = peak = 0
    for event in events:
        if event.name() == "steady":
            peak = held
        elif event.name() == "[memory]" and event.device_type().name.lower() == device.type:
            held += event.nbytes()
            peak = max(peak, held)
    return held / MIB, peak / MIB


def spread(values: list[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report_memory(name: str, device: torch.device) -> None:
    workload = WORKLOADS[name]
    sizes = {
        label: measure_memory(workload, wrap, device)
        for label, wrap in contenders(workload).items()
    }
    if dist.get_rank() == 0:
        print(f"\n{name}: MiB of tensors beyond the weights, after a step and at its peak")
        for label, (held, peak) in sizes.items():
            print(f"  {label:28}{held:.1f}, {peak:.1f}", flush=True)


def report_time(name: str, repetitions: int, device: torch.device) -> None:
    workload = WORKLOADS[name]
    wraps = contenders(workload)
    models = {label: wrap(build(workload, device)) for label, wrap in wraps.items()}
    for number in range(WARM_UP_STEPS):
        for model in models.values():
            step(model, number, device)
    ours = models["bucketred"]
    assert isinstance(ours, bucketred.DDP)
    before = ours.stats()
    times = time_steps(models, repetitions, device)
    check_gradients(models["bare"], ours)
    if dist.get_rank() != 0:
        return

    parameters = list(ours.parameters())
    print(f"\n{name}: {sum(p.numel() for p in parameters) / 1e6:.1f}M in {len(parameters)} tensors")
    for label, values in times.items():
        print(f"  {label:28}{spread(values, 1)} ms")
    best = min(
        (label for label in times if label.startswith("stock")),
        key=lambda label: statistics.median(times[label]),
    )
    ratios = [a / b for a, b in zip(times["bucketred"], times[best], strict=True)]
    sent, resent = (ours.stats()[key] - before[key] for key in ("bytes_sent", "bytes_resent"))
    print(f"  bucketred / {best}: {spread(ratios, 2)}")
    print(
        f"  sent {sent / repetitions / MIB:.1f} MiB a step; {resent} bytes again in all", flush=True
    )


def start(description: str) -> tuple[argparse.Namespace, torch.device]:
    """Reads the command line, and joins the process group."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--repetitions", type=int, help="default: 200 for small, 40 for the others")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--no-memory", action="store_true", help="skip the memory measurement")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if (args.repetitions is not None and args.repetitions < 2) or "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, and with at least 2 repetitions")

    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces every recording.
    dist.init_process_group(args.backend)
    if dist.get_rank() == 0:
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        print(f"torch {torch.__version__}, {dist.get_world_size()} ranks, {args.backend}, {where}")
    return args, device


def main() -> None:
    args, device = start(__doc__)
    for name in args.workloads or WORKLOADS:
        report_time(name, args.repetitions or WORKLOADS[name].repetitions, device)
    # Last, because the profiler leaves the heap in a state that slows the steps after it.
    for name in [] if args.no_memory else args.workloads or WORKLOADS:
        report_memory(name, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
