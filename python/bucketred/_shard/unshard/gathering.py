"""`model.gathered()`."""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import blanks, changes, entries, fence, parts, sharded_param

Named = dict[str, nn.Parameter]

_edited: collections.Counter[int] = collections.Counter()  # The open edits, by a parameter's id.


class Visit:
    """A parameter's time inside the context, where it is an ordinary one."""

    def __init__(self, parameter: nn.Parameter, name: str, edit: bool) -> None:
        self.parameter, self.name = parameter, name
        self.home, self._data = _C.home_of(parameter), parameter.detach()
        self.is_stored = False  # Its values are known to be those of the slices.
        self.stays = False  # It is to stay as it is now, and whole.
        if self.home is None:
            self._backup = self._data.clone()
        elif edit and self.home.is_blank:
            sharded_param.make_plain(parameter, blanks.blank_like(parameter, parameter.device))
        else:
            if edit:
                entries.catch_up(parameter)
            sharded_param.make_plain(parameter, sharded_param.copy_of(parameter))
        self._mark = None if edit else changes.checksum(parameter)
        if self.home:
            entries.begin_gathering(parameter)
        if edit:
            _edited[id(parameter)] += 1

    def _has_new_form(self) -> bool:
        return _form_of(self.parameter) != _form_of(self._data)

    def is_edited(self) -> bool:
        return self._has_new_form() or changes.checksum(self.parameter) != self._mark

    def is_only_rounded(self) -> bool:
        old = sharded_param.copy_of(self._data) if self.home else self._backup
        return changes.is_rounding(old, self.parameter.detach())

    def store(self) -> None:
        """Inside `fence.writing`."""
        home, values = self.home, self.parameter.detach()
        if home is None or self._has_new_form() or not sharded_param.can_store(home, values):
            self.stays = True
            return
        was_blank = home.is_blank
        fence.write(sharded_param.stored_at(home), values)
        home.is_blank = was_blank and bool(values.isnan().any())
        self._data, self.is_stored = sharded_param.after_write(self._data), True

    def end(self) -> None:
        parameter, values = self.parameter, self.parameter.detach()
        if self._mark is None:
            _edited[id(parameter)] -= 1
            if not _edited[id(parameter)]:
                del _edited[id(parameter)]
        if self.home:
            if not self.stays:
                sharded_param.make_hollow(parameter, self._data)
            entries.end_gathering(parameter, values if self.is_stored else None)
        elif not (self.stays or self.is_stored):
            parameter.data = self._data
            parameter.data.copy_(self._backup)


def _form_of(tensor: torch.Tensor) -> tuple[list[int], str, str]:
    return list(tensor.shape), str(tensor.dtype), tensor.device.type


def _is_plain(parameter: nn.Parameter) -> bool:
    is_dense = not is_lazy(parameter) and parameter.layout == torch.strided
    return is_dense and type(parameter.data) is torch.Tensor and not parameter.is_quantized


@contextlib.contextmanager
def gathered(reducer: Reducer, module: nn.Module, given: Any, edit: bool) -> Iterator[None]:
    chosen = parts.select(module, [module] if given is None else given, "The first argument")

    def find() -> Named:
        ignored = reducer.ignored
        return {name: p for name, p in parts.parameters_in(chosen).items() if name not in ignored}

    call = "model.gathered(edit=True)"
    with visit(reducer, find(), find, 0 if edit else None, call, _refuse_change):
        yield


def _refuse_change(changed: Visit) -> None:
    raise Error(
        f"{changed.name} was changed inside model.gathered(), and the change is dropped. To keep "
        "it, pass edit=True, on every rank."
    )


@contextlib.contextmanager
def visit(
    reducer: Reducer,
    named: Named,
    find: Callable[[], Named],
    source: int | None,
    call: str,
    on_change: Callable[[Visit], None],
) -> Iterator[None]:
    """The values of the rank `source` are kept. Without one, it only reads, and calls `on_change`
    before it drops a change. An edit calls `find` at its end, for parameters that are new."""
    edit, state = source is not None, reducer.listener(ShardState)
    if edit and not all(state.gatherings):
        raise Error(
            "This is inside a model.gathered() that only reads. Pass edit=True to that too."
        )
    visits: list[Visit] = []
    state.gatherings.append(edit)
    try:
        with torch.inference_mode(False), state.serving() if edit else contextlib.nullcontext():
            for name, parameter in named.items() if edit or state.store else ():
                is_outer_edits = not edit and id(parameter) in _edited
                is_sharded = isinstance(parameter, sharded_param.ShardedParameter)
                if (is_sharded or _is_plain(parameter)) and not is_outer_edits:
                    visits.append(Visit(parameter, name, edit))
        yield
    except Exception as error:
        if source is not None:
            problem = f"{error!r:.300} was raised inside {call}."
            with contextlib.suppress(Error):
                _commit(reducer, list(named.items()), visits, source, call, problem)
        raise
    else:
        if source is not None:
            old = set(named.values())
            new = [(name, parameter) for name, parameter in find().items() if parameter not in old]
            _commit(reducer, [*named.items(), *new], visits, source, call, None)
        else:
            for each in visits:
                each.is_stored = not each.is_edited()
                if not each.is_stored:
                    on_change(each)
    finally:
        state.gatherings.pop()
        with torch.inference_mode(False):
            for each in visits:
                each.end()


@torch.inference_mode(False)
def _commit(
    reducer: Reducer,
    named: list[tuple[str, nn.Parameter]],
    visits: list[Visit],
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
    homes = [sharded_param.stored_at(visit.home) for visit in visits if visit.home]
    unshard_caches = {home.unshard_cache for home in homes if home.unshard_cache}
    # The fence may run a round, which gives rank 0's values to parameters that are new to it.
    sent = {p: p.detach().clone() if source else p for _, p in named if _is_plain(p)}
    with fence.writing(
        reducer, unshard_caches, call, mine, problem, only=homes if reducer.settings.stage else None
    ):
        if reducer.settings.stage:
            for parameter, values in sent.items():
                reducer.broadcast(values, source)
                if values is not parameter:
                    parameter.data.copy_(values)
        else:
            reducer.sync_values(source)
        for visit in visits:
            visit.store()
