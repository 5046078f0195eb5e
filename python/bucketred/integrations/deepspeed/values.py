"""The kinds of value in a config. Each converts one, or raises a ValueError that says what fits.

As in DeepSpeed, a number or a switch may be written as a string, and a count as 5e8.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

Kind = Callable[[Any], Any]

_SWITCHES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_SWITCHES |= {"yes": True, "no": False, "on": True, "off": False}
DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
}


def switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[word]


def number(value: Any) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise ValueError("a number that is not negative")


def whole(least: int, most: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        if isinstance(value, str | Real) and not isinstance(value, bool):
            with contextlib.suppress(ValueError, OverflowError):
                if least <= (found := float(value)) <= most and found.is_integer():
                    return int(found)
        raise ValueError(
            f"a whole number from {least} {'up' if most == math.inf else f'to {most}'}"
        )

    return convert


def numbers(value: Any) -> float | list[float]:
    """One for all parameter groups, or one for each."""
    return list(map(number, value)) if isinstance(value, list | tuple) else number(value)


def betas(value: Any) -> list[float]:
    with contextlib.suppress(ValueError):
        if isinstance(value, list | tuple) and len(value) == 2 and max(map(number, value)) < 1:
            return list(map(number, value))
    raise ValueError("a list of two numbers below 1, such as [0.9, 0.999]")


def one_of(*words: str) -> Kind:
    def convert(value: Any) -> str:
        if (word := str(value).strip().lower().removeprefix("torch.")) not in words:
            raise ValueError("one of " + ", ".join(f'"{word}"' for word in words))
        return word

    return convert


dtype = one_of(*DTYPES)


def name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name in quotes")
    return value.strip()


def names(value: Any) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError("a list of names")
    return list(map(name, value))


def anything(value: Any) -> Any:
    return value
