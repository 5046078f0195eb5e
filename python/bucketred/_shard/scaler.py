"""Dynamic loss scaling. All ranks see the same overflows, so they keep the same scale."""

from typing import Any

_STEPS_TO_GROW = 2000
_LARGEST = 2.0**32  # Wider types never overflow.


class Scaler:
    """From the first scaled loss on, gradients are stored multiplied by the current scale. The
    user's thread and autograd's use it, never at once."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.is_in_use = False
        self.has_scaled = False  # On this rank, since the last step.
        self.restored: dict[str, Any] = {}  # What a checkpoint gave, for the next one to keep.
        self._good_steps = 0

    @property
    def can_fall(self) -> bool:
        return self.scale > 1

    @property
    def unscale(self) -> float:
        return 1 / self.scale if self.is_in_use else 1.0

    def end_step(self, has_overflowed: bool) -> float:
        """Returns the factor by which the scale has moved."""
        self.has_scaled, before = False, self.scale
        if self.is_in_use:
            self._adjust(has_overflowed)
        return self.scale / before

    def _adjust(self, has_overflowed: bool) -> None:
        self._good_steps = 0 if has_overflowed else self._good_steps + 1
        if has_overflowed:
            self.scale = max(self.scale / 2, min(self.scale, 1.0))
        elif self._good_steps >= _STEPS_TO_GROW:
            self.scale, self._good_steps = max(self.scale, min(self.scale * 2, _LARGEST)), 0

    def state_dict(self) -> dict[str, Any]:
        """With what only another kind of scaler uses, such as an engine's hysteresis."""
        return {**self.restored, "scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_steps = float(state["scale"]), int(state["good_steps"])
        self.restored = dict(state)
