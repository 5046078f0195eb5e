"""Changes to other packages, made when the process itself imports them."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions or (spec := find_without(self, name, path)) is None:
            return None
        if spec.loader is not None:
            spec.loader = Wrapped(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        loader.exec_module(module)
        for action in self.actions.pop(module.__name__, ()):
            action(module)


class Wrapped:
    """A loader whose one execution goes through `execute`. Finding alone changes nothing."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._execute(self._loader, module)


_watcher = _Watcher()


def find_without(finder: Any, name: str, path: Any = None) -> ModuleSpec | None:
    """What the finders after this one find."""
    following = sys.meta_path[sys.meta_path.index(finder) + 1 :] if finder in sys.meta_path else []
    found = (each.find_spec(name, path) for each in following if hasattr(each, "find_spec"))
    return next(filter(None, found), None)


def after_import(name: str, action: Action) -> None:
    """At once, if the module is there already."""
    module = sys.modules.get(name)
    if module is not None:
        action(module)
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.actions.setdefault(name, []).append(action)


def rebind(old: object, new: object) -> None:
    """In every module so far but ours."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "bucketred":
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            names.update({key: new for key in names if names[key] is old})
