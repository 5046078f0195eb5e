"""Keeps a save from storing what a step or a load has left half done.

Training may go on from such a state: a step that finishes makes it the run's own.
"""

import weakref
from dataclasses import dataclass, field

from torch.optim import Optimizer

from bucketred._errors import Error
from bucketred._reducer.optimizer_steps import all_steps, clock, parameters_of, steps_of
from bucketred._reducer.reducer import Reducer
from bucketred._shard.optimizer import kind_of

FIX = "Nothing was saved, and the last checkpoint is as it was. Load that one."


@dataclass
class _Loads:
    """Of one wrapper. Times are those of `clock`."""

    unfinished: dict[str, int] = field(default_factory=dict)  # When that part's load began.
    finished_at: int = 0
    steps_before: int = 0


_loads: "weakref.WeakKeyDictionary[Reducer, _Loads]" = weakref.WeakKeyDictionary()


class History:
    """The steps and loads of one wrapper on this rank, as one save or load finds them."""

    def __init__(self, reducer: Reducer, optimizer: Optimizer | None = None) -> None:
        self._optimizer, self._loads = optimizer, _loads.setdefault(reducer, _Loads())
        self._unfinished_before = dict(self._loads.unfinished)
        own = set(map(id, reducer.parameters().values()))
        alive = (each for steps in all_steps() if (each := steps.optimizer()))
        self._trainers = [each for each in alive if own & _ids_in(each)]

    def begin_loading(self) -> None:
        parts = ["model"] if self._optimizer is None else ["model", "optimizer"]
        self._loads.unfinished.update(dict.fromkeys(parts, next(clock)))

    def undo_loading(self) -> None:
        """The model has been put back."""
        self._loads.unfinished = self._unfinished_before

    def finish_loading(self, part: str) -> None:
        loads = self._loads
        del loads.unfinished[part]
        if part == "model":
            loads.finished_at = next(clock)
            loads.steps_before += self.steps_since_load()
        elif self._optimizer in self._trainers:
            steps_of(self._optimizer).is_unfinished = False

    def steps_since_load(self) -> int:
        return sum(steps_of(each).finished for each in self._trainers) - self._loads.steps_before

    def check_is_whole(self) -> None:
        stepped_at = max((steps_of(each).finished_at for each in self._trainers), default=0)
        for part, began_at in self._loads.unfinished.items():
            if began_at > stepped_at and (part == "model" or self._optimizer is not None):
                raise Error(f"A load stopped halfway through the {part}. {FIX}")
        for number, each in enumerate(self._trainers):
            name, is_half_stepped = kind_of(each), steps_of(each).is_half_stepped(each)
            if is_half_stepped and (each is self._optimizer or not self._is_superseded(each)):
                raise Error(
                    f"The latest step of {name} stopped halfway, so only a part of the model may "
                    f"have taken it. {FIX}"
                )
            if steps_of(each).has_stopped(each) and not self._is_superseded(each):
                self._check_none_is_ahead(each, name, self._trainers[:number])

    def _is_superseded(self, optimizer: Optimizer) -> bool:
        """Whether a load or another optimizer has given its weights new values since its step."""
        began_at, own = steps_of(optimizer).began_at, _ids_in(optimizer)
        later = (each for each in self._trainers if steps_of(each).finished_at > began_at)
        return self._loads.finished_at > began_at or any(own & _ids_in(each) for each in later)

    def _check_none_is_ahead(self, stopped: Optimizer, name: str, earlier: list[Optimizer]) -> None:
        """A step with a closure makes its own gradients, and so is no half of another."""
        steps, own = steps_of(stopped), _ids_in(stopped)
        since = max(steps.finished_at, self._loads.finished_at)
        for each in () if steps.has_closure else earlier:
            if since < steps_of(each).finished_at < steps.began_at and not own & _ids_in(each):
                raise Error(
                    f"{type(each).__name__} has stepped a part of the model, and the step of "
                    f"{name} for another part stopped halfway. {FIX}"
                )


def _ids_in(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))
