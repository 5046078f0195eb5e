"""Accelerate's clipping, for a model that has FSDP's slices inside its wrapper.

Torch's function would take each rank's own slices for the whole. The ranks would then clip by
different factors, and their replicas would drift apart.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from bucketred import _compat as torch_compat
from bucketred._compat import frameworks as _compat
from bucketred._reducer.inner_shards import find_shards
from bucketred._reducer.reducer import Reducer, reducer_of
from bucketred._shard import norms


def install(module: Any) -> None:
    module.Accelerator.clip_grad_norm_ = over_slices(module.Accelerator.clip_grad_norm_)


def over_slices(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if any(map(torch_compat.is_flattened, given)):
            for model in _compat.prepared_models(self):
                reducer = reducer_of(self.unwrap_model(model, keep_torch_compile=False))
                if reducer and not set(given).isdisjoint(model.parameters()):
                    self.unscale_gradients()
                    return _clip(reducer, given, float(max_norm), float(norm_type))
        return stock(self, given, max_norm, norm_type)

    return clip_grad_norm_


def _clip(reducer: Reducer, given: list[Any], limit: float, order: float) -> torch.Tensor:
    """Collective. Ranks in the same place hold the same slice, which counts once."""
    places = {shard.parameter: shard.place for shard in find_shards(reducer.module, set())}
    held: dict[str, list[torch.Tensor]] = {}
    for parameter in given:
        if parameter.grad is not None:
            held.setdefault(places.get(parameter, "whole"), []).append(parameter.grad)
    own = {place: float(torch.nn.utils.get_total_norm(held[place], order)) for place in held}
    by_rank = reducer.agree("clip_grad_norm_()", own)
    by_place = {place: norm for each in by_rank for place, norm in each.items()}
    terms = [norm if order == math.inf else norm**order for norm in by_place.values()]
    total = torch.tensor(norms.total_of(terms, order), device=given[0].device)
    torch.nn.utils.clip_grads_with_norm_(given, limit, total)
    return total
