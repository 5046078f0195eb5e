"""Puts a module into the types and the place that a config asks for."""

import re

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._compat import frameworks as compat
from bucketred._compat.quantised import parts_of
from bucketred._errors import Error
from bucketred._shard import casting
from bucketred._shard.unshard import sharded_param
from bucketred.integrations.deepspeed.config import Config


def check(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if compat.is_split_by_deepspeed(layer):
            raise Error(
                f"{name or 'The model'} is DeepSpeed's {type(layer).__name__}, which has other "
                "weights on each rank, and bucketred lacks pipeline and expert parallelism. Use "
                "ordinary modules, or run this job with DeepSpeed."
            )


def casts_for(module: nn.Module, config: Config, dtype: torch.dtype | None) -> casting.Casts:
    """At stage 3, DeepSpeed leaves in fp32 what a transformers model asks to have left there."""
    keeps_some = dtype in (torch.float16, torch.bfloat16) and config.stage == 3
    if not keeps_some or config.offloads_parameters:
        return casting.Casts(dtype)
    listed = config.get("data_types.keep_in_fp32_modules")
    own = ((layer, compat.names_kept_in_fp32(layer, dtype)) for layer in module.modules())
    kept = {
        parameter
        for layer, patterns in (own if listed is None else [(module, listed)])
        for name, parameter in (layer.named_parameters() if patterns else ())
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
    }
    return casting.Casts(dtype, frozenset(kept))


def prepare(module: nn.Module, config: Config, casts: casting.Casts, device: torch.device) -> None:
    """Collective. It casts before `shard`, as DeepSpeed's masters start from rounded values."""
    for parameter in module.parameters():
        compat.take_from_deepspeed(parameter)
        for tensor in (parameter, *parts_of(parameter).values()) if config.stage < 3 else ():
            if _C.sharded_storage(tensor):
                sharded_param.make_plain(tensor, sharded_param.copy_of(tensor))
    casting.cast_module(module, {}, casts)
    if dtype := config.dtype_at("data_types.buffer_dtype"):
        for layer in module.modules():
            kept = compat.names_kept_in_fp32(layer, dtype)
            for name, buffer in _compat.own_buffers(layer).items():
                if buffer is not None and buffer.is_floating_point() and name not in kept:
                    buffer.data = buffer.to(dtype)
    if config.stage < 3 and not any(parameter.is_meta for parameter in module.parameters()):
        module.to(device)
