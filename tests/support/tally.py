"""A random run whose gradients and weights are known in closed form, so a round costs little.

Every rank draws the routes of all. A parameter is a multiple of one ramp, and so is its gradient.
"""

import collections
import contextlib
import random
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from support import world
from support.models import Boom, bomb

_SIZES = [1, 7, 300, 700, 1500, 9000]
_COUNT = 8
_RAMP = torch.linspace(1, 2, max(_SIZES), dtype=torch.float64)


class _Use(NamedTuple):
    number: int
    factor: int
    is_nested: bool


class _Ramps(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.ramps = nn.ParameterList(_RAMP[:size].clone() for size in sizes)

    def forward(self, route, fails):
        x = self._add(torch.zeros((), dtype=torch.float64), 0, 1)
        for at, (number, factor, is_nested) in enumerate(route):
            if is_nested:
                x = checkpoint(
                    self._add, x, number, factor, use_reentrant=True, preserve_rng_state=False
                )
            else:
                x = self._add(x, number, factor)
            x = bomb(self, x) if fails and at == len(route) // 2 else x
        return x

    def _add(self, x, number, factor):
        ramp = self.ramps[number]
        return x.add(ramp.dot(_RAMP[: len(ramp)]), alpha=factor)


class Tally:
    """Stage 0 is `DDP`. Parameter 0 is on every route, and is never changed."""

    def __init__(self, seed, stage):
        self._draw, self._stage = random.Random(seed), stage
        module = _Ramps([*_SIZES, *self._draw.choices(_SIZES, k=_COUNT - len(_SIZES))])
        self._ramps, self._levels = module.ramps, [1.0] * _COUNT
        self.rounds = 0
        if stage:
            optimizer = torch.optim.SGD(module.parameters(), lr=1)
            self.model, self._optimizer = bucketred.shard(
                module, optimizer, stage, bucket_cap_mb=0.01
            )
        else:
            self.model = bucketred.DDP(module, bucket_cap_mb=0.002)

    def play_era(self):
        """Each rank mostly repeats a habit, so that the plan follows it and is proved wrong."""
        draw = self._draw
        if draw.random() < 0.3:
            self._change(draw.randrange(1, _COUNT))
        awake, whim = draw.sample(range(1, _COUNT), draw.randint(2, 6)), draw.choice([0, 0.1, 0.5])
        habits = [self._draw_route(awake) for _ in range(world.size())]
        for _ in range(draw.randint(5, 30)):
            batches = [
                [self._draw_route(awake) if draw.random() < whim else habit for habit in habits]
                for _ in range(2 if draw.random() < 0.1 else 1)
            ]
            self.model.zero_grad()
            if draw.random() < 0.04:
                self._fail(batches, draw.randrange(world.size()))
            else:
                self._train(batches)
                self._check(batches)
            self.rounds += 1
        for ramp, level in zip(self._ramps, self._levels, strict=True):
            _assert_multiple(ramp.detach(), level)

    def _draw_route(self, awake):
        draw = self._draw
        numbers = draw.choices(awake, k=draw.randint(1, 4))
        return [_Use(n, draw.choice([-2, -1, 1, 2]), draw.random() < 0.3) for n in numbers]

    def _change(self, number):
        ramp, fresh = self._ramps[number], _RAMP[: self._draw.choice(_SIZES)].clone()
        how = "freeze" if self._stage else self._draw.choice(["freeze", "resize", "replace"])
        ramp.grad = None
        if how == "freeze" or not ramp.requires_grad:
            ramp.requires_grad_(not ramp.requires_grad)
        elif how == "resize":
            ramp.data = fresh
        else:
            self._ramps[number] = nn.Parameter(fresh)

    def _train(self, batches, fails=False):
        for routes in batches:
            is_last = routes is batches[-1]
            with contextlib.nullcontext() if is_last else self.model.no_sync():
                self.model(routes[world.rank()], fails and is_last).backward()
        if self._stage:
            self._optimizer.step()

    def _check(self, batches):
        """A sharded run's errors add up in its weights, which the era's end checks."""
        means = collections.Counter({0: len(batches)})
        for use in (use for routes in batches for route in routes for use in route):
            if self._ramps[use.number].requires_grad:
                means[use.number] += use.factor / world.size()
        for number, ramp in enumerate(self._ramps):
            assert (ramp.grad is None) == (number not in means), f"Round {self.rounds}: {batches}"
            if self._stage:
                self._levels[number] -= means[number]
            elif number in means:
                _assert_multiple(ramp.grad, means[number])

    def _fail(self, batches, failing):
        expected = Boom if world.rank() == failing else bucketred.StepAborted
        try:
            self._train(batches, world.rank() == failing)
            raise AssertionError(f"Round {self.rounds} was not voided.")
        except expected:
            self.model.abort_step()
        assert all(ramp.grad is None for ramp in self._ramps)


def _assert_multiple(tensor, factor):
    error = tensor.sub(_RAMP[: len(tensor)], alpha=factor).abs().max().item()
    assert error < 1e-6, f"A tensor of {len(tensor)} elements is off by {error}."
