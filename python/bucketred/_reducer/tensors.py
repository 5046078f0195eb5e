"""Lists a module's parameters and buffers for the native reducer, and its outputs' tensors."""

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._compat import quantised
from bucketred._reducer import quantised_layers
from bucketred._reducer.inner_shards import ModuleNode, walk


class NamedTensor(NamedTuple):
    name: str
    role: _C.Role
    tensor: torch.Tensor | None
    lazy: bool = False
    expects_sparse: bool = False
    is_wrapper: bool = False


class Listing(NamedTuple):
    entries: list[NamedTensor]
    communicates: bool  # The module's backward runs collectives of its own.


def first_device(module: object) -> torch.device:
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    return next((parameter.device for parameter in parameters), torch.device("cpu"))


def _parameters_of(module: nn.Module) -> dict[str, Any]:
    own, displaced = _compat.own_parameters(module), _compat.displaced_parameters(module)
    return {**own, **displaced} if displaced else own


class ModuleTensors:
    """The tensors as of the last scan. The user's thread and autograd's call it, never at once."""

    def __init__(
        self,
        module: nn.Module,
        ignored: set[str],
        buffers_at_start: bool = False,
        buffers_in_rounds: bool = False,
    ) -> None:
        self.module, self.ignored = module, ignored
        self._buffers_at_start, self._buffers_in_rounds = buffers_at_start, buffers_in_rounds
        self.by_name: dict[str, torch.Tensor] = {}
        self.replicated: dict[str, torch.Tensor] = {}  # The parameters that are not sharded.
        self.has_slices = False  # Whether FSDP or DTensors shard some of them.
        self._lazy: list[torch.Tensor] = []
        self._module_ids: set[int] = set()
        self._names: dict[int, str] = {}  # Of the tensors, by their ids.
        self._with_parts: set[int] = set()  # The ids of parameters whose parts have been listed.
        self._snapshot: _C.Snapshot | None = None
        self._watched: list[object] = []  # Keeps alive all that the snapshot points at.

    def set_buffers_in_rounds(self, value: bool) -> None:
        self._buffers_in_rounds, self._snapshot = value, None

    def list_parts_again(self) -> None:
        if self._with_parts:
            self._with_parts, self._snapshot = set(), None

    def scan(self) -> Listing | None:
        """Returns None if nothing has changed."""
        if self._snapshot and self._snapshot.is_current() and all(map(is_lazy, self._lazy)):
            return None
        nodes = list(walk(self.module))
        quantised_layers.adapt(node.module for node in nodes)
        seen: set[int] = set()
        parameters = list(self._parameters(nodes, seen))
        entries = [entry for entry in parameters if entry.role == _C.Role.parameter]
        self.replicated = {each.name: each.tensor for each in entries if each.tensor is not None}
        sharded = [entry for entry in parameters if entry.role == _C.Role.sharded]
        sharded += [
            NamedTensor(node.prefix, _C.Role.sharded, None) for node in nodes if node.is_unit
        ]
        entries += [*sharded, *self._buffers(nodes, seen)]

        self._buffers_at_start = False
        self.by_name = {each.name: each.tensor for each in entries if each.tensor is not None}
        self._lazy = [tensor for tensor in self.by_name.values() if is_lazy(tensor)]
        self._module_ids = {id(node.module) for node in nodes if not node.is_managed}
        self._names = {id(tensor): name for name, tensor in self.by_name.items()}
        self._watch(nodes)
        has_sync_norm = any(isinstance(node.module, nn.SyncBatchNorm) for node in nodes)
        self.has_slices = bool(sharded) or any(map(_compat.is_localized, self.by_name.values()))
        entries += self._new_parts(nodes, seen)
        return Listing(entries, communicates=self.has_slices or has_sync_norm)

    def _parameters(self, nodes: list[ModuleNode], seen: set[int]) -> Iterator[NamedTensor]:
        for node in nodes:
            for key, tensor in _parameters_of(node.module).items():
                name = node.prefix + key
                if tensor is None or name in self.ignored or node.manages(tensor):
                    continue
                if not isinstance(tensor, nn.Parameter):
                    # `functional_call` has swapped it in, or the module is TorchScript.
                    tensor = self.by_name.get(name, tensor)
                if id(tensor) in seen or not tensor.is_leaf:
                    continue
                seen.add(id(tensor))
                role = _C.Role.sharded if _compat.is_dtensor(tensor) else _C.Role.parameter
                sparse = node.is_sparse_table and key == "weight"
                is_wrapper = quantised.is_wrapper(tensor)
                yield NamedTensor(name, role, tensor, is_lazy(tensor), sparse, is_wrapper)

    def _new_parts(self, nodes: list[ModuleNode], seen: set[int]) -> Iterator[NamedTensor]:
        """A quantised weight that takes another rank's bits needs that rank's scales too."""
        listed, self._with_parts = self._with_parts, set()
        for node in nodes:
            for key, tensor in _compat.own_parameters(node.module).items():
                if not quantised.has_parts(tensor):
                    continue
                if quantised.is_wrapper(tensor) and not tensor.requires_grad:
                    quantised.Conversion.install(node.module)
                if node.prefix + key not in self.replicated:
                    continue
                self._with_parts.add(id(tensor))
                parts = {} if id(tensor) in listed else quantised.parts_of(tensor, node.module)
                for name, part in parts.items():
                    if id(part) not in seen:
                        seen.add(id(part))
                        yield NamedTensor(f"{node.prefix}{key}.{name}", _C.Role.cache, part)

    def _buffers(self, nodes: list[ModuleNode], seen: set[int]) -> Iterator[NamedTensor]:
        for node in nodes:
            for key, tensor in _compat.own_buffers(node.module).items():
                name = node.prefix + key
                if tensor is None or id(tensor) in seen or name in self.ignored:
                    continue
                if tensor.layout != torch.strided or tensor.is_meta or _compat.is_dtensor(tensor):
                    continue
                seen.add(id(tensor))
                if self._buffers_in_rounds and _compat.is_persistent(node.module, key):
                    yield NamedTensor(name, _C.Role.buffer, tensor, is_lazy(tensor))
                elif self._buffers_at_start:
                    yield NamedTensor(name, _C.Role.cache, tensor, is_lazy(tensor))

    def _watch(self, nodes: list[ModuleNode]) -> None:
        self._snapshot, self._watched, snapshot = None, [], _C.Snapshot()
        for node in nodes:
            attributes = vars(node.module)
            for key in _compat.MODULE_DICTS:
                parts: Any = attributes.get(key)
                if not isinstance(parts, dict):
                    return  # TorchScript keeps them in C++, so every round has to look.
                if parts is _compat.own_parameters(node.module) and node.is_managed:
                    continue  # FSDP swaps these in every step.
                snapshot.add_item(attributes, key)
                snapshot.add_dict(parts)
                self._watched += [attributes, parts, *parts, *parts.values()]
        self._snapshot = snapshot

    def adopt(self, parent: nn.Module, child: nn.Module | nn.Parameter) -> list[torch.Tensor]:
        """The new parameters that join the module if `child` is registered in `parent`."""
        if id(parent) not in self._module_ids:
            return []
        parameters = list(child.parameters()) if isinstance(child, nn.Module) else [child]
        if isinstance(child, nn.Module):
            self._module_ids.update(map(id, child.modules()))
        return [parameter for parameter in parameters if id(parameter) not in self._names]

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def leaves(self) -> list[torch.Tensor]:
        """The parameters that the module has at this moment, with the ignored and the sharded."""
        found = (p for node in walk(self.module) for p in _parameters_of(node.module).values())
        return [tensor for tensor in found if tensor is not None and tensor.is_leaf]


_MAX_DEPTH = 8
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, nn.Module)


def tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """Each tensor of a forward's result, once. Parameters are left out: they have a gradient hook
    already, and outlive this forward."""
    return _search(output, set(), _MAX_DEPTH)


def _search(value: Any, seen: set[int], depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if not isinstance(value, nn.Parameter):
            yield value
    elif depth > 0:
        for part in _parts(value):
            yield from _search(part, seen, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, s, None) for s in slots)]
