"""Every private name of torch or NumPy that checkpoints depend on, each with its reason."""

import functools
import itertools
import operator
import sys
from types import FrameType
from typing import Any

import torch

from bucketred._compat import running_steps

# torch.compile puts this into the names of a compiled submodule's tensors.
COMPILED = "_orig_mod"

# DCP's index is a pickle. These are what it is made of, beside dtypes and its public classes.
INDEX_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
}

_is_dict, _is_tensor, _is_int = (
    functools.partial(type.__instancecheck__, kind) for kind in (dict, torch.Tensor, int)
)


def copy_versions(source: Any, target: Any) -> None:
    """A state dict carries its modules' versions in an attribute, which loading consults."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def is_torch_zero(optimizer: torch.optim.Optimizer) -> bool:
    """Importing its package warns, and is needless if nobody else has."""
    package = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(package, "ZeroRedundancyOptimizer", ()))


def versions_in(optimizer: torch.optim.Optimizer) -> tuple[int, int, int] | None:
    """Moves when a parameter or a value of the state changes in place. None if it cannot be read.

    It may run at every step, so the loops over values are all in C.
    """
    try:
        parameters = (group["params"] for group in optimizer.param_groups)
        states = map(dict.values, filter(_is_dict, optimizer.state.values()))
        values = list(itertools.chain.from_iterable([*parameters, *states]))
        tensors = filter(_is_tensor, values)
        versions = sum(map(operator.attrgetter("_version"), tensors))
    except (RuntimeError, AttributeError):  # Tensors from inference mode, or state of another form.
        return None
    return len(values), versions, sum(filter(_is_int, values))


def has_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def is_in_post_hook(optimizer: torch.optim.Optimizer) -> bool:
    """An optimizer's own hooks run before the global ones, when its step has already returned."""
    frames = _running_steps(optimizer)
    return len(frames) == 1 and "out" in frames[0].f_locals


def is_in_inner_step(optimizer: torch.optim.Optimizer) -> bool:
    """A subclass's step may call its base class's, and torch runs the hooks around both."""
    return len(_running_steps(optimizer)) > 1


def _running_steps(optimizer: torch.optim.Optimizer) -> list[FrameType]:
    return [frame for frame in running_steps() if frame.f_locals.get("self") is optimizer]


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
