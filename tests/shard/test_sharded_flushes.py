"""When a sharded model's buckets leave: in step with the user's collectives, and within budget."""

import functools
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import world
from support.models import Bag, Chain, along, batch, in_backward, linear, loss_of, reentrant
from support.sharded import ShardedTwins, both_stages, sharded_chain


def all_reduce():
    total = torch.ones(1, device=world.device())
    dist.all_reduce(total)
    assert total == world.size()


collective = in_backward(all_reduce)


@pytest.mark.ranks(2, 3, device="cuda", backend="nccl")
@both_stages
def test_a_collective_in_backward_keeps_its_order_with_the_buckets(stage):
    twins = sharded_chain(stage)
    twins.steps(3, along(0, 1, collective, 2, 3))
    assert twins.model.stats()["recent"][-1]["early_launches"] > 0
    twins.steps(2, along(0, 1, collective, 2, collective, 3))


@pytest.mark.ranks(2, least=2, device="cuda", backend="nccl")
def test_each_models_first_backward_is_watched_whatever_rounds_came_before():
    first, second = sharded_chain(2), sharded_chain(2)
    first.steps(1)
    second.model.reduce()
    late = in_backward(lambda: time.sleep(0.2 * world.rank()))
    second.steps(2, along(0, 1, collective, late, 2, 3))


@pytest.mark.ranks(2, least=2, device="cuda", backend="nccl")
def test_ranks_may_enter_the_model_on_either_side_of_a_collective():
    works, one = [], torch.ones(1, device=world.device())
    stop = in_backward(lambda: works.append(dist.all_reduce(one, async_op=True)))

    def program(model):
        x = stop(None, model(batch(), [0, 1]))
        loss_of(x if world.is_last() else model(x, [2, 3])).backward()
        works.pop().wait()

    sharded_chain(2).steps(2, program)


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_a_rank_whose_peer_waits_in_a_collective_of_the_users_goes_over_budget_and_warns():
    module = Chain(0)
    module.layers.extend(nn.Sequential(linear(8, 20000), linear(20000, 8)) for _ in range(3))
    twins = ShardedTwins(module, 2, functools.partial(torch.optim.SGD, lr=1e-4))
    barrier = in_backward(dist.barrier)

    def program(model):
        """The first rank waits before it has reached the model."""
        x = barrier(None, model(batch(), [0]))
        loss_of(model(x, [1, 2]) if world.is_last() else x).backward()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twins.steps(2, program)
    assert sum("overlap=False" in str(each.message) for each in caught) == world.is_last()


@pytest.mark.ranks(2)
def test_arrivals_add_up_while_their_buckets_may_not_leave():
    twins = sharded_chain(2, overlap=False)
    twins.steps(1, along(0))
    once = twins.model.stats()["bucket_bytes"]
    twins.steps(1, along(*[reentrant(0)] * 6))
    assert twins.model.stats()["bucket_bytes"] == once


@pytest.mark.ranks(2, least=2, transports=("auto",))
def test_a_bucket_stays_until_the_others_have_read_it_also_in_a_round_that_changes_the_roster():
    twins = ShardedTwins(Bag(weight=torch.ones(64)), 2)
    for number in range(200):
        twins.optimizer.zero_grad()
        twins.module.to(torch.float32 if number % 2 else torch.float64)
        twins.model(lambda bag: bag.weight.sum()).backward()
        assert twins.optimizer.clip_grad_norm_(torch.inf) == 8
