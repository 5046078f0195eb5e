"""A step that fails on one rank is void on all, and the next one works."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist

import bucketred
from support import world
from support.models import (
    Boom,
    batch,
    bomb,
    in_backward,
    loss_of,
    recomputed,
    reentrant,
    train,
)
from support.oracle import chain

pytestmark = [pytest.mark.ranks(2, 3, transports=("auto", "c10d")), pytest.mark.also_on_card]

FAILING_ROUTES = {
    "first_node": [0, 1, 2, 3, bomb],
    "buckets_in_flight": [0, bomb, 1, 2, 3],
    "last_node": [bomb, 0, 1, 2, 3],
    "reentrant": [0, reentrant(1, bomb, 2), 3],
    "nested": [reentrant(0, reentrant(1, bomb, 2), 3)],
    "recomputed": [0, recomputed(1, bomb, 2), 3],
}


def trained_chain():
    twins = chain()
    twins.steps(3)
    return twins


def assert_void_and_recovers(twins):
    twins.model.stats()  # With CUDA, this waits until the failed backward is dealt with.
    assert all(parameter.grad is None for parameter in twins.model.parameters())
    twins.steps(2)


def fails_on_last_rank():
    if world.is_last():
        return pytest.raises(Boom)
    return pytest.raises(bucketred.StepAborted, match=f"rank {world.size() - 1}")


@contextlib.contextmanager
def aborting(model, times=1):
    try:
        yield
    except Exception:
        for _ in range(times):
            model.abort_step()
        raise


def fail_at(place, model):
    """A step that fails on the last rank."""
    if not world.is_last():
        return train(model)
    if place == "before_forward":
        raise Boom
    if place == "backward":
        return train(model, FAILING_ROUTES["buckets_in_flight"])
    output = model(batch())
    if place == "after_forward":
        raise Boom
    assert place == "backward_of_the_loss"
    loss_of(bomb(None, output)).backward()


PLACES = ["before_forward", "after_forward", "backward_of_the_loss", "backward"]


@pytest.mark.parametrize("route", FAILING_ROUTES)
def test_a_backward_that_raises_on_one_rank_aborts_the_step_on_the_others(route):
    twins = trained_chain()
    with fails_on_last_rank():
        train(twins.model, FAILING_ROUTES[route] if world.is_last() else None)
    assert_void_and_recovers(twins)
    assert twins.model.stats()["aborted_rounds"] == 1


@pytest.mark.parametrize("route", ["buckets_in_flight", "nested"])
def test_it_does_so_around_the_wrapper_and_in_the_first_step(route):
    twins = chain()
    with fails_on_last_rank():
        train(twins.module, FAILING_ROUTES[route] if world.is_last() else None)
    assert_void_and_recovers(twins)


def test_when_backward_raises_everywhere_each_rank_gets_its_own_error():
    twins = trained_chain()
    routes = list(FAILING_ROUTES.values())
    with pytest.raises(Boom):
        train(twins.model, routes[world.rank() % len(routes)])
    assert_void_and_recovers(twins)


def test_the_handler_may_run_a_collective_of_its_own():
    twins = trained_chain()
    for _ in range(100 if world.is_on_card() else 1):  # There it races the device's thread.
        count = torch.ones(1, device=world.device())
        with fails_on_last_rank():
            fail_at("backward", twins.model)
        dist.all_reduce(count)
        assert count.item() == world.size()
    assert_void_and_recovers(twins)


def test_a_failure_clears_the_gradients_of_every_wrapper_of_the_group():
    twins, other = trained_chain(), trained_chain()
    with fails_on_last_rank():
        fail_at("backward", twins.model)
    assert_void_and_recovers(other)
    assert_void_and_recovers(twins)


def test_a_change_of_parameters_survives_a_failed_step():
    twins = trained_chain()
    twins.change(lambda chain: chain.layers[1].double())
    with fails_on_last_rank():
        fail_at("backward", twins.model)
    assert_void_and_recovers(twins)


def test_a_failure_inside_no_sync_concerns_nobody_else():
    twins = trained_chain()
    if world.is_last():
        with pytest.raises(Boom), twins.model.no_sync():
            fail_at("backward", twins.model)
    twins.steps(2)


def test_abort_step_voids_a_step_that_failed_inside_no_sync():
    twins = trained_chain()
    local = twins.model.no_sync() if world.is_last() else contextlib.nullcontext()
    with fails_on_last_rank(), aborting(twins.model), local:
        fail_at("backward", twins.model)
    assert_void_and_recovers(twins)


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("place", PLACES)
def test_abort_step_in_every_handler_voids_the_step_once(place, times):
    twins = trained_chain()
    with fails_on_last_rank(), aborting(twins.model, times):
        fail_at(place, twins.model)
    assert_void_and_recovers(twins)
    assert twins.model.stats()["aborted_rounds"] <= 1


# Around the wrapper no forward marks a new step, so there every handler has to make the call.
@pytest.mark.parametrize("everyone_calls, around", [(False, False), (True, False), (True, True)])
def test_abort_step_works_in_consecutive_steps(everyone_calls, around):
    twins = trained_chain()
    for first in PLACES:
        for second in PLACES:
            for place in (first, second):
                calls = everyone_calls or (world.is_last() and place != "backward")
                with fails_on_last_rank(), aborting(twins.model, times=int(calls)):
                    fail_at(place, twins.module if around else twins.model)
    assert_void_and_recovers(twins)


def test_all_ranks_may_abort_a_step_without_an_error():
    twins = trained_chain()
    for _ in range(2):
        twins.model(batch())
        twins.model.abort_step()
    assert_void_and_recovers(twins)


def test_abort_step_after_a_mismatch_does_nothing():
    twins = trained_chain()
    if world.is_last():
        twins.module.double()
    with contextlib.suppress(bucketred.MismatchError), aborting(twins.model, int(world.is_last())):
        train(twins.model)
    twins.module.float()
    twins.steps(2)


@pytest.mark.ranks(3, exact=True, backend="gloo", transports=("auto", "c10d"), dying=(1,))
@pytest.mark.parametrize("when", ["between_steps", "in_backward"])
def test_a_killed_rank_is_peer_lost_on_the_others(when):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    twins = trained_chain()
    world.gather(None)
    if world.rank() == 1:
        train(twins.model, [0, in_backward(die), 1, 2, 3]) if when == "in_backward" else die()
    for _ in range(2):
        with pytest.raises(bucketred.PeerLost):
            train(twins.model)
    with pytest.raises(bucketred.PeerLost):
        twins.model.reduce()
    with torch.no_grad():
        twins.model(batch())


class Unreadable(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise Boom


def test_a_gradient_whose_class_raises_as_it_is_packed_voids_only_that_step():
    twins = trained_chain()

    def spoil(parameter):
        if world.is_last():
            parameter.grad = torch.Tensor._make_subclass(Unreadable, parameter.grad)

    model = bucketred.DDP(layer := torch.nn.Linear(4, 4, device=world.device()))
    with layer.weight.register_post_accumulate_grad_hook(spoil), fails_on_last_rank():
        model(torch.ones(4, device=world.device())).sum().backward()
    twins.steps(2)
