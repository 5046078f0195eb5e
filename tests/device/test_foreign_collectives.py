"""The user's collectives inside forward and backward need no flag, wherever the ranks differ."""

import functools
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import bucketred
from support import world
from support.models import SMALL_BUCKETS, Chain, along, batch, in_backward, loss_of, train
from support.oracle import chain, run_together, warnings_with
from support.sharded import sharded_chain

pytestmark = pytest.mark.ranks(2, 3, least=2, device="cuda", backend="nccl")

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3], ids="stage{}".format)


def mine():
    return torch.full((world.size(),), float(world.rank()), device=world.device())


def all_to_all():
    received = torch.empty_like(mine())
    dist.all_to_all_single(received, mine())
    assert received.tolist() == list(range(world.size()))


def functional_all_reduce(group=None):
    total = functional.all_reduce(mine(), "sum", group or dist.group.WORLD)
    assert total[0].item() == sum(dist.get_process_group_ranks(group or dist.group.WORLD))


def ring():
    before, after = ((world.rank() + step) % world.size() for step in (-1, 1))
    received = torch.empty_like(mine())
    batch = [dist.P2POp(dist.isend, mine(), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received[0].item() == before


def halo():
    """The ranks at the ends have half as many operations in their batch."""
    others = [rank for rank in (world.rank() - 1, world.rank() + 1) if 0 <= rank < world.size()]
    received = {rank: torch.empty_like(mine()) for rank in others}
    batch = [dist.P2POp(dist.isend, mine(), rank) for rank in others]
    batch += [dist.P2POp(dist.irecv, received[rank], rank) for rank in others]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [each[0].item() for each in received.values()] == others


def on_the_host():
    torch.cuda.synchronize()
    assert world.gather(world.rank()) == list(range(world.size()))


COLLECTIVES = {
    each.__name__: each for each in (all_to_all, functional_all_reduce, ring, halo, on_the_host)
}


def both_ways(collective):
    def stop(chain, x):
        collective()
        return in_backward(collective)(chain, x)

    return stop


def experts(collective, step):
    """Ranks call different layers between the collectives, and after the last."""
    stop, count = both_ways(collective), (world.rank() + step) % 3
    return along(0, stop, *[1, 2][:count], stop, 3, *[4, 5][: 2 - count], stop, 6, *[7][:count])


def twins_at(stage):
    return sharded_chain(stage, depth=8) if stage else chain(8)


def early_launches(twins):
    return twins.model.stats()["recent"][-1]["early_launches"]


def differ_before(name, stage, plain_steps):
    twins = twins_at(stage)
    if plain_steps:
        twins.steps(plain_steps)
        assert early_launches(twins) > 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Stage 2 may say that it has waited.
        for step in range(2):
            twins.steps(1, experts(COLLECTIVES[name], step))
    twins.steps(1)


early_and_late = pytest.mark.parametrize("plain_steps", [0, 3], ids=["at once", "in a later step"])


@early_and_late
@pytest.mark.parametrize("stage", [0, 3], ids="stage{}".format)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_ranks_may_differ_before_a_collective(name, stage, plain_steps):
    differ_before(name, stage, plain_steps)


# Few cases, since each waits for seconds to learn how far apart the ranks stand still.
@pytest.mark.ranks(2, least=2, device="cuda", backend="nccl")
@pytest.mark.parametrize(
    ("name", "stage", "plain_steps"),
    [
        ("all_to_all", 1, 3),
        ("all_to_all", 2, 3),
        ("ring", 2, 0),
        ("ring", 2, 3),
        ("on_the_host", 2, 3),
    ],
)
def test_ranks_that_shard_gradients_may_differ_before_a_collective(name, stage, plain_steps):
    differ_before(name, stage, plain_steps)


@every_stage
@pytest.mark.ranks(3, exact=True, device="cuda", backend="nccl")
def test_some_ranks_may_run_a_collective_of_their_own_before_that_of_all(stage):
    pair = dist.new_group([0, 1])
    twins = twins_at(stage)
    twins.steps(3)
    of_all, of_pair = (
        both_ways(all_to_all),
        both_ways(functools.partial(functional_all_reduce, pair)),
    )
    route = [0, 1, of_all, 2] if world.rank() == 2 else [0, of_pair, 3, of_all, 4, of_pair, 5, 6, 7]
    twins.steps(1, along(*route))
    dist.destroy_process_group(pair)


def test_a_rank_that_has_skipped_a_wrapper_launches_it_before_a_new_collective():
    pair = [chain(), chain()]

    def program(first, last, route=None):
        x = first(batch(), route)
        loss_of(x if route and world.is_last() else last(x)).backward()

    for step in range(6):
        route = [0, 1, in_backward(all_to_all), 2, 3] if step == 4 else None
        run_together(pair, functools.partial(program, route=route), step)
        for twins in pair:
            twins.check()
            twins.zero_grad()


def test_a_collective_may_stand_inside_serving_after_different_reads():
    twins = sharded_chain(3)
    with torch.no_grad(), twins.model.serving():
        x = batch()
        route = range(1 + world.rank())
        outputs = [twins.module.layers[layer](x) for layer in route]
        all_to_all()
    for layer, output in zip(route, outputs, strict=True):
        torch.testing.assert_close(output, twins.plain.module.layers[layer](x))


def test_inside_serving_ranks_may_differ_before_a_collective_in_autograd_grad():
    def gradient_of(model):
        route = [0, in_backward(all_to_all), *range(1, 2 + world.rank())]
        return torch.autograd.grad(loss_of(model(x, route)), x)

    twins, x = sharded_chain(3), batch()
    expected = gradient_of(twins.plain)
    with twins.model.serving():
        actual = gradient_of(twins.model)
    torch.testing.assert_close(actual, expected)


def test_a_rank_without_a_batch_may_run_a_collective_on_the_host_outside_backward():
    def program(model):
        if not world.is_last():
            return train(model, [0, 1, in_backward(lambda: world.gather(0)), 2, 3])
        world.gather(0)
        model.reduce()

    twins = chain()
    twins.steps(3)
    twins.steps(2, program)


@pytest.mark.ranks(2, exact=True, device="cpu")
def test_two_threads_with_a_process_group_each_do_not_wait_for_each_others_round():
    def work(number):
        loss = loss_of(pair[number].model(inputs[number]))
        time.sleep(0.5 * (number != world.rank()))
        loss.backward()

    pair = [chain(process_group=dist.new_group()) for _ in range(2)]
    torch.manual_seed(world.rank())
    inputs = [batch(), batch()]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    for twins, x in zip(pair, inputs, strict=True):
        loss_of(twins.plain(x)).backward()
        twins.check()


NEIGHBOURS = {
    "peer_timeout": lambda: {"peer_timeout": 50},
    "min_ranks": lambda: {"min_ranks": 1},
    "process_group": lambda: {"process_group": dist.new_group()},
}


@every_stage
@pytest.mark.parametrize("other", NEIGHBOURS)
def test_a_wrapper_with_other_communicators_changes_nothing_while_it_is_idle(other, stage):
    def measure():
        twins.steps(2)
        before = twins.model.stats().get("waited_turns")
        twins.steps(1)
        waited = before and twins.model.stats()["waited_turns"] - before
        return early_launches(twins), waited

    twins = twins_at(stage)
    alone = measure()
    idle = bucketred.DDP(Chain(), **NEIGHBOURS[other]())
    train(idle)
    unused = idle(batch())  # Its graph is alive, and no backward passes through it.
    assert alone[0] > 0 and measure() == alone
    del unused


@pytest.mark.parametrize("around", [False, True], ids=["through", "around"])
@pytest.mark.parametrize("order", [1, -1], ids=["made first", "made last"])
def test_an_idle_wrapper_with_other_communicators_may_wake_up(order, around):
    pair = [chain(6), chain(6, peer_timeout=50)][::order]
    for twins in pair:
        twins.steps(3)
        assert early_launches(twins) > 0
        twins.zero_grad()

    def program(first, last):
        x = (first.module if around else first)(batch())
        loss_of(last(x, range(6 - world.rank()))).backward()

    for step in range(2):
        run_together(pair, program, step)
        for twins in pair:
            twins.check()
            twins.zero_grad()


def test_stage_2_says_so_when_a_busy_neighbour_costs_it_memory():
    twins = sharded_chain(2)
    other = bucketred.DDP(Chain(), peer_timeout=50, bucket_cap_mb=SMALL_BUCKETS)
    with warnings_with("keeps whole gradients until backward ends") as said:
        twins.steps(2, lambda model: loss_of(model(other(batch()))).backward())
    assert len(said) == 1
