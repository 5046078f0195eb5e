"""A gradient bucket reducer for PyTorch: whatever backward does on each rank, the mean is right."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from bucketred._build import loader as _loader

if sys.argv[1:2] == ["doctor"]:  # It has to run even if the rest of this file would fail.
    importlib.import_module("bucketred._cli.doctor.command").run_if_asked()
_loader.load()

with _loader.blaming_an_untested_torch():
    from bucketred import _compat
    from bucketred._comm.identity import is_replacement as _is_replacement
    from bucketred._compat import elastic as _elastic_compat
    from bucketred._ddp import stock_shards as _stock_shards
    from bucketred._ddp.attach import attach
    from bucketred._ddp.stock_hook import HookState, allreduce_hook
    from bucketred._ddp.wrapper import DDP
    from bucketred._errors import Error, MismatchError, PeerLost, StepAborted

    _compat.wrap_stock_broadcast(_stock_shards.sparing_shards)
    if _is_replacement():  # Its script has yet to make the default group.
        _elastic_compat.connect_nccl_lazily()
    if "_BUCKETRED_CRASHES" in os.environ:  # `bucketred run` has started this process.
        importlib.import_module("bucketred._cli.launch.crashes").record_for_agent()

# The module of each name that loads on first use.
_LAZY = {
    "ShardedOptimizer": "_shard.optimizer",
    "full_state_dict": "_checkpoint.weights",
    "initialize": "integrations.deepspeed.entry",
    "load": "_checkpoint.save_load",
    "load_safetensors": "_checkpoint.pretrained",
    "save": "_checkpoint.save_load",
    "shard": "_ddp.sharding",
    # These are not public. Pickles name them here, so that their files may move.
    "ConstantFactory": "_util.serialize",
    "WarmupCosineLR": "integrations.deepspeed.schedules",
    "WarmupDecayLR": "integrations.deepspeed.schedules",
    "WarmupLR": "integrations.deepspeed.schedules",
}
# Older pickles name the schedules by this path.
for _path in ("_deepspeed", "_deepspeed.schedules"):
    sys.modules[f"bucketred.{_path}"] = sys.modules[__name__]

if TYPE_CHECKING:
    from bucketred._checkpoint.pretrained import load_safetensors
    from bucketred._checkpoint.save_load import load, save
    from bucketred._checkpoint.weights import full_state_dict
    from bucketred._ddp.sharding import shard
    from bucketred._shard.optimizer import ShardedOptimizer
    from bucketred.integrations.deepspeed.entry import initialize
else:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'bucketred' has no attribute {name!r}")
        with _loader.blaming_an_untested_torch():
            value = getattr(importlib.import_module(f"bucketred.{_LAZY[name]}"), name)
        return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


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
