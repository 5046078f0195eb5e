"""A parameter of more than 2^31 elements, checked element by element. `make huge` runs it.

Its values are small integers, so all sums are exact. They repeat with an odd period, so an index
that wraps at a power of two finds other values.
"""

import argparse
import ctypes
import math
import mmap
import os
import sys
import time
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from support import job, world
from support.world import World

SHAPE = (32_771, 65_557)
_PERIOD = 127 << 15  # A whole number of pages, whatever their size.
_CHUNK = 1 << 21
_WEIGHTS = 1000  # The seed of the first weights. Those of gradients start at the rank.
_MAP_FIXED = 0x10

# What each case does, and the memory that it takes on N ranks, in sizes of the parameter.
CASES = {
    "plain": ("two rounds, the second in a learned plan", lambda n: n),
    "strided": ("a round in which the last rank's strides differ", lambda n: n),
    "late": ("a gradient that arrives again after its bucket has left", lambda n: 2 * n),
    "scatter": ("stage 2's slices of the mean, and their norm", lambda n: 1.2),
    "gather": ("a read of a frozen weight at stage 3", lambda n: 1 + n),
    "step": ("a step at stage 2", lambda n: 5.2 + n),
    "step3": ("a step at stage 3", lambda n: 6.2 + n),
}


def _period(seed, dtype):
    """Multiples of the number of ranks, so that a mean is an integer."""
    draw = torch.Generator().manual_seed(seed)
    numbers = torch.randint(-3, 4, (_PERIOD,), generator=draw, dtype=torch.int8)
    return (numbers * world.size()).to(dtype)


