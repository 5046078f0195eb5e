"""What the native side asks about the user's own collectives and streams."""

import time

import torch

from bucketred import _compat
from bucketred._comm.mesh import backends_of

_last_batch: object = None


def foreign_collectives(but_on: str | None = "gloo") -> int:
    """Moves at each collective of the user's, by default only on back ends that order them."""
    try:
        return sum(
            _compat.collectives_launched(group, device_type)
            for group in _compat.listed_groups()
            for device_type, backend in backends_of(group).items()
            if backend != but_on
        )
    except RuntimeError:
        return time.monotonic_ns()  # A back end that does not count may be in use at any time.


def all_collectives() -> int:
    return foreign_collectives(but_on=None)


def place_in_batch(group_name: str) -> int:
    """Of a send or a receive in `batch_isend_irecv`: 1 for its first, 2 for others, 0 outside."""
    global _last_batch
    batch = _compat.open_batch_on(group_name)
    if batch is None:
        return 0
    is_first, _last_batch = batch is not _last_batch, batch
    return 1 if is_first else 2


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
