"""Reads a file of `torch.save` without running its code, and without its tensors' elements.

`torch.load` cannot: with `weights_only` it refuses a whole file for one object of a class that it
does not know, and it maps only files of the newer format. Here every such global becomes a `Call`
that only notes what was asked of it. `revive` then makes the values whose classes are allowed, and
fills those that need no code of their own.
"""

import codecs
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import io
import math
import os
import pickle
import struct
import sys
import typing
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, NoReturn, cast

import torch

from bucketred._checkpoint import folder
from bucketred._checkpoint.index import strides_of
from bucketred._compat import checkpoint as compat
from bucketred._errors import Error
from bucketred._util import serialize

_ZIP_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the lengths of two fields after it.
_ZIP_SIGNATURE = b"PK\x03\x04"
# Protocol 2 uses the names of Python 2, and Python 3.13 has moved its paths.
_MODULES = {"__builtin__": "builtins", "pathlib._local": "pathlib"}
_BUILTINS = {"xrange": "range", "long": "int", "unicode": "str"}
_TIMES = datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone
# What a file may call, beyond the plain data. None of these calls its arguments.
_MAKERS = {
    **{f"datetime.{kind.__name__}": kind for kind in _TIMES},
    "_codecs.encode": codecs.encode,
    "builtins.bytearray": bytearray,
    "decimal.Decimal": decimal.Decimal,
    "fractions.Fraction": fractions.Fraction,
    "functools.partial": functools.partial,
    "pathlib.PosixPath": Path,
    "pathlib.PurePosixPath": PurePosixPath,
    "torch.device": torch.device,
}
# Packages and modules, by the start of a name.
_SCRIPT = "__main__.", "__mp_main__."
_ONLY_SET_STATE = "torch.nn.modules.", "omegaconf.", "dataclasses."  # Their `__setstate__` may run.
_OF_SETTINGS = "torch.nn.functional.", "torch._C._nn.", "torch.optim."
_HINTS = Any, typing.Dict, typing.List  # noqa: UP006 (OmegaConf keeps them in its nodes)
_BASES = defaultdict, OrderedDict, dict, tuple, object  # Of what is filled.
_DICT_REDUCERS = [kind.__reduce__ for kind in (Counter, OrderedDict, defaultdict)]


class _InMemory(NamedTuple):
    """In the place of a file."""

    name: str
    data: bytes

    def __str__(self) -> str:
        return self.name

    def open(self, _: str) -> BinaryIO:
        return io.BytesIO(self.data)


class _Storage(NamedTuple):
    file: Path
    offsets: dict[str, int]  # Of all storages in the file. The older format lists them last.
    key: str
    dtype: torch.dtype
    nbytes: int


