"""`deepspeed.checkpointing`, on torch's checkpoints."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint as stock

from bucketred._errors import Error
from bucketred.integrations.deepspeed.config import Config

_is_configured = _saves_on_host = False


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Activations are partitioned among a model's parallel ranks, so without those only the move
    to the host changes anything."""
    global _is_configured, _saves_on_host
    if mpu_ is not None:
        raise Error("bucketred lacks model parallelism. Pass None as checkpointing's mpu_.")
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        key = "activation_checkpointing.cpu_checkpointing"
        checkpoint_in_cpu = Config(deepspeed_config).get(key)
    _is_configured, _saves_on_host = True, bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _is_configured


def _run(is_reentrant: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A reentrant one gives the function's parameters no gradients unless an argument needs one.
    has_input = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    is_reentrant = is_reentrant and has_input and not kwargs
    on_host = torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available())
    with on_host if _saves_on_host else contextlib.nullcontext():
        call = functools.partial(function, **kwargs)
        return stock.checkpoint(call, *args, use_reentrant=is_reentrant)


checkpoint = functools.partial(_run, True)
non_reentrant_checkpoint = functools.partial(_run, False)
