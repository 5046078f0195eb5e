"""Every private name of torch or NumPy that checkpoints depend on, each with its reason."""

import sys
from typing import Any

import torch

# torch.compile puts this into the names of a compiled submodule's tensors.
COMPILED = "_orig_mod"


def copy_versions(source: Any, target: Any) -> None:
    """A state dict carries its modules' versions in an attribute, which loading consults."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def is_torch_zero(optimizer: torch.optim.Optimizer) -> bool:
    """Importing its package warns, and is needless if nobody else has."""
    package = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(package, "ZeroRedundancyOptimizer", ()))


def storage_info(file: str, offset: int, length: int) -> Any:
    """Where an item's bytes are. DCP's reader takes no other class for that."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def numpy_globals() -> list[Any]:
    """What unpickles arrays and scalars of numbers, under its names in NumPy 1 and 2."""
    try:
        import numpy as np
    except ImportError:
        return []
    makers = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.int8().__reduce__()[0]}
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"},
        *(
            (maker, f"numpy.{core}.multiarray.{name}")
            for name, maker in makers.items()
            for core in ("core", "_core")
        ),
    ]
