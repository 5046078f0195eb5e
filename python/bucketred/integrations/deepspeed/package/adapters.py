"""What the frameworks' code for DeepSpeed needs beyond the package.

Checked on Accelerate 0.23, 1.10 and 1.16, and on transformers 4.33, 4.57 and 5.27.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from bucketred import _C
from bucketred._compat import environment
from bucketred._shard.optimizer_list import OptimizerList
from bucketred._shard.unshard import sharded_param
from bucketred._util.imports import after_import, rebind, wrap_method
from bucketred.integrations.deepspeed import launch, schedules
from bucketred.integrations.deepspeed.config import AUTO, CheckedConfig
from bucketred.integrations.deepspeed.package import zero
from bucketred.integrations.deepspeed.schema import TUNING_ONLY, ZERO

USE_VARIABLE = "ACCELERATE_USE_DEEPSPEED"
_STATE, _MODELS = "accelerate.state", "transformers.modeling_utils"


def adapt() -> None:
    for name in ("accelerate.utils", "accelerate.accelerator", "transformers.trainer"):
        after_import(name, add_deepspeed_names)
    wrap_method("accelerate.accelerator:Accelerator.prepare", _prepare)
    wrap_method(f"{_STATE}:AcceleratorState.__init__", _start_run)
    after_import("transformers.integrations.deepspeed", _give_configs_their_base)
    # See [Note: sharding at construction]. A model from a config is initialised after its `Init`,
    # by code that writes to more parameters than it gathers. So it is sharded after that.
    for name, context in (("from_pretrained", zero.loading), ("_from_config", zero.building)):
        wrap_method(f"{_MODELS}:PreTrainedModel.{name}", functools.partial(_shard_inside, context))
    after_import(_MODELS, zero.track_checkpoint_tensors)
    after_import(_MODELS, _find_ties_by_identity)
    after_import("transformers.trainer", _allow_restarts)
    wrap_method("transformers.trainer:Trainer.create_optimizer", _create_optimizer)
    wrap_method("transformers.trainer:Trainer._load_optimizer_and_scheduler", _fit_schedule)


def is_asked() -> bool:
    return os.environ.get(USE_VARIABLE, "").lower() == "true"


def add_deepspeed_names(module: Any) -> None:
    """Adds the names of Accelerate's DeepSpeed support to one of its modules. It leaves them out
    if it was imported while there was no DeepSpeed."""
    try:
        source = importlib.import_module("accelerate.utils.deepspeed")
    except ImportError:  # transformers can do without Accelerate.
        return
    for name, value in vars(source).items():
        if getattr(value, "__module__", None) == source.__name__:
            vars(module).setdefault(name, value)


def _prepare(accelerator: Any, stock: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    stock = functools.partial(stock, **options)
    if accelerator.distributed_type != "DEEPSPEED":
        return stock(*given)
    # Or, to offload, Accelerate would put DeepSpeed's Adam in the place of nearly any optimizer.
    accelerator.state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False
    return _join_optimizers(accelerator, stock, *given)


def _join_optimizers(accelerator: Any, stock: Callable[..., Any], /, *given: Any) -> Any:
    """Of several optimizers, Accelerate would train with the last alone, and so of schedulers."""
    optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
    if len(optimizers) < 2:
        return stock(*given)
    joined, kind = OptimizerList(optimizers), torch.optim.lr_scheduler.LRScheduler
    others = (each for each in given if not isinstance(each, kind))
    ready = iter(stock(*(joined if isinstance(x, torch.optim.Optimizer) else x for x in others)))
    prepare = accelerator.prepare_scheduler
    return tuple(prepare(each) if isinstance(each, kind) else next(ready) for each in given)


def read_config(self: Any, stock: Callable[..., Any], config_file_or_dict: Any) -> None:
    """Accelerate reads strict JSON. This also refuses a config before the model is loaded."""
    settings = CheckedConfig(config_file_or_dict).settings
    # Or a model without a hidden_size would be refused for the sake of sizes that go unused.
    own = settings["zero_optimization"]
    own.update({key: 0 for key in own if ZERO.get(key) is TUNING_ONLY and own[key] == AUTO})
    stock(settings)


def start_ranks(self: Any, stock: Callable[..., Any], cpu: bool = False, **kwargs: Any) -> Any:
    if not is_asked() or self._shared_state:
        return stock(cpu, **kwargs)
    cpu = cpu or not torch.accelerator.is_available()
    launch.init_distributed("gloo" if cpu else None, timeout=kwargs.get("timeout"))
    with environment.variables({"LOCAL_RANK": os.environ.get("LOCAL_RANK", "0")}):
        stock(cpu, **kwargs)
    self.distributed_type = sys.modules[_STATE].DistributedType.DEEPSPEED


def _start_run(
    self: Any, stock: Any, mixed_precision: Any = None, cpu: bool = False, *args: Any, **kwargs: Any
) -> Any:
    if not is_asked() or self._shared_state:
        return stock(mixed_precision, cpu, *args, **kwargs)
    if cpu or sys.modules[_STATE].parse_flag_from_env("ACCELERATE_USE_CPU"):
        sys.modules[_STATE].PartialState(cpu=True)
    with environment.variables({"ACCELERATE_USE_CPU": "false"}):
        stock(mixed_precision, False, *args, **kwargs)
    launch.init_distributed("gloo" if self.device.type == "cpu" else None)


def _give_configs_their_base(module: Any) -> None:
    """They derive from `object` if the module was imported while there was no DeepSpeed."""
    if getattr(module, "DeepSpeedConfig", None) is object:
        old = (module.HfDeepSpeedConfig, module.HfTrainerDeepSpeedConfig)
        importlib.reload(module)
        for kind in old:
            rebind(kind, getattr(module, kind.__name__))


def _shard_inside(context: Any, kind: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_stage_3 = sys.modules[_MODELS].is_deepspeed_zero3_enabled()
    with context() if is_stage_3 else contextlib.nullcontext():
        return stock(*args, **kwargs)


def _find_ties_by_identity(module: Any) -> None:
    """transformers 4.33 finds a model's tied weights by their addresses as it loads, and a sharded
    one has none."""
    if (stock := getattr(module, "id_tensor_storage", None)) is None:
        return

    @functools.wraps(stock)
    def identify(tensor: torch.Tensor) -> Any:
        if sharded_param.is_loading() and sharded_param.is_sharded(tensor):
            return tensor.device, id(tensor), tensor.nbytes
        return stock(tensor)

    module.id_tensor_storage = identify


def _allow_restarts(module: Any) -> None:
    """Releases before 4.30 make the engine in there, without Accelerate, and are left to it."""
    stock = getattr(module, "deepspeed_init", None)
    expected = ["trainer", "num_training_steps", "inference"]
    if stock and list(inspect.signature(stock).parameters) == expected:
        module.deepspeed_init = functools.wraps(stock)(functools.partial(_start_anew, stock))


def _start_anew(stock: Any, trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
    """So that `evaluate` may come first at any stage, and `train` twice. Each start fills in the
    config's "auto" for its own number of steps, and gets an engine of its own."""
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
        given = None if "optimizer" in sections else _given_to(trainer)
        schedule = trainer.lr_scheduler
        optimizer, scheduler = stock(trainer, num_training_steps=num_training_steps)
        if given is None:
            return optimizer, scheduler
        trainer.optimizer = given
        if "scheduler" not in sections:  # transformers 4 has made one for the dropped optimizer.
            return given, schedule
        scheduler.optimizer = given  # It stands for the config's.
        return given, scheduler
    for key in sections:
        del settings[key]
    hf_config.trainer_config_finalize(trainer.args, trainer.model, num_training_steps)
    return None, None


