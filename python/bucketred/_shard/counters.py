"""What an optimizer changes in a step outside the state of its parameters.

[Note: counters]
A sharded step calls the user's optimizer once for each batch of tensors: any number of times on a
rank, or never. A step count in a group or in an attribute must still advance once, and alike on all
ranks. So each call gets a copy of those places as they were when the step began, and the changes
are applied when it has ended. A *table* in such a place is a short list, dict or object of numbers.
The calls share it, so its entries are put back after each, and change in the same way.

A *rehearsal* comes first: a call without gradients. It finds most changes, on all ranks.
Those that need a tensor are sent to the other ranks. If two calls disagree on one, it depends on
their tensors, and so the optimizer couples them.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import torch

from bucketred import _compat

Place = dict[Any, Any]  # An optimizer's attributes, its `state`, or a group.
Name = tuple[Any, ...]  # The number of a place, a key in it, and perhaps a key in the table there.
Change = tuple[Name, Any]  # The value suits JSON.

_MOST = 64  # Elements or entries. Anything larger is a buffer or a table, which the calls share.
_PER_CALL = frozenset({"state", "param_groups", "params", "param_names"})
_MISSING = object()


class Counters:
    """For one step of one optimizer, on the thread that steps it."""

    def __init__(self, places: list[Place]) -> None:
        self._places = places
        self.rehearsed: dict[Name, Any] = {}
        self._changes: dict[Name, list[Any]] = {}  # Two of a name show a disagreement.

    @contextlib.contextmanager
    def watch(self, copies: Mapping[int, Place], is_rehearsal: bool) -> Iterator[None]:
        """Around a call, which works on these shallow copies of some places."""
        places: dict[Name, Any] = {(number,): place for number, place in copies.items()}
        tables: dict[Name, Any] = {
            (number, key): table
            for number, place in copies.items()
            for key, value in _entries(place)
            if _is_table(table := contents_of(value))
        }
        places |= tables
        befores = {name: copy.copy(place) for name, place in places.items()}
        versions = {}
        for name, before in befores.items():
            for key, value in _entries(before):
                if _is_small_tensor(value):
                    clone = places[name][key] = copy.deepcopy(value)
                    if not value.is_cpu:  # To read it would be a sync.
                        versions[id(clone)] = clone, _compat.version_of(clone)
        try:
            yield
            for name, place in places.items():
                olds = dict(_entries(befores[name]))
                for key, value in () if _is_log(befores[name], place) else _entries(place):
                    clone, version = versions.get(id(value), (None, None))
                    is_untouched = clone is not None and _compat.version_of(clone) == version
                    if value is not (old := olds.get(key, _MISSING)) and not is_untouched:
                        self._note((*name, key), old, value, is_rehearsal)
        finally:
            for name, table in tables.items():
                _put_back(table, befores[name], is_rehearsal)

    def _note(self, name: Name, before: Any, value: Any, is_rehearsal: bool) -> None:
        if is_rehearsal:
            is_table = _is_table(value) and len(value) and not _is_log(before, value)
            if (_is_number(value) or is_table) and _describe(before) != _describe(value):
                self.rehearsed[name] = value
        elif _is_number(value):
            described, found = _describe(value), self._changes.get(name, [])
            expected = [_describe(before), _describe(self.rehearsed.get(name, before)), *found]
            if len(found) < 2 and not any(_are_close(described, each) for each in expected):
                self._changes[name] = [*found, described]
        elif name not in self.rehearsed:  # It is made on first use, and the next call needs it.
            self._assign(name, value)

    def changes(self) -> list[Change]:
        """Those of this rank's calls that the rehearsal has not made."""
        return [(name, value) for name, values in self._changes.items() for value in values]

    def apply(self, changes: list[Change]) -> str | None:
        """Takes those of all ranks. Returns a key on which they disagree, or else applies them."""
        agreed: dict[Name, Any] = {}
        for name, value in changes:
            if not _are_close(agreed.setdefault(tuple(name), value), value):
                return str(name[1])
        values = self.rehearsed | {name: _rebuild(value) for name, value in agreed.items()}
        for name, value in values.items():
            self._assign(name, value)
        return None

    def _assign(self, name: Name, value: Any) -> None:
        """In place if it can be: a scheduler or a compiled step may hold the old tensor."""
        place: Any = self._places[name[0]]
        if len(name) > 2:  # A table that is made on first use may be on some ranks only.
            place = contents_of(place.get(name[1], {}))
        entries, key = dict(_entries(place)), name[-1]
        old: Any = entries.get(key)
        are_tensors = _is_small_tensor(old) and _is_small_tensor(value)
        if are_tensors and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.copy_(value)
        elif isinstance(place, dict) or key in entries:
            place[key] = value


def contents_of(value: Any) -> Any:
    """The attributes of an object that is a table, or else the value itself."""
    own = None if _is_number(value) else getattr(value, "__dict__", None)
    return own if own and not isinstance(value, torch.Tensor) and _is_table(own) else value


def is_counter(key: str, value: Any) -> bool:
    """Whether a step could have made this attribute."""
    is_plain = _is_number(value) or _is_table(contents_of(value))
    return is_plain and key not in _PER_CALL and key != "defaults"


def are_equal(first: Any, second: Any) -> bool:
    return bool(_describe(first) == _describe(second))


def _entries(place: Any) -> list[tuple[Any, Any]]:
    if not isinstance(place, dict):
        return list(enumerate(place)) if type(place) is list else []
    return [(key, place[key]) for key in place if isinstance(key, str) and key not in _PER_CALL]


def _is_log(before: Any, after: Any) -> bool:
    return isinstance(before, list) and len(before) != len(after)


def _put_back(table: Any, before: Any, is_rehearsal: bool) -> None:
    """What a real call has added to a log, or made on first use, stays."""
    if is_rehearsal:
        table.clear()
        table.update(before) if isinstance(table, dict) else table.extend(before)
    elif not _is_log(before, table):
        olds = dict(_entries(before))
        for key in (key for key, value in _entries(table) if _is_number(value)):
            if key in olds:
                table[key] = olds[key]
            else:
                del table[key]


def _is_small_tensor(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_leaf and not value.is_complex()
    return is_plain and value.numel() <= _MOST


def _is_number(value: Any) -> bool:
    """Or anything else that is as easily sent."""
    if type(value) is tuple:
        return all(map(_is_number, value))
    return value is None or isinstance(value, Real | str) or _is_small_tensor(value)


def _is_table(value: Any) -> bool:
    if type(value) is dict:
        return len(value) <= _MOST and all(type(k) is str and _is_number(value[k]) for k in value)
    return type(value) is list and len(value) <= _MOST and all(map(_is_number, value))


def _describe(value: Any) -> Any:
    if _is_small_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", value.tolist(), dtype, value.device.type]
    if type(value) is tuple and _is_number(value):
        return ["tuple", *map(_describe, value)]
    if _is_table(value):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return ["table", *([key, _describe(each)] for key, each in entries)]
    if isinstance(value, Real) and not isinstance(value, bool):  # NumPy's do not suit JSON.
        return int(value) if isinstance(value, Integral) else float(value)
    return value if _is_number(value) else ["other"]


def _rebuild(described: Any) -> Any:
    if not isinstance(described, list):
        return described
    kind, *parts = described
    if kind == "tuple":
        return tuple(map(_rebuild, parts))
    return torch.tensor(parts[0], dtype=getattr(torch, parts[1]), device=parts[2])


def _are_close(first: Any, second: Any) -> bool:
    """Hosts may differ in the last bit of a power."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-15) or repr(first) == repr(second)
    return bool(first == second)
