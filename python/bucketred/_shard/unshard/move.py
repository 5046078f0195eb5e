"""How a module's parameters move into an unshard cache, with no rank holding more than it did
before."""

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
from bucketred._shard.unshard import blanks, fence, hooks, sharded_param, units
from bucketred._shard.unshard.store import Store

_MOVABLE = (torch.Tensor, nn.Parameter, sharded_param.ShardedParameter)


@dataclass(frozen=True)
class Wishes:
    """The arguments of `shard` that are for stage 3 alone."""

    units: Any = None
    keep_whole: Any = None
    offload_parameters: bool = False
    device: Any = None


def device_for(module: nn.Module, group: Any, wishes: Wishes, device_ids: Any) -> torch.device:
    """Where tensors go that are on the meta device."""
    if wishes.device is not None:
        return _resolve(wishes.device, "device")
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


class Move:
    """Call `compare`, `hollow_out`, `open` and `fill`. Before the last, `undo` puts all back."""

    def __init__(
        self,
        module: nn.Module,
        wishes: Wishes,
        cap: int,
        casts: Casts,
        device: torch.device,
    ) -> None:
        self._module, self._wishes, self._cap = module, wishes, cap
        self._casts, self._device = casts, device
        self._names = {parameter: name for name, parameter in module.named_parameters()}
        chosen = units.choose(module, cap, wishes.units, wishes.keep_whole)
        self._units = [
            [parameter for parameter in unit if casts.type_for(parameter) == dtype]
            for unit in chosen
            for dtype in dict.fromkeys(map(casts.type_for, unit))
        ]
        self._numbers = {p: number for number, unit in enumerate(self._units) for p in unit}
        self._sources: dict[torch.Tensor, torch.Tensor] = {}
        self._old_homes = list(map(_C.home_of, self._names))  # What `undo` needs to know of casts.
        self._blank: set[str] = set()
        self._room: torch.Tensor | None = None
        self._ignored = _compat.ignored_names(_compat.marked_as_ignored(module))
        self._moves_all = wishes.device is not None or all(p.is_meta for p in self._names)
        for name, tensor in blanks.tensors_of(module).items():
            if type(tensor) not in _MOVABLE and self._place_of(tensor) != tensor.device:
                raise ValueError(
                    f"{name} is a {type(tensor).__name__} on {tensor.device}, which only its own "
                    f"code can move. Put its module on {device} before you shard."
                )
        blanks.make_caches(module, device)

    def compare(self, group: ReducerGroup) -> None:
        named = self._names.items()
        mine = {name: self._describe(p) for p, name in named if name not in self._ignored}
        digest = hashlib.sha256(json.dumps(mine).encode()).hexdigest()
        if len(set(agree(group.native, "bucketred.shard(...)", digest).values())) == 1:
            return
        answers = agree(group.native, "bucketred.shard(...)", mine)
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

    def _place_of(self, tensor: torch.Tensor) -> torch.device:
        return self._device if tensor.is_meta or self._moves_all else tensor.device

    def hollow_out(self) -> None:
        for name, tensor in blanks.tensors_of(self._module).items():
            home, place = _C.home_of(tensor), self._place_of(tensor)
            if tensor.is_meta or (home and home.is_blank):
                self._blank.add(name)
            if tensor in self._numbers:
                dtype = self._casts.type_for(tensor)
                self._swap(tensor, _C.make_hollow(name, tensor.shape, dtype, place))
            elif name in self._blank:
                self._swap(tensor, blanks.blank_like(tensor, place))
            elif home or place != tensor.device:
                self._swap(tensor, sharded_param.copy_of(tensor, place))
        if self._numbers and not any(self._old_homes):
            self._leave_state_dicts_behind()
        for layer in self._module.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()

    def _leave_state_dicts_behind(self) -> None:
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
        offloads = self._wishes.offload_parameters
        store = Store(reducer, self._units, self._cap, transport, offloads)
        reducer.listener(ShardState).store = store

    def fill(self, reducer: Reducer, syncs: bool, owned: Mapping[nn.Parameter, OwnedParam]) -> None:
        """Rank 0's values win if it `syncs`, or any rank has none."""
        state = reducer.listener(ShardState)
        store = state.store
        assert store is not None
        by_rank = reducer.agree("bucketred.shard(...)", sorted(self._blank - self._ignored))
        blank = set(by_rank[0]) | (self._blank & self._ignored)
        partly_blank = set().union(*by_rank) - blank
        tensors = blanks.tensors_of(self._module)
        _fill_whole(reducer, {name: tensors.get(name) for name in sorted(partly_blank)})
        state.blanks = {name: blanks.Blank(tensors[name]) for name in blank & tensors.keys()}
        for parameter in sorted(self._numbers, key=self._names.__getitem__):
            name, source = self._names[parameter], self._sources.pop(parameter)
            if name in blank:
                continue
            is_sent = syncs or name in partly_blank
            # On NCCL, rank 0's read of a sharded source needs the others to read it too.
            is_overwritten = is_sent and reducer.group.mesh.rank != 0 and not _C.home_of(source)
            if is_overwritten or name in self._blank:
                values = self._room_for(source, parameter.device)
            else:
                values = _values_of(source, parameter.device)
            if is_sent:
                reducer.broadcast(values, 0)
            home = _C.home_of(parameter)
            assert home is not None
            fence.write(home, values)
            if each := owned.get(parameter):
                each.seed_master(values[each.region.start : each.region.stop])
        self._sources.clear()
        self._room = None
        fence.end_writing(reducer, {store.unshard_cache}, "bucketred.shard(...)")
        fence.register(store.unshard_cache, state)
        turns = reducer.group if store.is_ordered else None
        hooks.install(self._module, turns, lambda: reducer.listener(ShardState).check_filled())

    def _room_for(self, source: torch.Tensor, device: torch.device) -> torch.Tensor:
        """One buffer receives all. Sources that were never initialised are resident only once they
        are written to, and the C library may keep them so after they are freed."""
        size = source.numel() * source.element_size()
        if self._room is None or self._room.device != device or len(self._room) < size:
            self._room = None
            self._room = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        return self._room[:size].view(source.dtype)


