"""Samples a few elements of each trainable weight, and measures the gap to another rank's sample.

[Note: gaps]
Each tensor is judged alone, by root mean squares. Its gap is too wide if it passes two bounds.

Rounding: stochastic rounding, or a perturbation that is added and taken back, moves an element by
up to a unit in the last place in each step, and by another on each rank. That is a random walk, so
the bound grows with the root of the rounds since the ranks' samples last had the same bits.

Movement: the optimizer's own arithmetic may round differently on each rank. So a gap must also be a
part of the distance that the tensor has moved since its gap was last within rounding.

Weights near zero: where weight decay is all that an adaptive optimizer sees, as in a bias before a
norm, the weight jumps around zero, and a rounding error grows to the size of a step. So once ranks
differ by rounding alone, elements that are within a few steps of zero no longer count.

Direction: without a sample from just after a step, a gap may be noise that will be taken back. It
then counts only if the weights have moved since the last sample, and it still points the same way.
"""

import base64
import ctypes
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bucketred import _compat

_IN_ALL, _FEWEST, _MOST = 4096, 16, 256  # Elements of a sample, and of each tensor in it.
_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_TYPES |= {torch.complex64, torch.complex128}
# A perturbation leaves the rounding error of its own size, also in a weight that is nearly zero.
_SMALLEST_SCALE = 1 / 32

Layout = Sequence[tuple[str, int, float]]  # Each tensor's name, count of numbers, and epsilon.
_Group = list[tuple[torch.Tensor, tuple[int], tuple[int]]]  # Of one device and type: count, step.


class Sample:
    """Copies tensors that nobody writes to, without waiting for a GPU. Read it once it is ready."""

    def __init__(self, tensors: Sequence[torch.Tensor], layout: Layout = ()) -> None:
        self.layout = layout
        self._parts = [t if t.is_cpu else t.to("cpu", non_blocking=True) for t in tensors]
        gpus = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def is_ready(self) -> bool:
        if self._events:
            self._events = [event for event in self._events if not event.query()]
        return not self._events

    def digest(self) -> int:
        return zlib.crc32(b"".join(map(_bytes_of, self._parts)))

    def values(self) -> torch.Tensor:
        parts = (torch.view_as_real(p).flatten() if p.is_complex() else p for p in self._parts)
        nothing = torch.zeros(0, dtype=torch.float64, device="cpu")
        return torch.cat([nothing, *(part.double() for part in parts)])

    def pack(self) -> Any:
        """For JSON."""
        return [self.layout, base64.b64encode(_bytes_of(self.values())).decode()]


