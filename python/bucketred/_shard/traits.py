"""Which optimizers can be sharded, and how."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import optim

from bucketred._compat import optimizers as compat
from bucketred._compat import other_optimizers
from bucketred._errors import Error


@dataclass(frozen=True)
class Traits:
    is_whole: bool  # It needs whole tensors. Otherwise a slice steps as it would in the whole.
    has_counters: bool = False  # See [Note: counters].
    is_vouched: bool = False  # Only the user knows the class.


ELEMENTWISE, WHOLE = Traits(is_whole=False), Traits(is_whole=True)
MODES = ("train", "eval")  # A schedule-free optimizer's methods, which write the weights.

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
# By name, since many packages have a copy of each.
_COUPLES_TENSORS = re.compile("^LBFGS$|Prodigy|^DAdapt")
_by_step: dict[Callable[..., object], Traits] = {}


def declare(traits: Traits, *kinds: type[optim.Optimizer]) -> None:
    """Makes these classes known, and those that inherit their `step`."""
    _by_step.update(dict.fromkeys(map(compat.unhooked_step, kinds), traits))


def known(kind: type[optim.Optimizer]) -> Traits | None:
    declare(ELEMENTWISE, *_ELEMENTWISE)
    declare(WHOLE, optim.Adafactor, optim.Muon, *other_optimizers.whole_tensor_classes())
    declare(Traits(is_whole=False, has_counters=True), *other_optimizers.schedule_free_classes())
    return _by_step.get(compat.unhooked_step(kind))


def traits_of(optimizer: optim.Optimizer, is_elementwise: bool, is_per_tensor: bool) -> Traits:
    """Raises unless a sharded step can make its update. The flags count for unknown classes."""
    kind, name = type(optimizer), type(optimizer).__name__
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Error("Autograd cannot go through a sharded step. Leave out differentiable=True.")
    has_modes = any(callable(getattr(kind, mode, None)) for mode in MODES)
    if traits := known(kind):
        is_extended = has_modes and not traits.has_counters
        return replace(traits, has_counters=True, is_vouched=True) if is_extended else traits
    if any(_COUPLES_TENSORS.search(base.__name__) for base in kind.__mro__):
        raise Error(
            f"{name} couples tensors: its update of one depends on all the others, and a rank has "
            "only some. Use it with bucketred.DDP."
        )
    if isinstance(optimizer, optim.SparseAdam):
        raise Error(f"{name} needs sparse gradients, and sharded ones are dense. Use Adam.")
    if name.endswith("ScheduleFreeClosure"):
        raise Error(
            f"{name} runs its closure in the middle of its update, which a sharded step cannot. "
            f"Use {name.removesuffix('Closure')}, with its train() and eval()."
        )
    if any(isinstance(x, optim.Optimizer) and x is not optimizer for x in _held_by(optimizer)):
        raise Error(
            f"{name} wraps another optimizer, which would step the unsharded parameters. Pass the "
            "inner ones in its place, as a list, or use bucketred.DDP or an engine's stage 0."
        )
    if is_per_tensor:
        return Traits(is_whole=True, has_counters=True, is_vouched=True)
    if not is_elementwise:
        raise Error(
            f"bucketred does not know whether {name} needs whole tensors. If its update of a "
            "tensor depends on that tensor alone, pass per_tensor=True. If it even updates each "
            "element on its own, pass elementwise=True. Otherwise use it with bucketred.DDP."
        )
    if isinstance(optimizer, optim.Adafactor | optim.Muon):
        raise Error(f"{name} needs whole tensors. Pass per_tensor=True, not elementwise=True.")
    return Traits(is_whole=False, has_counters=has_modes, is_vouched=True)


def _held_by(optimizer: optim.Optimizer) -> Iterator[object]:
    """Its attributes, and the entries of those that are containers."""
    for value in vars(optimizer).values():
        if isinstance(value, dict):
            yield from value.values()
        else:
            yield from value if isinstance(value, list | tuple) else [value]
