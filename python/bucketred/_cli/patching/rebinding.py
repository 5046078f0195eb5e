"""Puts `DDP` in the place of torch's wrapper, for the whole process."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bucketred._cli.patching.traffic import TrafficWatch, is_one_of_several
from bucketred._ddp.wrapper import DDP
from bucketred._reducer import optimizer_steps
from bucketred._util import imports
from bucketred.integrations import _fsdp, _wrapping
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.package import activation
from bucketred.integrations.deepspeed.package.zero import InitWrapper


def install(
    asks_for_deepspeed: bool,
    on_wrapper: Callable[[], None],
    on_engine: Callable[[], object],
    on_first_step: Callable[[bool], None],
) -> TrafficWatch:
    """Applies the patch. The callbacks let sitecustomize.py report whether it was of use.

    Args:
        on_first_step: Called at the first step of an optimizer, unless the wrapper or engine that
            the command asks for was made before. It is told whether there are several ranks.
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
            on_first_step(is_one_of_several())

    optimizer_steps.listen()
    optimizer_steps.after_step.append(after_step)

    def construct(wrapper: DDP, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal is_waiting
        stock(*args, **kwargs)
        traffic.stop()
        if isinstance(wrapper, DeepSpeedEngine):
            is_waiting = False
            on_engine()
        elif not isinstance(wrapper, InitWrapper):
            if not asks_for_deepspeed:
                is_waiting = False
            on_wrapper()

    DDP.__init__ = imports.wrapped(DDP.__init__, construct)  # type: ignore[method-assign]
    _fsdp.patch_stock_classes()
    _wrapping.patch_stock_classes()
    activation.watch_under_patch(asks_for_deepspeed)
    return traffic
