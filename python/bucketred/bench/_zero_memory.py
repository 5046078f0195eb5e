"""Peak memory of sharded training with bf16 weights and Adam, beside ZeRO's formulas."""

import random
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred.bench._allocations import recording
from bucketred.bench._run import Run, gather
from bucketred.bench._table import Cell, Table

_MIB = 2**20
_EXPERTS = 64
PHASES = ("First step", "Accumulation", "Idle experts", "Ranks diverge")


class _Experts(nn.Module):
    """With one token, so that activations are next to nothing."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width, dtype=dtype) for _ in range(_EXPERTS))

    def forward(self, chosen: Sequence[int]) -> torch.Tensor:
        x = torch.ones_like(next(self.parameters())[:1])
        for number in chosen:
            x = self.experts[number](x).tanh()
        return x.float().sum()


def formula(stage: int, ranks: int) -> float:
    """Bytes a parameter."""
    return {1: 4 + 12 / ranks, 2: 2 + 14 / ranks, 3: 16 / ranks}[stage]


def peaks(device: torch.device, stage: int, width: int, cap_mb: float) -> dict[str, float]:
    """Bytes a parameter in each phase, weights included, on the rank that takes most."""
    with recording(device) as usage:
        usage.begin(PHASES[0])
        with torch.device("meta") if stage == 3 else device:
            module = _Experts(width, torch.bfloat16)
        # The profiler misses frees on Gloo's threads, which is where a broadcast's memory goes.
        model, optimizer = bucketred.shard(
            module,
            torch.optim.Adam(module.parameters()),
            stage,
            bucket_cap_mb=cap_mb,
            init_sync=False,
            device=device if stage == 3 else None,
        )
        for parameter in module.parameters() if stage == 3 else ():
            parameter.data.copy_(torch.full((), 1 / width))

        def step(*batches: Sequence[int]) -> None:
            with model.no_sync():
                for chosen in batches[:-1]:
                    model(chosen).backward()
            model(batches[-1]).backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()

        step(range(_EXPERTS))
        usage.begin(PHASES[1])
        step(*[range(_EXPERTS)] * 3)
        usage.begin(PHASES[2])
        for number in range(2):  # Each rank leaves out its own quarter, and all the last expert.
            idle = (number + dist.get_rank()) % 4
            step([expert for expert in range(_EXPERTS - 1) if expert % 4 != idle])
        if stage == 3:  # Each rank has its own order and number of calls, with repeats.
            usage.begin(PHASES[3])
            own, count = random.Random(dist.get_rank()), _EXPERTS >> dist.get_rank() % 4
            step([*own.sample(range(_EXPERTS), count), *own.choices(range(_EXPERTS), k=2)])
    numel, everyone = sum(map(torch.numel, module.parameters())), gather(usage.peaks)
    return {phase: max(each[phase] for each in everyone) / numel for phase in usage.peaks}


def measure(run: Run) -> Iterator[Table]:
    width, cap_mb = (1024, 8) if run.device.type == "cpu" else (4096, 25)
    numel, rows = _EXPERTS * width * (width + 1), []
    for stage in (1, 2, 3):
        found = peaks(run.device, stage, width, cap_mb)
        expected = formula(stage, dist.get_world_size())
        beyond = (max(found.values()) - expected) * numel / (cap_mb * _MIB)
        row: dict[str, Cell] = {"Stage": stage, "Formula": expected}
        row |= {phase: found.get(phase) for phase in PHASES}
        rows.append({**row, "Buckets beyond it": beyond})
    title = f"Sharded memory: {numel / 1e6:,.1f}M parameters in bf16, buckets of {cap_mb} MiB"
    yield Table(title, rows, "Bytes a parameter at the peak, on the rank that takes most.")
