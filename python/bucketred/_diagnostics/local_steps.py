"""Tells the optimizer steps that follow a round from those that a rank takes on its own."""

import weakref

from torch.optim import Optimizer

from bucketred import _compat
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer


class LocalSteps(Listener):
    """One wrapper's. It must subscribe before the checks that read it."""

    def __init__(self) -> None:
        self.rounds = 0  # A sync of the weights counts as one.
        self.has_used_no_sync = False  # Since the last round.
        self.ranks_may_differ = False  # On purpose, as under local SGD, or with no drift check.
        self._stepped: dict[int, weakref.ref[Optimizer]] = {}  # By id, since the last round.
        self._repeated: set[int] = set()

    def is_repeated(self, optimizer: Optimizer) -> bool:
        """Whether no round lies between its previous step and the one that is running."""
        return id(optimizer) in self._repeated

    def on_no_sync_change(self, reducer: Reducer) -> None:
        self.has_used_no_sync |= reducer.no_sync

    def on_values_synced(self, reducer: Reducer) -> None:
        self.rounds += 1
        self._stepped.clear()
        self._repeated.clear()

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self.on_values_synced(reducer)
        self.has_used_no_sync = reducer.no_sync

    def on_step_begin(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        earlier = self._stepped.get(id(optimizer))
        if not (earlier and earlier() is optimizer):
            self._repeated.discard(id(optimizer))  # A dead optimizer may have had its id.
        elif not _compat.is_in_nested_step():
            self._repeated.add(id(optimizer))

    def on_step_end(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        self._stepped[id(optimizer)] = weakref.ref(optimizer)
