"""Puts received values into this process's own containers and tensors, to which the script or an
optimizer may hold other references."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bucketred._transfer.modules import laid_out_like


class Filler:
    """`weights` are never written, though a value may begin as an alias of one. `key_of` translates
    the keys of dicts."""

    def __init__(
        self, weights: Iterable[torch.Tensor], key_of: Callable[[Any], Any] = lambda key: key
    ) -> None:
        self._key_of = key_of
        self._weights = {storage_of(each) for each in weights if is_dense(each)}
        self._filled: dict[int, tuple[Any, Any]] = {}  # By the new value's id: it, and the result.
        self._taken: dict[object, Any] = {}  # Two old values may be one, and have parted since.

    def fill(self, old: Any, new: Any, parameter: torch.Tensor | None = None) -> Any:
        """Returns `old` with the contents of `new`, or else `new`, laid out like the parameter."""
        if id(new) in self._filled:
            return self._filled[id(new)][1]
        if type(new) is tuple:
            return tuple(self._items(old, new, parameter))
        if isinstance(new, torch.Tensor):
            self._filled[id(new)] = new, (result := self._tensor(old, new, parameter))
            return result
        if not isinstance(new, dict | list | set | deque):
            return new
        is_alike = type(old) is type(new) or (type(new) is dict and isinstance(old, dict))
        is_alike = is_alike and getattr(old, "maxlen", None) == getattr(new, "maxlen", None)
        target: Any = old if is_alike and self._take(id(old), old) else new
        self._filled[id(new)] = new, target
        if isinstance(new, dict):
            self.refill(target, old if isinstance(old, dict) else {}, new, parameter)
        elif target is old or not isinstance(new, set):
            items = self._items(old, new, parameter)
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(items)
        return target

    def refill(
        self, target: Any, old: Any, new: Any, parameter: torch.Tensor | None = None
    ) -> None:
        items = []
        for name, each in new.items():
            key = self._key_of(name)
            like = key if isinstance(key, torch.Tensor) else parameter
            items.append((key, self.fill(old.get(key), each, like)))
        target.clear()
        for key, each in items:
            target[key] = each

    def _items(self, old: Any, new: Any, parameter: torch.Tensor | None) -> list[Any]:
        olds = dict(enumerate(old if type(old) in (list, tuple) else ()))
        return [self.fill(olds.get(index), each, parameter) for index, each in enumerate(new)]

    def _take(self, identity: object, old: Any) -> bool:
        is_free = identity not in self._taken
        self._taken[identity] = old
        return is_free

    def _tensor(self, old: Any, new: torch.Tensor, parameter: torch.Tensor | None) -> Any:
        if not is_dense(new):
            return new
        if (
            is_dense(old)
            and (old.shape, old.dtype, old.is_cpu) == (new.shape, new.dtype, new.is_cpu)
            and 0 not in old.stride()
            and not old.is_inference()
            and storage_of(old) not in self._weights
            and self._take((old.device, old.data_ptr()), old)
        ):
            old.detach().copy_(new.detach())
            return old
        if parameter is None or new.is_cpu != parameter.is_cpu:
            return new
        is_alike = new.shape == parameter.shape
        return laid_out_like(parameter, new) if is_alike else new.to(parameter.device)


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not is_lazy(value)
    return is_plain and value.layout == torch.strided


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
