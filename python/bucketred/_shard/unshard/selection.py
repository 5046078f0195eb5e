"""Finds the submodules and parameters that a user has named, without a walk over the model."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from bucketred import _compat

Selected = nn.Module | nn.Parameter

LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)

# The names of each module's parts, by their ids. A name is checked whenever it is used.
_names: "weakref.WeakKeyDictionary[nn.Module, dict[int, str]]" = weakref.WeakKeyDictionary()


def select(module: nn.Module, chosen: Any, argument: str) -> dict[str, Selected]:
    """By their names. The user gives each by itself or by its class."""
    is_one = isinstance(chosen, type | torch.Tensor | str) or not isinstance(chosen, Iterable)
    is_one |= isinstance(chosen, nn.Module) and not isinstance(chosen, LISTS)
    if isinstance(chosen, nn.ModuleDict | nn.ParameterDict):
        chosen = chosen.values()
    found: dict[str, Selected] = {}
    for each in [] if chosen is None else [chosen] if is_one else chosen:
        if isinstance(each, type):
            matches = {name: part for name, part in _all(module) if isinstance(part, each)}
            what = f"the class {each.__name__}, of which the module has no instance"
        else:
            matches = {} if (name := _name_of(module, each)) is None else {name: each}
            what = f"a {type(each).__name__} that is not a part of the module"
        if not matches:
            raise ValueError(
                f"{argument} has {what}. Give its submodules, their classes, or its parameters."
            )
        found.update(matches)
    return found


def find(module: nn.Module, name: str) -> Selected | None:
    path, _, last = name.rpartition(".")
    try:
        parameter = _compat.own_parameters(module.get_submodule(path)).get(last)
        return module.get_submodule(name) if parameter is None else parameter
    except AttributeError:
        return None


def parameters_in(parts: dict[str, Selected]) -> dict[str, nn.Parameter]:
    """Each one once, in the order of their names."""
    named: dict[nn.Parameter, str] = {}
    for prefix, part in sorted(parts.items()):
        own = part.named_parameters(prefix) if isinstance(part, nn.Module) else [(prefix, part)]
        for name, parameter in own:
            named.setdefault(parameter, name)
    return dict(sorted((name, parameter) for parameter, name in named.items()))


def _name_of(module: nn.Module, part: Any) -> str | None:
    name = _names.get(module, {}).get(id(part))
    if name is None or find(module, name) is not part:
        _listen_for_registrations()
        _names[module] = {id(each): name for name, each in _all(module)}
        name = _names[module].get(id(part))
    return name


def _all(part: Selected, name: str = "") -> list[tuple[str, Selected]]:
    if not isinstance(part, nn.Module):
        return [(name, part)]
    return [*part.named_modules(prefix=name), *part.named_parameters(name)]


@functools.cache
def _listen_for_registrations() -> None:
    """So that a loop which adds parts, and names each, does not walk the model for each."""

    def note(parent: nn.Module, key: str, child: Any) -> None:
        if child is None or torch.compiler.is_compiling():
            return
        for names in list(_names.values()):
            if (prefix := names.get(id(parent))) is not None:
                for name, each in _all(child, f"{prefix}.{key}" if prefix else key):
                    names.setdefault(id(each), name)

    nn.modules.module.register_module_parameter_registration_hook(note)
    nn.modules.module.register_module_module_registration_hook(note)
