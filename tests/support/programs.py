"""Random training runs, different on each rank and step.

A run is a series of eras. Within one, each rank mostly repeats a habit, so that the reducer learns
it, guesses from it and is then proved wrong. Ranks share only what the contract asks of them: the
number of rounds in a step, and the changes to the parameters. On a card, parts of routes and whole
steps also run on side streams, and a rank may sync at any moment.
"""

import contextlib
import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import bucketred
from support import models, streams, world
from support.models import WIDTH, Boom, Chain, batch, linear, loss_of, randn
from support.oracle import Twins, exact, gradients, run_together

_DEPTH = 6
_ROWS = 12


def new_block(hidden):
    return nn.Sequential(linear(WIDTH, hidden), nn.Tanh(), linear(hidden, WIDTH))


class Net(Chain):
    def __init__(self):
        super().__init__(0)
        self.layers.extend(new_block(4 + number) for number in range(_DEPTH))
        self.table = nn.Embedding(_ROWS, WIDTH, sparse=True)
        self.shift = nn.Parameter(randn(WIDTH))


def _shift(net, x):
    """On every route and never frozen, so that a call around the wrapper starts a round too."""
    return x + net.shift


def _lookup(rows, sparse):
    def stop(net, x):
        indices = torch.tensor(rows).to(world.device(), non_blocking=True)
        return x + functional.embedding(indices, net.table.weight, sparse=sparse)

    return stop


def _on_one_stream(route):
    """Torch recomputes on the stream of the node that asks first, which is unsafe for the rest."""
    flat = []
    for stop in route:
        if isinstance(stop, int) or stop[0] not in ("stream", "reentrant"):
            flat.append(stop)
        elif stop[0] == "stream":
            flat += _on_one_stream(stop[2:])
        else:
            flat.append(("reentrant", *_on_one_stream(stop[1:])))
    return flat


def _compile(route):
    """Routes are kept as plain data, which a failure can print."""
    stops = {
        "reentrant": lambda *inner: models.reentrant(*_compile(inner)),
        "recomputed": lambda *inner: models.recomputed(*_compile(_on_one_stream(inner))),
        "lookup": _lookup,
        "shift": lambda: _shift,
        "bomb": lambda: models.bomb,
        "stream": lambda number, *inner: streams.on(streams.side_stream(number), *_compile(inner)),
        "sync": lambda: streams.syncing,
    }
    return [stop if isinstance(stop, int) else stops[stop[0]](*stop[1:]) for stop in route]


def _draw_route(rng, layers, nesting=2):
    route = []
    for _ in range(rng.randint(1, 2 + nesting * 2)):
        roll = rng.random()
        if roll < 0.3 and nesting:
            kind = "reentrant" if roll < 0.22 else "recomputed"
            route.append((kind, *_draw_route(rng, layers, nesting - 1)))
        elif roll > 0.93:
            route.append(("lookup", rng.choices(range(_ROWS), k=4), rng.random() < 0.8))
        else:
            route.append(rng.choice(layers))
        if world.is_on_card() and (roll := rng.random()) < 0.3:
            route.append(("sync",) if roll < 0.04 else ("stream", rng.randrange(2), route.pop()))
    return route


def insert(rng, route, stop):
    """Puts `stop` anywhere, also inside a checkpoint."""
    at = rng.randrange(len(route))
    part = route[at]
    if not isinstance(part, int) and part[0] in ("reentrant", "recomputed"):
        return [*route[:at], (part[0], *insert(rng, part[1:], stop)), *route[at + 1 :]]
    at += rng.randint(0, 1)
    return [*route[:at], stop, *route[at:]]


@dataclasses.dataclass(frozen=True)
class _Call:
    wrapper: int
    route: list
    around: bool


def loss_along(twins, calls):
    x = batch()
    for call in calls:
        model = twins[call.wrapper]
        x = (model.module if call.around else model)(x, _compile(call.route))
    return loss_of(x)


def _resize(rng, net):
    block, hidden = rng.choice(net.layers), rng.randint(2, 40)
    shapes = [(hidden, WIDTH), (hidden,), (WIDTH, hidden)]
    for parameter, shape in zip(block.parameters(), shapes, strict=False):
        parameter.grad = None
        parameter.data = randn(*shape, dtype=parameter.dtype) / 4


def _cast(rng, net):
    block = rng.choice(net.layers)
    block.to(torch.float32 if block[0].weight.dtype == torch.float64 else torch.float64)


def _replace(rng, net):
    net.layers[rng.randrange(_DEPTH)] = new_block(rng.randint(2, 40))


def toggle_frozen(rng, net):
    parameter = rng.choice(list(net.layers.parameters()))
    parameter.requires_grad_(not parameter.requires_grad)


def restride_on_one_rank(rng, net):
    weight = rng.choice(net.layers)[0].weight
    if rng.randrange(world.size()) == world.rank():
        weight.grad = None
        weight.data = weight.data.t().contiguous().t()


_CHANGES = [_resize, _cast, _replace, toggle_frozen, toggle_frozen, restride_on_one_rank]


