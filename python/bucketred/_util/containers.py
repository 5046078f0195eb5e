"""How the serialiser writes the containers that `torch.load` refuses with `weights_only=True`."""

import collections
import copy
import enum
import functools
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch

# Each comes before its bases.
_CONTAINERS = (defaultdict, Counter, OrderedDict, dict, deque, list, tuple, set, frozenset)
TYPES = (*_CONTAINERS, bool, int, float, complex, str, bytes)
_SUBCLASSED = {kind.__name__: kind for kind in (enum.Enum, *TYPES)}


class ConstantFactory:
    """Stands for a factory whose product is always the same."""

    __module__ = "bucketred"  # Checkpoints store its name, which must outlast a move of this file.

    def __init__(self, product: Any) -> None:
        self.product = product

    def __call__(self) -> Any:
        return copy.deepcopy(self.product)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstantFactory, (self.product,)


class MissingFactory:
    """Stands for any other factory, until `restore_factories` has found it."""

    def __call__(self) -> None:
        raise NotImplementedError


def reduce(value: Any) -> Any:
    """As `Pickler.reducer_override`. Raises a TypeError for a factory that cannot be described."""
    if type(value) is deque:
        return deque, (list(value), value.maxlen)
    if type(value) is not defaultdict:
        return NotImplemented
    if isinstance(factory := _describe(value.default_factory), MissingFactory):
        raise TypeError(
            "it holds a defaultdict whose factory is neither a built-in type nor a function that "
            "uses only such types and constants"
        )
    return defaultdict, (factory, dict(value))


def reduce_for_same_script(value: Any) -> Any:
    """Also takes any factory, enums, and subclasses of plain types, such as named tuples."""
    kind = type(value)
    if kind is defaultdict:
        return defaultdict, (_describe(value.default_factory), dict(value))
    base = next((each for each in _SUBCLASSED.values() if isinstance(value, each)), kind)
    is_known = kind is torch.Size or kind.__module__ == "numpy"
    if base is kind or is_known or kind in torch.serialization.get_safe_globals():
        return reduce(value)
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
    return instance_of, (base.__name__, kind.__module__, kind.__qualname__, plain, own)


def instance_of(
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
    if _is_constant(factory) and not _lacks_description(product := factory()):
        return ConstantFactory(product)
    return MissingFactory()


def _lacks_description(value: Any) -> bool:
    factory = _describe(value.default_factory) if isinstance(value, defaultdict) else None
    return isinstance(factory, MissingFactory) or any(
        _lacks_description(each) for _, each in _entries(value)
    )


def _is_plain_type(value: Any) -> bool:
    return any(value is kind for kind in TYPES)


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


def restore_factories(value: Any, like: Any, place: str) -> None:
    """Gives each defaultdict that has a `MissingFactory` that of its counterpart in `like`."""
    if not _lacks_a_factory(value, set()):
        return
    if isinstance(value, defaultdict) and isinstance(value.default_factory, MissingFactory):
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
            restore_factories(each, counterpart, f"{place}[{key!r}]")


def _entries(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


def _lacks_a_factory(value: Any, seen: set[int]) -> bool:
    if id(value) in seen:
        return False
    seen.add(id(value))
    factory = value.default_factory if isinstance(value, defaultdict) else None
    return isinstance(factory, MissingFactory) or any(
        _lacks_a_factory(each, seen) for _, each in _entries(value)
    )
