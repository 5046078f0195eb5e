"""Training state that a script keeps outside any optimizer: averages and other copies of the
weights, the momentum of a hand-written update, and counters beside those or beside an optimizer.

No class marks these, and what looks like them may be a rank's own data. So they are recorded as the
loop begins. A replacement takes only those that the loop has changed, or that began as the weights.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from bucketred._elastic.transfer import optimizers
from bucketred._elastic.transfer.in_place import Identities, InPlaceLoader, is_dense, storage_of
from bucketred._elastic.transfer.search import PER_PROCESS, attributes_of, parameters_by_name
from bucketred._errors import MismatchError
from bucketred._reducer.tensors import ModuleTensors

Path = tuple[str | int, ...]  # A variable, and then attributes, keys and indices.

_DEPTH = 5
_OPAQUE = (types.ModuleType, type, torch.Tensor, Optimizer)
_MOST_ITEMS = 64  # A longer list or dict is data.
_MOST_PATHS = 32  # To one object.
_SAMPLE = 16  # Elements of each tensor.


class ScriptBaseline:
    """The script's state at the start of a loop. It keeps none of the script's objects alive."""

    def __init__(
        self, wrappers: Sequence[ModuleTensors], given: Mapping[str, Any] | None = None
    ) -> None:
        self.given = Identities(given)
        self.ids: dict[Path, int] = {}
        self.samples: dict[Path, str] = {}  # Of the copies that did not begin as the weights.
        self.averages: list[list[Path]] = []  # The paths to each AveragedModel.
        state = ScriptState(wrappers, self)
        for value, paths in state.copies:
            if not state.equals_the_weights(value):
                self.samples |= dict.fromkeys(paths, _sample_of(value))
            if is_a(value, AveragedModel):
                self.averages.append(paths)
        for value, paths in (*state.copies, *state.holders):
            self.ids |= dict.fromkeys(paths, id(value))
        # Of every object, since it may come to hold a copy only later.
        self.numbers = {id(each): _numbers_in(each) for each in state.reached}


class ScriptState:
    """The copies of the weights, and the holders of counters, that the script can reach. Make it on
    the thread that runs the loop."""

    def __init__(self, wrappers: Sequence[ModuleTensors], baseline: ScriptBaseline) -> None:
        self._baseline, self._variables = baseline, Variables()
        self._parameters = parameters_by_name(wrappers)
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._weights = [t for wrapper in wrappers for t in _tensors_in(wrapper.module)]
        gradients = (p.grad for p in self._parameters.values() if p.grad is not None)
        self._storages = {storage_of(t) for t in (*self._weights, *gradients) if is_dense(t)}
        self._shapes = {shapes for each in wrappers for shapes in _shapes_of_parts(each.module)}
        copies: dict[int, Any] = {}

        def is_copy(value: Any) -> bool:
            with contextlib.suppress(Exception):  # Any object of any library may come here.
                if self._is_like_the_weights(value):
                    copies[id(value)] = value
            return id(value) in copies

        def is_holder(value: Any) -> bool:
            members = list(members_of(value).values())
            for container in [each for each in members if type(each) in (dict, list, tuple)]:
                members += members_of(container).values()
            return any(id(m) in copies or is_a(m, (Optimizer, LRScheduler)) for m in members)

        self.reached = self._variables.walk(is_copy)
        holders = [each for each in self.reached if id(each) in copies or is_holder(each)]
        self.copies = [(each, self._paths_to(each)) for each in copies.values()]
        self.holders = [(each, self._paths_to(each)) for each in holders if _numbers_in(each)]

    def _paths_to(self, value: Any) -> list[Path]:
        """A variable may come to name another object, so those that led here at first are best."""
        paths = sorted(itertools.islice(self._variables.paths_to(value), _MOST_PATHS), key=len)
        return [path for path in paths if self._baseline.ids.get(path) == id(value)] or paths

    def _is_like_the_weights(self, value: Any) -> bool:
        if _has_more_items(value, 8 * len(self._weights) + 64):
            return False
        tensors = _tensors_in(value)
        shapes = {tensor.shape for tensor in tensors}
        if not tensors or not any(part <= shapes for part in self._shapes):
            return False
        members = members_of(value).values() if is_a(value, dict) else ()
        if not all(map(_tensors_in, members)) and any(map(self._is_like_the_weights, members)):
            return False  # It holds a copy among other things.
        is_data = is_a(value, nn.Module) or optimizers.as_data(value, self._names) is not None
        return is_data and not self._has_a_weight(value)

    def _has_a_weight(self, value: Any) -> bool:
        return any(storage_of(tensor) in self._storages for tensor in _tensors_in(value))

    def equals_the_weights(self, value: Any) -> bool:
        """Compares a sample of its largest tensor, which may be in another precision."""
        largest = max(_tensors_in(value), key=torch.numel)
        alike = (weight for weight in self._weights if weight.shape == largest.shape)
        return any(torch.allclose(_subsample(largest), _subsample(w), rtol=0.01) for w in alike)

    def read(self) -> dict[str, Any]:
        copies, numbers = [], []
        for value, paths in self.copies:
            if self._baseline.samples.get(paths[0]) != _sample_of(value):
                is_module = is_a(value, nn.Module)
                data = _named_tensors(value) if is_module else value
                copies.append((paths, is_module, _as_plain(optimizers.as_data(data, self._names))))
        for value, paths in self.holders:
            before, now = self._baseline.numbers.get(id(value), {}), _numbers_in(value)
            changed = [name for name in before if now.get(name, before[name]) != before[name]]
            numbers.append((paths, {name: (before[name], now[name]) for name in changed}))
        return {"copies": copies, "numbers": numbers, "all": [paths for _, paths in self.copies]}

    def check_fit(self, state: dict[str, Any]) -> None:
        theirs = {path for paths in state["all"] for path in paths}
        for paths in self._baseline.averages:
            if theirs.isdisjoint(paths):
                name = " of ".join(map(str, reversed(paths[0])))
                raise MismatchError(
                    f"The job lacks the AveragedModel {name}, which this replacement has, so the "
                    "average would begin anew. Keep it on every rank."
                )

    def write(self, state: dict[str, Any]) -> None:
        key_of = functools.partial(optimizers.key_from, tensors=self._parameters)
        loader = InPlaceLoader(self._weights, key_of)
        for paths, is_module, new in state["copies"]:
            for path, own, holder in self._counterpart(paths):
                if is_module and is_a(own, nn.Module) and not self._has_a_weight(own):
                    loader.load(_named_tensors(own), new)
                elif not is_module and (own is None or is_a(own, (type(new), torch.Tensor))):
                    loaded = loader.load(own, new)
                    if loaded is not own and holder is not None:
                        set_member(holder, path[-1], loaded)
        for paths, changes in state["numbers"]:
            for _, own, _ in self._counterpart(paths):
                numbers = _numbers_in(own)
                for name, (before, now) in changes.items():
                    # One that began differently on each rank, as an offset does, is the rank's own.
                    if numbers.get(name) != before:
                        continue
                    if is_dense(old := members_of(own)[name]):
                        old.detach().fill_(now)
                    else:
                        set_member(own, name, now)

    def _counterpart(self, paths: list[Path]) -> Iterator[tuple[Path, Any, Any]]:
        """The first of these paths that exists here, if any, with its value and its holder."""
        found = ((path, *each) for path in paths if (each := self._variables.find(path)))
        return itertools.islice(found, 1)


class Variables:
    """The variables of all functions on this thread's stack and of their modules, and what they
    reach, under paths that every process shares."""

    def __init__(self) -> None:
        self._roots: dict[Any, Any] = {}
        self._holders: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if _is_ours(frame.f_globals.get("__name__")):
                continue
            scopes = {frame.f_globals.get("__name__"): frame.f_globals}
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                scopes[f"{frame.f_code.co_name}()"] = dict(snapshot := frame.f_locals)
                # Before Python 3.13 it would keep old values alive. But `locals()` returns that
                # same dict, so the script may hold it, beside the frame, this name and the call.
                if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
                    snapshot.clear()
            for scope, names in scopes.items():
                for name, value in list(names.items()):
                    self._roots.setdefault(f"{name} in {scope}", value)

    def walk(self, is_leaf: Callable[[Any], bool]) -> list[Any]:
        """Each object once. It does not look inside those for which `is_leaf` holds."""
        reached: dict[int, Any] = {}
        level = [(None, self._roots)]
        for _ in range(_DEPTH):
            holders, level = level, []
            for holder, members in holders:
                for name, value in members.items():
                    if value is None or type(value) in (str, bytes, int, float, bool):
                        continue
                    self._holders[id(value)].append((holder, name))
                    if id(value) not in reached:
                        reached[id(value)] = value
                        if not is_leaf(value):
                            level.append((value, members_of(value)))
        return list(reached.values())

    def paths_to(self, value: Any, depth: int = _DEPTH) -> Iterator[Path]:
        """Call `walk` first."""
        for holder, name in self._holders[id(value)] if depth else ():
            if holder is None:
                yield (name,)
            else:
                yield from ((*path, name) for path in self.paths_to(holder, depth - 1))

    def find(self, path: Path) -> tuple[Any, Any] | None:
        """The value and its holder, which is None for a variable."""
        value = holder = None
        for number, name in enumerate(path):
            members = members_of(value) if number else self._roots
            if name not in members:
                return None
            value, holder = members[name], value
        return value, holder


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance` would ask a proxy for its class, which may run any code."""
    return issubclass(type(value), kind)


