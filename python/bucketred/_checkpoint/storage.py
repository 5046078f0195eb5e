"""Writes a generation's files, in the format of `torch.distributed.checkpoint` (DCP).

DCP's own `save` runs collectives of pickles on a process group, and unpickles freely. Here each
rank writes its data and a JSON list of its chunks, and rank 0 turns the lists into DCP's index.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.storage import WriteResult

from bucketred._checkpoint import folder
from bucketred._checkpoint.index import strides_of
from bucketred._checkpoint.items import Item, TensorSlice, packed
from bucketred._compat import checkpoint as compat
from bucketred._errors import Error


def _chunks(item: torch.Tensor | TensorSlice) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Cuts a slice into the rectangles that DCP describes slices by, each with its offsets."""
    if isinstance(item, torch.Tensor):
        yield [0] * item.dim(), item
        return
    flat, start, shape = item
    if not shape:
        yield [], flat.view(())
        return
    strides = strides_of(shape)
    while left := len(flat):
        offsets = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= left)
        count = min(left // strides[dim], shape[dim] - offsets[dim])
        numel = count * strides[dim]
        yield offsets, flat[:numel].view([1] * dim + [count, *shape[dim + 1 :]])
        flat, start = flat[numel:], start + numel


def _write_item(stream: BinaryIO, item: Item) -> Iterator[dict[str, Any]]:
    """Yields a row of the rank's list for each chunk."""
    if isinstance(item, bytes):
        yield {"at": stream.tell(), "length": stream.write(item)}
        return
    for offsets, chunk in _chunks(item):
        row = {"dtype": str(chunk.dtype), "shape": item.shape, "sizes": chunk.shape}
        at = stream.tell()
        torch.save(packed(chunk), stream)
        yield {**row, "offsets": offsets, "at": at, "length": stream.tell() - at}


def write_share(data: Path, items: Mapping[str, Item], rank: int) -> folder.Files:
    """Writes this rank's data, and its list for `write_index` to find."""
    name = f"__{rank}_0.distcp"
    with (data / name).open("wb") as stream:
        rows = {key: list(_write_item(stream, item)) for key, item in items.items()}
    (data / f"__{rank}.index").write_text(json.dumps([name, rows]))
    return _seal(data / name)


def write_index(data: Path, size: int, aliases: Mapping[str, str]) -> folder.Files:
    """Joins the ranks' lists. An alias becomes a second key for the same bytes."""
    chunks: dict[str, list[tuple[str, Any]]] = {}
    for file in (data / f"__{rank}.index" for rank in range(size)):
        try:
            name, rows = json.loads(file.read_bytes())
        except ValueError as error:
            raise folder.Damaged(file, f"is not an index ({error})") from error
        for key in rows:
            chunks.setdefault(key, []).extend((name, row) for row in rows[key])
        file.unlink()
    entries, results = {}, []
    for key, found in (chunks | {alias: chunks[key] for alias, key in aliases.items()}).items():
        entries[key] = _entry(key, [row for _, row in found])
        for name, row in found:
            info = compat.storage_info(name, row["at"], row["length"])
            index = md.MetadataIndex(key, row.get("offsets"))
            results.append(WriteResult(index, info.length, info))
    nesting = {key: tuple(key.split(".", 1)) for key in entries}
    # DCP would sync before it has flushed.
    _Writer(data, sync_files=False).finish(md.Metadata(entries, planner_data=nesting), [results])
    return _seal(data / folder.INDEX)


def _entry(key: str, rows: list[Any]) -> md.STORAGE_TYPES:
    if "dtype" not in rows[0]:
        return md.BytesStorageMetadata()
    dtype, shape = getattr(torch, rows[0]["dtype"].removeprefix("torch.")), rows[0]["shape"]
    if sum(math.prod(row["sizes"]) for row in rows) != math.prod(shape):
        raise Error(
            f"The ranks' slices of {key} do not make up the tensor. Call optimizer.step() "
            "equally often on every rank."
        )
    boxes = [
        md.ChunkStorageMetadata(torch.Size(r["offsets"]), torch.Size(r["sizes"])) for r in rows
    ]
    return md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(shape), boxes)


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """DCP would pickle the path, whose class moves between versions of Python."""


def _seal(file: Path) -> folder.Files:
    folder.sync(file)
    return {file.name: folder.measure(file)}
