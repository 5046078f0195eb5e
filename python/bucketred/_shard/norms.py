"""Norms of sharded gradients: each rank's term, and their total."""

import math
from collections.abc import Sequence

import torch

from bucketred import _C
from bucketred._compat import optimizers as compat


def of_slices(shards: Sequence[_C.Shard], order: float) -> list[float]:
    """Of each slice as it is stored. None of them may be empty."""
    if order != 2:
        return _norms([shard.gradient() for shard in shards], order)
    return [math.sqrt(each) for each in _squares_of(shards)]


def _squares_of(shards: Sequence[_C.Shard]) -> list[float]:
    """One pass serves the norm and the check for overflow: a shard keeps its result."""
    unknown = [shard for shard in shards if shard.squares is None]
    sums = _sums_of_squares([shard.gradient() for shard in unknown])
    for shard, squares in zip(unknown, sums, strict=True):
        shard.squares = squares
    return [shard.squares or 0.0 for shard in shards]


def _sums_of_squares(tensors: list[torch.Tensor]) -> list[float]:
    """On a CPU, torch's own norm loses digits as a tensor grows."""
    on_host = iter(_C.sums_of_squares([each.contiguous() for each in tensors if each.is_cpu]))
    on_device = (norm * norm for norm in _norms([each for each in tensors if not each.is_cpu], 2))
    return [next(on_host) if each.is_cpu else next(on_device) for each in tensors]


def term_of(shards: Sequence[_C.Shard], order: float = 2) -> float:
    """The sum of the elements' sizes to the power of `order`, or the largest for infinity."""
    shards = [shard for shard in shards if shard.start < shard.stop]
    if order == 2:
        by_shard = zip(shards, _squares_of(shards), strict=True)
        return sum(squares * shard.factor * shard.factor for shard, squares in by_shard)
    factors = torch.tensor([abs(shard.factor) for shard in shards], dtype=torch.float64)
    sizes = torch.tensor(of_slices(shards, order), dtype=torch.float64) * factors
    return total_of(sizes.tolist(), order) if order == math.inf else sizes.pow(order).sum().item()


def total_of(terms: Sequence[float], order: float = 2) -> float:
    if order != math.inf:
        return float(sum(terms) ** (1 / order))
    return math.nan if any(map(math.isnan, terms)) else max(terms, default=0.0)


def norm_of_whole(gradients: list[torch.Tensor]) -> float:
    """In fp32 at least, as 16 bits would round it or overflow."""
    return math.sqrt(sum(_sums_of_squares(gradients)))


def _norms(slices: list[torch.Tensor], order: float) -> list[float]:
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for number, each in enumerate(slices):
        kinds.setdefault((each.device, each.dtype), []).append(number)
    norms: dict[int, float] = {}
    for (_, dtype), numbers in kinds.items():
        wide = torch.promote_types(dtype, torch.float32)
        found = compat.foreach_norm([slices[number] for number in numbers], order, wide)
        norms.update(zip(numbers, torch.stack(found).tolist(), strict=True))
    return [norms[number] for number in range(len(slices))]
