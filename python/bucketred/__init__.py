"""A gradient bucket reducer for PyTorch: whatever backward does on each rank, the mean is right."""

from bucketred._build import loader
from bucketred._cli import doctor

doctor.run_if_asked()
loader.load()

with loader.blaming_an_untested_torch():
    from bucketred._checkpoint.loading import load
    from bucketred._checkpoint.pretrained import load_safetensors
    from bucketred._checkpoint.saving import save
    from bucketred._checkpoint.weights import full_state_dict
    from bucketred._cli.launch import crashes as _crashes
    from bucketred._ddp import stock_shards
    from bucketred._ddp.attach import attach
    from bucketred._ddp.sharding import shard
    from bucketred._ddp.stock_hook import HookState, allreduce_hook
    from bucketred._ddp.wrapper import DDP
    from bucketred._elastic import rule as _rule
    from bucketred._errors import Error, MismatchError, PeerLost, StepAborted
    from bucketred._shard.optimizer import ShardedOptimizer
    from bucketred._util.containers import ConstantFactory  # noqa: F401  Checkpoints name it.
    from bucketred.integrations.deepspeed.entry import initialize

    stock_shards.protect()
    _rule.prepare_replacement()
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
