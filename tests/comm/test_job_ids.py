"""Jobs stay apart without `bucketred run` too. Its own part is in test_launcher.py."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred._comm import identity
from support import crew as ranks
from support.crew import Crew


def trains(value, store=None, words="train.py", job_id=""):
    """Its weight and its gradient are `value`, but for a replacement that has yet to join."""
    sys.argv = words.format(rank=dist.get_rank()).split()
    os.environ["BUCKETRED_JOB_ID"] = job_id.format(rank=dist.get_rank())
    if store:
        os.environ["BUCKETRED_STORE"] = store
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 0 if os.environ.get("BUCKETRED_REPLACEMENT") else value)
    model = bucketred.DDP(layer, min_ranks=1)
    for _ in model.steps():
        layer.zero_grad()
        model(torch.tensor([value])).sum().backward()
        ranks.report(state=[layer.weight.item(), layer.weight.grad.item(), model.ranks])
        time.sleep(0.02)


def await_state(crew, hand, value, among):
    crew.wait("training", lambda: hand.reported("state")[-1:] == [[value, value, among]])


def lose_rank_1(crew, value):
    await_state(crew, crew.hands[1], value, [0, 1])
    crew.hands[1].signal(signal.SIGKILL)
    await_state(crew, crew.hands[0], value, [0])


def test_a_replacement_joins_its_own_job_on_a_shared_store_and_a_stranger_is_refused():
    with Crew(trains, 2, value=1.0, words="a.py --rank {rank}") as first:
        lose_rank_1(first, 1.0)
        store = f"{first.host}:{first.port}"
        with Crew(trains, 2, value=-5.0, store=store, job_id="second") as second:
            lose_rank_1(second, -5.0)
            error = first.error(first.replace(1, words="a.py --rank 1 --lr 3"))
            assert "--job-id" in error and "BUCKETRED_JOB_ID" in error, error
            await_state(first, first.replace(1), 1.0, [0, 1])
            await_state(second, second.replace(1, words="any other.py"), -5.0, [0, 1])
            for crew, value in (first, 1.0), (second, -5.0):
                assert {state[1] for state in crew.hands[0].reported("state")} == {value}


def test_a_second_job_with_one_id_is_refused_until_the_first_has_ended():
    with Crew(trains, 2, value=1.0) as first:
        lose_rank_1(first, 1.0)
        store = f"{first.host}:{first.port}"
        with Crew(trains, 2, value=-5.0, store=store) as second:
            for hand in second.all:
                error = second.error(hand)
                assert "Another job with the id" in error and "BUCKETRED_JOB_ID" in error, error
        await_state(first, first.replace(1), 1.0, [0, 1])
        for hand in first.all:
            hand.signal(signal.SIGKILL)
            hand.process.join()
        with Crew(trains, 2, value=7.0, store=store) as again:
            lose_rank_1(again, 7.0)
            await_state(again, again.replace(1), 7.0, [0, 1])


def test_ranks_that_were_given_different_ids_make_no_wrapper():
    with Crew(trains, 2, value=1.0, job_id="job {rank}") as crew:
        for hand in crew.all:
            assert "mixes ranks of different jobs: the id on rank 1" in crew.error(hand)


@pytest.mark.parametrize(
    "other",
    [("b.py", ["x y"], "none"), ("a.py", ["x", "y"], "none"), ("a.py", ["x y"], "7")],
)
def test_the_default_id_follows_from_script_arguments_and_rendezvous_id(other):
    same = identity.of_command("a.py", ["x y"], "none")
    assert identity.of_command("./a.py", ["x y"], "none") == same != identity.of_command(*other)
