"""The sharded optimizer that `initialize` returns."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import optim

from bucketred._deepspeed.engine import Engine
from bucketred._deepspeed.scaler import Hysteresis
from bucketred._errors import Error
from bucketred._zero.optimizer import ShardedOptimizer


class EngineOptimizer(ShardedOptimizer):
    """With the attributes that scripts and Accelerate read from DeepSpeed's."""

    overflow = False
    _global_grad_norm = 0.0
    _owner: weakref.ref[Engine]

    @property
    def optimizer(self) -> optim.Optimizer:
        return self._original

    @property
    def loss_scaler(self) -> Any:
        return self._scaler

    @property
    def cur_scale(self) -> float:
        return self.loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return isinstance(self._scaler, Hysteresis) and self._scaler.dynamic

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """As DeepSpeed's, it also clips, skips what is not finite, and uses the gradients up."""
        if (engine := self._owner()) is None or closure is not None:
            raise Error("This optimizer steps only while its engine lives, and takes no closure.")
        norm = float(self.clip_grad_norm_(engine.gradient_clipping() or math.inf))
        if engine.fp16_enabled() or math.isfinite(norm):
            super().step()
            self.overflow = self.step_was_skipped
        else:
            self.overflow = True
            warnings.warn("The gradients are not finite, so a step is skipped.", stacklevel=1)
        engine._norm = self._global_grad_norm = math.inf if self.overflow else norm
        engine._clear()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """At stage 2, DeepSpeed accumulates where this does not reach."""
        engine = self._owner()
        if not (engine and engine._is_mid_step and engine.zero_optimization_stage() == 2):
            super().zero_grad(set_to_none)
