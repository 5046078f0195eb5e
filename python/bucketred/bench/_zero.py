"""The time and memory of sharded training: bucketred's stages, beside torch's and DeepSpeed's."""

import copy
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.bench._models import Experts, Workload
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import MIB, Run, gather, recording, require
from bucketred.bench._training import WARM_UP, Training, generator_for, time_steps, workloads

_ADAM = {"lr": 1e-5, "eps": 1e-6, "weight_decay": 0.01}
_TORCH_ZERO, _FSDP2 = "ZeroRedundancyOptimizer", "FSDP2"
_EXPERTS = 64
PHASES = ("First step", "Accumulation", "Idle experts", "Ranks diverge")


@dataclass
class _Trainer:
    module: nn.Module
    step: Callable[[int], None]
    whole: Callable[[nn.Parameter], torch.Tensor] = torch.Tensor.detach  # May be collective.


_Maker = Callable[[nn.Module, dict[str, Any]], _Trainer]  # Takes a module and Adam's settings.


def _ordinary(module: nn.Module, model: nn.Module, optimizer: torch.optim.Optimizer) -> _Trainer:
    def step(number: int) -> None:
        model(generator_for(number)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return _Trainer(module, step)


def _ours(module: nn.Module, adam: dict[str, Any], stage: int, **options: Any) -> _Trainer:
    optimizer = torch.optim.AdamW(module.parameters(), **adam)
    return _ordinary(module, *bucketred.shard(module, optimizer, stage, **options))


def _torch_zero(module: nn.Module, adam: dict[str, Any], workload: Workload) -> _Trainer:
    """With the two settings that spare it copies."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It takes seconds to import.

    model = DistributedDataParallel(module, gradient_as_bucket_view=True, **workload.stock_needs)
    optimizer = ZeroRedundancyOptimizer(
        module.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **adam
    )
    return _ordinary(module, model, optimizer)


def _fsdp2(module: nn.Module, adam: dict[str, Any]) -> _Trainer:
    """A unit for each member of a list of layers, as its tutorial has it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(module.parameters()).device.type, (dist.get_world_size(),))
    for layer in [*getattr(module, "layers", []), *getattr(module, "experts", []), module]:
        if any(True for _ in layer.parameters()):
            fully_shard(layer, mesh=mesh)
    trainer = _ordinary(module, module, torch.optim.AdamW(module.parameters(), **adam))
    trainer.whole = lambda parameter: cast(Any, parameter).detach().full_tensor()
    return trainer


def _engine(
    module: nn.Module, options: dict[str, Any], stage: int, initialize: Any, kind: str
) -> _Trainer:
    """DeepSpeed's or ours, on one config."""
    weight = next(module.parameters())
    # Its default buckets have 500M elements, which it would allocate for every model.
    bucket = sum(map(torch.numel, module.parameters()))
    zero = {"stage": stage, "reduce_bucket_size": min(bucket, 500_000_000)}
    if kind == "Muon" and stage == 3:  # DeepSpeed refuses it otherwise.
        zero["reduce_scatter"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "steps_per_print": 10**9,
        "gradient_clipping": 0,
        "bf16": {"enabled": weight.dtype == torch.bfloat16},
        "optimizer": {"type": kind, "params": {**options, "torch_adam": True}},
        "zero_optimization": zero,
    }
    parameters = module.parameters()
    engine = initialize(model=module, model_parameters=parameters, config=config)[0]

    def step(number: int) -> None:
        engine.backward(engine(generator_for(number)))
        engine.step()

    return _Trainer(module, step)


def _deepspeed(
    module: nn.Module, options: dict[str, Any], stage: int, kind: str = "AdamW"
) -> _Trainer:
    os.environ.setdefault("DS_ACCELERATOR", next(module.parameters()).device.type)
    try:
        deepspeed = importlib.import_module("deepspeed")
    except ImportError as error:
        sys.exit(f"--deepspeed needs DeepSpeed: {error}")

    def whole(parameter: nn.Parameter) -> torch.Tensor:
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    return _Trainer(module, _engine(module, options, stage, deepspeed.initialize, kind).step, whole)


def _in_lock_step(module: nn.Module, adam: dict[str, Any], make: _Maker) -> _Trainer:
    if isinstance(module, Experts):
        module.runs_idle_experts = True
    return make(module, adam)


def _contenders(run: Run, workload: Workload, stages: tuple[int, ...]) -> dict[str, _Maker]:
    # Where ranks differ, or a gradient arrives twice, the others abort, hang or train wrongly.
    is_regular = not workload.stock_needs
    makers: dict[str, _Maker] = {}
    suits_peers = is_regular or (3 in stages and workload.build is Experts)
    if 3 not in stages or not is_regular:
        makers[_TORCH_ZERO] = partial(_torch_zero, workload=workload)
    if 3 in stages and suits_peers:
        makers[_FSDP2] = partial(_in_lock_step, make=_fsdp2)
    for stage in stages:
        if run.deepspeed and suits_peers:
            theirs = partial(_deepspeed, stage=stage)
            makers[f"DeepSpeed {stage}"] = partial(_in_lock_step, make=theirs)
        makers[f"bucketred {stage}"] = partial(_ours, stage=stage)
        if run.device.type == "cpu":
            over_gloo: dict[str, Any] = {"process_group": run.second_group, "transport": "c10d"}
            makers[f"bucketred {stage}, c10d"] = partial(_ours, stage=stage, **over_gloo)
    return makers


