"""What the tests of `initialize` share: a config, a model that DeepSpeed can run, and a loop."""

import sys
from pathlib import Path

import torch
from torch import nn

from support import world

PEERS = Path(sys.prefix) / "peers"  # Where `make test-long` installs DeepSpeed.
LOW_BIT = Path(sys.prefix) / "low-bit"  # And bitsandbytes, torchao and schedulefree.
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


class Dials(nn.Module):
    """Its loss number k has a gradient of 1 in element k of the weight."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(20_000, 1, bias=False)
        nn.init.zeros_(self.inner.weight)

    def forward(self, number, plus=0):
        picked = self.inner.weight.new_zeros(self.inner.in_features)
        picked[number] = 1
        return self.inner(picked).float().sum() + plus


def dials_config(stage, micro_batches, **more):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
        **more,
    }


def _assign_none(engine):
    for parameter in engine.parameters():
        parameter.grad = None


CLEARS = {
    "engine": lambda engine: engine.zero_grad(),
    "optimizer": lambda engine: engine.optimizer.zero_grad(),
    "optimizer, to zero": lambda engine: engine.optimizer.zero_grad(set_to_none=False),
    "parent": lambda engine: nn.Sequential(engine.module).zero_grad(),
    "submodule, to zero": lambda engine: engine.module.inner.zero_grad(set_to_none=False),
    "assignment": _assign_none,
}


def _clear_before_backward(engine, clear):
    for number in range(2):
        loss = engine(number)
        clear(engine)
        engine.backward(loss)
        engine.step()


def _clear_before_step(engine, clear, backward=lambda engine, loss: engine.backward(loss)):
    for number in range(2):
        backward(engine, engine(number))
        if number == 1:
            clear(engine)
        engine.step()


def _clear_after_plain_backward(engine, clear):
    _clear_before_step(engine, clear, lambda _, loss: loss.backward())


def _clear_between_two_losses(engine, clear):
    for number in range(2):
        engine.backward(engine(number))
        if number == 0:
            clear(engine)
            engine.backward(engine(2))
        engine.step()


def _add_plain_backward(engine, clear):
    clear(engine)
    for number in range(2):
        engine(number).backward()
        engine.backward(engine(number + 2), scale_wrt_gas=number == 0)
        engine.step()


def _really_clears(stage, who):
    return stage == 0 or (stage == 3 and who.startswith("optimizer"))


def _first_of_two(stage, who):
    return 0 if stage == 1 or _really_clears(stage, who) else 0.5


def _after_last(stage, who):
    return [0] * 4 if _really_clears(stage, who) else [0.5, 0.5, 0, 0]


# One step of two micro-batches on `Dials`, and how far DeepSpeed 0.20.3 moves the weight in it.
PROGRAMS = {
    "zero_grad between micro-batches": (
        _clear_before_backward,
        lambda stage, who: [_first_of_two(stage, who), 0.5, 0, 0],
    ),
    "zero_grad before step": (_clear_before_step, _after_last),
    "zero_grad between two losses": (
        _clear_between_two_losses,
        lambda stage, who: [_first_of_two(stage, who), 0.5, 0.5, 0],
    ),
    "plain backward, then zero_grad": (_clear_after_plain_backward, _after_last),
    "plain backward beside the engine's": (_add_plain_backward, lambda *_: [0.5, 0.5, 0.5, 1]),
}
