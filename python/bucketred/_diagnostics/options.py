"""Checks the wrapper's arguments for diagnostics."""

import os
from numbers import Integral
from typing import Any

from bucketred._monitor.options import resolve_stall_seconds

DRIFT_VARIABLE = "BUCKETRED_CHECK_DRIFT"
DRIFT_SWITCH = f"pass check_drift=False to the wrapper, or set {DRIFT_VARIABLE}=0."


def check_options(
    strict: Any, stall_seconds: Any, find_nonfinite: Any, every: Any, check_drift: Any
) -> dict[str, Any]:
    """Returns them by name, as the plain values that a pickled wrapper stores."""
    options = {"strict": strict, "find_nonfinite": find_nonfinite}
    if check_drift is not None:
        options["check_drift"] = check_drift
    for name, value in options.items():
        if not isinstance(value, Integral) or value not in (0, 1):
            raise ValueError(f"{name} is {value!r}. Pass True or False.")
        options[name] = bool(value)
    if stall_seconds is not None:
        stall_seconds = resolve_stall_seconds(stall_seconds)
    if every is not None:
        if not isinstance(every, Integral) or isinstance(every, bool) or int(every) < 1:
            raise ValueError(
                f"check_replicas_every is {every!r}. Give a whole number of steps, at least 1, or "
                "None."
            )
        every = int(every)
    others = {"stall_seconds": stall_seconds, "check_replicas_every": every, "check_drift": None}
    return others | options


def resolve_check_drift(asked: bool | None) -> bool:
    if asked is not None:
        return asked
    if (text := os.environ.get(DRIFT_VARIABLE, "").strip()) not in ("", "0", "1"):
        raise ValueError(f"{DRIFT_VARIABLE} is {text!r}. Set it to 0 or 1.")
    return text != "0"
