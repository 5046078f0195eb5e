"""DeepSpeed's Muon and Lion, which torch has with another formula or not at all."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim

from bucketred._shard import traits

MUON_OPTIONS = ("lr", "momentum", "weight_decay", "ns_method")
_QUINTIC = 3.4445, -4.7750, 2.0315  # Five passes of it bring singular values near 1.


class _TensorByTensor(optim.Optimizer):
    """With one moment for each parameter, and decoupled weight decay."""

    _moment: str  # Its key in the state.

    def _begin(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            return closure() if closure else None

    def _decayed(self) -> Iterator[tuple[dict[str, Any], torch.Tensor, torch.Tensor, torch.Tensor]]:
        """The group, weight, gradient and moment of each parameter that has a gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if self._moment not in (state := self.state[weight]):
                    state[self._moment] = torch.zeros_like(weight)
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                yield group, weight, weight.grad.to_dense(), state[self._moment]


class Lion(_TensorByTensor):
    """An element whose gradient and moment are zero only decays, as in the paper."""

    _moment = "exp_avg"

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin(closure)
        for group, weight, gradient, moment in self._decayed():
            first, second = group["betas"]
            weight.sub_(moment.lerp(gradient, 1 - first).sign_(), alpha=group["lr"])
            moment.lerp_(gradient, 1 - second)
        return loss


class Muon(_TensorByTensor):
    """Unlike torch's, it takes filters and stacks of matrices, and has DeepSpeed's defaults."""

    _moment = "momentum_buffer"

    def __init__(
        self,
        params: Any,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_method: str = "gram",
    ) -> None:
        options = {"momentum": momentum, "weight_decay": weight_decay, "ns_method": ns_method}
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self._begin(closure)
        for group, weight, gradient, moment in self._decayed():
            moment.lerp_(gradient, 1 - group["momentum"])
            ahead = gradient.lerp(moment, group["momentum"])
            matrix = ahead.flatten(1) if ahead.dim() == 4 else ahead
            if matrix.numel():
                rate = group["lr"] * math.sqrt(max(1, matrix.size(-2) / matrix.size(-1)))
                update = _orthogonalised(matrix, group["ns_method"] == "gram")
                weight.sub_(update.reshape(weight.shape), alpha=rate)
        return loss


traits.declare(traits.ELEMENTWISE, Lion)
traits.declare(traits.WHOLE, Muon)


def _orthogonalised(matrix: torch.Tensor, uses_gram: bool) -> torch.Tensor:
    """By Newton-Schulz. A pass multiplies the matrix by a polynomial of its Gram matrix, so several
    can be made on that smaller one alone. After three, its rounding errors would grow."""
    is_tall = matrix.size(-2) > matrix.size(-1)
    x = (matrix.mT if is_tall else matrix).to(torch.promote_types(matrix.dtype, torch.float32))
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    if not x.is_cpu:  # Most CPUs multiply 16-bit matrices far more slowly.
        x = x.to(torch.float16 if uses_gram else torch.bfloat16)
    a, b, c = _QUINTIC
    for passes in (2, 3) if uses_gram and x.size(-2) < x.size(-1) else (1,) * 5:
        gram, product = x @ x.mT, None
        for left in reversed(range(passes)):
            factor = (gram @ gram).mul_(c).add_(gram, alpha=b)
            factor.diagonal(dim1=-2, dim2=-1).add_(a)
            product = factor if product is None else factor @ product
            if left:
                gram = factor @ gram @ factor
        x = product @ x
    return x.mT if is_tall else x