class StoredTensor(NamedTuple):
    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool | None = None  # Of a parameter.

    @property
    def identity(self) -> object:
        """The same for the names of a tied weight."""
        return self.storage.key, self.dtype, self.offset, self.shape, self.strides

    @property
    def span(self) -> int:
        """How many elements of its storage it reaches over."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return last + 1 if self.shape.numel() else 0

    def whole(self) -> torch.Tensor:
        return self.elements(0, self.shape.numel()).view(self.shape)

    def elements(self, start: int, stop: int) -> torch.Tensor:
        """A row-major range. Only that is read, if the tensor is contiguous."""
        steps = zip(self.shape, self.strides, strides_of(self.shape), strict=True)
        if not self.span or all(size == 1 or step == packed for size, step, packed in steps):
            return self._read(start, stop - start)
        strided = self._read(0, self.span).as_strided(self.shape, self.strides)
        return strided.reshape(-1)[start:stop].clone()

    def _read(self, start: int, count: int) -> torch.Tensor:
        storage, size = self.storage, self.dtype.itemsize
        values = torch.empty(count, dtype=self.dtype, device="cpu")
        with storage.file.open("rb") as stream:
            stream.seek(storage.offsets[storage.key] + (self.offset + start) * size)
            if count and stream.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise folder.Damaged(storage.file, "is truncated")
        return values


class Call:
    """What a pickle asked of a global. Each global is a subclass, and none of it is run."""

    name: str
    arguments: tuple[Any, ...]
    items: list[tuple[Any, Any]]
    elements: list[Any]
    state: Any = None
    is_called = False  # Otherwise the pickle only asked for `__new__`.

    def __new__(cls, *arguments: Any, **_: Any) -> "Call":
        call = super().__new__(cls)
        call.arguments, call.items, call.elements = arguments, [], []
        return call

    def __init__(self, *_: Any) -> None:
        self.is_called = True

    def __call__(self, *arguments: Any) -> "Call":
        return _call_of(f"{self.name}(...)")(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


def _call_of(name: str) -> Any:
    return type("Call", (Call,), {"name": name})


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, dtype: Any) -> StoredTensor:
    tensor = StoredTensor(storage, dtype, offset, torch.Size(shape), tuple(strides))
    is_inside = not tensor.span or (offset + tensor.span) * dtype.itemsize <= storage.nbytes
    if min(offset, *shape, *strides, 0) < 0 or not is_inside or math.prod(shape) >> 63:
        raise ValueError("a tensor is beyond its storage")
    return tensor


def _as_parameter(tensor: Any, requires_grad: Any) -> Any:
    is_stored = isinstance(tensor, StoredTensor)
    return tensor._replace(requires_grad=bool(requires_grad)) if is_stored else tensor


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, file: Path) -> None:
        super().__init__(stream)
        self._file = file
        self.storages: dict[str, _Storage] = {}
        self.offsets: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        """It imports nothing. What it returns is immutable, or made for this pickle."""
        module = _MODULES.get(module, module)
        path = f"{module}.{_BUILTINS.get(name, name) if module == 'builtins' else name}"
        if dtype := compat.dtype_in_pickles(module, name):
            return dtype
        if parts_of := compat.TENSOR_MAKERS.get(path):
            return lambda *given: _tensor(*p) if (p := parts_of(*given)) else _call_of(path)()
        if path in compat.PARAMETER_MAKERS:
            return lambda tensor, trains, *_: _as_parameter(tensor, trains)
        if unwrap := compat.TENSOR_WRAPPERS.get(path):
            return lambda *given: unwrap(*given)
        known = {"collections.OrderedDict": OrderedDict, "torch.Size": torch.Size}
        return known.get(path) or _call_of(path)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # The older format keeps the source of a module's class.
            return reference[1]
        _, dtype, key, _, count, *_ = reference
        storage = _Storage(self._file, self.offsets, key, dtype, count * dtype.itemsize)
        return self.storages.setdefault(key, storage)


def load(file: Path) -> Any:
    """Its tensors are `StoredTensor`s, and all other objects `Call`s."""
    with file.open("rb") as stream:
        try:
            is_zip = stream.read(4) == _ZIP_SIGNATURE
            stream.seek(0)
            return (_load_zip if is_zip else _load_stream)(stream, file)
        except Exception as error:  # Of a garbled file, pickle tells by errors of many classes.
            if isinstance(error, OSError) and error.filename:
                raise
            raise folder.Damaged(file, f"is truncated or corrupt ({error!s:.100})") from error


def loads(data: bytes, what: str) -> Any:
    return load(cast(Path, _InMemory(what, data)))


def _load_zip(stream: BinaryIO, file: Path) -> Any:
    members = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(stream).infolist()}

    def seek(name: str, least: int = 0) -> int:
        stream.seek((member := members[name]).header_offset)
        signature, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        is_stored = signature == _ZIP_SIGNATURE and member.compress_type == zipfile.ZIP_STORED
        if not is_stored or member.file_size < least:
            raise ValueError(f"its {name} is not as torch writes it")
        return stream.seek(sum(lengths), os.SEEK_CUR)

    seek("data.pkl")
    unpickler = _Unpickler(io.BytesIO(stream.read(members["data.pkl"].file_size)), file)
    value = unpickler.load()
    for key, storage in unpickler.storages.items():
        unpickler.offsets[key] = seek(f"data/{key}", storage.nbytes) if storage.nbytes else 0
    return value


def _load_stream(stream: BinaryIO, file: Path) -> Any:
    """Three pickles of a header, the value, the keys of its storages, and then each of those after
    eight bytes of length."""
    header = [_Unpickler(stream, file).load() for _ in range(3)]
    if header[0] != torch.serialization.MAGIC_NUMBER:
        raise ValueError("torch has not written it")
    value = (unpickler := _Unpickler(stream, file)).load()
    keys, end = _Unpickler(stream, file).load(), stream.tell()
    for key in keys:
        unpickler.offsets[key] = end + 8
        end += 8 + unpickler.storages[key].nbytes
    if end > stream.seek(0, os.SEEK_END) or len(unpickler.offsets) < len(unpickler.storages):
        raise ValueError("its tensors are cut short")
    return value


class Unread:
    """Stands for an object whose class is not allowed. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<unread {self._name}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries look for such names on anything.
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(f"The checkpoint {explain_unread([self._name])}")

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __len__ = _refuse  # type: ignore[assignment]
    __hash__ = object.__hash__


def explain_unread(names: Iterable[str]) -> str:
    return (
        f"holds a {', a '.join(sorted(names)):.300}, which only running its code could restore. If "
        "you trust its source, allow that with torch.serialization.add_safe_globals."
    )


