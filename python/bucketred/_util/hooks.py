"""Module hooks that a copy of the module does not get."""

import functools
import logging
from collections.abc import Callable
from typing import Any


class LocalHook:
    """Pickles as a no-op, so that the copy is an ordinary module and loads without bucketred."""

    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        self._action(*args)

    def __reduce__(self) -> Any:
        """`log` takes any arguments, and at the level NOTSET does nothing."""
        return functools.partial, (logging.getLogger().log, logging.NOTSET, "")
