"""A rank's part of a tensor by DeepSpeed's rule, and `ds_tensor`, which is that of a parameter.

DeepSpeed pads the flat tensor with zeros, and cuts it into equal parts. Scripts count on that, and
on two models being cut alike. Our slices are cut otherwise, so a partition is made from the whole.
"""

import contextlib
import copy
import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from bucketred import _compat
from bucketred._comm.mesh import Mesh
from bucketred._compat import unshard as compat
from bucketred._compat.optimizers import NO_TORCH_FUNCTION
from bucketred._reducer.reducer import Reducer
from bucketred._shard import offloading
from bucketred._shard.unshard import sharded_param


def partition_size(numel: int, mesh: Mesh) -> int:
    return -(-numel // len(mesh.ranks))


def partition_of(whole: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    """A copy."""
    size = partition_size(whole.numel(), mesh)
    own = whole.detach().reshape(-1)[mesh.rank * size :][:size]
    return nn.functional.pad(own, (0, size - len(own)))


def join_partitions(part: torch.Tensor, like: torch.Tensor, reducer: Reducer) -> torch.Tensor:
    """Collective, once the ranks have met. The whole has the shape and the device of `like`."""
    own = part.to(like.device).contiguous().view(-1)
    parts = own.new_empty(len(reducer.group.mesh.ranks), len(own))
    if len(own):
        dist.all_gather(list(parts.view(torch.uint8)), own.view(torch.uint8), reducer.process_group)
    return parts.view(-1)[: like.numel()].view(like.shape)


class Source(NamedTuple):
    parameter: nn.Parameter
    mesh: Mesh
    reducer: Reducer  # A weak proxy. A read does without it.

    def device(self) -> torch.device:
        """Where the model's slices are."""
        with contextlib.suppress(ReferenceError):
            if offloading.Offloader.of(self.reducer).are_shares_on_host(self.reducer):
                return torch.device("cpu")
        return self.parameter.device

    def read(self) -> torch.Tensor:
        return partition_of(sharded_param.copy_of(self.parameter), self.mesh)

    def write(self, part: torch.Tensor) -> None:
        """Collective."""
        name = self.reducer.tensors.name_of(self.parameter)
        self.reducer.connected().agree(f"A write to the ds_tensor of {name}")
        with torch.no_grad():
            self.parameter.copy_(join_partitions(part, self.parameter, self.reducer))

    def move(self, device: torch.device) -> None:
        """Collective. All the model's slices go at once, since parameters share their memory."""
        offloader = offloading.Offloader.of(self.reducer)
        if device.type == "cpu":
            offloader.offload_weights(self.reducer, pins=True)
        else:
            offloader.reload_weights(self.reducer)


class Partition(torch.Tensor):
    """A `ds_tensor`, or a view of one. It has no memory: each operation reads the parameter, and
    one that writes is collective, as `copy_` to the parameter is."""

    __torch_function__ = NO_TORCH_FUNCTION

    _source: Source
    _form: torch.Tensor  # On the meta device: where in the partition it lies.

    @staticmethod
    def of(source: Source) -> "Partition":
        size = partition_size(source.parameter.numel(), source.mesh)
        form = torch.empty(size, dtype=source.parameter.dtype, device="meta")
        return Partition._at(source, source.device(), form)

    @staticmethod
    def _at(source: Source, device: torch.device, form: torch.Tensor) -> "Partition":
        made = compat.without_memory(Partition, form, device)
        made._source, made._form = source, form
        return made

    @classmethod
    @_compat.not_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and compat.is_composite(func):
            return compat.call_composite(func, args, kwargs)
        if func.is_view and isinstance(args[0], Partition):
            view = functools.partial(cls._at, args[0]._source, args[0].device)
            forms = func(args[0]._form, *args[1:], **kwargs)
            return list(map(view, forms)) if isinstance(forms, list) else view(forms)
        return _run(func, args, kwargs)

    def _in(self, part: torch.Tensor) -> torch.Tensor:
        form = self._form
        return part.view(form.dtype).as_strided(form.shape, form.stride(), form.storage_offset())

    def _values(self) -> torch.Tensor:
        return self._in(self._source.read().to(self.device))

    @property
    def ds_numel(self) -> int:
        return self.numel()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        is_same = isinstance(value, Partition) and value._place() == self._place()
        if not is_same:
            self.copy_(value)
        if value.device != self._source.device():
            self._source.move(value.device)

    def _place(self) -> tuple[Any, ...]:
        parameter = self._source.parameter
        return id(parameter), self.dtype, self.shape, self.stride(), self.storage_offset()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._values(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        array.flags.writeable = False  # A write would be lost.
        return array


def _values_of(parts: dict[int, torch.Tensor], argument: Any) -> Any:
    """As a closure it would be a cycle, which keeps `parts` on the device until a collection."""
    if isinstance(argument, list):
        return [_values_of(parts, each) for each in argument]
    if not isinstance(argument, Partition):
        return argument
    if (key := id(argument._source.parameter)) not in parts:
        parts[key] = argument._source.read().to(argument.device)
    return argument._in(parts[key])


def _run(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    parts: dict[int, torch.Tensor] = {}  # By the id of the parameter.
    values_of = functools.partial(_values_of, parts)
    result = operation(*map(values_of, args), **{k: values_of(v) for k, v in kwargs.items()})
    compat.wait_if_collective(operation, result)
    places = compat.written_arguments(operation)
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    flat = (x for each in written for x in (each if isinstance(each, list) else [each]))
    sources = {id(x._source.parameter): x._source for x in flat if isinstance(x, Partition)}
    for key, source in sources.items():
        source.write(parts[key])
    is_in_place = len(written) == 1 and isinstance(result, torch.Tensor)
    return written[0] if is_in_place else result
