"""The one serialiser, for a checkpoint's objects and for the state that a replacement is sent.

It is `torch.save`, and `torch.load` with `weights_only=True`, so reading runs no pickled code.
Containers that the latter cannot fill are written as calls of their constructors.
"""

import collections
import copy
import enum
import functools
import inspect
import io
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from bucketred._compat import checkpoint as compat
from bucketred._errors import Error

# Each comes before its bases.
_CONTAINERS = (defaultdict, Counter, OrderedDict, dict, deque, list, tuple, set, frozenset)
_TYPES = (*_CONTAINERS, bool, int, float, complex, str, bytes)
_SUBCLASSED = {kind.__name__: kind for kind in (enum.Enum, *_TYPES)}


@functools.cache
def _plain_data() -> list[Any]:
    """What may be loaded beyond torch's own list."""
    in_older_files = (ConstantFactory, "bucketred._checkpoint.containers.Copies")
    return [*_TYPES, ConstantFactory, in_older_files, range, *compat.numpy_globals()]


def encode(value: Any, what: str) -> bytes:
    """Refuses a value that `decode` would refuse."""
    try:
        _load(data := _dump(value, _reduce))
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
            return _reduce_for_same_script(each)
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
    _restore_factories(value, like, place)
    return value


def _unpack(data: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    fetch = (functools.partial(_tensor, tensors), f"{__name__}.{_tensor.__name__}")
    with allowing([fetch, _instance_of, _MissingFactory]):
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
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"{place}[{index}]", each) for index, each in enumerate(value))


def allowed_globals() -> dict[str, Any]:
    """The plain data, and what has been allowed so far, by the names that pickles have for them."""
    given: tuple[Any, ...] = (*_plain_data(), *torch.serialization.get_safe_globals())
    pairs = (x if type(x) is tuple else (x, f"{x.__module__}.{x.__qualname__}") for x in given)
    return {name: each for each, name in pairs}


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


# The containers that `torch.load` refuses with `weights_only=True`


class ConstantFactory:
    """Stands for a factory whose product is always the same."""

    __module__ = "bucketred"  # Checkpoints store its name, which must outlast a move of this file.

    def __init__(self, product: Any) -> None:
        self.product = product

    def __call__(self) -> Any:
        return copy.deepcopy(self.product)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstantFactory, (self.product,)


class _MissingFactory:
    """Stands for any other factory, until `_restore_factories` has found it."""

    def __call__(self) -> None:
        raise NotImplementedError


def _reduce(value: Any) -> Any:
    """As `Pickler.reducer_override`. Raises a TypeError for a factory that cannot be described."""
    if type(value) is deque:
        return deque, (list(value), value.maxlen)
    if type(value) is not defaultdict:
        return NotImplemented
    if isinstance(factory := _describe(value.default_factory), _MissingFactory):
        raise TypeError(
            "it holds a defaultdict whose factory is neither a built-in type nor a function that "
            "uses only such types and constants"
        )
    return defaultdict, (factory, dict(value))


def _reduce_for_same_script(value: Any) -> Any:
    """Also takes any factory, enums, and subclasses of plain types, such as named tuples."""
    kind = type(value)
    if kind is defaultdict:
        return defaultdict, (_describe(value.default_factory), dict(value))
    base = next((each for each in _SUBCLASSED.values() if isinstance(value, each)), kind)
    is_known = kind is torch.Size or kind.__module__ == "numpy"
    if base is kind or is_known or kind in torch.serialization.get_safe_globals():
        return _reduce(value)
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, enum.Enum):
        plain, attributes = value.value, {}
    elif isinstance(value, defaultdict):
        plain = defaultdict(value.default_factory, value)
    elif isinstance(value, deque):
        plain = deque(value, value.maxlen)
    else:
        plain = str.__str__(value) if base is str else base(value)
    own = None if attributes is value else attributes  # Its keys may be its attributes.
    return _instance_of, (base.__name__, kind.__module__, kind.__qualname__, plain, own)


def _instance_of(
    base_name: str, module: str, name: str, plain: Any, attributes: dict[str, Any] | None
) -> Any:
    """Of a class that this process has defined. Without one, the plain value is what there is."""
    base: Any = _SUBCLASSED[base_name]
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    found = [kind for kind in kinds if (kind.__module__, kind.__qualname__) == (module, name)]
    if not found:
        return plain
    kind = found[-1]
    if base is enum.Enum or hasattr(kind, "n_sequence_fields"):
        return kind(plain)
    value = base.__new__(kind, plain)
    if attributes is None:
        value.__dict__ = value
    elif attributes:
        vars(value).update(attributes)
    if base is defaultdict:
        base.__init__(value, plain.default_factory, plain)
    elif base is deque:
        base.__init__(value, plain, plain.maxlen)
    elif base is OrderedDict:
        for key, each in plain.items():
            base.__setitem__(value, key, each)
    elif base in (Counter, dict, list, set):
        base.__init__(value, plain)
    return value


def _describe(factory: Any) -> Any:
    if factory is None or isinstance(factory, ConstantFactory) or _is_plain_type(factory):
        return factory
    if _is_constant(factory) and not _lacks_a_factory(product := factory(), set(), _describe):
        return ConstantFactory(product)
    return _MissingFactory()


def _is_plain_type(value: Any) -> bool:
    return any(value is kind for kind in _TYPES)


def _is_constant(factory: Any) -> bool:
    """Whether it can see nothing that changes, as in `lambda: defaultdict(list)`."""
    if isinstance(factory, functools.partial):
        seen = [factory.func, *factory.args, *factory.keywords.values()]
        return all(_is_plain_type(each) or type(each) in (int, float, str) for each in seen)
    if not inspect.isfunction(factory) or factory.__defaults__ or factory.__kwdefaults__:
        return False
    try:
        names = inspect.getclosurevars(factory)
    except ValueError:  # A variable that it uses has no value yet.
        return False
    seen = [*names.nonlocals.values(), *names.globals.values(), *names.builtins.values()]
    is_plain = all(each is collections or _is_plain_type(each) for each in seen)
    return is_plain and names.unbound <= _SUBCLASSED.keys()


def _restore_factories(value: Any, like: Any, place: str) -> None:
    """Gives each defaultdict that has a `_MissingFactory` that of its counterpart in `like`."""
    if not _lacks_a_factory(value, set()):
        return
    if isinstance(value, defaultdict) and isinstance(value.default_factory, _MissingFactory):
        if not isinstance(like, defaultdict):
            raise TypeError(
                f"{place} is a defaultdict whose factory cannot be sent, and this process has none "
                "in its place"
            )
        value.default_factory = like.default_factory
    counterparts = dict(_entries(like))
    for key, each in _entries(value):
        if _lacks_a_factory(each, set()):
            is_made = key not in counterparts and isinstance(value, defaultdict)
            factory = value.default_factory if is_made else None
            counterpart = factory() if factory else counterparts.get(key)
            _restore_factories(each, counterpart, f"{place}[{key!r}]")


def _entries(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


def _lacks_a_factory(value: Any, seen: set[int], form: Callable[[Any], Any] = lambda f: f) -> bool:
    """Whether it holds a defaultdict whose factory, in that `form`, is a `_MissingFactory`."""
    if id(value) in seen:
        return False
    seen.add(id(value))
    factory = form(value.default_factory) if isinstance(value, defaultdict) else None
    return isinstance(factory, _MissingFactory) or any(
        _lacks_a_factory(each, seen, form) for _, each in _entries(value)
    )
