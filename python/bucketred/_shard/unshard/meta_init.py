"""The tensors of a meta-device model that stay whole. They are NaN until they are filled."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.utils.weak import WeakIdRef

from bucketred import _C, _compat
from bucketred._compat import unshard as compat
from bucketred._errors import Error


def nan_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    has_nan = tensor.is_floating_point() or tensor.is_complex()
    return torch.full(tensor.shape, math.nan if has_nan else 0, dtype=tensor.dtype, device=device)


class Placeholder:
    """Tells whether a tensor from `nan_like`, or a sharded one, is still without values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = WeakIdRef(tensor), _compat.version_of(tensor)

    def is_unset(self, tensor: torch.Tensor) -> bool:
        """The tensor is what the module now has in its place."""
        if storage := _C.sharded_storage(tensor):
            return storage.is_uninitialized
        if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
            return tensor.is_meta or (tensor.numel() > 0 and bool(tensor.isnan().all()))
        is_unwritten = tensor is self._tensor() and _compat.version_of(tensor) == self._version
        return is_unwritten and tensor.numel() > 0 and not tensor.any()


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def check_filled(module: nn.Module, watched: dict[str, Placeholder]) -> None:
    """Empties `watched`, or raises."""
    tensors = tensors_of(module)
    if left := [n for n, each in tensors.items() if n in watched and watched[n].is_unset(each)]:
        more = f", like {len(left) - 1} more" if len(left) > 1 else ""
        raise Error(
            f"{left[0]} was made on the meta device, and has no values yet{more}. Fill the model "
            "with bucketred.load() or bucketred.load_safetensors(), or initialise it inside "
            "model.gathered(..., edit=True)."
        )
    watched.clear()


def init_transient_buffers(module: nn.Module, device: torch.device) -> None:
    """No checkpoint has the buffers that are not persistent, so their modules must make them."""
    for name, layer in module.named_modules():
        buffers = {
            key: buffer
            for key, buffer in _compat.own_buffers(layer).items()
            if buffer is not None and buffer.is_meta and not _compat.is_persistent(layer, key)
        }
        if not buffers:
            continue
        for key, buffer in buffers.items():
            setattr(layer, key, nan_like(buffer, device))
        left = {key: Placeholder(getattr(layer, key)) for key in buffers}
        for initialise in _initialisers(module, name):
            if left:
                initialise()
            left = {key: each for key, each in left.items() if each.is_unset(getattr(layer, key))}
        if left:
            for key, buffer in buffers.items():
                setattr(layer, key, buffer)
            raise Error(
                f"The buffer {f'{name}.{next(iter(left))}'.lstrip('.')} is on the meta device, and "
                "is in no checkpoint, since it is not persistent. Assign its values before you "
                "shard, or have its module's reset_parameters() do so."
            )


def _initialisers(root: nn.Module, name: str) -> Iterator[Callable[[], object]]:
    """What may fill a layer's buffers. Nothing if it has real parameters, which would be reset."""
    layer, path = root.get_submodule(name), name.split(".")
    if not all(parameter.is_meta for parameter in layer.parameters()):
        return
    if reset := getattr(layer, "reset_parameters", None):
        yield reset
    for depth in range(len(path), -1, -1):
        above = root.get_submodule(".".join(path[:depth]))
        if initialise := compat.transformers_initialiser(above):
            yield functools.partial(initialise, layer)
