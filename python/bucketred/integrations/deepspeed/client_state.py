"""Objects in a client state that are not plain data, such as Lightning's hyperparameters.

DeepSpeed pickles them, and so scripts put anything there. Each is stored as a pickle of its own,
which a load reads as it does DeepSpeed's files, without running it. One that needs its code comes
back as an `UnreadPickle`.
"""

import contextlib
import io
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from bucketred._checkpoint.deepspeed import pickles
from bucketred._errors import Error
from bucketred._util import serialize

_KEY = "bucketred_pickle"  # The one key of the dict that stands for an object in a checkpoint.
_ATOMS = (type(None), bool, int, float, str, bytes, torch.Tensor)


class UnreadPickle(pickles.Unread):
    """Stands for an object that only its pickle's code could make. It can be saved again."""

    def __init__(self, name: str, data: bytes) -> None:
        super().__init__(name)
        self._data = data

    def unpickle(self) -> Any:
        """Runs the pickle, so it is only for a checkpoint that you trust."""
        return torch.load(io.BytesIO(self._data), map_location="cpu", weights_only=False)


def pack(state: dict[str, Any]) -> Any:
    """Returns plain data."""
    return state if _is_plain(state) else _map(state, _packed, set())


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


def _is_plain(value: Any) -> bool:
    with contextlib.suppress(Error):
        serialize.encode(value, "It")
        return True
    return False


def _packed(value: Any) -> Any:
    if _is_plain(value):
        return value
    data = value._data if isinstance(value, UnreadPickle) else _pickled(value)
    # Pickle's protocol limits bytes to 4 GB, and a flat tensor may be taken for a random state.
    return {_KEY: torch.frombuffer(bytearray(data), dtype=torch.uint8)[None]}


def _pickled(value: Any) -> bytes:
    try:
        torch.save(value, stream := io.BytesIO())
    except Exception as error:
        raise Error(
            f"The client state holds a {type(value).__name__}, which cannot be pickled: {error}. "
            "Leave it out. In Lightning, that is save_hyperparameters(ignore=...)."
        ) from error
    return stream.getvalue()


def _load(data: bytes) -> Any:
    unread: set[str] = set()
    value = pickles.revive(pickles.loads(data, "An object of the client state"), unread)
    return UnreadPickle(", a ".join(sorted(unread)), data) if unread else value
