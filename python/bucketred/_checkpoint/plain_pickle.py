"""Reads a pickle as plain data, in time and memory that are linear in its length.

Even with its classes restricted, `pickle` lets a few bytes ask for gigabytes, hash a tuple that is
nested until the stack overflows, or set attributes of those classes. Here nothing is looked up or
called, and only strings are hashed.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LONGEST_GLOBAL = 256


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """A global by its dotted name, or what a call of that global would have made."""

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None


def parse(data: bytes) -> Any:
    """Raises a ValueError for all but what protocols 4 and 5 write of such data."""
    take = io.BytesIO(data).read  # After a read beyond the end, the next code is missing.
    stacks: list[list[Any]] = [[]]  # A mark begins another.
    memo: list[Any] = []

    def number(count: int, signed: bool = False) -> int:
        return int.from_bytes(take(count), "little", signed=signed)

    def push(value: Any) -> None:
        stacks[-1].append(value)

    def pop(count: int) -> list[Any]:
        _require(len(stack := stacks[-1]) >= count)
        values, stack[-count:] = stack[-count:], []
        return values

    def top(kind: type) -> Any:
        _require(type(value := stacks[-1][-1]) is kind)
        return value

    def append(values: list[Any]) -> None:
        top(list).extend(values)

    def set_items(values: list[Any]) -> None:
        _require(all(type(key) in (str, Global) for key in values[::2]))
        top(dict).update(zip(values[::2], values[1::2], strict=True))

    def refer(module: Any, name: Any) -> None:
        _require(type(module) is type(name) is str and len(module) + len(name) < _LONGEST_GLOBAL)
        push(Global(f"{module}.{name}"))

    def call(maker: Any, arguments: Any) -> None:
        _require(type(maker) is Global and type(arguments) is tuple)
        push(Global(maker.name, arguments))

    def build(state: Any) -> None:
        top(Global).state = state

    actions: dict[bytes, Callable[[], object]] = {
        pickle.PROTO: lambda: take(1),
        pickle.FRAME: lambda: take(8),
        pickle.MARK: lambda: stacks.append([]),
        pickle.MEMOIZE: lambda: memo.append(stacks[-1][-1]),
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
        pickle.TUPLE1: lambda: push(tuple(pop(1))),
        pickle.TUPLE2: lambda: push(tuple(pop(2))),
        pickle.TUPLE3: lambda: push(tuple(pop(3))),
        pickle.TUPLE: lambda: push(tuple(stacks.pop())),
        pickle.EMPTY_LIST: lambda: push([]),
        pickle.APPEND: lambda: append(pop(1)),
        pickle.APPENDS: lambda: append(stacks.pop()),
        pickle.EMPTY_DICT: lambda: push({}),
        pickle.SETITEM: lambda: set_items(pop(2)),
        pickle.SETITEMS: lambda: set_items(stacks.pop()),
        pickle.STACK_GLOBAL: lambda: refer(*pop(2)),
        pickle.REDUCE: lambda: call(*pop(2)),
        pickle.NEWOBJ: lambda: call(*pop(2)),
        pickle.BUILD: lambda: build(stacks[-1].pop()),
    }
    try:
        while (code := take(1)) != pickle.STOP:
            actions[code]()
        return stacks[-1].pop()
    except (IndexError, KeyError):
        raise ValueError("it is cut short or garbled") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it is garbled")
