"""What a sharded module carries: whole values in its state dict, and the ends of its forward."""

import functools
import itertools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._depot import compat
from bucketred._depot.hollow import Hollow, copy_of, is_loading
from bucketred._link import Link

_forwards: "weakref.WeakKeyDictionary[Link, _Forwards]" = weakref.WeakKeyDictionary()
_installed: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def install(module: nn.Module, turns: Link | None, check_filled: Callable[[], None]) -> None:
    """In place of those of an earlier `shard`. Through `check_filled`, the module keeps its
    reducer alive."""
    copies = _StateCopies()
    forwards = _forwards.setdefault(turns, _Forwards(turns.native)) if turns else None

    def before_state_dict(_: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            check_filled()

    @_compat.not_compiled
    def before_forward(*_: Any) -> None:
        check_filled()
        copies.warn_of_writes()

    for layer in module.modules():
        for handle in _installed.pop(layer, []):
            handle.remove()
        handles = _installed[layer] = []
        if layer is module or _has_hollow(layer.parameters(recurse=False)):
            handles.append(compat.add_state_dict_hook(layer, _Hook(copies.replace)))
        if isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks on its forward.
            continue
        if layer is module:
            handles.append(layer.register_state_dict_pre_hook(_Hook(before_state_dict)))
            handles.append(layer.register_load_state_dict_post_hook(_Hook(copies.forget)))
            handles.append(layer.register_forward_pre_hook(_Hook(before_forward)))
        is_container = layer is module or any(True for _ in layer.children())
        if forwards and is_container and _has_hollow(layer.parameters()):
            handles += forwards.watch(layer)


def _has_hollow(parameters: Iterable[nn.Parameter]) -> bool:
    return any(isinstance(parameter, Hollow) for parameter in parameters)


class _Hook:
    """A copy of the module is whole, and may be loaded where there is no bucketred."""

    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        self._action(*args)

    def __reduce__(self) -> Any:
        """It takes any arguments, and at this level does nothing."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET, "")


class _Copy(NamedTuple):
    key: str
    whole: "weakref.ref[torch.Tensor]"
    witness: torch.Tensor  # It has the copy's version, and none of its memory.


class _StateCopies:
    """They are on the host, since the device has no room for the model."""

    def __init__(self) -> None:
        self._latest: dict[_C.Home, _Copy] = {}

    def replace(self, layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key in list(itertools.takewhile(lambda k: k.startswith(prefix), reversed(state)))[::-1]:
            if type(state[key]) is Hollow:  # With keep_vars, it is the parameter itself.
                own = (
                    _compat.own_parameters(layer).get(key[len(prefix) :]) if is_loading() else None
                )
                state[key] = self._copy(state, key) if own is None else own

    @torch.inference_mode(False)
    def _copy(self, state: dict[str, Any], key: str) -> torch.Tensor:
        """Tied weights share one."""
        home = _C.home_of_parameter(state[key])
        if latest := home and self._latest.get(home):
            tied = latest.whole()
            if tied is not None and id(state.get(latest.key)) == id(tied):
                return tied.view(state[key].shape)
            self._warn_if_written(latest)
        whole = copy_of(state[key], "cpu")
        if home:
            witness = whole.detach()
            witness.data = whole.new_empty(0)
            self._latest[home] = _Copy(key, weakref.ref(whole), witness)
        return whole

    def forget(self, *_: Any) -> None:
        self._latest.clear()

    def warn_of_writes(self) -> None:
        """Some code loads or averages weights by writing into the state dict."""
        while self._latest:
            self._warn_if_written(self._latest.popitem()[1])

    @staticmethod
    def _warn_if_written(copy: _Copy) -> None:
        if compat.version_of(copy.witness) > 0:
            warnings.warn(
                "A tensor of a sharded module's state_dict() was written to. It is a copy, so the "
                "module keeps its weights. To change them, pass the dict to load_state_dict().",
                stacklevel=1,
            )


class _Forwards:
    """Tells the group's turns of each outermost forward. See [Note: turns]."""

    def __init__(self, group: _C.Group) -> None:
        self._group = group
        self._outermost: list[nn.Module] = []  # More than once, if it calls itself.
        self._takes_turns = False  # Not inside `gathered()`, where it needs no other rank.

    def watch(self, layer: nn.Module) -> list[Any]:
        return [
            layer.register_forward_pre_hook(_Hook(self._begin), prepend=True),
            layer.register_forward_hook(_Hook(self._end), always_call=True),
        ]

    @_compat.not_compiled
    def _begin(self, layer: nn.Module, *_: Any) -> None:
        if self._outermost:
            self._outermost += [layer] if self._outermost[0] is layer else []
        elif not _compat.is_backward_running():
            self._outermost.append(layer)
            self._takes_turns = _has_hollow(layer.parameters())
            if self._takes_turns:
                _C.begin_forward_turns(self._group)

    @_compat.not_compiled
    def _end(self, layer: nn.Module, *_: Any) -> None:
        if self._outermost and self._outermost[0] is layer:
            self._outermost.pop()
            if not self._outermost and self._takes_turns:
                _C.end_forward_turns(self._group)
