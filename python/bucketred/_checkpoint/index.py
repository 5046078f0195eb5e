"""A generation's index, which says where the bytes of each key are. Nothing is taken on trust."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from bucketred._checkpoint import folder, limits, plain_pickle
from bucketred._checkpoint.plain_pickle import Global

T = TypeVar("T")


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
            fields = _fields(plain_pickle.parse(self._file.read_bytes()), "Metadata")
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