class Run:
    def __init__(self, seed, wrap=bucketred.DDP):
        self._wrapper = wrap
        self._shared = random.Random(seed)
        self._own = random.Random(f"{seed}/{world.rank()}")
        self._twins = [self._wrap() for _ in range(self._shared.choice([1, 1, 2, 3]))]
        self._kept = []
        self._log = []
        self._steps = 0

    def play(self, steps):
        """Returns this rank's counters, summed over the wrappers."""
        while self._steps < steps:
            self._begin_era()
            for _ in range(self._shared.randint(6, 20)):
                self._steps += 1
                self._log = []
                try:
                    with self._surroundings():
                        self._step()
                except (Exception, pytest.fail.Exception) as error:
                    raise AssertionError(f"Step {self._steps} was {self._log}") from error
        stats = [twins.model.stats() for twins in self._twins]
        keys = {key for each in stats for key in each} - {"recent"}
        totals = {key: sum(each.get(key, 0) for each in stats) for key in keys}
        return {**totals, "wrappers": len(stats)}

    @contextlib.contextmanager
    def _surroundings(self):
        with contextlib.ExitStack() as stack:
            if world.is_on_card():
                stack.enter_context(streams.unasked_syncs(self._own.getrandbits(30)))
                if (number := self._own.randrange(8)) < 3:
                    self._log.append(("on stream", number))
                    stack.enter_context(streams.on_a_side_stream(streams.side_stream(number)))
            yield

    def _wrap(self):
        return Twins(
            Net(),
            self._wrapper,
            bucket_cap_mb=self._shared.choice([0, 200, 500, 1500, 10**6]) / 2**20,
            gradient_as_bucket_view=self._shared.random() < 0.3,
            overlap=self._shared.random() < 0.9,
        )

    def _begin_era(self):
        shared = self._shared
        self._layers = shared.sample(range(_DEPTH), shared.randint(2, _DEPTH))
        self._whim = shared.choice([0, 0.1, 0.1, 0.3, 1])
        self._churn = shared.choice([0, 0, 0, 0.1, 0.5])
        self._set_to_none = shared.random() < 0.7
        common = self._draw_calls(random.Random(shared.random()))
        self._habit = common if shared.random() < 0.5 else self._draw_calls(self._own)

    def _draw_calls(self, rng):
        return [
            _Call(
                rng.randrange(len(self._twins)),
                insert(rng, _draw_route(rng, self._layers), ("shift",)),
                around=rng.random() < 0.2,
            )
            for _ in range(rng.randint(1, len(self._twins) + 1))
        ]

    def _next_calls(self):
        if self._own.random() >= self._whim:
            return self._habit
        if self._own.random() < 0.5:
            return self._draw_calls(self._own)
        first, *rest = self._habit
        surprise = ("reentrant", *self._own.sample(self._layers, 2))
        return [dataclasses.replace(first, route=[surprise, *first.route]), *rest]

    def _step(self):
        self._clear()
        if self._shared.random() < self._churn:
            self._change()
        if self._own.random() < 0.15:
            for _ in range(self._own.randint(1, 2)):
                self._accumulate()
        roll = self._shared.random()
        if roll < 0.06:
            self._fail()
        else:
            self._rounds(2 if roll > 0.9 else 1)
        for gradient, value in self._kept:
            assert (exact(gradient) == value).all(), "A kept gradient was overwritten"

    def _clear(self):
        if self._shared.random() < 0.05:
            self._log.append("no zero_grad")
            return
        twins = self._own.choice(self._twins)
        if self._own.random() < 0.1:
            self._kept = []
            if self._set_to_none and not twins.model.gradient_as_bucket_view:
                present = [each for each in gradients(twins.module).values() if each is not None]
                self._kept = [(each, exact(each)) for each in present[:: self._own.randint(1, 4)]]
        for twins in self._twins:
            twins.zero_grad(self._set_to_none)

    def _change(self):
        change, seed = self._shared.choice(_CHANGES), self._shared.getrandbits(30)
        self._log.append(change.__name__)
        self._shared.choice(self._twins).change(lambda net: change(random.Random(seed), net), seed)

    def _run(self, program):
        run_together(self._twins, program, self._own.getrandbits(30))

    def _accumulate(self):
        calls = self._next_calls()
        backward_inside = any(call.around for call in calls) or self._own.random() < 0.5
        self._log.append(("no_sync", backward_inside, calls))

        def program(*twins):
            with contextlib.ExitStack() as stack:
                for twin in twins:
                    stack.enter_context(twin.no_sync())
                loss = loss_along(twins, calls)
                if not backward_inside:
                    stack.close()
                loss.backward()

        self._run(program)
        for twins in self._twins:
            twins.check_local()

    def _rounds(self, count):
        calls = self._next_calls()
        is_idle = self._own.random() < 0.05
        self._log.append(("reduce" if is_idle else "backward", count, calls))

        def program(*twins):
            loss = None if is_idle else loss_along(twins, calls)
            for left in reversed(range(count)):
                if is_idle:
                    twins[calls[0].wrapper].reduce()
                else:
                    loss.backward(retain_graph=left > 0)

        self._run(program)
        mine = {call.wrapper for call in (calls[:1] if is_idle else calls)}
        touched = set().union(*world.gather(mine))
        for number, twins in enumerate(self._twins):
            (twins.check if number in touched else twins.check_local)()

    def _fail(self):
        failing = self._shared.sample(range(world.size()), self._shared.randint(1, world.size()))
        calls = list(self._next_calls())
        if world.rank() in failing:
            at = self._own.randrange(len(calls))
            route = insert(self._own, calls[at].route, ("bomb",))
            calls[at] = dataclasses.replace(calls[at], route=route)
        self._log.append(("fail", failing, calls))
        with pytest.raises(Boom if world.rank() in failing else bucketred.StepAborted):
            try:
                loss_along([twins.model for twins in self._twins], calls).backward()
            except (Boom, bucketred.StepAborted):
                self._own.choice(self._twins).model.abort_step()
                raise
        for twins in self._twins:
            twins.plain.zero_grad()
            twins.check_local()
