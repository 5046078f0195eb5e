"""Gives each parameter its gradient at the loss scale that its optimizer expects.

[Note: loss scales]
A backward carries one scale, and may reach the parameters of any number of optimizers. Each sharded
optimizer stores gradients at its own scale, and any other expects none. Nothing in autograd tells
which leaves a backward will reach, least of all behind a reentrant checkpoint. So from the first
scaled loss or the first engine on, every backward of the process passes through `_run`. That walks
its graph, and the graph of each backward nested in it, and puts a hook on those accumulators that
need a factor. Every rank converts before it reduces, so ranks may differ in what they call.

The same factor divides a plain `loss.backward()` by an engine's number of micro-batches.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _C, _compat
from bucketred._compat import optimizers as compat
from bucketred._reducer import optimizer_steps
from bucketred._reducer.reducer import Reducer
from bucketred._shard import progress
from bucketred._shard.scaler import Scaler
from bucketred._shard.sharded_grad import ShardedGradient
from bucketred._shard.state import ShardState


class OtherBackward(NamedTuple):
    """A backward that has reached an engine, and was not called through that engine."""

    own: list[_C.Shard]  # This engine's that had a gradient when it ended.
    shared: list[_C.Shard]  # Those of all the engines that it has reached in this way.
    updates: int  # `progress.updates` at that time.


class _Carried(NamedTuple):
    """What the gradient that a backward has left in an input was multiplied by."""

    scale: float = 1.0
    divisor: int = 0  # An engine's number of micro-batches, if its `backward` has divided.
    source: "weakref.ref[ScaleGroup] | None" = None  # Whose scale it is.

    @property
    def factor(self) -> float:
        return self.scale / (self.divisor or 1)


class ScaleGroup:
    """The parameters of a sharded optimizer or of an engine, whose gradients share a loss scale.

    The user's thread and autograd's use it, never at once.
    """

    def __init__(self, reducer: Reducer, scaler: Scaler) -> None:
        self.reducer, self.sharding, self.scaler = reducer, reducer.listener(ShardState), scaler
        self.micro_batches = 0  # An engine's.
        self.wants_every_loss = False  # The user has called `scale_loss`.
        self.other_backward: OtherBackward | None = None  # The last, until the engine takes it.
        self.end_step()
        _scale_groups.add(self)
        self.sharding.after_void.append(weakref.WeakMethod(self.end_step))

    def end_step(self) -> None:
        if self.is_scaled:  # This rank may have learned of the scale from the others.
            _intercept()
        self.has_unscaled = False  # It has stored a gradient while it had no scale.
        self.checks: list[torch.Tensor] = []  # Whether its loss gave others finite gradients.
        # If its last backward left a gradient in an input, the ids of the parameters it reached.
        self.reached_params: set[int] | None = None
        self.carried = _Carried()  # What that gradient was multiplied by.

    def serve_engine(self, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        _intercept()

    @property
    def is_scaled(self) -> bool:
        return self.scaler.is_in_use or self.scaler.has_scaled

    @property
    def scale(self) -> float:
        return self.scaler.scale if self.is_scaled else 1.0

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        _intercept()
        if not self.is_scaled:
            for gradient in self.gradients():
                self.has_unscaled = True
                gradient.detach().mul_(self.scaler.scale)
        self.scaler.has_scaled = self.sharding.may_overflow = True
        self.wants_every_loss = not self.micro_batches
        if not loss.requires_grad and not self.micro_batches:  # It may be a backward's `gradient`.
            self.reached_params, self.carried = set(), _Carried(self.scale, 1, weakref.ref(self))
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return _Scale.apply(wide, self)  # type: ignore[no-any-return, no-untyped-call]

    def gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self.reducer.parameters().values() if p.grad is not None]

    def has_overflowed_elsewhere(self) -> bool:
        return not _are_all_true(self.checks)


class _Scale(torch.autograd.Function):
    """Under `_run` it passes gradients on as they are, because the roots have been scaled."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, scale_group: ScaleGroup) -> torch.Tensor:
        ctx.scale_group, ctx.factor = weakref.ref(scale_group), scale_group.scaler.scale
        return loss * scale_group.scaler.scale

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * ctx.factor, None


