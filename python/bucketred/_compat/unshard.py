"""Stage 3's uses of private torch names, each with its reason. Checked on 2.11 to 2.16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# Inside, operations go to torch's kernels whatever the class of their tensors.
without_dispatch = torch._C._DisableTorchDispatch


def name_of(operation: Any) -> str:
    return str(operation._schema.name.rpartition("::")[2])


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """Their places and names. The schemas of c10d's collectives do not mark their outputs."""
    arguments = operation._schema.arguments
    if operation.namespace == "c10d":
        return [(0, arguments[0].name)] if name_of(operation).endswith("_") else []
    marked = enumerate(arguments)
    return [(at, each.name) for at, each in marked if each.alias_info and each.alias_info.is_write]


def is_composite(operation: Any) -> bool:
    """Whether it is made of other operations. Only under inference mode do these reach a class."""
    return bool(operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd"))


def call_composite(operation: Any, args: Any, kwargs: Any) -> Any:
    """Torch's own kernel. `decompose` would prefer one that is written for the compiler."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def before_setting_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """From now on, `a.data = b` calls `check(a, b)` if either has a `__torch_dispatch__`.

    It runs just this one operation, which as a composite never reaches the class of `b`.
    """
    operation = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        return call_composite(operation, (tensor, data), {})

    library = torch.library.Library("aten", "IMPL")
    library.impl(operation, kernel, "PythonTLSSnapshot")
    return library  # The kernel lasts as long as this does.


def callers_autocast_type(device: torch.device) -> torch.dtype | None:
    """For `__torch_dispatch__`, inside which autocast is always off."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        is_on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def add_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> Any:
    """The public method sets an attribute on the hook, which a pickled module's hook would lack."""
    return module._register_state_dict_hook(hook)


def loads_by_assigning(local_metadata: dict[str, Any]) -> bool:
    """Only this key tells a hook of `load_state_dict(assign=True)`."""
    return bool(local_metadata.get("assign_to_params_buffers"))


def transformers_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """How a model of `transformers` fills the buffers that its checkpoints leave out."""
    return getattr(module, "_init_weights", None)
