"""DeepSpeed's warm-up schedules. Accelerate knows them by their names."""

import copy
import math
from typing import Any

from torch import optim

from bucketred._errors import Error
from bucketred.integrations.deepspeed.config import BadConfig, Config

Rates = float | list[float]
# The state of a class has these or not, in every release.
_TELLTALE_KEYS = ("last_batch_iteration", "last_epoch", "lr_lambdas")


class _Schedule:
    """The count starts at -1, so the first two optimizer steps both take the lowest rate."""

    def __init__(
        self, optimizer: Any, warmup_num_steps: int, warmup_type: str, last_batch_iteration: int
    ) -> None:
        self.optimizer = optimizer
        self.warmup_num_steps = max(warmup_num_steps, 2)
        self.warmup_type = "linear" if warmup_type == "linear" else "log"
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    def _share_at(self, count: int) -> float:
        """Of the way from the lowest rate to the highest. This is the warm-up's."""
        if self.warmup_type == "linear":
            return min(max(count, 0) / self.warmup_num_steps, 1.0)
        return min(math.log(max(count, 0) + 1, self.warmup_num_steps), 1.0)

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if hasattr(group["lr"], "fill_"):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


def _by_group(optimizer: Any, rates: Rates | None) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    if not isinstance(rates, list | tuple):
        return [rates] * len(groups)
    if len(rates) != len(groups):
        raise ValueError(f"{rates} is not one rate for each of {len(groups)} parameter groups")
    return list(rates)


class WarmupLR(_Schedule):
    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _by_group(optimizer, warmup_min_lr)
        self.max_lrs = _by_group(optimizer, warmup_max_lr)
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        share = self._share_at(self.last_batch_iteration)
        ends = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * share for low, high in ends]


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        rates = warmup_min_lr, warmup_max_lr
        super().__init__(optimizer, *rates, warmup_num_steps, warmup_type, last_batch_iteration)

    def _share_at(self, count: int) -> float:
        if count < self.warmup_num_steps:
            return super()._share_at(count)
        left = max(self.total_num_steps - count, 0)
        return left / max(self.total_num_steps - self.warmup_num_steps, 1)


class WarmupCosineLR(_Schedule):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        self._peaks = _by_group(optimizer, None)
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        if (count := self.last_batch_iteration) < 0:
            floor = share = 0.0
        elif count < self.warmup_num_steps:
            floor, share = self.warmup_min_ratio, self._share_at(count)
        else:
            span = max(self.total_num_steps - self.warmup_num_steps, 1)
            done = min((count + 1 - self.warmup_num_steps) / span, 1.0)
            floor, share = self.cos_min_ratio, math.cos(done * math.pi / 2) ** 2
        return [peak * (floor + (1 - floor) * share) for peak in self._peaks]


BY_NAME = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}
for _kind in BY_NAME.values():
    _kind.__module__ = "bucketred"  # For pickles.


class Schedulers(list[Any]):
    """Those of a list of optimizers, as one."""

    def step(self, **options: Any) -> None:
        for each in self:
            each.step(**options)

    def get_last_lr(self) -> list[float]:
        return [rate for each in self for rate in each.get_last_lr()]

    def state_dict(self) -> list[Any]:
        return [each.state_dict() for each in self]

    def load_state_dict(self, states: list[Any]) -> None:
        for each, state in zip(self, states, strict=True):
            each.load_state_dict(state)


def check_is_of(scheduler: Any, saved: Any) -> None:
    """Torch's schedulers take the state of any other, and then begin anew in silence."""
    own, keys = scheduler.state_dict(), saved if isinstance(saved, dict) else ()
    if isinstance(own, dict) and any(key in own and key not in keys for key in _TELLTALE_KEYS):
        raise Error(
            f"The checkpoint's schedule is not that of a {type(scheduler).__name__}. Use the "
            "scheduler that it had, or pass load_lr_scheduler_states=False to begin this one anew."
        )


def fitted(saved: Any, own: Any, groups: list[dict[str, Any]]) -> Any:
    """A scheduler's state for an optimizer that has empty groups. DeepSpeed drops those, so its
    lists may lack their entries, which are then taken from the scheduler's `own` state."""
    if all(group["params"] for group in groups):
        return saved
    if isinstance(saved, dict) and isinstance(own, dict):
        state = copy.copy(saved)  # It may be a Counter.
        for key, value in saved.items():
            state[key] = fitted(value, own.get(key), groups)
        return state
    if not (isinstance(saved, list) and isinstance(own, list)):
        return saved
    if len(saved) == len(own):
        return [fitted(*pair, groups) for pair in zip(saved, own, strict=True)]
    if (len(saved), len(own)) != (sum(bool(group["params"]) for group in groups), len(groups)):
        return saved
    entries = iter(saved)
    return [next(entries) if g["params"] else each for g, each in zip(groups, own, strict=True)]


def from_config(config: Config, optimizer: optim.Optimizer) -> Any:
    if not (name := config.get("scheduler.type")):
        return None
    kind = BY_NAME.get(name) or getattr(optim.lr_scheduler, name, None)
    if not isinstance(kind, type):
        raise BadConfig(
            f'has scheduler.type = "{name}", which bucketred lacks. Use {", ".join(BY_NAME)}, or a '
            "class of torch.optim.lr_scheduler."
        )
    params = config.params_of("scheduler")
    try:
        return kind(optimizer, **params)
    except (TypeError, ValueError) as error:
        raise BadConfig(f"has scheduler.params that do not suit {name}: {error}.") from None
