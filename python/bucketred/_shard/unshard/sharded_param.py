"""What operations do with a sharded parameter and its views. See [Note: sharded tensors]."""

import contextlib
import contextvars
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from bucketred import _C, _compat
from bucketred._comm import foreign
from bucketred._compat import quantised
from bucketred._compat import unshard as compat
from bucketred._compat.optimizers import NO_TORCH_FUNCTION
from bucketred._errors import Error
from bucketred._shard.state import state_of
from bucketred._shard.unshard import compare, writes

Handler = Callable[[Any, Any, dict[str, Any]], Any]

NEED_NO_VALUES = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    *("is_same_size", "is_set_to", "_has_compatible_shallow_copy_type", "_has_same_storage_numel"),
}
VIEWS_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"}


# `_storages` keeps each storage's Python object alive, for the other two to have as a key.
_storages: Any = WeakIdKeyDictionary()
_parameters: "weakref.WeakKeyDictionary[_C.ShardedStorage, WeakIdRef]" = weakref.WeakKeyDictionary()
_uncast: "weakref.WeakKeyDictionary[_C.ShardedStorage, torch.Tensor]" = weakref.WeakKeyDictionary()
_aliases: Any = WeakIdKeyDictionary()  # By parameter. See `add_alias`.

_is_loading = contextvars.ContextVar("is_loading", default=False)
is_loading = _is_loading.get


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """For a loader that was written for DeepSpeed, where a parameter that is not gathered is empty.

    It takes state dicts only for their keys, so they have the parameters in place of whole copies.
    It gathers what it means to initialise, so other writes are dropped.
    """
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


@contextlib.contextmanager
def with_addresses(
    parameters: Sequence[nn.Parameter], address_of: Callable[[nn.Parameter], int]
) -> Iterator[None]:
    """For code that calls `data_ptr()` only to tell parameters apart, and reads nothing there."""
    for parameter in parameters:
        vars(parameter)["data_ptr"] = functools.partial(address_of, parameter)
    try:
        yield
    finally:
        for parameter in parameters:
            vars(parameter).pop("data_ptr", None)  # A tied one may be listed twice.


class ShardedTensor(torch.Tensor):
    """Whatever leaves the process, or is copied, has whole values and torch's own class."""

    __torch_function__ = NO_TORCH_FUNCTION
    _plain_class: Any = torch.Tensor  # Its class while it is gathered, or its module runs.

    @classmethod
    @_compat.not_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _handler_of(func)(func, args, kwargs or {})

    def data_ptr(self) -> int:
        """As a Triton kernel takes the weight of a module that is not running."""
        _C.pin_for_now(self)
        return super().data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._whole().__dlpack__(*args, **kwargs)

    def _whole(self) -> torch.Tensor:
        return copy_of(self).requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if (parameter := _aliased_by(self)) is not None:
            return copy.deepcopy(parameter, memo).data
        return self._whole()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if (parameter := _aliased_by(self)) is not None:
            return getattr, (parameter, "data")
        return self._whole().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self._whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        whole = (self._whole() if torch.is_grad_enabled() else copy_of(self)).numpy(force=force)
        whole.flags.writeable = False  # A write would be lost.
        return whole

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        name, form = _name_of(self), f"shape={list(self.shape)}, dtype={self.dtype}"
        kind = "ShardedParameter" if isinstance(self, nn.Parameter) else "ShardedView"
        return f"{kind}({name}, {form}, device={self.device}, requires_grad={self.requires_grad})"


