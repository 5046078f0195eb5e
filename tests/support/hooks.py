"""Comm hooks and their states."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from support import world


def done(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


def averaging(calls, bucket):
    """Notes each bucket's parameters."""
    calls.append([id(parameter) for parameter in bucket.parameters()])
    buffer = bucket.buffer()
    dist.all_reduce(buffer)
    return done(buffer / world.size())


def power_sgd(**options):
    return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, **options)
