"""Groups a module's parameters into units and shards them, while no rank's memory grows."""

import atexit
import collections
import functools
import hashlib
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.agreement import agree
from bucketred._comm.communicators import Communicators
from bucketred._comm.mesh import backends_of
from bucketred._compat import quantised
from bucketred._errors import MismatchError
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.inner_shards import find_shards
from bucketred._reducer.reducer import Reducer
from bucketred._shard.casting import Casts
from bucketred._shard.owned_param import OwnedParam
from bucketred._shard.state import ShardState, Unsharder, states_by_cache
from bucketred._shard.unshard import (
    hooks,
    merging,
    meta_init,
    packed,
    scopes,
    selection,
    sharded_param,
    writes,
)
from bucketred._shard.unshard.whole_params import SMALL, WholeParams, needed_whole
from bucketred._util import forks

T = TypeVar("T")
Unit = list[nn.Parameter]

_PATIENCE = timedelta(seconds=60)  # For a forward on an ordered back end that no rank serves.
# Until a reader takes itself for alone. The first rank often is, and is often late.
_PATIENCE_OF_FIRST, _PATIENCE_OF_OTHERS = timedelta(seconds=1), timedelta(seconds=5)
_PATIENCE_AT_EXIT = timedelta(seconds=5)
_CALL = "bucketred.shard(...)"
_MOVABLE = (torch.Tensor, nn.Parameter, sharded_param.ShardedParameter, sharded_param.ShardedTensor)


