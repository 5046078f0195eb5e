"""Puts `DDP` in the place of torch's wrapper, for the whole process."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from bucketred import _imports
from bucketred._ddp import DDP
from bucketred._deepspeed.engine import Engine
from bucketred._takeover import switch
from bucketred._takeover.zero import Holder
from bucketred.integrations import _clipping, _slices


def install(
    asks_for_deepspeed: bool,
    on_wrapper: Callable[[], None],
    on_engine: Callable[[], object],
    on_first_step: Callable[[bool], None],
) -> None:
    """The callbacks tell whether it is of use. The last hears whether there are several ranks."""
    _rebind()
    DDP.__name__ = DistributedDataParallel.__name__  # Scripts unwrap by it. Pickle does not use it.
    is_waiting = True

    def after_step(*_: Any) -> None:
        nonlocal is_waiting
        if is_waiting and not torch.compiler.is_compiling():
            is_waiting = False
            on_first_step(dist.is_initialized() and dist.get_world_size() > 1)

    step_hook = register_optimizer_step_post_hook(after_step)
    construct = DDP.__init__

    @functools.wraps(construct)
    def construct_and_tell(self: DDP, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if isinstance(self, Engine):
            step_hook.remove()
            on_engine()
        elif not isinstance(self, Holder):
            if not asks_for_deepspeed:
                step_hook.remove()
            on_wrapper()

    DDP.__init__ = construct_and_tell  # type: ignore[method-assign]
    _imports.after_import("accelerate.accelerator", _clipping.install)
    _imports.after_import("transformers.trainer", _slices.install)
    switch.stand_by_under_patch(asks_for_deepspeed)


def _rebind() -> None:
    """As `DDP` itself, for scripts that compare `type(model)`.

    That includes the module which defines torch's class. Its forward notes the running wrapper on
    the class that its global names, and the compiler, to split graphs at buckets, looks on the
    class that it has imported. So the two must be the same, whichever was imported first.
    """
    _imports.rebind(DistributedDataParallel, DDP)
