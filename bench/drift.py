"""What the drift check costs a step: two wrappers, with it and without, that take turns.

    torchrun --standalone --nproc-per-node 2 bench/drift.py

The steps' ratio is of sums, since only some steps are sampled. It is often lost in the noise, so
the processor time inside the check's own calls is measured too.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import bucketred
from bucketred._diagnostics.drift import DriftCheck
from bucketred.bench._models import WORKLOADS

_PERIOD = 61


class _Job:
    def __init__(self, name: str, check_drift: bool) -> None:
        self._model = bucketred.DDP(WORKLOADS[name].build(), check_drift=check_drift)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-6)
        self.seconds = self.inside = 0.0  # Of this thread's processor time.
        for handlers in self._model._reducer._handlers.values():
            for index, handler in enumerate(handlers):
                if isinstance(handler.__self__, DriftCheck):
                    handlers[index] = functools.partial(self._timed, handler)

    def _timed(self, call: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        began = time.thread_time()
        call(*args, **kwargs)
        self.inside += time.thread_time() - began

    def step(self, number: int) -> None:
        generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
        began = time.thread_time()
        self._optimizer.zero_grad()
        self._model(generator).backward()
        self._optimizer.step()
        self.seconds += time.thread_time() - began


def _measure(name: str, warm_up: int, periods: int) -> str:
    on, off = jobs = _Job(name, True), _Job(name, False)
    number, ratios, shares, steps = 0, [], [], []
    for count in (warm_up, *[_PERIOD] * periods):
        on.seconds = on.inside = off.seconds = off.inside = 0.0
        for _ in range(count):
            number += 1
            for job in jobs if number % 2 else jobs[::-1]:
                job.step(number)
        ratios.append(on.seconds / off.seconds)
        shares.append((on.inside - off.inside) / off.seconds)
        steps.append(off.seconds / count)
    low, *_, high = sorted(ratios[1:] * 2)
    return (
        f"{name}: a step takes {1e3 * statistics.median(steps[1:]):.1f} ms. With the check, "
        f"{statistics.median(ratios[1:]):.4f} times that ({low:.3f} to {high:.3f}). Its calls take "
        f"{statistics.mean(shares[1:]):.3%}, and {shares[0]:.3%} in the first {warm_up} steps."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["transformer", "moe", "small"]
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=models)
    parser.add_argument("--warm-up", type=int, default=40)
    parser.add_argument("--periods", type=int, default=4, help=f"of {_PERIOD} steps each")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    for name in args.models:
        text = _measure(name, args.warm_up, args.periods)
        if dist.get_rank() == 0:
            print(text, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
