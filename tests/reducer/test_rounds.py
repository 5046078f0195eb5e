"""Which backwards are rounds, and how rounds get along with the rest of autograd."""

import pytest
import torch

import bucketred
from support import world
from support.models import (
    SMALL_BUCKETS,
    Chain,
    along,
    batch,
    both_ways,
    called,
    in_backward,
    loss_of,
    reentrant,
    train,
)
from support.oracle import Twins, chain, exact

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


def assert_stays_local(twins, program):
    rounds = twins.model.stats()["rounds"]
    twins.run(program)
    twins.check_local()
    assert twins.model.stats()["rounds"] == rounds


def accumulate(model, *args):
    with model.no_sync():
        train(model, *args)


def local_loss(model, *args):
    with model.no_sync():
        return loss_of(model(batch(), *args))


@pytest.mark.ranks(2, 3)
def test_ranks_may_accumulate_a_different_number_of_times():
    twins = chain()
    for _ in range(3):
        twins.zero_grad()
        for _ in range(2 * world.rank()):
            assert_stays_local(twins, accumulate)
        twins.run()
        twins.check()


def test_a_parameter_that_is_used_only_while_accumulating_is_reduced():
    def program(model):
        accumulate(model, [3] if world.is_last() else [2])
        train(model, [0, 1])

    chain().steps(3, program)


def test_a_backward_inside_no_sync_stays_local_whatever_its_forward_was():
    def program(model):
        loss = loss_of(model(batch()))
        with model.no_sync():
            loss.backward()

    assert_stays_local(chain(), program)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_stays_local_if_all_its_forwards_ran_inside_no_sync(checkpointed):
    route = [reentrant(0, 1)] if checkpointed else None
    assert_stays_local(chain(), lambda model: (local_loss(model, route) * 2).backward())


@pytest.mark.parametrize("local_first", [False, True])
def test_one_forward_outside_no_sync_makes_the_backward_a_round(local_first):
    def program(model):
        losses = [local_loss(model, [0, 1])] if local_first else []
        losses.append(loss_of(model(batch(), [1, 2])))
        losses += [] if local_first else [local_loss(model, [0, 1])]
        sum(losses).backward()

    assert chain().steps(3, program)["rounds"] == 1


def test_a_penalty_on_the_weights_does_not_make_a_local_backward_a_round():
    def program(model):
        loss = local_loss(model)
        (loss + sum(p.square().sum() for p in model.parameters())).backward()

    assert_stays_local(chain(), program)


@both_ways
def test_the_live_graph_of_a_local_forward_does_not_keep_another_backward_local(around):
    def program(model):
        kept = local_loss(model)
        train(model.module if around else model, [reentrant(0, 1)])
        del kept

    assert chain().steps(2, program)["rounds"] == 1


def test_no_sync_nests_and_ends_with_an_exception():
    twins = chain()
    with pytest.raises(KeyError), twins.model.no_sync():
        with twins.model.no_sync():
            pass
        assert_stays_local(twins, train)
        raise KeyError
    twins.step()


def test_reduce_averages_what_no_sync_has_accumulated():
    def program(model):
        accumulate(model, [world.rank() % 4])
        model.reduce()

    chain().steps(3, program)


@pytest.mark.ranks(2, 3)
def test_reduce_stands_in_for_the_backward_of_a_rank_without_a_batch():
    twins = chain()
    for step in range(4):
        is_idle = step % world.size() == world.rank()
        twins.step((lambda model: model.reduce()) if is_idle else train)


def test_reduce_without_any_gradient_leaves_all_none():
    chain().step(lambda model: model.reduce())


def test_reduce_during_backward_is_a_clear_error():
    twins = chain()
    with pytest.raises(bucketred.Error, match="during backward"):
        train(twins.model, [0, in_backward(twins.model.reduce), 1])
    twins.step()


