"""When bucketred takes DeepSpeed's place in a process. It then keeps it.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did.
"""

import functools
import os
import sys
from typing import Any

from bucketred._util.imports import after_import
from bucketred.integrations.deepspeed import text
from bucketred.integrations.deepspeed.keys import Checked
from bucketred.integrations.deepspeed.package import (
    finder,
    for_accelerate,
    for_transformers,
    importers,
)

_is_on = _is_under_patch = False


def is_on() -> bool:
    return _is_on


def take_over() -> None:
    global _is_on
    if _is_on:
        return
    _is_on = True
    finder.finder.is_wanted = is_on
    finder.install()
    if (imported := sys.modules.get("deepspeed")) is not None:
        if getattr(imported, "__file__", None):
            finder.lay_over(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules["deepspeed"]
    watch_arguments()
    for_accelerate.adapt()
    for_transformers.adapt()


def _is_declined() -> bool:
    return os.environ.get("BUCKETRED_KEEP_DEEPSPEED") == "1"


def stand_by_under_patch(is_asked: bool) -> None:
    """It takes over at the first sign that the script uses DeepSpeed."""
    global _is_under_patch
    if _is_declined():
        return
    _is_under_patch = True
    finder.finder.is_wanted, finder.finder.on_import = importers.is_needed_by_script, take_over
    finder.install()
    watch_arguments()
    after_import("accelerate.utils.dataclasses", _watch_plugin)
    after_import("accelerate.utils", for_accelerate.gather_backend_names)  # Such as DummyOptim.
    if is_asked or for_accelerate.is_asked():
        take_over()


@functools.cache
def watch_arguments() -> None:
    """It takes over when they ask for DeepSpeed. A Trainer would be too late for the loading."""

    def watch(module: Any) -> None:
        finish = module.TrainingArguments.__post_init__

        @functools.wraps(finish)
        def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if not (given := self.deepspeed) or _is_left_to_deepspeed(given):
                finish(self, *args, **kwargs)
                return
            take_over()
            if isinstance(given, str | os.PathLike):
                self.deepspeed = dict(text.read(given))
            try:
                with for_accelerate.asking():
                    finish(self, *args, **kwargs)
            finally:
                if not str(given).startswith("{"):  # That, transformers makes a dict of.
                    self.deepspeed = given

        module.TrainingArguments.__post_init__ = __post_init__

    after_import("transformers.training_args", watch)


def _is_left_to_deepspeed(config: Any) -> bool:
    """A script may import our Trainer, and use the stock one for what only DeepSpeed can do."""
    if _is_on or _is_under_patch:
        return False
    if _is_declined():
        return True
    try:
        Checked(config)
    except text.BadConfig:
        return finder.is_installed()
    return False


def _watch_plugin(module: Any) -> None:
    finish = module.DeepSpeedPlugin.__post_init__

    @functools.wraps(finish)
    def __post_init__(self: Any) -> None:
        take_over()
        finish(self)

    module.DeepSpeedPlugin.__post_init__ = __post_init__
