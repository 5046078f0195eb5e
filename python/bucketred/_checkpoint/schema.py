"""The forms that a checkpoint's own records must have, checked before anything relies on them."""

import math
from collections.abc import Callable
from typing import Any

import torch

Form = Callable[[Any], bool]


def _a(*kinds: type) -> Form:
    return lambda value: isinstance(value, kinds)


def _list_of(form: Form) -> Form:
    return lambda value: isinstance(value, list) and all(map(form, value))


def _fields(**forms: Form) -> Form:
    return lambda value: (
        isinstance(value, dict) and all(key in value and forms[key](value[key]) for key in forms)
    )


def _optional(form: Form) -> Form:
    return lambda value: value is None or form(value)


def _is_renaming(value: Any) -> bool:
    return isinstance(value, dict) and _are_names([*value, *value.values()])


_are_names = _list_of(_a(str))
_is_scaler = _fields(
    scale=lambda scale: isinstance(scale, int | float) and 0 < scale < math.inf, good_steps=_a(int)
)
_is_optimizer = _fields(
    kind=_a(str),
    groups=_list_of(_fields(params=_are_names)),
    loose=_a(dict),
    custom=_a(dict),
    scaler=_optional(_is_scaler),
)

_has_contents = _fields(
    ranks=lambda ranks: type(ranks) is int and ranks > 0,
    weights=_is_renaming,
    omitted=_are_names,
    unshared=_are_names,
    optimizer=_optional(_is_optimizer),
)
is_state = _fields(elementwise=_are_names, rest=_a(dict), dtype=_a(torch.dtype))
are_habits = _list_of(lambda number: type(number) is int and -(1 << 63) <= number < 1 << 63)


def is_contents(value: Any) -> bool:
    """Not every checkpoint has `members` and `generators`."""
    if not (_has_contents(value) and _is_renaming(value.get("generators", {}))):
        return False
    members = value.get("members")
    return "members" not in value or (
        _list_of(_a(int))(members) and len(set(members)) == len(members) == value["ranks"]
    )
