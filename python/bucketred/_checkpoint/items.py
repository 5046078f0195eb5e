"""What one rank has to save, by key, and which rank writes what."""

import hashlib
import heapq
import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from bucketred._checkpoint.ranks import Ranks
from bucketred._checkpoint.schema import rank_key
from bucketred._util import serialize

_SUMS = 251  # A prime, so that adjacent elements of a row or a column are in different sums.


class TensorSlice(NamedTuple):
    """Elements of a tensor of this shape, from `start` on in row-major order."""

    flat: torch.Tensor
    start: int
    shape: torch.Size


Item = torch.Tensor | TensorSlice | bytes


def is_dense(value: Any) -> bool:
    """Whether shape, dtype and elements are all there is to the value."""
    if not isinstance(value, torch.Tensor):
        return False
    is_plain = type(value) in (torch.Tensor, nn.Parameter) or type(value.data) is torch.Tensor
    return is_plain and value.layout == torch.strided and not value.is_quantized


@dataclass
class Items:
    sharded: dict[str, Item] = field(default_factory=dict)  # No other rank has these.
    differing: set[str] = field(default_factory=set)  # Where `share_of` found the ranks to differ.
    _whole: dict[str, torch.Tensor | bytes] = field(default_factory=dict)
    _digests: dict[str, str] = field(default_factory=dict)  # Equal on ranks whose items are equal.

    def add(self, key: str, value: Any, what: str, *, is_replica: bool = False) -> None:
        """A value that every rank has. A replica is large and nearly always equal on all, so sums
        are enough to tell where it is not, as after `join()` or under post-local SGD."""
        if not is_dense(value):
            self.add_object(key, value, what)
            return
        tensor = self._whole[key] = value.detach()
        digest = _digest_of_sums(tensor) if is_replica else _digest_of(tensor)
        self._digests[key] = f"{tensor.dtype} {list(tensor.shape)} {digest}"

    def add_object(self, key: str, value: Any, what: str) -> None:
        data = self._whole[key] = serialize.encode(value, what)
        self._digests[key] = hashlib.sha256(data).hexdigest()

    def share_of(self, ranks: Ranks) -> dict[str, Item]:
        """Collective. Ranks divide what all have alike, and each adds what it has differently."""
        first = ranks.from_first(lambda: self._digests)
        unlike = [key for key, digest in first.items() if self._digests.get(key) != digest]
        differing = self.differing = {key for keys in ranks.gather(lambda: unlike) for key in keys}
        share = dict(self.sharded)
        for key, item in self._whole.items():
            if self._digests[key] != first.get(key):
                share[rank_key(ranks.rank, key)] = item
            elif key in differing and ranks.rank == 0:
                share[key] = item

        loads = [(0, rank) for rank in range(ranks.size)]
        alike = {key: self._whole[key] for key in first if key not in differing}
        sizes = {key: len(v) if isinstance(v, bytes) else v.nbytes for key, v in alike.items()}
        for key in sorted(sizes, key=lambda key: -sizes[key]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + sizes[key], rank))
            if rank == ranks.rank:
                share[key] = alike[key]
        return share


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """On the host, row-major, and filling its storage, all of which `torch.save` would write.

    It is no copy if the tensor is a contiguous part of host memory.
    """
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    start = int(tensor.storage_offset()) * tensor.element_size()
    window = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(window).view(tensor.shape)


def _digest_of_sums(tensor: torch.Tensor) -> int:
    """Of its bits. In a single sum, the small gaps between 16-bit replicas would often cancel."""
    tensor = tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    word = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.element_size()]
    words = real.view(word).reshape(-1)
    for width in (256 * _SUMS, _SUMS):  # Torch is slow to add many short rows.
        if whole := len(words) - len(words) % width:
            sums = words[:whole].view(-1, width).sum(0, dtype=word)  # A wider type takes a copy.
            words = torch.cat([sums, words[whole:]])
    return zlib.crc32(repr(words.tolist()).encode())


def _digest_of(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256()
    stream: Any = SimpleNamespace(write=digest.update, flush=lambda: None)
    torch.save(packed(tensor), stream)
    return digest.hexdigest()
