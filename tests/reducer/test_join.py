"""Uneven inputs, inside `model.join()` or torch's `Join`."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.optim import ZeroRedundancyOptimizer

import bucketred
from support import world
from support.hooks import averaging
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Boom,
    Chain,
    batch,
    bomb,
    linear,
    loss_of,
    reentrant,
    train,
)
from support.oracle import assert_same_on_all_ranks, chain, gradients
from support.uneven import (
    assert_trained_like,
    in_one_process,
    ordinary,
    seeded,
    sgd,
    steps_of,
    train_unevenly,
)

pytestmark = [pytest.mark.ranks(2, 3, least=2), pytest.mark.also_on_card]


def diverging(model, rank, step):
    """Ranks differ in their local backwards, their forwards, and their arrivals."""
    for _ in range((rank + step) % 3):
        with model.no_sync():
            train(model, [1])
    with torch.no_grad():
        model(batch())
    losses = [loss_of(model(batch(), [0, reentrant(2), reentrant(2)])) for _ in range(1 + rank)]
    sum(losses).backward()


def around(model, rank, step):
    with model.no_sync():
        train(model.module)
    model.reduce()


@pytest.mark.parametrize("program", [ordinary, diverging, around])
@pytest.mark.parametrize("divides_by_all", [True, False])
def test_training_matches_one_process_and_a_joined_rank_gives_zeros(program, divides_by_all):
    model = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    expected = in_one_process(model.module, program, divides_by_all)
    context = model.join(divide_by_initial_world_size=divides_by_all)
    train_unevenly(model, sgd(model.parameters()), context, program)
    assert_trained_like(model.module, expected)


@pytest.mark.ranks(2, 3, least=2, device="cuda", backend="nccl")
def test_it_keeps_the_rules_of_nccl():
    model = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    expected = in_one_process(model.module, diverging)
    train_unevenly(model, sgd(model.parameters()), model.join(), diverging)
    assert_trained_like(model.module, expected)


def test_a_joined_rank_runs_the_comm_hook_on_zeros():
    model = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    model.register_comm_hook([], averaging)
    expected = in_one_process(model.module, diverging)
    train_unevenly(model, sgd(model.parameters()), model.join(), diverging)
    assert_trained_like(model.module, expected)


def test_a_sharded_optimizer_on_a_joined_rank_steps_with_the_mean():
    model = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    expected = in_one_process(model.module, diverging)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    train_unevenly(model, optimizer, Join([model, optimizer]), diverging)
    assert_trained_like(model.module, expected)


@pytest.mark.parametrize("view", [False, True])
def test_a_joined_rank_leaves_with_the_gradients_that_it_came_with(view):
    twins = chain(gradient_as_bucket_view=view)
    twins.step(lambda model: train(model, [0, 1]))
    kept = gradients(twins.module)
    with twins.model.join():
        for _ in range(3 * world.is_last()):
            train(twins.model)
    if not world.is_last():
        assert all(now is kept[name] for name, now in gradients(twins.module).items())
        twins.check_local()
    twins.steps(2)


def test_buffers_come_from_a_rank_that_still_has_inputs():
    model = bucketred.DDP(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH).to(world.device())))
    model.module.register_buffer("cache", torch.ones(1 + world.rank()), persistent=False)
    with model.join():
        for step in range(steps_of(world.rank())):
            train(model)
            assert model.module[1].num_batches_tracked == step + 1
    assert model.module[1].num_batches_tracked == 5 and model._authoritative_rank == 1
    assert_same_on_all_ranks(model.state_dict())


def test_two_wrappers_may_join_together():
    first, second = bucketred.DDP(Chain(1)), bucketred.DDP(Chain(1))
    optimizer = sgd([*first.parameters(), *second.parameters()])

    def program(_, rank, step):
        train(first)
        loss_of(second(first(batch()))).backward()

    before = copy.deepcopy(second.state_dict())
    train_unevenly(None, optimizer, Join([first, second]), program)
    for model, rounds in [(first, 10), (second, 5)]:
        assert_same_on_all_ranks(model.state_dict())
        assert model.stats()["rounds"] == rounds
    assert not any(map(torch.equal, before.values(), second.state_dict().values()))


class Tally(Joinable, JoinHook):
    """Counts the batches of all ranks, with a collective after each."""

    join_device = property(lambda self: world.device())
    join_process_group = property(lambda self: dist.group.WORLD)

    def __init__(self):
        super().__init__()
        self.total = 0

    def add(self, batches):
        count = torch.tensor(float(batches), device=world.device())
        dist.all_reduce(count)
        self.total += count.item()

    def join_hook(self, **kwargs):
        return self

    def main_hook(self):
        self.add(0)


@pytest.mark.parametrize("tally_first", [False, True])
def test_another_joinable_gets_its_turn_after_local_backwards_too(tally_first):
    model, tally = bucketred.DDP(Chain()), Tally()
    with Join([tally, model] if tally_first else [model, tally]):
        for step in range(2 * steps_of(world.rank())):
            Join.notify_join_context(tally)
            if tally_first:
                tally.add(1)
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                train(model)
            if not tally_first:
                tally.add(1)
    assert tally.total == 2 * sum(map(steps_of, range(world.size())))
    assert model.stats()["rounds"] == 5


@pytest.mark.parametrize("program", [ordinary, diverging, around])
def test_it_can_throw_on_every_rank_and_training_goes_on(program):
    twins, finished = chain(), 0
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        twins.model.join(throw_on_early_termination=True),
    ):
        for step in range(2 + world.rank()):
            program(twins.model, world.rank(), step)
            finished += 1
    assert finished == 2 == twins.model.stats()["rounds"]
    if world.is_last():
        twins.model(batch())
    twins.steps(2)


def test_a_context_may_be_used_again_and_does_nothing_between_uses():
    model = bucketred.DDP(Chain())
    context, optimizer = model.join(), sgd(model.parameters())
    for _ in range(2):
        train_unevenly(model, optimizer, context, ordinary)
        assert_same_on_all_ranks(model.state_dict())
        if world.is_last():
            with model.no_sync():
                train(model)
        dist.all_reduce(torch.ones(5, device=world.device()))
    assert model.stats()["rounds"] == 10


def test_a_void_step_does_not_disturb_a_joined_rank():
    twins = chain()
    with twins.model.join():
        if world.is_last():
            with pytest.raises(Boom):
                train(twins.model, [0, bomb, 1])
            twins.model.abort_step()
            train(twins.model)
    stats = twins.model.stats()
    assert (stats["rounds"], stats["aborted_rounds"]) == (2, 1)
    twins.step()


def test_a_layer_that_was_lazy_on_a_joined_rank_gets_its_weights():
    model = bucketred.DDP(nn.LazyLinear(3, device=world.device()))
    with model.join(), torch.no_grad():
        if world.rank() == 0:
            model(batch())
            before = model.module.weight.clone()
    assert_same_on_all_ranks(model.state_dict())
    assert world.rank() > 0 or torch.equal(model.module.weight, before)


def test_ranks_that_divide_differently_all_raise():
    model = bucketred.DDP(Chain())
    with (
        pytest.raises(bucketred.MismatchError, match="True on rank 0 only"),
        model.join(divide_by_initial_world_size=world.rank() == 0),
    ):
        train(model)


def test_a_sharded_optimizer_on_a_joined_rank_sits_out_a_void_step():
    model = bucketred.DDP(Chain())
    expected = in_one_process(model.module, ordinary)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)

    def fails_first(model, rank, step):
        if step == 3:  # Rank 1 is alone by now.
            model.abort_step()
        seeded(ordinary, model, rank, step)

    train_unevenly(model, optimizer, Join([model, optimizer]), fails_first)
    assert_trained_like(model.module, expected)


def test_the_final_weights_are_those_of_the_rank_whose_local_steps_went_on_longest():
    model = bucketred.DDP(Chain())
    optimizer = sgd(model.parameters())
    with model.join():
        train(model)
        for _ in range(3 if world.rank() == 0 else 1):
            with model.no_sync():
                train(model)
            optimizer.step()
        newest = copy.deepcopy(model.module)
    assert_same_on_all_ranks(model.state_dict())
    if world.rank() == 0:
        torch.testing.assert_close(model.module.state_dict(), newest.state_dict(), rtol=0, atol=0)
