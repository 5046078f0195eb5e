"""What bucketred gives for each name of the `deepspeed` package: first the small parts that scripts
and frameworks call, then the tables of all, by the path of their module."""

import argparse
import contextlib
import enum
import logging
import math
import operator
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from bucketred._errors import Error
from bucketred.integrations.deepspeed import (
    launch,
    marks,
    offload_states,
    parameter_offload,
    schedules,
)
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.engine_optimizer import DeepSpeedOptimizer
from bucketred.integrations.deepspeed.package import (
    accessors,
    activation,
    announcement,
    checkpointing,
    memory,
    zero,
    zero_to_fp32,
)
from bucketred.integrations.deepspeed.package.accelerator import Accelerator
from bucketred.integrations.deepspeed.package.fused import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
    FusedAdam,
    FusedLion,
)
from bucketred.integrations.deepspeed.package.presence import VERSION

logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: list[int] | None = None, level: int = logging.INFO) -> None:
    if {-1, dist.get_rank() if dist.is_initialized() else -1} & set(ranks or [-1]):
        logger.log(level, message)


class ZeroStageEnum(enum.IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = max_stage = 3


class DeepSpeedConfig:
    def __init__(self, config: Any, *_: Any) -> None:
        checked, ranks = Config(config), dist.get_world_size() if dist.is_initialized() else 1
        self._param_dict = checked.settings
        self.zero_optimization_stage, self.zero_enabled = checked.stage, checked.stage > 0
        self.zero_config = types.SimpleNamespace(**checked.settings["zero_optimization"])
        total, micro, steps = checked.batch_sizes(ranks, trains=False)
        self.train_batch_size, self.train_micro_batch_size_per_gpu = total, micro
        self.gradient_accumulation_steps = steps


class RepeatingLoader:
    """Begins the loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.data_iter = loader, iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)


@contextlib.contextmanager
def on_device(dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> Iterator[None]:
    """New tensors are made there, and the floating ones in that type."""
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.enter_context(torch.device(device))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        yield


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="for the script to read")
        group.add_argument(f"--{name}_config", help="the path of a DeepSpeed config")
    return parser


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Tied weights stay tied, so that `save_pretrained` writes them once."""
    copies: dict[object, torch.Tensor] = {}

    def clone(each: Any) -> Any:
        if isinstance(each, dict):
            return type(each)({key: clone(value) for key, value in each.items()})
        if isinstance(each, list | tuple):
            return type(each)(map(clone, each))
        if not isinstance(each, torch.Tensor):
            return each
        is_plain = type(each) is torch.Tensor and each.layout == torch.strided
        view = (each.data_ptr(), each.dtype, each.shape, each.stride()) if is_plain else id(each)
        if view not in copies:
            copies[view] = each.detach().to(device, copy=True)
        return copies[view]

    return clone(item)


def recursive_getattr(model: Any, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def tp_model_init(model: nn.Module, tp_size: int, *args: Any, **kwargs: Any) -> nn.Module:
    return model if tp_size == 1 else _refuse("tensor parallelism")


def clip_grad_norm_(
    parameters: Any, max_norm: float, norm_type: float = 2, mpu: None = None
) -> torch.Tensor:
    if mpu is not None:
        _refuse("model parallelism")
    return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def no_op(*args: Any, **kwargs: Any) -> list[Any]:
    """DeepSpeed has to be told which modules ranks may call differently, and bucketred does not."""
    return []


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        f"bucketred stands in for DeepSpeed in this process, and lacks {name}. Do without it, or "
        "run this job with DeepSpeed."
    )


_ZERO = {
    "Init": zero.Init,
    "GatheredParameters": zero.GatheredParameters,
    "register_external_parameter": no_op,
    "unregister_external_parameter": no_op,
}
_COLLECTIVES = (
    "ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all "
    "all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather "
    "get_global_rank get_rank get_world_size is_available is_initialized new_group recv reduce "
    "reduce_scatter reduce_scatter_tensor scatter send P2POp batch_isend_irecv get_backend irecv "
    "isend monitored_barrier"
)
_LEAVES = (
    "set_z3_leaf_module set_z3_leaf_modules set_z3_leaf_modules_by_name get_z3_leaf_modules "
    "set_z3_leaf_modules_by_suffix unset_z3_leaf_modules"
)
_MARKS = {
    "ZeroParamStatus": marks.ZeroParamStatus,
    "ZeroParamType": marks.ZeroParamType,
    "is_zero_param": lambda parameter: hasattr(parameter, "ds_id"),
}
_VERSION_PARTS = ("__version_major__", "__version_minor__", "__version_patch__")
_GENERATION = {"unwrap_model_for_generation": parameter_offload.unwrap_model_for_generation}
_CHECKPOINTING = {
    "checkpoint": checkpointing.checkpoint,
    "non_reentrant_checkpoint": checkpointing.non_reentrant_checkpoint,
    "configure": checkpointing.configure,
    "is_configured": checkpointing.is_configured,
    **dict.fromkeys(("reset", "set_num_layers", "partition_activations_in_checkpoint"), no_op),
}
_LOGGING = {"logger": logger, "log_dist": log_dist}
_ADAMS = {"FusedAdam": FusedAdam, "DeepSpeedCPUAdam": DeepSpeedCPUAdam}
_ADAGRADS = {"DeepSpeedCPUAdagrad": DeepSpeedCPUAdagrad}
_LIONS = {"FusedLion": FusedLion, "DeepSpeedCPULion": DeepSpeedCPULion}

# These take the place of DeepSpeed's own, if it is installed.
REPLACED: dict[str, dict[str, Any]] = {
    "": {
        "initialize": announcement.initialize,
        "init_distributed": launch.init_distributed,
        "DeepSpeedEngine": DeepSpeedEngine,
        "tp_model_init": tp_model_init,
    },
    **dict.fromkeys(("zero", "runtime.zero", "runtime.zero.partition_parameters"), _ZERO),
    "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
    "comm": {
        "init_distributed": launch.init_distributed,
        "get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", 0)),
        "get_world_group": lambda: dist.group.WORLD,
        "log_summary": no_op,
        **{name: getattr(dist, name) for name in _COLLECTIVES.split()},
    },
    **dict.fromkeys(("ops.adam", "ops.adam.fused_adam", "ops.adam.cpu_adam"), _ADAMS),
    **dict.fromkeys(("ops.adagrad", "ops.adagrad.cpu_adagrad"), _ADAGRADS),
    **dict.fromkeys(("ops.lion", "ops.lion.fused_lion", "ops.lion.cpu_lion"), _LIONS),
    "utils": {
        **dict.fromkeys(_LEAVES.split(), no_op),
        **accessors.BY_NAME,
    },
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "utils.tensor_fragment": accessors.BY_NAME,
    "runtime.zero.offload_states": {"get_state_devices": offload_states.get_state_devices},
    "utils.zero_to_fp32": {name: getattr(zero_to_fp32, name) for name in zero_to_fp32.__all__},
    "checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
}

