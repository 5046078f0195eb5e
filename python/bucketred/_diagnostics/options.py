"""What a wrapper asks to be told."""

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from bucketred._monitor.options import resolve_stall_seconds

DRIFT_VARIABLE = "BUCKETRED_CHECK_DRIFT"
DRIFT_SWITCH = f"pass check_drift=False to the wrapper, or set {DRIFT_VARIABLE}=0."


@dataclass(frozen=True)
class Insight:
    strict: bool = False
    stall_seconds: float | None = None
    find_nonfinite: bool = False
    check_replicas_every: int | None = None
    check_drift: bool | None = None

    @staticmethod
    def of(
        strict: Any, stall_seconds: Any, find_nonfinite: Any, every: Any, check_drift: Any = None
    ) -> "Insight":
        flags = {"strict": strict, "find_nonfinite": find_nonfinite}
        if check_drift is not None:
            flags["check_drift"], check_drift = check_drift, bool(check_drift)
        for name, value in flags.items():
            if not isinstance(value, Integral) or value not in (0, 1):
                raise ValueError(f"{name} is {value!r}. Pass True or False.")
        if stall_seconds is not None:
            stall_seconds = resolve_stall_seconds(stall_seconds)
        if every is not None:
            if not isinstance(every, Integral) or isinstance(every, bool) or int(every) < 1:
                raise ValueError(
                    f"check_replicas_every is {every!r}. Give a whole number of steps, at least "
                    "1, or None."
                )
            every = int(every)
        return Insight(bool(strict), stall_seconds, bool(find_nonfinite), every, check_drift)

    def checks_drift(self) -> bool:
        if self.check_drift is not None:
            return self.check_drift
        if (text := os.environ.get(DRIFT_VARIABLE, "").strip()) not in ("", "0", "1"):
            raise ValueError(f"{DRIFT_VARIABLE} is {text!r}. Set it to 0 or 1.")
        return text != "0"
