"""What each key of a DeepSpeed config is to bucketred. It follows DeepSpeed 0.20, and has the keys
that earlier releases took as well.

The functions are the kinds of value. Each converts one, or raises a ValueError that says what fits.
As in DeepSpeed, a number or a switch may be written as a string, and a count as 5e8.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

Kind = Callable[[Any], Any]
Schema = Mapping[str, Any]  # To a Kind, a marker below, an Unsupported, or a section's Schema.
TUNING_ONLY = object()  # It changes DeepSpeed's speed, buffers or logs, and no result.
MONITOR = object()  # A section that asks for a log, which its user would miss.

_SWITCHES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_SWITCHES |= {"yes": True, "no": False, "on": True, "off": False}
DTYPES = {
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfp16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
}


def switch(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[word]


def number(value: Any) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 <= float(value) < math.inf:
                return float(value)
    raise ValueError("a number that is not negative")


def whole(least: int, most: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        if isinstance(value, str | Real) and not isinstance(value, bool):
            with contextlib.suppress(ValueError, OverflowError):
                if least <= (found := float(value)) <= most and found.is_integer():
                    return int(found)
        limit = "up" if most == math.inf else f"to {most}"
        raise ValueError(f"a whole number from {least} {limit}")

    return convert


def numbers(value: Any) -> float | list[float]:
    """One for all parameter groups, or one for each."""
    return list(map(number, value)) if isinstance(value, list | tuple) else number(value)


def betas(value: Any) -> list[float]:
    with contextlib.suppress(ValueError):
        if isinstance(value, list | tuple) and len(value) == 2 and max(map(number, value)) < 1:
            return list(map(number, value))
    raise ValueError("a list of two numbers below 1, such as [0.9, 0.999]")


def one_of(*words: str) -> Kind:
    def convert(value: Any) -> str:
        if (word := str(value).strip().lower().removeprefix("torch.")) not in words:
            raise ValueError("one of " + ", ".join(f'"{word}"' for word in words))
        return word

    return convert


dtype = one_of(*DTYPES)


def name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name in quotes")
    return value.strip()


def names(value: Any) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ValueError("a list of names")
    return list(map(name, value))


def anything(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Unsupported:
    """It changes results or memory, unless it is switched off or has the `harmless` value."""

    what: str
    harmless: Any = None


def _tuning(keys: str) -> Schema:
    return dict.fromkeys(keys.split(), TUNING_ONLY)


_OFFLOAD = {
    "device": one_of("none", "cpu", "nvme"),
    "ratio": Unsupported("partial offloading", harmless=1),
    **_tuning(
        "pin_memory nvme_path buffer_count buffer_size max_in_cpu pipeline pipeline_read "
        "pipeline_write fast_init super_offload cpuadam_cores_perc"
    ),
}
# Earlier switches, each with the section that has taken its place.
OLD_OFFLOADS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}

_STAGE3_SIZES = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance module_granularity_threshold "
    "use_all_reduce_for_fetch_params allgather_sequential"
)

ZERO = {
    "stage": whole(0, 3),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    "stage3_gather_16bit_weights_on_model_save": switch,
    **dict.fromkeys(OLD_OFFLOADS, switch),
    "zero_quantized_weights": Unsupported("quantised gathers"),
    "zero_quantized_nontrainable_weights": Unsupported("quantised frozen weights"),
    "zero_quantized_gradients": Unsupported("quantised gradients"),
    "zeropp_loco_param": Unsupported("quantised gradients"),
    "zenflow": Unsupported("ZenFlow's delayed updates"),
    **_tuning(_STAGE3_SIZES),
    **_tuning(" ".join(f"stage3_{key}" for key in _STAGE3_SIZES.split())),
    **_tuning(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce "
        "allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm sub_group_size "
        "retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint reflow "
        "cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 round_robin_gradients "
        "parameter_alignment zero_hpz_partition_size mics_shard_size memory_efficient_linear "
        "mics_hierarchical_params_gather pipeline_loading_checkpoint override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
        "leaf_module"
    ),
}

ADAM = {
    "lr": number,
    "betas": betas,
    "eps": number,
    "weight_decay": number,
    "amsgrad": switch,
    "adam_w_mode": switch,
    "torch_adam": switch,
    "bias_correction": Unsupported("Adam without bias correction", harmless=True),
    **_tuning("set_grad_none fp32_optimizer_states fused foreach"),
}

LION = {
    **{key: ADAM[key] for key in ("lr", "betas", "weight_decay")},
    **_tuning("set_grad_none fp32_optimizer_states"),
}
MUON = {
    **{key: ADAM[key] for key in ("lr", "betas", "eps", "weight_decay", "adam_w_mode")},
    "muon_lr": number,
    "adam_lr": number,
    "momentum": number,
    "ns_method": one_of("gram", "standard"),
    "per_head_muon": Unsupported("Muon for each attention head"),
    **_tuning("torch_adam fp32_optimizer_states foreach"),
}
OPTIMIZERS: Mapping[str, Schema] = {"adam": ADAM, "adamw": ADAM, "lion": LION, "muon": MUON}

_WARMUP = {"warmup_num_steps": whole(0), "warmup_type": name, "last_batch_iteration": whole(-1)}
_RATES = {"warmup_min_lr": numbers, "warmup_max_lr": numbers}
_RATIOS = {"warmup_min_ratio": number, "cos_min_ratio": number}
SCHEDULES: Mapping[str, Schema] = {
    "WarmupLR": {**_WARMUP, **_RATES},
    "WarmupDecayLR": {**_WARMUP, **_RATES, "total_num_steps": whole(0)},
    "WarmupCosineLR": {**_WARMUP, **_RATIOS, "total_num_steps": whole(0)},
}

ROOT: Schema = {
    "train_batch_size": whole(1),
    "train_micro_batch_size_per_gpu": whole(1),
    "gradient_accumulation_steps": whole(1),
    "gradient_clipping": number,
    "dataloader_drop_last": switch,
    "communication_data_type": dtype,
    "zero_allow_untested_optimizer": switch,
    "zero_optimization": ZERO,
    # What "params" may have depends on the type.
    "optimizer": {"type": name, "params": anything, "legacy_fusion": TUNING_ONLY},
    "scheduler": {"type": name, "params": anything},
    "fp16": {
        "enabled": switch,
        "auto_cast": switch,
        "loss_scale": number,
        "initial_scale_power": whole(0, 100),
        "loss_scale_window": whole(0),
        "hysteresis": whole(0),
        "consecutive_hysteresis": switch,
        "min_loss_scale": number,
        "fp16_master_weights_and_grads": Unsupported("16-bit masters"),
    },
    "bf16": {
        "enabled": switch,
        "bf16_master_weights_and_grads": Unsupported("16-bit masters"),
        "bf16_optimizer_states": Unsupported("16-bit optimizer state"),
        **_tuning("immediate_grad_update check_grad_overflow check_overflow"),
    },
    "data_types": {
        "grad_accum_dtype": dtype,
        "param_dtype": dtype,
        "buffer_dtype": dtype,
        "keep_in_fp32_modules": names,
    },
    "checkpoint": {
        "use_node_local_storage": Unsupported("checkpoints on each host's own disk"),
        # A checkpoint of bucketred's loads on any number of ranks as it is.
        **_tuning("load_universal tag_validation parallel_write writer checkpoint_serialization"),
    },
    # Only `deepspeed.checkpointing` reads it, when a script configures that itself.
    "activation_checkpointing": TUNING_ONLY,
    "tensor_parallel": {
        "autotp_size": Unsupported("tensor parallelism", harmless=1),
        **_tuning("tp tp_overlap_comm tp_grain_size keep_module_on_host"),
    },
    "sequence_parallel_size": Unsupported("sequence parallelism", harmless=1),
    "expert_parallel": Unsupported("expert parallelism"),
    "gradient_allreduce_op": Unsupported("summed gradients", harmless="mean"),
    "managed_gradient_accumulation": Unsupported("unmanaged accumulation", harmless=True),
    "torch_autocast": Unsupported("autocast inside the engine"),
    "amp": Unsupported("Apex AMP"),
    "hybrid_engine": Unsupported("DeepSpeed's inference engine"),
    "elasticity": Unsupported("elastic batch sizes"),
    "autotuning": Unsupported("autotuning"),
    "sparse_attention": Unsupported("sparse attention"),
    "progressive_layer_drop": Unsupported("layer dropping"),
    **dict.fromkeys(("curriculum_learning", "data_efficiency"), Unsupported("data curricula")),
    **dict.fromkeys(
        ("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
        Unsupported("DeepSpeed's compression"),
    ),
    **dict.fromkeys(("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler"), MONITOR),
    **_tuning(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
        "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
        "disable_python_gc zero_force_ds_cpu_optimizer vocabulary_size graph_harvesting aio "
        "comms_logger nebula datastates "
        "seq_parallel_communication_data_type use_data_before_expert_parallelism pipeline "
        "data_parallel_size compile"
    ),
}

# Earlier names that DeepSpeed still reads.
RENAMED = {
    "bfloat16": "bf16",
    "gather_16bit_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
}
