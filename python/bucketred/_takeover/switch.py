"""When bucketred takes DeepSpeed's place in a process. It then keeps it.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did. Until a run asks for DeepSpeed, libraries that look for it find none:
they might use parts that bucketred lacks.
"""

import functools
import inspect
import os
import sys
from typing import Any

from bucketred._deepspeed import text
from bucketred._imports import after_import
from bucketred._takeover import for_accelerate, for_transformers, package

_is_on = _is_under_patch = False


def is_on() -> bool:
    return _is_on


def take_over() -> None:
    global _is_on
    if _is_on:
        return
    _is_on = True
    package.finder.is_wanted = is_on
    package.install()
    if (imported := sys.modules.get("deepspeed")) is not None:
        if getattr(imported, "__file__", None):
            package.lay_over(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules["deepspeed"]
    _watch_arguments()
    for_accelerate.adapt()
    for_transformers.adapt()


def stand_by_under_patch(is_asked: bool) -> None:
    """It takes over at the first sign that the script uses DeepSpeed."""
    global _is_under_patch
    _is_under_patch = True
    package.finder.is_wanted, package.finder.on_import = _is_imported_by_script, take_over
    package.install()
    _watch_arguments()
    after_import("accelerate.utils.dataclasses", _watch_plugin)
    if is_asked or for_accelerate.is_asked():
        take_over()


def stand_by_for_trainer() -> None:
    """An installed DeepSpeed is left to the stock Trainer, until one of ours is made."""
    _watch_arguments()


def _is_imported_by_script() -> bool:
    frames = (info.filename for info in inspect.stack(0))
    here, standard = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(os.__file__)
    for file in frames:
        if {"site-packages", "dist-packages"} & set(file.split(os.sep)) and not file.startswith(
            here
        ):
            return False
        is_ours = file.startswith(here) or file.endswith("sitecustomize.py")
        if not (is_ours or file.startswith(("<frozen", standard))):
            return True
    return False


@functools.cache
def _watch_arguments() -> None:
    def watch(module: Any) -> None:
        finish = module.TrainingArguments.__post_init__

        @functools.wraps(finish)
        def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
            if not (given := self.deepspeed):
                return finish(self, *args, **kwargs)  # type: ignore[no-any-return]
            if _is_under_patch or not package.is_installed():
                take_over()
            if isinstance(given, str | os.PathLike) and (_is_on or os.path.exists(given)):
                self.deepspeed = dict(text.read(given))
            try:
                with for_accelerate.asking(_is_on):
                    finish(self, *args, **kwargs)
            finally:
                if not str(given).startswith("{"):  # That, transformers makes a dict of.
                    self.deepspeed = given

        module.TrainingArguments.__post_init__ = __post_init__

    after_import("transformers.training_args", watch)


def _watch_plugin(module: Any) -> None:
    finish = module.DeepSpeedPlugin.__post_init__

    @functools.wraps(finish)
    def __post_init__(self: Any) -> None:
        take_over()
        finish(self)

    module.DeepSpeedPlugin.__post_init__ = __post_init__
