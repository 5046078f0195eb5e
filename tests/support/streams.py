"""Programs that use a card's streams as CUDA's rules allow."""

import contextlib
import functools

import torch

import simulated_card
from support.models import in_backward

BUSY_CYCLES = 20_000_000


@functools.cache
def side_stream(number):
    return torch.cuda.Stream()


def delayed(_, x):
    """Holds up the stream in backward, so that a missing wait reads unfinished gradients."""
    x = x.clone()
    x.register_hook(lambda gradient: torch.cuda._sleep(BUSY_CYCLES))
    return x


syncing = in_backward(torch.cuda.synchronize)


@contextlib.contextmanager
def on_a_side_stream(side=None):
    outer, side = torch.cuda.current_stream(), side or torch.cuda.Stream()
    side.wait_stream(outer)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        outer.wait_stream(side)


def on(stream, *route):
    """A stop that follows this route on another stream.

    It multiplies by one at both ends. Otherwise a residual connection hands one gradient to two
    streams, and autograd itself adds to it in place on one while the other still reads it.
    """

    def stop(module, x):
        x.record_stream(stream)
        with on_a_side_stream(stream):
            y = module(x * 1, route) * 1
        y.record_stream(torch.cuda.current_stream())
        return y

    return stop


def unasked_syncs(seed):
    """A real card has its own."""
    if simulated_card.is_active():
        return simulated_card.random_syncs(seed, probability=0.02)
    return contextlib.nullcontext()
