"""What a sharded optimizer gives to a checkpoint, and takes from one."""

from dataclasses import dataclass
from typing import Any

import torch

# Torch's optimizers keep one of each for a whole parameter, which may itself be one number.
COUNTERS = frozenset({"step", "mu_product", "mu", "eta"})


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether weights of this type are stepped as an fp32 master."""
    return dtype.is_floating_point and dtype.itemsize < 4


@dataclass
class Part:
    """This rank's slice of one parameter: elements [start, stop) in row-major order."""

    start: int  # A rank whose slice is empty keeps no state.
    stop: int
    master: torch.Tensor | None  # Only for narrow weights, and only once it has been needed.
    state: dict[str, Any]  # Tensors of one dimension are slices. The rest holds for the whole.

    @staticmethod
    def of_whole(state: dict[str, Any], shape: torch.Size, start: int, stop: int) -> "Part":
        """From an ordinary optimizer's state for a parameter of this shape."""

        def cut(key: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if key in COUNTERS or (value.dim() == 0 and shape):
                return value.detach().clone()
            if value.shape != shape:
                raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(shape)}")
            return value.detach().to_dense().reshape(-1)[start:stop].clone()

        return Part(start, stop, None, {key: cut(key, value) for key, value in state.items()})
