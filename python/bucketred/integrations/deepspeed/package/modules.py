"""Makes `import deepspeed` give bucketred's names.

If DeepSpeed is installed, they are laid over its own, and the rest of it stays as it is. Otherwise
the package is synthetic, with the metadata by which frameworks tell whether it is there.
"""

import functools
import importlib.abc
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from bucketred._util import imports
from bucketred.integrations.deepspeed.package import names

_NAME = "deepspeed"

_is_synthetic = False  # The package has been imported, and has only our names.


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


def install(is_wanted: Callable[[], bool], on_import: Callable[[], None]) -> None:
    """Call it once. `is_wanted` tells whether the code that is looking for DeepSpeed finds ours."""
    finder = imports.finder()

    def is_replaced() -> bool:
        real = finder.ask_others(_NAME)  # A folder of configs with that name has no origin.
        return not (real and real.origin) and is_wanted()

    def resolve(name: str) -> ModuleSpec | None:
        if _is_synthetic and name.startswith(f"{_NAME}."):
            raise ModuleNotFoundError(_lacks(name), name=_NAME)
        return _spec_of(name) if name == _NAME and is_replaced() else None

    def execute_and_overlay(root: ModuleType, execute: Callable[[], None]) -> None:
        try:
            execute()
            if hasattr(root, "__file__"):
                overlay(root)
        except Exception as error:
            if not is_wanted():
                raise
            _replace_broken(root, error)
        on_import()

    finder.resolvers.append(resolve)
    finder.distributions.append(lambda name: [_Metadata()] * (name == _NAME and is_replaced()))
    finder.around[_NAME] = execute_and_overlay


def _spec_of(name: str) -> ModuleSpec:
    return ModuleSpec(name, _Loader(), origin="bucketred", is_package=True)


def _child_of(parent: ModuleType, step: str) -> ModuleType:
    name = f"{parent.__name__}.{step}"
    if step not in vars(parent):
        child = importlib.util.module_from_spec(_spec_of(name))
        vars(child)["__getattr__"] = functools.partial(_refuse, name)
        vars(parent)[step] = sys.modules[name] = child
    return sys.modules[name]


def _replace_broken(root: ModuleType, error: Exception) -> None:
    warnings.warn(
        f"The DeepSpeed that is installed cannot be imported ({error!r}), so only the names that "
        "bucketred has are there.",
        stacklevel=1,
    )
    for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
        del sys.modules[name]
    for name in [name for name in vars(root) if not name.startswith("__")]:
        del vars(root)[name]
    _Loader().exec_module(root)


def is_installed() -> bool:
    """DeepSpeed itself. Call it before `install`."""
    spec = importlib.util.find_spec(_NAME)
    return bool(spec and spec.origin)


def overlay(root: ModuleType) -> None:
    for path, values in names.REPLACED.items():
        name = f"{_NAME}.{path}".strip(".")
        # `deepspeed.zero` is only another name for a module.
        vars(root.zero if path == "zero" else importlib.import_module(name)).update(values)


def _lacks(name: str) -> str:
    return (
        f"bucketred stands in for DeepSpeed in this process, and lacks {name}. Do without it, or "
        "install DeepSpeed: its other parts then stay usable. To turn the stand-in off, set "
        "BUCKETRED_KEEP_DEEPSPEED=1"
    )


def _refuse(module: str, name: str) -> NoReturn:
    raise AttributeError(_lacks(f"{module}.{name}"))
