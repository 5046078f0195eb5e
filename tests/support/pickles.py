"""A wrapper of each kind that can be pickled.

The files in tests/data/wrappers-694e0e5 were written from tests/, with that release on PYTHONPATH:

    torchrun --standalone --nproc-per-node 1 -m support.pickles data/wrappers-694e0e5
"""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

import bucketred

LOW = torch.bfloat16


class Subclass(DistributedDataParallel):
    """The user's own, of the stock wrapper."""


def network():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))
    module.register_buffer("level", torch.ones(2))
    return module


def _hooked(state, hook):
    model = bucketred.DDP(network())
    model.register_comm_hook(state, hook)
    return model


KINDS = {
    "plain": lambda: bucketred.DDP(network(), bucket_cap_mb=3, check_replicas_every=2),
    "mixed-precision": lambda: bucketred.DDP(
        network(), mixed_precision=_MixedPrecision(param_dtype=LOW, buffer_dtype=LOW)
    ),
    "our-hook": lambda: _hooked(bucketred.HookState(), bucketred.allreduce_hook),
    "power-sgd": lambda: _hooked(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook),
    "attached": lambda: bucketred.attach(DistributedDataParallel(network())),
    "attached-subclass": lambda: bucketred.attach(Subclass(network())),
    "stage-3": lambda: bucketred.shard(network(), stage=3)[0],
}


def write(folder):
    dist.init_process_group("gloo")
    for kind, make in KINDS.items():
        model = make()
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(model))
        torch.save(model, folder / f"{kind}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    from support import pickles  # So that the files name `Subclass` by that module.

    pickles.write(Path(sys.argv[1]))
