"""Finds out by experiment whether an unknown optimizer can step flat slices."""

import collections
import copy
import warnings

import torch
from torch import nn, optim

from bucketred._compat import optimizers as compat

_SHAPE, _CUTS, _STEPS = (8, 12), (32, 64), 3


def needs_whole_tensors(optimizer: optim.Optimizer) -> bool:
    """True only if the experiment shows it. A step that fails on the CPU or is random cannot."""
    for group in optimizer.param_groups:
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                whole, again, sliced = (_updates(optimizer, group, cut) for cut in (0, 0, 1))
        except Exception:
            continue
        if torch.equal(whole, again) and (whole - sliced).norm() > 1e-2 * whole.norm():
            return True
    return False


def _updates(optimizer: optim.Optimizer, group: dict[str, object], is_cut: int) -> torch.Tensor:
    """The change that a few steps make to a small matrix, in fp64 to leave out rounding."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, 1, _SHAPE[0], dtype=torch.float64, device="cpu").unsqueeze(1)
    start, *gradients = torch.randn(
        _STEPS + 1, *_SHAPE, generator=random, dtype=torch.float64, device="cpu"
    )

    def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [p.clone() for p in (tensor.flatten().tensor_split(_CUTS) if is_cut else [tensor])]

    weights = [nn.Parameter(part) for part in parts(start)]
    replica = compat.unhooked_copy(optimizer)
    options = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    options["lr"] = options.get("lr") or 1e-3  # A warm-up may have set it to zero.
    replica.state, replica.param_groups = (
        collections.defaultdict(dict),
        [{**options, "params": weights}],
    )
    for gradient in gradients:
        for weight, part in zip(weights, parts(gradient * sizes), strict=True):
            weight.grad = part
        compat.unhooked_step(type(optimizer))(replica)
    return torch.cat([weight.detach().flatten() for weight in weights]) - start.flatten()
