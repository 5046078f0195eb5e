"""Training on uneven inputs, and the same training in one process."""

import copy

import torch

from support import world
from support.models import train
from support.oracle import Plain, assert_same_on_all_ranks


def steps_of(rank):
    """Rank 0 is the first to run out, and rank 1 the last."""
    return [2, 5, 0][rank % 3]


def seeded(program, model, rank, step):
    torch.manual_seed(100 * rank + step)
    program(model, rank, step)


def ordinary(model, rank, step):
    train(model)


def sgd(parameters, make=torch.optim.SGD):
    return make(parameters, lr=0.1, momentum=0.5)


def in_one_process(module, program, divides_by_all=True):
    plain = Plain(copy.deepcopy(module))
    optimizer = sgd(plain.parameters())
    for step in range(max(map(steps_of, range(world.size())))):
        active = [rank for rank in range(world.size()) if step < steps_of(rank)]
        optimizer.zero_grad()
        for rank in active:
            seeded(program, plain, rank, step)
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad /= world.size() if divides_by_all else len(active)
        optimizer.step()
    return plain.module


def train_unevenly(model, optimizer, context, program):
    """It clears the gradients before a step, so a rank that joins has stale ones."""
    with context:
        for step in range(steps_of(world.rank())):
            optimizer.zero_grad()
            seeded(program, model, world.rank(), step)
            optimizer.step()


def assert_trained_like(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(module.state_dict())
