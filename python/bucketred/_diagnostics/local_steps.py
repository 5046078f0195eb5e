"""Tells the optimizer steps that follow a round from those that a rank takes on its own."""

from torch.optim import Optimizer

from bucketred._reducer import optimizer_steps
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer


class LocalSteps(Listener):
    """One wrapper's. It must subscribe before the checks that read it."""

    def __init__(self) -> None:
        self.rounds = 0  # A sync of the weights counts as one.
        self.has_used_no_sync = False  # Since the last round.
        self.ranks_may_differ = False  # On purpose, as under local SGD, or with no drift check.
        self._round_at = 0  # By the clock of `optimizer_steps`.

    def is_repeated(self, optimizer: Optimizer, is_over: bool) -> bool:
        """For a step that is about to begin, or is over: whether the optimizer had stepped already
        since the last round."""
        steps = optimizer_steps.steps_of(optimizer)
        return (steps.previous_at if is_over else steps.finished_at) > self._round_at

    def on_connect(self, reducer: Reducer) -> None:
        self._round_at = next(optimizer_steps.clock)

    def on_no_sync_change(self, reducer: Reducer) -> None:
        self.has_used_no_sync |= reducer.no_sync

    def on_values_synced(self, reducer: Reducer) -> None:
        self.rounds, self._round_at = self.rounds + 1, next(optimizer_steps.clock)

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self.rounds, self._round_at = self.rounds + 1, next(optimizer_steps.clock)
        self.has_used_no_sync = reducer.no_sync
