"""Every private name of torch or NumPy that checkpoints depend on, each with its reason."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

# torch.compile puts this into the names of a compiled submodule's tensors.
COMPILED = "_orig_mod"
# Torch's checkpoint wrapper puts this into the names of parameters, and not into a state dict's.
CHECKPOINTED = "_checkpoint_wrapped_module"

# The functions by which a pickle of `torch.save` makes a dense tensor. From their arguments, these
# give its storage, offset, shape, strides and dtype, or None for a conjugate or negative view.
TENSOR_MAKERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": lambda *a: None if any(a[6:]) else (*a[:4], a[0].dtype),
    "torch._utils._rebuild_tensor_v3": lambda *a: None if any(a[7:]) else (*a[:4], a[6]),
}
# Those by which it makes a parameter. Their first arguments are the tensor and `requires_grad`.
PARAMETER_MAKERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
# Those by which it gives a tensor a class and attributes. These give the tensor without.
TENSOR_WRAPPERS: dict[str, Callable[..., Any]] = {
    "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, __: make(*arguments),
}


def dtype_in_pickles(module: str, name: str) -> torch.dtype | None:
    """Such a pickle names a dtype by itself, or by a deprecated class of storages."""
    if (module, name) == ("torch.storage", "UntypedStorage"):
        return torch.uint8
    found = vars(torch).get(name) if module == "torch" else None
    if isinstance(found, type) and issubclass(found, torch.TypedStorage):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = getattr(found, "dtype", None)
    return found if isinstance(found, torch.dtype) else None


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
