"""What stage 3 costs the host for each layer. On a GPU, that is time in which no kernel starts."""

import copy
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import torch
from torch import nn

import bucketred
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import Run, require

_LAYERS, _WIDTH = 96, 128  # The narrowest weights that are sharded.


def _run_once(module: nn.Module, x: torch.Tensor, has_backward: bool) -> torch.Tensor:
    """Backward goes to the input alone, so it reads every weight and reduces nothing."""
    output: torch.Tensor = module(x)
    return torch.autograd.grad(output.sum(), x)[0] if has_backward else output


def _time(run: Run, action: Callable[[], object], _: int) -> float:
    return run.seconds_each(action, 3)


def measure(run: Run) -> Iterator[Table]:
    """Each layer is a unit. One row goes through them, and all fit in a bucket, so they stay
    gathered: neither kernels nor gathers count."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, device=run.device) for _ in range(_LAYERS)))
    for layer in plain:
        nn.init.orthogonal_(cast(nn.Linear, layer).weight)
    x = torch.ones(1, _WIDTH, device=run.device, requires_grad=True)
    modules = {"plain": plain, "sharded": copy.deepcopy(plain)}
    model, _ = bucketred.shard(modules["sharded"], stage=3, units=nn.Linear, bucket_cap_mb=8)
    rows: list[Row] = []
    for label, has_backward in {"Forward": False, "Forward and backward": True}.items():
        actions = {key: partial(_run_once, each, x, has_backward) for key, each in modules.items()}
        with model.serving():
            is_right = torch.allclose(actions["plain"](), actions["sharded"](), atol=1e-4)
        require(is_right, "bucketred's sharded forward")
        timers = {key: partial(_time, run, action) for key, action in actions.items()}
        times = run.interleave(timers, range(run.repetitions(50)))
        added = map(operator.sub, times["sharded"], times["plain"])
        row: Row = {"Pass": label, "Plain, µs": Spread.of(times["plain"], 1e6 / _LAYERS)}
        rows.append(row | {"Stage 3 adds, µs": Spread.of(added, 1e6 / _LAYERS)})
    yield Table(f"Host time for each of {_LAYERS} linear layers of width {_WIDTH}", rows)