class ShardedParameter(ShardedTensor, nn.Parameter):
    """The user's own `Parameter` object, while it is sharded."""

    _plain_class = nn.Parameter

    def _whole(self) -> torch.Tensor:
        whole = nn.Parameter(copy_of(self), self.requires_grad)
        whole.__class__ = getattr(self, "_plain_class", type(self))  # Its module may run now.
        vars(whole).update(copy.copy(vars(self)))
        return whole

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if _are_the_same(self, value):
            return
        storage = _C.sharded_storage(self)
        state = state_of(storage and stored_at(storage))
        if not (state and state.awaits_engine):
            refuse_write(self, "assigning its .data, which moving or casting a module does too,")
        value = value if type(value) in (torch.Tensor, nn.Parameter) else copy_of(value)
        is_cast = value.device == self.device and value.is_floating_point()
        if not (is_cast and compare.are_equal(copy_of(self).to(value.dtype), value)):
            make_plain(self, value)
        elif value.dtype != self.dtype:
            make_sharded(self, _cast(self.detach(), value.dtype))


class _ShardedSubclass(ShardedParameter):
    """For a parameter of a library's own class, whose attributes hold a part of its value."""

    to = torch.Tensor.to  # Its own may move those attributes in place.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain_class(*args, **kwargs)

    def __copy__(self) -> torch.Tensor:
        return self._whole()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        whole = memo[id(self)] = self._whole()
        vars(whole).update({key: copy.deepcopy(each, memo) for key, each in vars(self).items()})
        return whole


@functools.cache
def _sharded_class(kind: type) -> type:
    if issubclass(kind, ShardedTensor):
        return kind
    if kind in (torch.Tensor, nn.Parameter):
        return ShardedTensor if kind is torch.Tensor else ShardedParameter
    # It keeps the name, by which PEFT and transformers know a quantised weight.
    return type(kind.__name__, (_ShardedSubclass, kind), {"_plain_class": kind})


def make_sharded(parameter: torch.Tensor, sharded: torch.Tensor) -> None:
    """`parameter` may be a part of one. See [Note: packed parameters]."""
    for tensor in with_alias(parameter):
        _C.replace_data(tensor, sharded)
        tensor.__class__ = _sharded_class(type(tensor))
        _C.set_dispatching(tensor, True)
    storage = _storages[parameter] = _C.sharded_storage(sharded)
    assert storage is not None
    _parameters[storage] = WeakIdRef(parameter)


def make_plain(parameter: torch.Tensor, values: torch.Tensor) -> None:
    for tensor in with_alias(parameter):
        _C.set_dispatching(tensor, False)
        tensor.__class__ = getattr(tensor, "_plain_class", type(tensor))
        _C.replace_data(tensor, values)
    _storages.pop(parameter, None)


def add_alias(parameter: nn.Parameter, alias: torch.Tensor) -> None:
    """Its module reads `alias`, a tensor in the same memory, which is now to stay there."""
    _aliases[parameter] = alias


def with_alias(parameter: torch.Tensor) -> list[torch.Tensor]:
    return [parameter, _aliases[parameter]] if parameter in _aliases else [parameter]


def _aliased_by(tensor: torch.Tensor) -> nn.Parameter | None:
    parameter = parameter_of(tensor)
    return parameter if parameter is not None and _aliases.get(parameter) is tensor else None


def is_sharded(tensor: torch.Tensor) -> bool:
    """Also for a wrapper whose parts are."""
    if isinstance(tensor, ShardedTensor):
        return True
    return any(isinstance(part, ShardedTensor) for part in quantised.parts_of(tensor).values())


def parameter_of(sharded: torch.Tensor) -> nn.Parameter | None:
    """The sharded parameter that it is, or is a view of."""
    storage = _C.sharded_storage(sharded)
    parameter = _parameters[storage]() if storage and storage in _parameters else None
    return parameter if parameter is not None and _C.sharded_storage(parameter) is storage else None


# [Note: casts before the engine]
# The engine will shard the model again, so until then the slices keep their type, and a parameter
# that was cast is a lazy cast of them. One that is given values which they cannot hold, or that
# is moved, is whole.


