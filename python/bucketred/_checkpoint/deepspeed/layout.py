"""Where the elements of a parameter's master and optimizer state are.

An optimizer's wrapper in DeepSpeed steps *flat groups*. At stages 1 and 2 one is a parameter group,
end to end, cut into a partition for each rank. At stage 3 each parameter is cut by itself, and a
rank's flat group has its pieces of a run of parameters. Stage 0 has whole groups, or none.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bucketred._checkpoint.deepspeed.files import Files
from bucketred._checkpoint.deepspeed.pickles import StoredTensor

_ALIGNMENT = 2  # Of the length of a partition, at stages 1 and 2.
# For the number of a partition: a tensor, and where in it the partition's first element is.
Locate = Callable[[int], tuple[StoredTensor, int]]


@dataclass(frozen=True)
class Pieces:
    """A tensor whose elements begin at `start` in a row of partitions, each of `length`."""

    shape: torch.Size
    dtype: torch.dtype
    locate: Locate
    start: int
    length: int
    factor: float = 1.0

    @staticmethod
    def of(tensor: StoredTensor) -> "Pieces":
        return Pieces(tensor.shape, tensor.dtype, lambda _: (tensor, 0), 0, tensor.shape.numel())

    def elements(self, start: int, stop: int) -> torch.Tensor:
        flat, done = torch.empty(stop - start, dtype=self.dtype, device="cpu"), 0
        while done < len(flat):
            partition, at = divmod(self.start + start + done, self.length)
            count = min(len(flat) - done, self.length - at)
            tensor, first = self.locate(partition)
            if not 0 <= first + at <= tensor.shape.numel() - count:
                raise ValueError(f"a partition in {tensor.storage.file.name} is too short")
            flat[done : done + count] = tensor.elements(first + at, first + at + count)
            done += count
        return flat if self.factor == 1 else flat.mul_(self.factor)


def partition_length(shape: torch.Size, ranks: int) -> int:
    """Of one parameter, at stage 3."""
    return -(-shape.numel() // ranks)


class FlatGroup:
    """`number` is its place among the flat groups, and so among the optimizer's parameters."""

    def __init__(self, files: Files, number: int, shapes: Mapping[str, torch.Size]) -> None:
        self._files, self.number, self.shapes = files, number, shapes
        sizes = [shape.numel() for shape in shapes.values()]
        ranks = files.partitions if files.is_partitioned else 1
        if files.is_stage_3:
            sizes = [partition_length(shape, ranks) for shape in shapes.values()]
        elif paddings := wrapper_state(files, 0).get("param_alignment_paddings"):
            sizes = [sum(pair) for pair in zip(sizes, paddings[number], strict=True)]
        self._starts = dict(zip(shapes, itertools.accumulate(sizes, initial=0), strict=False))
        self.length = total = sum(sizes)  # Of a rank's partition, with its padding.
        if files.is_partitioned and not files.is_stage_3:
            self.length = -(-total // (_ALIGNMENT * ranks)) * _ALIGNMENT
        self._least = min(total, self.length)  # Of rank 0's, without.
        self._bases: dict[int, dict[str, int]] = {}
        if not self.is_flat(self._masters(0)):
            raise ValueError(f"flat group {number} is not as long as its parameters")

    def _masters(self, rank: int) -> StoredTensor:
        state = wrapper_state(self._files, rank)
        keys = "single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"
        masters: StoredTensor = state[next(filter(state.__contains__, keys), keys[0])][self.number]
        return masters

    def state(self, rank: int = 0) -> dict[str, Any]:
        inner, number = inner_state(self._files, rank), self.number
        return inner[number] if isinstance(inner, list) else inner["state"].get(number, {})

    def is_flat(self, value: Any) -> bool:
        """Whether a value of rank 0's has one element for each of its partition's."""
        is_vector = isinstance(value, StoredTensor) and len(value.shape) == 1
        return is_vector and self._least <= value.shape[0] <= self.length

    def pieces(self, name: str, key: str | None = None) -> Pieces:
        """Of an entry of a parameter's state, or else of its master."""
        shape, start = self.shapes[name], self._starts[name]

        def flat(rank: int) -> StoredTensor:
            return self._masters(rank) if key is None else self.state(rank)[key]

        dtype = torch.float32 if flat(0).dtype.is_floating_point else flat(0).dtype
        if self._files.is_stage_3:
            length = partition_length(shape, self._files.partitions)
            return Pieces(shape, dtype, lambda rank: (flat(rank), start), 0, length)
        return Pieces(shape, dtype, lambda rank: (flat(rank), 0), start, self.length)

    def uncut_pieces(self, name: str, key: str) -> Pieces:
        """For state where a rank has, end to end, all of each parameter in its partition."""

        def locate(rank: int) -> tuple[StoredTensor, int]:
            tensor, first = self.state(rank)[key], rank * self.length
            if rank not in self._bases:
                own = {
                    each: size
                    for each, start in self._starts.items()
                    if first - (size := self.shapes[each].numel()) < start < first + self.length
                }
                if sum(own.values()) != tensor.shape.numel():
                    raise ValueError(f"rank {rank}'s {key} is not as long as its parameters")
                starts = itertools.accumulate(own.values(), initial=0)
                self._bases[rank] = dict(zip(own, starts, strict=False))
            return tensor, self._bases[rank][name] + first - self._starts[name]

        return Pieces(self.shapes[name], torch.float32, locate, self._starts[name], self.length)


def flat_groups(files: Files, shapes: Sequence[Mapping[str, torch.Size]]) -> list[FlatGroup]:
    return [FlatGroup(files, number, each) for number, each in enumerate(shapes)]


def wrapper_state(files: Files, rank: int) -> dict[str, Any]:
    """What DeepSpeed's wrapper has saved, or at stage 0 in fp32 the optimizer itself."""
    return files.optimizer(rank) if files.is_partitioned else files.model(0)["optimizer"]


def inner_state(files: Files, rank: int) -> Any:
    """The optimizer's own state dict. With `elastic_checkpoint`, only a state for each group."""
    state = wrapper_state(files, rank)
    return state.get("base_optimizer_state", state.get("optimizer_state_dict", state))
