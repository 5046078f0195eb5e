"""Makes a reduced `.grad` read as None under an engine, as it is in DeepSpeed.

[Note: hidden gradients]
Scripts log `.grad` where there is one, often on one rank, and fall back on `safe_get_full_grad`
where there is none. But an empty `.grad` cannot tell that it has been cleared, and the engine has
to know: see [Note: what zero_grad drops]. So the ShardedGradient stays in its place, and a property
of torch's `Parameter` hides it. Assignments reach it. So does a function that is named `zero_grad`,
which would skip a None.
"""

import functools
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred._errors import Error
from bucketred._reducer.listener import Listener
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._reducer.reducer import Reducer
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred._shard.sharded_grad import ShardedGradient

_STOCK: Any = torch.Tensor.grad
_SEEING_MODULES = ("bucketred.", "torch.amp.")


def _is_hidden(gradient: object) -> bool:
    return type(gradient) is ShardedGradient and gradient.is_hidden


def _get(parameter: nn.Parameter) -> Any:
    if not _is_hidden(gradient := _STOCK.__get__(parameter)):
        return gradient
    caller = sys._getframe(1)
    module = caller.f_globals.get("__name__") or ""
    if caller.f_code.co_name.lstrip("_") == "zero_grad" or module.startswith(_SEEING_MODULES):
        return gradient
    if module == nn.utils.clip_grad.__name__:
        _warn_of_clipping()
    return gradient._shard.whole


def _set(parameter: nn.Parameter, value: torch.Tensor | None) -> None:
    """A script that fills in a missing gradient must not drop the mean that it could not see."""
    gradient = _STOCK.__get__(parameter)
    _STOCK.__set__(parameter, value)
    if _is_hidden(gradient) and not isinstance(value, ShardedGradient):
        gradient._shard.whole = value
        if value is not None:
            _STOCK.__set__(parameter, gradient)


@functools.cache
def _warn_of_clipping() -> None:
    warnings.warn(
        "Torch's clipping finds no gradients under an engine from stage 1 on, as in DeepSpeed: it "
        "clips nothing, and its norm is 0. Set gradient_clipping in the config, and read "
        "engine.get_global_grad_norm() after the step.",
        stacklevel=3,
    )


class _OtherOptimizers(Listener):
    """One of the script's own would find no gradient, and train nothing in silence."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def on_step_begin(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        if (own := self._optimizer()) is None or isinstance(optimizer, ShardedOptimizer):
            return
        for parameter in parameters_of(optimizer):
            gradient = _STOCK.__get__(parameter)
            is_ours = _is_hidden(gradient) and gradient._state == own._sharding
            if is_ours and parameter not in own._table.owned:
                raise Error(
                    f"{reducer.tensors.name_of(parameter)} is in the engine's model, so its "
                    f"gradient is sharded, and this {type(optimizer).__name__} cannot train it. "
                    "Pass both optimizers to initialize(), as a list."
                )


def hide(optimizer: ShardedOptimizer) -> None:
    nn.Parameter.grad = _PROPERTY  # type: ignore[assignment]
    optimizer._reducer.subscribe(_OtherOptimizers(optimizer))


_PROPERTY = property(_get, _set, lambda parameter: _set(parameter, None), _STOCK.__doc__)
