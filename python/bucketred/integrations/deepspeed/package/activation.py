"""Makes `import deepspeed` give bucketred's names, and decides when. Once active, it stays so.

If DeepSpeed is installed, they are laid over its own, and the rest of it stays as it is. Otherwise
the package is synthetic, with the metadata by which frameworks tell whether it is there.

Accelerate and transformers go on running their own code for DeepSpeed, so "auto", subclasses and
callbacks work as they did.
"""

import ast
import functools
import importlib.abc
import importlib.metadata
import importlib.util
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from bucketred._compat import environment
from bucketred._util.imports import after_import, finder, wrap_method
from bucketred.integrations.deepspeed.config import BadConfig, CheckedConfig, read
from bucketred.integrations.deepspeed.package import adapters, names

_NAME = "deepspeed"
# sitecustomize.py loads the finder by its resolved path, which differs behind a symbolic link.
_OURS = (str(Path(__file__).parents[3]), finder.__code__.co_filename)
_STANDARD = os.path.dirname(os.__file__)

is_active = _is_under_patch = False
_is_synthetic = False  # The package has been imported, and has only our names.


def activate() -> None:
    global is_active
    if is_active:
        return
    is_active = True
    _hook_imports()
    if (imported := sys.modules.get(_NAME)) is not None:
        if getattr(imported, "__file__", None):
            _overlay(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules[_NAME]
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
    _hook_imports()
    watch_arguments()
    wrap_method("accelerate.utils.dataclasses:DeepSpeedPlugin.__post_init__", _finish_plugin)
    after_import("accelerate.utils", adapters.add_deepspeed_names)  # Such as DummyOptim.
    if is_asked or adapters.is_asked():
        activate()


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
        installed = importlib.util.find_spec(_NAME)
        return bool(installed and installed.origin)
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


# The package


@functools.cache
def _hook_imports() -> None:
    hooks = finder()

    def is_supplied() -> bool:
        real = hooks.ask_others(_NAME)  # A folder of configs with that name has no origin.
        return not (real and real.origin) and (is_active or _is_needed_by_script())

    def resolve(name: str) -> ModuleSpec | None:
        if _is_synthetic and name.startswith(f"{_NAME}."):
            raise ModuleNotFoundError(_lacks(name), name=_NAME)
        return _spec_of(name) if name == _NAME and is_supplied() else None

    hooks.resolvers.append(resolve)
    hooks.distributions.append(lambda name: [_Metadata()] * (name == _NAME and is_supplied()))
    hooks.around[_NAME] = _execute_and_overlay


def _execute_and_overlay(root: ModuleType, execute: Callable[[], None]) -> None:
    try:
        execute()
        if hasattr(root, "__file__"):
            _overlay(root)
    except Exception as error:
        if not (is_active or _is_needed_by_script()):
            raise
        warnings.warn(
            f"The DeepSpeed that is installed cannot be imported ({error!r}), so only the names "
            "that bucketred has are there.",
            stacklevel=1,
        )
        for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
            del sys.modules[name]
        for name in [name for name in vars(root) if not name.startswith("__")]:
            del vars(root)[name]
        _Loader().exec_module(root)
    activate()


def _overlay(root: ModuleType) -> None:
    for path, values in names.REPLACED.items():
        name = f"{_NAME}.{path}".strip(".")
        # `deepspeed.zero` is only another name for a module.
        vars(root.zero if path == "zero" else importlib.import_module(name)).update(values)


class _Metadata(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Name: {_NAME}\nVersion: {names.VERSION}\nSummary: bucketred's stand-in\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> NoReturn:
        raise FileNotFoundError(path)


class _Loader(importlib.abc.Loader):
    def exec_module(self, root: ModuleType) -> None:
        global _is_synthetic
        _is_synthetic = True
        vars(root)["__getattr__"] = functools.partial(_refuse, _NAME)
        for path, values in (*names.SUPPLIED.items(), *names.REPLACED.items()):
            vars(functools.reduce(_child_of, filter(None, path.split(".")), root)).update(values)


def _spec_of(name: str) -> ModuleSpec:
    return ModuleSpec(name, _Loader(), origin="bucketred", is_package=True)


def _child_of(parent: ModuleType, step: str) -> ModuleType:
    name = f"{parent.__name__}.{step}"
    if step not in vars(parent):
        child = importlib.util.module_from_spec(_spec_of(name))
        vars(child)["__getattr__"] = functools.partial(_refuse, name)
        vars(parent)[step] = sys.modules[name] = child
    return sys.modules[name]


def _lacks(name: str) -> str:
    return (
        f"bucketred stands in for DeepSpeed in this process, and lacks {name}. Do without it, or "
        "install DeepSpeed: its other parts then stay usable. To turn the stand-in off, set "
        "BUCKETRED_KEEP_DEEPSPEED=1"
    )


def _refuse(module: str, name: str) -> NoReturn:
    raise AttributeError(_lacks(f"{module}.{name}"))