def _repeated(period, numel):
    """One file is mapped over and over onto its pages, which so take no memory until written."""
    tensor, width = torch.empty(numel, dtype=period.dtype), period.element_size()
    head = min(numel, -tensor.data_ptr() % mmap.PAGESIZE // width)
    tail = numel - (numel - head) % (mmap.PAGESIZE // width)
    for start, stop in [(0, head), (tail, numel)]:
        tensor[start:stop] = period[torch.arange(start, stop) % _PERIOD]
    place = ctypes.CDLL(None).mmap
    place.restype = ctypes.c_void_p
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    with open(os.memfd_create("period"), "wb") as file:
        file.write(period.roll(-head).view(torch.uint8).numpy())
        file.flush()
        for start in range(head, tail, _PERIOD):
            address, size = tensor.data_ptr() + start * width, min(_PERIOD, tail - start) * width
            assert place(address, size, access, flags, file.fileno(), 0) == address
    return tensor


def spread(period, shape, is_transposed=False):
    """The period, over and over in the memory of a matrix on this rank's device."""
    numel, device = math.prod(shape), world.device()
    if device.type == "cpu":
        flat = _repeated(period, numel)
    else:
        flat = period.to(device).repeat(-(-numel // _PERIOD))[:numel]
    return (flat.view(shape[::-1]).t() if is_transposed else flat.view(shape)).detach()


def assert_sum(actual, *terms):
    rows = max(1, _CHUNK // actual[0].numel())
    assert all(term.shape == actual.shape for term in terms)
    for start in range(0, len(actual), rows):
        expected = sum((term[start : start + rows] for term in terms[1:]), terms[0][start:][:rows])
        assert torch.equal(actual[start : start + rows], expected), f"Wrong from index {start} on."


class _Give(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, make_gradient):
        context.make_gradient = make_gradient
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, context.make_gradient(), None


class Giant(nn.Module):
    """In one bucket, one of the small parameters lies behind the huge one."""

    def __init__(self, shape, dtype, is_transposed=False):
        super().__init__()
        self.shape, self.dtype, self.is_transposed = shape, dtype, is_transposed
        self.before = nn.Parameter(torch.zeros(40, dtype=dtype, device=world.device()))
        self.weight = nn.Parameter(spread(_period(_WEIGHTS, dtype), shape, is_transposed))
        self.after = nn.Parameter(torch.zeros_like(self.before))

    def forward(self, seed, arrivals=1):
        period = _period(seed + world.rank(), self.dtype)

        def give(x):
            return _Give.apply(
                x, self.weight, lambda: spread(period, self.shape, self.is_transposed)
            )

        x = self.before * 1
        for _ in range(arrivals):
            x = checkpoint(give, x, use_reentrant=True)
        return (x + self.after).sum() * (2 * world.rank() + 1)

    def mean(self, seed, ranks=None):
        """One period of what these ranks add to the mean."""
        ranks = range(world.size()) if ranks is None else ranks
        return sum(_period(seed + rank, self.dtype) / world.size() for rank in ranks)

    def assert_gradients(self, *terms):
        assert_sum(self.weight.grad, *terms)
        assert self.before.grad.eq(world.size()).all() and self.after.grad.eq(world.size()).all()
        self.zero_grad()


def plain(shape, dtype):
    giant = Giant(shape, dtype)
    model = bucketred.DDP(giant, init_sync=False, bucket_cap_mb=10**5)
    for seed in (0, 10):
        model(seed).backward()
        giant.assert_gradients(spread(giant.mean(seed), shape))


def strided(shape, dtype):
    giant, last = Giant(shape, dtype, world.is_last()), world.size() - 1
    model = bucketred.DDP(giant, init_sync=False)
    model(0).backward()
    terms = spread(giant.mean(0, [last]), shape, True), spread(giant.mean(0, range(last)), shape)
    giant.assert_gradients(*terms)


def late(shape, dtype):
    giant = Giant(shape, dtype)
    model = bucketred.DDP(giant, init_sync=False, bucket_cap_mb=0)
    for _ in range(2):
        model(0).backward()
        giant.zero_grad()
    model(10, arrivals=2).backward()
    assert model.stats()["bytes_resent"] >= giant.weight.nbytes
    giant.assert_gradients(spread(2 * giant.mean(10), shape))


def _shard(giant, stage):
    optimizer = torch.optim.SGD(giant.parameters(), lr=1)
    return bucketred.shard(giant, optimizer, stage, init_sync=False)


def scatter(shape, dtype):
    giant = Giant(shape, dtype)
    model, optimizer = _shard(giant, 2)
    model(0).backward()
    norm, mean = optimizer.clip_grad_norm_(math.inf), giant.mean(0)
    shard = optimizer._table.owned[giant.weight].shard
    assert_sum(shard.gradient(), spread(mean, shape).view(-1)[shard.start : shard.stop])
    assert sum(world.gather(shard.stop - shard.start)) == math.prod(shape)
    (whole, rest), squares = divmod(math.prod(shape), _PERIOD), mean.double().square()
    expected = whole * squares.sum() + squares[:rest].sum() + 80 * world.size() ** 2
    assert math.isclose(norm, math.sqrt(expected), rel_tol=1e-4), (norm, math.sqrt(expected))


def gather(shape, dtype):
    giant = Giant(shape, dtype).requires_grad_(False)
    model, _ = bucketred.shard(giant, stage=3, init_sync=False)
    with model.serving():
        assert_sum(giant.weight, spread(_period(_WEIGHTS, dtype), shape))


def step(shape, dtype, stage=2):
    giant = Giant(shape, dtype)
    model, optimizer = _shard(giant, stage)
    model(0).backward()
    optimizer.step()
    with model.serving():
        assert_sum(giant.weight.detach(), spread(_period(_WEIGHTS, dtype) - giant.mean(0), shape))


def step3(shape, dtype):
    step(shape, dtype, 3)


def main():
    listing = "\n".join(f"{name:8} {what}" for name, (what, _) in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4], default=2)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--transports", nargs="+", default=["shm", "c10d"])
    parser.add_argument("--shape", type=int, nargs=2, default=SHAPE)
    parser.add_argument("--gigabytes", type=float, help="of the host's memory to take at most")
    args = parser.parse_args()
    shape, dtype = tuple(args.shape), getattr(torch, args.dtype)
    ranks, failures = World(args.ranks, args.backend, args.device), 0
    print(f"{math.prod(shape):,} elements of {args.dtype}, {ranks}", flush=True)
    for case in args.cases:
        for transport in args.transports if args.device == "cpu" else ["auto"]:
            need = CASES[case][1](args.ranks) * math.prod(shape) * dtype.itemsize + 1e9
            room = min(job.available_bytes(), (args.gigabytes or math.inf) * 1e9)
            began = time.monotonic()
            try:
                if args.ranks == 1 and case == "strided":
                    outcome = "not run: it needs two ranks"
                elif args.device == "cpu" and need > room:
                    outcome = f"not run: it needs {need / 1e9:.0f} GB"
                else:
                    job.run(
                        partial(globals()[case], shape, dtype), ranks, transport, 1800, room=room
                    )
                    outcome = f"passed in {time.monotonic() - began:.0f} s"
            except AssertionError as error:
                outcome, failures = f"FAILED. {error}", failures + 1
            print(f"{case}, {transport}: {outcome}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
