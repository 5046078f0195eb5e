"""A gradient bucket reducer for PyTorch: whatever backward does on each rank, the mean is right."""

from bucketred import _doctor, _loader

_doctor.take_over_if_asked()
_loader.load()

from bucketred import _stock_shards  # noqa: E402
from bucketred._attach import attach  # noqa: E402
from bucketred._checkpoint.loading import load  # noqa: E402
from bucketred._checkpoint.pretrained import load_safetensors  # noqa: E402
from bucketred._checkpoint.saving import save  # noqa: E402
from bucketred._checkpoint.weights import full_state_dict  # noqa: E402
from bucketred._ddp import DDP  # noqa: E402
from bucketred._deepspeed.entry import initialize  # noqa: E402
from bucketred._errors import Error, MismatchError, PeerLost, StepAborted  # noqa: E402
from bucketred._hook import HookState, allreduce_hook  # noqa: E402
from bucketred._zero.entry import shard  # noqa: E402
from bucketred._zero.optimizer import ShardedOptimizer  # noqa: E402

_stock_shards.protect()

__all__ = [
    "DDP",
    "Error",
    "HookState",
    "MismatchError",
    "PeerLost",
    "ShardedOptimizer",
    "StepAborted",
    "allreduce_hook",
    "attach",
    "full_state_dict",
    "initialize",
    "load",
    "load_safetensors",
    "save",
    "shard",
]
