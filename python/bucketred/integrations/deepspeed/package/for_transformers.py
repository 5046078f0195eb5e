"""What transformers and PEFT need beyond the package. Checked on transformers 4.57 and 5.27."""

import contextlib
import copy
import functools
import importlib
import sys
from typing import Any

from bucketred._shard.unshard import sharded_param
from bucketred._util.imports import after_import, rebind, wrap_method
from bucketred.integrations.deepspeed.package import for_accelerate, zero

_MODELS = "transformers.modeling_utils"


def adapt() -> None:
    after_import("transformers.integrations.deepspeed", _give_configs_their_base)
    # See [Note: sharding at construction]. A model from a config is initialised after its `Init`,
    # by code that writes to more parameters than it gathers. So it is sharded after that.
    for name, context in (("from_pretrained", zero.loading), ("_from_config", zero.building)):
        wrap_method(f"{_MODELS}:PreTrainedModel.{name}", functools.partial(_shard_inside, context))
    after_import(_MODELS, _track_checkpoint_tensors)
    after_import("transformers.trainer", _start_any_number_of_times)
    wrap_method("peft.peft_model:PeftModel.save_pretrained", _save_adapters_alone)


def _give_configs_their_base(module: Any) -> None:
    """They derive from `object` if the module was imported while there was no DeepSpeed."""
    if module.DeepSpeedConfig is object:
        old = {
            name: vars(module)[name] for name in ("HfDeepSpeedConfig", "HfTrainerDeepSpeedConfig")
        }
        importlib.reload(module)
        for name, kind in old.items():
            rebind(kind, vars(module)[name])


def _shard_inside(context: Any, kind: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_stage_3 = sys.modules[_MODELS].is_deepspeed_zero3_enabled()
    with context() if is_stage_3 else contextlib.nullcontext():
        return stock(*args, **kwargs)


def _track_checkpoint_tensors(module: Any) -> None:
    read = module.load_state_dict

    @functools.wraps(read)
    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        zero.track_checkpoint(state := read(*args, **kwargs))
        return state

    module.load_state_dict = load_state_dict


def _start_any_number_of_times(module: Any) -> None:
    """So that `evaluate` may come first at any stage, and `train` twice. Each start fills in the
    config's "auto" for its own number of steps, and gets an engine of its own."""
    for_accelerate.add_deepspeed_names(module)
    start = module.deepspeed_init

    @functools.wraps(start)
    def deepspeed_init(trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        hf_config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        settings = hf_config.config
        written = {key: settings[key] for key in ("optimizer", "scheduler") if key in settings}
        sections, mismatches = vars(hf_config).setdefault(
            "_as_written", (copy.deepcopy(written), list(hf_config.mismatches))
        )
        settings.update(copy.deepcopy(sections))
        hf_config.mismatches = list(mismatches)
        trainer.model_wrapped = trainer.model
        if not inference:
            return start(trainer, num_training_steps=num_training_steps)
        for key in sections:
            del settings[key]
        hf_config.trainer_config_finalize(trainer.args, trainer.model, num_training_steps)
        return None, None

    module.deepspeed_init = deepspeed_init


def _save_adapters_alone(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Given the values, PEFT still takes state dicts for their keys. It does so on rank 0 alone,
    where on NCCL nobody would serve a copy."""
    with contextlib.nullcontext() if kwargs.get("state_dict") is None else sharded_param.loading():
        return stock(*args, **kwargs)
