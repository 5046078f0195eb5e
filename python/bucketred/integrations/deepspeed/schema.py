"""What each key of a DeepSpeed config is to bucketred. It follows DeepSpeed 0.20, and has the keys
that earlier releases took as well."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bucketred.integrations.deepspeed import values
from bucketred.integrations.deepspeed.values import number, numbers, one_of, switch, whole

TUNING_ONLY = object()  # It changes DeepSpeed's speed, buffers or logs, and no result.


@dataclass(frozen=True)
class Unsupported:
    """It changes results or memory, unless it is switched off or has the `harmless` value."""

    what: str
    harmless: Any = None


Schema = Mapping[
    str, Any
]  # To a kind of value, TUNING_ONLY, a Unsupported, or the schema of a section.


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
    **dict.fromkeys(("cpu_offload", "cpu_offload_param", "cpu_offload_params"), switch),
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
    "betas": values.betas,
    "eps": number,
    "weight_decay": number,
    "amsgrad": switch,
    "adam_w_mode": switch,
    "torch_adam": switch,
    "bias_correction": Unsupported("Adam without bias correction", harmless=True),
    **_tuning("set_grad_none fp32_optimizer_states fused foreach"),
}

_WARMUP = {
    "warmup_num_steps": whole(0),
    "warmup_type": values.name,
    "last_batch_iteration": whole(-1),
}
_RATES = {"warmup_min_lr": numbers, "warmup_max_lr": numbers}
SCHEDULES: Mapping[str, Schema] = {
    "WarmupLR": {**_WARMUP, **_RATES},
    "WarmupDecayLR": {**_WARMUP, **_RATES, "total_num_steps": whole(0)},
    "WarmupCosineLR": {
        **_WARMUP,
        "total_num_steps": whole(0),
        "warmup_min_ratio": number,
        "cos_min_ratio": number,
    },
}

ROOT: Schema = {
    "train_batch_size": whole(1),
    "train_micro_batch_size_per_gpu": whole(1),
    "gradient_accumulation_steps": whole(1),
    "gradient_clipping": number,
    "dataloader_drop_last": switch,
    "communication_data_type": values.dtype,
    "zero_allow_untested_optimizer": switch,
    "zero_optimization": ZERO,
    # What "params" may have depends on the type.
    "optimizer": {"type": values.name, "params": values.anything, "legacy_fusion": TUNING_ONLY},
    "scheduler": {"type": values.name, "params": values.anything},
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
        "grad_accum_dtype": values.dtype,
        "param_dtype": values.dtype,
        "buffer_dtype": values.dtype,
        "keep_in_fp32_modules": values.names,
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
    **_tuning(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
        "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather "
        "disable_python_gc zero_force_ds_cpu_optimizer vocabulary_size graph_harvesting aio "
        "flops_profiler comms_logger tensorboard wandb comet csv_monitor nebula datastates "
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
