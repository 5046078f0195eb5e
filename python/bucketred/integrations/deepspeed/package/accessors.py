"""DeepSpeed's `safe_get_*` and `safe_set_*` functions, with its names for their arguments.

A local value is this rank's part of the full one, cut as `ds_tensor` is. A frozen parameter has
none of these values: a getter returns None for it, and a setter does nothing.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bucketred._errors import Error
from bucketred.integrations.deepspeed import parameter_access, partitions
from bucketred.integrations.deepspeed.parameter_access import ParameterAccess

_Getter = Callable[..., Tensor | None]
_Setter = Callable[..., None]


def _find(param: nn.Parameter, call: str) -> ParameterAccess:
    if (access := parameter_access.find(param, call)) is None:
        raise Error(f"{call}() takes a parameter of an engine's model. Call initialize() first.")
    return access


@torch.inference_mode(False)
@torch.no_grad()
def _get(call: str, getter: _Getter, param: nn.Parameter, *key: str) -> Tensor | None:
    if not param.requires_grad:
        return None
    if (access := parameter_access.find(param, call)) is None:
        return param.grad if call == "safe_get_full_grad" else None
    whole = getter(access, *key)
    if whole is None or "_full_" in call:
        return whole
    return partitions.partition_of(whole.to_dense(), access.reducer.group.mesh)


@torch.inference_mode(False)
@torch.no_grad()
def _set(call: str, setter: _Setter, param: nn.Parameter, value: Tensor, *key: str) -> None:
    if not param.requires_grad:
        return
    access, numel, is_full = _find(param, call), param.numel(), "_full_" in call
    mesh = access.reducer.group.mesh
    size = numel if is_full else partitions.partition_size(numel, mesh)
    if value.numel() != size:
        raise ValueError(f"{call}() takes {size} elements for this parameter, not {value.numel()}.")
    whole = value.detach().to(param.device) if is_full else access.join_partitions(value.detach())
    setter(access, whole.reshape(param.shape), *key)


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    """The mean so far, before clipping and with the loss scale."""
    return _get("safe_get_full_grad", ParameterAccess.gradient, param)


def safe_get_local_grad(param: nn.Parameter) -> Tensor | None:
    return _get("safe_get_local_grad", ParameterAccess.gradient, param)


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get("safe_get_full_fp32_param", ParameterAccess.weights, param)


def safe_get_local_fp32_param(param: nn.Parameter) -> Tensor | None:
    return _get("safe_get_local_fp32_param", ParameterAccess.weights, param)


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _get("safe_get_full_optimizer_state", ParameterAccess.state, param, optim_state_key)


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    return _get("safe_get_local_optimizer_state", ParameterAccess.state, param, optim_state_key)


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    _set("safe_set_full_grad", ParameterAccess.set_gradient, param, value)


def safe_set_local_grad(param: nn.Parameter, value: Tensor) -> None:
    _set("safe_set_local_grad", ParameterAccess.set_gradient, param, value)


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    """The weights follow at once."""
    _set("safe_set_full_fp32_param", ParameterAccess.set_weights, param, value)


def safe_set_local_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    _set("safe_set_local_fp32_param", ParameterAccess.set_weights, param, value)


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    _set("safe_set_full_optimizer_state", ParameterAccess.set_state, param, value, optim_state_key)


def safe_set_local_optimizer_state(
    param: nn.Parameter, value: Tensor, optim_state_key: str
) -> None:
    _set("safe_set_local_optimizer_state", ParameterAccess.set_state, param, value, optim_state_key)


def safe_update_full_grad_vectorized(
    param_list: Iterable[nn.Parameter], update_func: Callable[[Tensor, nn.Parameter], Tensor]
) -> None:
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


BY_NAME: dict[str, Any] = {name: f for name, f in globals().items() if name.startswith("safe_")}