@dataclass(frozen=True)
class Stage3Options:
    """The arguments of `shard` that are for stage 3 alone."""

    units: Any = None
    keep_whole: Any = None
    offload_parameters: bool = False
    device: Any = None
    is_for_engine: bool = False  # Its user calls no `shard`, and so gets no advice about that.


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
    `fill`, `undo` puts all back. `cap` is a unit's size in bytes."""

    def __init__(
        self, module: nn.Module, stage3: Stage3Options, cap: int, casts: Casts, device: torch.device
    ) -> None:
        self._module, self._stage3, self._cap = module, stage3, cap
        self._casts, self._device = casts, device
        self._names: dict[Any, str] = {p: name for name, p in module.named_parameters()}
        self._ignored = _compat.ignored_names(_compat.marked_as_ignored(module))
        kept = selection.select(module, stage3.keep_whole, "keep_whole")
        self._is_for_engine = stage3.is_for_engine
        self._kept = set(selection.parameters_in(kept).values())
        ignored = {p for p, name in self._names.items() if name in self._ignored}
        settled = packed.prepare(module, self._kept | ignored)
        self._owners: dict[nn.Parameter, nn.Module | None] = {}  # The module of its unit.
        self._units = self._choose_units()
        # The parameters and their parts. See [Note: packed parameters].
        named = {name: p for p, name in self._names.items() if name not in self._ignored}
        self._names |= {tensor: name for name, tensor in packed.with_parts(named).items()}
        # Each tensor to shard, with the name of the first parameter in its unit.
        self._sharded: dict[Any, str] = {}
        self._members: dict[nn.Parameter, list[Any]] = {}  # Those of each parameter.
        for unit in self._units:
            for p in unit:
                members = dict.fromkeys(packed.members_of(p).values())
                self._members[p] = [each for each in members if each not in self._sharded]
                self._sharded.update(dict.fromkeys(self._members[p], self._names[unit[0]]))
        self._units = [unit for unit in self._units if any(map(self._members.get, unit))]
        self._packed = {t for p, its in self._members.items() if packed.is_packed(p) for t in its}
        self._sources: dict[torch.Tensor, torch.Tensor] = {}
        # Kept alive for `undo` of casts.
        self._old_storages = list(map(_C.sharded_storage, self._names))
        self._unfilled: set[str] = set()
        self._buffer: torch.Tensor | None = None
        self._moves_all = stage3.device is not None or all(p.is_meta for p in self._names)
        for name, tensor in self._tensors().items():
            is_movable = type(tensor) in _MOVABLE or tensor in self._sharded or tensor in settled
            if not is_movable and self._device_of(tensor) != tensor.device:
                raise ValueError(
                    f"{name} is a {type(tensor).__name__} on {tensor.device}, which only its own "
                    f"code can move. Put its module on {device} before you shard."
                )
        meta_init.init_transient_buffers(module, device)

    def _tensors(self) -> dict[str, torch.Tensor]:
        parts = {name: tensor for tensor, name in self._names.items()}
        return parts | meta_init.tensors_of(self._module)

    def _choose_units(self) -> list[Unit]:
        """A parameter is in one at most."""
        module, cap = self._module, self._cap
        named = list(selection.select(module, self._stage3.units, "units").values())
        named += scopes.compiled_blocks(module)
        apart = self._kept | {each.parameter for each in find_shards(module, self._ignored)}
        for layer in module.modules():
            apart.update(needed_whole(layer))
        free = {p for p, n in self._names.items() if n not in self._ignored and _can_be_sharded(p)}
        free -= apart
        free -= _small(free, cap)

        # The innermost of two given modules takes what they share.
        order = {layer: -place for place, layer in enumerate(module.modules())}
        named.sort(key=lambda each: order[each] if isinstance(each, nn.Module) else -len(order))
        given = ((e, e.parameters()) if isinstance(e, nn.Module) else (None, [e]) for e in named)
        units: list[Unit] = []
        for owner, group in itertools.chain(given, _split(module, free, cap)):
            kinds: dict[object, Unit] = {}
            for p in filter(free.__contains__, group):
                types = None if packed.is_packed(p) else (p.dtype, self._casts.type_for(p))
                kinds.setdefault((types, p.device), []).append(p)
                self._owners[p] = owner
                free.remove(p)
            units += kinds.values()
        return units

    def compare(self, group: ReducerGroup) -> None:
        places = {p: f"gathered with {first}" for p, first in self._sharded.items()}
        named = ((name, p) for p, name in self._names.items() if name not in self._ignored)
        mine = {name: (_describe(p), places.get(p, "whole")) for name, p in named}
        digest = hashlib.sha256(json.dumps(mine).encode()).hexdigest()
        if len(set(agree(group.native, _CALL, digest).values())) == 1:
            return
        names = dict.fromkeys(itertools.chain(*agree(group.native, _CALL, list(mine)).values()))
        advice = "Build the same model on every rank, and pass the same units and keep_whole."
        for trait in (0, 1):  # Forms first: where one differs, others are in other units too.
            same = {name: mine[name][trait] if name in mine else "missing" for name in names}
            agree(group.native, _CALL, same=same, advice=advice)
        raise MismatchError(
            "The ranks have registered their parameters in different orders. Build the same model "
            "on every rank."
        )

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        return self._device if tensor.is_meta or self._moves_all else tensor.device

    def swap_tensors(self) -> None:
        for name, tensor in self._tensors().items():
            storage, place = _C.sharded_storage(tensor), self._device_of(tensor)
            if tensor.is_meta or (storage and storage.is_uninitialized):
                self._unfilled.add(name)
            if tensor in self._sharded:
                dtype = tensor.dtype if tensor in self._packed else self._casts.type_for(tensor)
                self._swap(tensor, _C.make_sharded_tensor(name, tensor, dtype, place))
            elif name in self._unfilled:
                self._swap(tensor, meta_init.nan_like(tensor, place))
            elif storage or place != tensor.device:
                self._swap(tensor, sharded_param.copy_of(tensor, place))
        if self._sharded and not any(self._old_storages):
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
        """Collective. Chooses the gather backend, and allocates the slices."""
        group, mesh, cap = reducer.group, reducer.group.mesh, self._cap
        units, offloads = self._units, self._stage3.offload_parameters
        is_ordered, signal = group.native.is_ordered(reducer.number), group.abort_signal
        shards = {shard.parameter: shard for shard in reducer.shards()}
        tensors = [[each for p in unit for each in self._members[p]] for unit in units]
        members = [its if its[0] in self._packed else [shards[p] for p in its] for its in tensors]
        place = mesh.rank, len(mesh.ranks)
        is_on_host = offloads or all(unit[0].is_cpu for unit in units)
        may_share = is_on_host and not is_ordered and group.uses_shared_memory(transport)
        client = None
        if may_share and (memory := shared_memory.connect(transport, group.native, mesh, signal)):
            cache = _allocate(reducer, _C.UnshardCache.shared, members, *place, cap, memory)
        elif is_ordered:
            own = _allocate(reducer, _C.Unit.with_shares, members, *place, offloads)
            wait = min(_PATIENCE, mesh.timeout / 2)
            client = _connect_servers(reducer, own)
            wrapper = group.native, reducer.number
            cache = _C.UnshardCache.ordered(members, own, cap, *wrapper, wait, client)
        else:
            own = _allocate(reducer, _C.Unit.with_shares, members, *place, offloads)
            axis = mesh.axis("weights")
            peers = Communicators(axis, host_is_in_background=True, abort_signal=signal)
            client = _connect_servers(reducer, own)
            _say_goodbye_at_exit()
            cache = _C.UnshardCache.served(members, own, cap, peers)
        forks.never_destroy_in_child(cache)
        sizes = [sum(each.nbytes for each in its) for its in tensors]
        reducer.listener(ShardState).unsharder = Unsharder(cache, group, is_ordered, sizes, client)

    def fill(self, reducer: Reducer, syncs: bool, owned: Mapping[nn.Parameter, OwnedParam]) -> None:
        """Rank 0's values win if it `syncs`, or any rank has none."""
        state = reducer.listener(ShardState)
        unsharder = state.unsharder
        assert unsharder is not None
        by_rank = reducer.agree(_CALL, sorted(self._unfilled - self._ignored))
        unfilled = set(by_rank[0]) | (self._unfilled & self._ignored)
        partly_filled = set().union(*by_rank) - unfilled
        tensors = self._tensors()
        _fill_whole(reducer, {name: tensors.get(name) for name in sorted(partly_filled)})
        state.unfilled = {n: meta_init.Placeholder(tensors[n]) for n in unfilled & tensors.keys()}
        for parameter in sorted(self._sharded, key=self._names.__getitem__):
            name, source = self._names[parameter], self._sources.pop(parameter)
            if name in unfilled:
                continue
            is_sent = syncs or name in partly_filled
            # On NCCL, rank 0's read of a sharded source needs the others to read it too.
            is_receiver = is_sent and reducer.group.mesh.rank != 0
            if (is_receiver and not _C.sharded_storage(source)) or name in self._unfilled:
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
        writes.end_writing(reducer, {unsharder.cache}, _CALL)
        states_by_cache[unsharder.cache] = state
        hooks.install(reducer)
        merging.adapt_peft()
        units = [
            scopes.ShardedUnit({p: self._members[p] for p in unit}, self._owners[unit[0]])
            for unit in self._units
        ]
        scopes.install(self._module, units, reducer.group if unsharder.is_ordered else None)
        reducer.subscribe(WholeParams(self._kept, self._is_for_engine))
        reducer.listener(WholeParams).warn(reducer)

    def _buffer_for(self, source: torch.Tensor, device: torch.device) -> torch.Tensor:
        """One buffer receives all. Sources that were never initialised are resident only once they
        are written to, and the C library may keep them so after they are freed."""
        size = source.numel() * source.element_size()
        if self._buffer is None or self._buffer.device != device or len(self._buffer) < size:
            self._buffer = None
            self._buffer = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        return self._buffer[:size].view(source.dtype)


