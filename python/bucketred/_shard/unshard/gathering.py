"""`model.gathered()`."""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._compat.unshard import running_modules
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import compare, packed, selection, sharded_param, state_dict, writes
from bucketred._shard.unshard.meta_init import nan_like

Named = dict[str, nn.Parameter]

_edited: collections.Counter[int] = collections.Counter()  # The open edits, by a parameter's id.


class GatheredParam:
    """A parameter or a part of one, while it is inside the context and ordinary. Only that thread
    uses it."""

    def __init__(self, parameter: nn.Parameter, name: str, edit: bool) -> None:
        self.parameter, self.name = parameter, name
        self.storage, self._data = _C.sharded_storage(parameter), parameter.detach()
        self.is_stored = False  # Its values are known to be those of the slices.
        self.stays_whole = False  # It keeps its new values, and stays whole.
        if self.storage is None:
            self._backup = self._data.clone()
        elif edit and self.storage.is_uninitialized:
            sharded_param.make_plain(parameter, nan_like(parameter, parameter.device))
        else:
            if edit and (whole := state_dict.copies.get(id(parameter))):
                whole.refresh()  # The edit may resize the parameter, and so detach its entries.
            sharded_param.make_plain(parameter, sharded_param.copy_of(parameter))
        # A fused loss gathers the head in each forward and backward, where a checksum would read
        # all of it and wait for the device.
        self._fingerprint_of = (
            _compat.version_of if self.storage and _is_model_running() else compare.checksum
        )
        self._fingerprint = None if edit else self._fingerprint_of(parameter)
        if self.storage:
            state_dict.gathered.add(id(parameter))
        if edit:
            _edited[id(parameter)] += 1

    def _has_new_form(self) -> bool:
        return _form_of(self.parameter) != _form_of(self._data)

    def is_edited(self) -> bool:
        return self._has_new_form() or self._fingerprint_of(self.parameter) != self._fingerprint

    def is_only_rounded(self) -> bool:
        old = sharded_param.copy_of(self._data) if self.storage else self._backup
        return compare.is_rounding(old, self.parameter.detach())

    def store(self) -> None:
        """Inside `writes.writing`."""
        storage, values = self.storage, self.parameter.detach()
        if storage is None or self._has_new_form() or not sharded_param.can_store(storage, values):
            self.stays_whole = True
            return
        was_uninitialized = storage.is_uninitialized
        writes.write(sharded_param.stored_at(storage), values)
        storage.is_uninitialized = was_uninitialized and bool(values.isnan().any())
        self._data, self.is_stored = sharded_param.after_write(self._data), True

    def end(self) -> None:
        parameter, values = self.parameter, self.parameter.detach()
        if self._fingerprint is None:
            _edited[id(parameter)] -= 1
            if not _edited[id(parameter)]:
                del _edited[id(parameter)]
        if self.storage:
            if not self.stays_whole:
                sharded_param.make_sharded(parameter, self._data)
            state_dict.gathered.discard(id(parameter))
            if whole := state_dict.copies.get(id(parameter)):
                whole.end_gathering(values if self.is_stored else None)
        elif not (self.stays_whole or self.is_stored):
            parameter.data = self._data
            parameter.data.copy_(self._backup)


def _is_model_running() -> bool:
    return _compat.is_backward_running() or next(running_modules(), None) is not None


def _form_of(tensor: torch.Tensor) -> tuple[list[int], str, str]:
    return list(tensor.shape), str(tensor.dtype), tensor.device.type


def _is_plain(parameter: nn.Parameter) -> bool:
    is_dense = not is_lazy(parameter) and parameter.layout == torch.strided
    return is_dense and type(parameter.data) is torch.Tensor and not parameter.is_quantized


