"""Makes DeepSpeed appear to be installed, and has `import deepspeed` give bucketred's names.

If it is installed, they are laid over its own, and the rest of it stays as it is. Otherwise the
package is synthetic, with the metadata by which frameworks tell whether it is there.

The patch's sitecustomize.py loads this file alone as Python starts, and that Python may be as old
as 3.8. So nothing heavy is imported until `deepspeed` itself is.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from bucketred._util.imports import finder, is_importing

NAME = "deepspeed"
VERSION = "0.20.3"  # The release whose meanings the tests compare with.
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n"
    "Summary: bucketred's stand-in\n",
    "top_level.txt": f"{NAME}\n",
}

_is_synthetic = False  # The package has been imported, and has only our names.


def is_declined() -> bool:
    return os.environ.get("BUCKETRED_KEEP_DEEPSPEED") == "1"


def is_installed() -> bool:
    """The real one. A folder of configs with that name has no origin."""
    real = finder().ask_others(NAME)
    return bool(real and real.origin)


def install() -> None:
    hooks = finder()
    if NAME in hooks.around:
        return
    hooks.resolvers.append(_resolve)
    hooks.distributions.append(_distributions)
    hooks.around[NAME] = _execute_and_overlay
    if (imported := sys.modules.get(NAME)) is not None:
        if getattr(imported, "__file__", None):
            _overlay(imported)
        elif imported.__spec__ and not imported.__spec__.origin:  # A folder of that name.
            del sys.modules[NAME]


def _is_supplied() -> bool:
    return not is_installed() and importlib.util.find_spec("bucketred") is not None


def _resolve(name: str) -> ModuleSpec | None:
    # A search must give None. An import fails as it would with no DeepSpeed at all: with another
    # `name`, `from deepspeed.x import y` would turn it into a plain ImportError.
    if _is_synthetic and name.startswith(f"{NAME}.") and is_importing():
        raise ModuleNotFoundError(_lacks(name), name=NAME)
    return _spec_of(name) if name == NAME and _is_supplied() else None


def _distributions(name: str | None) -> list[Any]:
    if (name or NAME).lower() != NAME or not _is_supplied():
        return []
    from importlib.metadata import Distribution

    class Metadata(Distribution):
        def read_text(self, filename: str) -> str | None:
            return _METADATA.get(filename)

        def locate_file(self, path: Any) -> Any:
            from pathlib import Path

            return Path(__file__).parent / path

    return [Metadata()]


def _tables() -> Any:
    return importlib.import_module(f"{__package__}.names")


def _execute_and_overlay(root: ModuleType, execute: Callable[[], None]) -> None:
    if not hasattr(root, "__file__") or importlib.util.find_spec("bucketred") is None:
        return execute()
    _tables()  # First, since the patch is applied as torch is imported.
    try:
        execute()
        _overlay(root)
    except Exception as error:
        warnings.warn(
            f"The DeepSpeed that is installed cannot be imported ({error!r}), so only the names "
            "that bucketred has are there.",
            stacklevel=1,
        )
        for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
            del sys.modules[name]
        for name in [name for name in vars(root) if not name.startswith("__")]:
            del vars(root)[name]
        _Loader().exec_module(root)


def _overlay(root: ModuleType) -> None:
    for path, values in _tables().REPLACED.items():
        name = f"{NAME}.{path}".strip(".")
        with contextlib.suppress(ImportError):  # An older release lacks some of the modules.
            # `deepspeed.zero` is only another name for a module.
            vars(root.zero if path == "zero" else importlib.import_module(name)).update(values)


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, root: ModuleType) -> None:
        global _is_synthetic
        names = _tables()
        _is_synthetic = True
        vars(root).setdefault("__file__", os.path.join(os.path.dirname(__file__), "__init__.py"))
        vars(root)["__getattr__"] = functools.partial(_refuse, NAME)
        for path, values in (*names.SUPPLIED.items(), *names.REPLACED.items()):
            vars(functools.reduce(_child_of, filter(None, path.split(".")), root)).update(values)


def _spec_of(name: str) -> ModuleSpec:
    loader: Any = _Loader()
    return ModuleSpec(name, loader, origin="bucketred", is_package=True)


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
