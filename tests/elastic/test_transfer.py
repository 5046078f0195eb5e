"""A rank that takes another's training state goes on with the same bits."""

import collections
import gc
import types

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam, Optimizer
from torch.optim import lr_scheduler as schedules

import bucketred
from bucketred._elastic.transfer.state import TrainingState
from bucketred._reducer.tensors import ModuleTensors
from support.transfers import Queue, network, train


def stepping(*objects):
    return lambda: [each.step() for each in objects]


def plain(module):
    optimizer = AdamW(module.parameters(), lr=0.01)
    return stepping(optimizer, schedules.LambdaLR(optimizer, lambda step: (step + 1) / 40))


def chained(module):
    optimizer = NAdam(module.double().parameters(), lr=0.01)
    warm, decay = schedules.LinearLR(optimizer, 0.1), schedules.ExponentialLR(optimizer, 0.9)
    sequence = schedules.SequentialLR(optimizer, [warm, decay], [9])
    halving = schedules.StepLR(optimizer, 4, 0.5)
    return stepping(optimizer, schedules.ChainedScheduler([sequence, halving]))


def twins(module):
    optimizers = [Adam(module.parameters(), lr=lr) for lr in (0.01, 0.02)]
    return stepping(*optimizers, *(schedules.StepLR(o, n, 0.5) for o in optimizers for n in (2, 3)))


def in_any_order(module):
    parameters = sorted(module.parameters(), key=lambda p: p.sum().item())
    return stepping(Adam(parameters, lr=torch.tensor(0.01)))


def not_yet_stepped(module):
    first, second = Adam(module[0].parameters(), lr=0.01), SGD(module[2].parameters(), lr=0.1)

    def step():
        first.step()
        second.param_groups[0]["lr"] *= 0.9
        if first.state[module[0].bias]["step"] > 8:
            second.step()

    return step


