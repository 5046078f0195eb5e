"""On NCCL, buckets overlap backward only while that is safe."""

import pytest
import torch
import torch.distributed as dist

import bucketred
from support import world
from support.checkpoints import shared_path
from support.models import along, batch, in_backward, loss_of, reentrant
from support.oracle import chain, run_together

pytestmark = pytest.mark.ranks(2, 3, least=2, device="cuda", backend="nccl")


def own_collective():
    ones = torch.ones(3, device=world.device())
    dist.all_reduce(ones)
    assert ones.tolist() == [world.size()] * 3


def test_buckets_overlap_backward_from_the_second_round():
    twins = chain(6)
    assert twins.step()["early_launches"] == 0
    for _ in range(3):
        assert twins.step()["early_launches"] > 1


def test_a_collective_between_steps_does_not_stop_the_overlap():
    twins = chain(6)
    for _ in range(3):
        counts = twins.step()
        own_collective()
    assert counts["early_launches"] > 1


def test_buckets_wait_for_the_end_when_backward_runs_the_users_collective():
    twins = chain(6)
    route = list(range(6))
    route.insert(1 + 2 * (world.rank() % 3), in_backward(own_collective))
    twins.steps(5, along(*route))
    assert twins.model.stats()["early_launches"] == 0


def test_a_collective_of_the_user_is_seen_before_the_first_arrival_of_a_bare_call():
    twins = chain(6)
    route = list(range(6))
    route.insert(6 if world.rank() == 0 else 1, in_backward(own_collective))
    twins.steps(4, lambda model: along(*route)(model.module))
    assert twins.model.stats()["early_launches"] == 0


def test_overlap_ends_for_good_once_a_collective_has_been_seen_in_backward():
    twins = chain(6)
    twins.steps(3)
    twins.step(along(0, 1, 2, 3, 4, 5, in_backward(own_collective)))
    assert twins.steps(3)["early_launches"] == 0


def test_overlap_false_allows_a_collective_that_first_appears_in_a_later_step():
    twins = chain(6, overlap=False)
    twins.steps(3)
    route = list(range(6))
    route.insert(1 + 2 * (world.rank() % 3), in_backward(own_collective))
    twins.steps(2, along(*route))
    assert twins.model.stats()["early_launches"] == 0


def test_two_wrappers_may_be_touched_in_a_different_order_on_each_rank():
    pair = [chain(6), chain(6)]

    def program(first, second):
        if (world.rank() + step // 4) % 2:
            first, second = second, first
        loss_of(second(first(batch()))).backward()

    for step in range(10):
        run_together(pair, program, step)
        for twins in pair:
            twins.check()
            twins.zero_grad()


def test_two_wrappers_that_keep_their_order_both_overlap():
    pair = [chain(6), chain(6)]
    for step in range(6):
        run_together(pair, lambda first, second: loss_of(second(first(batch()))).backward(), step)
        for twins in pair:
            twins.check()
            twins.zero_grad()
    assert all(twins.model.stats()["recent"][-1]["early_launches"] > 0 for twins in pair)


def test_each_rank_may_touch_another_wrapper():
    pair = [chain(6), chain(6)]
    for step in range(8):
        chosen = (world.rank() + step // 3) % 2
        run_together(pair, lambda *both, at=chosen: loss_of(both[at](batch())).backward(), step)
        for twins in pair:
            twins.check()
            twins.zero_grad()


def test_a_late_arrival_leaves_the_bucket_in_flight_alone():
    twins = chain(6)
    twins.steps(3)
    counts = twins.step(along(reentrant(5), 0, 1, 2, 3, 4, 5))
    assert counts["late_gradients"] == 2


def test_the_first_round_after_a_checkpoint_does_not_overlap():
    route = list(range(6))
    route.insert(1 + 2 * (world.rank() % 3), in_backward(own_collective))
    saving, resumed = chain(6), chain(6)
    saving.steps(3, along(*route))
    with shared_path() as path:
        bucketred.save(path, saving.model)
        bucketred.load(path, resumed.model)
    resumed.plain.module.load_state_dict(resumed.module.state_dict())
    assert resumed.step(along(*route))["early_launches"] == 0
