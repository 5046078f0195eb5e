"""Finds the tensors in whatever a forward returns, and makes them sinks."""

from collections.abc import Iterable, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn

from bucketred import _C

_MAX_DEPTH = 8
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module)


def add_sinks(output: Any, sinks: _C.Sinks) -> None:
    _search(output, sinks, set(), _MAX_DEPTH)


def _search(value: Any, sinks: _C.Sinks, seen: set[int], depth: int) -> None:
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if not isinstance(value, nn.Parameter):  # It has a tap, and outlives this forward.
            sinks.add(value)
    elif depth > 0:
        for part in _parts(value):
            _search(part, sinks, seen, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, s, None) for s in slots)]
