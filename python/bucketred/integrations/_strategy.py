"""What the strategies share. Lightning is published twice, as packages with distinct classes."""

from typing import Any

import torch
from torch import nn

import bucketred
from bucketred._compat import frameworks
from bucketred._elastic.rule import check_suits_framework


class UsesBucketred:
    """Goes before Lightning's `DDPStrategy` among the bases.

    The two private methods are overridden because users' subclasses override and call them.
    """

    model: Any
    lightning_module: Any
    determine_ddp_device_ids: Any

    def configure_ddp(self) -> None:
        super().configure_ddp()  # type: ignore[misc]
        bucketred.attach(self.model)  # A subclass may have built a stock wrapper.

    def _setup_model(self, model: nn.Module) -> bucketred.DDP:
        options = frameworks.wrapper_options(self)
        check_suits_framework("Lightning", options.get("min_ranks"))
        return bucketred.DDP(model, device_ids=self.determine_ddp_device_ids(), **options)

    def _register_ddp_hooks(self) -> None:
        """On any device. Lightning itself drops the hook unless it is on CUDA."""
        state, hook = frameworks.comm_hook(self)
        if hook is not None:
            self.model.register_comm_hook(state, hook)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        """Lightning leaves the loss out, and then a constant one on one rank starts no round."""
        super().pre_backward(closure_loss)  # type: ignore[misc]
        model, is_manual = self.model, not self.lightning_module.automatic_optimization
        if is_manual and isinstance(model, bucketred.DDP) and model.require_backward_grad_sync:
            model.reducer.prepare_for_backward([closure_loss])
