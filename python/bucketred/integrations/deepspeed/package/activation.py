"""Decides when bucketred replaces DeepSpeed in a process. Once active, it stays so.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from bucketred._compat import environment
from bucketred._util.imports import after_import, wrap_method
from bucketred.integrations.deepspeed import text
from bucketred.integrations.deepspeed.keys import CheckedConfig
from bucketred.integrations.deepspeed.package import (
    for_accelerate,
    for_transformers,
    importers,
    modules,
)

_is_active = _is_under_patch = False


def is_active() -> bool:
    return _is_active


def activate() -> None:
    global _is_active
    if _is_active:
        return
    _is_active = True
    _install_modules()
    if (imported := sys.modules.get("deepspeed")) is not None:
        if getattr(imported, "__file__", None):
            modules.overlay(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules["deepspeed"]
    watch_arguments()
    for_accelerate.adapt()
    for_transformers.adapt()


def _is_declined() -> bool:
    return os.environ.get("BUCKETRED_KEEP_DEEPSPEED") == "1"


def watch_under_patch(is_asked: bool) -> None:
    """Activates at the first sign that the script uses DeepSpeed."""
    global _is_under_patch
    if _is_declined():
        return
    _is_under_patch = True
    _install_modules()
    watch_arguments()
    wrap_method("accelerate.utils.dataclasses:DeepSpeedPlugin.__post_init__", _finish_plugin)
    after_import("accelerate.utils", for_accelerate.add_deepspeed_names)  # Such as DummyOptim.
    if is_asked or for_accelerate.is_asked():
        activate()


@functools.cache
def _install_modules() -> None:
    modules.install(lambda: _is_active or importers.is_needed_by_script(), on_import=activate)


@functools.cache
def watch_arguments() -> None:
    """Activates when training arguments ask for DeepSpeed, which is before the model is loaded."""
    wrap_method("transformers.training_args:TrainingArguments.__post_init__", _finish_arguments)


def _finish_arguments(self: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not (given := self.deepspeed) or _is_left_to_deepspeed(given):
        stock(*args, **kwargs)
        return
    activate()
    if isinstance(given, str | os.PathLike):
        self.deepspeed = dict(text.read(given))
    try:
        # Training arguments do not tell Accelerate of DeepSpeed if they are for CPUs.
        with environment.variables({for_accelerate.USE_VARIABLE: "true"}):
            stock(*args, **kwargs)
    finally:
        if not str(given).startswith("{"):  # Of such a text, transformers itself makes a dict.
            self.deepspeed = given


def _is_left_to_deepspeed(config: Any) -> bool:
    """A script may import our Trainer, and use the stock one for what only DeepSpeed can do."""
    if _is_active or _is_under_patch:
        return False
    if _is_declined():
        return True
    try:
        CheckedConfig(config)
    except text.BadConfig:
        return modules.is_installed()
    return False


def _finish_plugin(self: Any, stock: Callable[[], None]) -> None:
    activate()
    stock()
