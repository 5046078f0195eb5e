"""Measures bucketred beside torch, on whatever hardware it finds.

    python -m bucketred.bench                   A rank a GPU, or two ranks on the CPU
    python -m bucketred.bench steps moe gpt2    One section, on two models
    torchrun ... -m bucketred.bench             On the ranks that torchrun starts, on any hosts

It prints tables, and writes results.md, results.json and results.svg.
"""

import argparse
import datetime
import os
import platform
import re
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch
import torch.distributed as dist

import bucketred
from bucketred import _C
from bucketred.bench import _collectives, _host, _kernels, _muon, _steps, _zero
from bucketred.bench._models import WORKLOADS
from bucketred.bench._report import Report, Table
from bucketred.bench._run import Run, gather

SECTIONS: dict[str, Callable[[Run], Iterator[Table]]] = {
    "kernels": _kernels.measure,
    "collectives": _collectives.measure,
    "steps": _steps.measure,
    "scaling": _steps.measure_scaling,
    "hook": _steps.measure_hook,
    "zero": partial(_zero.measure, usual=["transformer", "moe", "small"], stages=(1, 2)),
    "zero3": partial(_zero.measure, usual=["transformer", "moe"], stages=(3,)),
    "zero3-host": _host.measure,
    "muon": _muon.measure,
    # Last, because the profiler leaves the heap in a state that slows the steps after it.
    "memory": _steps.measure_memory,
    "zero-memory": _zero.measure_memory,
}


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bucketred.bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    names = f"sections ({', '.join(SECTIONS)}) and models ({', '.join(WORKLOADS)}); default: all"
    add("names", nargs="*", metavar="name", help=names)
    add("--out", type=Path, default=Path("bucketred-bench"), help="default: %(default)s")
    add("--ranks", type=int, help="how many to start on this host, if torchrun has not")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, if there is a GPU")
    add("--backend", choices=["gloo", "nccl"], help="default: nccl, if each rank has a GPU")
    add("--repetitions", type=int, help="of every measurement, in place of its own number")
    add("--small", action="store_true", help="rehearse: a tiny bucket, and tiny forms of models")
    add("--no-memory", action="store_true", help="leave out the memory sections")
    add("--deepspeed", action="store_true", help="add DeepSpeed, which you install")
    args = parser.parse_intermixed_args(arguments)

    if unknown := [name for name in args.names if name not in (*SECTIONS, *WORKLOADS)]:
        parser.error(f"{unknown[0]} is none of {', '.join([*SECTIONS, *WORKLOADS])}")
    if args.repetitions is not None and args.repetitions < 2:
        parser.error("--repetitions must be at least 2, to have a spread")
    if args.ranks is not None and args.ranks < 1:
        parser.error("--ranks must be at least 1")
    cards = torch.cuda.device_count()
    args.device = args.device or ("cuda" if cards else "cpu")
    if args.device == "cuda" and not cards:
        parser.error("--device cuda needs a GPU, and torch finds none")
    if "RANK" in os.environ:
        args.ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    args.ranks = args.ranks or (cards if args.device == "cuda" else 2)
    can_use_nccl = args.device == "cuda" and args.ranks <= cards
    args.backend = args.backend or ("nccl" if can_use_nccl else "gloo")
    if args.backend == "nccl" and not can_use_nccl:
        parser.error("--backend nccl needs --device cuda, and a GPU for each rank")
    named = [name for name in SECTIONS if name in args.names]
    chosen = named or (["steps", "memory"] if args.names else list(SECTIONS))
    args.sections = [name for name in chosen if "memory" not in name or not args.no_memory]
    return args


def _join(args: argparse.Namespace) -> Run:
    device = torch.device("cpu")
    if args.device == "cuda":
        card = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        device = torch.device("cuda", card)
        torch.cuda.set_device(device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces every recording.
    dist.init_process_group(args.backend)
    models = [name for name in WORKLOADS if name in args.names]
    return Run(device, models, args.repetitions, args.deepspeed, args.small)


def _describe_machine(run: Run) -> dict[str, object]:
    """The hardware and the versions that the figures belong to, on this rank. Collective."""
    device, has_nccl = run.device, dist.get_backend() == "nccl"
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    wrapper = bucketred.DDP(torch.nn.Linear(1, 1).to(device))
    return {
        "date": datetime.date.today().isoformat(),
        "ranks": dist.get_world_size(),
        "hosts": len(set(gather(socket.gethostname()))),
        "backend": str(dist.get_backend()),
        "shared_memory": wrapper.stats()["shared_memory"],
        "gpu": run.card_name,
        "cuda_kernels": _C.is_fused(device) if device.type == "cuda" else None,
        "cpu": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "instructions": _C.best_instructions().name,
        "threads_a_rank": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "bucketred": next((each.version for each in distributions(name="bucketred")), None),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "python": platform.python_version(),
        "linux": platform.release(),
    }


def _open_report(folder: Path, machine: dict[str, object]) -> Report | None:
    """On rank 0. If it cannot write, every rank ends before anything is measured."""
    report, problem = None, ""
    if dist.get_rank() == 0:
        try:
            report = Report(folder, machine)
        except OSError as error:
            problem = f"Cannot write to {folder} ({error.strerror}). Name another with --out."
    if problem := gather(problem)[0]:
        sys.exit(problem)
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    args = _parse(arguments)
    if "RANK" not in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # As torchrun would, with a warning.
        torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={args.ranks}"]
        ours = ["-m", "--", "bucketred.bench", *arguments]
        os.execv(sys.executable, [sys.executable, "-m", *torchrun, *ours])

    run = _join(args)
    report = _open_report(args.out, _describe_machine(run))
    for section in args.sections:
        for table in SECTIONS[section](run):
            if report:
                report.add(section, table)
    if report:
        print(f"\nWrote results.md, results.json and results.svg to {args.out}.")
    dist.barrier()
    dist.destroy_process_group()
