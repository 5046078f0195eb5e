"""`model.gathered()`."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C
from bucketred._depot import blanks, fence, hollow, units
from bucketred._errors import Error
from bucketred._runtime import Runtime

_WORDS = 1 << 20


class _Visit:
    """A parameter's time inside the context, where it is an ordinary one."""

    def __init__(self, parameter: nn.Parameter, name: str, edit: bool) -> None:
        self.parameter, self.name = parameter, name
        self.home, self._data = _C.home_of(parameter), parameter.detach()
        if self.home is None:
            self._backup = self._data.clone()
        elif edit and self.home.is_blank:
            hollow.make_plain(parameter, blanks.blank_like(parameter, parameter.device))
        else:
            hollow.make_plain(parameter, hollow.copy_of(parameter))
        self._mark = None if edit else _checksum(parameter)

    def has_new_form(self) -> bool:
        return _form_of(self.parameter) != _form_of(self._data)

    def is_edited(self) -> bool:
        return self.has_new_form() or _checksum(self.parameter) != self._mark

    def undo(self) -> None:
        if self.home is None:
            self.parameter.data = self._data
            self.parameter.data.copy_(self._backup)
        else:
            hollow.make_hollow(self.parameter, self._data)


def _form_of(tensor: torch.Tensor) -> tuple[list[int], str, str]:
    return list(tensor.shape), str(tensor.dtype), tensor.device.type


def _checksum(parameter: nn.Parameter) -> int:
    """A write to `.data` would not show in the version."""
    flat = parameter.detach().resolve_conj().reshape(-1).contiguous()
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    places = torch.arange(1, min(len(words), _WORDS) + 1, device=words.device)
    total = places.new_zeros(())
    for part in words.split(_WORDS):
        total = 3 * total + (part * places[: len(part)]).sum()
    return int(total)


def _is_plain(parameter: nn.Parameter) -> bool:
    is_dense = not is_lazy(parameter) and parameter.layout == torch.strided
    return is_dense and type(parameter.data) is torch.Tensor and not parameter.is_quantized


@contextlib.contextmanager
def gathered(runtime: Runtime, module: nn.Module, parts: Any, edit: bool) -> Iterator[None]:
    chosen = [module] if parts is None else units.select(module, parts, "The first argument")
    wanted = {parameter for part in chosen for parameter in units.parameters_in(part)}
    named = {name: p for name, p in runtime.parameters().items() if p in wanted}
    with visit(runtime, named, 0 if edit else None, "model.gathered(edit=True)", _refuse_drop):
        yield


def _refuse_drop(name: str) -> None:
    raise Error(
        f"{name} was changed inside model.gathered(), and the change is dropped. To keep it, pass "
        "edit=True, on every rank."
    )


@contextlib.contextmanager
def visit(
    runtime: Runtime,
    named: dict[str, nn.Parameter],
    source: int | None,
    call: str,
    on_drop: Callable[[str], None],
) -> Iterator[None]:
    """The values of the rank `source` are kept. Without one, it only reads."""
    edit = source is not None
    if edit and not all(runtime.gatherings):
        raise Error(
            "This is inside a model.gathered() that only reads. Pass edit=True to that too."
        )
    visits: list[_Visit] = []  # Those that are left at the end are undone.
    runtime.gatherings.append(edit)
    try:
        with torch.inference_mode(False), runtime.serving() if edit else contextlib.nullcontext():
            for name, parameter in named.items() if edit or runtime.store else ():
                if _is_plain(parameter) or _C.home_of_parameter(parameter):
                    visits.append(_Visit(parameter, name, edit))
        yield
    except Exception as error:
        if source is not None:
            problem = f"{error!r:.300} was raised inside {call}."
            with contextlib.suppress(Error):
                _commit(runtime, named, visits, source, call, problem)
        raise
    else:
        if source is not None:
            _commit(runtime, named, visits, source, call, None)
        elif edited := next((each for each in visits if each.is_edited()), None):
            on_drop(edited.name)
    finally:
        runtime.gatherings.pop()
        with torch.inference_mode(False):
            for each in visits:
                each.undo()


@torch.inference_mode(False)
def _commit(
    runtime: Runtime,
    named: dict[str, nn.Parameter],
    visits: list[_Visit],
    source: int,
    call: str,
    problem: str | None,
) -> None:
    """Whole parameters leave `visits`, and one with a new form stays so."""
    handle = runtime.connected()
    forms = repr([(name, _form_of(parameter)) for name, parameter in named.items()])
    mine = (
        f"{len(named)} parameters from {next(iter(named), None)} ({zlib.crc32(forms.encode()):x})"
    ) + (f" of rank {source}" if source else "")
    depots = {visit.home.depot for visit in visits if visit.home and visit.home.depot}
    with fence.writing(handle, depots, call, mine, problem):
        visits[:] = [visit for visit in visits if visit.home and not visit.has_new_form()]
        if not runtime.stage:
            handle.sync_values(source)
            return
        handle.assemble()  # The ranks agree on the new forms.
        for parameter in named.values():
            if _is_plain(parameter):
                handle.broadcast(parameter, source)
        for visit in visits:
            assert visit.home is not None
            was_blank = visit.home.is_blank
            fence.write(visit.home, visit.parameter.detach())
            visit.home.is_blank = was_blank and bool(visit.parameter.isnan().any())
