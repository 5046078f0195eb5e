"""A generation's index, which says where the bytes of each key are. Nothing is taken on trust."""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from bucketred._checkpoint import folder, limits

T = TypeVar("T")
_LONGEST_GLOBAL = 256


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """A global by its dotted name, or what a call of that global would have made."""

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None


class ByteRange(NamedTuple):
    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    start: int  # In row-major order.
    stop: int
    shape: tuple[int, ...]
    where: ByteRange


class TensorEntry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: list[Chunk]  # They hold each element once.


def strides_of(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    return strides


class Index:
    """An entry is checked when it is first asked for. No tensor is larger than the files."""

    def __init__(self, manifest: folder.Manifest) -> None:
        self._file, self._manifest = manifest.data / folder.INDEX, manifest
        self._bytes = sum(file["bytes"] for file in manifest.files.values())
        self._checked: dict[str, TensorEntry | ByteRange] = {}
        self._ranges: dict[tuple[str, tuple[int, ...] | None], ByteRange] = {}
        try:
            fields = _fields(_unpickle(self._file.read_bytes()), "Metadata")
            self._entries: dict[str, Any] = _typed(fields.get("state_dict_metadata"), dict)
            self.keys = {_typed(key, str) for key in self._entries}
            for lookup, where in _typed(fields.get("storage_data"), dict).items():
                self._add_range(_fields(lookup, "MetadataIndex"), _fields(where, "_StorageInfo"))
        except ValueError as error:
            raise folder.Damaged(self._file, f"is not an index ({error})") from None

    def __getitem__(self, key: str) -> TensorEntry | ByteRange:
        """A `ByteRange` is that of an object other than a tensor."""
        if key not in self._entries:
            raise folder.Damaged(self._file, f"lacks {key:.200}")
        if key not in self._checked:
            try:
                self._checked[key] = self._entry(key, self._entries[key])
            except ValueError as error:
                raise folder.Damaged(self._file, f"is wrong about {key:.200} ({error})") from None
        return self._checked[key]

    def _add_range(self, lookup: dict[str, Any], fields: dict[str, Any]) -> None:
        key = _typed(lookup.get("fqn"), str)
        offsets = None if lookup.get("offset") is None else _sizes(lookup["offset"])
        file = _typed(fields.get("relative_path"), str)
        if file not in self._manifest.files:
            raise folder.Damaged(self._manifest.data.parent / folder.MANIFEST, "leaves out a file")
        offset, length = _typed(fields.get("offset"), int), _typed(fields.get("length"), int)
        if not 0 <= offset <= offset + length <= self._manifest.files[file]["bytes"]:
            raise ValueError(f"it points beyond the end of {file}")
        self._ranges[key, offsets] = ByteRange(file, offset, length)

    def _range_of(self, key: str, offsets: tuple[int, ...] | None) -> ByteRange:
        if (key, offsets) not in self._ranges:
            raise ValueError("some of it is in no file")
        return self._ranges[key, offsets]

    def _entry(self, key: str, node: Any) -> TensorEntry | ByteRange:
        if _typed(node, Global).name.endswith(".BytesStorageMetadata"):
            return self._range_of(key, None)
        fields = _fields(node, "TensorStorageMetadata")
        properties = _named(fields.get("properties"), "TensorProperties")
        name = _typed(_first(properties.state), Global).name
        if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
            raise ValueError(f"this torch has no dtype {name}")
        shape = _sizes(fields.get("size"))
        if math.prod(size or 1 for size in shape) > limits.ELEMENTS:
            raise ValueError(f"it has more than {limits.ELEMENTS} elements, which is the limit")
        if math.prod(shape) * dtype.itemsize > self._bytes:
            raise ValueError("it is larger than all files together")
        boxes = (_fields(box, "ChunkStorageMetadata") for box in _typed(fields.get("chunks"), list))
        chunks = sorted(self._chunk(key, box, shape) for box in boxes)
        if [0, *(chunk.stop for chunk in chunks)] != [*(c.start for c in chunks), math.prod(shape)]:
            raise ValueError("its chunks do not make up the tensor")
        return TensorEntry(dtype, shape, chunks)

    def _chunk(self, key: str, box: dict[str, Any], shape: tuple[int, ...]) -> Chunk:
        offsets, sizes = _sizes(box.get("offsets")), _sizes(box.get("sizes"))
        first = next((dim for dim, size in enumerate(sizes) if size != 1), len(sizes))
        if not (
            len(offsets) == len(sizes) == len(shape)
            and sizes[first + 1 :] == shape[first + 1 :]
            and all(at + size <= end for at, size, end in zip(offsets, sizes, shape, strict=True))
        ):
            raise ValueError("a chunk is not a run of its elements")
        start = sum(at * stride for at, stride in zip(offsets, strides_of(shape), strict=True))
        return Chunk(start, start + math.prod(sizes), sizes, self._range_of(key, offsets))


def _typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"it has a {type(value).__name__} in the place of a {kind.__name__}")
    return value


