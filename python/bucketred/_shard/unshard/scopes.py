"""Which units have memory while each module runs. See [Note: scopes]."""

import functools
import inspect
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._compat import quantised
from bucketred._compat import unshard as compat
from bucketred._reducer.group import ReducerGroup
from bucketred._shard.unshard import exports, selection, sharded_param

_FEW_UNITS = 4  # So many at once take no more memory than gathering them in turn.

_forwards: "weakref.WeakKeyDictionary[ReducerGroup, _C.OrderedForwards]"
_forwards = weakref.WeakKeyDictionary()


class ShardedUnit(NamedTuple):
    """What is gathered together."""

    tensors: Mapping[nn.Parameter, list[torch.Tensor]]  # Each parameter's: itself, or its parts.
    module: nn.Module | None  # The one that it is the unit of.


class _Model(NamedTuple):
    """What the calls of one sharded model's modules have in common."""

    elements: int
    forwards: _C.OrderedForwards | None


# For each module that has any: its unit, and those of its own parameters.
_own_units: "weakref.WeakKeyDictionary[nn.Module, tuple[list[_C.HeldUnit], _Model]]"
_own_units = weakref.WeakKeyDictionary()
_roots: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class _ScopedCall(functools.partial[Any]):
    """What calling a module runs. A copy of the module is whole, and has none.

    The compiler traces this for a submodule that has hooks, by a partial's attributes. Those show
    it the call without a scope, which the compiled block has already. A real call ignores them.
    """

    args = ()

    @property
    def func(self) -> Any:
        return vars(functools.partial)["args"].__get__(self)[0]

    def __reduce__(self) -> Any:
        return type(None), ()


def install(root: nn.Module, units: list[ShardedUnit], ordered: ReducerGroup | None) -> None:
    """Replaces the scopes of an earlier `shard`."""
    _follow_torch()
    forwards = None
    if ordered:
        forwards = _forwards.setdefault(ordered, _C.OrderedForwards(ordered.native))
    model, layers = _Model(_count_elements(root), forwards), list(root.modules())
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for layer in layers:
        _own_units.pop(layer, None)
        _roots.discard(layer)
        for key, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((layer, key))
    _roots.add(root)
    for unit in units:
        its = [
            (layer, key, p, [each for t in tensors for each in sharded_param.with_alias(t)])
            for p, tensors in unit.tensors.items()
            for layer, key in places[p]
        ]
        held = _C.HeldUnit(its, compat.PARAMETERS, any(map(quantised.is_wrapper, unit.tensors)))
        owners = [] if unit.module is None else [unit.module]
        for layer in {*owners, *(place[0] for place in its)}:
            _own_units.setdefault(layer, ([], model))[0].append(held)
    for layer in layers:
        _wrap(layer)


def compiled_blocks(root: nn.Module) -> list[nn.Module]:
    """The outermost compiled modules that are not a stack of blocks."""
    total, blocks = _count_elements(root), []
    inside: set[nn.Module] = set()
    for layer in root.modules():
        forward = getattr(layer, "forward", None)  # A scripted container may have none.
        is_compiled = _compiled_call_of(layer) or compat.if_compiled(forward)
        if is_compiled and layer not in inside and not _is_stack(layer, total):
            blocks.append(layer)
            inside.update(layer.modules())
    return blocks


def _count_elements(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def _is_stack(layer: nn.Module, total: int) -> bool:
    """Whether it is most of the model. Gathering that at once would undo the sharding."""
    count = _count_elements(layer)
    return count >= total or (2 * count > total and _has_list(layer))


def _has_list(layer: nn.Module) -> bool:
    """Of blocks, or of experts among which ranks may choose."""

    def is_list(each: nn.Module) -> bool:
        blocks = (child for child in each.children() if any(True for _ in child.children()))
        is_chain = isinstance(each, nn.Sequential) and len(list(blocks)) > 1
        return is_chain or isinstance(each, selection.LISTS)

    return any(map(is_list, layer.modules()))


def _compiled_call_of(layer: nn.Module) -> Any:
    call = compat.call_of(layer)
    return compat.if_compiled(call.func if isinstance(call, _ScopedCall) else call)


def _wrap(layer: nn.Module) -> None:
    compiled = _compiled_call_of(layer)
    inside = [_own_units[each] for each in layer.modules() if each in _own_units]
    parts = set(layer.modules()) - {layer, _compat.uncompiled(layer)}
    # Around a model is its wrapper, whose work in forward comes first.
    if not inside or any(each in _roots for each in parts):
        if isinstance(compat.call_of(layer), _ScopedCall):
            compat.set_call(layer, compiled)
        return
    own, model = _own_units.get(layer, ([], inside[0][1]))
    every = list(dict.fromkeys(unit for units, _ in inside for unit in units))
    compiling = _C.Compiling(False, None, None)
    if len(every) <= _FEW_UNITS or not _is_stack(layer, model.elements):
        forward = inspect.getattr_static(type(layer), "forward")
        # A compiled stack breaks its graph at each block, and calls it.
        watcher = None if _has_list(layer) else compat.compiler_is_watching
        is_certain = bool(compiled or compat.if_compiled(forward))
        compiling = _C.Compiling(is_certain, watcher, compat.if_compiled)
    is_container = layer in _roots or any(True for _ in layer.children())
    forwards = model.forwards if is_container else None
    scoped = _C.ScopedModule(own, every, forwards, compiling, compat.plain_call_of)
    action = compiled or compat.plain_call_of(layer)
    compat.set_call(layer, _ScopedCall(scoped.call, action, vars(layer)))


@functools.cache
def _follow_torch() -> None:
    """Blocks may be compiled after `shard`, and a checkpoint may repeat part of a forward."""
    compat.after_compile(_wrap)
    compat.around_recomputation(lambda again: functools.partial(_C.current_call().resume, again))
    exports.wrap_torch()
