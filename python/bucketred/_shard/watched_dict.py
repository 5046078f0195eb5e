"""Tells a sharded optimizer that its `state_dict()` has been stored, and not only read."""

import copy
import threading
from collections import OrderedDict
from typing import Any


class WatchedDict(dict[str, Any]):
    """Its copies and pickles are ordinary, so `torch.load` takes them with `weights_only`."""

    def __init__(self, items: Any = (), stored: threading.Event | None = None) -> None:
        super().__init__(items)
        self._stored, self._thread = stored, threading.get_ident()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A thread in the background gets here in another step on each rank.
        if self._stored and threading.get_ident() == self._thread:
            self._stored.set()
        return OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)