def _named(value: Any, name: str) -> Global:
    """Its module does not matter, since nothing is imported."""
    if (node := _typed(value, Global)).name.rpartition(".")[2] != name:
        raise ValueError(f"it refers to {node.name} in the place of {name}")
    return node


def _fields(value: Any, name: str) -> dict[str, Any]:
    return _typed(_named(value, name).state, dict)


def _first(values: Any) -> Any:
    return next(iter(_typed(values, tuple)), None)


def _sizes(value: Any) -> tuple[int, ...]:
    sizes: tuple[int, ...] = _typed(_first(_named(value, "Size").arguments), tuple)
    if len(sizes) > limits.DIMENSIONS:
        raise ValueError(f"it has more than {limits.DIMENSIONS} dimensions, which is the limit")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise ValueError("it has a size that no tensor can have")
    return sizes


def _unpickle(data: bytes) -> Any:
    """Reads what protocols 4 and 5 write of plain data, in time and memory that are linear in its
    length. Anything else is a ValueError.

    Even with its classes restricted, `pickle` lets a few bytes ask for gigabytes, hash a tuple that
    is nested until the stack overflows, or set attributes of those classes. Here nothing is looked
    up or called, and only strings are hashed.
    """
    take = io.BytesIO(data).read  # After a read beyond the end, the next code is missing.
    stacks: list[list[Any]] = [[]]  # A mark begins another.
    memo: list[Any] = []

    def number(count: int, signed: bool = False) -> int:
        return int.from_bytes(take(count), "little", signed=signed)

    def push(value: Any) -> None:
        stacks[-1].append(value)

    def pop(count: int) -> list[Any]:
        _require(len(stack := stacks[-1]) >= count)
        values, stack[-count:] = stack[-count:], []
        return values

    def top(kind: type) -> Any:
        _require(type(value := stacks[-1][-1]) is kind)
        return value

    def append(values: list[Any]) -> None:
        top(list).extend(values)

    def set_items(values: list[Any]) -> None:
        _require(all(type(key) in (str, Global) for key in values[::2]))
        top(dict).update(zip(values[::2], values[1::2], strict=True))

    def refer(module: Any, name: Any) -> None:
        _require(type(module) is type(name) is str and len(module) + len(name) < _LONGEST_GLOBAL)
        push(Global(f"{module}.{name}"))

    def call(maker: Any, arguments: Any) -> None:
        _require(type(maker) is Global and type(arguments) is tuple)
        push(Global(maker.name, arguments))

    def build(state: Any) -> None:
        top(Global).state = state

    actions: dict[bytes, Callable[[], object]] = {
        pickle.PROTO: lambda: take(1),
        pickle.FRAME: lambda: take(8),
        pickle.MARK: lambda: stacks.append([]),
        pickle.MEMOIZE: lambda: memo.append(stacks[-1][-1]),
        pickle.BINGET: lambda: push(memo[number(1)]),
        pickle.LONG_BINGET: lambda: push(memo[number(4)]),
        pickle.NONE: lambda: push(None),
        pickle.NEWTRUE: lambda: push(True),
        pickle.NEWFALSE: lambda: push(False),
        pickle.BININT1: lambda: push(number(1)),
        pickle.BININT2: lambda: push(number(2)),
        pickle.BININT: lambda: push(number(4, signed=True)),
        pickle.LONG1: lambda: push(number(number(1), signed=True)),
        pickle.SHORT_BINUNICODE: lambda: push(take(number(1)).decode(errors="surrogatepass")),
        pickle.BINUNICODE: lambda: push(take(number(4)).decode(errors="surrogatepass")),
        pickle.EMPTY_TUPLE: lambda: push(()),
        pickle.TUPLE1: lambda: push(tuple(pop(1))),
        pickle.TUPLE2: lambda: push(tuple(pop(2))),
        pickle.TUPLE3: lambda: push(tuple(pop(3))),
        pickle.TUPLE: lambda: push(tuple(stacks.pop())),
        pickle.EMPTY_LIST: lambda: push([]),
        pickle.APPEND: lambda: append(pop(1)),
        pickle.APPENDS: lambda: append(stacks.pop()),
        pickle.EMPTY_DICT: lambda: push({}),
        pickle.SETITEM: lambda: set_items(pop(2)),
        pickle.SETITEMS: lambda: set_items(stacks.pop()),
        pickle.STACK_GLOBAL: lambda: refer(*pop(2)),
        pickle.REDUCE: lambda: call(*pop(2)),
        pickle.NEWOBJ: lambda: call(*pop(2)),
        pickle.BUILD: lambda: build(stacks[-1].pop()),
    }
    try:
        while (code := take(1)) != pickle.STOP:
            actions[code]()
        return stacks[-1].pop()
    except (IndexError, KeyError):
        raise ValueError("it is cut short or garbled") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it is garbled")
