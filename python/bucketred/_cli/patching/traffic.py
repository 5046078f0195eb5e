"""Tells whether ranks that train without a wrapper exchange anything that could be a gradient.

FSDP, pipelines and averaging by hand all do. A script that only gathers its loss does not. In doubt
the answer is yes: a collective counts unless it was seen to be small.
"""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from bucketred._comm import foreign

_MOST_METRICS = 16  # Elements in a collective that is taken for logging.
_WATCHED = ("allreduce", "reduce", "broadcast", "allgather", "_allgather_base", "gather", "barrier")
_POINT_TO_POINT = ("send", "recv", "recv_anysource")  # Not every back end counts these.
_OTHER_TRANSPORTS = ("mpi4py.MPI", "horovod", "ray", "torch_xla", "hivemind", "torchft")


def is_one_of_several() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


class TrafficWatch:
    """From an optimizer's first step until it sees such traffic, or is stopped."""

    def __init__(self) -> None:
        self._is_over = False
        self._steps = 0
        self._largest = 0  # The elements of the largest parameter.
        self._expected = 0  # The count of collectives, if all since the first step were small.
        self._stock: dict[str, Any] = {}

    @property
    def has_trained_alone(self) -> bool:
        """What came before the first step is unknown, so one step shows nothing."""
        return not self._is_over and self._steps > 1

    def after_step(self, optimizer: Optimizer, count: int) -> None:
        """`count` is the number of steps that this optimizer has taken."""
        if self._is_over or not (self._stock or is_one_of_several()):
            return
        if count == 1 or not self._stock:
            sizes = [p.numel() for group in optimizer.param_groups for p in group["params"]]
            self._largest = max([self._largest, *sizes])
        if not self._stock:
            self._start()
        self._steps = max(self._steps, count)
        uses_other = any(name in sys.modules for name in _OTHER_TRANSPORTS)
        if uses_other or _has_rpc() or foreign.all_collectives() != self._expected:
            self.stop()

    def stop(self) -> None:
        self._is_over = True
        while self._stock:
            setattr(dist.ProcessGroup, *self._stock.popitem())

    def _start(self) -> None:
        self._expected = foreign.all_collectives()
        for name in (*_WATCHED, *_POINT_TO_POINT):
            if stock := vars(dist.ProcessGroup).get(name):
                self._stock[name] = stock
                setattr(dist.ProcessGroup, name, self._watched(name))

    def _watched(self, name: str) -> Any:
        stock = getattr(dist.ProcessGroup, name)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            before = foreign.all_collectives()
            work = stock(*args, **kwargs)
            size = min(_sizes([*args, *kwargs.values()]), default=0)
            is_small = size <= _MOST_METRICS and size < self._largest
            if is_small and name not in _POINT_TO_POINT:
                self._expected += foreign.all_collectives() - before
            elif "gather" not in name:  # Even after the last step, this may average the weights.
                self.stop()
            return work

        return method


def _sizes(values: list[Any]) -> list[int]:
    nested = [size for each in values if isinstance(each, list) for size in _sizes(each)]
    return [*nested, *(each.numel() for each in values if isinstance(each, torch.Tensor))]


def _has_rpc() -> bool:
    api = sys.modules.get("torch.distributed.rpc.api")
    try:
        return bool(api and api.get_worker_info())
    except RuntimeError:
        return False
