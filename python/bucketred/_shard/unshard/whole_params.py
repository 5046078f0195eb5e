"""Names the large parameters that stay whole at stage 3, each once."""

import warnings
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _compat
from bucketred._compat import quantised
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import packed, sharded_param

SMALL = 1 << 14  # In elements. Gathering fewer costs more in latency than it saves in memory.
_NEW = "Shard the module again for those that are new or reshaped"

_named = WeakIdKeyDictionary()  # Sharding a module again does not name these again.


def needed_whole(layer: nn.Module) -> dict[torch.Tensor, str]:
    """Those of its own parameters that its forward changes, with the reason."""
    own = list(layer.parameters(recurse=False))
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm:
        return dict.fromkeys(own, "An embedding with max_norm changes its weight in forward")
    if isinstance(layer, nn.RNNBase):
        return dict.fromkeys(own, "cuDNN wants an RNN's weights in one block of memory")
    if quantised.casts_bias_in_forward(layer):
        return {p: "bitsandbytes casts a bias in forward" for p in own if p is layer.bias}
    return {}


class WholeParams(Listener):
    """Warns on rank 0, of all but those that the user has asked to have `kept`."""

    def __init__(self, kept: Iterable[nn.Parameter], is_for_engine: bool) -> None:
        self._is_for_engine = is_for_engine
        self._kept = WeakIdKeyDictionary(dict.fromkeys(kept))
        self._rosters = 0
        self._said: set[str] = set()  # A merge and its undoing make new parameters each time.

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        state = reducer.listener(ShardState)
        if reducer.rosters != self._rosters and not (state.gatherings or state.awaits_engine):
            self.warn(reducer)

    def warn(self, reducer: Reducer) -> None:
        self._rosters = reducer.rosters
        named = reducer.tensors.replicated.items() if reducer.group.mesh.rank == 0 else ()
        if not (news := {name: p for name, p in named if self._is_news(p)}):
            return
        needed = {p: why for m in reducer.module.modules() for p, why in needed_whole(m).items()}
        total, by_reason = 0, dict[str, list[str]]()
        for name, p in news.items():
            _named[p], size = None, packed.size_of(p)
            why = needed.get(p) or _reason_for(p)
            if self._is_for_engine and (p in needed or (why == _NEW and not p.requires_grad)):
                continue  # As after merging an adapter. An engine's user could do nothing about it.
            if (entry := f"{name} ({size} bytes)") not in self._said:
                self._said.add(entry)
                by_reason.setdefault(why, []).append(entry)
                total += size
        if not by_reason:
            return
        lists = " ".join(f"{why}: {', '.join(names)}." for why, names in by_reason.items())
        fix = " If that is intended, pass them to shard() in keep_whole."
        warnings.warn(
            f"Stage 3 leaves {total / 2**20:.1f} MiB of large parameters whole on "
            f"every rank. {lists}{'' if self._is_for_engine else fix}",
            stacklevel=1,
        )

    def _is_news(self, tensor: torch.Tensor) -> bool:
        if not isinstance(tensor, nn.Parameter) or is_lazy(tensor) or _compat.is_localized(tensor):
            return False
        if sharded_param.is_sharded(tensor) or quantised.count_weights(tensor) < SMALL:
            return False
        return tensor not in _named and tensor not in self._kept


def _reason_for(parameter: torch.Tensor) -> str:
    if parameter.layout != torch.strided or parameter.is_quantized:
        return "Only dense ones can be sharded"
    if type(parameter) is nn.Parameter or packed.is_packed(parameter):
        return _NEW
    if quantised.has_parts(parameter) and parameter.requires_grad:
        return f"A {type(parameter).__name__} is sharded only if it is frozen"
    return f"This {type(parameter).__name__} is of no kind that can be sharded"
