"""The runs whose files are in tests/data/<commit>, and an oracle that needs only plain torch.

To write the files of a commit, put its package on the path, and run this file under
`torchrun --nproc-per-node 2` with the folder as its argument. So it imports no other test support.
"""

import argparse
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import bucketred

SAVED_STEPS = 2
ENGINE_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 2},
    "fp16": {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 1, "hysteresis": 3},
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {
            "warmup_min_lr": 0.01,
            "warmup_max_lr": 0.09,
            "warmup_num_steps": 8,
            "warmup_type": "linear",
        },
    },
}
CLIENT_STATE = {"epoch": 3, "arguments": argparse.Namespace(name="run", rate=0.5)}


def _eighths(like, shift):
    """Every 16-bit type holds these exactly, and also the mean of two."""
    numbers = (torch.arange(like.numel(), device=like.device) * 7 + shift) % 17 - 8
    return numbers.view(like.shape) / 8


class Model(nn.Linear):
    """Two ranks cut its weight, and one holds its bias. Its gradients depend on no weight."""

    def __init__(self, seed=0):
        super().__init__(25, 21)
        for parameter in self.parameters():
            parameter.data = _eighths(parameter, seed)

    def forward(self, step, rank):
        return sum((p.float() * _eighths(p, 3 * step + rank)).sum() for p in self.parameters())


def adamw(module, lr=0.01):
    return torch.optim.AdamW(module.parameters(), lr=lr, weight_decay=0.1)


def oracle(rates):
    """The fp32 weights of two ranks after a step at each learning rate."""
    optimizer = adamw(module := Model())
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        ((module(step, 0) + module(step, 1)) / 2).backward()
        optimizer.step()
    return module.state_dict()


def sharded(module, stage, lr=0.01):
    return bucketred.shard(module, adamw(module, lr), stage, dtype=torch.bfloat16, bucket_cap_mb=0)


def train(model, optimizer, steps):
    for step in steps:
        model(step, dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()


def engine_for(module):
    return bucketred.initialize(
        model=module, model_parameters=module.parameters(), config=ENGINE_CONFIG
    )[0]


def train_engine(engine, steps):
    for step in steps:
        engine.backward(engine(step, dist.get_rank()))
        engine.step()


def extra(has_factories):
    """One of each container that `save` takes. 694e0e5 refused deques and defaultdicts."""
    values = [
        OrderedDict(b=1, a=(2.5, {3}, frozenset([4]))),
        Counter("aab"),
        {(1, 2): b"ab", 3: range(4), None: 1j, "t": torch.float16, "s": torch.Size([2])},
        [np.float64(1.5), np.arange(3, dtype=np.uint32), torch.arange(3.0), 2**100, True],
    ]
    with_factories = [
        deque([1, 2], maxlen=3),
        defaultdict(list, a=[defaultdict(None, b=2)]),
        defaultdict(lambda: defaultdict(list), a=defaultdict(list, b=[1])),
    ]
    return values + with_factories * has_factories


def write(folder, has_factories):
    model, optimizer = sharded(Model(), 3)
    train(model, optimizer, range(SAVED_STEPS))
    bucketred.save(folder / "stage3", model, optimizer, extra(has_factories))

    model, optimizer = sharded(Model(), 2)
    train(model, optimizer, range(SAVED_STEPS))
    state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, folder / f"state-dicts-rank{dist.get_rank()}.pt")

    train_engine(engine := engine_for(Model()), range(SAVED_STEPS))
    engine.save_checkpoint(folder / "engine", client_state=CLIENT_STATE)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    write(Path(sys.argv[1]), has_factories="--no-factories" not in sys.argv)
    dist.destroy_process_group()
