"""`from bucketred.integrations.accelerate import Accelerator`"""

import os
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred._compat import frameworks
from bucketred._elastic.rule import check_suits_framework
from bucketred._util import imports
from bucketred.integrations import _fsdp, _require, _wrapping
from bucketred.integrations.deepspeed.package import activation

_require("accelerate", extra="accelerate")

import accelerate  # noqa: E402
from accelerate.utils import DistributedType, DynamoBackend, compile_regions  # noqa: E402

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, whose `prepare` wraps models in `bucketred.DDP`."""

    clip_grad_norm_ = imports.wrapped(accelerate.Accelerator.clip_grad_norm_, _fsdp.clip_grad_norm_)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_other_parallelism()
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._refuse_other_parallelism()
        if isinstance(given := frameworks.uncompiled(model), bucketred.DDP):
            check_suits_framework("Accelerate or Trainer", given._min_ranks)
        if self.distributed_type == DistributedType.DEEPSPEED:
            return super().prepare_model(model, device_placement, evaluation_mode)
        is_alone = self.distributed_type == DistributedType.NO
        # Accelerate leaves a frozen model unwrapped, and scripts call its methods directly.
        is_frozen = not _wrapping.is_trainable(model)
        if is_alone or evaluation_mode or is_frozen:
            prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
            _wrapping.note_prepared(self, model, evaluation_mode, device_placement)
            return prepared
        if isinstance(given, DistributedDataParallel):
            bucketred.attach(given)
            return super().prepare_model(model, device_placement, evaluation_mode=True)

        prepared = self._wrap_in_ddp(self._place_and_autocast(model, device_placement))
        if (plugin := self.state.dynamo_plugin).backend != DynamoBackend.NO:
            compiler: Any = compile_regions if plugin.use_regional_compilation else torch.compile
            prepared = compiler(prepared, **plugin.to_kwargs())
        frameworks.set_prepared(prepared, True)
        return prepared

    def backward(self, loss: Any, **kwargs: Any) -> None:
        is_alone = self.distributed_type == DistributedType.NO
        if is_alone and (size := os.environ.get("WORLD_SIZE", "1")) not in ("", "1"):
            raise bucketred.Error(
                f"WORLD_SIZE is {size}, but Accelerate runs this process alone, so no gradient is "
                "averaged. On CPUs, pass cpu=True to Accelerator, or use_cpu=True to "
                "TrainingArguments. If the processes are meant to train apart, unset WORLD_SIZE."
            )
        super().backward(loss, **kwargs)
        _wrapping.wrap_late(self)

    def _refuse_other_parallelism(self) -> None:
        kind = self.distributed_type
        layout = getattr(self, "parallelism_config", None)
        if activation.is_active and getattr(self.state, "deepspeed_plugins", None):
            return
        if kind != DistributedType.NO and not kind.value.startswith("MULTI_"):
            setting = f"distributed_type {kind.value}"
        elif layout and layout.total_size != layout.dp_replicate_size:
            setting = "a parallelism_config that splits the model or the sequence"
        else:
            return
        raise bucketred.Error(
            f"Accelerate is set up with {setting}, which does not use DDP, so bucketred would do "
            "nothing. Remove that setting, or use the framework's own class."
        )

    def _place_and_autocast(self, model: nn.Module, device_placement: bool | None) -> nn.Module:
        """All that Accelerate does before it wraps.

        Evaluation mode leaves out only the wrapper. Compiling has to wait too, because Accelerate
        can unwrap a compiled wrapper and not a wrapper of something compiled.
        """
        plugin, was_prepared = self.state.dynamo_plugin, frameworks.is_prepared(model)
        backend, plugin.backend = plugin.backend, DynamoBackend.NO
        try:
            module = super().prepare_model(model, device_placement, evaluation_mode=True)
        finally:
            plugin.backend = backend
        frameworks.set_prepared(module, was_prepared)
        return module

    def _wrap_in_ddp(self, module: nn.Module) -> bucketred.DDP:
        handler, device = self.ddp_handler, self.device
        options = handler.to_kwargs() if handler else {}
        check_suits_framework("Accelerate or Trainer", options.get("min_ranks"))
        # A module that is spread over several devices moves its own inputs.
        if device.type != "cpu" and {p.device for p in module.parameters()} == {device}:
            options["device_ids"] = [device]
        wrapper = bucketred.DDP(module, **options)
        if handler:
            handler.register_comm_hook(wrapper)
        return wrapper
