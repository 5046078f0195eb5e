"""Trains one workload under several wrappers, on the same data."""

import copy
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from bucketred.bench._models import WORKLOADS, Workload
from bucketred.bench._run import Run, gather

Wrap = Callable[..., nn.Module]
Step = Callable[[int], None]  # Takes the step's number.

WARM_UP = range(6)
BARE = "bare"


def bare(module: nn.Module, **_: object) -> nn.Module:
    return module


def workloads(run: Run, usual: list[str] | None = None) -> Iterator[Workload]:
    fitting = [name for name, each in WORKLOADS.items() if not each.is_for_gpus]
    names = run.models or usual or (fitting if run.device.type == "cpu" else WORKLOADS)
    return (WORKLOADS[name].shrunk() if run.is_small else WORKLOADS[name] for name in names)


def generator_for(number: int) -> torch.Generator:
    """This rank's, for this step."""
    return torch.Generator().manual_seed(number * dist.get_world_size() + dist.get_rank())


def step(model: nn.Module, number: int) -> None:
    model.zero_grad()
    model(generator_for(number)).backward()


def time_steps(run: Run, steps: Mapping[str, Step], repetitions: int) -> dict[str, list[float]]:
    def seconds(step: Step, number: int) -> float:
        return run.seconds(partial(step, number))

    numbers = range(WARM_UP.stop, WARM_UP.stop + run.repetitions(repetitions))
    return run.interleave({label: partial(seconds, step) for label, step in steps.items()}, numbers)


class Training:
    def __init__(self, run: Run, workload: Workload) -> None:
        self.run, self.workload = run, workload
        torch.manual_seed(0)
        with run.device:
            self._original = workload.build().to(workload.dtype)
        parameters = list(self._original.parameters())
        count, millions = len(parameters), sum(map(torch.numel, parameters)) / 1e6
        self.title = f"{workload.title}: {millions:,.1f}M parameters in {count:,} tensors"

    def module(self) -> nn.Module:
        """A new one. No step changes the weights, so all share their memory."""
        aliases = {id(each): nn.Parameter(each.detach()) for each in self._original.parameters()}
        return copy.deepcopy(self._original, aliases)

    def failure(self, wrap: Wrap) -> str | None:
        """The error that a stock wrapper raises on any rank. Each tries on a group of its own,
        because the others of a group would wait for ever."""
        problem = None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = wrap(self.module(), process_group=self.run.solo_group)
                for number in WARM_UP:
                    step(model, number)
        except torch.OutOfMemoryError:
            problem = "out of memory"
        except RuntimeError as error:
            problem = re.split(r"[.,]\s|\n", str(error))[0]
        return next(filter(None, gather(problem)), None)

    def warm_up(self, wraps: Mapping[str, Wrap]) -> dict[str, nn.Module]:
        models = {label: wrap(self.module()) for label, wrap in wraps.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grad strides do not match")
            for number, model in itertools.product(WARM_UP, models.values()):
                step(model, number)
        return models

    def time(self, models: Mapping[str, nn.Module]) -> dict[str, list[float]]:
        """All end on the same data, so their gradients can then be compared."""
        steps = {label: partial(step, model) for label, model in models.items()}
        return time_steps(self.run, steps, self.workload.repetitions)


def wrong_ones(models: Mapping[str, nn.Module]) -> set[str]:
    """Those whose gradients are not the mean of the bare model's, on any rank. Collective."""
    wrong, size = set(), dist.get_world_size()
    for local, *reduced in zip(*(models[key].parameters() for key in (BARE, *models)), strict=True):
        mine = torch.zeros_like(local) if local.grad is None else local.grad
        # The last element carries the size of the terms, which the errors of rounding go by.
        totals = torch.cat([mine.flatten(), mine.abs().max().view(1)]).float()
        dist.all_reduce(totals)
        means = totals / size
        # A GPU's backward does not give the same bits twice.
        tolerance = 1e-5 if local.is_cpu and local.element_size() > 2 else 3e-2
        for label, parameter in zip(models, reduced, strict=True):
            got = torch.zeros_like(mine) if parameter.grad is None else parameter.grad
            error = (got.flatten() - means[:-1]).abs().max()
            if label != BARE and not error <= tolerance * means[-1]:
                wrong.add(label)
    return set().union(*gather(wrong))
