"""The parts of quantised weights, which a checkpoint reads and writes by itself.

Those of bitsandbytes have keys in the state dict. A frozen wrapper is stored as a record of its
class and parts, and each part under the wrapper's key and its own name. Any other wrapper is
pickled, as all were by earlier releases.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from bucketred import _compat
from bucketred._compat import quantised


class QuantisedWeights:
    """Those among the values of a module's state dict."""

    def __init__(self, module: nn.Module, values: Mapping[str, Any]) -> None:
        self.wrappers: dict[str, dict[str, torch.Tensor]] = {}  # The parts of each, by its key.
        self.parts: dict[str, torch.Tensor] = {}  # By their keys in the state dict.
        self.owners: dict[str, str] = {}  # For each of those keys, that of the weight.
        weights = {key: value for key, value in values.items() if _is_quantised(value)}
        layers = {id(p): layer for layer, p in _parameters_in(module)} if weights else {}
        for key, weight in weights.items():
            if quantised.is_wrapper(weight):
                self.wrappers[key] = quantised.parts_of(weight)
                continue
            found = quantised.state_dict_keys(key, weight, layers.get(id(weight)))
            for name in found.keys() & values.keys():
                self.parts[name], self.owners[name] = found[name], key


def record_of(wrapper: torch.Tensor) -> dict[str, Any]:
    return {"class": type(wrapper).__name__, "parts": sorted(quantised.parts_of(wrapper))}


def _is_quantised(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and quantised.has_parts(value)


def _parameters_in(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for layer in module.modules():
        yield from ((layer, each) for each in _compat.own_parameters(layer).values())
