"""The random runs of `programs`, for sharded wrappers. These are checked by their weights.

Ranks share less here: each has its own number of micro-batches, and may go straight to the step.
"""

import contextlib
import dataclasses
import itertools
import random

import torch
import torch.distributed as dist

import bucketred
from support import world
from support.models import Boom
from support.programs import (
    Net,
    Run,
    insert,
    loss_along,
    new_block,
    restride_on_one_rank,
    toggle_frozen,
)
from support.sharded import ShardedTwins, adafactor, muon_and_adamw


def _sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.003, momentum=0.5, weight_decay=0.5)


def _muon_and_adamw(parameters):
    muon, adamw = muon_and_adamw(parameters, lambda p: p.dim() == 2 and p.dtype == torch.float64)
    muon.param_groups[0]["ns_steps"] = 1  # More would only take time.
    return [muon, adamw]


def _replace(rng, net, optimizer):
    block = new_block(rng.choice([3, 40, 150])).to(net.layers[0][0].weight.dtype)
    net.layers[rng.randrange(len(net.layers))] = block
    parameters = list(block.parameters())
    if "ns_steps" in optimizer.param_groups[0]:
        optimizer.add_param_group({"params": parameters[::2], "ns_steps": 2})
        parameters = parameters[1::2]
    optimizer.add_param_group({"params": parameters, "lr": 0.002})


def _edit(rng, twins):
    number, factor = rng.randrange(len(twins.module.layers)), rng.uniform(0.5, 1.5)
    with twins.model.gathered(twins.module.layers[number], edit=True), torch.no_grad():
        for net in (twins.module, twins.plain.module):
            net.layers[number][0].weight.mul_(factor)


def _change(rng, net, optimizer, stage):
    restride = restride_on_one_rank if stage < 3 else toggle_frozen
    if change := rng.choice([toggle_frozen, toggle_frozen, restride, None]):
        if change is restride_on_one_rank:
            net.zero_grad()  # It clears a gradient, which all ranks must do together.
        change(rng, net)
    else:
        _replace(rng, net, optimizer)


class ShardedRun(Run):
    def __init__(self, seed, stages):
        self._stages = stages
        kinds = itertools.cycle([_sgd, _muon_and_adamw, adafactor])
        self._optimizers = itertools.islice(kinds, seed % 3, None)  # Three seeds in a row have all.
        super().__init__(seed)

    def _wrap(self):
        net = Net()
        net.layers[0], net.layers[1] = new_block(100), new_block(300)  # These are cut for all.
        if (make_optimizer := next(self._optimizers)) is not _sgd:
            net.layers.double()  # They magnify the rounding of a mean.
        return ShardedTwins(
            net,
            self._shared.choice(self._stages),
            make_optimizer,
            bucket_cap_mb=self._shared.choice([0, 500, 5000, 10**6]) / 2**20,
            overlap=self._shared.random() < 0.9,
        )

    def _step(self):
        shared = self._shared
        if shared.random() < 0.95:
            for twins in self._twins:
                twins.zero_grad(self._set_to_none)
        if shared.random() < self._churn:
            seed = shared.getrandbits(30)
            self._log.append(("change", seed))
            chosen = shared.choice(self._twins)
            chosen.change(lambda *two: _change(random.Random(seed), *two, chosen.stage), seed)
        if 3 in self._stages and shared.random() < 0.3:
            self._between_steps()
        if shared.random() < 0.08:
            self._fail()
            return
        batches = self._draw_batches()
        self._run(lambda *models: self._train(models, batches))
        for twins in self._twins:
            twins.plain.module.load_state_dict(twins.update())  # No drift adds up.

    def _between_steps(self):
        """An edit on all ranks, or any number of evaluations on each and then a collective."""
        if self._shared.random() < 0.3:
            self._log.append("edit")
            _edit(self._shared, self._shared.choice(self._twins))
            return
        evaluations = [self._next_calls() for _ in range(self._own.choice([0, 1, 3]))]
        self._log.append(("evaluate", evaluations))
        losses = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._own.choice([torch.no_grad, torch.inference_mode])())
            for twins in self._twins:
                stack.enter_context(twins.model.serving())
            self._run(lambda *models: losses.append([loss_along(models, c) for c in evaluations]))
        torch.testing.assert_close(*losses)
        ones = torch.ones(3, device=world.device())
        dist.all_reduce(ones)
        assert ones.eq(world.size()).all()

    def _draw_batches(self):
        """Each is whether it is inside `no_sync()`, and its calls, or None for `reduce()`."""
        own = self._own
        count = own.choice([1, 1, 1, 1, 2, 3, 0])
        batches = [(own.random() < 0.7, self._next_calls()) for _ in range(count)]
        if batches and own.random() < 0.85:
            batches[-1] = (False, batches[-1][1] if own.random() < 0.95 else None)
        self._log.append(batches)
        return batches

    def _train(self, models, batches):
        for is_local, calls in batches:
            with contextlib.ExitStack() as stack:
                for model in models if is_local else ():
                    stack.enter_context(model.no_sync())
                loss_along(models, calls).backward() if calls else models[0].reduce()

    def _fail(self):
        """The others hear of it wherever they are: in any backward, or at the optimizer."""
        failing = self._shared.randrange(world.size())
        batches = self._draw_batches()
        if world.rank() == failing:
            first, *rest = self._next_calls()
            first = dataclasses.replace(first, route=insert(self._own, first.route, ("bomb",)))
            batches.append((self._own.random() < 0.3, [first, *rest]))
            self._log.append(("fail", batches[-1]))
        expected = Boom if world.rank() == failing else bucketred.StepAborted
        try:
            self._train([twins.model for twins in self._twins], batches)
            self._twins[0].optimizer.step()
            raise AssertionError("The step was not voided")
        except expected:
            self._own.choice(self._twins).model.abort_step()
        for twins in self._twins:
            twins.plain.zero_grad()
            assert all(parameter.grad is None for parameter in twins.module.parameters())
            twins.check()
