"""Frozen parameters that are sharded as bytes: quantised ones, and those of integers.

[Note: packed parameters]
What is sharded of a parameter are its *members*: itself, unless it is a wrapper, and its large
parts. Each becomes a `ShardedTensor` in place, so the library that has quantised it goes on with
its own objects. The small parts stay whole, and take rank 0's values as the reducer connects.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._compat import quantised
from bucketred._reducer import quantised_layers
from bucketred._shard.unshard import sharded_param, state_dict
from bucketred._shard.unshard.compare import form_of
from bucketred._util.imports import after_import, rebind

_ORDINARY = (torch.Tensor, nn.Parameter)
_NEGLIGIBLE = 128  # A part stays whole if its parameter has this many times its bytes.
_FEW_BYTES = 1024  # Or if it has no more than these, as a table of codes has.


def is_packed(parameter: torch.Tensor) -> bool:
    if quantised.has_parts(parameter):
        if parameter.requires_grad or parameter.is_meta:
            return False
        # A wrapper of ordinary floats may well be unfrozen later.
        return quantised.is_4bit(parameter) or any(map(_has_codes, members_of(parameter).values()))
    is_plain = type(parameter) in (nn.Parameter, sharded_param.ShardedParameter)
    is_dense = is_plain and parameter.layout == torch.strided and not parameter.is_quantized
    return is_dense and not (parameter.is_floating_point() or parameter.is_complex())


def _has_codes(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def members_of(parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """By what their names add to the parameter's."""
    if not quantised.has_parts(parameter):
        return {"": parameter}
    least = max(_FEW_BYTES, size_of(parameter) // _NEGLIGIBLE)
    members = {
        f".{name}": part
        for name, part in quantised.parts_of(parameter).items()
        if type(part) in _ORDINARY or isinstance(part, sharded_param.ShardedTensor)
        if part.layout == torch.strided and part.nbytes > least
    }
    return members if quantised.is_wrapper(parameter) else {"": parameter, **members}


def size_of(parameter: torch.Tensor) -> int:
    """In bytes, with its parts."""
    if parameter.layout != torch.strided:
        return _sparse_size(parameter)
    own = 0 if quantised.is_wrapper(parameter) else parameter.nbytes
    return own + sum(part.nbytes for part in quantised.parts_of(parameter).values())


def _sparse_size(tensor: torch.Tensor) -> int:
    entries = tensor.detach().to_sparse().coalesce()
    return entries.values().nbytes + entries.indices().nbytes


def with_parts(named: Mapping[str, nn.Parameter]) -> dict[str, Any]:
    """Each parameter is followed by its parts. One that several share is there once."""
    names: dict[torch.Tensor, str] = {}
    for name, parameter in named.items():
        names[parameter] = name
        for key, part in quantised.parts_of(parameter).items():
            names.setdefault(part, f"{name}.{key}")
    return {name: tensor for tensor, name in names.items()}


def prepare(module: nn.Module, apart: set[nn.Parameter]) -> set[nn.Parameter]:
    """Readies the layers of its quantised parameters, but for those `apart`. Returns those that
    can then be moved, a tensor at a time, to another device."""
    quantised_layers.adapt(module.modules())
    movable = set()
    for layer, parameter in _quantised_in(module):
        if quantised.is_wrapper(parameter):
            quantised.Conversion.install(layer).on_change = _refuse_conversion
            _let_torchao_save_entries()
        if parameter not in apart and not (parameter.requires_grad or parameter.is_meta):
            alias = quantised.settle(layer, parameter)
            if alias is not None:
                sharded_param.add_alias(parameter, alias)
            if not quantised.is_wrapper(parameter):
                movable.add(parameter)
                _keep_rewrapped_weights()
    return movable


def _quantised_in(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Parameter]]:
    for layer in module.modules():
        for parameter in _compat.own_parameters(layer).values():
            if quantised.has_parts(parameter):
                yield layer, parameter


@functools.cache
def _keep_rewrapped_weights() -> None:
    """`to` gives a new parameter in the same memory, which PEFT assigns in each forward of DoRA."""

    def keep(layer: nn.Module, name: str, new: Any) -> Any:
        if torch.compiler.is_compiling() or not (quantised.is_4bit(new) or quantised.is_8bit(new)):
            return None
        old = _compat.own_parameters(layer).get(name)
        if old is None or (storage := _C.sharded_storage(old)) is None:
            return None
        return old if _C.sharded_storage(new) is storage and form_of(new) == form_of(old) else None

    nn.modules.module.register_module_parameter_registration_hook(keep)


def _refuse_conversion(wrapper: torch.Tensor) -> None:
    for part in filter(sharded_param.is_sharded, quantised.parts_of(wrapper).values()):
        sharded_param.refuse_write(part, "moving or casting its module")


@functools.cache
def _let_torchao_save_entries() -> None:
    """What `save_pretrained` calls for such a model refuses any subclass but torchao's own."""

    def replace(module: Any) -> None:
        if (stock := getattr(module, "flatten_tensor_state_dict", None)) is None:
            return

        @functools.wraps(stock)
        def flatten(tensors_dict: Mapping[str, Any]) -> Any:
            return stock({key: state_dict.ordinary(each) for key, each in tensors_dict.items()})

        rebind(stock, flatten)

    after_import("torchao.prototype.safetensors.safetensors_support", replace)
