"""Finds the tensors in whatever a forward returns, and makes them sinks."""

from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from bucketred import _C

_MAX_DEPTH = 8
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module)


def add_sinks(output: Any, sinks: _C.Sinks) -> Any:
    """Returns `output` itself, unless it is a leaf: a sink needs a node, so that gets a view."""
    if isinstance(output, torch.Tensor):
        if output.is_leaf and output.requires_grad and output.layout == torch.strided:
            output = output.view_as(output)
        sinks.add(output)
    else:
        _search(output, sinks, set(), _MAX_DEPTH)
    return output


def _search(value: Any, sinks: _C.Sinks, seen: set[int], depth: int) -> None:
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        sinks.add(value)
    elif depth > 0:
        for part in _parts(value):
            _search(part, sinks, seen, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    slots = getattr(type(value), "__slots__", ())
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, s, None) for s in slots)]
