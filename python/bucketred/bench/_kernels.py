"""Packing a bucket, beside torch's ways to copy the same tensors."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from bucketred import _C, _compat
from bucketred.bench import _machine
from bucketred.bench._run import Run, require
from bucketred.bench._table import Cell, Spread, Table

_BUCKETS = 8  # Each call gets the next, so that it does not find its memory in a cache.
_LEAD_CYCLES = 20_000_000  # About 10 ms, for the host to queue all of a sample's kernels.
_TYPES = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32 to bf16": (torch.float32, torch.bfloat16),
}

Copy = Callable[[], object]


def _one_by_one(places: list[torch.Tensor], tensors: list[torch.Tensor]) -> None:
    for place, tensor in zip(places, tensors, strict=True):
        place.copy_(tensor)


def _copies(source: torch.Tensor, bucket: torch.Tensor, count: int) -> dict[str, Copy]:
    tensors, places = list(source.chunk(count)), list(bucket.chunk(count))
    copies: dict[str, Copy] = {
        "bucketred": _C.packer(tensors, bucket, 0.5),
        "foreach": partial(_compat.foreach_copy, places, tensors),
        "per tensor": partial(_one_by_one, places, tensors),
        "plain copy": partial(bucket.copy_, source),
    }
    for name, copy in copies.items():
        bucket.zero_()
        copy()
        expected = source * 0.5 if name == "bucketred" else source
        require(bucket.equal(expected.to(bucket.dtype)), f"Packing by {name}")
    return copies


def _bucket_mib(run: Run) -> float:
    return 0.125 if run.is_small else 25


def _row(run: Run, types: str, count: int) -> dict[str, Cell]:
    theirs, wire = _TYPES[types]
    numel = int(_bucket_mib(run) * 2**20) // wire.itemsize
    sets = [
        _copies(
            torch.randn(numel, dtype=theirs, device=run.device),
            torch.empty(numel, dtype=wire, device=run.device),
            count,
        )
        for _ in range(_BUCKETS)
    ]

    def timer(name: str) -> Callable[[int], float]:
        turns = itertools.cycle([copies[name] for copies in sets])

        def seconds(_: int) -> float:
            if run.device.type == "cuda":  # A launch takes about as long as a kernel.
                _compat.delay_stream(_LEAD_CYCLES)
            return run.seconds_each(lambda: next(turns)(), _BUCKETS)

        return seconds

    times = run.interleave({name: timer(name) for name in sets[0]}, range(run.repetitions(15)))
    gigabytes = numel * (theirs.itemsize + wire.itemsize) / 1e9
    rates = {name: Spread.of(gigabytes / each for each in times[name]) for name in times}
    row: dict[str, Cell] = {"Tensors": f"{count} of {types}", **rates}
    row["Share of plain copy"] = Spread.of_ratios(times["plain copy"], times["bucketred"])
    if peak := _machine.peak_bandwidth(_machine.card_name(run.device) or ""):
        row["Share of the card's peak"] = rates["bucketred"].median / peak
    return row


def measure(run: Run) -> Iterator[Table]:
    counts = [8] if run.is_small else [8, 400]
    yield Table(
        f"Packing a {_bucket_mib(run)} MiB bucket",
        [_row(run, types, count) for types in _TYPES for count in counts],
        "GB/s read and written by one rank, while all ranks do the same. Only bucketred scales as "
        "it copies. foreach is torch._foreach_copy_, and the plain copy moves one flat tensor.",
        charted=["bucketred", "foreach", "per tensor", "plain copy"],
        chart_unit="GB/s, more is better",
    )
