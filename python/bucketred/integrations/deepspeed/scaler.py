"""DeepSpeed's rules for the loss scale."""

from typing import Any

from bucketred._shard.scaler import Scaler
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.text import BadConfig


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
        if self.dynamic:
            super().load_state_dict(state)
            self._left = int(state.get("hysteresis", self._hysteresis))
