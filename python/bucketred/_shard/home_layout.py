"""The layout for optimizers that need whole tensors. See [Note: state layouts].

[Note: homes]
Gradients and weights stay cut into flat slices, and each tensor also has a *home* rank. A step goes
in *batches*, in which every home takes a few tensors of about one size, so that all are busy at
once. One all-to-all brings the gradients' slices home, and at stage 3 another those of the weights.
The homes step, and a last one returns the new weights to the slices. From there on, all is as with
an elementwise optimizer.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from bucketred import _C
from bucketred._compat import optimizers as compat
from bucketred._reducer.reducer import Reducer
from bucketred._shard.homes import slices_of
from bucketred._shard.layout import FlatLayout, Region, StateLayout, has_live_slice, pinned_copy

_SMALLEST_BATCH = 1 << 16  # In elements. Below this, all cost is in the number of batches.
_ALIGNMENT = 64  # In bytes.

Tensors = list[torch.Tensor]


class HomeLayout(StateLayout):
    """Outside an `Exchange` it has no gradients, and no weights that are sharded."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer
        self.rank, self.ranks = reducer.process_group.rank(), reducer.process_group.size()
        self.homes: dict[nn.Parameter, int] = {}
        # Of this rank's part of the present batch, by the shard's index.
        self.weights: dict[int, torch.Tensor] = {}
        self.gradients: dict[int, Tensors] = {}

    def region_of(self, shard: _C.Shard) -> Region:
        parameter = shard.parameter
        is_home = self.homes.get(parameter) == self.rank
        return Region(0, parameter.numel() * is_home, parameter.shape)

    def can_read_weights(self, shard: _C.Shard) -> bool:
        return shard.index in self.weights or not _C.sharded_storage(shard.parameter)

    def read_gradient(
        self, shard: _C.Shard, buffer: torch.Tensor, offset: int, scale: float
    ) -> torch.Tensor:
        parameter, slices = shard.parameter, self.gradients[shard.index]
        gradient = buffer.narrow(0, offset, parameter.numel())
        if buffer.is_cpu and not parameter.is_cpu:  # It goes to the host while it is narrow.
            gradient.copy_(pinned_copy(torch.cat(slices), slices[0].dtype))
        else:
            compat.foreach_copy(gradient.split(shard.width), slices)
        if (factor := shard.factor * scale) != 1:  # All ranks have the same.
            gradient.mul_(factor)
        return gradient.view(parameter.shape)

    def read_weights(self, shard: _C.Shard) -> torch.Tensor:
        if shard.index in self.weights:
            return self.weights[shard.index]
        whole = shard.parameter.data
        return whole.contiguous() if self.region_of(shard).numel else whole.new_empty(0)

    def write_weights(self, shard: _C.Shard, stepped: torch.Tensor, is_master: bool) -> None:
        if stepped is not (weights := self.weights[shard.index]):
            weights.copy_(stepped, non_blocking=is_master)