@both_ways
def test_autograd_grad_starts_no_round(around):
    twins = chain()
    twins.steps(2)
    twins.zero_grad()

    def program(model):
        x = batch()
        loss = loss_of((model.module if around else model)(x))
        torch.autograd.grad(loss, [x, *model.parameters()])

    if world.is_last():
        assert_stays_local(twins, program)
    twins.step()


def test_a_backward_for_the_input_alone_starts_no_round():
    def program(model):
        x = batch()
        loss_of(model(x)).backward(inputs=[x])

    twins = chain()
    if world.is_last():
        assert_stays_local(twins, program)
    twins.step()


def test_a_backward_for_some_parameters_reduces_those():
    def program(model):
        chosen = model.module.layers[world.rank() % 3].weight
        loss_of(model(batch())).backward(inputs=[chosen])

    assert chain().steps(3, program)["rounds"] == 1


def test_a_gradient_penalty_is_one_round():
    def program(model):
        x = batch()
        (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
        loss_of(slope).backward()

    assert chain().steps(3, program)["rounds"] == 1


def test_autograd_grad_inside_a_round_does_not_disturb_it():
    def program(model):
        def probe():
            with torch.enable_grad():
                torch.autograd.grad(loss_of(model(batch())), list(model.parameters()))

        train(model, [0, 1, in_backward(probe), 2, 3])

    assert chain().steps(3, program)["rounds"] == 1


@pytest.mark.parametrize("set_to_none", [False, True])
def test_backward_with_create_graph_gets_the_mean(set_to_none):
    twins = chain()
    for step in range(4):
        route = [reentrant(3)] * (step == 3) + [0, 1, 2, 3]
        twins.step(
            lambda model, route=route: loss_of(model(batch(), route)).backward(create_graph=True),
            set_to_none,
        )


@both_ways
def test_tensor_hooks_registered_after_wrapping_change_what_is_averaged(around):
    def scale_gradients(module):
        for parameter in module.parameters():
            parameter.register_hook(lambda gradient: gradient * (2 + world.rank()))

    twins = chain()
    for _ in range(3):
        twins.change(scale_gradients)
        assert twins.steps(2, called(around))["arrivals"] == 8


@both_ways
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_post_accumulate_hooks_see_the_local_gradient_and_may_change_it(around, before_wrapping):
    seen = []

    def halve(parameter):
        seen.append(exact(parameter.grad))
        parameter.grad.mul_(0.5)

    def register(module):
        for parameter in module.parameters():
            parameter.register_post_accumulate_grad_hook(halve)

    module = Chain()
    if before_wrapping:
        register(module)
    twins = Twins(module, bucket_cap_mb=SMALL_BUCKETS)
    register(twins.plain)  # A copy of a parameter has no hooks.
    if not before_wrapping:
        register(module)
    for _ in range(3):
        seen.clear()
        twins.step(called(around))
        assert len(seen) == 16
        for plain, wrapped in zip(seen[:8], seen[8:], strict=True):
            assert wrapped == pytest.approx(plain, rel=1e-4, abs=1e-6)


def test_evaluation_and_dropped_batches_on_one_rank_block_nobody():
    twins = chain()
    for _ in range(2):
        if world.is_last():
            twins.model(batch())
            with torch.no_grad():
                twins.model(batch())
            with torch.inference_mode():
                twins.model(batch())
        twins.step()


def test_an_output_that_is_changed_in_place_still_starts_the_round():
    def program(model):
        output = model(batch(), [reentrant(0, 1), lambda _, x: x.clone()[1:]])
        loss_of(output.mul_(2)).backward()

    assert chain().steps(2, program)["rounds"] == 1


def test_autocast_gets_the_mean():
    def program(model):
        with torch.autocast(world.device().type, torch.bfloat16):
            loss = loss_of(model(batch(), [0, 1, 0, reentrant(1, 2)]))
        loss.backward()

    chain().steps(3, program)


def test_a_compiled_wrapper_gets_the_mean():
    twins = chain()
    compiled = torch.compile(twins.model, backend="aot_eager")
    twins.steps(3, lambda model: along(0, 1, 2)(compiled if model is twins.model else model))
    torch.compiler.reset()
