"""Ends a job whose steps train nothing."""

import enum
import functools

from torch.optim import Optimizer

from bucketred import _C
from bucketred._errors import Error
from bucketred._reducer import optimizer_steps
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState

_STEPS_TO_START = 10  # A job may waste this many before its first update.
_STEPS_TO_RECOVER = 100  # Later, it may skip this many in a row for gradients that are not finite.
_BATCHES_TO_SKIP = 2  # Scripts skip one with a leaf as the loss, which also hides a lost graph.

updates = 0  # How many steps of this process's optimizers have had gradients.


class Activity(enum.IntEnum):
    """What a rank has done since the last step."""

    NONE = 0
    SOME = 1  # It has run a forward with gradients, or a backward.
    STEPPED_ANOTHER = 2  # Another optimizer has trained.
    CLEARED = 3  # An engine's only gradient came from another's loss, and has been cleared.
    LEAF_LOSS = 4  # An engine was given a loss that requires a gradient and has no graph.
    CONSTANT_LOSS = 5  # An engine was given one that does not even require it.


class Progress:
    """Counts one optimizer's wasted steps, on the thread that steps it. Every rank passes the same
    arguments to the `end_` methods, so all raise together."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._has_trained = self._is_part_of_job = False
        self._activity = Activity.NONE
        self._wasted = 0
        self._passes = 0  # Forwards and rounds, as of the last `activity`.
        self._updates: int | None = None  # As of its last step.
        _count_updates()

    def note(self, activity: Activity) -> None:
        self._activity = max(self._activity, activity)

    def activity(self) -> Activity:
        if not (self._has_trained or self._is_part_of_job):
            forwards = self._reducer.listener(ShardState).training_forwards
            passes = forwards + self._reducer.stats()["rounds"]
            if passes != self._passes:
                self.note(Activity.SOME)
            if self._updates not in (None, updates):
                self.note(Activity.STEPPED_ANOTHER)
            self._passes = passes
        return self._activity

    def end_update(self) -> None:
        self._has_trained, self._activity, self._wasted = True, Activity.NONE, 0

    def end_overflow(self, can_recover: bool) -> None:
        """`can_recover` says that a loss scale will fall."""
        self._activity = Activity.NONE
        self._wasted += not can_recover
        if self._wasted >= (_STEPS_TO_RECOVER if self._has_trained else _STEPS_TO_START):
            wasted, self._wasted = self._wasted, 0
            raise Error(
                f"The gradients have not been finite for {wasted} steps, so all of these were "
                "skipped. Look for a loss that is not finite. In fp16, use a dynamic loss scale, "
                "or train in bf16."
            )

    def end_empty_step(self, by_rank: list[int]) -> None:
        """No rank has a gradient. `by_rank` has each one's `activity`."""
        self._activity, self._updates = Activity.NONE, updates
        self._is_part_of_job |= Activity.STEPPED_ANOTHER in by_rank
        may_skip = self._has_trained or self._wasted < _BATCHES_TO_SKIP
        refused = Activity.CONSTANT_LOSS if may_skip else Activity.LEAF_LOSS
        if ranks := [rank for rank, activity in enumerate(by_rank) if activity >= refused]:
            raise Error(
                f"The loss on {_C.name_ranks(ranks)} has no graph, and no rank has a gradient, so "
                "this step would train nothing. Compute the loss from trainable parameters, "
                "outside no_grad(). If frozen layers come before a reentrant checkpoint, as with "
                "LoRA, pass use_reentrant=False, or call enable_input_require_grads()."
            )
        if self._has_trained or self._is_part_of_job:
            return
        self._wasted += any(by_rank)
        if self._wasted >= _STEPS_TO_START:
            self._wasted = 0
            raise Error(
                f"The optimizer has taken {_STEPS_TO_START} steps, and no rank has had a gradient "
                "for it, so nothing is being trained. Call backward before step(), with no "
                "zero_grad() between them, and give the optimizer the parameters that the loss "
                "depends on."
            )


@functools.cache
def _count_updates() -> None:
    def count(optimizer: Optimizer, has_closure: bool) -> None:
        global updates
        updates += any(p.grad is not None for p in optimizer_steps.parameters_of(optimizer))

    optimizer_steps.after_step.append(count)