def _allocate(reducer: Reducer, make: Callable[..., T], *arguments: Any) -> T:
    """Raises on all ranks if one has no room."""
    problem = None
    try:
        made = make(*arguments)
    except RuntimeError as error:
        problem = f"there is no room for the slices of the weights: {error}"
    reducer.agree(_CALL, problem=problem)
    return made


def _connect_servers(reducer: Reducer, units: list[_C.Unit]) -> _C.ShareClient | None:
    """Collective. See [Note: reading alone]. Gloo sends the slices itself, but does not tell a
    server that a reader has died. There, these only keep a rank until the others have ended."""
    mesh, address, problem = reducer.group.mesh, None, None
    if not units or len(mesh.ranks) == 1:
        return None
    try:
        with mesh.listening():
            served = _C.ServedShares(units)
        address = served.address
    except RuntimeError as error:
        problem = f"there is no port, thread or pinned memory to serve the weights from: {error}"
    addresses = reducer.agree(_CALL, address, problem)
    _hang_up_at_exit(os.getpid())
    patience = _PATIENCE_OF_OTHERS if mesh.rank else _PATIENCE_OF_FIRST
    signal = reducer.group.abort_signal
    return _C.ShareClient(served, addresses, mesh.rank, signal, patience, mesh.timeout)


