"""Changes to other packages, made when the process itself imports them.

The patch's sitecustomize.py loads this file alone as Python starts, and that Python may be as old
as 3.8. So it imports only the standard library.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Finder:
    """Our one entry in `sys.meta_path`. Any thread that imports calls it."""

    def __init__(self) -> None:
        # Each is asked in turn for every module, before the other finders. None passes it on.
        self.resolvers: list[Callable[[str], ModuleSpec | None]] = []
        # Each is asked for the metadata of a distribution, by its name, or with None for all.
        self.distributions: list[Callable[[str | None], Iterable[Any]]] = []
        # By module: what runs in place of its code, and is given a function that runs that code.
        self.around: dict[str, Callable[[ModuleType, Callable[[], None]], None]] = {}
        self.after: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = next(filter(None, (resolve(name) for resolve in self.resolvers)), None)
        if name in self.around or name in self.after:
            spec = spec or self.ask_others(name, path)
            if spec and spec.loader and spec.origin:  # A namespace package has no code.
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        for find in self.distributions if getattr(context, "path", sys.path) == sys.path else ():
            yield from find(getattr(context, "name", None))

    def ask_others(self, name: str, path: Any = None) -> ModuleSpec | None:
        """Only the finders that follow: one that comes before may have passed the search here."""
        following = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        found = (each.find_spec(name, path) for each in following if hasattr(each, "find_spec"))
        return next(filter(None, found), None)


class _Loader:
    """Runs the hooks at the execution. Packages look for a module just to see that it is there."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        around = _finder.around.get(module.__name__, lambda _, execute: execute())
        around(module, lambda: self._loader.exec_module(module))
        for action in _finder.after.pop(module.__name__, ()):
            action(module)


_finder = Finder()


def finder() -> Finder:
    """It is installed at its first use."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return _finder


def is_importing() -> bool:
    """For a resolver: whether it is asked by an import, and not by `importlib.util.find_spec`."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_find_spec":  # importlib's loop over the finders.
        frame = frame.f_back
    return bool(frame) and frame.f_back.f_globals is frame.f_globals


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """At once, if the module is there already."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        finder().after.setdefault(name, []).append(action)


def wrapped(method: Any, wrapper: Callable[..., Any]) -> Any:
    """A method that calls `wrapper(self, stock, ...)`, where `stock` is `method` bound to self."""
    if isinstance(method, classmethod):
        return classmethod(wrapped(method.__func__, wrapper))

    @functools.wraps(method)
    def replacement(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(method, self), *args, **kwargs)

    return replacement


def wrap_method(path: str, wrapper: Callable[..., Any]) -> None:
    """Replaces "module:Class.method" with its `wrapped` form, once the module is imported.

    A release that lacks the method is left alone. So no result may depend on the hook of a private
    method, which a release can rename: without it, the run must be right or fail.
    """
    module_name, class_name, name = path.replace(":", ".").rsplit(".", 2)

    def replace(module: ModuleType) -> None:
        owner = getattr(module, class_name, None)
        if owner is not None and hasattr(owner, name):
            setattr(owner, name, wrapped(vars(owner).get(name) or getattr(owner, name), wrapper))

    after_import(module_name, replace)


def rebind(old: object, new: object) -> None:
    """In every module so far but ours."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "bucketred":
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            names.update({key: new for key in names if names[key] is old})
