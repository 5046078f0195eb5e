"""What transformers and PEFT need beyond the package. Checked on transformers 4.57 and 5.27."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from bucketred._shard.unshard import sharded_param
from bucketred._util import imports
from bucketred._util.imports import after_import
from bucketred.integrations.deepspeed.package import for_accelerate, zero


def adapt() -> None:
    after_import("transformers.integrations.deepspeed", _give_configs_their_base)
    after_import("transformers.modeling_utils", _load_sharded)
    after_import("transformers.trainer", _start_any_number_of_times)
    after_import("peft.peft_model", _save_adapters_alone)


def _give_configs_their_base(module: Any) -> None:
    """They derive from `object` if the module was imported while there was no DeepSpeed."""
    if module.DeepSpeedConfig is object:
        old = {
            name: vars(module)[name] for name in ("HfDeepSpeedConfig", "HfTrainerDeepSpeedConfig")
        }
        importlib.reload(module)
        for name, kind in old.items():
            imports.rebind(kind, vars(module)[name])


def _load_sharded(module: Any) -> None:
    """See [Note: sharding at construction]. A model from a config is initialised after its `Init`,
    by code that writes to more parameters than it gathers. So it is sharded after that."""

    def surround(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
        make = vars(module.PreTrainedModel)[name].__func__

        @functools.wraps(make)
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            if not module.is_deepspeed_zero3_enabled():
                return make(*args, **kwargs)
            with context():
                return make(*args, **kwargs)

        setattr(module.PreTrainedModel, name, classmethod(surrounded))

    surround("from_pretrained", zero.loading)
    surround("_from_config", zero.building)


def _start_any_number_of_times(module: Any) -> None:
    """So that `evaluate` may come first at any stage, and `train` twice. Each start fills in the
    config's "auto" for its own number of steps, and gets an engine of its own."""
    for_accelerate.gather_backend_names(module)
    start = module.deepspeed_init

    @functools.wraps(start)
    def deepspeed_init(trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        holder = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        settings = holder.config
        written = {key: settings[key] for key in ("optimizer", "scheduler") if key in settings}
        first = vars(holder).setdefault(
            "_as_written", (copy.deepcopy(written), list(holder.mismatches))
        )
        settings.update(copy.deepcopy(first[0]))
        holder.mismatches = list(first[1])
        trainer.model_wrapped = trainer.model
        if not inference:
            return start(trainer, num_training_steps=num_training_steps)
        for key in first[0]:
            del settings[key]
        holder.trainer_config_finalize(trainer.args, trainer.model, num_training_steps)
        return None, None

    module.deepspeed_init = deepspeed_init


def _save_adapters_alone(module: Any) -> None:
    """Given the values, PEFT still takes state dicts for their keys. It does so on rank 0 alone,
    where on NCCL nobody would serve a copy."""
    save = module.PeftModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        with (
            contextlib.nullcontext()
            if kwargs.get("state_dict") is None
            else sharded_param.loading()
        ):
            return save(*args, **kwargs)

    module.PeftModel.save_pretrained = save_pretrained
