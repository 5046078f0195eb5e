"""A generation's files, written and read by `torch.distributed.checkpoint` (DCP).

DCP's own `save` and `load` run collectives of pickles on a process group, and unpickle freely. So
its file writer and reader are driven from here, by each rank for itself.
"""

import io
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import LoadItemType, TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from bucketred._checkpoint import compat, folder, objects
from bucketred._checkpoint.items import CONTENTS, Item, Slice, packed, rank_key
from bucketred._errors import Error

_SHARED = "All ranks must pass the same path, on a file system that they share."


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[md.ChunkStorageMetadata]:
    """Cuts a row-major range into the rectangles that DCP describes slices by, in order."""
    if not shape:
        yield md.ChunkStorageMetadata(torch.Size(), torch.Size())
        return
    strides = _strides(shape)
    while start < stop:
        offsets = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(
            d for d, step in enumerate(strides) if start % step == 0 and step <= stop - start
        )
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        sizes = [1] * dim + [count, *shape[dim + 1 :]]
        yield md.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        start += count * strides[dim]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _chunks(item: torch.Tensor | Slice) -> Iterator[tuple[md.ChunkStorageMetadata, torch.Tensor]]:
    if isinstance(item, torch.Tensor):
        yield md.ChunkStorageMetadata(torch.Size([0] * item.dim()), item.shape), item
        return
    boxes = list(_boxes(item.shape, item.start, item.start + item.flat.numel()))
    for box, flat in zip(boxes, item.flat.split([b.sizes.numel() for b in boxes]), strict=True):
        yield box, flat.view(box.sizes)


class _Source(dcp.DefaultSavePlanner):
    """Hands the writer one rank's items."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self.entries: dict[str, Any] = {}
        self.writes: list[dcp.WriteItem] = []
        self._values: dict[md.MetadataIndex, torch.Tensor | bytes] = {}
        for key, item in items.items():
            if isinstance(item, bytes):
                self.entries[key] = md.BytesStorageMetadata()
                self._add(dcp.WriteItem(md.MetadataIndex(key), WriteItemType.BYTE_IO), item)
                continue
            properties = md.TensorProperties((item.flat if isinstance(item, Slice) else item).dtype)
            entry = self.entries[key] = md.TensorStorageMetadata(properties, item.shape, [])
            for box, tensor in _chunks(item):
                entry.chunks.append(box)
                index = md.MetadataIndex(key, box.offsets)
                data = TensorWriteData(box, properties, item.shape)
                self._add(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data), tensor)

    def _add(self, write: dcp.WriteItem, value: torch.Tensor | bytes) -> None:
        self.writes.append(write)
        self._values[write.index] = value

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        value = self._values[write_item.index]
        return io.BytesIO(value) if isinstance(value, bytes) else packed(value)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, data: Path) -> None:
        # It would sync before it has flushed, and copying ahead starts CUDA in a job on CPUs.
        super().__init__(data, sync_files=False, per_thread_copy_ahead=0)

    def storage_meta(self) -> None:
        """It would pickle the path, whose class moves between versions of Python."""


def write_share(data: Path, items: Mapping[str, Item], rank: int, size: int) -> folder.Files:
    """Writes this rank's data, and its part of the index for `write_index` to find."""
    if not data.is_dir():
        raise Error(f"Rank 0 has made {data.name}, and it is not in {data.parent}. {_SHARED}")
    source, writer, results = _Source(items), _Writer(data), []
    if source.writes:
        plan = writer.prepare_global_plan([dcp.SavePlan(source.writes)] * size)[rank]
        results = writer.write_data(plan, source).wait()
    places = {result.index: result.storage_data for result in results}
    part = md.Metadata(source.entries, storage_data=places)
    (data / f"__{rank}.index").write_bytes(pickle.dumps(part))
    return _seal(data, {place.relative_path for place in places.values()})


def write_index(data: Path, size: int, aliases: Mapping[str, str]) -> folder.Files:
    """Joins the ranks' parts. An alias becomes a second key for the same bytes."""
    entries: dict[str, Any] = {}
    places = {}
    for file in (data / f"__{rank}.index" for rank in range(size)):
        part = _read_index(file)
        places.update(part.storage_data)
        for key, entry in part.state_dict_metadata.items():
            if entries.setdefault(key, entry) is not entry:
                entries[key].chunks += getattr(entry, "chunks", [])
        file.unlink()
    for key, entry in entries.items():
        chunks = getattr(entry, "chunks", None)
        if chunks and sum(box.sizes.numel() for box in chunks) != entry.size.numel():
            raise Error(
                f"The ranks' slices of {key} do not make up the tensor. Call optimizer.step() "
                "equally often on every rank."
            )
    for alias, key in aliases.items():
        entries[alias] = entries[key]
        for offsets in [box.offsets for box in getattr(entries[key], "chunks", [])] or [None]:
            places[md.MetadataIndex(alias, offsets)] = places[md.MetadataIndex(key, offsets)]
    nesting = {key: tuple(key.split(".", 1)) for key in entries}
    results = [WriteResult(index, place.length, place) for index, place in places.items()]
    _Writer(data).finish(md.Metadata(entries, planner_data=nesting), [results])
    return _seal(data, {folder.INDEX})


