"""What `deepspeed.get_accelerator()` returns."""

from typing import Any

import torch

from bucketred.integrations.deepspeed import launch


class Accelerator:
    def device_name(self, index: Any = None) -> str:
        kind = launch.device_for().type
        return kind if index is None or kind == "cpu" else f"{kind}:{index}"

    def current_device_name(self) -> str:
        return str(launch.device_for())

    def device(self, index: Any = None) -> torch.device:
        return torch.device(self.device_name(index))

    def communication_backend_name(self) -> str:
        return "nccl" if self.device_name() == "cuda" else "gloo"

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device_name()

    def is_bf16_supported(self) -> bool:
        return self.device_name() == "cpu" or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def pin_memory(self, tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return tensor if self.device_name() == "cpu" else tensor.pin_memory()

    def __getattr__(self, name: str) -> Any:
        """From torch's module for the device. That for the CPU lacks seeds, the cache and the
        counts of memory, and CUDA's do nothing without a card."""
        own = torch.get_device_module(self.device_name())
        return getattr(own if hasattr(own, name) else torch.cuda, name)