def members_of(value: Any) -> dict[Any, Any]:
    """Its items, attributes or closure variables, by name."""
    try:
        return _members_of(value)
    except Exception:  # It is a proxy, or another thread is changing it.
        return {}


def _members_of(value: Any) -> dict[Any, Any]:
    if is_a(value, dict | list | tuple):
        if len(value) > _MOST_ITEMS:
            return {}
        items = dict.items(value) if is_a(value, dict) else enumerate(value)
        return {key: each for key, each in items if type(key) in (str, int)}
    if is_a(value, types.FunctionType):
        members = {}
        for name, cell in _cells_of(value).items():
            with contextlib.suppress(ValueError):  # It has no value yet.
                members[name] = cell.cell_contents
        return members
    if is_a(value, types.MethodType):
        return {"__self__": value.__self__}
    if is_a(value, _OPAQUE):
        return {}
    members = {} if _is_ours(type(value).__module__) else attributes_of(value) | _in_slots(value)
    if is_a(value, nn.Module):
        for name in ("_parameters", "_buffers", "_modules"):
            members.pop(name, None)
        members |= attributes_of(value).get("_modules", {})
    return members


def set_member(holder: Any, name: Any, value: Any) -> None:
    if is_a(holder, types.FunctionType):
        _cells_of(holder)[name].cell_contents = value
    elif is_a(holder, dict | list):
        holder[name] = value
    elif not is_a(holder, tuple):
        object.__setattr__(holder, name, value)


