"""NumPy and DLPack keep a tensor's address, and run no operation that could be intercepted.

In its module a sharded tensor has torch's own class, so torch's methods are wrapped. They get a
view of the gathered memory, which then lives as long as their result.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import dlpack

from bucketred import _C
from bucketred._util.imports import rebind


def _on_gathered(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def export(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(tensor, torch.Tensor) and _C.sharded_storage(tensor)):
            return original(tensor, *args, **kwargs)
        result = original(_C.gather(tensor).requires_grad_(tensor.requires_grad), *args, **kwargs)
        if hasattr(result, "flags"):
            result.flags.writeable = False  # A write would be lost.
        return result

    return export


@functools.cache
def wrap_torch() -> None:
    for name in ("numpy", "__dlpack__"):
        setattr(torch.Tensor, name, _on_gathered(getattr(torch.Tensor, name)))
    rebind(dlpack.to_dlpack, _on_gathered(dlpack.to_dlpack))
