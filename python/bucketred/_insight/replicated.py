"""Which of a wrapper's parameters are meant to be the same on all ranks."""

import torch
from torch.nn.parameter import is_lazy

from bucketred import _compat
from bucketred._depot.hollow import Hollow
from bucketred._owner import Owner


def replicated_parameters(owner: Owner) -> dict[str, torch.Tensor]:
    """Those of its last scan, which has left out what is ignored, and what FSDP manages."""
    found = {}
    with owner._uncast():
        for module in torch.nn.Module.modules(owner.module):
            own, displaced = _compat.own_parameters(module), _compat.displaced_parameters(module)
            for tensor in (*own.values(), *displaced.values()):
                name = owner.name_of(tensor)
                if name and not (_compat.is_dtensor(tensor) or isinstance(tensor, Hollow)):
                    found[name] = tensor
    return found


def has_values(tensor: torch.Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta)
