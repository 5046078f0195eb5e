"""What `python -m bucketred.patch` does inside each process, once that has imported torch."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bucketred._comm import foreign
from bucketred._ddp.wrapper import DDP
from bucketred._reducer import optimizer_steps
from bucketred._util import imports
from bucketred.integrations import _fsdp, _wrapping
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.package import activation, presence
from bucketred.integrations.deepspeed.package.zero import InitWrapper

_MOST_METRICS = 16  # Elements in a collective that is taken for logging.
_WATCHED = ("allreduce", "reduce", "broadcast", "allgather", "_allgather_base", "gather", "barrier")
_POINT_TO_POINT = ("send", "recv", "recv_anysource")  # Not every back end counts these.
_OTHER_TRANSPORTS = ("mpi4py.MPI", "horovod", "ray", "torch_xla", "hivemind", "torchft")


def install(
    on_wrapper: Callable[[], None],
    on_engine: Callable[[], object],
    on_first_step: Callable[[bool], None],
) -> "TrafficWatch":
    """Puts `DDP` in the place of torch's wrapper. The callbacks are for sitecustomize.py's report.

    Args:
        on_first_step: Called at the first step of an optimizer, unless an engine was made before.
            It is told whether there are several ranks.
    """
    # As `DDP` itself, for scripts that compare `type(model)`. That includes the module which
    # defines torch's class. Its forward notes the running wrapper on the class that its global
    # names, and the compiler, to split graphs at buckets, looks on the class that it has imported.
    imports.rebind(DistributedDataParallel, DDP)
    DDP.__name__ = DistributedDataParallel.__name__  # Scripts unwrap by it. Pickle does not use it.
    is_waiting, traffic = True, TrafficWatch()

    def after_step(optimizer: Optimizer, _: bool) -> None:
        nonlocal is_waiting
        traffic.after_step(optimizer, optimizer_steps.steps_of(optimizer).finished)
        if is_waiting:
            is_waiting = False
            on_first_step(_is_one_of_several())

    optimizer_steps.listen()
    optimizer_steps.after_step.append(after_step)

    def construct(wrapper: DDP, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal is_waiting
        stock(*args, **kwargs)
        traffic.stop()
        if isinstance(wrapper, DeepSpeedEngine):
            is_waiting = False
            on_engine()
            if not presence.is_declined():
                activation.activate()
        elif not isinstance(wrapper, InitWrapper):
            on_wrapper()

    DDP.__init__ = imports.wrapped(DDP.__init__, construct)  # type: ignore[method-assign]
    _fsdp.patch_stock_classes()
    _wrapping.patch_stock_classes()
    activation.watch_under_patch()
    return traffic


def has_deepspeed_config() -> bool:
    return activation.is_active


def _is_one_of_several() -> bool:
    if dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


class TrafficWatch:
    """Tells whether ranks without a wrapper exchange anything that could be a gradient.

    FSDP, pipelines and averaging by hand all do. A script that only gathers its loss does not. In
    doubt the answer is yes: a collective counts unless it was seen to be small. It watches from an
    optimizer's first step until it sees such traffic, or is stopped.
    """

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
        if self._is_over or not (self._stock or _is_one_of_several()):
            return
        if count == 1 or not self._stock:
            sizes = [p.numel() for group in optimizer.param_groups for p in group["params"]]
            self._largest = max([self._largest, *sizes])
        if not self._stock:
            self._expected = foreign.all_collectives()
            for name in (*_WATCHED, *_POINT_TO_POINT):
                if stock := vars(dist.ProcessGroup).get(name):
                    self._stock[name] = stock
                    setattr(dist.ProcessGroup, name, self._watched(name))
        self._steps = max(self._steps, count)
        uses_other = any(name in sys.modules for name in _OTHER_TRANSPORTS)
        if uses_other or _has_rpc() or foreign.all_collectives() != self._expected:
            self.stop()

    def stop(self) -> None:
        self._is_over = True
        while self._stock:
            setattr(dist.ProcessGroup, *self._stock.popitem())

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
