"""The keys of a checkpoint's items, and the forms that its own records are checked for."""

import math
from collections.abc import Callable
from typing import Any

import torch

CONTENTS = "contents"
EXTRA = "extra"
HABITS = "habits"
# These take the name of a weight or a parameter.
weight_key = "model.{}".format
master_key = "master.{}".format
outside_key = "outside.{}".format
record_key = "optimizer.{}".format
state_key = "optimizer.{}.{}".format  # And that of an entry of its state.
rank_key = "rank{}.{}".format  # A rank's own copy of another key.
# An engine's `extra` is a record with this key.
ENGINE_KEY, ENGINE_FORMAT = "bucketred_engine", 1
ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


def engine_record(counters: dict[str, int], schedule: Any, client_state: Any) -> dict[str, Any]:
    parts = {"counters": counters, "lr_scheduler": schedule, "client_state": client_state}
    return {ENGINE_KEY: ENGINE_FORMAT, **parts}


Form = Callable[[Any], bool]


def _a(*kinds: type) -> Form:
    return lambda value: isinstance(value, kinds)


def _list_of(form: Form) -> Form:
    return lambda value: isinstance(value, list) and all(map(form, value))


def _fields(**forms: Form) -> Form:
    return lambda value: (
        isinstance(value, dict) and all(key in value and forms[key](value[key]) for key in forms)
    )


def _is_renaming(value: Any) -> bool:
    return isinstance(value, dict) and _are_names([*value, *value.values()])


_are_names = _list_of(_a(str))
_is_scaler = _fields(
    scale=lambda scale: isinstance(scale, int | float) and 0 < scale < math.inf, good_steps=_a(int)
)
_has_optimizer = _fields(
    kind=_a(str),
    groups=_list_of(_fields(params=_are_names)),
    loose=_a(dict),
    custom=_a(dict),
    scaler=lambda scaler: scaler is None or _is_scaler(scaler),
)


def _is_optimizer(value: Any) -> bool:
    """Not every checkpoint has `packages` and `attributes`."""
    return (
        _has_optimizer(value)
        and _are_names(value.get("packages", []))
        and _list_of(_a(dict))(value.get("attributes", []))
    )


_has_contents = _fields(
    ranks=lambda ranks: type(ranks) is int and ranks > 0,
    weights=_is_renaming,
    omitted=_are_names,
    unshared=_are_names,
    optimizer=lambda optimizer: optimizer is None or _is_optimizer(optimizer),
)
is_state = _fields(elementwise=_are_names, rest=_a(dict), dtype=_a(torch.dtype))
are_habits = _list_of(lambda number: type(number) is int and -(1 << 63) <= number < 1 << 63)


def is_contents(value: Any) -> bool:
    """Not every checkpoint has `members`, `generators` and `frozen`."""
    if not (_has_contents(value) and _is_renaming(value.get("generators", {}))):
        return False
    if not _are_names(value.get("frozen", [])):
        return False
    members = value.get("members")
    return "members" not in value or (
        _list_of(_a(int))(members) and len(set(members)) == len(members) == value["ranks"]
    )
