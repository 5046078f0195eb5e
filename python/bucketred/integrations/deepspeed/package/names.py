"""What bucketred gives for each name of the `deepspeed` package, by the path of its module."""

import functools
import os
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from bucketred.integrations.deepspeed import entry, launch, schedules
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.package import utilities, zero

VERSION = "0.20.3"  # The release whose meanings the tests compare with.

Names = dict[str, dict[str, Any]]


@functools.wraps(entry.initialize)
def _initialize(*args: Any, **kwargs: Any) -> Any:
    results = entry.initialize(*args, **kwargs)
    engine = results[0]
    if engine.global_rank == 0:
        config = engine._config
        details = [
            f"ZeRO stage {config.stage}",
            "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "no cast",
            *["optimizer on the host"] * config.offloads_optimizer,
            *["parameters on the host"] * config.offloads_parameters,
            *["no optimizer"] * (engine.optimizer is None),
            f"{engine.world_size} rank{'s' * (engine.world_size > 1)}",
        ]
        message = f"bucketred: this run uses bucketred in place of DeepSpeed: {', '.join(details)}."
        print(message, file=sys.stderr, flush=True)
    return results


def _unsupported(*names: str) -> dict[str, Any]:
    return {name: utilities.unsupported(name) for name in names}


_ZERO = {
    "Init": zero.Init,
    "GatheredParameters": zero.GatheredParameters,
    "register_external_parameter": utilities.no_op,
    "unregister_external_parameter": utilities.no_op,
}
_COLLECTIVES = (
    "ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all "
    "all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather "
    "get_global_rank get_rank get_world_size is_available is_initialized new_group recv reduce "
    "reduce_scatter reduce_scatter_tensor scatter send"
)
_LOGGING = {"logger": utilities.logger, "log_dist": utilities.log_dist}
_ADAMS = {"FusedAdam": utilities.FusedAdam, "DeepSpeedCPUAdam": utilities.DeepSpeedCPUAdam}

# These take the place of DeepSpeed's own, if it is installed.
REPLACED: Names = {
    "": {
        "initialize": _initialize,
        "init_distributed": launch.init_distributed,
        "DeepSpeedEngine": DeepSpeedEngine,
    },
    "zero": _ZERO,
    "runtime.zero": _ZERO,
    "runtime.zero.partition_parameters": _ZERO,
    "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
    "comm": {
        "init_distributed": launch.init_distributed,
        "get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", 0)),
        **{name: getattr(dist, name) for name in _COLLECTIVES.split()},
    },
    "ops.adam": _ADAMS,
    "ops.adam.fused_adam": _ADAMS,
    "ops.adam.cpu_adam": _ADAMS,
    "utils": {
        "set_z3_leaf_modules": utilities.no_op,
        "unset_z3_leaf_modules": utilities.no_op,
        # DeepSpeed's own would return None, or do nothing, for a parameter that is not its own.
        **_unsupported(
            *(
                f"safe_{verb}_{extent}_{what}"
                for verb in ("get", "set")
                for extent in ("full", "local")
                for what in ("fp32_param", "grad", "optimizer_state")
            )
        ),
    },
    "utils.zero_to_fp32": {
        "get_fp32_state_dict_from_zero_checkpoint": utilities.fp32_state_dict,
        "load_state_dict_from_zero_checkpoint": utilities.load_fp32_state_dict,
    },
    "checkpoint.utils": {"clone_tensors_for_torch_save": utilities.clone_tensors_for_torch_save},
}

# These are needed only if it is not.
SUPPLIED: Names = {
    "": {
        "__version__": VERSION,
        "add_config_arguments": utilities.add_config_arguments,
        "DeepSpeedConfig": utilities.DeepSpeedConfig,
        "get_accelerator": utilities.Accelerator,
    },
    "accelerator": {"get_accelerator": utilities.Accelerator},
    "zero": {"ZeroParamStatus": utilities.ZeroParamStatus},
    "runtime.zero.partition_parameters": {
        "ZeroParamStatus": utilities.ZeroParamStatus,
        "zero_wrapper_for_fp_tensor_constructor": None,  # transformers swaps it, around `Init`.
    },
    "runtime.lr_schedules": {"VALID_LR_SCHEDULES": list(schedules.BY_NAME), **schedules.BY_NAME},
    "runtime.utils": {"see_memory_usage": utilities.no_op},
    "runtime.config": {"DeepSpeedConfig": utilities.DeepSpeedConfig},
    "checkpointing": {
        "checkpoint": functools.partial(checkpoint, use_reentrant=True),
        "is_configured": lambda: False,
    },
    "utils": _LOGGING,
    "utils.logging": _LOGGING,
}
