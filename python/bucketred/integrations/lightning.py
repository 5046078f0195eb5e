"""`from bucketred.integrations.lightning import DDPStrategy`"""

from bucketred.integrations import _require, _strategy

_require("lightning", extra="lightning")

from lightning.pytorch import strategies  # noqa: E402

__all__ = ["DDPStrategy"]


class DDPStrategy(_strategy.UsesBucketred, strategies.DDPStrategy):
    """The `DDPStrategy` of `lightning.pytorch`, which trains with `bucketred.DDP`."""
