"""Digests of tensors' bits, computed where the tensors lie.

A tensor is read in row-major order as words of at most 32 bits. Each run of words is summed modulo
2^64, every word times the key of its place. Keys are odd, so a change to one word always shows. Any
two differ in their lowest 21 bits, so an exchange of two words does too. Integer sums give the
same result in any order, and so on any device.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from bucketred import _compat

_RUN = 1 << 20
_WORDS = {1: torch.uint8, 2: torch.int16}
_ODD = 0x5851F42D4C957F2D


@torch.no_grad()
def digests_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """That of zeros is empty. It waits once for each device, and draws no random numbers."""
    summers: dict[torch.device, _Summer] = defaultdict(_Summer)
    for name, tensor in tensors.items():
        for part in _dense_parts(tensor):
            summers[part.device].add(name, part)
    sums: dict[str, list[int]] = {name: [] for name in tensors}
    for device in sorted(summers, key=lambda device: device.type):
        for name, value in summers[device].collect():
            sums[name].append(value)
    return {
        name: hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest() * any(values)
        for name, values in sums.items()
    }


def find_splits(by_rank: Mapping[int, Mapping[str, str]]) -> dict[str, list[list[int]]]:
    """For each name whose digest differs between ranks, the sets of ranks that agree on it."""
    first = next(iter(by_rank.values()), None)
    if all(digests is first for digests in by_rank.values()):  # As `agree` returns equal answers.
        return {}
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in sorted(by_rank):
        for name, digest in by_rank[rank].items():
            holders[name][digest].append(rank)
    return {name: list(ranks.values()) for name, ranks in holders.items() if len(ranks) > 1}


def _dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if (inner := _compat.inner_tensors(tensor)) is not None:
        for each in inner:
            yield from _dense_parts(each)
    elif tensor.is_quantized:
        yield tensor.int_repr()
    elif tensor.layout == torch.strided:
        yield tensor.detach().as_subclass(torch.Tensor)
    else:
        sparse = tensor.detach().to_sparse().coalesce()
        yield from (sparse.indices(), sparse.values())


class _Summer:
    """For one device."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: list[torch.Tensor] = []
        self._keys = self._scratch = torch.empty(0)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        # A tensor of one element counts as contiguous with any stride, which `view` then refuses.
        flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
        words = flat.view(_WORDS.get(flat.itemsize, torch.int32))
        count = words.numel()
        if self._keys.numel() < min(count, _RUN):
            self._keys = _keys(min(2 * count, _RUN), words.device)
            self._scratch = torch.empty_like(self._keys)
        for run in words.split(_RUN) if count > _RUN else [words] if count else []:
            size = run.numel()
            self._sums.append(self._scratch[:size].copy_(run).mul_(self._keys[:size]).sum())
            self._names.append(name)

    def collect(self) -> Iterator[tuple[str, int]]:
        values = torch.stack(self._sums).tolist() if self._sums else []
        return zip(self._names, values, strict=True)


def _keys(count: int, device: torch.device) -> torch.Tensor:
    """The upper halves are scrambled, or adjacent changes of +1, -2 and +1 would cancel."""
    keys = torch.arange(1, 2 * count, 2, device=device).mul_(_ODD)
    scrambled = (keys >> 29).bitwise_xor_(keys).mul_(_ODD).bitwise_and_(-1 << 32)
    return keys.bitwise_xor_(scrambled)
