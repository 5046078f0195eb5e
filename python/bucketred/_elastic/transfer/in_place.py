"""Puts received values into this process's own containers and tensors, to which the script or an
optimizer may hold other references."""

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch


class Identities:
    """Records which container or tensor is at each path inside a value, and keeps none alive.

    A script may put a new one at a path and go on using the old one, as it does with an initial
    state. A receiver must then not overwrite its own old one.
    """

    def __init__(self, value: Any) -> None:
        self._recorded = {
            path: (_identity(each), is_dense(each) and weakref.ref(each.untyped_storage()))
            for path, each in _nested(value)
        }

    def replaced_in(self, value: Any) -> list[str]:
        """The paths whose recorded object has been replaced, and may still be alive."""
        now = {path: _identity(each) for path, each in _nested(value)}
        return [
            path
            for path, (identity, storage) in self._recorded.items()
            if now.get(path) != identity and (not storage or storage() is not None)
        ]


def _nested(value: Any) -> Iterator[tuple[str, Any]]:
    """The value and the containers and tensors inside it, with paths such as `['ema'][0]`."""
    waiting, seen = [("", value)], set()
    for path, each in waiting:
        yield path, each
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += [
                (f"{path}[{key!r}]", inner)
                for key, inner in (each.items() if isinstance(each, dict) else enumerate(each))
                if isinstance(inner, dict | list | tuple | set | deque) or is_dense(inner)
            ]


def _identity(value: Any) -> object:
    return (value.device, value.data_ptr()) if is_dense(value) else id(value)


class InPlaceLoader:
    """It never writes to `weights`, though a value may begin as an alias of one. `key_of`
    translates the keys of dicts. The thread that receives uses it."""

    def __init__(
        self, weights: Iterable[torch.Tensor], key_of: Callable[[Any], Any] = lambda key: key
    ) -> None:
        self._key_of = key_of
        self._weights = {storage_of(each) for each in weights if is_dense(each)}
        self._loaded: dict[int, tuple[Any, Any]] = {}  # By the new value's id: it, and the result.
        self._claimed: dict[object, Any] = {}  # Aliases here may differ at the source.

    def protect(self, value: Any, paths: Container[str]) -> None:
        """What the value has at these paths will not be overwritten."""
        for path, each in _nested(value):
            if path in paths:
                self._claim(each)

    def load(self, old: Any, new: Any, parameter: torch.Tensor | None = None) -> Any:
        """Returns `old` with the contents of `new`, or else `new`, laid out like the parameter."""
        if id(new) in self._loaded:
            return self._loaded[id(new)][1]
        if type(new) is tuple:
            return tuple(self._items(old, new, parameter))
        if isinstance(new, torch.Tensor):
            self._loaded[id(new)] = new, (result := self._tensor(old, new, parameter))
            return result
        if not isinstance(new, dict | list | set | deque):
            return new
        is_alike = type(old) is type(new) or (type(new) is dict and isinstance(old, dict))
        is_alike = is_alike and getattr(old, "maxlen", None) == getattr(new, "maxlen", None)
        target: Any = old if is_alike and self._claim(old) else new
        self._loaded[id(new)] = new, target
        if isinstance(new, dict):
            self.load_dict(target, old if isinstance(old, dict) else {}, new, parameter)
        elif target is old or not isinstance(new, set):
            items = self._items(old, new, parameter)
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(items)
        return target

    def load_dict(
        self, target: Any, old: Any, new: Any, parameter: torch.Tensor | None = None
    ) -> None:
        items = []
        for name, each in new.items():
            key = self._key_of(name)
            like = key if isinstance(key, torch.Tensor) else parameter
            items.append((key, self.load(old.get(key), each, like)))
        target.clear()
        for key, each in items:
            target[key] = each

    def _items(self, old: Any, new: Any, parameter: torch.Tensor | None) -> list[Any]:
        olds = dict(enumerate(old if type(old) in (list, tuple) else ()))
        return [self.load(olds.get(index), each, parameter) for index, each in enumerate(new)]

    def _claim(self, old: Any) -> bool:
        """Each old object is overwritten once at most."""
        is_free = (identity := _identity(old)) not in self._claimed
        self._claimed[identity] = old
        return is_free

    def _tensor(self, old: Any, new: torch.Tensor, parameter: torch.Tensor | None) -> Any:
        if not is_dense(new):
            return new
        if (
            is_dense(old)
            and (old.shape, old.dtype, old.is_cpu) == (new.shape, new.dtype, new.is_cpu)
            and 0 not in old.stride()
            and storage_of(old) not in self._weights
            and self._claim(old)
        ):
            with torch.inference_mode(old.is_inference()):
                old.detach().copy_(new.detach())
            return old
        if parameter is None or new.is_cpu != parameter.is_cpu:
            return new
        is_alike = new.shape == parameter.shape
        return laid_out_like(parameter, new) if is_alike else new.to(parameter.device)


def laid_out_like(parameter: torch.Tensor, value: torch.Tensor | None) -> torch.Tensor | None:
    if value is None or torch.strided != value.layout or torch.strided != parameter.layout:
        return value
    if (value.stride(), value.device) == (parameter.stride(), parameter.device):
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def is_dense(value: Any) -> bool:
    """A lazy one is of a subclass, and so is not."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
