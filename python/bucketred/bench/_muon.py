"""The time of training with Muon and AdamW: sharded, beside DDP's and DeepSpeed's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.bench._models import Workload
from bucketred.bench._report import Row, Spread, Table
from bucketred.bench._run import Run, gather, require
from bucketred.bench._training import Training, generator_for
from bucketred.bench._zero import _deepspeed, _distance, _engine, _Trainer

_STOCK, _OURS = "stock DDP", "bucketred.DDP"
_RATE, _DECAY, _WARM_UP = 1e-3, 0.01, range(2)
_STAGES = (1, 2, 3)


class _Blocks(nn.Module):
    """The matrices of a transformer's blocks. It has few tokens, so the optimizer is the cost."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        shapes = [(1, 3), (3, 1), (1, 1), (1, 4), (4, 1)] * depth
        self.embed = nn.Embedding(1024, width)  # By this name, DeepSpeed leaves it to Adam.
        self.layers = nn.ModuleList(nn.Linear(a * width, b * width) for a, b in shapes)

    def forward(self, generator: torch.Generator) -> torch.Tensor:
        tokens = torch.randint(1024, (64,), generator=generator, device="cpu")
        x = self.embed(tokens.to(self.embed.weight.device))
        for layer in self.layers:
            x = layer(x).tanh()
            x = nn.functional.rms_norm(x, x.shape[1:])
        loss: torch.Tensor = x.cumsum(1).square().mean()
        return loss


def _optimizers(module: nn.Module) -> list[optim.Optimizer]:
    named = dict(module.named_parameters())
    matrices = [named.pop(n) for n in list(named) if named[n].dim() == 2 and "embed" not in n]
    options: dict[str, Any] = {"lr": _RATE, "weight_decay": _DECAY}
    return [optim.Muon(matrices, **options), optim.AdamW(named.values(), fused=True, **options)]


def _trainer(module: nn.Module, model: nn.Module, optimizers: list[optim.Optimizer]) -> _Trainer:
    def step(number: int) -> None:
        model(generator_for(number)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return _Trainer(module, step)


def _replicated(module: nn.Module, wrap: Callable[[nn.Module], nn.Module]) -> _Trainer:
    return _trainer(module, wrap(module), _optimizers(module))


def _sharded(module: nn.Module, stage: int) -> _Trainer:
    model, optimizer = bucketred.shard(module, _optimizers(module), stage)
    return _trainer(module, model, [optimizer])


def _config(stage: int, method: str) -> dict[str, Any]:
    options = {"lr": _RATE, "weight_decay": _DECAY, "ns_method": method}
    return {"options": options, "stage": stage, "kind": "Muon"}


def _contenders(run: Run) -> dict[str, Callable[[nn.Module], _Trainer]]:
    stock = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    makers: dict[str, Callable[[nn.Module], _Trainer]] = {
        _STOCK: partial(_replicated, wrap=stock),
        _OURS: partial(_replicated, wrap=bucketred.DDP),
    }
    for stage in _STAGES:
        makers[f"bucketred {stage}"] = partial(_sharded, stage=stage)
        if run.deepspeed:  # Its "standard" iteration is that of torch's Muon.
            makers[f"DeepSpeed {stage}"] = partial(_deepspeed, **_config(stage, "standard"))
    for stage in _STAGES if run.deepspeed else ():
        ours = partial(_engine, initialize=bucketred.initialize, **_config(stage, "gram"))
        makers[f"bucketred {stage}, gram"] = ours
        makers[f"DeepSpeed {stage}, gram"] = partial(_deepspeed, **_config(stage, "gram"))
    return makers


def _table(run: Run, workload: Workload) -> Table:
    training = Training(run, workload)
    makers = _contenders(run)
    trainers = {label: make(copy.deepcopy(training.module())) for label, make in makers.items()}
    for trainer in trainers.values():
        for number in _WARM_UP:
            trainer.step(number)

    # Muon works in bf16 and magnifies what that rounds, so this goes by the whole way moved.
    plain = trainers[_STOCK].module
    tolerance = 0.3 * _distance(plain.parameters(), training.module())
    errors = {
        label: _distance(map(each.whole, each.module.parameters()), plain)
        for label, each in trainers.items()
    }
    wrong = set().union(*gather({label for label in errors if not errors[label] <= tolerance}))
    require(not any(label.startswith("bucketred") for label in wrong), "bucketred's Muon step")

    def seconds(trainer: _Trainer, number: int) -> float:
        return run.seconds(partial(trainer.step, number))

    numbers = range(_WARM_UP.stop, _WARM_UP.stop + run.repetitions(workload.repetitions))
    times = run.interleave({key: partial(seconds, each) for key, each in trainers.items()}, numbers)
    rows = []
    for label in trainers:
        row: Row = {"Trainer": label, "Step, ms": Spread.of(times[label], 1e3)}
        if label.startswith("bucketred "):
            peers = {} if label.endswith("gram") else {_STOCK: _STOCK, _OURS: _OURS}
            peers[label.replace("bucketred", "DeepSpeed")] = "DeepSpeed's"
            for peer, heading in peers.items():
                if peer in times:
                    row[f"Times as fast as {heading}"] = Spread.of_ratios(times[peer], times[label])
        rows.append(row)
    note = "\n".join(f'"{it}" reaches other weights than stock DDP.' for it in sorted(wrong))
    title = f"Muon with AdamW. {training.title}"
    return Table(title, rows, note, ["Step, ms"], "ms a step, less is better")


def measure(run: Run) -> Iterator[Table]:
    depth, width = (1, 32) if run.is_small else (2, 128) if run.device.type == "cpu" else (8, 1024)
    title = f"{depth} blocks of width {width}"
    yield _table(run, Workload(title, partial(_Blocks, depth, width), repetitions=7))
