"""What the tests of stage 3 share."""

import pytest
import torch

import bucketred
from bucketred._shard.unshard.sharded_param import ShardedParameter
from support import world
from support.models import SMALL_BUCKETS

# Shared memory, a serving thread, and turns on NCCL.
on_every_gather_backend = pytest.mark.ranks(2, transports=("auto", "c10d", "card"))


def sharded_names(module):
    return [name for name, p in module.named_parameters() if isinstance(p, ShardedParameter)]


def shard(module, optimizer=None, **options):
    options.setdefault("bucket_cap_mb", SMALL_BUCKETS)
    return bucketred.shard(module, optimizer, 3, **options)


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None, **options)
    return transformers.LlamaForCausalLM(config)


def tokens(length=5):
    return torch.randint(50, (2, length), device=world.device())


def counted(model, action):
    before = model.stats()
    action()
    return {key: value - before[key] for key, value in model.stats().items() if key != "recent"}