def masters(module):
    copies = [p.detach().clone() for p in module.parameters()]
    optimizer = Adam(copies, lr=0.01)
    module.bfloat16()

    def step():
        for master, p in zip(copies, module.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(copies, module.parameters(), strict=True):
            p.data.copy_(master)

    return step


def flat_master(module):
    flat = nn.utils.parameters_to_vector(module.parameters()).detach()
    optimizer = Adam([flat], lr=0.01)

    def step():
        flat.grad = torch.cat([p.grad.flatten() for p in module.parameters()])
        optimizer.step()
        nn.utils.vector_to_parameters(flat.clone(), module.parameters())

    return step


class Lookahead(Optimizer):
    """As most are written: its state dict is that of the optimizer inside."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = {p: p.detach().clone() for p in inner.param_groups[0]["params"]}

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 4 == 0:
            for p, slow in self.slow.items():
                p.data.copy_(slow.lerp_(p.data, 0.5))


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.05 * self.count**-0.5
        self.optimizer.step()


def wrapped(module):
    return stepping(Noam(Lookahead(NAdam(module.double().parameters()))))


class Custom(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.curve, self.options = lambda step: 0.1 / (step + 1), types.SimpleNamespace(by=2)
        super().__init__(optimizer)

    def get_lr(self):
        return [self.curve(self.last_epoch) / self.options.by]


def custom_scheduler(module):
    optimizer = SGD(module.parameters(), momentum=0.9)
    return stepping(optimizer, Custom(optimizer))


def scaled(module):
    optimizer, scaler = SGD(module.parameters(), 0.1), torch.GradScaler("cpu", 1, growth_interval=3)

    def step():
        scaler.scale(torch.ones(()))
        scaler.step(optimizer)
        scaler.update()

    return step


def state_of(module, given=None, **options):
    return TrainingState([ModuleTensors(module, set())], given, **options)


def sent(program, steps=7):
    """The job's messages, and its weights six steps later. Nothing else is left of it."""
    step, wire = program(module := network(0)), Queue()
    train(module, step, range(steps))
    state_of(module, for_newcomer=True).send(wire, [1])
    train(module, step, range(steps, steps + 6))
    return wire, [p.tolist() for p in module.parameters()]


pytestmark = pytest.mark.usefixtures("search_only_new_objects")


@pytest.mark.parametrize(
    "program",
    [
        *(plain, chained, twins, in_any_order, not_yet_stepped),
        *(masters, flat_master, wrapped, custom_scheduler, scaled),
    ],
)
def test_a_newcomer_goes_on_as_the_job_does(program):
    wire, expected = sent(program)
    step = program(module := network(1))
    state_of(module, for_newcomer=True).receive(wire, 0)
    train(module, step, range(7, 13))
    assert [p.tolist() for p in module.parameters()] == expected


def test_the_search_sees_what_the_collector_has_frozen(monkeypatch):
    wire, expected = sent(plain)
    step = plain(module := network(1))
    gc.freeze()
    monkeypatch.undo()
    state_of(module).receive(wire, 0)
    train(module, step, range(7, 13))
    assert [p.tolist() for p in module.parameters()] == expected


def no_scheduler(module):
    return stepping(AdamW(module.parameters(), lr=0.01))


def other_curve(module):
    optimizer = AdamW(module.parameters(), lr=0.01)
    return stepping(optimizer, schedules.LambdaLR(optimizer, lambda step: 0.9**step))


def alike(module):
    first, second = (Adam(module.parameters()) for _ in range(2))
    return stepping(first, first, second)


def opaque(module):
    optimizer = SGD(module.parameters())
    optimizer.state[module[0].bias]["projector"] = object()
    return stepping(optimizer)


@pytest.mark.parametrize(
    ("job", "newcomer", "message"),
    [
        (plain, no_scheduler, "The job has the scheduler LambdaLR of the optimizer AdamW over 0.b"),
        (no_scheduler, plain, "The job lacks the scheduler LambdaLR"),
        (plain, other_curve, "The job has the scheduler LambdaLR"),
        (no_scheduler, lambda module: None, "The job has the optimizer AdamW"),
        (masters, lambda module: module.bfloat16(), "The job has the optimizer Adam"),
        (alike, alike, "more than one like the optimizer Adam .* Pass each to steps"),
        (opaque, opaque, r"In the optimizer SGD .*\['projector'\] is a object"),
    ],
)
def test_what_cannot_be_matched_or_sent_is_named_and_nothing_changes(job, newcomer, message):
    wire, _ = sent(job)
    _kept = newcomer(module := network(1))
    before = module[0].weight.clone()
    with pytest.raises(bucketred.Error, match=message):
        state_of(module).receive(wire, 0)
    assert not wire and torch.equal(module[0].weight, before)


def test_an_optimizer_that_is_made_for_each_step_needs_no_counterpart():
    def afresh(module):
        last = []
        return lambda: (last.clear(), last.append(SGD(module.parameters(), 0.1)), last[0].step())

    wire, expected = sent(afresh)
    step = afresh(module := network(1))
    state_of(module).receive(wire, 0)
    train(module, step, range(7, 13))
    assert [p.tolist() for p in module.parameters()] == expected


def test_a_given_dict_is_filled_in_place_and_spoils_no_weight():
    def progress(module):
        counts = collections.defaultdict(lambda: collections.defaultdict(int))
        return {"counts": counts, "best": module.state_dict(), "mean": torch.zeros(2)}

    wire, job, newcomer = Queue(), network(0), network(1)
    theirs, ours = progress(job), progress(newcomer)
    theirs["counts"]["a"]["b"] += 1
    theirs.update(best=network(2).state_dict(), mean=torch.ones(2))
    counts, mean = ours["counts"], ours["mean"]
    state_of(job, {"progress": theirs}).send(wire, [1])
    state_of(newcomer, {"progress": ours}).receive(wire, 0)
    counts["a"]["c"] += 2
    assert ours["counts"] == {"a": {"b": 1, "c": 2}} and mean.tolist() == [1, 1]
    torch.testing.assert_close(newcomer.state_dict(), job.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours["best"], theirs["best"], rtol=0, atol=0)
