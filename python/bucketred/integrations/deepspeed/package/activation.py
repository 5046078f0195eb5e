"""Decides when bucketred takes over from DeepSpeed: at a config, or at an engine. It then stays so.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did. Until then, that code is left as it is.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from bucketred._compat import environment
from bucketred._errors import Error
from bucketred._util.imports import wrap_method
from bucketred.integrations.deepspeed.config import BadConfig, CheckedConfig, read
from bucketred.integrations.deepspeed.package import adapters, lightning, presence

is_active = _is_under_patch = False


def activate() -> None:
    global is_active
    if is_active:
        return
    is_active = True
    presence.install()
    watch_arguments()
    _watch_configs()
    adapters.adapt()


def watch_under_patch() -> None:
    """Activates when a framework is given a config."""
    global _is_under_patch
    if presence.is_declined():
        return
    _is_under_patch = True
    watch_arguments()
    _watch_configs()
    if adapters.is_asked():
        activate()


@functools.cache
def watch_arguments() -> None:
    """Activates when training arguments ask for DeepSpeed, which is before the model is loaded."""
    wrap_method("transformers.training_args:TrainingArguments.__post_init__", _finish_arguments)


@functools.cache
def _watch_configs() -> None:
    wrap_method("accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__", _read_config)
    # Accelerate starts DeepSpeed only on accelerators, and only under a launcher. Otherwise it runs
    # each process alone, or without the config.
    wrap_method("accelerate.state:PartialState.__init__", _start_ranks)
    lightning.adapt()  # It changes nothing for a strategy that has no engine of ours.


def _read_config(*args: Any, **kwargs: Any) -> None:
    activate()
    adapters.read_config(*args, **kwargs)


def _start_ranks(*args: Any, **kwargs: Any) -> None:
    if adapters.is_asked():  # A script may set the variable itself.
        activate()
    adapters.start_ranks(*args, **kwargs)


def _finish_arguments(self: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if not (given := self.deepspeed) or _is_left_to_deepspeed(given):
        stock(*args, **kwargs)
        return
    if getattr(self, "use_flash_ckpt", False):  # ms-swift's. It would fail only at the first save.
        raise Error(
            "bucketred lacks DLRover's flash checkpoints, which intercept the files that DeepSpeed "
            "writes. Leave out use_flash_ckpt."
        )
    activate()
    if isinstance(given, str | os.PathLike):
        self.deepspeed = dict(read(given))
    try:
        # Training arguments do not tell Accelerate of DeepSpeed if they are for CPUs.
        with environment.variables({adapters.USE_VARIABLE: "true"}):
            stock(*args, **kwargs)
    finally:
        if not str(given).startswith("{"):  # Of such a text, transformers itself makes a dict.
            self.deepspeed = given


def _is_left_to_deepspeed(config: Any) -> bool:
    """A script may import our Trainer, and use the stock one for what only DeepSpeed can do."""
    if is_active or _is_under_patch:
        return False
    if presence.is_declined():
        return True
    try:
        CheckedConfig(config)
    except BadConfig:
        return presence.is_installed()
    return False
