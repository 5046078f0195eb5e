"""Accelerate and the Trainer, for a model with FairScale's or torch's flat FSDP inside its wrapper.

Accelerate's clipping would take each rank's own slices for the whole. The ranks would then clip by
different factors, and their replicas would drift apart.

The Trainer saves on rank 0 alone. That would wait for ever for the others' slices of the weights,
and give every rank the optimizer state of rank 0's. Its methods for the optimizer's state are
private to transformers, and have no public counterpart.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bucketred import _compat
from bucketred._compat import frameworks
from bucketred._errors import Error
from bucketred._reducer.inner_shards import find_shards
from bucketred._reducer.reducer import Reducer, reducer_of
from bucketred._shard import norms
from bucketred._util.imports import wrap_method

Stock = Callable[..., Any]  # The method that is replaced, bound to its object.


def patch_stock_classes() -> None:
    wrap_method("accelerate.accelerator:Accelerator.clip_grad_norm_", clip_grad_norm_)
    wrap_method("transformers.trainer:Trainer.save_model", save_model)
    wrap_method("transformers.trainer:Trainer._save_optimizer_and_scheduler", save_optimizer)
    wrap_method("transformers.trainer:Trainer._load_optimizer_and_scheduler", load_optimizer)


def clip_grad_norm_(
    accelerator: Any, stock: Stock, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if any(map(_compat.is_flattened, given)):
        for model in frameworks.prepared_models(accelerator):
            reducer = reducer_of(accelerator.unwrap_model(model, keep_torch_compile=False))
            if reducer and not set(given).isdisjoint(model.parameters()):
                accelerator.unscale_gradients()
                return _clip(reducer, given, float(max_norm), float(norm_type))
    return stock(given, max_norm, norm_type)


def _clip(reducer: Reducer, given: list[Any], limit: float, order: float) -> torch.Tensor:
    """Collective. Ranks in the same place hold the same slice, which counts once."""
    places = {shard.parameter: shard.coordinate for shard in find_shards(reducer.module, set())}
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


def _has_slices(trainer: Any) -> bool:
    is_ours = trainer.args.world_size > 1 and not trainer.is_fsdp_enabled
    return is_ours and any(map(_compat.is_flattened, trainer.model.parameters()))


def _own_file(trainer: Any, folder: str) -> Path:
    rank, size = trainer.args.process_index, trainer.args.world_size
    return Path(folder, f"optimizer-rank-{rank}-of-{size}.pt")


def save_model(
    trainer: Any, stock: Stock, output_dir: str | None = None, *more: Any, **options: Any
) -> None:
    if not _has_slices(trainer):
        stock(output_dir, *more, **options)
        return
    state = trainer.model.state_dict()
    if trainer.args.should_save:
        own = {name: value.clone() for name, value in state.items()}  # They view a flat buffer.
        trainer._save(output_dir or trainer.args.output_dir, state_dict=own)


def save_optimizer(trainer: Any, stock: Stock, output_dir: str) -> None:
    stock(output_dir)
    if _has_slices(trainer):
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(trainer.optimizer.state_dict(), _own_file(trainer, output_dir))


def load_optimizer(trainer: Any, stock: Stock, checkpoint: str | None) -> None:
    stock(checkpoint)
    if checkpoint and _has_slices(trainer) and Path(checkpoint, "optimizer.pt").exists():
        if not (file := _own_file(trainer, checkpoint)).exists():
            raise Error(
                f"{file} does not exist, and FSDP's optimizer state differs by rank. Resume on as "
                "many ranks as saved it, or remove optimizer.pt to start the optimizer afresh."
            )
        trainer.optimizer.load_state_dict(torch.load(file, "cpu", weights_only=True))