def _cast(sharded: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        cast = _as_sharded(_C.make_sharded_cast(sharded, dtype))
    storage, before = _C.sharded_storage(cast), _C.sharded_storage(sharded)
    assert storage is not None and before is not None
    storage.is_uninitialized = False
    _uncast[storage] = _uncast.get(before, sharded)
    _storages[cast] = storage
    return cast


def stored_at(storage: _C.ShardedStorage) -> _C.ShardedStorage:
    """The storage that has a parameter's slices."""
    return (_C.sharded_storage(_uncast[storage]) if storage in _uncast else None) or storage


def can_store(storage: _C.ShardedStorage, whole: torch.Tensor) -> bool:
    if storage not in _uncast:
        return True
    return compare.are_equal(whole.to(_uncast[storage].dtype).to(whole.dtype), whole)


def after_write(sharded: torch.Tensor) -> torch.Tensor:
    """What a parameter is to be once its slices are written: earlier casts no longer round it."""
    storage = _C.sharded_storage(sharded)
    return _cast(_uncast[storage], sharded.dtype) if storage and storage in _uncast else sharded


def assign(parameter: nn.Parameter, whole: torch.Tensor, span: range | None = None) -> bool:
    """As `writes.assign`, also for a parameter that was cast."""
    storage = _C.sharded_storage(parameter)
    assert storage is not None
    if storage not in _uncast or whole.is_meta:
        return writes.assign(stored_at(storage), parameter.device, whole, span)
    with torch.inference_mode(False):
        values = torch.empty_like(parameter).copy_(whole.detach().reshape(parameter.shape))
        if not can_store(storage, values):
            make_plain(parameter, values)
            return True
        are_alike = writes.assign(stored_at(storage), parameter.device, values, None)
        make_sharded(parameter, after_write(parameter))
    return are_alike


def copy_of(tensor: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    """Without gradients, so that on an ordered back end a rank may be alone even in a step."""
    with torch.inference_mode(False), torch.no_grad():
        if quantised.is_wrapper(tensor):  # Its own `to` may keep its parts, or dequantise it.
            return map_wrapper(tensor, functools.partial(copy_of, device=device), device)
        return tensor.detach().to(device or tensor.device, copy=True)


def map_wrapper(
    wrapper: torch.Tensor, function: Callable[[Any], Any], device: torch.device | str | None
) -> torch.Tensor:
    """`function` puts the parts on `device`, which not every class of wrapper then looks at."""
    made = quantised.map_parts(wrapper, function)
    return made if device is None or made.device == torch.device(device) else made.to(device)


def cast_lazily(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Where autograd does not record. The cast of a sharded tensor is sharded if it can be."""
    if not isinstance(tensor, ShardedTensor):
        return tensor.to(dtype)
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    if not tensor.permute(order).is_contiguous():
        return _C.gather(tensor).to(dtype)
    return _as_sharded(_C.make_sharded_cast(tensor, dtype))


@functools.cache
def _handler_of(operation: Any) -> Handler:
    name = compat.name_of(operation) if operation.namespace == "aten" else ""
    if operation.is_view:
        return compat.call_composite if compat.is_composite(operation) else _view
    if name in NEED_NO_VALUES:
        return without_values
    if name == "record_stream":  # Each read records its own stream on what it has gathered.
        return lambda *_: None
    if name in VIEWS_IN_PLACE:
        return _view_in_place
    if written := compat.written_arguments(operation):
        return _copy if name == "copy_" else functools.partial(_write, written)
    return _read


def without_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with compat.without_dispatch():
        return operation(*args, **kwargs)


def _view(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(args[0], ShardedTensor):
        return _read(operation, args, kwargs)
    with compat.without_dispatch():
        views = operation(*args, **kwargs)
    return list(map(_as_sharded, views)) if isinstance(views, list) else _as_sharded(views)


def _as_sharded(view: torch.Tensor) -> torch.Tensor:
    if not isinstance(view, ShardedTensor):
        view.__class__ = ShardedTensor
        _C.set_dispatching(view, True)
    return view


def _view_in_place(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], nn.Parameter):
        refuse_write(args[0], compat.name_of(operation))
    return without_values(operation, args, kwargs)


def _read(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs:
        kwargs = {key: _values_of(value) for key, value in kwargs.items()}
    return operation(*map(_values_of, args), **kwargs)


def _values_of(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_values_of, argument))
    if not isinstance(argument, ShardedTensor):
        return argument
    refuse_if_capturing(argument)
    return _C.gather(argument)


def _write(written: list[tuple[int, str]], operation: Any, args: Any, kwargs: Any) -> Any:
    for place, name in written:
        target = args[place] if place < len(args) else kwargs.get(name)
        for each in target if isinstance(target, list) else [target]:
            if isinstance(each, ShardedTensor):
                if is_loading():
                    return target
                refuse_write(each, compat.name_of(operation))
    return _read(operation, args, kwargs)


def _copy(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`load_state_dict` copies to whole parameters."""
    target, source = args[:2]
    if not isinstance(target, ShardedTensor):
        return _read(operation, args, kwargs)
    copy_into(target, source)
    return target


@_compat.not_compiled
def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Collective."""
    if _are_the_same(target, source) or is_loading():
        return
    parameter = parameter_of(target)
    if parameter is None or not _is_all_of(target, parameter):
        refuse_write(target, "copy_ to a part of it")
    # A state dict's entry may have to gather, which must not happen during the write.
    is_ordinary = type(source) in (torch.Tensor, nn.Parameter) and not _C.sharded_storage(source)
    assign(parameter, (source if is_ordinary else source.clone()).expand(target.shape))


def _is_all_of(view: torch.Tensor, parameter: nn.Parameter) -> bool:
    """With the elements in the same order."""
    are_rows = view.is_contiguous() and parameter.is_contiguous()
    is_alike = (view.dtype, view.numel()) == (parameter.dtype, parameter.numel())
    return is_alike if are_rows else _are_the_same(parameter, view)


def _are_the_same(sharded: torch.Tensor, other: torch.Tensor) -> bool:
    storage = _C.sharded_storage(sharded)
    if not isinstance(other, torch.Tensor) or _C.sharded_storage(other) is not storage:
        return False
    views = {(t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (sharded, other)}
    return len(views) == 1


def _name_of(sharded: torch.Tensor) -> str:
    storage = _C.sharded_storage(sharded)
    return storage.name if storage else "The parameter"


@_compat.not_compiled
def refuse_if_capturing(sharded: torch.Tensor) -> None:
    if sharded.is_cuda and foreign.is_capturing():
        raise Error(
            f"{_name_of(sharded)} is sharded, and a CUDA graph would replay without gathering it. "
            "Capture only what reads no sharded parameter, or use stage 2."
        )


@_compat.not_compiled
def restore(tensor: Any, data: torch.Tensor) -> bool:
    """After its module has given it other data. An edit may do that."""
    if tensor not in _storages:
        return False
    make_sharded(tensor, data)
    return True


@_compat.not_compiled
def refuse_write(sharded: torch.Tensor, how: str) -> NoReturn:
    storage = _C.sharded_storage(sharded)
    state = state_of(storage and stored_at(storage))
    fix = (
        "`with model.gathered(..., edit=True):`, or before bucketred.shard(), which takes a dtype "
        "and a device. If forward changes the parameter, pass it in keep_whole. To train it, use "
        "the optimizer that shard() returns."
    )
    if state and (state.has_engine or state.awaits_engine):
        fix = (
            "`with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0):`. To merge an "
            "adapter, pass all of model.parameters()."
        )
    raise Error(
        f"{_name_of(sharded)} is sharded: each rank holds a slice of it, so {how} has no whole "
        f"tensor to change. Do it on every rank inside {fix}"
    )


_C.set_sharded_classes(sys.modules[__name__])
