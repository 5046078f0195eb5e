"""A device-wide sync in one rank's backward ends, whatever the other ranks do in that step."""

import pytest
import torch

import bucketred
from support import world
from support.checkpoints import shared_path
from support.models import Boom, batch, bomb, in_backward, loss_of
from support.oracle import chain, run_together

pytestmark = pytest.mark.ranks(2, 3, least=2, device="cuda", backend="nccl")

sync = in_backward(lambda: torch.cuda.synchronize())
SYNCING = [stop for layer in range(4) for stop in (layer, sync)]

with_and_without_min_ranks = pytest.mark.parametrize(
    "options", [{}, {"min_ranks": 1}], ids=["all-ranks", "min_ranks"]
)


def whole_step(tower, decoder):
    loss_of(decoder(tower(batch(), SYNCING), SYNCING)).backward()


def checked(pair, program, seed):
    run_together(pair, program, seed)
    for twins in pair:
        twins.check()
        twins.zero_grad()


def overlapping_pair(**options):
    pair = [chain(**options), chain(**options)]
    for seed in range(4):
        checked(pair, whole_step, seed)
    assert all(twins.model.stats()["recent"][-1]["early_launches"] > 0 for twins in pair)
    return pair


@with_and_without_min_ranks
@pytest.mark.parametrize("kept", [0, 1], ids=["tower", "decoder"])
def test_a_rank_may_skip_one_of_two_wrappers(kept, options):
    def program(*both):
        if world.is_last():
            return loss_of(both[kept](batch(), SYNCING)).backward()
        whole_step(*both)

    pair = overlapping_pair(**options)
    for seed in range(2):
        checked(pair, program, seed)
    checked(pair, whole_step, 2)


def test_each_rank_may_use_another_wrapper():
    pair = overlapping_pair()
    for seed in range(3):
        mine = (world.rank() + seed) % 2
        checked(pair, lambda *both, at=mine: loss_of(both[at](batch(), SYNCING)).backward(), seed)


@pytest.mark.parametrize("called", [0, 1], ids=["tower", "decoder"])
def test_a_rank_without_a_batch_may_call_reduce_on_either_wrapper(called):
    pair = overlapping_pair()
    checked(pair, lambda *both: both[called].reduce() if world.is_last() else whole_step(*both), 0)


@with_and_without_min_ranks
@pytest.mark.parametrize("how", ["backward raises", "abort_step"])
def test_a_rank_may_fail_before_it_reaches_the_other_wrapper(how, options):
    pair = overlapping_pair(**options)
    tower, decoder = (twins.model for twins in pair)
    if not world.is_last():
        with pytest.raises(bucketred.StepAborted):
            whole_step(tower, decoder)
    elif how == "abort_step":
        decoder.abort_step()
    else:
        with pytest.raises(Boom):
            loss_of(decoder(tower(batch()), [0, 1, bomb, 2, 3])).backward()
    assert all(p.grad is None for twins in pair for p in twins.module.parameters())
    checked(pair, whole_step, 0)


def test_a_rank_that_saves_alone_gets_the_error_that_says_so():
    pair = overlapping_pair()
    with shared_path() as path, pytest.raises(bucketred.MismatchError, match="on every rank"):
        if world.is_last():
            bucketred.save(path, pair[0].model)
        else:
            whole_step(*(twins.model for twins in pair))
    checked(pair, whole_step, 0)
