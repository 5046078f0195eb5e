"""The sharded optimizer that `initialize` returns."""

import weakref
from typing import Any

from torch import optim

from bucketred._deepspeed.engine import Engine
from bucketred._deepspeed.scaler import Hysteresis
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

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not ((engine := self._owner()) and engine._keeps_gradients()):
            super().zero_grad(set_to_none)
