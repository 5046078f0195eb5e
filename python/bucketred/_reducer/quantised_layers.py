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
    for layer in layers if "bitsandbytes" in sys.modules else ():
        quantised.note_parametrization(layer)
        casts = quantised.casts_bias_in_forward(layer) and layer.bias is not None
        if casts and layer not in _hooked:
            _hooked.add(layer)
            cast = _BiasCast()
            layer.register_forward_pre_hook(LocalHook(cast.swap_in), with_kwargs=True)
            layer.register_forward_hook(LocalHook(cast.swap_out), always_call=True)


class _BiasCast:
    """A layer would cast its bias in place, and ranks need not run the same layers. So it holds a
    cast for the length of each forward, and the parameter keeps its type."""

    def __init__(self) -> None:
        self._parameter: nn.Parameter | None = None  # While it is swapped out.

    def swap_in(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.swap_out(layer)  # Ctrl-C skips the hook that does so.
        slots = _compat.own_parameters(layer)
        dtype = quantised.type_of_bias(layer, (*args, *kwargs.values())[0])
        if (bias := slots.get("bias")) is not None and bias.dtype != dtype:
            self._parameter, slots["bias"] = bias, bias.to(dtype)

    def swap_out(self, layer: nn.Module, *_: Any) -> None:
        if self._parameter is not None:
            _compat.own_parameters(layer)["bias"], self._parameter = self._parameter, None
