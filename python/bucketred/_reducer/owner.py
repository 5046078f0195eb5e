"""The module's side of a round: what the native reducer asks of Python, a few times a step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._reducer.inner_shards import Node, walk


class Entry(NamedTuple):
    name: str
    role: _C.Role
    tensor: torch.Tensor | None
    lazy: bool = False
    expects_sparse: bool = False


@dataclass
class Listing:
    entries: list[Entry]
    communicates: bool


class Listener(Protocol):
    def uncast(self) -> contextlib.AbstractContextManager[None]: ...
    def wait_for_first_round(self) -> None: ...
    def notify(self, event: _C.Event, roster_changed: bool) -> None: ...
    def note_void(self) -> None: ...
    def note_ranks(self, lost: list[int], joined: list[int]) -> None: ...
    def make_stand_in(self, parameter: torch.Tensor, shard: _C.Shard) -> torch.Tensor: ...
    def run_hook(self, buckets: list[dist.GradBucket], changed: bool, /) -> list[torch.Tensor]: ...


def _parameters_of(module: nn.Module) -> dict[str, Any]:
    own, displaced = _compat.own_parameters(module), _compat.displaced_parameters(module)
    return {**own, **displaced} if displaced else own


class Owner:
    """Mirrors the native `Owner`. Autograd's threads may call it."""

    def __init__(
        self,
        module: nn.Module,
        ignored: set[str],
        *,
        buffers_at_start: bool = False,
        buffers_in_rounds: bool = False,
        listener: Callable[[], Listener | None] = lambda: None,
    ) -> None:
        self.module = module
        self.ignored = ignored
        self._buffers_at_start, self._buffers_in_rounds = buffers_at_start, buffers_in_rounds
        self._listener = listener  # A weak reference: it owns this object.
        self._has_scanned = False
        self._tensors: dict[str, torch.Tensor] = {}
        self.replicated: dict[str, torch.Tensor] = {}  # Parameters, as of the last scan.
        self.has_slices = False  # Of FSDP or DTensors.
        self._lazy: list[torch.Tensor] = []
        self._module_ids: set[int] = set()
        self._names: dict[int, str] = {}  # Of the tensors, by their ids.
        self._snapshot: _C.Snapshot | None = None
        self._watched: list[object] = []  # Keeps alive all that the snapshot points at.

    def set_buffers_in_rounds(self, value: bool) -> None:
        self._buffers_in_rounds, self._snapshot = value, None

    def uncast(self) -> contextlib.AbstractContextManager[None]:
        listener = self._listener()
        return listener.uncast() if listener else contextlib.nullcontext()

    def start_over(self) -> None:
        """Its handle was closed for a successor that has failed, on all ranks."""
        if listener := self._listener():
            listener.wait_for_first_round()

    def scan(self) -> Listing | None:
        with self.uncast():
            return self._scan()

    def _scan(self) -> Listing | None:
        if self._snapshot and self._snapshot.is_current() and all(map(is_lazy, self._lazy)):
            return None
        nodes = list(walk(self.module))
        seen: set[int] = set()
        parameters = list(self._parameters(nodes, seen))
        entries = [entry for entry in parameters if entry.role == _C.Role.parameter]
        self.replicated = {each.name: each.tensor for each in entries if each.tensor is not None}
        sharded = [entry for entry in parameters if entry.role == _C.Role.sharded]
        sharded += [Entry(node.prefix, _C.Role.sharded, None) for node in nodes if node.is_unit]
        entries += [*sharded, *self._buffers(nodes, seen)]

        self._has_scanned = True
        self._tensors = {each.name: each.tensor for each in entries if each.tensor is not None}
        self._lazy = [tensor for tensor in self._tensors.values() if is_lazy(tensor)]
        self._module_ids = {id(node.module) for node in nodes if not node.is_managed}
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._watch(nodes)
        has_sync_norm = any(isinstance(node.module, nn.SyncBatchNorm) for node in nodes)
        self.has_slices = bool(sharded) or any(map(_compat.is_localized, self._tensors.values()))
        return Listing(entries, communicates=self.has_slices or has_sync_norm)

    def _parameters(self, nodes: list[Node], seen: set[int]) -> Iterator[Entry]:
        for node in nodes:
            for key, tensor in _parameters_of(node.module).items():
                name = node.prefix + key
                if tensor is None or name in self.ignored or node.manages(tensor):
                    continue
                if not isinstance(tensor, nn.Parameter):
                    # `functional_call` has swapped it in, or the module is TorchScript.
                    tensor = self._tensors.get(name, tensor)
                if id(tensor) in seen or not tensor.is_leaf:
                    continue
                seen.add(id(tensor))
                role = _C.Role.sharded if _compat.is_dtensor(tensor) else _C.Role.parameter
                sparse = node.is_sparse_table and key == "weight"
                yield Entry(name, role, tensor, is_lazy(tensor), sparse)

    def _buffers(self, nodes: list[Node], seen: set[int]) -> Iterator[Entry]:
        wants_caches = self._buffers_at_start and not self._has_scanned
        for node in nodes:
            for key, tensor in _compat.own_buffers(node.module).items():
                name = node.prefix + key
                if tensor is None or id(tensor) in seen or name in self.ignored:
                    continue
                if tensor.layout != torch.strided or tensor.is_meta or _compat.is_dtensor(tensor):
                    continue
                seen.add(id(tensor))
                if self._buffers_in_rounds and _compat.is_persistent(node.module, key):
                    yield Entry(name, _C.Role.buffer, tensor, is_lazy(tensor))
                elif wants_caches:
                    yield Entry(name, _C.Role.cache, tensor, is_lazy(tensor))

    def _watch(self, nodes: list[Node]) -> None:
        self._snapshot, snapshot = None, _C.Snapshot()
        self._watched = []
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
        """As of the last scan."""
        return self._names.get(id(tensor))

    def materialize(self, name: str, shape: list[int]) -> None:
        lazy: Any = self._tensors[name]
        if not isinstance(lazy, nn.UninitializedParameter | nn.UninitializedBuffer):
            return
        lazy.materialize(tuple(shape))
        # A lazy norm makes all its tensors or none, and its statistics may not be synchronised.
        layer: Any = self.module.get_submodule(name.rpartition(".")[0])
        statistic = getattr(layer, "running_mean", None)
        if isinstance(lazy, nn.Parameter) and isinstance(statistic, nn.UninitializedBuffer):
            layer.running_mean.materialize(shape)
            layer.running_var.materialize(shape)
            layer.reset_running_stats()

    def clear_gradients(self) -> None:
        with self.uncast():
            for node in walk(self.module):
                for tensor in _parameters_of(node.module).values():
                    if tensor is not None and tensor.is_leaf:
                        tensor.grad = None
        if listener := self._listener():
            listener.note_void()

    def run_hook(self, buckets: list[dist.GradBucket], layout_changed: bool) -> list[torch.Tensor]:
        listener = self._listener()
        with self.uncast():
            return listener.run_hook(buckets, layout_changed) if listener else []

    def make_stand_in(self, parameter: torch.Tensor, shard: _C.Shard) -> torch.Tensor | None:
        listener = self._listener()
        return listener.make_stand_in(parameter, shard) if listener else None

    def note_ranks(self, lost: list[int], joined: list[int]) -> None:
        if listener := self._listener():
            listener.note_ranks(lost, joined)

    def notify(self, event: _C.Event, roster_changed: bool, messages: list[str]) -> None:
        if listener := self._listener():
            with listener.uncast():
                listener.notify(event, roster_changed)
        for message in messages:
            warnings.warn(message, stacklevel=1)
