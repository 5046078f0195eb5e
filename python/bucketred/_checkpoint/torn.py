"""Tells whether a step or a load has stopped halfway, so that a save does not store the result.

Training may go on from such a state: a step that finishes makes it the run's own. A step that
raised before it changed anything, as in its closure, is told by the versions of its tensors.
"""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.optim import Optimizer

from bucketred._compat import checkpoint as compat
from bucketred._errors import Error
from bucketred._reducer import optimizer_steps
from bucketred._reducer.reducer import Reducer
from bucketred._shard.optimizer import ShardedOptimizer

FIX = "Nothing was saved, and the last checkpoint is as it was. Load that one."
_clock = itertools.count(1)


@dataclass
class _LatestStep:
    """Of one optimizer. Times are those of `_clock`."""

    began: int = 0
    finished: int = 0  # Of the latest that did.
    has_closure: bool = False
    follows_a_torn_one: bool = False
    is_past_inner_step: bool = False  # Its base class's has finished, and it has not.
    state_id: int = 0  # `load_state_dict` makes another dict.
    versions: object = None  # As it began.
    versions_move: bool | None = None  # Not with writes through `.data`. None before a first step.


@dataclass
class _Loads:
    """Of one wrapper."""

    unfinished: dict[str, int] = field(default_factory=dict)  # When that part's load began.
    finished: int = 0
    steps_before: int = 0


_steps: dict[int, _LatestStep] = {}  # By the optimizer's id, in the order of their first steps.
_loads: "weakref.WeakKeyDictionary[Reducer, _Loads]" = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, has_closure: bool) -> None:
    if (step := _steps.get(id(optimizer))) is None:
        step = _steps[id(optimizer)] = _LatestStep()
        weakref.finalize(optimizer, _steps.pop, id(optimizer))
    elif _has_stopped(optimizer) and compat.is_in_inner_step(optimizer):
        return
    step.follows_a_torn_one, step.is_past_inner_step = _is_half_stepped(optimizer), False
    step.began, step.has_closure, step.state_id = next(_clock), has_closure, id(optimizer.state)
    # The versions cost a microsecond a tensor. If torch's own update raises, it has nearly always
    # begun, so once it has run they are read only where the user's code comes first.
    is_bare = _is_torchs(optimizer) and not (has_closure or compat.has_pre_hooks(optimizer))
    is_needless = isinstance(optimizer, ShardedOptimizer) or (is_bare and step.finished)
    step.versions = None if is_needless else compat.versions_in(optimizer)


def _after_step(optimizer: Optimizer, has_closure: bool) -> None:
    if (step := _steps.get(id(optimizer))) is None:
        return
    step.is_past_inner_step = compat.is_in_inner_step(optimizer)
    if not step.is_past_inner_step:
        step.finished = next(_clock)
        if not step.versions_move and step.versions is not None:
            step.versions_move = compat.versions_in(optimizer) != step.versions


optimizer_steps.before_step.append(_before_step)
optimizer_steps.after_step.append(_after_step)


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _has_stopped(optimizer: Optimizer) -> bool:
    """Whether its latest step has not finished, and its state has not been replaced since."""
    step = _steps.get(id(optimizer))
    return (
        step is not None
        and (step.is_past_inner_step or optimizer_steps.steps_of(optimizer).is_unfinished)
        and step.state_id == id(optimizer.state)
        and not compat.is_in_post_hook(optimizer)
    )


def _is_half_stepped(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._is_half_stepped
    if not _has_stopped(optimizer):
        return False
    step = _steps[id(optimizer)]
    if step.follows_a_torn_one or step.versions is None:
        return True
    # Of torch's own, only fused SGD moves no version. If that one raises, its closure has.
    versions_tell = step.versions_move or (
        _is_torchs(optimizer) and (step.has_closure or step.versions_move is None)
    )
    return not versions_tell or compat.versions_in(optimizer) != step.versions


def check_is_whole(reducer: Reducer) -> None:
    """For a file of the weights alone."""
    History(reducer, None).check_is_whole()


class History:
    """The steps and loads of one wrapper on this rank, for one save or load."""

    def __init__(self, reducer: Reducer, optimizer: Optimizer | None) -> None:
        self._optimizer, self._loads = optimizer, _loads.setdefault(reducer, _Loads())
        self._unfinished_before = dict(self._loads.unfinished)
        own = set(map(id, reducer.parameters().values()))
        alive = {id(o): o for steps in optimizer_steps.all_steps() if (o := steps.optimizer())}
        ordered = [alive[key] for key in list(_steps) if key in alive]
        self._trainers = [each for each in ordered if not own.isdisjoint(_ids_in(each))]

    def begin_loading(self) -> None:
        parts = ["model"] if self._optimizer is None else ["model", "optimizer"]
        self._loads.unfinished.update(dict.fromkeys(parts, next(_clock)))

    def undo_loading(self) -> None:
        """The model has been put back."""
        self._loads.unfinished = self._unfinished_before

    def finish_loading(self, part: str) -> None:
        loads = self._loads
        del loads.unfinished[part]
        if part == "model":
            loads.finished, loads.steps_before = next(_clock), self._count()
        elif step := _steps.get(id(self._optimizer)):
            step.state_id = 0

    def steps_since_load(self) -> int:
        return self._count() - self._loads.steps_before

    def _count(self) -> int:
        return sum(optimizer_steps.steps_of(each).finished for each in self._trainers)

    def check_is_whole(self) -> None:
        stepped = max((_steps[id(each)].finished for each in self._trainers), default=0)
        for part, began in self._loads.unfinished.items():
            if began > stepped and (part == "model" or self._optimizer is not None):
                raise Error(f"A load stopped halfway through the {part}. {FIX}")
        for number, each in enumerate(self._trainers):
            name = (each._kind if isinstance(each, ShardedOptimizer) else type(each)).__name__
            if _is_half_stepped(each) and (each is self._optimizer or not self._is_past(each)):
                raise Error(
                    f"The latest step of {name} stopped halfway, so only a part of the model may "
                    f"have taken it. {FIX}"
                )
            if _has_stopped(each) and not self._is_past(each):
                self._check_none_is_ahead(each, name, self._trainers[:number])

    def _is_past(self, optimizer: Optimizer) -> bool:
        """Whether a load or another optimizer has given its weights new values since its step."""
        began, own = _steps[id(optimizer)].began, set(_ids_in(optimizer))
        later = (each for each in self._trainers if _steps[id(each)].finished > began)
        return self._loads.finished > began or any(not own.isdisjoint(_ids_in(o)) for o in later)

    def _check_none_is_ahead(self, stopped: Optimizer, name: str, earlier: list[Optimizer]) -> None:
        """A step with a closure makes its own gradients, and so is no half of another."""
        step, own = _steps[id(stopped)], set(_ids_in(stopped))
        since = max(step.finished, self._loads.finished)
        for each in () if step.has_closure else earlier:
            if since < _steps[id(each)].finished < step.began and own.isdisjoint(_ids_in(each)):
                raise Error(
                    f"{type(each).__name__} has stepped a part of the model, and the step of "
                    f"{name} for another part stopped halfway. {FIX}"
                )


def _ids_in(optimizer: Optimizer) -> Iterator[int]:
    return map(id, optimizer_steps.parameters_of(optimizer))
