"""Reads and writes the state of optimizers, schedulers, their wrappers and gradient scalers.

`state_dict()` alone would not do. Wrappers such as Lookahead keep counters and slow weights outside
it. Torch's `load_state_dict()` rounds the state to the parameter's type, pairs it with parameters
by position, and makes new groups, which a wrapper no longer shares with the optimizer inside it. So
groups, state and numeric attributes are written in place, after a class's own `load_state_dict()`.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
import numbers
import types
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from bucketred import _compat
from bucketred._elastic.transfer.in_place import InPlaceLoader, laid_out_like
from bucketred._elastic.transfer.search import PER_PROCESS, StateHolder, attributes_of

_KEEP = "bucketred: keep your own"
_BY_TENSOR, _BY_ADDRESS = "bucketred: tensor", "bucketred: id"


class _NotData(Exception):
    """It is or holds a parameter, a function or some object, which each process has made itself."""


def read(holder: StateHolder, names: Mapping[int, str], others: Container[int]) -> dict[str, Any]:
    """`names` has the wrappers' parameters by id, and `others` the ids of all that was found."""
    value, names = holder.value, {**names, **holder.names}
    state: dict[str, Any] = {}
    if _has_own_state_dict(value):
        state["state_dict"] = _without_code(value.state_dict(), others)
    if isinstance(value, GradScaler):
        return state | {"is_updated": not _compat.stages_in(value)}
    state["attributes"] = _read_attributes(value, names)
    state["values"] = {name: t.detach() for name, t in holder.outside.items() if not is_lazy(t)}
    state["gradients"] = {name: tensor.grad for name, tensor in holder.outside.items()}
    if isinstance(value, Optimizer):
        state["order"] = [[names[id(p)] for p in group["params"]] for group in value.param_groups]
        state["groups"] = [_read_items(group, names) for group in value.param_groups]
        with contextlib.suppress(_NotData):  # Its own `state_dict()` then covers the state.
            own = getattr(value, "state", {})
            state["state"] = _read(own, names, takes_any="state_dict" not in state)
    return state


def _has_own_state_dict(value: Any) -> bool:
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    methods = (type(value).state_dict, type(value).load_state_dict)
    has_hooks = any(v for name, v in attributes_of(value).items() if "state_dict_p" in name)
    return has_hooks or methods != (Optimizer.state_dict, Optimizer.load_state_dict)


def _is_record(value: Any) -> bool:
    is_namespace = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    return is_namespace or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _without_code(value: Any, others: Container[int]) -> Any:
    """Replaces what each process makes itself with a marker. A scheduler's default `state_dict()`
    has all its attributes, whatever they are."""
    if type(value) is dict:
        return {
            key: _KEEP if PER_PROCESS.search(str(key)) else _without_code(each, others)
            for key, each in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_without_code(each, others) for each in value)
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    is_own = isinstance(value, nn.Module | logging.Logger | torch.Generator) or _is_record(value)
    return _KEEP if is_code or is_own or id(value) in others else value


def _with_code(value: Any, own: Any) -> Any:
    """Puts this process's own objects where `_without_code` has left its marker."""
    if type(value) is dict:
        own = own if isinstance(own, dict) else {}
        return {key: _with_code(each, own.get(key)) for key, each in value.items()}
    if type(value) in (list, tuple):
        own = dict(enumerate(own if isinstance(own, list | tuple) else ()))
        return type(value)(_with_code(each, own.get(i)) for i, each in enumerate(value))
    return own if isinstance(value, str) and value == _KEEP else value


def _read_attributes(value: Any, names: Mapping[int, str], depth: int = 2) -> dict[str, Any]:
    attributes = {
        name: each
        for name, each in attributes_of(value).items()
        if not (PER_PROCESS.search(name) or isinstance(each, str) or name.endswith("_hooks"))
        if not (isinstance(value, Optimizer) and name in ("state", "param_groups"))
    }
    return {
        "data": _read_items(attributes, names),
        "generators": {
            name: each.get_state()
            for name, each in attributes.items()
            if isinstance(each, torch.Generator)
        },
        "records": {
            name: _read_attributes(each, names, depth - 1)
            for name, each in attributes.items()
            if depth and _is_record(each)
        },
    }


