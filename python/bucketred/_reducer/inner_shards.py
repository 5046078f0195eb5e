"""Tells replicas from the slices that an inner FSDP wrapper or a DTensor keeps on each rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bucketred import _compat


@dataclass(frozen=True)
class ModuleNode:
    """A module of the tree, and what FSDP has to do with it."""

    module: nn.Module
    prefix: str
    is_unit: bool = False  # It is itself an FSDP wrapper, of any kind.
    flat_coordinate: list[int] | None = None  # In the nearest FairScale or torch FSDP above.
    fsdp2_ids: frozenset[int] | None = None  # The tensors that FSDP2 units above it manage.

    @property
    def is_managed(self) -> bool:
        return self.flat_coordinate is not None or self.fsdp2_ids is not None

    @property
    def is_sparse_table(self) -> bool:
        return isinstance(self.module, nn.Embedding | nn.EmbeddingBag) and bool(self.module.sparse)

    def manages(self, tensor: torch.Tensor) -> bool:
        if self.fsdp2_ids is not None and id(tensor) in self.fsdp2_ids:
            return True
        is_view = not isinstance(tensor, nn.Parameter)
        return self.flat_coordinate is not None and (is_view or _compat.is_flattened(tensor))


def walk(root: nn.Module) -> Iterator[ModuleNode]:
    """Each module once, in the order of `named_modules`."""
    nodes: dict[str, ModuleNode] = {}
    for name, module in nn.Module.named_modules(root):
        parent = nodes.get(name.rpartition(".")[0]) if name else None
        flat, ids = (parent.flat_coordinate, parent.fsdp2_ids) if parent else (None, None)
        own, managed = _compat.flat_fsdp_coordinate(module), _compat.fsdp2_parameters(module)
        if managed is not None:
            ids = (ids or frozenset()) | {id(form) for _, forms in managed for form in forms}
        is_unit = own is not None or managed is not None
        nodes[name] = ModuleNode(module, f"{name}." if name else "", is_unit, own or flat, ids)
        yield nodes[name]


@dataclass(frozen=True)
class InnerShard:
    """This rank's slice of a parameter."""

    name: str
    parameter: Any  # A flat parameter, or a DTensor.
    coordinate: str  # Ranks with the same one hold the same slice, and nothing else averages them.

    @property
    def label(self) -> str:
        """The same on the ranks that hold the same slice, and on no others."""
        return f"{self.name} (slice {self.coordinate})"

    @property
    def _has_whole_gradient(self) -> bool:
        """Inside its own `no_sync()`, FSDP holds one, which it will reduce later."""
        return self.parameter.grad is not None and self.parameter.grad.shape != self.parameter.shape

    def local(self) -> torch.Tensor:
        return _local(self.parameter)

    def local_gradient(self) -> torch.Tensor | None:
        parameter, gradient = self.parameter, self.parameter.grad
        if gradient is None or self._has_whole_gradient:
            return None
        if _compat.is_dtensor(gradient) and gradient.placements != parameter.placements:
            gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
        return _local(gradient)

    def set_gradient(self, local: torch.Tensor) -> None:
        if self._has_whole_gradient:
            return
        p = self.parameter
        if _compat.is_dtensor(p):
            local = type(p).from_local(
                local,
                p.device_mesh,
                p.placements,
                run_check=False,
                shape=p.shape,
                stride=p.stride(),
            )
        p.grad = local


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.to_local() if _compat.is_dtensor(tensor) else tensor
    return local.detach()


def _coordinate(tensor: Any, *, fsdp: bool) -> str:
    """FSDP averages along its replicated dimensions itself. A bare DTensor leaves that to us."""
    along = zip(tensor.device_mesh.get_coordinate() or [], tensor.placements, strict=False)
    return str([at for at, placement in along if fsdp or not placement.is_replicate()])


def find_shards(root: nn.Module, ignored: set[str]) -> list[InnerShard]:
    """Call it outside forward and backward, when every wrapper has its slices in place."""
    shards: dict[int, InnerShard] = {}
    for node in walk(root):
        for number, (shard, _) in enumerate(_compat.fsdp2_parameters(node.module) or []):
            name = f"{node.prefix}<parameter {number}>"
            shards.setdefault(id(shard), InnerShard(name, shard, _coordinate(shard, fsdp=True)))
        for key, tensor in _compat.own_parameters(node.module).items():
            name = node.prefix + key
            if not isinstance(tensor, nn.Parameter) or name in ignored:
                continue
            if node.flat_coordinate is not None and _compat.is_flattened(tensor):
                shards.setdefault(id(tensor), InnerShard(name, tensor, str(node.flat_coordinate)))
            elif _compat.is_dtensor(tensor) and not node.manages(tensor):
                shards.setdefault(
                    id(tensor), InnerShard(name, tensor, _coordinate(tensor, fsdp=False))
                )
    return list(shards.values())
