"""The transport's collectives by size, beside c10d's and others, with nccl-tests' definitions."""

import importlib
import mmap
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._comm.rendezvous import meet
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import Run, gather, require

_SIZES = {"4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "25 MiB": 25 << 20}
_GPU_SIZES = {**_SIZES, "256 MiB": 256 << 20}
_SAMPLE_SECONDS = 0.02

# From the number of ranks to the factor between algorithm and bus bandwidth.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "All-reduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "Reduce-scatter": lambda ranks: (ranks - 1) / ranks,
    "All-gather": lambda ranks: (ranks - 1) / ranks,
    "Broadcast": lambda ranks: 1,
}


@dataclass(frozen=True)
class _Contender:
    source: torch.Tensor
    result: torch.Tensor
    call: Callable[[], object]
    averages: bool = False


_Reference = Callable[[int], _Contender]  # Another all-reduce, of that many floats.


def _connect(device: torch.device, transport: str) -> tuple[_C.Transport, bool]:
    """Also returns whether it has shared memory."""
    assert dist.group.WORLD is not None
    communicators = Communicators(meet(dist.group.WORLD, device).mesh)
    memory = shared_memory.connect_through(communicators, transport)
    return _C.Transport(communicators, memory), memory is not None


def _ours(transport: _C.Transport, name: str, numel: int, device: torch.device) -> _Contender:
    whole = transport.allocate(numel, torch.float32, device)
    mine = transport.allocate(numel // dist.get_world_size(), torch.float32, device)
    return {
        "All-reduce": _Contender(whole, whole, lambda: transport.all_reduce(whole, 1, ()).wait()),
        "Reduce-scatter": _Contender(
            whole, mine, lambda: transport.reduce_scatter(whole, mine).wait()
        ),
        "All-gather": _Contender(mine, whole, lambda: transport.all_gather(mine, whole).wait()),
        "Broadcast": _Contender(whole, whole, lambda: transport.broadcast(whole, 0).wait()),
    }[name]


def _c10d(name: str, numel: int, device: torch.device) -> _Contender:
    whole = torch.empty(numel, device=device)
    mine = torch.empty(numel // dist.get_world_size(), device=device)
    scatter, all_gather = _compat.flat_collectives()
    return {
        "All-reduce": _Contender(whole, whole, partial(dist.all_reduce, whole)),
        "Reduce-scatter": _Contender(whole, mine, partial(scatter, mine, whole)),
        "All-gather": _Contender(mine, whole, partial(all_gather, whole, mine)),
        "Broadcast": _Contender(whole, whole, partial(dist.broadcast, whole, 0)),
    }[name]


def _floor(most_floats: int) -> _Reference | None:
    """See csrc/diagnostics/floor.h. Collective. None if the ranks cannot open rank 0's memory."""
    rank, size, header = dist.get_rank(), dist.get_world_size(), mmap.PAGESIZE
    length = header + 4 * size * most_floats
    descriptor = _C.Segment.create(size) if rank == 0 else -1
    try:
        with open(gather(f"/proc/{os.getpid()}/fd/{descriptor}")[0], "r+b") as file:
            is_segment = "memfd:bucketred" in os.readlink(file.name)
            memory = mmap.mmap(file.fileno(), length) if is_segment else None
    except OSError:
        memory = None
    is_shared = all(gather(memory is not None))
    if rank == 0:
        os.close(descriptor)
    if memory is None or not is_shared:
        return None
    counter = torch.frombuffer(memory, dtype=torch.int64, count=1)
    rows = torch.frombuffer(memory, dtype=torch.float32, offset=header).view(size, most_floats)

    def prepare(numel: int) -> _Contender:
        buffers = list(rows[:, :numel])
        own = buffers[rank]
        return _Contender(own, own, lambda: _C.average_share(buffers, counter, rank), averages=True)

    return prepare


def _deepspeed() -> _Reference:
    """Its operator for CPU inference, called directly. It compiles at the first use."""
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        extension = importlib.import_module("deepspeed.comm.torch").build_shm_op()
        extension.initialize(dist.get_world_size(), dist.get_rank())
        all_reduce = torch.ops.deepspeed.inference_all_reduce_.default
    except (ImportError, AttributeError, RuntimeError) as error:
        sys.exit(f"--deepspeed needs DeepSpeed and its shared-memory operator: {error}")

    def prepare(numel: int) -> _Contender:
        tensor = torch.empty(numel)
        return _Contender(tensor, tensor, lambda: all_reduce(tensor))

    return prepare


def _is_right(name: str, contender: _Contender) -> bool:
    rank, size = dist.get_rank(), dist.get_world_size()
    base = (torch.arange(contender.source.numel(), device=contender.source.device) % 251).float()
    contender.result.fill_(-1)
    contender.source.copy_(base + rank)
    contender.call()
    total = base * size + sum(range(size))
    if name == "All-gather":
        expected = torch.cat([base + other for other in range(size)])
    elif name == "Reduce-scatter":
        expected = total.chunk(size)[rank]
    else:
        expected = base if name == "Broadcast" else total / size if contender.averages else total
    return torch.allclose(contender.result, expected)


def _time(run: Run, calls: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    def timer(call: Callable[[], object]) -> Callable[[int], float]:
        guess = max(gather(min(run.seconds_each(call, 2) for _ in range(2))))
        count = max(2, round(_SAMPLE_SECONDS / max(guess, 1e-6)))
        return lambda _: run.seconds_each(call, count)

    timers = {name: timer(call) for name, call in calls.items()}
    return run.interleave(timers, range(run.repetitions(21)))


def _rows(run: Run, name: str, size: str, contenders: dict[str, _Contender]) -> list[Row]:
    for label, contender in contenders.items():
        require(_is_right(name, contender), f"{name} of {size} by {label}")
    times = _time(run, {label: contender.call for label, contender in contenders.items()})
    gigabytes = max(contenders["c10d"].source.nbytes, contenders["c10d"].result.nbytes) / 1e9
    rates = {label: gigabytes / statistics.median(times[label]) for label in times}
    return [
        {
            "Size": size,
            "By": label,
            "µs": Spread.of(times[label], 1e6),
            "Algorithm GB/s": rates[label],
            "Bus GB/s": rates[label] * BUS_FACTORS[name](dist.get_world_size()),
            "Over bucketred's time": Spread.of_ratios(times[label], times["bucketred"]),
        }
        for label in times
    ]


def _ledger(run: Run, transports: dict[str, _C.Transport]) -> Table:
    rows: list[Row] = []
    for parameters in (200, 2_000, 20_000):
        words = torch.zeros(3 + 7 * -(-parameters // 64), dtype=torch.int64)
        for label, transport in transports.items():
            words.zero_()[-1] = 1 << dist.get_rank() % 62
            transport.all_reduce_or(words)
            expected = 2 ** min(62, dist.get_world_size()) - 1
            require(words[-1].item() == expected, f"The ledger over {label}")
        times = _time(run, {key: partial(t.all_reduce_or, words) for key, t in transports.items()})
        spreads = {f"{label}, µs": Spread.of(times[label], 1e6) for label in times}
        rows.append({"Parameters": parameters, "Bytes": words.nbytes, **spreads})
    return Table("One exchange of the ledger", rows)


def measure(run: Run) -> Iterator[Table]:
    transport, is_shared = _connect(run.device, shared_memory.resolve("auto"))
    ranks, is_on_cpu = dist.get_world_size(), run.device.type == "cpu"
    sizes = _SIZES if is_on_cpu else _GPU_SIZES
    references: dict[str, _Reference] = {}
    if is_on_cpu and is_shared:
        if floor := _floor(max(sizes.values()) // 4):
            references["floor"] = floor
        if run.deepspeed:
            references["DeepSpeed"] = _deepspeed()

    for name in BUS_FACTORS:
        rows = []
        for size, length in sizes.items():
            numel = max(1, length // 4 // ranks) * ranks
            contenders = {
                "bucketred": _ours(transport, name, numel, run.device),
                "c10d": _c10d(name, numel, run.device),
            }
            if name == "All-reduce":
                contenders |= {label: prepare(numel) for label, prepare in references.items()}
            rows += _rows(run, name, size, contenders)
        way = "shared memory" if is_on_cpu and is_shared else "a c10d communicator of its own"
        note = f"bucketred goes through {way}."
        charted = ["µs"] if name == "All-reduce" else []
        yield Table(f"{name} of fp32", rows, note, charted, chart_unit="µs, less is better")

    transports = {"Shared memory": transport} if is_shared else {}
    yield _ledger(run, {**transports, "Gloo": _connect(run.device, "c10d")[0]})
