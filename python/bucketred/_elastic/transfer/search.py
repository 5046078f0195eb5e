"""Finds the objects whose state decides how the weights move, and pairs them across processes.

They are looked for among all live objects, at the moment of a transfer. So it does not matter
whether they were made before bucketred was imported or have ever stepped, and a step pays nothing.
"""

import functools
import gc
import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from bucketred._elastic.transfer.in_place import is_dense
from bucketred._errors import MismatchError
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._reducer.tensors import ModuleTensors

# Attributes that describe the process, and not the training.
PER_PROCESS = re.compile(r"rank$|device|(^|_)(pid|gpu)$|is_(main|master)|verbose")

_FROZEN_BY_PYTHON = 2000  # Some releases start with a few hundred frozen objects of their own.
_CHAINS = (SequentialLR, ChainedScheduler)
_MAKE_ALIKE = (
    "Make all optimizers, schedulers and gradient scalers before the loop, alike in every process, "
    "and delete those that are no longer used."
)

Packed = dict[str, Any]  # A `StateHolder` of the source's, with its serialised state.
Pairs = list[tuple["StateHolder", Packed]]


@dataclass
class StateHolder:
    """An optimizer, a gradient scaler, or a scheduler or wrapper that drives an optimizer."""

    value: Any
    title: str  # For errors.
    key: str  # Its counterpart in another process has the same.
    tiebreak: str = ""  # Tells apart those that have one key.
    # The tensors that it updates, by id, under names that mean the same in another process.
    names: dict[int, str] = field(default_factory=dict)
    outside: dict[str, torch.Tensor] = field(default_factory=dict)  # Those that no wrapper has.
    has_masters: bool = False  # Whether `outside` are master copies of the wrappers' parameters.
    optimizers: list[Any] = field(default_factory=list)  # Itself, or those that it drives.
    is_related: bool = True  # Whether it is known to move the wrappers' weights.
    is_required: bool = True  # Whether it is known to need a counterpart.

    @property
    def is_optimizer(self) -> bool:
        return isinstance(self.value, Optimizer)


def parameters_by_name(wrappers: Sequence[ModuleTensors]) -> dict[str, torch.Tensor]:
    return {
        name if number == 0 else f"{name} of wrapper {number}": parameter
        for number, wrapper in enumerate(wrappers)
        for name, parameter in wrapper.module.named_parameters()
    }


def search(
    wrappers: Sequence[ModuleTensors], given: Mapping[str, Any], among: Iterable[Any] | None = None
) -> list[StateHolder]:
    """It looks among all live objects, unless told otherwise. That collects garbage, which may
    close a wrapper, so call it outside the native group's lock."""
    live = _live_objects() if among is None else {id(each): each for each in among}.values()
    by_role: dict[type | None, list[Any]] = defaultdict(list)
    roles: dict[int, type | None] = {}  # By the class's id, since a class may have no hash.
    for each in live:
        if (kind := id(type(each))) not in roles:
            roles[kind] = _role_of(type(each))
        if roles[kind]:
            by_role[roles[kind]].append(each)
    parameters = parameters_by_name(wrappers)
    names = {id(parameter): name for name, parameter in parameters.items()}
    of_modules = (attributes_of(each).get("_parameters", {}) for each in by_role[nn.Module])
    in_modules = {id(parameter) for each in of_modules for parameter in each.values()}
    given_as = {id(value): name for name, value in given.items()}

    optimizers = list(filter(_is_complete, by_role[Optimizer]))
    updated = {id(tensor) for each in optimizers for tensor in parameters_of(each)}
    # No optimizer holds these, so they may take their values from master copies.
    idle = {name: p for name, p in parameters.items() if p.requires_grad and id(p) not in updated}
    found = {id(each): _describe_optimizer(each, idle, names, in_modules) for each in optimizers}
    for key in found.keys() & given_as.keys():
        found[key].is_related = True
    _add_drivers(found, [*by_role[LRScheduler], *by_role[object]], given_as)
    for scaler in by_role[GradScaler]:
        if getattr(scaler, "_enabled", False):
            title = f"the gradient scaler {type(scaler).__name__}"
            found[id(scaler)] = StateHolder(scaler, title, title)
    _add_tiebreaks(found, given)
    for key in found.keys() & given_as.keys():
        each = found[key]
        each.title += f" that steps() has as {given_as[key]}"
        each.key = repr([given_as[key], each.key if each.is_optimizer else ""])
        each.is_related = each.is_required = True
    # The state of a chain of schedulers covers its links.
    chains = [each.value for each in found.values() if isinstance(each.value, _CHAINS)]
    links = {id(link) for chain in chains for _, link in _members(chain)} - given_as.keys()
    links = {key for key in links & found.keys() if isinstance(found[key].value, LRScheduler)}
    return [each for key, each in found.items() if key not in links]


