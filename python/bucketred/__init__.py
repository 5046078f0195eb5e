"""A gradient bucket reducer for PyTorch: whatever backward does on each rank, the mean is right."""

from bucketred import _loader

_loader.load()

from bucketred._ddp import DDP  # noqa: E402
from bucketred._errors import Error, MismatchError, PeerLost, StepAborted  # noqa: E402

__all__ = ["DDP", "Error", "MismatchError", "PeerLost", "StepAborted"]
