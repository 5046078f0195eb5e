"""Gradients may live in a bucket, and the user must not be able to tell."""

import io

import numpy as np
import pytest
import torch

from support import world
from support.models import SMALL_BUCKETS, Bag, Chain, along, randn, reentrant, train, weigh_all
from support.oracle import Twins, exact, gradients

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]
either_view_setting = pytest.mark.parametrize("as_view", [False, True])

WAYS_TO_KEEP = {
    "tensor": lambda gradient: gradient,
    "view": lambda gradient: gradient[1:].t(),
    "detach": lambda gradient: gradient.detach(),
    "data": lambda gradient: gradient.data,
    "numpy": lambda gradient: gradient.cpu().numpy(),
    "dlpack": torch.from_dlpack,
}


def chain(as_view=False):
    return Twins(Chain(), bucket_cap_mb=2 * SMALL_BUCKETS, gradient_as_bucket_view=as_view)


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_a_kept_gradient_is_never_overwritten(way):
    twins = chain()
    kept = []
    for step in range(6):
        twins.step(along(1, 2) if step == 3 and world.is_last() else train)
        if step > 0:
            value = WAYS_TO_KEEP[way](twins.module.layers[step % 2].weight.grad)
            kept.append((value, exact(torch.as_tensor(value))))
    twins.step()
    for value, before in kept:
        assert np.array_equal(exact(torch.as_tensor(value)), before)


def test_a_gradient_that_a_hook_has_kept_stays_the_local_one():
    seen = []
    twins = chain()
    twins.module.layers[1].bias.register_hook(lambda grad: seen.append((grad, exact(grad))))
    twins.steps(4)
    assert all(np.array_equal(exact(gradient), before) for gradient, before in seen)


def test_gradients_outlive_the_wrapper():
    twins = chain()
    twins.steps(2)
    before = exact(twins.module.layers[0].weight.grad)
    del twins.model
    Twins(Chain()).steps(2)
    assert np.array_equal(exact(twins.module.layers[0].weight.grad), before)


def test_a_gradient_can_be_detached_in_place():
    twins = chain()
    for _ in range(3):
        twins.step(set_to_none=False)
        for gradient in gradients(twins.module).values():
            assert not gradient._is_view()
            gradient.detach_()


@either_view_setting
def test_accumulation_keeps_the_same_tensor_object(as_view):
    twins = chain(as_view)
    twins.step()
    first = gradients(twins.module)
    for program in [train, train, along(reentrant(3), 0, 1, 2, 3), along(world.rank() % 4)]:
        twins.run(program)
        twins.check()
        twins.step(program, set_to_none=False)
        assert all(now is first[name] for name, now in gradients(twins.module).items())


def test_a_view_of_an_accumulating_gradient_follows_it_across_a_new_plan():
    twins = chain()
    twins.step()
    weight = twins.module.layers[0].weight
    view = weight.grad.view(-1)
    for _ in range(4):
        twins.step(along(3, 2, 1, 0), set_to_none=False)
        assert torch.equal(view, weight.grad.view(-1))


@either_view_setting
def test_gradients_that_the_user_put_in_a_flat_buffer_receive_the_mean_there(as_view):
    twins = chain(as_view)
    parameters = list(twins.module.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes), device=world.device())
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    for program in [train, train, along(reentrant(3), 0, 1, 2, 3), along(world.rank() % 4)]:
        twins.step(program, set_to_none=False)
        assert torch.equal(flat, torch.cat([each.grad.view(-1) for each in parameters]))


@either_view_setting
def test_the_user_may_swap_and_replace_gradients_between_backwards(as_view):
    def shuffle(module):
        first, second, third = (layer.weight for layer in module.layers[:3])
        first.grad, second.grad = second.grad, first.grad
        third.grad = third.grad.t()

    twins = chain(as_view)
    twins.steps(2)
    for _ in range(3):
        twins.change(shuffle)
        twins.run()
        twins.check()


def test_two_parameters_that_receive_one_tensor_get_gradients_of_their_own():
    twins = Twins(Bag(a=randn(6), b=randn(6)))
    for _ in range(3):
        twins.step(lambda model: model(lambda bag: bag.a + bag.b).backward(randn(6)))
        assert twins.module.a.grad.data_ptr() != twins.module.b.grad.data_ptr()


def test_the_tensor_that_is_passed_to_backward_is_not_overwritten():
    twins = Twins(Bag(a=randn(6)))
    passed = []

    def program(model):
        gradient = randn(6)
        passed.append((gradient, exact(gradient)))
        model(lambda bag: bag.a.view(2, 3)).backward(gradient.view(2, 3))

    twins.steps(3, program)
    assert all(np.array_equal(exact(gradient), before) for gradient, before in passed)


@either_view_setting
def test_a_saved_gradient_is_its_own_size(as_view):
    twins = Twins(Bag(small=randn(4), large=randn(50_000)), gradient_as_bucket_view=as_view)
    twins.steps(2, weigh_all)
    file = io.BytesIO()
    torch.save(twins.module.small.grad, file)
    assert file.tell() < 5_000
    file.seek(0)
    assert torch.equal(torch.load(file), twins.module.small.grad)


def test_training_with_clipping_keeps_the_ranks_weights_identical():
    twins = chain()
    optimizer = torch.optim.AdamW(twins.model.parameters(), foreach=True)
    for step in range(5):
        twins.step(along((step + world.rank()) % 4, 0))
        torch.nn.utils.clip_grad_norm_(twins.model.parameters(), 0.1)
        optimizer.step()
        twins.plain.load_state_dict(twins.model.state_dict())
    weights = world.gather([exact(parameter).tobytes() for parameter in twins.module.parameters()])
    assert all(each == weights[0] for each in weights)