# These are needed only if it is not.
SUPPLIED: dict[str, dict[str, Any]] = {
    # Models that find DeepSpeed ask this to tell whether the run uses it.
    "comm.comm": {"is_initialized": lambda: activation.is_active and dist.is_initialized()},
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": os.getenv("DS_ENV_FILE", ".deepspeed_env")},
    "": {
        "__version__": VERSION,
        "version": VERSION,
        **dict(zip(_VERSION_PARTS, map(int, VERSION.split(".")), strict=True)),
        **_LOGGING,
        "OnDevice": on_device,
        "add_config_arguments": add_config_arguments,
        "DeepSpeedConfig": DeepSpeedConfig,
        "get_accelerator": Accelerator,
    },
    "git_version_info": {"version": VERSION},
    "accelerator": {"get_accelerator": Accelerator},
    **dict.fromkeys(("zero", "runtime.zero"), {**_MARKS, **_GENERATION}),
    "runtime.zero.stage3": {**_GENERATION, **memory.STAGE_3},
    **dict.fromkeys(("runtime.zero.stage_1_and_2", "runtime.zero.stage2"), memory.STAGE_2),
    "runtime.zero.config": {"ZeroStageEnum": ZeroStageEnum},
    "runtime.zero.utils": _MARKS,
    "runtime.zero.offload_config": {
        "OffloadDeviceEnum": offload_states.OffloadDeviceEnum,
        "OffloadStateTypeEnum": offload_states.OffloadStateTypeEnum,
    },
    "runtime.zero.partition_parameters": {
        **_MARKS,
        "zero_wrapper_for_fp_tensor_constructor": None,  # transformers swaps it, around `Init`.
    },
    "runtime.lr_schedules": {"VALID_LR_SCHEDULES": list(schedules.BY_NAME), **schedules.BY_NAME},
    "runtime.utils": {
        "see_memory_usage": memory.see_memory_usage,
        "clip_grad_norm_": clip_grad_norm_,
        "get_global_norm": lambda norm_list: math.hypot(*norm_list),
    },
    "runtime.base_optimizer": {"DeepSpeedOptimizer": DeepSpeedOptimizer},
    **dict.fromkeys(
        ("compression.helper", "utils.module_utils"),
        {"recursive_getattr": recursive_getattr, "recursive_setattr": recursive_setattr},
    ),
    "runtime.config": {"DeepSpeedConfig": DeepSpeedConfig},
    "checkpointing": _CHECKPOINTING,
    "runtime.dataloader": {"RepeatingLoader": RepeatingLoader},
    "utils": {**_LOGGING, "RepeatingLoader": RepeatingLoader, "OnDevice": on_device},
    "utils.logging": _LOGGING,
}
