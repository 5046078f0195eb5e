"""What the tests of `initialize` share: a config, a model that DeepSpeed can run, and a loop."""

import sys
from pathlib import Path

import torch
from torch import nn

from support import world

PEERS = Path(sys.prefix) / "peers"  # Where `make test-long` installs DeepSpeed.
WIDTH, HIDDEN = 8, 2100  # Wide enough for stage 3 to shard the weights.
STAGES = [0, 1, 2, 3]


def config(stage, **more):
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}},
        "zero_optimization": {"stage": stage},
        **more,
    }


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        y = self.last(self.first(x.to(self.first.weight.dtype)).tanh())
        return (y.float() - x.flip(-1)).square().mean()


def batch(number, rank=None):
    seed = 100 * number + (world.rank() if rank is None else rank)
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(seed)).to(world.device())


def run_steps(engine, count):
    for _ in range(count * engine.gradient_accumulation_steps()):
        engine.backward(engine(batch(engine.micro_steps)))
        engine.step()