def _read_items(items: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    """The items that are plain data."""
    data = {}
    for name, each in items.items():
        with contextlib.suppress(_NotData, RecursionError):
            if name not in ("params", "param_names"):
                data[name] = _read(each, names)
    return data


def as_data(value: Any, names: Mapping[int, str]) -> Any:
    """What `_read` gives, or None if it is no data."""
    with contextlib.suppress(_NotData, RecursionError):
        return _read(value, names)
    return None


def _read(value: Any, names: Mapping[int, str], takes_any: bool = False) -> Any:
    """A copy of the containers, in which a parameter that is a key has become its name."""
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        for key, each in value.items():
            if not isinstance(key, torch.Tensor) or id(key) in names:
                result[_read_key(key, names)] = _read(each, names, takes_any)
        return result
    if type(value) in (list, tuple, deque):
        items = [_read(each, names, takes_any) for each in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    if isinstance(value, torch.Tensor) and id(value) not in names:
        return value
    is_array = type(value).__module__ == "numpy" and hasattr(value, "shape")
    if takes_any or is_array or value is None or isinstance(value, numbers.Number | str):
        return value
    raise _NotData


def _read_key(key: Any, names: Mapping[int, str]) -> Any:
    if isinstance(key, torch.Tensor):
        return _BY_TENSOR, names[id(key)]
    return (_BY_ADDRESS, names[key]) if type(key) is int and key in names else _read(key, names)


def key_from(key: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Undoes `_read_key`."""
    if type(key) is tuple and len(key) == 2 and key[0] in (_BY_TENSOR, _BY_ADDRESS):
        return tensors[key[1]] if key[0] == _BY_TENSOR else id(tensors[key[1]])
    return key


class StateWriter:
    """Writes what `read` has returned in another process into one object, in place."""

    def __init__(
        self,
        holder: StateHolder,
        parameters: Mapping[str, torch.Tensor],
        weights: Iterable[torch.Tensor],
        local: Container[int],
    ) -> None:
        """The tensors whose ids are in `local` are this rank's own. They keep values and state."""
        self._holder, self._local = holder, local
        by_id = {id(p): p for o in holder.optimizers for g in o.param_groups for p in g["params"]}
        self._tensors = {**parameters, **{name: by_id[key] for key, name in holder.names.items()}}
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._key = functools.partial(key_from, tensors=self._tensors)
        self._load = InPlaceLoader([*weights, *self._tensors.values()], self._key).load

    def write(self, state: dict[str, Any], with_gradients: bool) -> None:
        value = self._holder.value
        if isinstance(value, Optimizer):
            self._write_optimizer(value, state)
        elif "state_dict" in state:
            value.load_state_dict(_with_code(state["state_dict"], value.state_dict()))
        if state.get("is_updated"):  # This rank's step may have stopped after `unscale_()`.
            _compat.stages_in(value).clear()
        if "attributes" in state:
            self._write_attributes(value, state["attributes"])
        for name, new in state.get("values", {}).items():
            if id(tensor := self._holder.outside[name]) not in self._local:
                tensor.detach().copy_(new)
                if with_gradients:
                    tensor.grad = laid_out_like(tensor, state["gradients"][name])

    def _write_optimizer(self, optimizer: Any, state: dict[str, Any]) -> None:
        kept = {p: s for p, s in getattr(optimizer, "state", {}).items() if id(p) in self._local}
        groups = optimizer.param_groups
        if "state_dict" in state:
            self._load_in_order(optimizer, state["state_dict"], state["order"])
        for group, new in zip(groups, state["groups"], strict=True):
            group.update({name: self._load(group.get(name), each) for name, each in new.items()})
        if "state" in state and hasattr(optimizer, "state"):
            theirs = state["state"].items()
            shared = {key: each for key, each in theirs if id(self._key(key)) not in self._local}
            for parameter in kept:
                optimizer.state.pop(parameter, None)
            self._load(optimizer.state, shared)
        if kept:
            optimizer.state.update(kept)

    def _load_in_order(self, optimizer: Any, state_dict: Any, order: list[list[str]]) -> None:
        """Afterwards, it and the optimizers inside it have the groups that they had before."""
        inner = [each for each in attributes_of(optimizer).values() if isinstance(each, Optimizer)]
        before = [(each, each.param_groups) for each in (optimizer, *inner)]
        lists = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
        try:
            for (parameters, _), names in zip(lists, order, strict=True):
                parameters[:] = [self._tensors[name] for name in names]
            optimizer.load_state_dict(_with_code(state_dict, optimizer.state_dict()))
        finally:
            for parameters, original in lists:
                parameters[:] = original
        for each, groups in before:
            if each.param_groups is not groups:
                for old, new in zip(groups, each.param_groups, strict=True):
                    old.update(new)
                each.param_groups = groups

    def _write_attributes(self, value: Any, state: dict[str, Any]) -> None:
        own = getattr(value, "__dict__", {})
        is_data = _read_items({name: own.get(name) for name in state["data"]}, self._names)
        own.update({name: self._load(own.get(name), state["data"][name]) for name in is_data})
        for name, new in state["generators"].items():
            if isinstance(own.get(name), torch.Generator):
                own[name].set_state(new)
        for name, new in state["records"].items():
            if _is_record(own.get(name)):
                self._write_attributes(own[name], new)
