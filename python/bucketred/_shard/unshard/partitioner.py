"""Shards a module's parameters, with no rank holding more than it did before."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._comm.agreement import agree, name_values
from bucketred._comm.mesh import backends_of
from bucketred._errors import MismatchError
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.reducer import Reducer
from bucketred._shard.casting import Casts
from bucketred._shard.owned_param import OwnedParam
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import hooks, meta_init, sharded_param, units, writes
from bucketred._shard.unshard.unsharder import Unsharder

_CALL = "bucketred.shard(...)"
_MOVABLE = (torch.Tensor, nn.Parameter, sharded_param.ShardedParameter)


@dataclass(frozen=True)
class Stage3Options:
    """The arguments of `shard` that are for stage 3 alone."""

    units: Any = None
    keep_whole: Any = None
    offload_parameters: bool = False
    device: Any = None


def device_for(module: nn.Module, group: Any, device: Any, device_ids: Any) -> torch.device:
    """Where tensors go that are on the meta device."""
    if device is not None:
        return _resolve(device, "device")
    if real := [parameter for parameter in module.parameters() if not parameter.is_meta]:
        return real[0].device
    if device_ids:
        return _resolve(device_ids[0], "device_ids")
    if group.bound_device_id is not None:
        return _resolve(group.bound_device_id, "The group's device")
    backends = backends_of(group)
    return _resolve("cpu" if "cpu" in backends else next(iter(backends)), "The group's device")


def _resolve(device: Any, name: str) -> torch.device:
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"{name} is {device!r}, which torch cannot use here: {error}") from None
    if resolved.type == "meta":
        raise ValueError(f"{name} is the meta device. Give the one that the model is to run on.")
    return resolved


class Partitioner:
    """`shard` calls `compare`, `swap_tensors`, `open` and `fill`, on the user's thread. Until
    `fill`, `undo` puts all back."""

    def __init__(
        self, module: nn.Module, stage3: Stage3Options, cap: int, casts: Casts, device: torch.device
    ) -> None:
        self._module, self._stage3, self._cap = module, stage3, cap
        self._casts, self._device = casts, device
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        chosen = units.choose(module, cap, stage3.units, stage3.keep_whole)
        self._units = [
            [parameter for parameter in unit if casts.type_for(parameter) == dtype]
            for unit in chosen
            for dtype in dict.fromkeys(map(casts.type_for, unit))
        ]
        self._numbers = {p: number for number, unit in enumerate(self._units) for p in unit}
        self._sources: dict[torch.Tensor, torch.Tensor] = {}
        # Kept alive for `undo` of casts.
        self._old_storages = list(map(_C.sharded_storage, self._names))
        self._unfilled: set[str] = set()
        self._buffer: torch.Tensor | None = None
        self._ignored = _compat.ignored_names(_compat.marked_as_ignored(module))
        self._moves_all = stage3.device is not None or all(p.is_meta for p in self._names)
        for name, tensor in meta_init.tensors_of(module).items():
            if type(tensor) not in _MOVABLE and self._device_of(tensor) != tensor.device:
                raise ValueError(
                    f"{name} is a {type(tensor).__name__} on {tensor.device}, which only its own "
                    f"code can move. Put its module on {device} before you shard."
                )
        meta_init.init_transient_buffers(module, device)

    def compare(self, group: ReducerGroup) -> None:
        named = self._names.items()
        mine = {name: self._describe(p) for p, name in named if name not in self._ignored}
        digest = hashlib.sha256(json.dumps(mine).encode()).hexdigest()
        if len(set(agree(group.native, _CALL, digest).values())) == 1:
            return
        answers = agree(group.native, _CALL, mine)
        names = {name: None for rank in sorted(answers) for name in answers[rank]}
        # Forms first: where one differs, other parameters are in other units too.
        for trait, name in itertools.product((0, 1), names):
            found = [answers[rank].get(name, ["missing"] * 2)[trait] for rank in sorted(answers)]
            if len(set(found)) > 1:
                raise MismatchError(
                    f"{name} is {name_values(found)}. Build the same model on every rank, and pass "
                    "the same units and keep_whole."
                )
        raise MismatchError(
            "The ranks have registered their parameters in different orders. Build the same model "
            "on every rank."
        )

    def _describe(self, parameter: nn.Parameter) -> tuple[str, str]:
        place = "whole"
        if parameter in self._numbers:
            place = f"gathered with {self._names[self._units[self._numbers[parameter]][0]]}"
        return f"{parameter.dtype} of shape {list(parameter.shape)}", place

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        return self._device if tensor.is_meta or self._moves_all else tensor.device

    def swap_tensors(self) -> None:
        for name, tensor in meta_init.tensors_of(self._module).items():
            storage, place = _C.sharded_storage(tensor), self._device_of(tensor)
            if tensor.is_meta or (storage and storage.is_uninitialized):
                self._unfilled.add(name)
            if tensor in self._numbers:
                dtype = self._casts.type_for(tensor)
                self._swap(tensor, _C.make_sharded_tensor(name, tensor.shape, dtype, place))
            elif name in self._unfilled:
                self._swap(tensor, meta_init.nan_like(tensor, place))
            elif storage or place != tensor.device:
                self._swap(tensor, sharded_param.copy_of(tensor, place))
        if self._numbers and not any(self._old_storages):
            self._detach_old_state_dicts()
        for layer in self._module.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()

    def _detach_old_state_dicts(self) -> None:
        """One that was taken earlier cannot follow the sharded parameters, so it is to follow
        nothing that trains. Other tensors stay where they are: native code may hold addresses."""
        named = self._names.items()
        changing: list[Any] = [p for p, n in named if p.requires_grad and n not in self._ignored]
        for buffers in map(_compat.own_buffers, self._module.modules()):
            changing += buffers.values() if "running_mean" in buffers else ()
        for tensor in changing:
            is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
            if is_plain and tensor.layout == torch.strided and tensor not in self._sources:
                _C.replace_data(tensor, sharded_param.copy_of(tensor))

    def _swap(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        self._sources[tensor] = tensor.detach()
        _put(tensor, data)

    def undo(self) -> None:
        while self._sources:
            _put(*self._sources.popitem())

    def open(self, reducer: Reducer, transport: str) -> None:
        offloads = self._stage3.offload_parameters
        unsharder = Unsharder(reducer, self._units, self._cap, transport, offloads)
        reducer.listener(ShardState).unsharder = unsharder

    def fill(self, reducer: Reducer, syncs: bool, owned: Mapping[nn.Parameter, OwnedParam]) -> None:
        """Rank 0's values win if it `syncs`, or any rank has none."""
        state = reducer.listener(ShardState)
        unsharder = state.unsharder
        assert unsharder is not None
        by_rank = reducer.agree(_CALL, sorted(self._unfilled - self._ignored))
        unfilled = set(by_rank[0]) | (self._unfilled & self._ignored)
        partly_filled = set().union(*by_rank) - unfilled
        tensors = meta_init.tensors_of(self._module)
        _fill_whole(reducer, {name: tensors.get(name) for name in sorted(partly_filled)})
        state.unfilled = {n: meta_init.Placeholder(tensors[n]) for n in unfilled & tensors.keys()}
        for parameter in sorted(self._numbers, key=self._names.__getitem__):
            name, source = self._names[parameter], self._sources.pop(parameter)
            if name in unfilled:
                continue
            is_sent = syncs or name in partly_filled
            # On NCCL, rank 0's read of a sharded source needs the others to read it too.
            is_overwritten = (
                is_sent and reducer.group.mesh.rank != 0 and not _C.sharded_storage(source)
            )
            if is_overwritten or name in self._unfilled:
                values = self._buffer_for(source, parameter.device)
            else:
                values = _values_of(source, parameter.device)
            if is_sent:
                reducer.broadcast(values, 0)
            storage = _C.sharded_storage(parameter)
            assert storage is not None
            writes.write(storage, values)
            if each := owned.get(parameter):
                each.seed_master(values[each.region.start : each.region.stop])
        self._sources.clear()
        self._buffer = None
        writes.end_writing(reducer, {unsharder.unshard_cache}, _CALL)
        state.register()
        hooks.install(reducer, unsharder.is_ordered)

    def _buffer_for(self, source: torch.Tensor, device: torch.device) -> torch.Tensor:
        """One buffer receives all. Sources that were never initialised are resident only once they
        are written to, and the C library may keep them so after they are freed."""
        size = source.numel() * source.element_size()
        if self._buffer is None or self._buffer.device != device or len(self._buffer) < size:
            self._buffer = None
            self._buffer = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        return self._buffer[:size].view(source.dtype)