class _Batch(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype | None
    is_sharded: bool
    by_home: list[list[_C.Shard]]


class Exchange:
    """One visit of these tensors to their homes. It takes all its memory when it is made: once a
    tensor has stepped, there is no way back. All ranks must pass the same shards."""

    def __init__(self, layout: HomeLayout, shards: list[_C.Shard], has_gradients: bool) -> None:
        self._layout, self._flat = layout, FlatLayout()
        self._batches = list(_batches_of(layout, shards, has_gradients))
        self._transport = transport = layout.reducer.transport()
        needs: dict[torch.device, list[tuple[int, int, int]]] = collections.defaultdict(list)
        for batch, mine in zip(self._batches, self.own_parts(), strict=True):
            width = max(batch.dtype.itemsize, (batch.gradient_dtype or batch.dtype).itemsize)
            sliced = sum(shard.stop - shard.start for shard in itertools.chain(*batch.by_home))
            whole = sum(shard.parameter.numel() for shard in mine)
            needs[batch.device].append((sliced * width, whole * width, sum(map(_room_for, mine))))
        # By device: for this rank's slices, for all slices of its own tensors, and for those whole.
        self._buffers: dict[torch.device, Tensors] = {}
        for device, sizes in needs.items():
            *sent, room = (_aligned(max(1, *each)) for each in zip(*sizes, strict=True))
            self._buffers[device] = [transport.allocate(size, torch.uint8, device) for size in sent]
            self._buffers[device].append(torch.empty(room, dtype=torch.uint8, device=device))

    def own_parts(self) -> list[list[_C.Shard]]:
        """For each batch, the tensors whose home this rank is."""
        return [batch.by_home[self._layout.rank] for batch in self._batches]

    def run(
        self,
        visit: Callable[[list[_C.Shard]], None],
        attempt: Callable[[Callable[[], None]], None],
        writes: bool,
    ) -> None:
        """Inside a collective call of the group. Calls `visit` with each of `own_parts`.

        The other ranks go on whatever happens here, so `attempt` gets all that may raise.
        """
        try:
            for batch, mine in zip(self._batches, self.own_parts(), strict=True):
                self._bring_home(batch, mine)
                attempt(lambda: visit(mine))  # noqa: B023
                if writes:
                    self._send_back(batch, mine, attempt)
        finally:
            self._layout.weights, self._layout.gradients, self._buffers = {}, {}, {}

    def _bring_home(self, batch: _Batch, mine: list[_C.Shard]) -> None:
        layout, room, offset = self._layout, self._buffers[batch.device][2], 0
        layout.weights = {}
        for shard in mine:
            parameter = shard.parameter
            weights: torch.Tensor = parameter
            if size := _room_for(shard):
                weights = room[offset : offset + parameter.nbytes].view(batch.dtype)
                weights, offset = weights.view(parameter.shape), offset + size
                if not batch.is_sharded:
                    weights.copy_(parameter)
            layout.weights[shard.index] = weights.data
        if batch.is_sharded:
            arrived = self._gather(batch, mine, batch.dtype, _C.Shard.weights)
            compat.foreach_copy(self._sliced_weights(mine), [*itertools.chain(*arrived)])
        if batch.gradient_dtype:
            arrived = self._gather(batch, mine, batch.gradient_dtype, _C.Shard.gradient)
            layout.gradients = {s.index: each for s, each in zip(mine, arrived, strict=True)}

    def _gather(
        self,
        batch: _Batch,
        mine: list[_C.Shard],
        dtype: torch.dtype,
        slice_of: Callable[[_C.Shard], torch.Tensor],
    ) -> list[Tensors]:
        """Returns all slices of each tensor of `mine`."""
        sent, sent_sizes, own_slices = self._lay_out_own_slices(batch, dtype)
        received, received_sizes, slices = self._lay_out_own_tensors(batch, mine, dtype)
        compat.foreach_copy([*own_slices.values()], [*map(slice_of, own_slices)])
        self._transport.all_to_all(sent, sent_sizes, received, received_sizes).wait()
        return slices

    def _send_back(
        self, batch: _Batch, mine: list[_C.Shard], attempt: Callable[[Callable[[], None]], None]
    ) -> None:
        """A tensor that has not stepped goes back as it was."""
        sent, sent_sizes, slices = self._lay_out_own_tensors(batch, mine, batch.dtype)
        received, received_sizes, own_slices = self._lay_out_own_slices(batch, batch.dtype)
        compat.foreach_copy([*itertools.chain(*slices)], self._sliced_weights(mine))
        self._transport.all_to_all(sent, sent_sizes, received, received_sizes).wait()

        def write() -> None:
            live = [shard for shard in own_slices if has_live_slice(shard)]
            compat.foreach_copy([s.weights() for s in live], [own_slices.pop(s) for s in live])
            for shard, values in own_slices.items():
                self._flat.write_weights(shard, values, is_master=False)

        attempt(write)

    def _sliced_weights(self, mine: list[_C.Shard]) -> Tensors:
        weights = self._layout.weights
        return [part for s in mine for part in weights[s.index].view(-1).split(s.width)]

    def _lay_out_own_slices(
        self, batch: _Batch, dtype: torch.dtype
    ) -> tuple[torch.Tensor, list[int], dict[_C.Shard, torch.Tensor]]:
        """A buffer, its elements for each home, and the place of this rank's slices in it."""
        sizes = [sum(shard.stop - shard.start for shard in shards) for shards in batch.by_home]
        flat = self._buffers[batch.device][0].view(dtype)[: sum(sizes)]
        held = [shard for shard in itertools.chain(*batch.by_home) if shard.start < shard.stop]
        places = flat.split_with_sizes([shard.stop - shard.start for shard in held])
        return flat, sizes, dict(zip(held, places, strict=True))

    def _lay_out_own_tensors(
        self, batch: _Batch, mine: list[_C.Shard], dtype: torch.dtype
    ) -> tuple[torch.Tensor, list[int], list[Tensors]]:
        """A buffer, its elements for each rank, and the places of each tensor's slices in it."""
        cuts = [list(slices_of(shard, self._layout.ranks)) for shard in mine]
        lengths: list[list[int]] = [[] for _ in range(self._layout.ranks)]
        for rank, length in itertools.chain(*cuts):
            lengths[rank].append(length)
        sizes = list(map(sum, lengths))
        flat = self._buffers[batch.device][1].view(dtype)[: sum(sizes)]
        parts = zip(flat.split_with_sizes(sizes), lengths, strict=True)
        places = [iter(part.split_with_sizes(each)) for part, each in parts]
        return flat, sizes, [[next(places[rank]) for rank, _ in cut] for cut in cuts]


def _batches_of(
    layout: HomeLayout, shards: list[_C.Shard], has_gradients: bool
) -> Iterator[_Batch]:
    """Each home takes its tensors from the largest down. In a batch it has a cap's worth of fp32
    gradients, or as many elements as the largest tensor in that batch."""
    kinds: dict[tuple[torch.device, torch.dtype, torch.dtype | None, bool], list[_C.Shard]] = {}
    for shard in filter(_numel, shards):
        p, gradient = shard.parameter, shard.gradient().dtype if has_gradients else None
        kind = p.device, p.dtype, gradient, _C.sharded_storage(p) is not None
        kinds.setdefault(kind, []).append(shard)
    least = max(_SMALLEST_BATCH, layout.reducer.settings.caps[-1] // 4)
    for kind, members in kinds.items():
        stacks: list[list[_C.Shard]] = [[] for _ in range(layout.ranks)]
        for shard in sorted(members, key=_numel):
            stacks[layout.homes[shard.parameter]].append(shard)
        while any(stacks):
            most = max(least, *(_numel(stack[-1]) for stack in stacks if stack))
            yield _Batch(*kind, [list(_take(stack, most)) for stack in stacks])


def _take(stack: list[_C.Shard], most: int) -> Iterator[_C.Shard]:
    while stack and (most := most - _numel(stack[-1])) >= 0:
        yield stack.pop()


def _numel(shard: _C.Shard) -> int:
    return shard.parameter.numel()


def _room_for(shard: _C.Shard) -> int:
    """In bytes. Whole weights in row-major order are stepped where they are."""
    parameter = shard.parameter
    is_in_place = parameter.is_contiguous() and not _C.sharded_storage(parameter)
    return 0 if is_in_place else _aligned(parameter.nbytes)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
