"""`from bucketred.integrations.transformers import Trainer, Seq2SeqTrainer`"""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred._compat import frameworks
from bucketred._elastic.rule import check_suits_framework
from bucketred.integrations import _fsdp, _require, _wrapping
from bucketred.integrations.deepspeed.config import CheckedConfig
from bucketred.integrations.deepspeed.package import activation

_require("transformers", "accelerate", extra="transformers")

import accelerate  # noqa: E402
import transformers  # noqa: E402

from bucketred.integrations.accelerate import Accelerator  # noqa: E402

__all__ = ["Seq2SeqTrainer", "Trainer"]

activation.watch_arguments()


# It has no constructor, so that it also mixes into subclasses that have arguments of their own.
class Trainer(transformers.Trainer):
    """The `Trainer` of transformers, which trains with `bucketred.DDP`, or in DeepSpeed's place.

    To convert a subclass that you cannot edit, put this first among the bases:
    `class Mine(Trainer, SFTTrainer)`.
    """

    model: Any
    model_wrapped: Any

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.fsdp:
            raise bucketred.Error(
                "The training argument fsdp is set, which does not use DDP, so bucketred would do "
                "nothing. Remove it, or use transformers.Trainer."
            )
        if (plugin := getattr(self.args, "deepspeed_plugin", None)) is not None:
            CheckedConfig(plugin.deepspeed_config)
            activation.activate()
        elif self.args.deepspeed:
            raise bucketred.Error(
                "The training argument deepspeed is set, but was not when the arguments were "
                "made, so it would have no effect. Pass it to their constructor."
            )
        super().create_accelerator_and_postprocess()
        # The base class names the accelerator's class in the middle of a long method.
        if type(self.accelerator) is accelerate.Accelerator:
            self.accelerator.__class__ = Accelerator

    def train(self, *args: Any, **kwargs: Any) -> Any:
        outermost = frameworks.uncompiled(self.model_wrapped)
        if isinstance(outermost, bucketred.DDP):
            check_suits_framework("Trainer", outermost._min_ranks)
        _wrapping.forget_stale_wrapper(self)
        # First, because unwrap_model, which a callback may call, hides a compiled wrapper.
        check = _CheckWrapper(self)
        self.callback_handler.callbacks.insert(0, check)
        try:
            return super().train(*args, **kwargs)
        except RuntimeError as error:
            _blame_lost_rank(error, self.model_wrapped)
            raise
        finally:
            self.pop_callback(check)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        _fsdp.save_model(self, super().save_model, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _fsdp.save_optimizer(self, super()._save_optimizer_and_scheduler, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        _fsdp.load_optimizer(self, super()._load_optimizer_and_scheduler, checkpoint)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """The `Seq2SeqTrainer` of transformers, which trains with `bucketred.DDP`."""


def _blame_lost_rank(error: RuntimeError, model: nn.Module) -> None:
    """The trainer's own collectives may meet a loss before the reducer does, and name nobody."""
    is_from_back_end = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    if isinstance(error, bucketred.Error) or not is_from_back_end:
        return
    for wrapper in model.modules():
        if isinstance(wrapper, bucketred.DDP) and wrapper._reducer.is_open:
            if blame := wrapper._reducer.group.abort_signal.describe_loss():
                raise bucketred.PeerLost(f"{blame} Resume from the last checkpoint.") from error
            return


class _CheckWrapper(transformers.TrainerCallback):
    """A subclass may bring its own accelerator or wrapper, and so go around ours."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        outermost: nn.Module = frameworks.uncompiled(self._trainer.model_wrapped)
        if isinstance(outermost, DistributedDataParallel):
            bucketred.attach(outermost)
        elif self._trainer.accelerator.num_processes > 1:
            raise bucketred.Error(
                f"{type(self._trainer).__name__} is about to train a {type(outermost).__name__} "
                "with no DDP around it, so bucketred would do nothing. The model is frozen, or is "
                "parallelised in another way. For the latter, use transformers.Trainer."
            )