def revive(value: Any, unread: set[str]) -> Any:
    """A copy with real tensors and objects. Adds the globals that are not allowed to `unread`."""
    allowed: dict[str, Any] = {}
    made: dict[int, Any] = {}
    # Each is filled last, or a `__setstate__` that finds one among its attributes could call it.
    partials: list[tuple[Any, Any]] = []

    def maker_of(call: Any) -> Any:
        if not allowed:
            allowed.update(_MAKERS | serialize.allowed_globals())
        return allowed.get(call.name)

    def leave(name: str) -> Unread:
        unread.add(name)
        return Unread(name)

    def copy(each: Any) -> Any:
        if id(each) not in made:
            made[id(each)] = make(each)
        return made[id(each)]

    def make(each: Any) -> Any:
        if isinstance(each, StoredTensor):
            whole, trains = each.whole(), each.requires_grad
            return whole if trains is None else torch.nn.Parameter(whole, trains)
        if isinstance(each, Call):
            return call(each)
        if isinstance(each, type) and issubclass(each, Call):
            found = imported(each.name)
            return maker_of(each) or (found if _may_be_named(found) else leave(each.name))
        if type(each) in (tuple, set, frozenset):
            return type(each)(map(copy, each))
        if isinstance(each, list):
            new = made[id(each)] = []  # It may hold itself.
            new.extend(map(copy, each))
            return new
        if isinstance(each, dict):
            mapping = made[id(each)] = type(each)()
            mapping.update((copy(key), copy(item)) for key, item in dict.items(each))
            return mapping
        return leave("torch.Storage") if isinstance(each, _Storage) else each

    def call(each: Call) -> Any:
        try:
            if (maker := maker_of(each)) is None:
                return without_code(each)
            if maker is functools.partial:
                state, new = copy(each.state), functools.partial(Unread(each.name))
                _set_state(functools.partial(Unread), state)  # It raises if that is not valid.
                partials.append((new, state))
                return new
            arguments = copy(each.arguments)
            new = maker(*arguments) if each.is_called else maker.__new__(maker, *arguments)
            if each.state is not None and type(new) not in allowed.values():
                return leave(type(new).__name__)  # Such as NumPy's type for arrays of objects.
            made[id(each)] = new
            for element in each.elements:
                new.append(copy(element))
            for key, item in each.items:
                new[copy(key)] = copy(item)
            if each.state is not None:
                _set_state(new, copy(each.state))
        except (OSError, folder.Damaged):
            raise
        except Exception:  # A part of it may be unread, or its class may have changed.
            return leave(each.name)
        return new

    def without_code(each: Call) -> Any:
        """No constructor is called, since the file would choose its arguments."""
        if each.name == "builtins.getattr":  # Early releases of Python 3.11 pickle an enum so.
            owner, name = copy(each.arguments)
            return owner[name] if isinstance(owner, enum.EnumMeta) else leave(each.name)
        if not _is_data(kind := imported(each.name)):
            return leave(each.name)
        if issubclass(kind, enum.Enum):
            (member,) = (member for member in kind if (member.value,) == copy(each.arguments))
            return member
        if each.is_called and kind.__reduce__ not in _DICT_REDUCERS:
            return leave(each.name)
        base: Any = next(filter(kind.__mro__.__contains__, _BASES))
        arguments = copy(each.arguments)
        new = made[id(each)] = base.__new__(kind, *[arguments] * (base is tuple))
        if base is not tuple:
            base.__init__(new, *arguments)
        for key, item in each.items:
            base.__setitem__(new, copy(key), copy(item))
        if each.state is not None:
            _set_state(new, copy(each.state))
        return new

    revived = copy(value)
    for new, state in partials:
        new.__setstate__(state)
    return revived


def imported(name: str) -> Any:
    """None unless the process has it already: an import runs code too."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _is_from(value: Any, places: tuple[str, ...]) -> bool:
    return f"{getattr(value, '__module__', '')}.".startswith(places)


def _is_data(kind: Any) -> bool:
    """Whether it is an enum, or a class whose objects can be made by filling them."""
    if not isinstance(kind, type):
        return False
    setter = getattr(kind, "__setstate__", None)
    if hasattr(kind, "__del__") or (setter and not _is_from(setter, _ONLY_SET_STATE)):
        return False
    if issubclass(kind, tuple | enum.Enum):
        return issubclass(kind, enum.Enum) or hasattr(kind, "_fields")
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, dict)
    return is_record or _is_from(kind, _SCRIPT + _ONLY_SET_STATE)


def _may_be_named(found: Any) -> bool:
    """Whether a class or function may be a value, such as an activation. It is not called."""
    is_hint = any(found is hint for hint in _HINTS)
    return is_hint or _is_data(found) or _is_from(found, _OF_SETTINGS)


def _set_state(target: Any, state: Any) -> None:
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        if not inspect.ismemberdescriptor(slot := getattr(type(target), name)):
            raise TypeError(f"{name} is not a slot")
        slot.__set__(target, value)


def revive_all(value: Any, what: str) -> Any:
    """For what is of no use in part."""
    unread: set[str] = set()
    revived = revive(value, unread)
    if unread:
        raise Error(f"The checkpoint's {what} {explain_unread(unread)}")
    return revived