def _values_of(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_read_only = _C.home_of(source) or source.is_inference()
    whole = sharded_param.copy_of(source, device) if is_read_only else source.to(device)
    return whole.resolve_conj().contiguous().view(-1)


def _fill_whole(reducer: Reducer, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """From rank 0. The wrapper may have been told to leave buffers alone, and not checked them."""
    forms = {
        name: "missing" if each is None else f"{each.dtype} of shape {list(each.shape)}"
        for name, each in tensors.items()
    }
    by_rank = reducer.agree("bucketred.shard(...)", forms)
    for name, tensor in tensors.items():
        if len(set(found := [each[name] for each in by_rank])) > 1:
            raise MismatchError(f"{name} is {name_values(found)}. Build it alike on every rank.")
        if tensor is not None and not _C.home_of(tensor):
            reducer.broadcast(tensor, 0)


def _put(tensor: Any, data: torch.Tensor) -> None:
    gradient = tensor.grad
    is_alike = (tensor.dtype, tensor.device) == (data.dtype, data.device)
    if gradient is not None and not is_alike:
        tensor.grad = None
    if _C.home_of(data):
        sharded_param.make_hollow(tensor, data)
    elif isinstance(tensor, sharded_param.ShardedParameter):
        sharded_param.make_plain(tensor, data)
    else:
        _C.replace_data(tensor, data)
    if type(gradient) is torch.Tensor and not is_alike and not (gradient.is_meta or data.is_meta):
        tensor.grad = gradient.to(data.device, tensor.grad_dtype or data.dtype)
