"""A generation's files, written by `torch.distributed.checkpoint` (DCP).

DCP's own `save` runs collectives of pickles on a process group, and unpickles freely. So its file
writer is driven from here, by each rank for itself.
"""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from bucketred._checkpoint import folder
from bucketred._checkpoint.index import strides_of
from bucketred._checkpoint.items import Item, Slice, packed
from bucketred._compat import checkpoint as compat
from bucketred._errors import Error


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[md.ChunkStorageMetadata]:
    """Cuts a row-major range into the rectangles that DCP describes slices by, in order."""
    if not shape:
        yield md.ChunkStorageMetadata(torch.Size(), torch.Size())
        return
    strides = strides_of(shape)
    while start < stop:
        offsets = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(
            d for d, step in enumerate(strides) if start % step == 0 and step <= stop - start
        )
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        sizes = [1] * dim + [count, *shape[dim + 1 :]]
        yield md.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        start += count * strides[dim]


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
        part = _read_part(file)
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


def _read_part(file: Path) -> md.Metadata:
    """One that a rank of this save has just written."""
    with file.open("rb") as stream:
        try:
            index = _IndexUnpickler(stream).load()
        except Exception as error:
            raise folder.Damaged(file, f"is not an index ({error})") from error
    if not isinstance(index, md.Metadata):
        raise folder.Damaged(file, "is not an index")
    return index
