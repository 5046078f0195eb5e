"""Decides when bucketred replaces DeepSpeed in a process. Once active, it stays so.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did.
"""

import ast
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bucketred._compat import environment
from bucketred._util.imports import after_import, wrap_method
from bucketred.integrations.deepspeed.config import BadConfig, CheckedConfig, read
from bucketred.integrations.deepspeed.package import adapters, modules

_OURS = str(Path(__file__).parents[3])
_STANDARD = os.path.dirname(os.__file__)

is_active = _is_under_patch = False


def activate() -> None:
    global is_active
    if is_active:
        return
    is_active = True
    _install_modules()
    if (imported := sys.modules.get("deepspeed")) is not None:
        if getattr(imported, "__file__", None):
            modules.overlay(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules["deepspeed"]
    watch_arguments()
    adapters.adapt()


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
    after_import("accelerate.utils", adapters.add_deepspeed_names)  # Such as DummyOptim.
    if is_asked or adapters.is_asked():
        activate()


@functools.cache
def _install_modules() -> None:
    modules.install(lambda: is_active or _is_needed_by_script(), on_import=activate)


@functools.cache
def watch_arguments() -> None:
    """Activates when training arguments ask for DeepSpeed, which is before the model is loaded."""
    wrap_method("transformers.training_args:TrainingArguments.__post_init__", _finish_arguments)


def _finish_arguments(self: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    if not (given := self.deepspeed) or _is_left_to_deepspeed(given):
        stock(*args, **kwargs)
        return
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
    if _is_declined():
        return True
    try:
        CheckedConfig(config)
    except BadConfig:
        return modules.is_installed()
    return False


def _finish_plugin(self: Any, stock: Callable[..., Any]) -> None:
    activate()
    stock()


def _is_needed_by_script() -> bool:
    """True if the script itself, and not a library, is importing it with no fallback. If the
    script's arguments mention DeepSpeed, any search by the script counts.

    Code that can do without it must find none, as it would without the patch: it might take another
    path, or use parts that bucketred lacks.
    """
    is_mentioned = any("deepspeed" in argument.lower() for argument in sys.argv[1:])
    for frame in inspect.stack(0):
        file = frame.filename
        if file.startswith(_OURS):
            continue
        if {"site-packages", "dist-packages"} & set(Path(file).parts):
            return False
        if not file.startswith(("<frozen", _STANDARD)):
            return is_mentioned or not _has_fallback(file, frame.lineno)
        is_import = "_bootstrap" in file or frame.function == "import_module"
        if not (is_import or is_mentioned):
            return False
    return False


def _has_fallback(file: str, line: int) -> bool:
    """Whether the line is in a `try` with a handler that goes on."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    return any(
        not any(map(_gives_up, ast.walk(handler)))
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or 0)
        for handler in node.handlers
    )


def _gives_up(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("exit", "quit"))
    return is_exit or isinstance(node, ast.Raise)
