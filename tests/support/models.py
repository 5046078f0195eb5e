"""Small models and programs. All of them live on this rank's device."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import world

WIDTH = 8
LAYER_BYTES = (WIDTH * WIDTH + WIDTH) * 4
SMALL_BUCKETS = LAYER_BYTES / 2**20  # A `bucket_cap_mb` of about one layer.

both_ways = pytest.mark.parametrize("around", [False, True], ids=["through", "around"])


def linear(inputs=WIDTH, outputs=WIDTH, **options):
    return nn.Linear(inputs, outputs, **options).to(world.device())


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=world.device())


def batch(dtype=torch.float32):
    """It requires a gradient, as the input of a reentrant checkpoint must."""
    return randn(4, WIDTH, dtype=dtype).requires_grad_()


def loss_of(output):
    return (output.abs() if output.is_complex() else output).square().mean()


def train(model, *args):
    loss_of(model(batch(), *args)).backward()


def called(around):
    """The program of one step, through the wrapper or around it."""
    return lambda model: train(model.module if around else model)


def along(*route):
    """The program of one step of a `Chain` along this route."""
    return lambda model: train(model, route)


def reentrant(*route):
    return lambda chain, x: checkpoint(chain, x, route, use_reentrant=True)


def recomputed(*route):
    return lambda chain, x: checkpoint(chain, x, route, use_reentrant=False)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


def in_backward(action):
    """A stop at which backward calls `action`."""
    return lambda _, x: _InBackward.apply(x, action)


class Boom(Exception):
    """The user's own error."""


def _explode():
    raise Boom("boom")


bomb = in_backward(_explode)


class Chain(nn.Module):
    """Layers that forward visits along a route, by default each one once.

    A stop on a route is a layer's number, or a function of the chain and the activations.
    """

    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(linear() for _ in range(depth))

    def forward(self, x, route=None):
        for stop in range(len(self.layers)) if route is None else route:
            x = stop(self, x) if callable(stop) else _residual(self.layers[stop], x)
        return x


def _residual(layer, x):
    dtype = next(layer.parameters()).dtype
    return x + layer(x.to(dtype)).tanh().to(x.dtype)


def unruly(model):
    """A step of a `Chain` of 4 that stock DDP cannot reduce. No rank uses layer 3."""
    train(model, [0, *[reentrant(1)] * (1 + world.rank()), *([2] if world.is_last() else [])])


class Bag(nn.Module):
    """Loose parameters. Forward is the function that it is given."""

    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            setattr(self, name, nn.Parameter(tensor))

    def forward(self, function):
        return function(self)


def weigh_all(model):
    """A step of a `Bag` in which every parameter gets a random gradient."""

    def loss(bag):
        return sum(loss_of(p * randn(*p.shape, dtype=p.dtype)) for p in bag.parameters())

    model(loss).backward()


def ranked(size=3):
    return torch.full((size,), float(world.rank()), device=world.device())


def marked_by_rank():
    module = Chain(1)
    module.mark = nn.Parameter(ranked())
    module.frozen = nn.Parameter(ranked(), requires_grad=False)
    module.register_buffer("state", ranked())
    module.register_buffer("cache", ranked(), persistent=False)
    return module


def marks(module):
    return [int(each[0]) for each in (module.mark, module.frozen, module.state, module.cache)]
