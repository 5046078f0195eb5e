"""The norm of a single sharded gradient, for `p.grad.norm()` and for torch's clipping."""

import array
import math
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist

from bucketred import _C
from bucketred._errors import Error, MismatchError
from bucketred._reducer.reducer import Reducer
from bucketred._shard import norms
from bucketred._shard.gradient_slices import Sliced, refuse

_CALL = "the norm of .grad (all ranks take it, and one without a batch calls model.reduce() first)"


class GradientNorms:
    """Callers go through the parameters one by one. So the first call after a round measures all
    gradients in one exchange, and the rest look theirs up. The user's thread calls it."""

    def __init__(self) -> None:
        self.scale_group: weakref.ref[Any] | None = None  # That of the wrapper's optimizer.
        self._unscale = 1.0
        # By order. They are those of the slices as stored, and so outlast a change of the factor.
        self._known: dict[float, dict[_C.Shard, torch.Tensor]] = {}
        self._sliced: set[_C.Shard] = set()  # Since the last `check_gradients`.

    def clear(self) -> None:
        self._known.clear()

    def forget(self, shard: _C.Shard) -> None:
        for known in self._known.values():
            known.pop(shard, None)

    def of(self, reducer: Reducer, shard: _C.Shard, order: float) -> torch.Tensor:
        """Collective. It is in fp64, and without the scale of `scale_loss`."""
        if not shard.is_in_grad():
            raise Error("This gradient has been cleared, and its slices with it. Read .grad again.")
        if shard.whole is not None or order not in self._known:
            self.check_gradients()
            reducer.connected().assemble()
        if order not in self._known:
            shards = [each for each in reducer.shards() if each.is_in_grad()]
            self._known[order] = self._measure(reducer, shards, order)
        elif shard not in self._known[order]:
            self._known[order] |= self._measure(reducer, [shard], order)
        factor = abs(shard.factor) * self._unscale
        return self._known[order][shard] * (factor if order else bool(factor))

    def slice_of(self, reducer: Reducer, shard: _C.Shard) -> torch.Tensor:
        """A copy of what the norm is taken of, in fp32 at least. It is collective where that is."""
        self.of(reducer, shard, 2.0)
        self._sliced.add(shard)
        own, factor = shard.gradient(), shard.factor * self._unscale
        return own.to(torch.promote_types(own.dtype, torch.float32)) * factor

    def check_gradients(self) -> None:
        """Before a round, which would fail on a function of a gradient that has taken its place."""
        shards, self._sliced = self._sliced, set()
        if any(each.is_current() and isinstance(each.parameter.grad, Sliced) for each in shards):
            self._sliced = shards
            refuse("assigning a function of it to .grad")

    def _measure(
        self, reducer: Reducer, shards: list[_C.Shard], order: float
    ) -> dict[_C.Shard, torch.Tensor]:
        devices = (each.parameter.device for each in shards)
        device, problem = max(devices, key=lambda each: each.type != "cpu"), None
        try:
            terms = _terms_of(shards, order).to(device)
        except torch.OutOfMemoryError as error:
            problem = error
        group = self.scale_group() if self.scale_group else None
        asked = [repr(order), zlib.crc32(array.array("q", [each.index for each in shards]))]
        answers = reducer.agree(_CALL, [asked, bool(group and group.is_scaled)], problem)
        if any(other != asked for other, _ in answers):
            raise MismatchError(
                "The ranks take different norms of .grad, or have cleared different gradients, and "
                "each holds only a slice of them. Do the same to .grad on every rank."
            )
        self._unscale = 1 / group.scaler.scale if group and any(a[1] for a in answers) else 1.0
        operation = dist.ReduceOp.MAX if math.isinf(order) else dist.ReduceOp.SUM
        dist.all_reduce(terms, operation, reducer.process_group)
        if math.isinf(order):
            terms = torch.where(terms[1] > 0, math.nan, terms[0].abs())
        elif order:
            terms = terms.pow(1 / order)
        by_shard = zip(shards, terms.unbind(), strict=True)
        return {shard: norm.to(shard.parameter.device) for shard, norm in by_shard}


def _terms_of(shards: list[_C.Shard], order: float) -> torch.Tensor:
    """What the ranks add up. For an infinite order they take the largest, which may drop a NaN, so
    a second row marks those."""
    held = [number for number, shard in enumerate(shards) if shard.start < shard.stop]
    found = norms.of_slices([shards[number] for number in held], order)
    sizes = torch.tensor(found, dtype=torch.float64, device="cpu")
    terms = sizes.new_full([len(shards)], order if order == -math.inf else 0.0)
    if not math.isinf(order):
        terms[held] = sizes.pow(order) if order else sizes
        return terms
    terms[held] = sizes * math.copysign(1, order)
    return torch.stack([terms, terms.isnan().double()])
