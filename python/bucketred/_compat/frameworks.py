"""Every use of a framework's private name, each with its reason."""

from typing import Any

import torch
from torch import nn

# Accelerate


def is_prepared(model: nn.Module) -> bool:
    return getattr(model, "_is_accelerate_prepared", False)


def set_prepared(model: Any, prepared: bool) -> None:
    """Accelerate returns a module with this mark untouched, so it belongs on the outermost one."""
    model._is_accelerate_prepared = prepared


def forget_prepared(accelerator: Any, model: nn.Module) -> None:
    """Preparing it again would list it twice, and `save_state` would write it twice."""
    set_prepared(model, False)
    accelerator._models[:] = [each for each in accelerator._models if each is not model]


def uncompiled(model: nn.Module) -> nn.Module:
    """What was compiled, whole or by regions. Accelerate's `unwrap_model` takes off DDP too."""
    return getattr(model, "_orig_mod", model)


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


# Lightning. A strategy has no public way to read what its constructor was given.


def wrapper_options(strategy: Any) -> dict[str, Any]:
    return dict(strategy._ddp_kwargs)


def comm_hook(strategy: Any) -> tuple[object, Any]:
    """The state and the hook, which is None if there is none."""
    hook, decorate = strategy._ddp_comm_hook, strategy._ddp_comm_wrapper
    return strategy._ddp_comm_state, decorate(hook) if hook and decorate else hook


# It gives the call that clears the gradients before a batch, or None. The public hook for that is
# the module's, which users override.
ZERO_GRAD_MAKER = "loops.optimization.automatic:_AutomaticOptimization._make_zero_grad_fn"

# DeepSpeed, and the models of transformers


def is_split_by_deepspeed(layer: nn.Module) -> bool:
    """By the modules of its classes, so that DeepSpeed need not be imported."""
    packages = ("deepspeed.moe.", "deepspeed.runtime.pipe.")
    return any(kind.__module__.startswith(packages) for kind in type(layer).__mro__)


def take_from_deepspeed(parameter: Any) -> None:
    """Makes whole a parameter that DeepSpeed's own `zero.Init` has partitioned. Collective."""
    if "ds_tensor" in vars(parameter):
        parameter.all_gather()
        for name, value in list(vars(parameter).items()):
            if name.startswith("ds_") or getattr(value, "__module__", "").startswith("deepspeed."):
                delattr(parameter, name)


def names_kept_in_fp32(layer: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """A transformers model has them only as class attributes."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    own = [vars(layer).get(name) or getattr(type(layer), name, None) for name in lists]
    return [pattern for patterns in own for pattern in patterns or ()]
