"""A Trainer's checkpoints, for a model that has FairScale's or torch's flat FSDP inside.

The Trainer saves on rank 0 alone. That would wait for ever for the others' slices of the weights,
and give every rank the optimizer state of rank 0's. These methods are private to transformers, and
have no public counterpart.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bucketred import _compat
from bucketred._errors import Error

Stock = Callable[..., None]  # The method that is replaced, bound to the Trainer.


def _has_slices(trainer: Any) -> bool:
    is_ours = trainer.args.world_size > 1 and not trainer.is_fsdp_enabled
    return is_ours and any(map(_compat.is_flattened, trainer.model.parameters()))


def _own_file(trainer: Any, folder: str) -> Path:
    return Path(
        folder, f"optimizer-rank-{trainer.args.process_index}-of-{trainer.args.world_size}.pt"
    )


def save_model(
    trainer: Any, stock: Stock, output_dir: str | None = None, *more: Any, **options: Any
) -> None:
    if not _has_slices(trainer):
        return stock(output_dir, *more, **options)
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


def install(module: Any) -> None:
    """On the stock class."""

    def replace(name: str, ours: Callable[..., None]) -> None:
        stock = getattr(module.Trainer, name)

        @functools.wraps(stock)
        def method(self: Any, *args: Any, **kwargs: Any) -> None:
            ours(self, functools.partial(stock, self), *args, **kwargs)

        setattr(module.Trainer, name, method)

    replace("save_model", save_model)
    replace("_save_optimizer_and_scheduler", save_optimizer)
    replace("_load_optimizer_and_scheduler", load_optimizer)
