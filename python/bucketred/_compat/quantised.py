"""Where quantised weights keep their values. Checked on bitsandbytes 0.51 and torchao 0.18.

A weight's *parts* are the other tensors that it needs. One of bitsandbytes has the packed bits in
its own memory, and scales as parts. One of torchao is a *wrapper*: it has no memory, only parts.
"""

import functools
import json
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _compat

_OFFSET = "nested_offset"

_parametrized: Any = WeakIdKeyDictionary()  # The parametrization that has each weight's scales.


def _is_bitsandbytes(value: object, name: str, file: str = "modules") -> bool:
    return isinstance(value, getattr(sys.modules.get(f"bitsandbytes.nn.{file}"), name, ()))


def note_parametrization(layer: nn.Module) -> None:
    """`replace_parameter_4bit` leaves an ordinary parameter, which nothing marks as quantised."""
    for each in layer if isinstance(layer, ParametrizationList) else ():
        if _is_bitsandbytes(each, "Bnb4bitParametrization", "parametrize"):
            _parametrized[layer.original] = each


def _quant_state(tensor: Any) -> Any:
    """A weight has its class before it has this, which happens when it is moved."""
    if _is_bitsandbytes(tensor, "Params4bit"):
        return tensor.quant_state
    is_bytes = isinstance(tensor, nn.Parameter) and tensor.dtype == torch.uint8
    return _parametrized[tensor].quant_state if is_bytes and tensor in _parametrized else None


def is_4bit(tensor: Any) -> bool:
    return _quant_state(tensor) is not None


def is_8bit(tensor: Any) -> bool:
    return _is_bitsandbytes(tensor, "Int8Params") and tensor.dtype == torch.int8


def is_wrapper(tensor: Any) -> bool:
    """By the protocol that `torch.compile` asks of such classes."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return False
    return tensor.layout == torch.strided and not _compat.is_dtensor(tensor)


def has_parts(tensor: Any) -> bool:
    if type(tensor) is nn.Parameter and not _parametrized:
        return False
    return is_4bit(tensor) or is_8bit(tensor) or is_wrapper(tensor)


def parts_of(tensor: Any, layer: nn.Module | None = None) -> dict[str, torch.Tensor]:
    """By name. An 8-bit weight hands its scales to its `layer` in the first forward."""
    if not has_parts(tensor):
        return {}
    return {name: getattr(owner, key) for name, owner, key in _places(tensor, layer)}


def _places(tensor: Any, layer: nn.Module | None) -> Iterator[tuple[str, Any, str]]:
    """Each part's name, the object that has it, and its attribute there."""
    if (state := _quant_state(tensor)) is not None:
        yield from (("absmax", state, "absmax"), ("quant_map", state, "code"))
        if state.nested:
            yield "nested_absmax", state.state2, "absmax"
            yield "nested_quant_map", state.state2, "code"
            yield _OFFSET, state, "offset"
    elif is_8bit(tensor):
        owner = tensor if tensor.SCB is not None else getattr(layer, "state", None)
        if getattr(owner, "SCB", None) is not None:
            yield "SCB", owner, "SCB"
    else:
        for key in tensor.__tensor_flatten__()[0]:
            if is_wrapper(inner := getattr(tensor, key)):
                yield from ((f"{key}.{name}", at, its) for name, at, its in _places(inner, None))
            elif isinstance(inner, torch.Tensor):
                yield key, tensor, key