def _given_to(trainer: Any) -> torch.optim.Optimizer | None:
    """The script's own optimizer, which transformers would drop for one that it makes itself."""
    own, found = vars(trainer), trainer.optimizer
    is_from_a_start = type(found).__module__.startswith("accelerate.")
    if not is_from_a_start:
        is_made = own.get("_made_optimizer") == id(found)
        own["_given_optimizer"] = None if is_made else found
    given = own.get("_given_optimizer")
    return OptimizerList(given) if isinstance(given, list | tuple) else given


def _create_optimizer(trainer: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For 8-bit optimizers it counts the embeddings' elements by address, only to log the number.
    Under DeepSpeed, those of sharded ones are 0."""
    modules = trainer.model.modules() if trainer.model is not None else ()
    tables = (each for each in modules if isinstance(each, torch.nn.Embedding))
    sharded = [p for each in tables for p in each.parameters() if _C.sharded_storage(p)]
    before = trainer.optimizer
    try:
        with sharded_param.with_addresses(sharded, lambda _: 0):
            return stock(*args, **kwargs)
    finally:
        if before is None:
            vars(trainer)["_made_optimizer"] = id(trainer.optimizer)


def _fit_schedule(trainer: Any, stock: Any, /, *args: Any, **kwargs: Any) -> None:
    """It loads a scheduler by itself, which may be from a job under DeepSpeed. With LoRA, its group
    without weight decay is empty."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
    own = None if all(group["params"] for group in groups) else scheduler.state_dict()
    stock(*args, **kwargs)
    if own is not None:
        scheduler.load_state_dict(schedules.fitted(scheduler.state_dict(), own, list(groups)))