def _seal(data: Path, names: set[str]) -> folder.Files:
    for name in names:
        folder.sync(data / name)
    return {name: folder.measure(data / name) for name in names}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (
            (module, name) in compat.INDEX_GLOBALS
            or (module == md.__name__ and name in md.__all__)
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _read_index(file: Path) -> md.Metadata:
    with file.open("rb") as stream:
        try:
            index = _IndexUnpickler(stream).load()
        except Exception as error:
            raise folder.Damaged(file, f"is not an index ({error})") from error
    if not isinstance(index, md.Metadata):
        raise folder.Damaged(file, "is not an index")
    return index


class _Target(dcp.DefaultLoadPlanner):
    """Takes one item from the reader."""

    def __init__(self, tensor: torch.Tensor | None = None) -> None:
        self._tensor, self.data = tensor, b""

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Any:
        return self._tensor

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.data = value.getvalue()


class Reader:
    """A verified generation as one rank sees it, which is as rank 0 under another world size."""

    def __init__(self, manifest: folder.Manifest, rank: int = 0, size: int = 1) -> None:
        index = _read_index(manifest.data / folder.INDEX)
        if any(place.relative_path not in manifest.files for place in index.storage_data.values()):
            raise folder.Damaged(manifest.data.parent / folder.MANIFEST, "leaves out a file")
        self._entries: dict[str, Any] = index.state_dict_metadata
        self._files = dcp.FileSystemReader(manifest.data)
        self._files.set_up_storage_reader(index, rank == 0)
        self._rank = 0
        self.contents: dict[str, Any] = self.value(CONTENTS)
        self.is_resized: bool = self.contents["ranks"] != size
        if rank and not self.is_resized:
            self._rank = rank
            self.contents = self.value(CONTENTS)

    def __contains__(self, key: str) -> bool:
        return self._own(key) in self._entries

    def differs_by_rank(self, key: str) -> bool:
        return any(rank_key(rank, key) in self._entries for rank in range(self.contents["ranks"]))

    def form(self, key: str) -> torch.Tensor | None:
        """A tensor with the item's shape and dtype and no elements, unless it is an object."""
        entry = self._entries[self._own(key)]
        if isinstance(entry, md.BytesStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def value(self, key: str) -> Any:
        if (form := self.form(key)) is not None:
            return self.elements(key, 0, form.numel()).view(form.shape)
        target = _Target()
        self._read(LoadItemType.BYTE_IO, md.MetadataIndex(self._own(key)), torch.Size(), target)
        return objects.decode(target.data, key)

    def elements(self, key: str, start: int, stop: int) -> torch.Tensor:
        """A row-major range of a tensor. Every stored chunk is such a range too."""
        key = self._own(key)
        entry = self._entries[key]
        flat = torch.empty(stop - start, dtype=entry.properties.dtype, device="cpu")
        strides = _strides(entry.size)
        for box in entry.chunks:
            first = sum(at * stride for at, stride in zip(box.offsets, strides, strict=True))
            count = box.sizes.numel()
            low, high = max(start, first), min(stop, first + count)
            if low >= high:
                continue
            wanted = flat[low - start : high - start]
            chunk = wanted if high - low == count else flat.new_empty(count)
            index = md.MetadataIndex(key, box.offsets)
            self._read(LoadItemType.TENSOR, index, box.sizes, _Target(chunk.view(box.sizes)))
            if chunk is not wanted:
                wanted.copy_(chunk[low - first : high - first])
        return flat

    def _own(self, key: str) -> str:
        own = rank_key(self._rank, key)
        return own if own in self._entries else key

    def _read(
        self, kind: LoadItemType, index: md.MetadataIndex, sizes: torch.Size, target: _Target
    ) -> None:
        origin = torch.Size([0] * len(sizes))
        read = dcp.ReadItem(kind, index, origin, index, origin, sizes)
        self._files.read_data(dcp.LoadPlan([read]), target).wait()
