"""Puts `DDP` in the place of torch's wrapper, for the whole process."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from bucketred._ddp import DDP


def install(on_wrapper: Callable[[], None], on_step_without_wrapper: Callable[[], None]) -> None:
    """The callbacks tell whether it is of use. The second comes at most once, on several ranks."""
    _rebind()
    DDP.__name__ = DistributedDataParallel.__name__  # Scripts unwrap by it. Pickle does not use it.
    is_waiting = True

    def after_step(*_: Any) -> None:
        nonlocal is_waiting
        if is_waiting and not torch.compiler.is_compiling():
            is_waiting = False
            if dist.is_initialized() and dist.get_world_size() > 1:
                on_step_without_wrapper()

    step_hook = register_optimizer_step_post_hook(after_step)
    construct = DDP.__init__

    @functools.wraps(construct)
    def construct_and_tell(*args: Any, **kwargs: Any) -> None:
        construct(*args, **kwargs)
        step_hook.remove()
        on_wrapper()

    DDP.__init__ = construct_and_tell  # type: ignore[method-assign]


def _rebind() -> None:
    """In every module so far but ours, and as `DDP` itself, for scripts that compare `type(model)`.

    That includes the module which defines torch's class. Its forward notes the running wrapper on
    the class that its global names, and the compiler, to split graphs at buckets, looks on the
    class that it has imported. So the two must be the same, whichever was imported first.
    """
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] != "bucketred":
            names = vars(module)
            names.update({key: DDP for key in names if names[key] is DistributedDataParallel})