class _Graph:
    """What a backward from these roots will run."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.leaves: dict[Any, torch.Tensor] = {}  # By accumulator.
        self.scales: list[Any] = []  # The nodes of `_Scale`.
        self.may_nest = False  # It has a Python function, such as a reentrant checkpoint.
        waiting = [compat.node_of(root) for root in roots]
        seen = {None, *waiting}
        accumulator, scale = compat.ACCUMULATOR, compat.node_class_of(_Scale)
        while waiting:
            if (node := waiting.pop()) is None:
                continue
            if type(node) is accumulator:
                self.leaves[node] = node.variable
                continue
            if type(node) is scale:
                self.scales.append(node)
            elif isinstance(node, BackwardCFunction):
                self.may_nest = True
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)


class _Backward:
    """An outermost backward. Autograd's threads call `prepare` for those nested in it."""

    def __init__(self, scale_groups: list[ScaleGroup], caller: ScaleGroup | None) -> None:
        self._caller = caller  # The engine whose `backward` this is.
        self.scale, self._divisor = 1.0, caller.micro_batches if caller else 0
        self.cleanup = contextlib.ExitStack()
        self._scale_groups = scale_groups
        self._owners = {id(p): g for g in scale_groups for p in g.reducer.parameters().values()}
        # A sharded optimizer can start to use its scale only while it holds nothing.
        unscaled = (g for g in scale_groups if not g.is_scaled and not g.micro_batches)
        self._may_start = {g for g in unscaled if not g.gradients()}
        self._source: ScaleGroup | None = None  # Whose scale it carries.
        self._is_scaled_by_user = False
        self._plain_inputs: Container[Any] = ()  # Accumulators whose user knows of no scale.
        self._prepared: dict[Any, torch.Tensor] = {}  # Not inputs, which backward frees as it goes.
        self._reached: set[ScaleGroup] = set()

    def begin(self, graph: _Graph, seeds: Sequence[Any]) -> Sequence[Any]:
        """Chooses the scale, and returns the gradients to start from."""
        is_continued = False
        if graph.scales:
            lowest = min(graph.scales, key=lambda node: node.factor)
            self.scale, self._source = lowest.factor, lowest.scale_group()
            self._is_scaled_by_user = True
            for node in graph.scales:
                self.cleanup.callback(setattr, node, "factor", node.factor)
                node.factor = 1.0
        elif (carried := self._find_carried(graph, seeds)) != _Carried():
            self.scale, self._source = carried.scale, carried.source() if carried.source else None
            self._divisor = self._divisor or carried.divisor
            is_continued = True
        elif source := self._choose_scale_source(graph):
            self.scale, self._source = source.scale, source
            self._plain_inputs = graph.leaves
        self.prepare(graph)
        if group := self._source if graph.scales else self._caller:
            self.cleanup.callback(self._note_input_gradients, group, graph)
        if is_continued or self.scale == 1:
            return seeds
        return tuple(None if seed is None else seed * self.scale for seed in seeds)

    def _find_carried(self, graph: _Graph, seeds: Sequence[Any]) -> _Carried:
        """A backward may go on from the gradient of a detached tensor, as in a pipeline or a
        gradient cache. Only one that starts from that gradient's own memory is known to."""
        given = [seed for seed in seeds if seed is not None]
        for leaf, carried in list(_inputs.items()):
            if leaf.grad is not None and any(compat.are_aliases(leaf.grad, x) for x in given):
                return carried
        continued = (g.carried for g in self._scale_groups if _seems_to_continue(g, graph, given))
        return next(continued, _Carried())

    def _carried(self) -> _Carried:
        source = weakref.ref(self._source) if self._source else None
        return _Carried(self.scale, self._divisor, source)

    def _choose_scale_source(self, graph: _Graph) -> ScaleGroup | None:
        """The group whose scale an unscaled loss takes, to save its small gradients. None if the
        loss also trains parameters that need no scale, and would only suffer its overflows."""
        trained = (x for x in graph.leaves.values() if _is_trained(x))
        owners = {self._owners.get(id(leaf)) for leaf in trained}
        scaled = [g for g in self._scale_groups if g.is_scaled and g.reducer.module.training]
        if owners.difference(scaled) or not (owners or graph.may_nest):
            return None
        reached = [g for g in scaled if g in owners] or scaled
        return min(reached, key=lambda g: g.scale, default=None)

    def _note_input_gradients(self, source: ScaleGroup, graph: _Graph) -> None:
        has_inputs = any(x in _inputs and x.numel() > 1 for x in graph.leaves.values())
        reached = {id(leaf) for leaf in self._prepared.values()} & self._owners.keys()
        source.reached_params, source.carried = reached if has_inputs else None, self._carried()

    def prepare(self, graph: _Graph) -> None:
        for node, leaf in graph.leaves.items():
            if node in self._prepared:
                continue
            if owner := self._owners.get(id(leaf)):
                self._reach(owner)
                share = 1 if self._divisor else owner.micro_batches or 1
                factor = owner.scale / self.scale / share
            elif _is_trained(leaf):
                factor = 1 / self.scale
            elif node in self._plain_inputs:
                _note_input(leaf, _Carried())
                factor = 1 / self.scale
            else:
                _note_input(leaf, self._carried())
                continue
            self._prepared[node] = leaf
            is_foreign = self._source not in (None, owner) and _is_trained(leaf)
            if is_foreign and not (owner and owner.sharding.stage):
                _unscaled[leaf] = True
            if is_foreign or factor != 1:
                source = self._source
                checks = source.checks if source and is_foreign and source.scaler.can_fall else None
                hook = node.register_prehook(functools.partial(_convert, factor, checks))
                self.cleanup.callback(hook.remove)

    def _reach(self, owner: ScaleGroup) -> None:
        if owner in self._reached:
            return
        self._reached.add(owner)
        owner.sharding.may_overflow |= self._source is not None
        if owner.is_scaled:
            owner.scaler.has_scaled |= self._is_scaled_by_user or not owner.wants_every_loss
        elif self._source and owner in self._may_start:
            owner.scaler.has_scaled = True
        else:
            owner.has_unscaled = True

    def end(self) -> None:
        shared: list[_C.Shard] = []
        for engine in self._reached - {self._caller}:
            if engine.micro_batches:
                shards = engine.reducer.shards() if engine.sharding.stage else ()
                shared += (own := [shard for shard in shards if shard.is_in_grad()])
                engine.other_backward = OtherBackward(own, shared, progress.updates)


