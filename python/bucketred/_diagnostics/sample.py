"""A few elements of each trainable weight, brought to the host without waiting for a device."""

import ctypes
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from bucketred import _compat

_IN_ALL, _FEWEST, _MOST = 4096, 16, 256  # Elements of a sample, and of each tensor in it.
_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_TYPES |= {torch.complex64, torch.complex128}

Layout = Sequence[tuple[str, int, float]]  # Each tensor's name, count of numbers, and epsilon.


class HostCopy:
    """Of tensors that nobody writes to. Read `parts` only once it is ready."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.parts = [t if t.is_cpu else t.to("cpu", non_blocking=True) for t in tensors]
        gpus = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def is_ready(self) -> bool:
        if self._events:
            self._events = [event for event in self._events if not event.query()]
        return not self._events

    def digest(self) -> int:
        checksum = 0
        for part in self.parts:
            checksum = zlib.crc32(bytes_of(part), checksum)
        return checksum


@dataclass(slots=True)
class Sample:
    layout: Layout
    copy: HostCopy

    def values(self) -> torch.Tensor:
        parts = (torch.view_as_real(p).flatten() if p.is_complex() else p for p in self.copy.parts)
        nothing = torch.zeros(0, dtype=torch.float64, device="cpu")
        return torch.cat([nothing, *(part.double() for part in parts)])


class Sampler:
    """Reads the same elements each time, and on each rank, whatever the strides."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._named = sorted(item for item in parameters.items() if _can_read(item[1]))
        self._tensors = [tensor for _, tensor in self._named]
        self._count = min(max(_IN_ALL // max(len(parameters), 1), _FEWEST), _MOST)
        self._sizes: list[int] | None = None  # When it planned. A frozen tensor has none.
        self._layout: Layout = []
        self._groups: list[list[tuple[torch.Tensor, tuple[int], tuple[int]]]] = []
        self.is_on_gpu = any(tensor.is_cuda for tensor in self._tensors)

    def __len__(self) -> int:
        return len(self._layout)

    def take(self) -> Sample:
        sizes = [p.numel() if p.requires_grad else 0 for p in self._tensors]
        if sizes != self._sizes:
            self._plan(sizes)
        with torch.no_grad():
            parts = [
                torch.cat(
                    [
                        p.as_strided(count, step) if p.is_contiguous() else _gather(p, count, step)
                        for p, count, step in group
                    ]
                )
                for group in self._groups
            ]
        return Sample(self._layout, HostCopy(parts))

    def _plan(self, sizes: list[int]) -> None:
        kinds = defaultdict(list)
        for (name, tensor), size in zip(self._named, sizes, strict=True):
            if size:
                kinds[tensor.device, tensor.dtype].append((name, tensor, min(size, self._count)))
        self._layout = [
            (name, count * (1 + p.is_complex()), torch.finfo(p.dtype).eps)
            for kind in kinds.values()
            for name, p, count in kind
        ]
        self._groups = [
            [(p, (count,), (spacing(p.numel(), count),)) for _, p, count in kind]
            for kind in kinds.values()
        ]
        self._sizes = sizes


def spacing(size: int, count: int) -> int:
    """Of `count` elements that spread over a tensor, and not over a few of its columns."""
    step = max(size // count, 1)
    while math.gcd(step, size) > 1:
        step -= 1
    return step


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the host. Torch's own way needs NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _gather(tensor: torch.Tensor, count: tuple[int], step: tuple[int]) -> torch.Tensor:
    return tensor.take(torch.arange(0, count[0] * step[0], step[0], device=tensor.device))


def _can_read(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or _compat.inner_tensors(tensor) is not None:
        return False
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and tensor.dtype in _TYPES and (tensor.is_cpu or tensor.is_cuda)
