"""Makes `import deepspeed` give bucketred's names.

If DeepSpeed is installed, they are laid over its own, and the rest of it stays as it is. Otherwise
the package is made up, with the metadata by which frameworks tell whether it is there.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from bucketred._util import imports
from bucketred.integrations.deepspeed.package import names

_NAME = "deepspeed"


class _Metadata(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Name: {_NAME}\nVersion: {names.VERSION}\nSummary: bucketred's stand-in\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> NoReturn:
        raise FileNotFoundError(path)


class _Finder:
    """Also the loader of the modules that are made up."""

    def __init__(self) -> None:
        self.is_wanted: Callable[[], bool] = lambda: False  # By the code that is importing now.
        self.on_import: Callable[[], None] = lambda: None
        self._is_made_up = False

    def find_real(self) -> ModuleSpec | None:
        """A folder of configs that is named `deepspeed` is not it."""
        spec = imports.find_without(self, _NAME)
        return spec if spec and spec.origin else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _NAME:
            if (spec := self.find_real()) and spec.loader:
                spec.loader = imports.Wrapped(spec.loader, self._load_real)  # type: ignore[assignment]
                return spec
            return self._spec_of(name) if self.is_wanted() else None
        if self._is_made_up and name.startswith(f"{_NAME}."):
            raise ModuleNotFoundError(_lacks(name), name=_NAME)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Metadata]:
        if getattr(context, "name", None) == _NAME and self.is_wanted() and not self.find_real():
            yield _Metadata()

    def _spec_of(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self, origin="bucketred", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, root: ModuleType) -> None:
        self._is_made_up = True
        vars(root)["__getattr__"] = functools.partial(_refuse, _NAME)
        for table in (names.SUPPLIED, names.REPLACED):
            for path, values in table.items():
                vars(functools.reduce(self._child_of, _steps(path), root)).update(values)
        self.on_import()

    def _child_of(self, parent: ModuleType, step: str) -> ModuleType:
        name = f"{parent.__name__}.{step}"
        if step not in vars(parent):
            child = importlib.util.module_from_spec(self._spec_of(name))
            vars(child)["__getattr__"] = functools.partial(_refuse, name)
            vars(parent)[step] = sys.modules[name] = child
        return sys.modules[name]

    def _load_real(self, loader: Any, root: ModuleType) -> None:
        try:
            loader.exec_module(root)
            lay_over(root)
        except Exception as error:
            if not self.is_wanted():
                raise
            warnings.warn(
                f"The DeepSpeed that is installed cannot be imported ({error!r}), so only the "
                "names that bucketred has are there.",
                stacklevel=1,
            )
            for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
                del sys.modules[name]
            for name in [name for name in vars(root) if not name.startswith("__")]:
                del vars(root)[name]
            self.exec_module(root)
        self.on_import()


finder = _Finder()


def install() -> None:
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)


def is_installed() -> bool:
    """DeepSpeed itself. Call it before `install`."""
    spec = importlib.util.find_spec(_NAME)
    return bool(spec and spec.origin)


def lay_over(root: ModuleType) -> None:
    for path, values in names.REPLACED.items():
        # `deepspeed.zero` is only another name for a module.
        module = (
            root.zero if path == "zero" else importlib.import_module(f"{_NAME}.{path}".strip("."))
        )
        vars(module).update(values)


def _steps(path: str) -> list[str]:
    return path.split(".") if path else []


def _lacks(name: str) -> str:
    return (
        f"bucketred stands in for DeepSpeed in this process, and lacks {name}. Do without it, or "
        "install DeepSpeed: its other parts then stay usable. To turn the stand-in off, set "
        "BUCKETRED_KEEP_DEEPSPEED=1"
    )


def _refuse(module: str, name: str) -> NoReturn:
    raise AttributeError(_lacks(f"{module}.{name}"))