def _in_slots(value: Any) -> dict[str, Any]:
    members = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It has no value yet.
                    members[name] = slot.__get__(value)
    return members


def _cells_of(function: Any) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "bucketred"


def _as_plain(data: Any) -> Any:
    """The receiver fills its own dict, so a factory or a subclass need not travel."""
    return {key: _as_plain(each) for key, each in data.items()} if isinstance(data, dict) else data


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor.detach() for name, tensor in named if _has_values(tensor)}


def _has_more_items(value: Any, limit: int, depth: int = 2) -> bool:
    """Whether it is or holds a container of more items, which is data."""
    if not (depth and is_a(value, dict | list | tuple)):
        return False
    items = dict.values(value) if is_a(value, dict) else value
    return len(value) > limit or any(_has_more_items(each, limit, depth - 1) for each in items)


def _tensors_in(value: Any, depth: int = 2) -> list[torch.Tensor]:
    if is_a(value, nn.Module):
        return list(_named_tensors(value).values()) if depth == 2 else []
    if depth and is_a(value, dict | list | tuple):
        items = list(dict.values(value) if is_a(value, dict) else value)
        return [tensor for each in items for tensor in _tensors_in(each, depth - 1)]
    return [value] if _has_values(value) else []


def _has_values(value: Any) -> bool:
    if not is_dense(value) or value.is_meta or value.is_nested or value.is_quantized:
        return False
    return value.numel() > 0 and _holds_numbers(value.dtype)


@functools.cache
def _holds_numbers(dtype: torch.dtype) -> bool:
    """Torch cannot convert packed types, such as 4-bit floats."""
    try:
        torch.empty(1, dtype=dtype, device="cpu").to(torch.cdouble)
    except RuntimeError:
        return False
    return True


def _shapes_of_parts(root: nn.Module) -> Iterator[frozenset[torch.Size]]:
    """A copy may be of the whole or of a part with layers, of what trains there, or be flat."""
    for module in root.modules():
        if module is root or any(module.children()):
            whole = [each for each in module.parameters() if _has_values(each)]
            for part in filter(None, (whole, [each for each in whole if each.requires_grad])):
                yield frozenset(each.shape for each in part)
                if module is root:
                    yield frozenset([torch.Size([sum(map(torch.numel, part))])])


def _subsample(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().flatten()
    return values[:: max(1, len(values) // _SAMPLE)].to("cpu", torch.cdouble)


def _sample_of(value: Any) -> str:
    return repr([_subsample(tensor).tolist() for tensor in _tensors_in(value)])


def _numbers_in(holder: Any) -> dict[str, Any]:
    members = {} if is_a(holder, list | tuple) else members_of(holder)
    return {
        name: each.item() if is_dense(each) else each
        for name, each in members.items()
        if type(each) in (int, float, bool) or (_has_values(each) and each.dim() == 0)
        if name != "training" and not PER_PROCESS.search(str(name))
    }
