"""What sharding keeps for one wrapper."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from bucketred import _C
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer, open_reducers
from bucketred._shard.gradient_norms import GradientNorms
from bucketred._shard.sharded_grad import ShardedGradient, nan_for
from bucketred._shard.unshard import meta_init

_FEW = 512  # With up to so many parameters, an empty round costs no more than an `agree`.

# A state at stage 3 is added here once its slices have their values.
states_by_cache: "weakref.WeakValueDictionary[object, ShardState]" = weakref.WeakValueDictionary()


class Unsharder(NamedTuple):
    """What gathers a wrapper's parameters at stage 3."""

    cache: _C.UnshardCache
    group: ReducerGroup
    is_ordered: bool  # Its backend needs all ranks to gather in one order.
    unit_bytes: list[int]
    client: _C.ShareClient | None  # While it lives, ranks that exit stay to serve this one.

    def stats(self) -> dict[str, int]:
        return {
            "units": len(self.unit_bytes),
            "largest_unit_bytes": max(self.unit_bytes, default=0),
            **self.cache.counts(),
            "waited_turns": _C.ordered_waits(self.group.native) if self.is_ordered else 0,
            "lone_gathers": self.count_lone_gathers(),
        }

    def count_lone_gathers(self) -> int:
        return _C.lone_gathers(self.group.native) if self.is_ordered else 0


class ShardState(Listener):
    """Every wrapper has one, since `gathered()` and an engine work at stage 0 too. The user's
    thread and autograd's use it, never at once."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer: Reducer = weakref.proxy(reducer)
        self.stage = reducer.settings.stage
        self.may_overflow = False  # A sharded optimizer has met fp16, or scaled a loss.
        self.has_engine = False  # It is the wrapper that `initialize` returns.
        self.gradient_factors = 0.0  # Sums `factor - 1` over each scaling of a sharded gradient.
        self.norms = GradientNorms()
        self.training_forwards = 0  # Those with gradients enabled.
        self.after_void: list[weakref.WeakMethod[Callable[[], None]]] = []  # Reset step counters.
        self.unsharder: Unsharder | None = None  # At stage 3.
        self.unfilled: dict[str, meta_init.Placeholder] = {}  # From the meta device.
        self.awaits_engine = False  # It was sharded as it was made, and will be again.
        self._assembled_at: int | None = None  # The round count after `assemble_once`.
        self.gatherings: list[bool] = []  # For each open `gathered()`, whether it edits.
        # Each parent, key and submodule that has been taken out inside those, perhaps on this rank
        # alone. The ranks end an edit as if it were still there.
        self.unloaded: list[tuple[torch.nn.Module, str, torch.nn.Module]] = []
        reducer.make_sharded_grad = functools.partial(ShardedGradient.of, state=weakref.proxy(self))

    def on_connect(self, reducer: Reducer) -> None:
        for parameter in reducer.parameters().values() if self.stage else ():
            if parameter.is_floating_point() and not parameter.is_cpu:
                nan_for(parameter)

    def on_forward_begin(self, reducer: Reducer) -> None:
        self.training_forwards += torch.is_grad_enabled()

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self.norms.clear()

    def on_sharded_step(self, reducer: Reducer) -> None:
        self.norms.clear()

    def on_gradients_cleared(self, reducer: Reducer) -> None:
        self.gradient_factors = 0.0
        for reference in self.after_void:
            if forget := reference():
                forget()

    def assemble_once(self) -> None:
        """Collective, for a call that scripts make for one parameter after another.

        `assemble` serves the ranks that have more micro-batches, but its time grows with the model.
        So in a large model, of many such calls with no round between them, only the first does.
        """
        reducer, group = self.reducer, self.reducer.group
        is_first = self._assembled_at != group.native.rounds_run()
        if is_first or len(reducer.tensors.replicated) <= _FEW or group.join_sync.is_open:
            reducer.assemble()
            self._assembled_at = group.native.rounds_run()

    def has_fp16(self) -> bool:
        """A frozen fp16 layer computes fp16 gradients for the layers before it."""
        computed = getattr(self.reducer.settings.mixed_precision, "param_dtype", None)
        stored = (parameter.dtype for parameter in self.reducer.module.parameters())
        return torch.float16 in {self.reducer.route.wire, computed, *stored}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.unsharder and self.unsharder.is_ordered:
                _C.begin_serving(self.unsharder.group.native)
                stack.callback(_C.end_serving, self.unsharder.group.native)
            yield

    def check_filled(self) -> None:
        if self.unfilled:
            meta_init.check_filled(self.reducer.module, self.unfilled)


def state_of(storage: _C.ShardedStorage | None) -> ShardState | None:
    """Of the wrapper that has sharded a parameter, while that lives."""
    return states_by_cache.get(storage.unshard_cache) if storage else None


def stage3_reducers() -> list[Reducer]:
    """The open ones, the oldest first."""
    states = set(states_by_cache.values())
    return [each for each in open_reducers() if each.listeners.get(ShardState) in states]
