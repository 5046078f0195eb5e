"""Values other than dense tensors, as bytes from which loading runs no code."""

import functools
import io
import re
from contextlib import AbstractContextManager
from typing import Any

import torch

from bucketred._checkpoint import compat
from bucketred._errors import Error


@functools.cache
def _plain_data() -> list[Any]:
    """What may be loaded beyond torch's own list."""
    return [bytes, frozenset, range, *compat.numpy_globals()]


def encode(value: Any, what: str) -> bytes:
    """Refuses a value that `decode` would refuse."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        _load(stream.getvalue())
    except Exception as error:
        raise Error(
            f"{what} could not be loaded again: {_reason(error)}. Use tensors, NumPy arrays, "
            "numbers, strings, lists, tuples and dicts, such as an object's state_dict(), or allow "
            "a class with torch.serialization.add_safe_globals before saving and loading."
        ) from error
    return stream.getvalue()


def decode(data: bytes, what: str) -> Any:
    try:
        return _load(data)
    except Exception as error:
        reason = _reason(error)
        fix = (
            "If you trust its source, allow the class with torch.serialization.add_safe_globals."
            if reason.startswith("it holds")
            else "It is damaged, or another version of torch wrote it. Use another checkpoint."
        )
        raise Error(f"The checkpoint's {what} cannot be loaded: {reason}. {fix}") from error


def allowing(classes: list[Any]) -> AbstractContextManager[Any]:
    # On its exit the context forgets all that it was given, even what the user had allowed.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in classes if each not in allowed])


def _load(data: bytes) -> Any:
    with allowing(_plain_data()):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _reason(error: Exception) -> str:
    """Torch's own text is long, and advises an argument that `load` does not have."""
    if found := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
        return f"it holds a {found[1] or found[2]}"
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    return text.partition("\n")[0].rstrip(".")
