"""What sharding keeps for one wrapper."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred._shard.sharded_grad import ShardedGradient, blank_for
from bucketred._shard.unshard import blanks
from bucketred._shard.unshard.store import Store


class ShardState(Listener):
    """Every wrapper has one, since `gathered()` and an engine work at stage 0 too. The user's
    thread and autograd's use it, never at once."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer: Reducer = weakref.proxy(reducer)
        self.stage = reducer.settings.stage
        self.may_overflow = False  # A sharded optimizer has met fp16, or scaled a loss.
        self.has_engine = False  # It is the wrapper that `initialize` returns.
        self.gradient_factors = 0.0  # Of what the user has multiplied sharded gradients by.
        self.training_forwards = 0  # Those with gradients enabled.
        self.after_void: list[weakref.WeakMethod[Callable[[], None]]] = []  # To restart counts.
        self.store: Store | None = None  # At stage 3.
        self.blanks: dict[str, blanks.Blank] = {}  # From the meta device, and not seen filled.
        self.awaits_engine = False  # It was sharded as it was made, and will be again.
        self.gatherings: list[bool] = []  # For each open `gathered()`, whether it edits.
        reducer.make_stand_in = functools.partial(ShardedGradient.of, model=weakref.proxy(self))

    def on_connect(self, reducer: Reducer) -> None:
        for parameter in reducer.parameters().values() if self.stage else ():
            if parameter.is_floating_point() and not parameter.is_cpu:
                blank_for(parameter)

    def on_forward_begin(self, reducer: Reducer) -> None:
        self.training_forwards += torch.is_grad_enabled()

    def on_gradients_cleared(self, reducer: Reducer) -> None:
        self.gradient_factors = 0.0
        for reference in self.after_void:
            if forget := reference():
                forget()

    def has_fp16(self) -> bool:
        """A frozen fp16 layer computes fp16 gradients for the layers before it."""
        computed = getattr(self.reducer.settings.mixed_precision, "param_dtype", None)
        stored = (parameter.dtype for parameter in self.reducer.module.parameters())
        return torch.float16 in {self.reducer.route.wire, computed, *stored}

    def serving(self) -> AbstractContextManager[None]:
        return self.store.serving() if self.store else nullcontext()

    def check_filled(self) -> None:
        if self.blanks:
            blanks.check_filled(self.reducer.module, self.blanks)
