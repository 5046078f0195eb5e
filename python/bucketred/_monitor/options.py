"""The seconds after which a wait is reported as a stall."""

import contextlib
import math
import os
from numbers import Real

STALL_VARIABLE = "BUCKETRED_STALL_SECONDS"
_DEFAULT_STALL_SECONDS = 60.0


def resolve_stall_seconds(value: object = None) -> float:
    """The argument, or else the variable, or else the default. It may be infinite."""
    name = "stall_seconds"
    if value is None:
        name = STALL_VARIABLE
        if not (text := os.environ.get(STALL_VARIABLE, "").strip()):
            return _DEFAULT_STALL_SECONDS
        try:
            value = float(text)
        except ValueError:
            value = text
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) <= math.inf:
        raise ValueError(f"{name} is {value!r}. Give seconds above 0, or inf for never.")
    return float(value)


def stall_seconds_or_never(value: object = None) -> float:
    """For the waits before the arguments are checked. A bad value is raised then, on all ranks."""
    with contextlib.suppress(ValueError):
        return resolve_stall_seconds(value)
    return math.inf
