"""A wrapper's attributes, as they are pickled, copied, or taken over from a stock wrapper."""

import contextvars
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from bucketred import _compat
from bucketred._ddp import arguments
from bucketred._errors import Error

# Of a pickled wrapper. A state without one is that of a stock wrapper.
FORMAT = 1
_FORMAT_KEY = "_bucketred_format"
LIVE = ("_reducer", "_caster", "reducer", "logger", "process_group", "_stage")

F = TypeVar("F", bound=Callable[..., Any])

# Set during a deep copy, which goes through `__getstate__` and `__setstate__` for subclasses' sake.
_kept_group: contextvars.ContextVar[dist.ProcessGroup] = contextvars.ContextVar("kept_group")


def named_in_pickles(old_module: str) -> Callable[[F], F]:
    """For a function that `DDP` also has as a static method, with one leading underscore. Pickles
    name it by that class, so its file may move. Release 694e0e5 named it by `old_module`."""

    def rename(function: F) -> F:
        sys.modules[f"bucketred.{old_module}"] = sys.modules[function.__module__]
        function.__module__ = "bucketred"
        function.__qualname__ = f"DDP._{function.__name__.lstrip('_')}"
        return function

    return rename


def state_of(wrapper: Any) -> dict[str, Any]:
    if wrapper.process_group is not _kept_group.get(dist.group.WORLD):
        raise Error(
            "Only a wrapper on the default process group can be pickled, because it is loaded onto "
            "that group. Save its .module or its state_dict()."
        )
    state = nn.Module.__getstate__(wrapper)
    return {**{key: state[key] for key in state if key not in LIVE}, _FORMAT_KEY: FORMAT}


def deep_copy(wrapper: Any, memo: dict[int, Any]) -> Any:
    """A copy stays on the process groups of its original."""
    for shared in (*_compat.listed_groups(), vars(wrapper).get("device_mesh")):
        memo[id(shared)] = shared
    twin = memo[id(wrapper)] = object.__new__(type(wrapper))
    token = _kept_group.set(wrapper.process_group)
    try:
        state = copy.deepcopy(wrapper.__getstate__(), memo)
        for _, hook_state in _compat.comm_hooks_of(wrapper):
            if isinstance(hook_state, PowerSGDState) and id(hook_state) in memo:
                memo[id(hook_state)].process_group = hook_state.process_group  # Copying resets it.
        twin.__setstate__(state)
    finally:
        _kept_group.reset(token)
    return twin


def restore(wrapper: Any, state: dict[str, Any]) -> None:
    group = arguments.resolve_group(_kept_group.get(None), None)
    state = dict(state)
    found = state.pop(_FORMAT_KEY, None)
    if found not in (None, FORMAT):
        raise Error(
            f"This wrapper was pickled in format {found}, and this version of bucketred reads "
            f"format {FORMAT}. Upgrade bucketred."
        )
    nn.Module.__setstate__(wrapper, state if found else from_stock(state))
    vars(wrapper).update(process_group=group, **_compat.outside_join())
    if not found:
        _compat.remove_stock_hooks(wrapper.module, wrapper)


def from_stock(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that give our wrapper the options of a stock one."""
    state = _compat.without_reducer(state)
    cap_mb = None if state["bucket_bytes_cap_default"] else state["bucket_bytes_cap"] / 2**20
    cap_mb_list = [cap / 2**20 for cap in state.get("bucket_bytes_cap_list") or []]
    caps = arguments.bucket_caps(cap_mb, cap_mb_list, state["device"])
    return {**state, "_caps": caps, "_overlap": True}


@functools.cache
def combined(theirs: Any, ours: Any) -> Any:
    """A class with the overrides of a user's subclass of the stock wrapper, over ours."""
    names = {"__module__": theirs.__module__, "_combines": (theirs, ours)}
    return type(theirs.__name__, (theirs, ours), names)


@named_in_pickles("_copies")
def new_combined(theirs: Any, ours: Any) -> Any:
    return object.__new__(combined(theirs, ours))
