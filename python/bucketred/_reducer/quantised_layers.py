"""What the layers of bitsandbytes need in order to stay alike on all ranks."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from bucketred import _compat
from bucketred._compat import quantised
from bucketred._util.hooks import LocalHook

_hooked: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def adapt(layers: Iterable[nn.Module]) -> None:
    """A layer casts its bias in place when it runs, and ranks need not run the same layers. So it
    gets a cast for the length of each forward, and the parameter keeps its type."""
    for layer in layers if "bitsandbytes" in sys.modules else ():
        quantised.note_parametrization(layer)
        if (
            quantised.casts_bias_in_forward(layer)
            and layer.bias is not None
            and layer not in _hooked
        ):
            _hooked.add(layer)
            layer.register_forward_pre_hook(LocalHook(_shadow_bias), with_kwargs=True)
            layer.register_forward_hook(LocalHook(_uncover_bias), always_call=True)


def _shadow_bias(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    bias = _compat.own_parameters(layer).get("bias")
    dtype = quantised.type_of_bias(layer, (*args, *kwargs.values())[0])
    if bias is not None and bias.dtype != dtype:
        layer.__dict__["bias"] = bias.to(dtype)


def _uncover_bias(layer: nn.Module, *_: Any) -> None:
    if _compat.own_parameters(layer).get("bias") is not None and "bias" in layer.__dict__:
        del layer.__dict__["bias"]
