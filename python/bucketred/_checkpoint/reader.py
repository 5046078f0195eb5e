"""Reads a generation. Each item in its files is what `torch.save` writes."""

import io
import re
import zipfile
from collections.abc import Callable, Collection, Sequence
from typing import Any, BinaryIO

import torch

from bucketred._checkpoint import folder, schema
from bucketred._checkpoint.index import ByteRange, Chunk, Index, TensorEntry
from bucketred._checkpoint.items import is_dense
from bucketred._checkpoint.source import Source
from bucketred._util import serialize

_OF_A_RANK = re.compile(r"rank\d+\.(.*)", re.DOTALL)


class Reader(Source):
    """A verified generation as one rank sees it.

    `members` are the numbers by which the job knows its ranks, and `rank` is an index into them.
    `own_streams` are the default generators that the job seeds differently on each rank.
    """

    def __init__(
        self,
        manifest: folder.Manifest,
        rank: int = 0,
        members: Sequence[int] = (0,),
        own_streams: Collection[str] = (),
    ) -> None:
        self._data, self._index, self._rank = manifest.data, Index(manifest), 0
        self.differing = {found[1] for found in map(_OF_A_RANK.match, self._index.keys) if found}
        self.contents = self.record(schema.CONTENTS, schema.is_contents)
        self.is_resized = self.contents["ranks"] != len(members)
        self._own_streams = own_streams
        stored = _stored_rank(self.contents, members, members[rank])
        self._rank, self._new_member = stored or 0, members[rank] if stored is None else None
        if self._rank and not self.is_resized:
            self.contents = self.record(schema.CONTENTS, schema.is_contents)

    def __contains__(self, key: str) -> bool:
        return self._own(key) in self._index.keys

    def form(self, key: str) -> torch.Tensor | None:
        entry = self._index[self._own(key)]
        if isinstance(entry, ByteRange):
            return None
        return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

    def bytes_in(self, key: str) -> int:
        entry = self._index[self._own(key)]
        return entry.length if isinstance(entry, ByteRange) else 0

    def value(self, key: str) -> Any:
        entry = self._index[self._own(key)]
        if isinstance(entry, ByteRange):
            return self._read(key, entry, lambda stream: serialize.decode(stream.read(), key))
        return self.whole(key, torch.Size(entry.shape))

    def record(self, key: str, has_form: schema.Form) -> dict[str, Any]:
        record: dict[str, Any] = self.value(key)
        if not has_form(record):
            raise folder.Damaged(self._data, f"has a record {key:.200} that no save has written")
        return record

    def elements(self, key: str, shape: torch.Size, start: int, stop: int) -> torch.Tensor:
        entry = self._index[self._own(key)]
        if not isinstance(entry, TensorEntry) or entry.shape != shape:
            raise folder.Damaged(self._data, f"has no {key:.200} of shape {list(shape)}")
        flat = torch.empty(stop - start, dtype=entry.dtype, device="cpu")
        for chunk in entry.chunks:
            if (low := max(start, chunk.start)) < (high := min(stop, chunk.stop)):
                wanted = slice(low - chunk.start, high - chunk.start)
                flat[low - start : high - start] = self._chunk(key, chunk, entry.dtype)[wanted]
        return flat

    def _chunk(self, key: str, chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = self._read(key, chunk.where, _load_tensor)
        is_plain = is_dense(tensor) and tensor.is_cpu and not tensor.is_nested
        if not is_plain or (tensor.shape, tensor.dtype) != (chunk.shape, dtype):
            file = self._data / chunk.where.file
            raise folder.Damaged(file, f"does not have the {key:.200} that the index describes")
        return tensor.detach().reshape(-1)

    def _own(self, key: str) -> str:
        own = schema.rank_key(self._rank, key)
        return own if own in self._index.keys else key

    def _read(self, key: str, where: ByteRange, load: Callable[[Any], Any]) -> Any:
        file = self._data / where.file
        with file.open("rb") as stream:
            if not _is_stored_archive(_Window(stream, where)):
                raise folder.Damaged(file, f"has no {key:.200} where the index says")
            return load(_Window(stream, where))


def _stored_rank(contents: dict[str, Any], members: Sequence[int], member: int) -> int | None:
    """Whose items a member reads. Members that stored none share out those that are left over."""
    stored = contents.get("members", range(contents["ranks"]))
    if member in stored:
        return int(stored.index(member))
    present, known = set(members), stored if isinstance(stored, range) else set(stored)
    left_over = (rank for rank, each in enumerate(stored) if each not in present)
    return dict(zip((m for m in members if m not in known), left_over, strict=False)).get(member)


class _Window(io.RawIOBase):
    """One item, as a file of its own."""

    def __init__(self, stream: BinaryIO, where: ByteRange) -> None:
        self._stream: Any = stream
        self._start, self.length, self._at = where.offset, where.length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = min(max(0, (0, self._at, self.length)[whence] + offset), self.length)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = self.length - self._at
        self._stream.seek(self._start + self._at)
        data: bytes = self._stream.read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        self._stream.seek(self._start + self._at)
        count: int = self._stream.readinto(memoryview(buffer)[: self.length - self._at])
        self._at += count
        return count


def _is_stored_archive(window: _Window) -> bool:
    """Torch would allocate whatever a compressed member claims, or one of its older format."""
    try:
        if window.read(4) != b"PK\x03\x04":
            return False
        members = zipfile.ZipFile(window).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False
    is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    return is_stored and sum(member.file_size for member in members) <= window.length


def _load_tensor(stream: Any) -> Any:
    """None if it is garbled, of which torch tells by errors of many classes."""
    try:
        return torch.load(stream, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, OSError | MemoryError) or "allocate memory" in str(error):
            raise
        return None
