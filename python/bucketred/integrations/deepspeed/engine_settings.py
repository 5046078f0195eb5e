"""The engine's methods that answer from its config."""

import types
from typing import Any

import torch

from bucketred._ddp.wrapper import DDP
from bucketred.integrations.deepspeed.config import Config


class EngineSettings(DDP):
    mp_world_size, mpu, pipeline_parallelism = 1, None, False
    sequence_parallel_size, has_moe_layers = 1, False

    optimizer: Any
    basic_optimizer: Any
    client_optimizer: Any
    _config: Config
    _batch: int
    _micro_batch: int
    _accumulation: int
    _max_norm: float

    def train_batch_size(self) -> int:
        return self._batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._batch, self._micro_batch, self._accumulation

    def dataloader_drop_last(self) -> bool:
        return bool(self._config.get("dataloader_drop_last"))

    def gradient_clipping(self) -> float:
        return self._max_norm

    def steps_per_print(self) -> Any:
        return self._config.get("steps_per_print")

    def wall_clock_breakdown(self) -> bool:
        """It has no timers to read."""
        return False

    memory_breakdown = flops_profiler_enabled = wall_clock_breakdown

    def autotp_size(self) -> int:
        return 0

    # ZeRO.

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self._config.stage > 1

    def zero_optimization_partition_weights(self) -> bool:
        return self._config.stage == 3

    def zero_offload_optimizer(self) -> Any:
        return self._offload_section("offload_optimizer")

    def zero_offload_param(self) -> Any:
        return self._offload_section("offload_param")

    def _offload_section(self, key: str) -> Any:
        if (section := self._config.get(f"zero_optimization.{key}")) is None:
            return None
        return types.SimpleNamespace(**{"device": "none", "pin_memory": False, **section})

    def zero_cpu_offload(self) -> bool:
        return self._config.offloads_optimizer

    zero_use_cpu_optimizer = zero_cpu_offload

    # Types.

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of the sums of gradients."""
        weights = self._config.dtype or torch.float32
        return weights, self._config.dtype_at("data_types.grad_accum_dtype") or weights

    @property
    def communication_data_type(self) -> torch.dtype:
        return self._config.dtype_at("communication_data_type") or self.get_data_types()[0]

    def loss_scale(self) -> float:
        """The config's, which is 0 for a dynamic one."""
        return float(self._config.get("fp16.loss_scale", 0))

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    # The optimizer and the scheduler.

    def optimizer_name(self) -> str | None:
        if self.client_optimizer is not None:
            return type(self.client_optimizer).__name__
        return self._config.get("optimizer.type", "").lower() or None

    def optimizer_params(self) -> Any:
        return self._config.get("optimizer.params")

    def scheduler_name(self) -> Any:
        return self._config.get("scheduler.type")

    def scheduler_params(self) -> Any:
        return self._config.get("scheduler.params")

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self._groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [] if self.basic_optimizer is None else self.optimizer.param_groups
