"""No error and no destructor waits for an abort of NCCL, which the simulated card can hold up."""

import gc
import os
import threading
import time

import pytest
import torch

import bucketred
import simulated_card
from support import world
from support.losses import die
from support.models import Chain, in_backward, train
from support.oracle import chain

both_kinds = pytest.mark.parametrize("options", [{}, {"min_ranks": 1}], ids=["plain", "min_ranks"])


def finishes_while_aborts_block(action):
    """The aborts are let go in the end, so that a failure does not take the test's deadline."""
    hold = simulated_card.aborts_block()
    hold.__enter__()
    timer = threading.Timer(30, hold.__exit__, [None] * 3)
    timer.start()
    simulated_card.counts()
    try:
        action()
        assert timer.is_alive(), "It has waited for an abort."
        deadline = time.monotonic() + 10
        while not simulated_card.counts()["aborts"]:
            assert time.monotonic() < deadline, "Nothing was aborted."
            time.sleep(0.01)
    finally:
        timer.cancel()
        hold.__exit__(None, None, None)


def last_rank_dies(model):
    is_victim = world.is_last() and isinstance(model, bucketred.DDP)
    train(model, [0, in_backward(die if is_victim else lambda: None), 1, 2, 3])


@pytest.mark.ranks(2, exact=True, transports=("card",), dying=(1,))
@pytest.mark.parametrize("options", [{}, {"min_ranks": 2}], ids=["plain", "too few"])
def test_peer_lost_does_not_wait_for_the_abort(options):
    twins = chain(**options)
    twins.steps(3)
    world.gather(None)

    def lose():
        with pytest.raises(bucketred.PeerLost, match="Rank 1"):
            twins.step(last_rank_dies)
        assert twins.module.layers[0].weight.isfinite().all()

    finishes_while_aborts_block(lose)


@pytest.mark.ranks(3, exact=True, transports=("card",), dying=(2,))
def test_survivors_go_on_while_their_aborts_block_and_keep_the_buckets_that_were_in_flight():
    twins = chain(min_ranks=2)
    twins.steps(3)
    world.gather(None)
    memory = []

    def go_on():
        for program in (last_rank_dies, train, train):
            twins.zero_grad()
            twins.run(program)
            twins._group = twins.model.member_group
            twins.check()
        memory.append(torch.cuda.memory_allocated())

    finishes_while_aborts_block(go_on)
    assert twins.model.ranks == [0, 1]
    deadline = time.monotonic() + 10
    while torch.cuda.memory_allocated() >= memory[0]:
        assert time.monotonic() < deadline, "The abort's end has freed no bucket."
        time.sleep(0.01)


@pytest.mark.ranks(2, transports=("card",))
@both_kinds
def test_deleting_a_wrapper_does_not_wait_for_the_abort(options):
    models = [bucketred.DDP(Chain(), **options)]
    train(models[0])
    finishes_while_aborts_block(lambda: (models.clear(), gc.collect()))


@pytest.mark.ranks(2, exact=True, transports=("card",), dying=(1,))
def test_peer_lost_ends_a_wait_that_the_user_has_made_blocking():
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    twins = chain()
    twins.steps(3)
    world.gather(None)

    def lose():
        with pytest.raises(bucketred.PeerLost, match="Rank 1"):
            twins.step(last_rank_dies)

    finishes_while_aborts_block(lose)
