"""The attributes by which scripts know DeepSpeed's parameters at stage 3, such as `ds_id`.

[Note: marks]
Scripts gather what is marked and not available, and let one rank write. So every parameter is
marked, and one that stays whole is no more available than the others: a write to it has to reach
the other ranks too.

The marks are descriptors of torch's class, which an unmarked parameter does not seem to have. A
parameter's own attributes would go into its pickles, and into the constructors of bitsandbytes.
"""

import contextlib
import enum
import functools
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _C
from bucketred._comm.mesh import Mesh
from bucketred._compat import unshard as compat
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred._shard.unshard import sharded_param
from bucketred._shard.unshard.gathering import GatheredParam
from bucketred.integrations.deepspeed import gathered, partitions


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class ZeroParamType(enum.Enum):
    NORMAL = 1
    PARTITIONED = 2
    REMOTE = 3


def _as_imported(member: enum.Enum) -> Any:
    """Scripts compare it with those of DeepSpeed's own class, if that is installed."""
    package = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return getattr(package, type(member).__name__, type(member))[member.name]


_numbers = itertools.count()
_marks: Any = WeakIdKeyDictionary()
_left_gathered: dict["_Marks", contextlib.ExitStack] = {}  # By `all_gather`.


class _Marks:
    """Each public attribute is one of the parameter."""

    is_external_param = False
    ds_secondary_tensor = None  # Only ZeRO++ has one.

    def __init__(self, parameter: nn.Parameter) -> None:
        self._reference = weakref.ref(parameter)
        self._mesh: Mesh
        self._reducer: Reducer
        self._group: Any = None
        self._is_whole = True
        self._id = next(_numbers)
        self._modules: set[int] = set()
        self._is_updated = False

    def _source(self) -> partitions.Source:
        parameter = self._reference()
        assert parameter is not None
        return partitions.Source(parameter, self._mesh, self._reducer)

    @property
    def ds_id(self) -> int:
        return self._id

    @property
    def ds_shape(self) -> torch.Size:
        return self._source().parameter.shape

    @property
    def ds_numel(self) -> int:
        return self.ds_shape.numel()

    @property
    def ds_status(self) -> Any:
        parameter = self._source().parameter
        is_available = gathered.is_gathered(parameter)
        if not (is_available or sharded_param.is_sharded(parameter)):
            is_available = bool(_C.sharded_storage(parameter)) or _is_in_forward(parameter)
        return _as_imported(ZeroParamStatus["AVAILABLE" if is_available else "NOT_AVAILABLE"])

    @property
    def ds_param_type(self) -> Any:
        return _as_imported(ZeroParamType.PARTITIONED)

    @property
    def ds_tensor(self) -> torch.Tensor:
        return partitions.Partition.of(self._source())

    @property
    def ds_persist(self) -> bool:
        return self._is_whole

    @property
    def ds_process_group(self) -> Any:
        return self._group or dist.group.WORLD

    @property
    def ds_active_sub_modules(self) -> set[int]:
        """DeepSpeed's hooks keep it. Scripts only clear it."""
        return self._modules

    def partition_numel(self) -> int:
        return partitions.partition_size(self.ds_numel, self._mesh)

    def aligned_size(self) -> int:
        return self.partition_numel() * len(self._mesh.ranks)

    def padding_size(self) -> int:
        return self.aligned_size() - self.ds_numel

    def ds_summary(self, use_debug_name: bool = False) -> dict[str, Any]:
        parameter = self._source().parameter
        return {
            "id": self._reducer.tensors.name_of(parameter) if use_debug_name else self.ds_id,
            "status": self.ds_status.name,
            **dict.fromkeys(("numel", "ds_numel"), self.ds_numel),
            **dict.fromkeys(("shape", "ds_shape"), tuple(self.ds_shape)),
            "requires_grad": parameter.requires_grad,
            "grad_shape": None if parameter.grad is None else tuple(self.ds_shape),
            "persist": self.ds_persist,
            "active_sub_modules": self.ds_active_sub_modules,
            "ds_tensor.shape": self.ds_tensor.shape,
        }

    def all_gather(
        self, param_list: Any = None, async_op: bool = False, hierarchy: int = 0
    ) -> None:
        """It stays gathered until `partition`, or an engine's next forward or step."""
        for marks in self._of_all(param_list):
            if not gathered.is_gathered(parameter := marks._source().parameter):
                stack = contextlib.ExitStack()
                stack.enter_context(gathered.gathered([parameter], None, marks._on_change))
                _left_gathered[marks] = stack

    def partition(
        self,
        param_list: Any = None,
        hierarchy: int = 0,
        has_been_updated: bool = False,
        free_data: bool = True,
    ) -> None:
        """With `has_been_updated` it is collective, and keeps each rank's part of its values."""
        for marks in filter(_left_gathered.__contains__, self._of_all(param_list)):
            source, marks._is_updated = marks._source(), has_been_updated
            part = source.read() if has_been_updated else None
            _left_gathered.pop(marks).close()
            if part is not None:
                source.write(part)

    def _of_all(self, parameters: Iterable[nn.Parameter] | None) -> list["_Marks"]:
        return [self] if parameters is None else [_marks[each] for each in parameters]

    def _on_change(self, changed: GatheredParam) -> None:
        if not self._is_updated:
            gathered.check_change(changed)


