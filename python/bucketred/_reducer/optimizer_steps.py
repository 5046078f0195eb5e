"""Follows the steps of every optimizer in the process, through torch's global hooks.

The record also tells a save whether a step has stopped halfway. One that raised before it changed
anything, as in its closure, is told by the versions of its tensors.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bucketred import _compat
from bucketred._compat import optimizers as compat

StepHook = Callable[[Optimizer, bool], None]  # The flag says whether the step has a closure.
clock = itertools.count(1)  # Orders the steps and loads of this process.


@dataclass
class Steps:
    """Of one optimizer. The thread that steps it writes them."""

    optimizer: "weakref.ref[Optimizer]"
    finished: int = 0  # How many. A step that calls its base class's may count twice.
    finished_at: int = 0
    previous_at: int = 0  # What `finished_at` was when the latest step began.
    # Of the latest step:
    began_at: int = 0
    has_closure: bool = False
    is_unfinished: bool = False  # It is running, or has raised.
    _follows_half_step: bool = False
    _state_id: int = 0  # `load_state_dict` makes another dict.
    _versions: object = None  # As it began.
    _versions_move: bool | None = None  # Not with writes through `.data`. None before a first step.

    def begin(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.has_stopped(optimizer) and _compat.is_in_nested_step(optimizer):
            return
        self._follows_half_step, self.is_unfinished = self.is_half_stepped(optimizer), True
        self.began_at, self.has_closure = next(clock), has_closure
        self.previous_at, self._state_id = self.finished_at, id(optimizer.state)
        # The versions cost a microsecond a tensor. If torch's own update raises, it has nearly
        # always begun, so once it has run they are read only where the user's code comes first.
        is_bare = _is_torchs(optimizer) and not (has_closure or compat.has_pre_hooks(optimizer))
        is_needless = _tracks_itself(optimizer) or (is_bare and self.finished_at)
        self._versions = None if is_needless else compat.versions_in(optimizer)

    def end(self, optimizer: Optimizer) -> None:
        self.finished += 1
        self.is_unfinished = _compat.is_in_nested_step(optimizer)
        if not self.is_unfinished:
            self.finished_at = next(clock)
            if not self._versions_move and self._versions is not None:
                self._versions_move = compat.versions_in(optimizer) != self._versions

    def has_stopped(self, optimizer: Optimizer) -> bool:
        """Whether the latest step has not finished, and the state has not been replaced since."""
        is_same_state = self.is_unfinished and self._state_id == id(optimizer.state)
        return is_same_state and not compat.is_in_post_hook(optimizer)

    def is_half_stepped(self, optimizer: Any) -> bool:
        """Whether the latest step has stopped, and may have changed something."""
        if _tracks_itself(optimizer):
            return bool(optimizer._is_half_stepped)
        if not self.has_stopped(optimizer):
            return False
        if self._follows_half_step or self._versions is None:
            return True
        # Of torch's own, only fused SGD moves no version. If that one raises, its closure has.
        versions_tell = self._versions_move or (
            _is_torchs(optimizer) and (self.has_closure or self._versions_move is None)
        )
        return not versions_tell or compat.versions_in(optimizer) != self._versions


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _tracks_itself(optimizer: Optimizer) -> bool:
    """A sharded optimizer does, since its step may have failed on another rank."""
    return hasattr(type(optimizer), "_is_half_stepped")


before_step: list[StepHook] = []  # If one raises, the step has not begun.
after_step: list[StepHook] = []
_by_id: dict[int, Steps] = {}


def steps_of(optimizer: Optimizer) -> Steps:
    key = id(optimizer)
    if (steps := _by_id.get(key)) is None:
        steps = _by_id[key] = Steps(weakref.ref(optimizer, lambda _: _by_id.pop(key)))
    return steps


def all_steps() -> list[Steps]:
    """Those of the optimizers that are alive, in the order of their first steps."""
    return list(_by_id.values())


def parameters_of(optimizer: object) -> Iterator[torch.Tensor]:
    """A wrapper of an optimizer may have no groups."""
    groups = getattr(optimizer, "param_groups", ())
    return (parameter for group in groups for parameter in group["params"])


@functools.cache
def listen() -> None:
    """The hooks are never removed: the collector could do that while torch iterates over them."""
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        has_closure = _has_closure(args, kwargs)
        for hook in before_step:
            hook(optimizer, has_closure)
        steps_of(optimizer).begin(optimizer, has_closure)


def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        steps_of(optimizer).end(optimizer)
        for hook in after_step:
            hook(optimizer, _has_closure(args, kwargs))


def _has_closure(args: Any, kwargs: Any) -> bool:
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))
