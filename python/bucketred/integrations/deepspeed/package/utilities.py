"""The small parts of `deepspeed` that scripts and frameworks call."""

import argparse
import enum
import logging
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from bucketred._checkpoint import folder
from bucketred._errors import Error
from bucketred.integrations.deepspeed import launch, optimizers
from bucketred.integrations.deepspeed.config import Config

logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: list[int] | None = None, level: int = logging.INFO) -> None:
    if {-1, dist.get_rank() if dist.is_initialized() else -1} & set(ranks or [-1]):
        logger.log(level, message)


class ZeroParamStatus(enum.Enum):
    """Scripts import it for parameters that have a `ds_id`, which none has here."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class FusedAdam:
    """Constructing it gives torch's Adam or AdamW."""

    def __new__(
        cls,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        **more: Any,
    ) -> Any:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        return optimizers.adam(
            params, adam_w_mode=adam_w_mode, bias_correction=bias_correction, **numbers, **more
        )


class DeepSpeedCPUAdam:
    """Constructing it gives torch's Adam or AdamW. The config says where it runs."""

    def __new__(cls, model_params: Any, *args: Any, adamw_mode: bool = True, **more: Any) -> Any:
        order = ("lr", "bias_correction", "betas", "eps", "weight_decay", "amsgrad")
        more.update(zip(order, args, strict=False))
        return optimizers.adam(model_params, adam_w_mode=adamw_mode, **more)


class DeepSpeedConfig:
    def __init__(self, config: Any, *_: Any) -> None:
        checked, ranks = Config(config), dist.get_world_size() if dist.is_initialized() else 1
        self.zero_optimization_stage = checked.stage
        self.train_batch_size, self.train_micro_batch_size_per_gpu, steps = checked.batch_sizes(
            ranks, trains=False
        )
        self.gradient_accumulation_steps = steps


class Accelerator:
    """Other attributes, such as `synchronize`, come from torch's module for the device."""

    def device_name(self, index: Any = None) -> str:
        kind = launch.device_for().type
        return kind if index is None or kind == "cpu" else f"{kind}:{index}"

    def current_device_name(self) -> str:
        return str(launch.device_for())

    def communication_backend_name(self) -> str:
        return "nccl" if self.device_name() == "cuda" else "gloo"

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def manual_seed_all(self, seed: int) -> None:
        torch.cuda.manual_seed_all(seed)

    manual_seed = manual_seed_all

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(self.device_name()), name)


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


def fp32_state_dict(
    checkpoint_dir: Any, tag: str | None = None, **_: Any
) -> dict[str, torch.Tensor]:
    from bucketred import export

    root = folder.as_path(checkpoint_dir)
    tensors = export._read(root / (tag or folder.latest_tag(root) or ""), masters=True)
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def load_fp32_state_dict(
    model: nn.Module, checkpoint_dir: Any, tag: str | None = None
) -> nn.Module:
    model.load_state_dict(fp32_state_dict(checkpoint_dir, tag), strict=False)
    return model


def no_op(*args: Any, **kwargs: Any) -> list[Any]:
    """DeepSpeed has to be told which modules ranks may call differently, and bucketred does not."""
    return []


def unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            f"bucketred stands in for DeepSpeed in this process, and lacks {name}. Do without it, "
            "or run this job with DeepSpeed."
        )

    return refuse
