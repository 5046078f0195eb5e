"""`from bucketred.integrations.pytorch_lightning import DDPStrategy`"""

from bucketred.integrations import _require, _strategy

_require("pytorch_lightning", extra="lightning")

from pytorch_lightning import strategies  # noqa: E402

__all__ = ["DDPStrategy"]


class DDPStrategy(_strategy.UsesBucketred, strategies.DDPStrategy):
    """The `DDPStrategy` of `pytorch_lightning`, which trains with `bucketred.DDP`."""