class Sampler:
    """Reads the same elements each time, and on each rank, whatever the strides."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._named = sorted(item for item in parameters.items() if _can_read(item[1]))
        self._tensors = [tensor for _, tensor in self._named]
        self._count = min(max(_IN_ALL // max(len(parameters), 1), _FEWEST), _MOST)
        self._sizes: list[int] | None = None  # As of the last `_plan`. A frozen tensor counts as 0.
        self.layout: Layout = []
        self._groups: list[_Group] = []
        self.is_on_gpu = any(tensor.is_cuda for tensor in self._tensors)

    def take(self) -> Sample:
        sizes = [p.numel() if p.requires_grad else 0 for p in self._tensors]
        if sizes != self._sizes:
            self._plan(sizes)
        with torch.no_grad():
            return Sample([_read(group) for group in self._groups], self.layout)

    def _plan(self, sizes: list[int]) -> None:
        kinds = defaultdict(list)
        for (name, tensor), size in zip(self._named, sizes, strict=True):
            if size:
                kinds[tensor.device, tensor.dtype].append((name, tensor, min(size, self._count)))
        self.layout = [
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


def _bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the host. Torch's own way needs NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _read(group: _Group) -> torch.Tensor:
    parts = [p.as_strided(n, by) if p.is_contiguous() else _gather(p, n, by) for p, n, by in group]
    return torch.cat(parts)


def _gather(tensor: torch.Tensor, count: tuple[int], step: tuple[int]) -> torch.Tensor:
    return tensor.take(torch.arange(0, count[0] * step[0], step[0], device=tensor.device))


def _can_read(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or _compat.inner_tensors(tensor) is not None:
        return False
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and tensor.dtype in _TYPES and (tensor.is_cpu or tensor.is_cuda)


def _unpack(packed: Any) -> tuple[Layout, torch.Tensor]:
    values = torch.frombuffer(bytearray(base64.b64decode(packed[1])), dtype=torch.float64)
    return [tuple(each) for each in packed[0]], values


class Gaps:
    """One rank's history of gaps, for one wrapper. The thread that ends a round calls it."""

    def __init__(self) -> None:
        self._previous: Sample | None = None
        self._difference: tuple[Layout, torch.Tensor] | None = None  # To the other rank, last time.
        self._history: dict[str, tuple[float, float]] = {}  # Largest scale, and distance moved.
        self._stride = 0.0  # The most that a tensor has lately moved between two samples.
        self._differs_by_rounding = False
        self.equal_at = 0  # The last round in which the ranks were known to have the same bits.

    def note_equal(self, sample: Sample, round_number: int) -> None:
        self._previous, self._difference, self._differs_by_rounding = sample, None, False
        if self._history:
            for name, _, _ in sample.layout:
                self._history.pop(name, None)
        if not self._history:  # What is frozen for now keeps its gap.
            self.equal_at = round_number

    def too_wide(
        self,
        moments: Iterable[tuple[Sample | None, Any]],
        rounds: int,
        tolerance: float,
        may_be_noise: bool,
    ) -> dict[str, tuple[float, float]] | None:
        """The gap and distance moved of each tensor whose gap is too wide at all these moments.
        None if they show nothing new.

        Args:
            moments: This rank's sample and the other's packed one. Either may be missing.
            rounds: Those in which rounding errors may have added up.
            tolerance: The part of the distance moved that a gap may reach.
            may_be_noise: Whether none of the moments is just after a step.
        """
        pairs = [(a, _unpack(b)) for a, b in moments if a and a.layout and b and b[0]]
        if not pairs:
            return None
        sample = pairs[0][0]
        layout, values = sample.layout, sample.values()
        per_tensor = _PerTensor(layout, values)
        known = [self._history.get(name, (_SMALLEST_SCALE, 0.0)) for name, _, _ in layout]
        scale, moved = values.new_tensor(known).unbind(1)
        if previous := self._previous:
            step = per_tensor.distance(values, per_tensor.align(previous.layout, previous.values()))
            if may_be_noise and not step.any():
                return None
            moved = moved + (step := step.nan_to_num(posinf=0))
            self._stride = max(0.9 * self._stride, float(step.max()))
        near_zero = 2 * self._stride * self._differs_by_rounding

        gap = torch.full_like(scale, math.inf)
        epsilon = values.new_tensor([epsilon for _, _, epsilon in layout])
        for own, other in pairs:
            mine, theirs = per_tensor.align(own.layout, own.values()), per_tensor.align(*other)
            is_small = mine.abs().maximum(theirs.abs()) < near_zero
            gap = gap.minimum(per_tensor.distance(mine, mine.where(is_small, theirs)))
            scale = scale.maximum(per_tensor.rms(mine.nan_to_num(0, 0, 0)))
            for narrow in (torch.float16, torch.bfloat16):  # A wide tensor may hold such values.
                rest = sum(per_tensor.distance(x, x.to(narrow).double()) for x in (mine, theirs))
                epsilon = epsilon.maximum((rest == 0) * values.new_tensor(torch.finfo(narrow).eps))

        # The mean over a few elements strays further from its expectation.
        rounding = epsilon * scale * math.sqrt(rounds + 1) * (1 + 4 * per_tensor.counts.rsqrt())
        is_wide = gap > rounding.maximum(tolerance * moved)
        self._differs_by_rounding |= bool((gap <= rounding).all())
        difference = values - per_tensor.align(*pairs[0][1])
        if may_be_noise and self._difference and self._difference[0] == layout:
            is_wide &= per_tensor.are_parallel(self._difference[1], difference)
        elif may_be_noise:
            is_wide &= False
        kept = zip(scale.tolist(), moved.where(gap > rounding, 0).tolist(), strict=True)
        names = [name for name, _, _ in layout]
        self._history.update(zip(names, kept, strict=True))
        self._previous, self._difference = sample, (layout, difference)
        found = zip(names, gap.tolist(), moved.tolist(), is_wide.tolist(), strict=True)
        return {name: (width, distance) for name, width, distance, wide in found if wide}


class _PerTensor:
    """Sums over the parts of a flat sample."""

    def __init__(self, layout: Layout, values: torch.Tensor) -> None:
        self._layout, self._values = layout, values
        self.counts = values.new_tensor([count for _, count, _ in layout])
        self._tensor_of = torch.repeat_interleave(self.counts.long())

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(self.counts).index_add_(0, self._tensor_of, values) / self.counts

    def rms(self, values: torch.Tensor) -> torch.Tensor:
        return self.mean(values.square()).sqrt()

    def distance(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Values that are not finite are alike, and infinitely far from all others."""
        difference = (first - second).nan_to_num(math.inf, math.inf, math.inf)
        return self.rms(difference.where(first.isfinite() | second.isfinite(), 0))

    def are_parallel(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """The cosine between two draws of noise strays by one over the root of their size."""
        cosine = self.mean(first * second) / self.rms(first) / self.rms(second)
        return cosine > 0.5 + 1.8 * self.counts.rsqrt()

    def align(self, layout: Layout, values: torch.Tensor) -> torch.Tensor:
        """In this layout. A tensor that is missing there has the values that it has here."""
        if layout == self._layout:
            return values
        given = _split(layout, values)
        own = _split(self._layout, self._values)
        return torch.cat([given.get(key, part) for key, part in own.items()])


def _split(layout: Layout, values: torch.Tensor) -> dict[tuple[str, int], torch.Tensor]:
    parts = values.split([count for _, count, _ in layout]) if layout else []
    return {(name, count): part for (name, count, _), part in zip(layout, parts, strict=True)}
