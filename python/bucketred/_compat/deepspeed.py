"""Every use of a private name of DeepSpeed's or of a transformers model, each with its reason."""

from typing import Any

from torch import nn


def is_split_by_deepspeed(layer: nn.Module) -> bool:
    """By the classes' homes, so that DeepSpeed need not be imported."""
    homes = ("deepspeed.moe.", "deepspeed.runtime.pipe.")
    return any(kind.__module__.startswith(homes) for kind in type(layer).__mro__)


def take_from_deepspeed(parameter: Any) -> None:
    """Makes whole a parameter that DeepSpeed's own `zero.Init` has partitioned. Collective."""
    if "ds_tensor" in vars(parameter):
        parameter.all_gather()
        for name, value in list(vars(parameter).items()):
            if name.startswith("ds_") or getattr(value, "__module__", "").startswith("deepspeed."):
                delattr(parameter, name)


def names_kept_in_fp32(layer: nn.Module, is_fp16: bool) -> list[str]:
    """A transformers model has them only as class attributes."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * is_fp16]
    own = [vars(layer).get(name) or getattr(type(layer), name, None) for name in lists]
    return [pattern for patterns in own for pattern in patterns or ()]
