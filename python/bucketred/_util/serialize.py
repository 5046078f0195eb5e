"""The one serialiser, for a checkpoint's objects and for the state that a replacement is sent.

It is `torch.save`, and `torch.load` with `weights_only=True`, so reading runs no pickled code.
Containers that the latter cannot fill are written as calls of their constructors.
"""

import collections
import functools
import io
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from bucketred._compat import checkpoint as compat
from bucketred._errors import Error
from bucketred._util import containers


@functools.cache
def _plain_data() -> list[Any]:
    """What may be loaded beyond torch's own list."""
    factory = containers.ConstantFactory
    in_older_files = (factory, "bucketred._checkpoint.containers.Copies")
    return [*containers.TYPES, factory, in_older_files, range, *compat.numpy_globals()]


def encode(value: Any, what: str) -> bytes:
    """Refuses a value that `decode` would refuse."""
    try:
        _load(data := _dump(value, containers.reduce))
    except Exception as error:
        raise Error(
            f"{what} could not be loaded again: {_reason(error)}. Use tensors, NumPy arrays, "
            "numbers, strings, lists, tuples and dicts, such as an object's state_dict(), or allow "
            "a class with torch.serialization.add_safe_globals before saving and loading."
        ) from error
    return data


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


def pack(value: Any, tensors: list[torch.Tensor], place: str) -> bytes:
    """For another process of the same script, which has the same classes and functions.

    Dense tensors are not copied, but appended to `tensors`. Raises a TypeError that names the place
    of what `unpack` would refuse.
    """

    def reduce(each: Any) -> Any:
        if not _is_sent_apart(each):
            return containers.reduce_for_same_script(each)
        tensors.append(each.detach().as_subclass(torch.Tensor))
        return _tensor, (len(tensors) - 1, not each.is_cpu, each.is_leaf and each.requires_grad)

    try:
        _unpack(data := _dump(value, reduce), tensors)
    except Exception as error:
        if not isinstance(error, RecursionError):
            for inner_place, inner in _children(value, place):
                pack(inner, [], inner_place)
        raise TypeError(f"{place} is a {type(value).__name__}") from error
    return data


def unpack(data: bytes, tensors: Sequence[torch.Tensor], place: str, like: Any = None) -> Any:
    """Tensors that were on an accelerator go to this rank's.

    `like` is this process's own value for the same place. It is not changed, but gives the
    factories of defaultdicts that cannot be described. A TypeError names one that it lacks.
    """
    value = _unpack(data, tensors)
    containers.restore_factories(value, like, place)
    return value


def _unpack(data: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    fetch = (functools.partial(_tensor, tensors), f"{__name__}.{_tensor.__name__}")
    with allowing([fetch, containers.instance_of, containers.MissingFactory]):
        return _load(data)


def _tensor(
    tensors: Sequence[torch.Tensor], number: int, is_on_device: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = tensors[number]
    tensor = tensor.cuda() if is_on_device and tensor.is_cpu else tensor
    return tensor.detach().requires_grad_(requires_grad)


def _is_sent_apart(value: Any) -> bool:
    """Torch takes other tensors apart into such ones."""
    if not isinstance(value, torch.Tensor) or type(value) is torch.nn.Parameter:
        return False
    if value.is_meta:
        raise TypeError("it has no values")
    is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and value.layout == torch.strided and not value.is_quantized


def _children(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield f"a key of {place}", key
            yield f"{place}[{key!r}]", each
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from ((f"{place}[{index}]", each) for index, each in enumerate(value))


def allowing(classes: list[Any]) -> AbstractContextManager[Any]:
    # On its exit the context forgets all that it was given, even what the user had allowed.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([each for each in classes if each not in allowed])


def _dump(value: Any, reduce: Callable[[Any], Any]) -> bytes:
    class Pickler(pickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            return reduce(each)

    stream = io.BytesIO()
    torch.save(value, stream, pickle_module=SimpleNamespace(__name__="pickle", Pickler=Pickler))
    return stream.getvalue()


def _load(data: bytes) -> Any:
    with allowing(_plain_data()):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _reason(error: Exception) -> str:
    """Torch's own text is long, and advises an argument that `load` does not have."""
    if found := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error)):
        return f"it holds a {found[1] or found[2]}"
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip()
    return text.partition("\n")[0].rstrip(".")
