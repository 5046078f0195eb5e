"""A forked child has none of our threads, and destroying their owners would wait for them."""

import ctypes
import os
import weakref

_alive: "weakref.WeakSet[object]" = weakref.WeakSet()
_inherited: set[int] = set()


def never_destroy_in_child(owner: object) -> None:
    _alive.add(owner)


def is_inherited(owner: object) -> bool:
    return id(owner) in _inherited


def leak(owner: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _leak_inherited() -> None:
    for owner in _alive:
        _inherited.add(id(owner))
        leak(owner)


os.register_at_fork(after_in_child=_leak_inherited)
