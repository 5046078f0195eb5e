"""What insight costs a step: this checkout, with and without its options, beside another.

    python bench/insight.py PATH/TO/ANOTHER/CHECKOUT

Two versions cannot share a process, so each has two ranks of its own, and they take turns step by
step. A process can be lucky with its memory, so all are started anew several times.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parents[1]
_STEPS = {"transformer": 30, "moe": 40, "small": 100}
_WARM_UP = 40  # Past the first rounds, in which more is looked at.
_OPTIONS: dict[str, dict[str, Any]] = {
    "find_nonfinite": {"find_nonfinite": True},
    "a check of the replicas": {"check_replicas_every": 1},
}


def _serve(rank: int, store: str, name: str, options: dict[str, Any]) -> None:
    """Takes a step for each line that it reads, and prints the seconds."""
    import torch
    import torch.distributed as dist

    import bucketred
    from bucketred.bench._models import WORKLOADS

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = bucketred.DDP(WORKLOADS[name].build(), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for line in sys.stdin:
        generator = torch.Generator().manual_seed(2 * int(line) + rank)
        began = time.perf_counter()
        optimizer.zero_grad()
        model(generator).backward()
        optimizer.step()
        print(time.perf_counter() - began, flush=True)


@contextlib.contextmanager
def _job(checkout: Path, name: str, options: dict[str, Any]) -> Iterator[Callable[[int], float]]:
    """Yields a function that runs a step of that number, and gives the slower rank's seconds."""
    environment = {**os.environ, "PYTHONPATH": str(checkout / "python")}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks: list[Any] = []
        for rank in range(2):
            orders = json.dumps([rank, f"{folder}/store", name, options])
            command, pipe = [sys.executable, __file__, "--serve", orders], subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)
            ranks.append(stack.enter_context(process))

        def step(number: int) -> float:
            for process in ranks:
                print(number, file=process.stdin, flush=True)
            return max(float(process.stdout.readline()) for process in ranks)

        yield step


def _measure(name: str, contenders: dict[str, tuple[Path, dict[str, Any]]]) -> dict[str, float]:
    """The first contender's median step in ms, and each other's median ratio to it."""
    times = defaultdict(list)
    with contextlib.ExitStack() as stack:
        jobs = {
            label: stack.enter_context(_job(checkout, name, options))
            for label, (checkout, options) in contenders.items()
        }
        for number in range(_WARM_UP + _STEPS[name]):
            for label in random.Random(number).sample(list(jobs), len(jobs)):
                times[label].append(jobs[label](number))
    base, *others = (times[label][_WARM_UP:] for label in contenders)
    ratios = [statistics.median(a / b for a, b in zip(each, base, strict=True)) for each in others]
    return dict(zip(contenders, [1e3 * statistics.median(base), *ratios], strict=True))


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        return _serve(*json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout to compare with")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=_STEPS, default=list(_STEPS))
    parser.add_argument("--options", action="store_true", help="measure the options too")
    args = parser.parse_args()
    if not (args.other / "python" / "bucketred").is_dir():
        parser.error(f"{args.other} is no checkout of bucketred")
    contenders: dict[str, tuple[Path, dict[str, Any]]] = {
        "the other's step, ms": (args.other, {}),
        "the defaults": (_HERE, {}),
        **{label: (_HERE, options) for label, options in _OPTIONS.items() if args.options},
    }
    for name in args.models:
        starts = [_measure(name, contenders) for _ in range(args.starts)]
        for label in contenders:
            low, *_, high = values = sorted([start[label] for start in starts] * 2)
            middle = statistics.median(values)
            print(f"{name}, {label}: {middle:.3f} ({low:.3f} to {high:.3f})", flush=True)


if __name__ == "__main__":
    main()
