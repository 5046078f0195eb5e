"""What `state_dict()` has for a sharded parameter.

[Note: state dict entries]
In torch, an entry shares its parameter's memory: it follows training, and a write to it changes the
model. The entries of whole parameters and buffers do so here too. That of a sharded parameter views
a `WholeCopy`, which is read again before it is used if the parameter has changed, and whose
changes are written back to the slices.

A `ShardedTensor` would not do, since safetensors takes an entry's address.
"""

import copy
import functools
import weakref
from typing import Any

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._compat import unshard as compat
from bucketred._compat.optimizers import NO_TORCH_FUNCTION
from bucketred._errors import Error
from bucketred._shard.unshard import compare, sharded_param, writes

_REPLACE_MEMORY = {"set_", "resize_", "resize_as_"}

# The latest of each parameter, by its id.
copies: "weakref.WeakValueDictionary[int, WholeCopy]" = weakref.WeakValueDictionary()
gathered: set[int] = set()  # The ids of sharded parameters that are ordinary ones for now.


class WholeCopy:
    """On the host, since the device has no room for the model. One that is made inside `gathered()`
    is the gathered memory itself. The thread that uses an entry calls it."""

    def __init__(self, parameter: nn.Parameter, root: nn.Module | None) -> None:
        self._parameter, self._form = parameter, compare.form_of(parameter)
        self._root = root  # It keeps the reducer that a write needs.
        self._versions: list[writes.Version] = []  # Those that it has the values of, if any.
        self._has_numpy_view = False  # NumPy reads without asking, so each write refreshes it.
        self.memory = parameter.detach()
        if _C.sharded_storage(parameter):
            self.memory = torch.empty_like(parameter, device="cpu")
        self.device, self.is_offloaded = parameter.device, self.memory.device != parameter.device

    @staticmethod
    @torch.inference_mode(False)
    def of(parameter: nn.Parameter, root: nn.Module | None) -> "WholeCopy":
        """Tied weights share one. It always reads, so that on NCCL the ranks read alike."""
        compat.before_setting_data(_check_new_data)
        whole = copies.get(id(parameter))
        if whole is None or not whole._is_reusable():
            whole = copies[id(parameter)] = WholeCopy(parameter, root)
        whole.invalidate()
        whole.refresh()
        return whole

    def _is_reusable(self) -> bool:
        if _C.sharded_storage(self._parameter):
            return self._has_same_form() and self.memory.is_cpu
        return self._is_parameter()

    def _has_same_form(self) -> bool:
        """As in torch, an entry stays behind when its parameter is cast, moved or resized."""
        return compare.form_of(self._parameter) == self._form

    def _is_parameter(self) -> bool:
        is_plain = not _C.sharded_storage(self._parameter)
        return is_plain and self._has_same_form() and self.memory.is_set_to(self._parameter)

    def _present_versions(self) -> list[writes.Version]:
        storage = _C.sharded_storage(self._parameter)
        versions = writes.versions_of(storage) if storage else []
        for version in versions if self._has_numpy_view else ():
            version.copies.add(self)
        return versions

    def refresh(self) -> None:
        versions = self._present_versions()
        if (versions and versions == self._versions) or not self._has_same_form():
            return
        self.invalidate()
        if not self._is_parameter():
            with torch.inference_mode(False), torch.no_grad():
                self.memory.copy_(self._parameter.detach())
            self._versions = versions

    def invalidate(self) -> None:
        self._versions = []

    def share_with_numpy(self, array: Any) -> None:
        array.flags.writeable = self._is_parameter()  # Otherwise a write would be lost.
        if not self.is_offloaded:  # For a device's weight, torch's array is a copy.
            self._has_numpy_view = True
            self._present_versions()
            weakref.finalize(array, lambda: self)  # The array keeps it alive.

    def prepare_alias(self, tensor: torch.Tensor) -> None:
        """An ordinary tensor in this memory would not follow the parameter, nor write to it."""
        if tensor is not self._parameter and self._has_same_form() and not self._is_parameter():
            raise Error(
                "A sharded parameter's entry in a state dict cannot share its memory with another "
                "tensor, as assigning it to .data would have it do. Assign a .clone() of it."
            )
        self.refresh()

    def end_gathering(self, stored: torch.Tensor | None) -> None:
        """`stored` is the gathered memory, if the slices are known to have its values."""
        versions = self._present_versions()
        if stored is not None and self.memory.is_set_to(stored):
            self._versions = versions
        elif self._has_numpy_view:
            self.refresh()

    def write_back(self, views: list[torch.Tensor]) -> None:
        """Collective, outside `gathered()`. Only the elements that `views` span have changed."""
        if not self._has_same_form() or self._is_parameter():
            return
        spans = [self._span_of(view) for view in views if view.numel()]
        with torch.inference_mode(False), torch.no_grad():
            if not _C.sharded_storage(self._parameter):
                self._parameter.detach().copy_(self.memory)
                return
            start = min((each.start for each in spans), default=0)
            span = range(start, max((each.stop for each in spans), default=0))
            rows = span if self.memory.is_contiguous() else None
            if sharded_param.assign(self._parameter, self.memory, rows):
                self._versions = self._present_versions()

    def _span_of(self, view: torch.Tensor) -> range:
        first, width = int(view.storage_offset()), self.memory.element_size()
        steps = zip(view.shape, view.stride(), strict=True)
        stop = first + 1 + sum((size - 1) * stride for size, stride in steps)
        return range(first * view.element_size() // width, -(-stop * view.element_size() // width))

    @torch.inference_mode(False)
    def entry_like(self, view: torch.Tensor) -> "StateDictEntry":
        """`view` is one of the parameter."""
        entry = self.memory.new_empty(0, dtype=view.dtype)
        entry.set_(self.memory.untyped_storage(), view.storage_offset(), view.shape, view.stride())
        return _as_entry(entry, self)


def _on_values(name: str) -> Any:
    def method(self: "StateDictEntry", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._values(), name)(*args, **kwargs)

    return method


class StateDictEntry(torch.Tensor):
    """Whatever leaves the process, or is copied, has torch's own class."""

    __torch_function__ = NO_TORCH_FUNCTION

    _whole: WholeCopy

    @classmethod
    @_compat.not_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _handler_of(func)(func, args, kwargs or {})

    data_ptr = _on_values("data_ptr")
    untyped_storage = _on_values("untyped_storage")
    tolist = _on_values("tolist")
    __dlpack__ = _on_values("__dlpack__")
    __format__ = _on_values("__format__")

    def _values(self) -> torch.Tensor:
        """An ordinary tensor in the same memory."""
        self._whole.refresh()
        with compat.without_dispatch():
            return self.detach()

    def _ordinary(self) -> torch.Tensor:
        if isinstance(self, nn.Parameter):  # As `load_state_dict(assign=True)` makes it.
            return nn.Parameter(self._values(), self.requires_grad)
        return self._values().requires_grad_(self.requires_grad)

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        if self.is_cpu:
            self._whole.share_with_numpy(array)
        return array

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._moved(super().cpu(*args, **kwargs))

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().to(*args, **kwargs)
        has_device = "device" in kwargs or (args and not isinstance(args[0], torch.dtype))
        return self._moved(result) if has_device else result

    def _moved(self, result: torch.Tensor) -> torch.Tensor:
        """Taking a device's weight to the host makes a copy, which programs keep and edit."""
        is_alias = type(result) is StateDictEntry
        return result.clone() if is_alias and self._whole.is_offloaded else result

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """As in torch, this takes the entry off its parameter."""
        if isinstance(value, StateDictEntry):
            _C.replace_data(self, value)
            self._whole = value._whole
        else:
            _release(self).data = value


def entry_for_wrapper(wrapper: torch.Tensor, root: nn.Module | None) -> torch.Tensor:
    """A wrapper of the same class, on the host, with an entry for each part that is sharded."""

    def entry_for(part: torch.Tensor) -> torch.Tensor:
        member = sharded_param.parameter_of(part)
        return part.cpu() if member is None else WholeCopy.of(member, root).entry_like(part)

    return sharded_param.map_wrapper(wrapper, entry_for, "cpu")


def ordinary(value: Any) -> Any:
    """In place of an entry, a tensor of torch's own class with its present values."""
    return value._values() if isinstance(value, StateDictEntry) else value


def _as_entry(view: Any, whole: WholeCopy) -> Any:
    if not isinstance(view, StateDictEntry):
        view.__class__ = StateDictEntry
        _C.set_dispatching(view, True)
    view._whole = whole
    return view


def _release(entry: Any) -> Any:
    """Makes it an ordinary tensor, in memory of its own."""
    values = sharded_param.copy_of(entry)
    _C.set_dispatching(entry, False)
    entry.__class__ = torch.Tensor
    del entry._whole
    _C.replace_data(entry, values)
    return entry


@functools.cache
def _handler_of(operation: Any) -> sharded_param.Handler:
    name = compat.name_of(operation) if operation.namespace == "aten" else ""
    if operation.is_view:
        return compat.call_composite if compat.is_composite(operation) else _view
    if name in sharded_param.NEED_NO_VALUES | sharded_param.VIEWS_IN_PLACE:
        return sharded_param.without_values
    if name in _REPLACE_MEMORY:
        return _replace_memory
    return functools.partial(_run, compat.written_arguments(operation))


def _view(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not isinstance(args[0], StateDictEntry):
        return _run([], operation, args, kwargs)
    views = sharded_param.without_values(operation, args, kwargs)
    for view in views if isinstance(views, list) else [views]:
        _as_entry(view, args[0]._whole)
    return views


def _check_new_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if isinstance(data, StateDictEntry) and not isinstance(tensor, StateDictEntry):
        data._whole.prepare_alias(tensor)


def _replace_memory(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for source in _entries_in(list(args[1:])) if compat.name_of(operation) == "set_" else ():
        source._whole.prepare_alias(args[0])
    if isinstance(args[0], StateDictEntry):
        _release(args[0])
    return _run([], operation, args, kwargs)


def _run(written: list[tuple[int, str]], operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    devices = {each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)}
    given: dict[int, torch.Tensor] = {}  # What the operation gets for each entry, by its id.

    def values_of(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(values_of, argument))
        if isinstance(argument, StateDictEntry) and id(argument) not in given:
            # In torch it would be on its parameter's device, as the other operands are.
            values, place = argument._values(), argument._whole.device
            given[id(argument)] = values.to(place) if place in devices else values
        return given.get(id(argument), argument)

    operands = list(map(values_of, args))
    options = {key: values_of(value) for key, value in kwargs.items()}
    targets = _entries_in([args[at] if at < len(args) else kwargs.get(n) for at, n in written])
    if not targets:
        return operation(*operands, **options)

    views = [target._values() for target in targets]
    for target in targets:
        target._whole.invalidate()  # It has what the slices lack, until they are written.
    result = operation(*operands, **options)
    compat.wait_if_collective(operation, result)
    changed: dict[WholeCopy, list[torch.Tensor]] = {}
    for target, view in zip(targets, views, strict=True):
        if view.device != given[id(target)].device:
            view.copy_(given[id(target)])
        changed.setdefault(target._whole, []).append(view)
    for whole, its_views in changed.items():
        whole.write_back(its_views)
    return next((target for target in targets if given[id(target)] is result), result)


def _entries_in(argument: Any) -> list[StateDictEntry]:
    if isinstance(argument, list):
        return [entry for each in argument for entry in _entries_in(each)]
    return [argument] if isinstance(argument, StateDictEntry) else []
