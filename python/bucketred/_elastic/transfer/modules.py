"""Reads and writes a wrapped module's parameters, gradients, buffers and extra state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _compat
from bucketred._reducer.tensors import ModuleTensors


def signatures_of(wrapper: ModuleTensors) -> dict[str, str | None]:
    """The dtype, shape and device of each parameter, as text. None for a lazy one."""
    named = wrapper.module.named_parameters()
    return {name: _signature_of(each) for name, each in named if name not in wrapper.ignored}


def read(wrapper: ModuleTensors, for_newcomer: bool) -> dict[str, Any]:
    """A rank that has trained needs only the parameters' values."""
    parameters = {n: p for n, p in wrapper.module.named_parameters() if n not in wrapper.ignored}
    tensors = tensors_of(wrapper) if for_newcomer else parameters.items()
    with_extra_state = _with_extra_state(wrapper) if for_newcomer else {}
    return {
        "values": {name: each.detach() for name, each in tensors if not is_lazy(each)},
        "trainable": {name: each.requires_grad for name, each in parameters.items()},
        "gradients": {name: each.grad for name, each in parameters.items() if for_newcomer},
        "extra": {name: each.get_extra_state() for name, each in with_extra_state.items()},
    }


def write(wrapper: ModuleTensors, state: dict[str, Any]) -> None:
    own = dict(tensors_of(wrapper))
    for name, value in state["values"].items():
        tensor = own.get(name)
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(value.shape)
        if tensor is not None and _signature_of(tensor) == _signature_of(value):
            tensor.detach().copy_(value)
        else:
            _replace_buffer(wrapper.module, name, value)
        if name in state["trainable"]:
            own[name].requires_grad_(state["trainable"][name])
        if name in state["gradients"]:
            own[name].grad = laid_out_like(own[name], state["gradients"][name])
    for name, module in _with_extra_state(wrapper).items():
        if name in state["extra"]:
            module.set_extra_state(state["extra"][name])


def laid_out_like(parameter: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor | None:
    if value is None or torch.strided != value.layout or torch.strided != parameter.layout:
        return value
    if (value.stride(), value.device) == (parameter.stride(), parameter.device):
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def tensors_of(wrapper: ModuleTensors) -> Iterator[tuple[str, torch.Tensor]]:
    named = [*wrapper.module.named_parameters(), *wrapper.module.named_buffers()]
    return ((name, tensor) for name, tensor in named if name not in wrapper.ignored)


def _with_extra_state(wrapper: ModuleTensors) -> dict[str, nn.Module]:
    modules, default = wrapper.module.named_modules(), nn.Module.get_extra_state
    return {name: each for name, each in modules if type(each).get_extra_state is not default}


def _signature_of(tensor: torch.Tensor) -> str | None:
    if is_lazy(tensor):
        return None
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"


def _replace_buffer(root: nn.Module, name: str, value: torch.Tensor) -> None:
    """One that is not persistent, and has another shape here, is a cache."""
    path, _, key = name.rpartition(".")
    module = dict(root.named_modules()).get(path)
    if module is None or key not in _compat.own_buffers(module):
        return
    if _compat.is_persistent(module, key):
        setattr(module, key, value)
