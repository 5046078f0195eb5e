"""What a config means, with DeepSpeed's defaults."""

import warnings
from typing import Any

import torch

from bucketred.integrations.deepspeed.keys import AUTO, CheckedConfig
from bucketred.integrations.deepspeed.text import BadConfig
from bucketred.integrations.deepspeed.values import DTYPES

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_NO_CLIPPING_KEY = (
    "gradient_clipping is not set, so it is 1.0, as in DeepSpeed 0.20. Up to 0.19.0 it did not "
    "clip: for that, write 0."
)

_mentioned: set[str] = set()


class Config:
    """As in DeepSpeed, an "auto" that nobody has filled in means the default, if there is one."""

    def __init__(self, source: Any) -> None:
        self._checked = CheckedConfig(source)
        self.settings = self._checked.config
        self.stage: int = self.get("zero_optimization.stage", 0)
        self.offloads_parameters = self._is_on_host("offload_param") and self.stage == 3
        self.offloads_optimizer = self._is_on_host("offload_optimizer") and self.stage > 0
        fp16, bf16 = self.get("fp16.enabled", False), self.get("bf16.enabled", False)
        if fp16 and bf16:
            raise BadConfig("enables both fp16 and bf16. Choose one.")
        self.dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else None
        if self.dtype_at("data_types.param_dtype") not in (None, self.dtype or torch.float32):
            raise BadConfig("has a data_types.param_dtype that is not what fp16 and bf16 choose.")
        self.accumulates_in_fp32 = self.dtype_at("data_types.grad_accum_dtype") == torch.float32
        widest = torch.float32 if self.accumulates_in_fp32 else None
        self.reduce_dtype = widest or self.dtype_at("communication_data_type")

    def get(self, path: str, default: Any = None) -> Any:
        *sections, key = path.split(".")
        section = self.settings
        for name in sections:
            section = section.get(name, {})
        return default if section.get(key, AUTO) == AUTO else section[key]

    def dtype_at(self, path: str) -> torch.dtype | None:
        return DTYPES.get(self.get(path))

    def _is_on_host(self, key: str) -> bool:
        return bool(self.get(f"zero_optimization.{key}.device") == "cpu")

    def params_of(self, key: str) -> dict[str, Any]:
        """The "params" of the section "optimizer" or "scheduler"."""
        params = dict(self.settings[key]["params"])
        for name, value in params.items():
            if isinstance(value, str) and value == AUTO:
                raise _unresolved(f"{key}.params.{name}")
        return params

    def max_norm(self) -> float:
        """0 for no clipping."""
        if self.settings.get("gradient_clipping") == AUTO:
            raise _unresolved("gradient_clipping")
        return float(self.get("gradient_clipping", 1.0))

    def batch_sizes(self, ranks: int, trains: bool) -> tuple[int, int, int]:
        """Returns the step's size, the micro-batch's size, and the number of micro-batches."""
        total, micro, steps = given = [self.get(key) for key in _BATCH_KEYS]
        if trains and given.count(None) > 1:
            for key in _BATCH_KEYS:
                if self.settings.get(key) == AUTO:
                    raise _unresolved(key)
        if not (total or micro) and trains:
            raise BadConfig(f"has no batch size. Set {_BATCH_KEYS[0]} or {_BATCH_KEYS[1]}.")
        steps = steps or (max(total // (micro * ranks), 1) if total and micro else 1)
        micro = micro or max((total or 1) // (steps * ranks), 1)
        if trains and total not in (None, micro * steps * ranks):
            raise BadConfig(
                f"has {_BATCH_KEYS[0]} = {total}, which is not {_BATCH_KEYS[1]} ({micro}) x "
                f"{_BATCH_KEYS[2]} ({steps}) x the number of ranks ({ranks}). Change one of them."
            )
        return micro * steps * ranks, micro, steps

    def give_notice(self, trains: bool) -> None:
        """One warning, of all that this process has not been told yet."""
        notes = list(self._checked.notes)
        if trains and "gradient_clipping" not in self.settings:
            notes.append(_NO_CLIPPING_KEY)
        notes = [note for note in notes if note not in _mentioned]
        tuning = [key for key in self._checked.tuning if key not in _mentioned]
        _mentioned.update(notes, tuning)
        if tuning:
            notes.append(f"These only tune DeepSpeed, and have no effect: {', '.join(tuning)}.")
        if notes:
            warnings.warn("\n  ".join(["About the DeepSpeed config:", *notes]), stacklevel=3)


def _unresolved(path: str) -> BadConfig:
    return BadConfig(
        f'has {path} = "auto", and only a Trainer or Accelerate fills that in. Write the value.'
    )
