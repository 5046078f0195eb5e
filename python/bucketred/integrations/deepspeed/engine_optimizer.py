"""The sharded optimizer that `initialize` returns."""

import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import optim

from bucketred._errors import Error
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.scaler import HysteresisScaler


class EngineOptimizer(ShardedOptimizer):
    """With the attributes that scripts and Accelerate read from DeepSpeed's."""

    overflow = False
    _global_grad_norm = 0.0
    _owner: weakref.ref[DeepSpeedEngine]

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
        return isinstance(self._scaler, HysteresisScaler) and self._scaler.dynamic

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """As DeepSpeed's, it also clips, skips what is not finite, and uses the gradients up."""
        if (engine := self._owner()) is None or closure is not None:
            raise Error("This optimizer steps only while its engine lives, and takes no closure.")
        engine._claim_gradients()
        with engine._restarting():
            norm = float(self.clip_grad_norm_(engine.gradient_clipping() or math.inf))
            is_refused = not (engine.fp16_enabled() or math.isfinite(norm))
            if not is_refused:
                super().step()
        self.overflow = is_refused or self.step_was_skipped
        engine._norm = self._global_grad_norm = math.inf if self.overflow else norm
        engine._clear()
        if is_refused:
            warnings.warn("The gradients are not finite, so a step is skipped.", stacklevel=1)
            self._progress.end_overflow(can_recover=False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Of DeepSpeed's optimizers, those of stage 3 and of bf16 with fp32 sums really clear."""
        if engine := self._owner():
            stage = engine.zero_optimization_stage()
            sums_in_fp32 = engine.bfloat16_enabled() and engine._config.accumulates_in_fp32
            if stage == 3 or (stage == 1 and sums_in_fp32):
                engine._release_gradients()
        super().zero_grad(set_to_none)
