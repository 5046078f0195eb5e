"""The operators of `SyncBatchNorm`, which torch has for CUDA only, in terms of others."""

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL", "CUDA")


def _sum_of_channels(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1).sum(1)


def _spread(of_channels: Tensor, x: Tensor) -> Tensor:
    return of_channels.reshape(-1, *[1] * (x.dim() - 2))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x).transpose(0, 1).flatten(1), dim=1, correction=0)
    return mean, torch.rsqrt(variance + eps)


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype).flatten()
    total = counts.sum()
    mean = counts @ means / total
    squares = counts @ (inverse_deviations.pow(-2) - eps + (means - mean).square())
    for running, now in [(running_mean, mean), (running_variance, squares / (total - 1))]:
        if running is not None:
            running.mul_(1 - momentum).add_(now, alpha=momentum)
    return mean, torch.rsqrt(squares / total + eps)


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    y = (x - _spread(mean, x)) * _spread(scale if weight is None else scale * weight, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    plain, centred = _sum_of_channels(_wide(dy)), _sum_of_channels(dy * (x - _spread(mean, x)))
    kind = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * scale).to(kind), plain.to(kind, copy=True)


def batch_norm_backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_variance = (x - _spread(mean, x)) * _spread(centred * scale.square() / total, x)
    dx = dy - _spread(plain / total, x) - through_variance
    return (dx * _spread(scale if weight is None else scale * weight, x)).to(x.dtype)


def install() -> None:
    for kernel in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        _library.impl(kernel.__name__, kernel)