def map_parts(wrapper: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A new wrapper, of the results."""
    keys, context = wrapper.__tensor_flatten__()
    inner = {key: getattr(wrapper, key) for key in keys}
    for key, each in inner.items():
        if isinstance(each, torch.Tensor):
            inner[key] = map_parts(each, function) if is_wrapper(each) else function(each)
    made: torch.Tensor = type(wrapper).__tensor_unflatten__(
        inner, context, wrapper.shape, wrapper.stride()
    )
    return made


def count_weights(tensor: Any) -> int:
    """An element of a 4-bit weight holds several."""
    return int((_quant_state(tensor) or tensor).shape.numel())


def format_of(tensor: Any) -> str:
    """What decides the meaning of its bits, beside its parts."""
    return f"{_quant_state(tensor).quant_type} in " if is_4bit(tensor) else ""


def casts_bias_in_forward(layer: nn.Module) -> bool:
    return _is_bitsandbytes(layer, "Linear4bit") or _is_bitsandbytes(layer, "Linear8bitLt")


def type_of_bias(layer: Any, given: torch.Tensor) -> torch.dtype:
    """That to which such a layer casts it, for this input."""
    is_set = getattr(layer, "compute_type_is_set", False) and layer.compute_dtype is not None
    dtype: torch.dtype = layer.compute_dtype if is_set else given.dtype
    return dtype


def settle(layer: Any, weight: Any) -> torch.Tensor | None:
    """Has the layer keep each tensor once, and leave the weight's memory alone from now on.

    Returns the tensor that it reads in place of the weight, if any, which is in the same memory.
    """
    if _is_bitsandbytes(weight, "Params4bit"):
        _keep_unpacked(layer, weight)
        if hasattr(layer, "quant_state") and layer.weight is weight:
            layer.quant_state = weight.quant_state  # A deep copy has made two of it.
    for _, owner, key in _places(weight, layer):
        if (part := getattr(owner, key))._base is not None:  # A view keeps its base's memory.
            setattr(owner, key, part.data)
    if not is_8bit(weight):
        return None
    weight.CB, weight.SCB = None, parts_of(weight, layer).get("SCB")
    if not hasattr(getattr(layer, "state", None), "CB"):
        return None
    # As in its first forward. But `load_state_dict` needs the scales on the weight too.
    layer.state.CB, layer.state.SCB = weight.data, weight.SCB
    alias: torch.Tensor = layer.state.CB
    return alias


def _keep_unpacked(layer: Any, weight: Any) -> None:
    """For inference on a CPU with AVX512-BF16, forward replaces the weight with another layout."""
    if hasattr(layer, "support_avx512bf16_for_cpu"):
        layer.support_avx512bf16_for_cpu = False
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        layer.state_dict()  # It restores the layout, except that of scales which are not nested.
        if (state := weight.quant_state).absmax.dim() == 2:
            state.absmax = state.absmax.T.reshape(-1).float()


class Conversion:
    """A layer's `_apply`, through which it is moved and cast. Torch swaps a wrapper even for an
    equal one, and refuses to while a reducer refers to it. A copy of the layer gets torch's own.

    `on_change`, if it is set, is called for a wrapper that would change.
    """

    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)
        self.on_change: Callable[[torch.Tensor], None] | None = None

    @staticmethod
    def install(layer: nn.Module) -> "Conversion":
        """Unless the layer has one."""
        found = vars(layer).get("_apply")
        if not (isinstance(found, Conversion) and found._layer() is layer):
            found = vars(layer)["_apply"] = Conversion(layer)
        return found

    def __call__(self, convert: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._layer()
        slots, unchanged = _compat.own_parameters(layer), {}
        for key, each in slots.items():
            if is_wrapper(each) and not each.requires_grad:
                new = convert(each)
                if (type(new), new.dtype, new.device) == (type(each), each.dtype, each.device):
                    unchanged[key] = each
                elif self.on_change:
                    self.on_change(each)
        slots.update(dict.fromkeys(unchanged))
        try:
            return type(layer)._apply(layer, convert, *args, **kwargs)
        finally:
            slots.update(unchanged)

    def __reduce__(self) -> Any:
        layer: Any = self._layer()
        return functools.partial, (type(layer)._apply, layer)


def state_dict_keys(key: str, weight: Any, layer: nn.Module | None) -> dict[str, torch.Tensor]:
    """The parts of a bitsandbytes weight, by the keys that go with its own in a state dict.

    `load_state_dict` takes none of a 4-bit weight's, and an 8-bit one's only until a forward.
    """
    parts = parts_of(weight, layer)
    if is_8bit(weight):
        return {key.removesuffix("weight") + name: part for name, part in parts.items()}
    if _OFFSET in parts:
        parts[f"quant_state.bitsandbytes__{_quant_state(weight).quant_type}"] = parts.pop(_OFFSET)
    return {f"{key}.{name}": part for name, part in parts.items()}


def holds_offset(key: str) -> bool:
    """Whether this entry of a state dict is a 4-bit weight's settings, as bytes of JSON."""
    return ".quant_state.bitsandbytes__" in key


def offset_in(settings: torch.Tensor) -> torch.Tensor:
    return torch.tensor(json.loads(bytes(settings.tolist()))[_OFFSET], dtype=torch.float64)


def safetensors_key(key: str, part: str) -> str:
    """Under which torchao saves a part of a wrapper."""
    layer, dot, name = key.rpartition(".")
    return f"{layer}{dot}_{name}_{part}"
