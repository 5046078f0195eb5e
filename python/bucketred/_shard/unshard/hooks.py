"""What a sharded module carries so that its state dict has whole values."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from bucketred import _C, _compat
from bucketred._compat import quantised
from bucketred._compat import unshard as compat
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import state_dict
from bucketred._shard.unshard.sharded_param import (
    ShardedTensor,
    copy_of,
    is_loading,
    is_sharded,
    parameter_of,
)
from bucketred._util.hooks import LocalHook

_installed: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


def install(reducer: Reducer) -> None:
    """Replaces the hooks of an earlier `shard`. They keep the module's reducer alive."""
    module = reducer.module
    after_saving = functools.partial(_after_saving, weakref.ref(module))

    def before_state_dict(_: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            reducer.listener(ShardState).check_filled()

    @_compat.not_compiled
    def before_forward(*_: Any) -> None:
        reducer.listener(ShardState).check_filled()

    for layer in module.modules():
        for handle in _installed.pop(layer, []):
            handle.remove()
        handles = _installed[layer] = []
        if layer is module or _has_sharded(layer.parameters(recurse=is_parametrized(layer))):
            handles.append(compat.add_state_dict_hook(layer, LocalHook(after_saving)))
        if isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks on its forward.
            continue
        if handles:
            handles.append(layer.register_load_state_dict_pre_hook(LocalHook(_before_loading)))
        if layer is module:
            handles.append(layer.register_state_dict_pre_hook(LocalHook(before_state_dict)))
            if reducer.listener(ShardState).unfilled:
                handles.append(layer.register_forward_pre_hook(LocalHook(before_forward)))


def _has_sharded(parameters: Iterable[nn.Parameter]) -> bool:
    return any(map(is_sharded, parameters))


def _after_saving(
    root: weakref.ref[nn.Module], layer: nn.Module, state: dict[str, Any], prefix: str, _: Any
) -> None:
    """See [Note: state dict entries]."""
    gathered = {}  # Those that fill their memory, by its address.
    for p in () if is_loading() else layer.parameters(recurse=False):
        is_gathered = id(p) in state_dict.gathered
        if is_gathered and p.untyped_storage().nbytes() == p.nbytes:
            gathered[p.untyped_storage().data_ptr()] = p
    for key in list(itertools.takewhile(lambda k: k.startswith(prefix), reversed(state)))[::-1]:
        value, parameter = state[key], None
        # In its module's forward, it has torch's class.
        if type(value) in (ShardedTensor, torch.Tensor) and _C.sharded_storage(value):
            parameter = parameter_of(value)
            # With keep_vars, a part of a parameter is there itself too. A parametrization's hook
            # puts it there in any case, so its weight's entry has to tell.
            weight = state.get(key.rpartition(".")[0])
            if parameter is value and not isinstance(weight, state_dict.StateDictEntry):
                continue
            if parameter is None or value.is_conj():
                state[key] = copy_of(value, "cpu")
                continue
        elif quantised.is_wrapper(value) and is_sharded(value):
            if not (isinstance(value, nn.Parameter) or is_loading()):
                state[key] = state_dict.entry_for_wrapper(value, root())
        elif gathered and type(value) is torch.Tensor and value.layout == torch.strided:
            parameter = gathered.get(value.untyped_storage().data_ptr())
        if parameter is not None and is_loading():
            state[key] = parameter
        elif parameter is not None:
            state[key] = state_dict.WholeCopy.of(parameter, root()).entry_like(value)


def _before_loading(
    layer: nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any
) -> None:
    """An entry that became the parameter would follow the one that it has replaced."""
    if compat.loads_by_assigning(options):
        for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
            entry: Any = state.get(prefix + name)
            tensors = (entry, *quantised.parts_of(entry).values())
            if any(isinstance(each, state_dict.StateDictEntry) for each in tensors):
                state[prefix + name] = copy_of(entry, parameter.device)
