"""Puts received values into this process's own containers and tensors, to which the script or an
optimizer may hold other references."""

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bucketred._elastic.transfer.modules import laid_out_like


class Parts:
    """The containers and tensors inside a value, as of now. It keeps none of them alive.

    A script may put a new one in such a place and go on using the old one, as it does with an
    initial state. A receiver must then leave its own old one alone.
    """

    def __init__(self, value: Any) -> None:
        self._noted = {
            place: (_identity(each), is_dense(each) and weakref.ref(each.untyped_storage()))
            for place, each in _parts_of(value)
        }

    def displaced_in(self, value: Any) -> list[str]:
        """The places whose first occupant has left, and may live on."""
        now = {place: _identity(each) for place, each in _parts_of(value)}
        return [
            place
            for place, (identity, storage) in self._noted.items()
            if now.get(place) != identity and (not storage or storage() is not None)
        ]


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    waiting, seen = [("", value)], set()
    for place, each in waiting:
        yield place, each
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += [
                (f"{place}[{key!r}]", inner)
                for key, inner in (each.items() if isinstance(each, dict) else enumerate(each))
                if isinstance(inner, dict | list | tuple | set | deque) or is_dense(inner)
            ]


def _identity(value: Any) -> object:
    return (value.device, value.data_ptr()) if is_dense(value) else id(value)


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

    def spare(self, value: Any, places: Container[str]) -> None:
        """What the value has in these places is not written."""
        for place, each in _parts_of(value):
            if place in places:
                self._take(each)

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
        target: Any = old if is_alike and self._take(old) else new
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

    def _take(self, old: Any) -> bool:
        is_free = (identity := _identity(old)) not in self._taken
        self._taken[identity] = old
        return is_free

    def _tensor(self, old: Any, new: torch.Tensor, parameter: torch.Tensor | None) -> Any:
        if not is_dense(new):
            return new
        if (
            is_dense(old)
            and (old.shape, old.dtype, old.is_cpu) == (new.shape, new.dtype, new.is_cpu)
            and 0 not in old.stride()
            and storage_of(old) not in self._weights
            and self._take(old)
        ):
            with torch.inference_mode(old.is_inference()):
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
