"""The optimizers that `initialize` returns, and DeepSpeed's rules for their loss scale."""

import math
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import optim

from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import offloading
from bucketred._shard.masters import MasterOptimizer
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred._shard.scaler import Scaler
from bucketred.integrations.deepspeed import marks
from bucketred.integrations.deepspeed.config import BadConfig, Config
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.parameter_access import EngineParameters


class HysteresisScaler(Scaler):
    """The scale halves at the `hysteresis`-th overflow since it last grew, and at each later one.

    It doubles after one good step more than the window, and then after each further window.
    """

    def __init__(self, config: Config) -> None:
        fixed = config.get("fp16.loss_scale", 0)
        super().__init__(float(fixed or 2 ** config.get("fp16.initial_scale_power", 16)))
        self.dynamic, self.is_in_use = not fixed, True
        self.is_exhausted = False  # The last step would have halved the lowest scale.
        self._window = config.get("fp16.loss_scale_window", 1000)
        self._lowest = float(config.get("fp16.min_loss_scale", 1))
        self._hysteresis = self._left = config.get("fp16.hysteresis", 2)
        self._is_consecutive = config.get("fp16.consecutive_hysteresis", False)
        if self.dynamic and not (self._window and self._lowest):
            raise BadConfig("needs an fp16.loss_scale_window and an fp16.min_loss_scale above 0.")

    @property
    def cur_scale(self) -> float:
        return self.scale

    @cur_scale.setter
    def cur_scale(self, value: float) -> None:
        self.scale = float(value)

    loss_scale = cur_scale

    @property
    def can_fall(self) -> bool:
        return self.dynamic

    def _adjust(self, has_overflowed: bool) -> None:
        self.is_exhausted = False
        if not self.dynamic:
            return
        if has_overflowed:
            self._good_steps = 0
            if self._left > 1:
                self._left -= 1
            else:
                self.is_exhausted = self.scale == self._lowest
                self.scale = max(self.scale / 2, self._lowest)
            return
        grows = self._good_steps > 0 and self._good_steps % self._window == 0
        if grows or self._is_consecutive:
            self._left = self._hysteresis
        self.scale *= 2 if grows else 1
        self._good_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "hysteresis": self._left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = dict(state)
        if self.dynamic:
            super().load_state_dict(state)
            self._left = int(state.get("hysteresis", self._hysteresis))


class DeepSpeedOptimizer:
    """The attributes that scripts and Accelerate read from DeepSpeed's optimizers."""

    overflow = False
    optimizer: optim.Optimizer  # The script's or the config's.
    _global_grad_norm = 0.0
    _owner: weakref.ref[DeepSpeedEngine]

    @property
    def loss_scaler(self) -> Any:
        if isinstance(scaler := self._scaler, HysteresisScaler):  # type: ignore[attr-defined]
            return scaler
        return types.SimpleNamespace(cur_scale=1.0, loss_scale=1.0, dynamic=False)

    @property
    def cur_scale(self) -> float:
        return float(self.loss_scaler.cur_scale)

    loss_scale = cur_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return bool(self.loss_scaler.dynamic)

    @property
    def clip_grad(self) -> float:
        return self._engine().gradient_clipping()

    @clip_grad.setter
    def clip_grad(self, max_norm: float) -> None:
        self._engine()._max_norm = max_norm

    @property
    def dp_process_group(self) -> Any:
        return self._engine().process_group

    def get_lr(self) -> Any:
        return self._engine().get_lr()[0]

    def set_lr(self, lr: float) -> None:
        for group in self._engine()._groups():
            group["lr"] = lr

    def empty_partition_cache(self) -> None:
        self._engine().empty_partition_cache()

    def refresh_fp32_params(self) -> None:
        """The masters follow a change to the weights without being told."""

    _restore_from_bit16_weights = refresh_fp32_params

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        if engine := self._owner():
            engine.offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        if engine := self._owner():
            engine.reload_states(non_blocking)

    def _engine(self) -> DeepSpeedEngine:
        if (engine := self._owner()) is None:
            raise AttributeError("This optimizer's engine is gone. Keep a reference to it.")
        return engine

    def _engine_for_step(self, closure: object) -> DeepSpeedEngine:
        if (engine := self._owner()) is None or closure is not None:
            raise Error("This optimizer steps only while its engine lives, and takes no closure.")
        compat.note_step_for_schedulers(self.optimizer)
        return engine


def _skip(engine: DeepSpeedEngine) -> None:
    """For gradients that are not finite without a loss scale."""
    warnings.warn("The gradients are not finite, so a step is skipped.", stacklevel=1)
    engine._progress.end_overflow(can_recover=False)


class WholeEngineOptimizer(DeepSpeedOptimizer, MasterOptimizer):
    """At stage 0 in 16 bits."""

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """As DeepSpeed's, it also clips, skips what is not finite, and uses the gradients up."""
        engine = self._engine_for_step(closure)
        with engine._restarting():
            self.overflow = engine._step_masters(super().step)
        self._global_grad_norm = engine._norm or 0.0
        engine._clear()
        if self.overflow and engine.fp16_enabled():
            engine._progress.end_overflow(self._scaler.can_fall)
        elif self.overflow:
            _skip(engine)


class EngineOptimizer(DeepSpeedOptimizer, ShardedOptimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """As DeepSpeed's, it also clips, skips what is not finite, and uses the gradients up."""
        engine = self._engine_for_step(closure)
        marks.partition_all()
        engine._claim_gradients()
        with engine._restarting():
            offloading.reload(self._reducer)
            norm = float(self.clip_grad_norm_(engine.gradient_clipping() or math.inf))
            self._reducer.listener(EngineParameters).note_step(self._reducer)
            is_refused = not (engine.fp16_enabled() or math.isfinite(norm))
            if not is_refused:
                super().step()
        self.overflow = is_refused or self.step_was_skipped
        engine._norm = self._global_grad_norm = math.inf if self.overflow else norm
        engine._clear()
        if is_refused:
            _skip(engine)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Of DeepSpeed's optimizers, those of stage 3 and of bf16 with fp32 sums really clear."""
        if engine := self._owner():
            stage = engine.zero_optimization_stage()
            sums_in_fp32 = engine.bfloat16_enabled() and engine._config.accumulates_in_fp32
            if stage == 3 or (stage == 1 and sums_in_fp32):
                engine._release_gradients()
        super().zero_grad(set_to_none)
