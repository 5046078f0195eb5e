"""What the calling script can reach from its variables, under paths that every process shares."""

import contextlib
import inspect
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred._elastic.transfer.search import attributes_of

Path = tuple[str | int, ...]  # A variable, and then attributes, keys and indices.

_DEPTH = 5
_MOST_ITEMS = 64  # A longer list or dict is data.
_OPAQUE = (types.ModuleType, type, torch.Tensor, Optimizer)


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance` would ask a proxy for its class, which may run any code."""
    return issubclass(type(value), kind)


def members_of(value: Any) -> dict[Any, Any]:
    """Its items, attributes or closure variables, by name."""
    try:
        return _members_of(value)
    except Exception:  # It is a proxy, or another thread is changing it.
        return {}


def _members_of(value: Any) -> dict[Any, Any]:
    if is_a(value, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return {}
        items = dict.items(value) if is_a(value, dict) else enumerate(value)
        return {key: each for key, each in items if type(key) in (str, int)}
    if is_a(value, types.FunctionType):
        members = {}
        for name, cell in _cells_of(value).items():
            with contextlib.suppress(ValueError):  # It has no value yet.
                members[name] = cell.cell_contents
        return members
    if is_a(value, types.MethodType):
        return {"__self__": value.__self__}
    if is_a(value, _OPAQUE):
        return {}
    members = {} if _is_ours(type(value).__module__) else attributes_of(value) | _in_slots(value)
    if is_a(value, nn.Module):
        for name in ("_parameters", "_buffers", "_modules"):
            members.pop(name, None)
        members |= attributes_of(value).get("_modules", {})
    return members


def set_member(holder: Any, name: Any, value: Any) -> None:
    if is_a(holder, types.FunctionType):
        _cells_of(holder)[name].cell_contents = value
    elif is_a(holder, dict | list):
        holder[name] = value
    elif not is_a(holder, tuple):
        object.__setattr__(holder, name, value)


def _in_slots(value: Any) -> dict[str, Any]:
    members = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It has no value yet.
                    members[name] = slot.__get__(value)
    return members


def _cells_of(function: Any) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "bucketred"


class Variables:
    """The variables of all functions on this thread's stack, and of their modules."""

    def __init__(self) -> None:
        self._roots: dict[Any, Any] = {}
        self._holders: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if _is_ours(frame.f_globals.get("__name__")):
                continue
            scopes = {frame.f_globals.get("__name__"): frame.f_globals}
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                scopes[f"{frame.f_code.co_name}()"] = dict(snapshot := frame.f_locals)
                # Before Python 3.13 it would keep old values alive. But `locals()` returns that
                # same dict, so the script may hold it, beside the frame, this name and the call.
                if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
                    snapshot.clear()
            for scope, names in scopes.items():
                for name, value in list(names.items()):
                    self._roots.setdefault(f"{name} in {scope}", value)

    def walk(self, is_leaf: Callable[[Any], bool]) -> list[Any]:
        """Each object once. It does not look inside those for which `is_leaf` holds."""
        reached: dict[int, Any] = {}
        level = [(None, self._roots)]
        for _ in range(_DEPTH):
            holders, level = level, []
            for holder, members in holders:
                for name, value in members.items():
                    if value is None or type(value) in (str, bytes, int, float, bool):
                        continue
                    self._holders[id(value)].append((holder, name))
                    if id(value) not in reached:
                        reached[id(value)] = value
                        if not is_leaf(value):
                            level.append((value, members_of(value)))
        return list(reached.values())

    def paths_to(self, value: Any, depth: int = _DEPTH) -> Iterator[Path]:
        """Call `walk` first."""
        for holder, name in self._holders[id(value)] if depth else ():
            if holder is None:
                yield (name,)
            else:
                yield from ((*path, name) for path in self.paths_to(holder, depth - 1))

    def find(self, path: Path) -> tuple[Any, Any] | None:
        """The value and its holder, which is None for a variable."""
        value = holder = None
        for number, name in enumerate(path):
            members = members_of(value) if number else self._roots
            if name not in members:
                return None
            value, holder = members[name], value
        return value, holder