@functools.cache
def _hang_up_at_exit(process: int) -> None:
    """A rank that waits for this one in a Gloo collective of the script's must get its error, since
    this one stays until that has ended. Finalizers run after the script's own exit handlers."""

    def hang_up() -> None:
        for group in _compat.listed_groups() if os.getpid() == process else ():
            _C.sever(group)

    weakref.finalize(_C, hang_up)


@functools.cache
def _say_goodbye_at_exit() -> None:
    atexit.register(_C.finish_serving, _PATIENCE_AT_EXIT)


def _describe(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "missing"
    return f"{quantised.format_of(tensor)}{tensor.dtype} of shape {list(tensor.shape)}"


def _values_of(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    is_read_only = _C.sharded_storage(source) or source.is_inference()
    whole = sharded_param.copy_of(source, device) if is_read_only else source.to(device)
    return whole.resolve_conj().contiguous().view(-1)


def _fill_whole(reducer: Reducer, tensors: Mapping[str, torch.Tensor | None]) -> None:
    """From rank 0. The wrapper may have been told to leave buffers alone, and not checked them."""
    forms = {name: _describe(each) for name, each in tensors.items()}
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
    else:
        sharded_param.make_plain(tensor, data)
    if type(gradient) is torch.Tensor and not is_alike and not (gradient.is_meta or data.is_meta):
        tensor.grad = gradient.to(data.device, tensor.grad_dtype or data.dtype)


def _can_be_sharded(p: nn.Parameter) -> bool:
    """Nothing says where a parameter of an unknown class keeps its values."""
    if packed.is_packed(p):
        return p.numel() > 0
    is_plain = type(p) in (nn.Parameter, sharded_param.ShardedParameter)
    is_dense = is_plain and p.layout == torch.strided
    return is_dense and (p.is_floating_point() or p.is_complex()) and p.numel() > 0


def _small(parameters: set[nn.Parameter], cap: int) -> set[nn.Parameter]:
    """From the smallest up, while together they are within a cap or a hundredth of the model."""
    sizes: collections.Counter[int] = collections.Counter()
    for parameter in parameters:
        sizes[quantised.count_weights(parameter)] += packed.size_of(parameter)
    room, most = max(cap, sizes.total() // 100), 0
    for numel in sorted(sizes):
        room -= sizes[numel]
        if room < 0 or numel >= min(SMALL, cap // 16):
            break
        most = numel
    return {parameter for parameter in parameters if quantised.count_weights(parameter) <= most}


def _split(layer: nn.Module, free: set[nn.Parameter], cap: int) -> Iterator[tuple[Any, Unit]]:
    """The largest submodules that fit the cap, each with its unit. Those with a list are split
    whatever their size, since ranks choose among its members. `free` shrinks as units are taken."""
    parameters = [parameter for parameter in layer.parameters() if parameter in free]
    has_list = any(isinstance(each, selection.LISTS) for each in layer.modules())
    if sum(map(packed.size_of, parameters)) <= cap and not has_list:
        yield layer, parameters
        return
    own = [parameter for parameter in layer.parameters(recurse=False) if parameter in free]
    if isinstance(layer, selection.LISTS) or sum(map(packed.size_of, own)) > cap:
        large = [parameter for parameter in own if packed.size_of(parameter) > cap // 16]
        yield from ((None, [parameter]) for parameter in large)
    yield None, own
    for child in layer.children():
        yield from _split(child, free, cap)
