"""Reads a pickle as plain data, in time and memory that are linear in its length.

Even with its classes restricted, `pickle` lets a few bytes ask for gigabytes, hash a tuple that is
nested until the stack overflows, or set attributes of those classes. Here nothing is looked up or
called, and only strings are hashed.
"""

import pickle
from collections.abc import Callable
from typing import Any


class Global:
    """A global by its dotted name, or what a call of that global would have made."""

    __slots__ = ("name", "arguments", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None


def parse(data: bytes) -> Any:
    """Raises a ValueError for all but what protocols 4 and 5 write of such data."""
    try:
        return _Parser(data).run()
    except (IndexError, KeyError):
        raise ValueError("it is cut short or garbled") from None


_LONGEST_GLOBAL = 256


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0
        self._stack: list[Any] = []
        self._beneath: list[list[Any]] = []  # The stacks below each mark.
        self._memo: list[Any] = []

    def run(self) -> Any:
        data, actions = self._data, {code[0]: action for code, action in self._actions().items()}
        while (code := data[self._at]) != pickle.STOP[0]:
            self._at += 1
            actions[code]()
        return self._stack.pop()

    def _actions(self) -> dict[bytes, Callable[[], object]]:
        push, number, take, memo = self._push, self._number, self._take, self._memo
        return {
            pickle.PROTO: lambda: take(1),
            pickle.FRAME: lambda: take(8),
            pickle.MARK: self._mark,
            pickle.MEMOIZE: lambda: memo.append(self._stack[-1]),
            pickle.BINGET: lambda: push(memo[number(1)]),
            pickle.LONG_BINGET: lambda: push(memo[number(4)]),
            pickle.NONE: lambda: push(None),
            pickle.NEWTRUE: lambda: push(True),
            pickle.NEWFALSE: lambda: push(False),
            pickle.BININT1: lambda: push(number(1)),
            pickle.BININT2: lambda: push(number(2)),
            pickle.BININT: lambda: push(number(4, signed=True)),
            pickle.LONG1: lambda: push(number(number(1), signed=True)),
            pickle.SHORT_BINUNICODE: lambda: push(take(number(1)).decode(errors="surrogatepass")),
            pickle.BINUNICODE: lambda: push(take(number(4)).decode(errors="surrogatepass")),
            pickle.EMPTY_TUPLE: lambda: push(()),
            pickle.TUPLE1: lambda: push(tuple(self._pop(1))),
            pickle.TUPLE2: lambda: push(tuple(self._pop(2))),
            pickle.TUPLE3: lambda: push(tuple(self._pop(3))),
            pickle.TUPLE: lambda: push(tuple(self._pop_marked())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.APPEND: lambda: self._append(self._pop(1)),
            pickle.APPENDS: lambda: self._append(self._pop_marked()),
            pickle.EMPTY_DICT: lambda: push({}),
            pickle.SETITEM: lambda: self._set(self._pop(2)),
            pickle.SETITEMS: lambda: self._set(self._pop_marked()),
            pickle.STACK_GLOBAL: lambda: self._refer(*self._pop(2)),
            pickle.REDUCE: lambda: self._call(*self._pop(2)),
            pickle.NEWOBJ: lambda: self._call(*self._pop(2)),
            pickle.BUILD: lambda: self._build(self._stack.pop()),
        }

    def _take(self, count: int) -> bytes:
        """Beyond the end, the next code is missing."""
        self._at += count
        return self._data[self._at - count : self._at]

    def _number(self, count: int, signed: bool = False) -> int:
        return int.from_bytes(self._take(count), "little", signed=signed)

    def _push(self, value: Any) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        _require(len(self._stack) >= count)
        values = self._stack[-count:]
        del self._stack[-count:]
        return values

    def _mark(self) -> None:
        self._beneath.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        values, self._stack = self._stack, self._beneath.pop()
        return values

    def _append(self, values: list[Any]) -> None:
        _require(type(self._stack[-1]) is list)
        self._stack[-1] += values

    def _set(self, values: list[Any]) -> None:
        keys = values[::2]
        _require(type(self._stack[-1]) is dict and all(type(key) in (str, Global) for key in keys))
        self._stack[-1].update(zip(keys, values[1::2], strict=True))

    def _refer(self, module: Any, name: Any) -> None:
        _require(type(module) is type(name) is str and len(module) + len(name) < _LONGEST_GLOBAL)
        self._push(Global(f"{module}.{name}"))

    def _call(self, maker: Any, arguments: Any) -> None:
        _require(type(maker) is Global and type(arguments) is tuple)
        self._push(Global(maker.name, arguments))

    def _build(self, state: Any) -> None:
        _require(type(self._stack[-1]) is Global)
        self._stack[-1].state = state


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it is garbled")