def _is_trained(leaf: torch.Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) or leaf in _unscaled


def _note_input(leaf: torch.Tensor, carried: _Carried) -> None:
    """Its gradient keeps this scale, for a backward that goes on from it, unless it turns out that
    an optimizer steps it."""
    before = _inputs.get(leaf, _Carried())
    if before.factor != carried.factor and leaf.grad is not None:
        leaf.grad = leaf.grad * (carried.factor / before.factor)
        for each in _scale_groups:  # What is made of this gradient no longer has their factor.
            if each.carried == before:
                each.reached_params = None
    _inputs[leaf] = carried


def _seems_to_continue(source: ScaleGroup, graph: _Graph, seeds: list[torch.Tensor]) -> bool:
    """Whether a backward starts from something made of a gradient that `source` has left."""
    if (reached := source.reached_params) is None:
        return False
    own = {id(p) for p in source.reducer.parameters().values()}
    shown = own.intersection(map(id, graph.leaves.values()))
    if not shown and any(isinstance(leaf, nn.Parameter) for leaf in graph.leaves.values()):
        return False  # It is another model's.
    # Another loss would be a number, and reach no parameter or those that the first has reached.
    is_new = bool(shown) and reached.isdisjoint(shown) and not source.micro_batches
    is_new |= not reached and (bool(shown) or graph.may_nest)
    return is_new or any(seed.numel() > 1 for seed in seeds)