def _train_plainly(module: nn.Module, adam: dict[str, Any], steps: int) -> nn.Module:
    """With fp32 masters, and an all-reduce for each gradient that any rank has."""
    masters = [each.detach().float().clone() for each in module.parameters()]
    optimizer = torch.optim.AdamW(masters, **adam)
    for number in range(steps):
        module.zero_grad()
        module(generator_for(number)).backward()
        used = gather([each.grad is not None for each in module.parameters()])
        for master, each, *flags in zip(masters, module.parameters(), *used, strict=True):
            master.grad = None
            if any(flags):
                master.grad = torch.zeros_like(master) if each.grad is None else each.grad.float()
                dist.all_reduce(master.grad.div_(dist.get_world_size()))
        optimizer.step()
        for master, each in zip(masters, module.parameters(), strict=True):
            each.data.copy_(master)
    return module


def _distance(weights: Iterable[torch.Tensor], other: nn.Module) -> float:
    pairs = zip(weights, other.parameters(), strict=True)
    return float(torch.stack([(a.data.float() - b.data).norm() for a, b in pairs]).norm())


def _table(run: Run, workload: Workload, stages: tuple[int, ...], is_fused: bool) -> Table:
    training = Training(run, workload)
    adam = {**_ADAM, "fused": True} if is_fused else _ADAM
    makers = _contenders(run, workload, stages)
    trainers = {key: make(copy.deepcopy(training.module()), adam) for key, make in makers.items()}
    for trainer in trainers.values():
        for number in WARM_UP:
            trainer.step(number)

    # Adam magnifies the rounding of a gradient near zero, so this goes by the whole way moved.
    plain = _train_plainly(copy.deepcopy(training.module()), adam, len(WARM_UP))
    moved = _distance(plain.parameters(), training.module())
    tolerance = moved * (0.05 if workload.dtype == torch.float32 else 0.3)
    errors = {
        label: _distance(map(each.whole, each.module.parameters()), plain)
        for label, each in trainers.items()
    }
    wrong = set().union(*gather({label for label in errors if not errors[label] <= tolerance}))
    require(not any(label.startswith("bucketred") for label in wrong), "bucketred's sharded step")
    del plain

    steps = {label: trainer.step for label, trainer in trainers.items()}
    times = time_steps(run, steps, min(30, workload.repetitions))
    rows = []
    for label in trainers:
        row: Row = {"Trainer": label, "Step, ms": Spread.of(times[label], 1e3)}
        if label.startswith("bucketred"):
            stage = label.split()[1][0]
            peers = {_TORCH_ZERO: "torch's", _FSDP2: _FSDP2, f"DeepSpeed {stage}": "DeepSpeed's"}
            for peer, heading in peers.items():
                if peer in times:
                    row[f"Times as fast as {heading}"] = Spread.of_ratios(times[peer], times[label])
        rows.append(row)
    note = "\n".join(f'"{it}" reaches other weights than plain training.' for it in sorted(wrong))
    sharded = "Sharded parameters," if 3 in stages else "Sharded"
    title = f"{sharded} {'fused ' if is_fused else ''}AdamW. {training.title}"
    return Table(title, rows, note, ["Step, ms"], "ms a step, less is better")


def measure(run: Run, usual: list[str], stages: tuple[int, ...]) -> Iterator[Table]:
    for workload in workloads(run, usual):
        for is_fused in (False, True):
            yield _table(run, workload, stages, is_fused)
            gc.collect()


class _ExpertChain(nn.Module):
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
            module = _ExpertChain(width, torch.bfloat16)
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


def measure_memory(run: Run) -> Iterator[Table]:
    """The peak with bf16 weights and Adam, beside ZeRO's formulas."""
    width, cap_mb = (1024, 8) if run.device.type == "cpu" else (4096, 25)
    numel, rows = _EXPERTS * width * (width + 1), []
    for stage in (1, 2, 3):
        found = peaks(run.device, stage, width, cap_mb)
        expected = formula(stage, dist.get_world_size())
        beyond = (max(found.values()) - expected) * numel / (cap_mb * MIB)
        row: Row = {"Stage": stage, "Formula": expected}
        row |= {phase: found.get(phase) for phase in PHASES}
        rows.append({**row, "Buckets beyond it": beyond})
    title = f"Sharded memory: {numel / 1e6:,.1f}M parameters in bf16, buckets of {cap_mb} MiB"
    yield Table(title, rows, "Bytes a parameter at the peak, on the rank that takes most.")
