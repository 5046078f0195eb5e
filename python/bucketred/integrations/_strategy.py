"""What the strategies share. Lightning is published twice, as packages with distinct classes."""

from typing import Any

import bucketred
from bucketred.integrations import _compat


def configure_ddp(strategy: Any) -> None:
    strategy.model = bucketred.DDP(
        strategy.model,
        device_ids=strategy.determine_ddp_device_ids(),
        **_compat.wrapper_options(strategy),
    )
    # On any device. Lightning itself drops the hook unless it is on CUDA.
    state, hook = _compat.comm_hook(strategy)
    if hook is not None:
        strategy.model.register_comm_hook(state, hook)
