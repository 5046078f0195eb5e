"""Puts `DDP` in the place of torch's wrapper, for the whole process."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bucketred._cli.patching import traffic as _traffic
from bucketred._ddp.wrapper import DDP
from bucketred._reducer import optimizer_steps
from bucketred._util import imports
from bucketred.integrations import _clipping, _slices, _wrapping
from bucketred.integrations.deepspeed.engine import Engine
from bucketred.integrations.deepspeed.package import switch
from bucketred.integrations.deepspeed.package.zero import Holder


def install(
    asks_for_deepspeed: bool,
    on_wrapper: Callable[[], None],
    on_engine: Callable[[], object],
    on_first_step: Callable[[bool], None],
) -> _traffic.TrafficWatch:
    """The callbacks tell whether it is of use. The last hears whether there are several ranks."""
    _rebind()
    DDP.__name__ = DistributedDataParallel.__name__  # Scripts unwrap by it. Pickle does not use it.
    is_waiting, traffic = True, _traffic.TrafficWatch()

    def after_step(optimizer: Optimizer, _: bool) -> None:
        nonlocal is_waiting
        traffic.after_step(optimizer, optimizer_steps.steps_of(optimizer).finished)
        if is_waiting:
            is_waiting = False
            on_first_step(_traffic.is_one_of_several())

    optimizer_steps.listen()
    optimizer_steps.after_step.append(after_step)
    construct = DDP.__init__

    @functools.wraps(construct)
    def construct_and_tell(self: DDP, *args: Any, **kwargs: Any) -> None:
        nonlocal is_waiting
        construct(self, *args, **kwargs)
        traffic.stop()
        if isinstance(self, Engine):
            is_waiting = False
            on_engine()
        elif not isinstance(self, Holder):
            if not asks_for_deepspeed:
                is_waiting = False
            on_wrapper()

    DDP.__init__ = construct_and_tell  # type: ignore[method-assign]
    imports.after_import("accelerate.accelerator", _clipping.install)
    imports.after_import("transformers.trainer", _slices.install)
    imports.after_import("accelerate.accelerator", _wrapping.install_in_accelerate)
    imports.after_import("transformers.trainer", _wrapping.install_in_transformers)
    switch.stand_by_under_patch(asks_for_deepspeed)
    return traffic


def _rebind() -> None:
    """As `DDP` itself, for scripts that compare `type(model)`.

    That includes the module which defines torch's class. Its forward notes the running wrapper on
    the class that its global names, and the compiler, to split graphs at buckets, looks on the
    class that it has imported. So the two must be the same, whichever was imported first.
    """
    imports.rebind(DistributedDataParallel, DDP)
