"""What Accelerate's code for DeepSpeed needs beyond the package. Checked on 1.10 and 1.16."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from bucketred._compat import environment
from bucketred._util.imports import after_import, wrap_method
from bucketred.integrations.deepspeed import launch
from bucketred.integrations.deepspeed.keys import AUTO, CheckedConfig
from bucketred.integrations.deepspeed.schema import TUNING_ONLY, ZERO

USE_VARIABLE = "ACCELERATE_USE_DEEPSPEED"
_STATE = "accelerate.state"


def adapt() -> None:
    for name in ("accelerate.utils", "accelerate.accelerator"):
        after_import(name, add_deepspeed_names)
    wrap_method("accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__", _read_config)
    # Accelerate starts DeepSpeed only on accelerators, and only under a launcher. Otherwise it runs
    # each process alone, or without the config.
    wrap_method(f"{_STATE}:PartialState.__init__", _start_ranks)
    wrap_method(f"{_STATE}:AcceleratorState.__init__", _start_run)


def is_asked() -> bool:
    return os.environ.get(USE_VARIABLE, "").lower() == "true"


def add_deepspeed_names(module: Any) -> None:
    """Adds the names of Accelerate's DeepSpeed support to one of its modules. It leaves them out
    if it was imported while there was no DeepSpeed."""
    source = importlib.import_module("accelerate.utils.deepspeed")
    for name, value in vars(source).items():
        if getattr(value, "__module__", None) == source.__name__:
            vars(module).setdefault(name, value)


def _read_config(self: Any, stock: Callable[..., None], config_file_or_dict: Any) -> None:
    """Accelerate reads strict JSON. This also refuses a config before the model is loaded."""
    settings = CheckedConfig(config_file_or_dict).config
    # Or a model without a hidden_size would be refused for the sake of sizes that go unused.
    zero = settings["zero_optimization"]
    zero.update({key: 0 for key in zero if ZERO.get(key) is TUNING_ONLY and zero[key] == AUTO})
    stock(settings)


def _start_ranks(self: Any, stock: Callable[..., Any], cpu: bool = False, **kwargs: Any) -> Any:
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
