"""Which units have memory while each module runs. See [Note: scopes]."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from bucketred import _C
from bucketred._compat import quantised
from bucketred._compat import unshard as compat
from bucketred._reducer.group import ReducerGroup
from bucketred._shard.unshard import selection, sharded_param

_FEW_UNITS = 4  # So many at once take no more memory than gathering them in turn.

_forwards: "weakref.WeakKeyDictionary[ReducerGroup, _C.OrderedForwards]"
_forwards = weakref.WeakKeyDictionary()


class ShardedUnit(NamedTuple):
    """Tensors that are gathered together."""

    tensors: Iterable[torch.Tensor]
    parameters: Iterable[nn.Parameter]  # Those that they are, or are parts of.
    module: nn.Module | None  # The one that it is the unit of.


class _ModuleUnits(NamedTuple):
    own: list[_C.UnitTensors]  # Its unit, and those of its own parameters.
    all: list[_C.UnitTensors]  # Those of its submodules too, for when it is compiled.
    is_stack: bool
    has_list: bool
    forwards: _C.OrderedForwards | None


class _ScopedCall(functools.partial[Any]):
    """What calling a module runs. A copy of the module is whole, and has none."""

    units: _ModuleUnits

    def __reduce__(self) -> Any:
        return type(None), ()


def install(root: nn.Module, units: list[ShardedUnit], ordered: ReducerGroup | None) -> None:
    """Replaces the scopes of an earlier `shard`."""
    _follow_torch()
    forwards = (
        _forwards.setdefault(ordered, _C.OrderedForwards(ordered.native)) if ordered else None
    )
    by_owner: dict[object, list[_C.UnitTensors]] = {}
    for unit in units:
        members = [each for tensor in unit.tensors for each in sharded_param.with_alias(tensor)]
        tensors = _C.UnitTensors(members, any(map(quantised.is_wrapper, unit.parameters)))
        for owner in (*unit.parameters, unit.module):
            by_owner.setdefault(owner, []).append(tensors)

    def units_of(owners: Iterable[object]) -> list[_C.UnitTensors]:
        return list(dict.fromkeys(unit for each in owners for unit in by_owner.get(each, ())))

    total = _count_elements(root)
    for layer in root.modules():
        if isinstance(earlier := compat.call_of(layer), _ScopedCall):
            compat.set_call(layer, compat.if_compiled(earlier.args[0]))
        if every := units_of(layer.parameters()):
            own = units_of([layer, *layer.parameters(recurse=False)])
            is_stack = len(every) > _FEW_UNITS and _is_stack(layer, total)
            is_container = layer is root or any(True for _ in layer.children())
            its_forwards = forwards if is_container else None
            _wrap(layer, _ModuleUnits(own, every, is_stack, _has_list(layer), its_forwards))


def compiled_blocks(root: nn.Module) -> list[nn.Module]:
    """The outermost compiled modules that are not a stack of blocks."""
    total, blocks = _count_elements(root), []
    inside: set[nn.Module] = set()
    for layer in root.modules():
        call = compat.call_of(layer)
        call = call.args[0] if isinstance(call, _ScopedCall) else call
        is_compiled = compat.if_compiled(call) or compat.if_compiled(
            getattr(layer, "forward", None)
        )
        if is_compiled and layer not in inside and not _is_stack(layer, total):
            blocks.append(layer)
            inside.update(layer.modules())
    return blocks


def _count_elements(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def _is_stack(layer: nn.Module, total: int) -> bool:
    """Whether it is most of the model. Gathering that at once would undo the sharding."""
    count = _count_elements(layer)
    return count == total or (2 * count > total and _has_list(layer))


def _has_list(layer: nn.Module) -> bool:
    """Of blocks, or of experts among which ranks may choose."""
    return any(
        isinstance(each, selection.LISTS)
        or (isinstance(each, nn.Sequential) and sum(bool([*b.children()]) for b in each) > 1)
        for each in layer.modules()
    )


def _wrap(layer: nn.Module, units: _ModuleUnits) -> None:
    compiled = compat.call_of(layer)
    is_compiled = bool(
        compiled or compat.if_compiled(inspect.getattr_static(type(layer), "forward"))
    )
    is_block = not units.is_stack
    scoped = _C.ScopedModule(
        units.own,
        units.all,
        units.forwards,
        is_block and is_compiled,
        # A compiled stack breaks its graph at each block, and calls it.
        compat.compiler_is_watching if is_block and not units.has_list else None,
        compat.if_compiled if is_block else None,
    )
    call = _ScopedCall(scoped.call, compiled or compat.plain_call_of(layer), vars(layer))
    call.units = units
    compat.set_call(layer, call)


@functools.cache
def _follow_torch() -> None:
    """Blocks may be compiled after `shard`, and a checkpoint may repeat part of a forward."""

    def after_compile(layer: nn.Module, given: object) -> None:
        if isinstance(given, _ScopedCall):
            _wrap(layer, given.units)

    def in_present_call(recompute: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_C.current_call().resume, recompute)

    compat.after_compile(after_compile)
    compat.around_recomputation(in_present_call)
    compat.before_dlpack(_C.gather)  # The consumer then keeps the memory alive.