@contextlib.contextmanager
def gathered(reducer: Reducer, module: nn.Module, given: Any, edit: bool) -> Iterator[None]:
    chosen = selection.select(module, [module] if given is None else given, "The first argument")

    def find() -> Named:
        named = selection.parameters_in(chosen)
        return {name: p for name, p in named.items() if name not in reducer.ignored}

    call = "model.gathered(edit=True)"
    with gather(reducer, find(), find, 0 if edit else None, call, _refuse_change):
        yield


def _refuse_change(changed: GatheredParam) -> None:
    raise Error(
        f"{changed.name} was changed inside model.gathered(), and the change is dropped. To keep "
        "it, pass edit=True, on every rank."
    )


@contextlib.contextmanager
def gather(
    reducer: Reducer,
    named: Named,
    find: Callable[[], Named],
    source: int | None,
    call: str,
    on_change: Callable[[GatheredParam], None],
) -> Iterator[None]:
    """The values of the rank `source` are kept. Without one, it only reads, and calls `on_change`
    before it drops a change. An edit calls `find` at its end, for parameters that are new."""
    edit, state = source is not None, reducer.listener(ShardState)
    if edit and not all(state.gatherings):
        raise Error(
            "This is inside a model.gathered() that only reads. Pass edit=True to that too."
        )
    params: list[GatheredParam] = []
    named = packed.with_parts(named)
    state.gatherings.append(edit)
    try:
        with torch.inference_mode(False), state.serving() if edit else contextlib.nullcontext():
            for name, parameter in named.items() if edit or state.unsharder else ():
                is_being_edited = not edit and id(parameter) in _edited
                is_sharded = isinstance(parameter, sharded_param.ShardedTensor)
                if (is_sharded or _is_plain(parameter)) and not is_being_edited:
                    params.append(GatheredParam(parameter, name, edit))
        yield
    except Exception as error:
        if source is not None:
            problem = f"{error!r:.300} was raised inside {call}."
            with contextlib.suppress(Error), _with_unloaded(state):
                _commit(reducer, list(named.items()), params, source, call, problem)
        raise
    else:
        if source is not None:
            with _with_unloaded(state):
                old, found = set(named.values()), packed.with_parts(find())
                new = [(name, p) for name, p in found.items() if p not in old]
                _commit(reducer, [*named.items(), *new], params, source, call, None)
        else:
            for each in params:
                each.is_stored = not each.is_edited()
                if not each.is_stored:
                    on_change(each)
    finally:
        state.gatherings.pop()
        if not state.gatherings:
            state.unloaded.clear()
        with torch.inference_mode(False):
            for each in params:
                each.end()


@contextlib.contextmanager
def _with_unloaded(state: ShardState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for parent, key, child in state.unloaded:
            stack.callback(setattr, parent, key, getattr(parent, key))
            setattr(parent, key, child)
        yield


@torch.inference_mode(False)
def _commit(
    reducer: Reducer,
    named: list[tuple[str, nn.Parameter]],
    params: list[GatheredParam],
    source: int,
    call: str,
    problem: str | None,
) -> None:
    """The next round finds the parameters that are new, or have a new form, with equal values."""
    reducer.connected()
    forms = repr([(name, None if is_lazy(p) else _form_of(p)) for name, p in named])
    first = named[0][0] if named else None
    mine = f"{len(named)} parameters from {first} ({zlib.crc32(forms.encode()):x})"
    mine += f" of rank {source}" if source else ""
    storages = [sharded_param.stored_at(each.storage) for each in params if each.storage]
    caches = {storage.unshard_cache for storage in storages if storage.unshard_cache}
    # `writing` may run a round, which gives rank 0's values to parameters that are new to it.
    sent = {p: p.detach().clone() if source else p for _, p in named if _is_plain(p)}
    only = storages if reducer.settings.stage else None
    with writes.writing(reducer, caches, call, mine, problem, only=only):
        if reducer.settings.stage:
            for parameter, values in sent.items():
                reducer.broadcast(values, source)
                if values is not parameter:
                    parameter.data.copy_(values)
        else:
            reducer.sync_values(source)
        for each in params:
            each.store()
