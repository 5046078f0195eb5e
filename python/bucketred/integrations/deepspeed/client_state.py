"""Objects in a client state that are not plain data, such as Lightning's hyperparameters.

DeepSpeed pickles them, and so scripts put anything there. Each is stored as a pickle of its own,
which a load does not run: `torch.load` reads it with `weights_only`, and is allowed the classes
that only hold settings. A pickle that needs more comes back as an `UnreadPickle`.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from bucketred._checkpoint.deepspeed.pickles import Unread, imported
from bucketred._errors import Error
from bucketred._util import serialize

_KEY = "bucketred_pickle"  # The one key of the dict that stands for an object in a checkpoint.
_ATOMS = (type(None), bool, int, float, str, bytes, torch.Tensor)
# The modules whose classes may be built, with what is below them.
_OF_SETTINGS = (
    *("__main__.", "datetime.", "decimal.", "fractions.", "omegaconf.", "pathlib."),
    *("torch.nn.modules.", "torch.optim."),
)


class UnreadPickle(Unread):
    """Stands for an object that only its pickle's code could make. It can be saved again."""

    def __init__(self, name: str, data: bytes) -> None:
        super().__init__(name)
        self._data = data

    def unpickle(self) -> Any:
        """Runs the pickle, so it is only for a checkpoint that you trust."""
        return torch.load(io.BytesIO(self._data), map_location="cpu", weights_only=False)


def pack(state: dict[str, Any]) -> Any:
    """Returns plain data."""
    return _map(state, _packed, set())


def unpack(stored: Any, load: Callable[[bytes], Any] | None = None) -> Any:
    """`load` is for a caller that has its own use for each pickle."""

    def unpacked(value: Any) -> Any:
        return (load or _load)(value[_KEY].numpy().tobytes()) if _is_packed(value) else value

    return _map(stored, unpacked, set())


def _is_packed(value: Any) -> bool:
    return type(value) is dict and value.keys() == {_KEY}


def _map(value: Any, function: Callable[[Any], Any], outer: set[int]) -> Any:
    """Over the leaves of plain containers. One in which nothing changes is not copied."""
    if type(value) in _ATOMS or id(value) in outer:
        return value
    is_mapping = type(value) in (dict, OrderedDict) and not _is_packed(value)
    is_mapping = is_mapping and all(type(key) in _ATOMS for key in value)
    if not (is_mapping or type(value) in (list, tuple)):
        return function(value)
    old, outer = list(value.values() if is_mapping else value), outer | {id(value)}
    new = [_map(each, function, outer) for each in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return type(value)(zip(value, new, strict=True) if is_mapping else new)


def _packed(value: Any) -> Any:
    if isinstance(value, UnreadPickle):
        data = value._data
    else:
        with contextlib.suppress(Error):
            serialize.encode(value, "It")
            return value
        data = _pickled(value)
    # Pickle's protocol limits bytes to 4 GB, and a flat tensor may be taken for a random state.
    return {_KEY: torch.frombuffer(bytearray(data), dtype=torch.uint8)[None]}


def _pickled(value: Any) -> bytes:
    try:
        return serialize.dump(value, _reduce)
    except Exception as error:
        raise Error(
            f"The client state holds a {type(value).__name__}, which cannot be pickled: {error}. "
            "Leave it out. In Lightning, that is save_hyperparameters(ignore=...)."
        ) from error


def _reduce(value: Any) -> Any:
    """With `weights_only`, torch fills no subclass of dict, but it does call a constructor."""
    kind: Any = type(value)
    if isinstance(value, dict) and kind not in (dict, OrderedDict):
        factory = [value.default_factory] if isinstance(value, defaultdict) else []
        with contextlib.suppress(Exception):
            made = kind(*factory, dict(value))
            if made == value and getattr(made, "__dict__", {}) == getattr(value, "__dict__", {}):
                return kind, (*factory, dict(value))
    return NotImplemented


def _load(data: bytes) -> Any:
    refused: list[str] = []
    with contextlib.suppress(Error, ValueError, pickle.UnpicklingError):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        allowed = [(found, name) for name in names if _holds_settings(found := imported(name))]
        refused = sorted(set(names) - {name for _, name in allowed})
        with serialize.allowing(allowed):
            return serialize.decode(data, "client state")
    return UnreadPickle(", a ".join(refused) or "pickle", data)


def _holds_settings(found: Any) -> bool:
    """Whether a file may call it, with arguments of its choice."""
    if not inspect.isclass(found):
        name = getattr(found, "__name__", "_")  # Such as an activation.
        is_torchs = str(getattr(found, "__module__", "")).startswith("torch.")
        return is_torchs and name[0] != "_" and getattr(torch.nn.functional, name, None) is found
    if dataclasses.is_dataclass(found) and not hasattr(found, "__post_init__"):
        return True
    is_value = issubclass(found, enum.Enum | dict | tuple) or found in (functools.partial, Any)
    return is_value or f"{found.__module__}.".startswith(_OF_SETTINGS)
