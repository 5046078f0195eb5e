"""DeepSpeed's fused optimizers, with its arguments and defaults, in plain torch."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import optim

from bucketred.integrations.deepspeed import algorithms, optimizers


class _Plain(optim.Optimizer):
    """Constructing one gives the plain class itself, which sharding knows. A script's subclass
    stays what it is, with the same groups."""

    _make: Callable[..., optim.Optimizer]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._make(*args, **kwargs) if cls.__module__ == __name__ else super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        plain = self._make(*args, **kwargs)
        optim.Optimizer.__init__(self, plain.param_groups, plain.defaults)


class FusedAdam(_Plain, optim.Adam):
    @staticmethod
    def _make(params: Any, *args: Any, **kwargs: Any) -> optim.Optimizer:
        order = "lr bias_correction betas eps adam_w_mode weight_decay amsgrad set_grad_none"
        return optimizers.adam(params, **_options(order.split(), args, kwargs))


class DeepSpeedCPUAdam(_Plain, optim.Adam):
    """The config says where it runs."""

    @staticmethod
    def _make(model_params: Any, *args: Any, **kwargs: Any) -> optim.Optimizer:
        order = "lr bias_correction betas eps weight_decay amsgrad adamw_mode fp32_optimizer_states"
        options = _options(order.split(), args, kwargs)
        return optimizers.adam(model_params, adam_w_mode=options.pop("adamw_mode", True), **options)


class FusedLion(_Plain, algorithms.Lion):
    @staticmethod
    def _make(params: Any, *args: Any, **kwargs: Any) -> optim.Optimizer:
        order = "lr betas weight_decay set_grad_none"
        return optimizers.lion(params, **_options(order.split(), args, kwargs))


class DeepSpeedCPULion(_Plain, algorithms.Lion):
    """The config says where it runs."""

    @staticmethod
    def _make(model_params: Any, *args: Any, **kwargs: Any) -> optim.Optimizer:
        order = "lr betas weight_decay fp32_optimizer_states"
        return optimizers.lion(model_params, **_options(order.split(), args, kwargs))


class DeepSpeedCPUAdagrad(_Plain, optim.Adagrad):
    """The config says where it runs."""

    @staticmethod
    def _make(model_params: Any, *args: Any, **kwargs: Any) -> optim.Optimizer:
        order = "lr eps weight_decay amsgrad fp32_optimizer_states"
        options = _options(order.split(), args, kwargs)
        unused = ("amsgrad", "fp32_optimizer_states")
        return optim.Adagrad(model_params, **{k: v for k, v in options.items() if k not in unused})


def _options(order: list[str], args: Any, kwargs: Any) -> dict[str, Any]:
    if len(args) > len(order):
        raise TypeError(f"Too many arguments. After the parameters come only {', '.join(order)}.")
    options = dict(**dict(zip(order, args, strict=False)), **kwargs)  # Refuses one given twice.
    for name in ("set_grad_none", "fp32_optimizer_states"):
        if not options.get(name, True):
            warnings.warn(f"{name}=False only tunes DeepSpeed, and has no effect.", stacklevel=4)
    return options
