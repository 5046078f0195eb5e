"""Whether a tensor has changed."""

import torch

_WORDS = 1 << 20


def form_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def checksum(tensor: torch.Tensor) -> int:
    """A write to `.data` would not show in the version."""
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    places = torch.arange(1, min(len(words), _WORDS) + 1, device=words.device)
    total = places.new_zeros(())
    for part in words.split(_WORDS):
        total = 3 * total + (part * places[: len(part)]).sum()
    return int(total)


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaN equals NaN."""
    if first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def is_rounding(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether `new` is what a cast leaves of `old`, or adding a tensor and subtracting it again."""
    if old.shape != new.shape or new.is_meta:
        return False
    if not (old.is_floating_point() and new.is_floating_point() and old.numel()):
        return are_equal(old, new.to(old.device))
    margin = max(torch.finfo(old.dtype).eps, torch.finfo(new.dtype).eps, 1e-5)
    gaps = (new.to(old.device, old.dtype) - old).abs_()
    wide = torch.promote_types(old.dtype, torch.float32)
    size, gap = (torch.linalg.vector_norm(each, dtype=wide) for each in (old, gaps))
    # An element may be rounded four times, as by DoRA, while it is a few typical sizes from its
    # value. But all together move far less. The largest is no measure: it may be an outlier.
    excess = gaps.sub_(old.abs(), alpha=4 * margin).max()
    return bool(gap <= margin * size and excess <= 8 * margin * size / old.numel() ** 0.5)
