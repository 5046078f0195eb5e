"""A gradient may arrive any number of times, or never, and the plan follows its habits."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import world
from support.models import (
    LAYER_BYTES,
    along,
    batch,
    both_ways,
    loss_of,
    recomputed,
    reentrant,
    train,
)
from support.oracle import chain

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.also_on_card]


def test_buckets_leave_during_backward_and_each_is_sent_once():
    twins = chain(6)
    counts = twins.steps(3)
    stats = twins.model.stats()
    assert counts["early_launches"] >= stats["buckets"] - 1 > 0
    assert counts["bytes_sent"] == stats["bucket_bytes"]
    assert (counts["rounds"], counts["arrivals"], counts["repeated_arrivals"]) == (1, 12, 0)


def test_overlap_false_keeps_every_bucket_to_the_end():
    twins = chain(overlap=False)
    assert twins.steps(3)["early_launches"] == 0


def test_several_arrivals_in_a_steady_state_send_no_byte_twice():
    twins = chain(6)
    visits = 2 + world.rank()
    counts = twins.steps(6, along(0, 1, *[reentrant(2, 3)] * visits, 4, 5))
    assert counts["repeated_arrivals"] == 4 * (visits - 1)
    assert counts["early_launches"] > 0
    assert twins.model.stats()["bytes_resent"] == 0


def test_a_surprise_arrival_on_one_rank_is_settled_and_counted():
    twins = chain(6)
    twins.steps(3)
    counts = twins.step(along(reentrant(5), *range(6)) if world.is_last() else train)
    assert counts["late_gradients"] == (2 if world.is_last() else 0)
    assert counts["bytes_resent"] >= LAYER_BYTES
    assert twins.step()["bytes_resent"] == 0


def test_a_count_of_arrivals_that_keeps_changing_soon_stops_costing_bytes():
    twins = chain(6)
    resent = [
        twins.step(along(*[reentrant(5)] * ((step + world.rank()) % 3), *range(6)))["bytes_resent"]
        for step in range(24)
    ]
    assert not any(resent[12:])


def test_layers_may_run_in_another_order_on_each_rank_and_step():
    twins = chain(6)
    twins.steps(6, lambda model: train(model, torch.randperm(6).tolist()))


def test_both_kinds_of_checkpoint_may_nest_in_each_other():
    twins = chain(6)
    twins.steps(4, along(recomputed(0, reentrant(1, 0)), 2, reentrant(recomputed(1, 3), 2)))


@both_ways
def test_a_model_that_is_wholly_inside_checkpoints_takes_one_round(around):
    program = along(reentrant(0, 1), reentrant(2), reentrant(0, 3))
    twins = chain(4)
    for _ in range(3):
        assert twins.step(lambda model: program(model.module if around else model))["rounds"] == 1


def test_the_wrapper_itself_may_be_called_inside_checkpoints():
    def program(model):
        x = batch()
        for _ in range(1 + world.rank()):
            x = checkpoint(model, x, use_reentrant=True)
        loss_of(x).backward()

    twins = chain(6)
    for _ in range(3):
        assert twins.step(program)["rounds"] == 1


@pytest.mark.parametrize(("depth", "around"), [(70, False), (40, True), (70, True)])
def test_deeply_nested_checkpoints_take_one_round(depth, around):
    stop = reentrant(0, 1)
    for _ in range(depth - 1):
        stop = reentrant(stop)
    twins = chain(2)
    for _ in range(2):
        counts = twins.step(lambda model: train(model.module if around else model, [stop]))
        assert counts["rounds"] == 1


@pytest.mark.parametrize("depth", [61, 62, 125])
@pytest.mark.parametrize("first_is_inside", [False, True])
def test_a_backward_that_the_engine_moves_to_another_thread_is_one_round(depth, first_is_inside):
    def nested(function, inputs, levels):
        if not levels:
            return function(inputs)
        return checkpoint(lambda x: nested(function, x, levels - 1), inputs, use_reentrant=True)

    def program(model):
        hidden = nested(model, batch().requires_grad_(), int(first_is_inside))
        loss_of(nested(model, hidden, 2 if world.rank() else depth)).backward()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        assert chain(2).steps(2, program)["rounds"] == 1
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.ranks(2, device="cuda")
@both_ways
def test_checkpoints_on_the_host_around_work_on_a_card_take_one_round(around):
    def program(model):
        def on_card(x):
            return (model.module if around else model)(x.to(world.device())).cpu()

        def ends_on_card(x):
            return on_card(x.detach())

        hidden = checkpoint(on_card, batch().detach().cpu().requires_grad_(), use_reentrant=True)
        first, second = (checkpoint(ends_on_card, hidden, use_reentrant=True) for _ in range(2))
        loss_of(hidden + first * second).backward()

    assert chain(2).steps(3, program)["rounds"] == 1


def test_two_backwards_of_one_forward_are_two_rounds():
    def program(model):
        output = model(batch())
        loss_of(output).backward(retain_graph=True)
        output.sum().backward()

    assert chain(6).steps(3, program)["rounds"] == 2


def test_several_forwards_in_one_backward_are_one_round():
    def program(model):
        sum(loss_of(model(batch(), [layer])) for layer in range(2 + world.rank())).backward()

    assert chain(12).steps(3, program)["rounds"] == 1


def test_a_rank_without_a_gradient_counts_as_zero():
    twins = chain(world.size())
    counts = twins.steps(3, along(world.rank()))
    assert counts["missing_gradients"] == 2 * (world.size() - 1)


def test_a_gradient_that_no_rank_has_stays_none_and_the_optimizer_skips_it():
    twins = chain(3)
    optimizer = torch.optim.SGD(twins.model.parameters(), lr=0.1, weight_decay=0.5, momentum=0.9)
    twins.step()
    counts = twins.step(along(0, 2))
    idle = twins.module.layers[1].weight
    before = idle.detach().clone()
    optimizer.step()
    assert idle.grad is None and torch.equal(idle, before)
    assert counts["unused_gradients"] == 2


def test_an_output_that_the_loss_leaves_out_gives_no_gradient():
    def program(model):
        outputs = [model(batch(), [layer]) for layer in range(3)]
        loss_of(outputs[world.rank() % 2]).backward()

    twins = chain(3)
    twins.steps(3, program)
    assert twins.module.layers[2].weight.grad is None


def test_a_backward_that_reaches_no_parameter_on_one_rank_still_takes_part():
    twins = chain(6)
    twins.steps(3, along(lambda _, x: 2 * x) if world.is_last() else train)


def test_a_function_that_returns_no_gradient_for_a_parameter_leaves_it_none():
    class Ignore(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    twins = chain(2)
    twins.steps(3, along(0, lambda chain, x: Ignore.apply(x, chain.layers[1].weight)))
    assert twins.module.layers[1].weight.grad is None


def test_idle_parameters_stop_costing_bytes_and_can_wake():
    twins = chain(6)
    busy = twins.steps(2)["bytes_sent"]
    assert twins.steps(16, along(0, 1))["bytes_sent"] <= busy / 2
    twins.step(train if world.is_last() else along(0, 1))
    assert twins.steps(12)["early_launches"] > 3


@pytest.mark.parametrize("period", [2, 12])
def test_the_plan_does_not_flap_when_a_branch_comes_and_goes(period):
    twins = chain(4)
    for step in range(8 * period if period > 2 else 40):
        twins.zero_grad()
        train(twins.model, [0, 1, 2, 3] if step % period == 0 else [0, 1])
        if step == (4 * period if period > 2 else 10):
            settled = twins.model.stats()["plans"]
    assert twins.model.stats()["plans"] == settled
    twins.step()


def test_the_plan_follows_the_order_of_arrival_and_not_of_registration():
    twins = chain(6)
    counts = twins.steps(4, along(5, 4, 3, 2, 1, 0))
    assert counts["plans"] == 0 and counts["early_launches"] > 3
    assert twins.model.stats()["plans"] == 2