def _values_of(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_read_only = _C.sharded_storage(source) or source.is_inference()
    whole = sharded_param.copy_of(source, device) if is_read_only else source.to(device)
    return whole.resolve_conj().contiguous().view(-1)


def _fill_whole(reducer: Reducer, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """From rank 0. The wrapper may have been told to leave buffers alone, and not checked them."""
    forms = {
        name: "missing" if each is None else f"{each.dtype} of shape {list(each.shape)}"
        for name, each in tensors.items()
    }
    agree(reducer.group.native, _CALL, same=forms, advice="Build it alike on every rank.")
    for tensor in tensors.values():
        if tensor is not None and not _C.sharded_storage(tensor):
            reducer.broadcast(tensor, 0)


def _put(tensor: Any, data: torch.Tensor) -> None:
    gradient = tensor.grad
    is_alike = (tensor.dtype, tensor.device) == (data.dtype, data.device)
    if gradient is not None and not is_alike:
        tensor.grad = None
    if _C.sharded_storage(data):
        sharded_param.make_sharded(tensor, data)
    elif isinstance(tensor, sharded_param.ShardedParameter):
        sharded_param.make_plain(tensor, data)
    else:
        _C.replace_data(tensor, data)
    if type(gradient) is torch.Tensor and not is_alike and not (gradient.is_meta or data.is_meta):
        tensor.grad = gradient.to(data.device, tensor.grad_dtype or data.dtype)