def _is_in_forward(parameter: nn.Parameter) -> bool:
    owned = (p for module in compat.running_modules() for p in module.parameters(recurse=False))
    return any(each is parameter for each in owned)


class _Descriptor:
    """It has no `__set__`, so a parameter's own attribute comes first, as DeepSpeed's do."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, parameter: Any, kind: type) -> Any:
        if parameter is None or parameter not in _marks:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return getattr(_marks[parameter], self._name)


class _PartitionDescriptor(_Descriptor):
    """What is assigned to `ds_tensor` becomes the parameter's values."""

    def __get__(self, parameter: Any, kind: type) -> Any:
        own = {} if parameter is None else vars(parameter)
        return own[self._name] if self._name in own else super().__get__(parameter, kind)

    def __set__(self, parameter: Any, value: Any) -> None:
        if parameter in _marks and self._name not in vars(parameter):
            _marks[parameter].ds_tensor.data = value
        else:
            vars(parameter)[self._name] = value

    def __delete__(self, parameter: Any) -> None:
        vars(parameter).pop(self._name, None)


@functools.cache
def _describe(kind: type) -> None:
    for name in vars(_Marks):
        if not name.startswith("_"):
            describe = _PartitionDescriptor if name == "ds_tensor" else _Descriptor
            setattr(kind, name, describe(name))


class Marker(Listener):
    """Marks a reducer's parameters, and those that it gets later."""

    def __init__(self, process_group: Any) -> None:
        self._group = process_group

    def on_roster_change(self, reducer: Reducer) -> None:
        for parameter in reducer.module.parameters():
            # A parameter of a tensor's subclass only passes for an instance of `Parameter`.
            is_derived = issubclass(type(parameter), nn.Parameter)
            _describe(nn.Parameter if is_derived else type(parameter))
            if parameter not in _marks:
                _marks[parameter] = _Marks(parameter)
            marks = _marks[parameter]
            marks._reducer, marks._mesh = weakref.proxy(reducer), reducer.group.mesh
            marks._group, marks._is_whole = self._group, not sharded_param.is_sharded(parameter)

    def on_forward_begin(self, reducer: Reducer) -> None:
        partition_all()


def mark(reducer: Reducer, process_group: Any = None) -> None:
    reducer.subscribe(marker := Marker(process_group))
    marker.on_roster_change(reducer)


def unmark(module: nn.Module) -> None:
    for parameter in module.parameters():
        _marks.pop(parameter, None)


def partition_all() -> None:
    """Ends each `all_gather` that is still open."""
    for marks in list(_left_gathered):
        marks.partition()
