"""Without `min_ranks`, a lost rank is a PeerLost on every other, which names it."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.losses import die, meet_without, pids
from support.models import Chain, in_backward, train
from support.oracle import chain

pytestmark = pytest.mark.also_on_card


def wrapped(route):
    module = Chain().to(world.device())
    if route == "hook":
        model = DistributedDataParallel(module)
        model.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
        return model
    if route == "ddp":
        return bucketred.DDP(module)
    return bucketred.shard(module, torch.optim.SGD(module.parameters(), 0.1), int(route[-1]))[0]


@pytest.mark.ranks(4, exact=True, backend="gloo", transports=("c10d",), dying=(2,))
@pytest.mark.parametrize("route", ["ddp", "hook", "zero2", "zero3"])
def test_every_way_to_reduce_names_the_dead_rank(route):
    model = wrapped(route)
    for _ in range(2):  # Stock DDP's second forward has a collective of its own.
        train(model)
    world.gather(None)
    if world.rank() == 2:
        die()
    with pytest.raises(bucketred.PeerLost, match="Rank 2 has died"):
        train(model)


@pytest.mark.ranks(7, exact=True, device="cpu", backend="gloo", transports=("c10d",), dying=(3,))
def test_a_rank_hears_of_a_death_though_all_others_are_elsewhere():
    """Rank 0 has no connection to rank 3, and waits for rank 6, which is alive."""
    model = wrapped("ddp")
    train(model)
    world.gather(None)
    if world.rank() == 3:
        die()
    if world.rank() == 0:
        with pytest.raises(bucketred.PeerLost, match="Rank 3 has died"):
            train(model)
    meet_without(3)


@pytest.mark.ranks(3, exact=True, device="cpu", backend="gloo", transports=("c10d",), dying=(1,))
def test_a_forked_child_does_not_hide_its_parents_death():
    model = wrapped("ddp")
    train(model)
    child = os.fork() if world.rank() == 1 else None
    if child == 0:
        signal.alarm(300)
        signal.pause()
    child = world.gather(child)[1]
    if world.rank() == 1:
        train(model, [0, in_backward(die), 1, 2, 3])
    try:
        with pytest.raises(bucketred.PeerLost, match="Rank 1 has died"):
            train(model)
        meet_without(1)
    finally:
        if world.rank() == 0:
            os.kill(child, signal.SIGKILL)


@pytest.mark.ranks(4, least=2, backend="gloo", transports=("c10d",))
def test_a_rank_that_has_left_in_good_order_is_named_too():
    model = wrapped("ddp")
    train(model)
    if world.is_last():
        del model
    else:
        with pytest.raises(bucketred.PeerLost, match=f"Rank {world.size() - 1} has left"):
            train(model)
    world.gather(None)


@pytest.mark.ranks(3, least=2, backend="gloo", transports=("auto", "c10d"))
def test_peer_timeout_alone_reports_a_frozen_rank_and_not_a_slow_one():
    twins, (*_, sleeper) = chain(peer_timeout=1), pids()
    time.sleep(1.5 * world.is_last())
    twins.step()
    if world.is_last():
        os.kill(sleeper, signal.SIGSTOP)
    try:
        with pytest.raises(bucketred.PeerLost, match=f"Rank {world.size() - 1} is frozen"):
            for _ in range(2):  # The sleeper may finish a round that the others had left for it.
                train(twins.model)
    finally:
        if not world.is_last():
            meet_without(world.size() - 1)
            os.kill(sleeper, signal.SIGCONT)
    dist.barrier()


@pytest.mark.ranks(2)
def test_without_min_ranks_the_same_script_runs_on_all_ranks():
    model = wrapped("ddp")
    assert model.ranks == list(range(world.size()))
    assert model.member_group is dist.group.WORLD
    assert list(model.steps(5, start=2, anything={})) == [2, 3, 4]
    model.ranks = "a subclass's own"
    assert model.ranks == "a subclass's own"
