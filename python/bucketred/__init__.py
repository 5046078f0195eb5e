"""A gradient bucket reducer for PyTorch: whatever backward does on each rank, the mean is right."""

from bucketred import _doctor, _loader

_doctor.take_over_if_asked()
_loader.load()

with _loader.blaming_an_untested_torch():
    from bucketred import _stock_shards
    from bucketred._attach import attach
    from bucketred._checkpoint.loading import load
    from bucketred._checkpoint.pretrained import load_safetensors
    from bucketred._checkpoint.saving import save
    from bucketred._checkpoint.weights import full_state_dict
    from bucketred._ddp import DDP
    from bucketred._deepspeed.entry import initialize
    from bucketred._elastic import terms as _terms
    from bucketred._errors import Error, MismatchError, PeerLost, StepAborted
    from bucketred._hook import HookState, allreduce_hook
    from bucketred._launch import crashes as _crashes
    from bucketred._zero.entry import shard
    from bucketred._zero.optimizer import ShardedOptimizer

    _stock_shards.protect()
    _terms.prepare_replacement()
    _crashes.record_for_agent()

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
