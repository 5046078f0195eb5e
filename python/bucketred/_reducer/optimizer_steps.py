"""Follows the steps of every optimizer in the process, through torch's global hooks."""

import functools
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

Listener = Callable[[Optimizer, bool], None]  # The flag says whether the step has a closure.


@dataclass
class Steps:
    """Of one optimizer. A step that calls its base class's may count twice."""

    optimizer: "weakref.ref[Optimizer]"
    finished: int = 0
    is_unfinished: bool = False  # The latest step is running, or has raised.


before_step: list[Listener] = []  # If one raises, the step has not begun.
after_step: list[Listener] = []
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
        for listener in before_step:
            listener(optimizer, _has_closure(args, kwargs))
        steps_of(optimizer).is_unfinished = True


def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        steps = steps_of(optimizer)
        steps.finished += 1
        steps.is_unfinished = False
        for listener in after_step:
            listener(optimizer, _has_closure(args, kwargs))


def _has_closure(args: Any, kwargs: Any) -> bool:
    return callable(args[1] if len(args) > 1 else kwargs.get("closure"))
