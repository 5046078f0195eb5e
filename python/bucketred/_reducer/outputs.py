"""Finds the tensors in whatever a forward returns."""

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import nn

_MAX_DEPTH = 8
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module)


def tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """Each once, and no parameter: that has a gradient hook, and outlives this forward."""
    return _search(output, set(), _MAX_DEPTH)


def _search(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if not isinstance(value, nn.Parameter):
            yield value
    elif depth > 0:
        for part in _parts(value):
            yield from _search(part, seen, depth - 1)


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
