"""Lets PEFT merge adapters into sharded weights. Checked on PEFT 0.22."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from bucketred import _C
from bucketred._shard.state import ShardState, stage3_reducers, state_of
from bucketred._shard.unshard import gathering, packed, sharded_param
from bucketred._util.imports import wrap_method

_TUNERS = "peft.tuners.tuners_utils"


@functools.cache
def adapt_peft() -> None:
    wrap_method(f"{_TUNERS}:BaseTuner.merge_and_unload", _merge_and_unload)
    for name in ("merge_adapter", "unmerge_adapter"):
        wrap_method(f"{_TUNERS}:BaseTuner.{name}", _merge)


def _merge(tuner: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Collective, if it writes to slices. Only one layer is whole at a time."""
    with contextlib.ExitStack() as stack:
        for layer in tuner.modules():
            if isinstance(layer, sys.modules[_TUNERS].BaseTunerLayer):
                stack.enter_context(_editing_in_merges(layer))
        return stock(*args, **kwargs)


def _merge_and_unload(tuner: nn.Module, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inside a script's own gathering, a rank may do this alone."""
    before = [(parent, *each) for parent in tuner.modules() for each in parent.named_children()]
    # It tells by their addresses whether the embeddings are still tied.
    with sharded_param.with_addresses(list(_sharded_in(tuner).values()), id):
        merged = _merge(tuner, stock, *args, **kwargs)
    for reducer in stage3_reducers():
        if (state := reducer.listener(ShardState)).gatherings:
            state.unloaded += [
                (parent, key, child)
                for parent, key, child in before
                if getattr(parent, key, child) is not child
            ]
    return merged


def _sharded_in(module: nn.Module) -> gathering.Named:
    """Without quantised weights, of which a merge makes new ones."""
    named = module.named_parameters()
    sharded = {name: p for name, p in named if type(p) is sharded_param.ShardedParameter}
    return {name: p for name, p in sharded.items() if not packed.is_packed(p)}


@contextlib.contextmanager
def _editing_in_merges(layer: Any) -> Iterator[None]:
    """A script that has gathered parameters itself is left to its own ways."""
    weights = list(_sharded_in(layer.get_base_layer()).values())
    storage = _C.sharded_storage(weights[0]) if weights else None
    state = state_of(storage and sharded_param.stored_at(storage))
    if state is None or state.gatherings or "merge" in vars(layer):
        yield
        return
    for name in ("merge", "unmerge"):
        vars(layer)[name] = functools.partial(_edit, state, layer, getattr(layer, name))
    try:
        yield
    finally:
        del vars(layer)["merge"], vars(layer)["unmerge"]


def _edit(state: ShardState, layer: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    with gathering.gathered(state.reducer, state.reducer.module, layer.get_base_layer(), edit=True):
        return method(*args, **kwargs)
