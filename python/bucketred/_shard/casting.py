"""`shard(dtype=...)`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from bucketred import _compat
from bucketred._shard.owned_param import OwnedParam, cast_in_place
from bucketred._shard.unshard.sharded_param import ShardedTensor


@dataclass(frozen=True)
class Casts:
    dtype: torch.dtype | None = None
    in_fp32: frozenset[nn.Parameter] = frozenset()

    def type_for(self, parameter: torch.Tensor) -> torch.dtype:
        if not (self.dtype and parameter.is_floating_point() and parameter.element_size() > 1):
            return parameter.dtype
        return torch.float32 if parameter in self.in_fp32 else self.dtype


def cast_module(module: nn.Module, owned: Mapping[nn.Parameter, OwnedParam], casts: Casts) -> None:
    """One parameter at a time, so that the model is never in memory twice."""
    if (dtype := casts.dtype) is None:
        return
    for parameter in filter(_holds_plain_floats, module.parameters()):
        if parameter in owned:
            owned[parameter].cast(casts.type_for(parameter))
        else:
            cast_in_place(parameter, casts.type_for(parameter))

    # Torch wants a norm's statistics in the type of its weights. Other buffers, such as rotary
    # frequencies and quantisation scales, need the precision that they have.
    for layer in module.modules():
        for name in ("running_mean", "running_var"):
            if (statistic := _compat.own_buffers(layer).get(name)) is not None:
                statistic.data = statistic.to(dtype)


def _holds_plain_floats(parameter: nn.Parameter) -> bool:
    """Quantising libraries pack bits into frozen parameters of their own class, in any type."""
    if not parameter.is_floating_point() or parameter.dtype.itemsize < 2:
        return False
    if isinstance(parameter, ShardedTensor):  # Its slices were made in the new type.
        return False
    is_ordinary = parameter.requires_grad or type(parameter) is nn.Parameter
    return is_ordinary and not _compat.is_dtensor(parameter)