def _live_objects() -> list[Any]:
    """Python lists no object that `gc.freeze()` has set aside."""
    is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    if is_frozen:
        gc.unfreeze()
    gc.collect()
    live = gc.get_objects()
    if is_frozen:
        gc.freeze()
    return live


def _role_of(kind: type) -> type | None:
    """Its base among torch's, or `object` for any other class with a step method. It asks the
    class, since the attributes of a proxy or a lazy module may run any code."""
    bases = kind.__mro__
    for base in (Optimizer, LRScheduler, GradScaler, nn.Module):
        if base in bases:
            return base
    methods = (name for base in bases for name, v in vars(base).items() if inspect.isfunction(v))
    return object if any(str(name).startswith("step") for name in methods) else None


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _members(holder: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes, and the items of those that are containers."""
    for name, value in attributes_of(holder).items():
        if type(value) in (list, tuple):
            yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
        elif type(value) is dict:
            items = value.copy().items()  # Another thread may be changing it.
            yield from ((f"{name}[{k}]", each) for k, each in items if type(k) is str)
        else:
            yield name, value


def _is_complete(optimizer: Any) -> bool:
    """One whose constructor has raised lives on in the traceback."""
    try:
        return bool(list(parameters_of(optimizer)))
    except (AttributeError, KeyError, TypeError):
        return False


def _describe_optimizer(
    optimizer: Any, idle: dict[str, torch.Tensor], names: dict[int, str], in_modules: set[int]
) -> StateHolder:
    tensors = list(parameters_of(optimizer))
    others = [each for each in tensors if id(each) not in names]
    outside = {
        f"tensor {number} of shape {'unknown' if is_lazy(each) else list(each.shape)}": each
        for number, each in enumerate(others)
    }
    own = {id(each): names[id(each)] for each in tensors if id(each) in names}
    own |= {id(each): name for name, each in outside.items()}
    largest = max((each for each in others if not is_lazy(each)), key=torch.numel, default=None)
    original = largest is not None and _parameter_copied_by(largest, idle, in_modules)
    groups = [sorted(own[id(each)] for each in group["params"]) for group in optimizer.param_groups]
    kind, first = type(optimizer).__qualname__, min(own.values())
    more = f" and {len(own) - 1} more" * (len(own) > 1)
    is_related = bool(original) or len(others) < len(tensors)
    return StateHolder(
        optimizer,
        f"the optimizer {kind} over {first}{more}",
        repr([kind, groups]),
        tiebreak=f"{original} {_numbers_in(getattr(optimizer, 'defaults', {}))}",
        names=own,
        outside=outside,
        has_masters=bool(original),
        optimizers=[optimizer],
        is_related=is_related,
        is_required=len(others) < len(tensors),
    )


def _parameter_copied_by(
    tensor: torch.Tensor, parameters: dict[str, torch.Tensor], in_modules: set[int]
) -> str | None:
    """The parameter of which `tensor` is a master copy or, if it is flat, with which it begins.

    A tensor of no module needs only the shape, since the weight may be any function of it. One of
    another module, such as a probe's, needs the values too. They may be one step apart.
    """
    if not is_dense(tensor) or tensor.is_meta:
        return None
    values, same_shape = tensor.detach().flatten(), None
    for name, parameter in parameters.items():
        if not is_dense(parameter) or parameter.is_meta:
            continue
        size, fits = parameter.numel(), parameter.shape == tensor.shape
        if fits or (tensor.dim() == 1 and 1 < size < len(values)):
            count = min(size, 256)
            ours, theirs = (
                v[:count].to("cpu", torch.cdouble) for v in (values, parameter.detach().flatten())
            )
            is_same_type = (parameter.dtype, parameter.device) == (tensor.dtype, tensor.device)
            if (ours - theirs).norm() <= (0.01 if is_same_type else 0.2) * theirs.norm():
                return name
            same_shape = same_shape or (name if fits and size > 1 else None)
    return None if id(tensor) in in_modules else same_shape


def _add_drivers(
    found: dict[int, StateHolder], candidates: list[Any], given_as: dict[int, str]
) -> None:
    """Schedulers and wrappers of any class: what has a step method and holds an optimizer, or holds
    such an object. What holds a module too is a trainer, whose state may be its rank's own."""

    def held_by(value: Any) -> list[StateHolder]:
        return [found[id(member)] for _, member in _members(value) if id(member) in found]

    def may_drive(value: Any) -> bool:
        if isinstance(value, LRScheduler):
            return "optimizer" in attributes_of(value)
        return not any(issubclass(type(member), nn.Module) for _, member in _members(value))

    waiting = list(filter(may_drive, candidates))
    while drivers := {id(v): _describe_driver(v, held) for v in waiting if (held := held_by(v))}:
        found |= drivers
        waiting = [each for each in waiting if id(each) not in drivers]
    # A wrapper that was given, or that is over the weights, makes those inside it related too.
    for each in found.values():
        if id(each.value) in given_as or (each.is_related and each.is_optimizer):
            for inner in held_by(each.value):
                inner.is_related = True
                if each.is_optimizer:
                    inner.has_masters |= not inner.names.keys() & each.names.keys()
    for each in found.values():
        each.is_related |= any(found[id(inner)].is_related for inner in each.optimizers)


def _describe_driver(value: Any, held: list[StateHolder]) -> StateHolder:
    held.sort(key=lambda each: not each.is_optimizer)
    kind, is_scheduler = type(value).__qualname__, isinstance(value, LRScheduler)
    return StateHolder(
        value,
        f"the {'scheduler' if is_scheduler else 'scheduler or wrapper'} {kind} of {held[0].title}",
        repr([kind, held[0].key, _functions_in(value) if is_scheduler else []]),
        tiebreak=held[0].tiebreak,
        names={key: name for each in held for key, name in each.names.items()},
        optimizers=[optimizer for each in held for optimizer in each.optimizers],
        is_related=False,
        is_required=is_scheduler and held[0].is_required,
    )


def _functions_in(scheduler: Any) -> list[str]:
    """Functions are not sent, so a scheduler that calls different ones is no counterpart."""
    texts = []
    for _, each in _members(scheduler):
        if isinstance(each, LRScheduler) and isinstance(scheduler, _CHAINS):
            texts += [type(each).__qualname__, *_functions_in(each)]
        if isinstance(each, functools.partial):
            texts.append(_numbers_in({**dict(enumerate(each.args)), **each.keywords}))
            each = each.func
        if inspect.isfunction(each):
            code = each.__code__
            constants = _numbers_in(dict(enumerate((*code.co_consts, *(each.__defaults__ or ())))))
            texts.append(f"{code.co_code.hex()} {code.co_names} {constants}")
    return texts


def _numbers_in(values: Mapping[Any, Any]) -> str:
    def is_numeric(value: Any) -> bool:
        is_sequence = type(value) in (list, tuple)
        return all(map(is_numeric, value)) if is_sequence else isinstance(value, int | float)

    kept = {str(name): value for name, value in values.items() if is_numeric(value)}
    return repr(sorted(item for item in kept.items() if not PER_PROCESS.search(item[0])))


def _add_tiebreaks(found: dict[int, StateHolder], given: Mapping[str, Any]) -> None:
    """Each one's settings that training leaves alone, and the attributes that hold it."""
    attributes = defaultdict(list)
    holders = [(type(each.value).__qualname__, each.value) for each in found.values()]
    for name, holder in [*holders, *given.items()]:
        for attribute, member in _members(holder):
            if id(member) in found:
                attributes[id(member)].append(f"{name}.{attribute}")
    for key, each in found.items():
        arguments = set(inspect.signature(type(each.value).__init__).parameters)
        arguments -= {"last_epoch", "init_scale"}
        own = attributes_of(each.value)
        settings = {name: value for name, value in own.items() if name.lstrip("_") in arguments}
        each.tiebreak += f" {_numbers_in(settings)} {sorted(attributes[key])}"


def match(ours: Sequence[StateHolder], theirs: Sequence[Packed], here: str) -> Pairs:
    """Raises unless each that matters has exactly one counterpart. `here` names this process."""
    pairs: Pairs = []
    mine, yours = list(ours), list(theirs)

    def pair_by(*fields: str) -> None:
        sides: dict[object, tuple[list[StateHolder], list[Packed]]] = defaultdict(lambda: ([], []))
        for holder in mine:
            sides[operator.attrgetter(*fields)(holder)][0].append(holder)
        for packed in yours:
            sides[operator.itemgetter(*fields)(packed)][1].append(packed)
        mine.clear()
        yours.clear()
        for left, right in sides.values():
            # Among equal states, any pairing is right.
            if len(left) == len(right) and all(e["state"] == right[0]["state"] for e in right):
                pairs.extend(zip(left, right, strict=True))
            else:
                mine.extend(left)
                yours.extend(right)

    # Each pass drops those that need no counterpart, which may leave the rest unambiguous.
    pair_by("key", "tiebreak")
    yours[:] = [packed for packed in yours if not packed["is_retired"]]
    pair_by("key")
    mine[:] = [holder for holder in mine if holder.is_related]
    pair_by("key")

    # A process without any optimizer makes its own in the loop, which is right if it has no state.
    makes_its_own = not any(holder.optimizers and holder.is_related for holder in ours)
    for packed in yours:
        if any(holder.key == packed["key"] for holder in mine):
            raise MismatchError(
                f"There is more than one like {packed['title']}, and nothing tells which is which "
                f"on {here}. Pass each to steps() under a name of its own, or delete those that "
                "are no longer used."
            )
        if packed["is_required"] and not (makes_its_own and packed["is_stateless"]):
            raise MismatchError(f"The job has {packed['title']}, and {here} has not. {_MAKE_ALIKE}")
    for holder in mine:
        if holder.is_required:
            raise MismatchError(f"The job lacks {holder.title}, which {here} has. {_MAKE_ALIKE}")
    return pairs
