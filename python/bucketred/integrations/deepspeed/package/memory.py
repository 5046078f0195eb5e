"""DeepSpeed's reports of memory, with bucketred's numbers."""

import resource
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_GB = 2**30
# Bytes for each parameter, with 16-bit weights and Adam.
_WEIGHTS, _GRADIENTS, _MASTERS_AND_MOMENTS = 2, 2, 12


def see_memory_usage(message: str, force: bool = False) -> None:
    """As in DeepSpeed, the device's peak then starts again."""
    if not force or (dist.is_initialized() and dist.get_rank() != 0):
        return
    parts = [f"Host peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / _GB:.2f} GB"]
    if torch.cuda.is_initialized():
        counts = {
            "MA": torch.cuda.memory_allocated(),
            "Max_MA": torch.cuda.max_memory_allocated(),
            "CA": torch.cuda.memory_reserved(),
            "Max_CA": torch.cuda.max_memory_reserved(),
        }
        parts += [f"{name} {count / _GB:.2f} GB" for name, count in counts.items()]
        torch.cuda.reset_peak_memory_stats()
    print(message, ", ".join(parts), sep="\n")


def _print_estimate(stage: int, parameters: float, gpus: int, nodes: int) -> None:
    share = parameters / (gpus * nodes)
    weights = _WEIGHTS * (share if stage == 3 else parameters)
    state = _MASTERS_AND_MOMENTS * share
    print(
        f"Stage {stage} with {parameters / 1e6:.0f}M parameters on {nodes} x {gpus} GPUs, in 16 "
        f"bits with Adam: each GPU keeps {(weights + _GRADIENTS * share + state) / _GB:.2f} GB, of "
        f"which offload_optimizer moves at least {state / _GB:.2f} GB to its host. Activations, "
        "buckets and gathered layers come on top."
    )


def _estimators(stage: int) -> dict[str, Any]:
    def live(
        model: nn.Module,
        num_gpus_per_node: int = 1,
        num_nodes: int = 1,
        additional_buffer_factor: float = 1.5,
    ) -> None:
        count = sum(each.numel() for each in model.parameters())
        _print_estimate(stage, count, num_gpus_per_node, num_nodes)

    return {f"estimate_zero{stage}_model_states_mem_needs_all_live": live}


STAGE_2, STAGE_3 = _estimators(2), _estimators(3)
