"""Packing a bucket, beside torch's ways to copy the same tensors."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial

import torch

from bucketred import _C, _compat
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import MIB, Run, require

_BUCKETS = 8  # Each call gets the next, so that it does not find its memory in a cache.
_LEAD_CYCLES = 20_000_000  # About 10 ms, for the host to queue all of a sample's kernels.
_TYPES = {
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp32 to bf16": (torch.float32, torch.bfloat16),
}

Copy = Callable[[], object]

# GB/s of device memory, as NVIDIA states them. The first that matches the card's name counts.
_PEAKS = {
    r"\bMIG\b": None,
    r"\bA100\b.*40GB": 1555,
    r"\bA100\b.*PCIe": 1935,
    r"\bA100\b": 2039,
    r"\bH100 PCIe": 2000,
    r"\bH100 NVL": 3900,
    r"\bH100\b": 3350,
    r"\bH200\b": 4800,
}


def peak_bandwidth(card: str) -> int | None:
    return next((peak for name, peak in _PEAKS.items() if re.search(name, card)), None)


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


def _row(run: Run, mib: float, types: str, count: int) -> Row:
    theirs, wire = _TYPES[types]
    numel = int(mib * MIB) // wire.itemsize
    sets = []
    for _ in range(_BUCKETS):
        source = torch.randn(numel, dtype=theirs, device=run.device)
        sets.append(_copies(source, torch.empty(numel, dtype=wire, device=run.device), count))

    def timer(name: str) -> Callable[[int], float]:
        cycle = itertools.cycle([copies[name] for copies in sets])

        def seconds(_: int) -> float:
            if run.device.type == "cuda":  # A launch takes about as long as a kernel.
                _compat.delay_stream(_LEAD_CYCLES)
            return run.seconds_each(lambda: next(cycle)(), _BUCKETS)

        return seconds

    times = run.interleave({name: timer(name) for name in sets[0]}, range(run.repetitions(15)))
    gigabytes = numel * (theirs.itemsize + wire.itemsize) / 1e9
    rates = {name: Spread.of(gigabytes / each for each in times[name]) for name in times}
    row: Row = {"Tensors": f"{count} of {types}", **rates}
    row["Share of plain copy"] = Spread.of_ratios(times["plain copy"], times["bucketred"])
    if peak := peak_bandwidth(run.card_name or ""):
        row["Share of the card's peak"] = rates["bucketred"].median / peak
    return row


def measure(run: Run) -> Iterator[Table]:
    mib, counts = (0.125, [8]) if run.is_small else (25, [8, 400])
    yield Table(
        f"Packing a {mib} MiB bucket",
        [_row(run, mib, types, count) for types in _TYPES for count in counts],
        "GB/s read and written by one rank, while all ranks do the same. Only bucketred scales as "
        "it copies. foreach is torch._foreach_copy_, and the plain copy moves one flat tensor.",
        charted=["bucketred", "foreach", "per tensor", "plain copy"],
        chart_unit="GB/s, more is better",
    )
