"""What a wrapper asks to be told."""

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

STALL_VARIABLE = "BUCKETRED_STALL_SECONDS"
DRIFT_VARIABLE = "BUCKETRED_CHECK_DRIFT"
DRIFT_SWITCH = f"pass check_drift=False to the wrapper, or set {DRIFT_VARIABLE}=0."
_DEFAULT_STALL_SECONDS = 60.0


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
            stall_seconds = _seconds("stall_seconds", stall_seconds)
        if every is not None:
            if not isinstance(every, Integral) or isinstance(every, bool) or int(every) < 1:
                raise ValueError(
                    f"check_replicas_every is {every!r}. Give a whole number of steps, at least "
                    "1, or None."
                )
            every = int(every)
        return Insight(bool(strict), stall_seconds, bool(find_nonfinite), every, check_drift)

    def patience(self) -> float:
        """The seconds after which a wait is reported as a stall. It may be infinite."""
        if self.stall_seconds is not None:
            return self.stall_seconds
        if not (text := os.environ.get(STALL_VARIABLE, "").strip()):
            return _DEFAULT_STALL_SECONDS
        try:
            value: object = float(text)
        except ValueError:
            value = text
        return _seconds(STALL_VARIABLE, value)

    def checks_drift(self) -> bool:
        if self.check_drift is not None:
            return self.check_drift
        if (text := os.environ.get(DRIFT_VARIABLE, "").strip()) not in ("", "0", "1"):
            raise ValueError(f"{DRIFT_VARIABLE} is {text!r}. Set it to 0 or 1.")
        return text != "0"


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) <= math.inf:
        raise ValueError(f"{name} is {value!r}. Give seconds above 0, or inf for never.")
    return float(value)
