"""What Lightning's `DeepSpeedStrategy` needs beyond the package. Checked on Lightning 2.6.

It derives from the strategy for DDP, whose methods do their work for any model that is a DDP.
DeepSpeed's engine is none, and ours is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from bucketred._compat import frameworks as compat
from bucketred._shard.unshard import sharded_param
from bucketred._util.imports import wrap_method
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine


def adapt() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "pre_backward": _skip,
        "optimizer_state": _skip,  # It would take this rank's state for a checkpoint, and drop it.
        "lightning_module_state_dict": _name_weights,
        "teardown": _tear_down,
        "save_checkpoint": _save,
        "load_model_state_dict": _load_weights,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for name, method in methods.items():
            wrap_method(f"{package}.strategies.deepspeed:DeepSpeedStrategy.{name}", _ours(method))
        wrap_method(f"{package}.{compat.ZERO_GRAD_MAKER}", _zero_grad_between_steps)


def _ours(method: Callable[..., Any]) -> Callable[..., Any]:
    def choose(strategy: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(strategy.model, DeepSpeedEngine):
            return method(strategy, functools.partial(stock, *args, **kwargs))
        return stock(*args, **kwargs)

    return choose


def _zero_grad_between_steps(loop: Any, stock: Callable[..., Any], /, *args: Any) -> Any:
    """Lightning counts micro-batches from each epoch's start, and the engine across epochs. At
    stages 1 and 3 DeepSpeed then loses those that a step has had when Lightning's count begins."""
    engine = loop.trainer.strategy.model
    return None if isinstance(engine, DeepSpeedEngine) and engine._is_mid_step else stock(*args)


def _skip(strategy: Any, stock: Callable[[], Any]) -> dict[str, Any]:
    return {}


def _name_weights(strategy: Any, stock: Callable[[], Any]) -> Any:
    """A checkpoint drops these too, so stage 3 gathers none. A hook can still read them."""
    with sharded_param.loading():
        return stock()


def _tear_down(strategy: Any, stock: Callable[[], Any]) -> None:
    """The engine stays, for a save after `fit()`. Stage 3's slices stay on their device."""
    engine, module = strategy.model, strategy.lightning_module
    if engine.basic_optimizer is not None:
        engine._clear()  # A fit may end in the middle of a step, and sharded gradients cannot move.
    if strategy.zero_stage_3:
        vars(module)["cpu"] = lambda: module
    try:
        stock()
    finally:
        vars(module).pop("cpu", None)
        strategy.model = engine


def _save(strategy: Any, stock: Callable[[], Any]) -> None:
    """After `fit()` the module is on the host, and the engine needs it where it has trained."""
    module = strategy.lightning_module
    if strategy.zero_stage_3 or (device := module.device) == strategy.root_device:
        stock()
        return
    module.to(strategy.root_device)
    try:
        stock()
    finally:
        module.to(device)


def _load_weights(strategy: Any, stock: Callable[[], Any]) -> None:
    """With `load_full_weights`, Lightning gives the file's buffers to rank 0 alone."""
    stock()
    if strategy.load_full_weights and strategy.zero_stage_3:
        for buffer in strategy.model.buffers():
            dist.broadcast(buffer, 0)