def _convert(factor: float, checks: list[torch.Tensor] | None, gradients: Any) -> Any:
    if (gradient := gradients[0]) is None:
        return None
    if checks is not None:
        checks.append(_is_finite(gradient))
    return None if factor == 1 else (gradient * factor,)


def _is_finite(gradient: Any) -> torch.Tensor:
    values = gradient.detach()
    values = values.to_local() if _compat.is_dtensor(values) else values
    return torch.isfinite(values.coalesce().values() if values.is_sparse else values).all()


def _are_all_true(flags: list[torch.Tensor]) -> bool:
    """With one sync."""
    return not flags or bool(torch.stack([each.to(flags[0].device) for each in flags]).all())


_scale_groups: weakref.WeakSet[ScaleGroup] = weakref.WeakSet()
_running: dict[int, _Backward] = {}  # By the thread that started it.
_callers: dict[int, ScaleGroup] = {}  # By each thread that is in `engine.backward`.
# Leaves of unsharded optimizers that a scaled backward has ever reached: in a step without a batch,
# this rank still gets the others' overflow.
_unscaled: Any = WeakIdKeyDictionary()
_inputs: Any = WeakIdKeyDictionary()  # What the gradients of all other leaves carry.


@contextlib.contextmanager
def called_by(engine: ScaleGroup) -> Iterator[None]:
    """The backward inside needs no division for any engine, as in DeepSpeed."""
    _callers[thread := threading.get_ident()] = engine
    try:
        yield
    finally:
        _callers.pop(thread, None)


@functools.cache
def _intercept() -> None:
    compat.wrap_backward(_run)
    optimizer_steps.before_step.insert(0, _before_step)


def _run(run: Callable[[Sequence[Any]], Any], roots: Sequence[Any], seeds: Sequence[Any]) -> Any:
    thread = threading.get_ident()
    if _compat.is_backward_running():  # On a GPU, this is a thread of autograd's.
        if outer := _running.get(thread) or next(reversed(_running.values()), None):
            outer.prepare(_Graph(roots))
        return run(seeds)
    scale_groups, caller = [g for g in _scale_groups if g.reducer.is_open], _callers.get(thread)
    if not any(g.is_scaled or g.micro_batches > (g is caller) for g in scale_groups):
        return run(seeds)  # At most an engine's own backward, with nothing to divide by.
    graph = _Graph(roots)
    has_inputs = not all(issubclass(k, nn.Parameter) for k in set(map(type, graph.leaves.values())))
    if caller and scale_groups == [caller] and not caller.is_scaled and not has_inputs:
        caller.reached_params = None
        return run(seeds)  # It is divided already, and no later backward can go on from it.
    backward = _running[thread] = _Backward(scale_groups, caller)
    with backward.cleanup:
        backward.cleanup.callback(_running.pop, thread)
        result = run(backward.begin(graph, seeds))
    backward.end()
    return result


def _before_step(optimizer: Optimizer, has_closure: bool) -> None:
    """An unsharded optimizer skips a step whose gradients another's loss scale has overflowed."""
    if not _unscaled and not _inputs:
        return
    leaves = list(optimizer_steps.parameters_of(optimizer))
    for leaf in leaves if _inputs else ():
        if (scale := _inputs.pop(leaf, _Carried()).scale) != 1:
            _unscaled[leaf] = True
            if leaf.grad is not None:
                leaf.grad.detach().div_(scale)
    reached = [leaf for leaf in leaves if leaf in _unscaled]
    whole = (p.grad for p in reached if not isinstance(p.grad, ShardedGradient | None))
    if not _are_all_true(list(map(_is_finite, whole))):
        for leaf in leaves:
            leaf.grad = None
