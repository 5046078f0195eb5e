"""A scaled loss that reaches other optimizers, or meets other backwards. The oracle is the same
program on plain modules, with no scale."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from support import world

pytestmark = pytest.mark.ranks(2, least=2)


def layer(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(world.device())


def rows(number):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(number)).to(world.device())


def part(seed, kind, scale=2.0**15):
    module = layer(seed)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    if isinstance(kind, int):
        model, optimizer = bucketred.shard(module, optimizer, kind, initial_loss_scale=scale)
        clip, scale_loss = optimizer.clip_grad_norm_, optimizer.scale_loss
    else:
        model = bucketred.DDP(module) if kind == "ddp" else module
        clip, scale_loss = lambda n: nn.utils.clip_grad_norm_(module.parameters(), n), lambda x: x

    def step():
        clip(0.2)
        optimizer.step()
        optimizer.zero_grad()

    return SimpleNamespace(model=model, optimizer=optimizer, step=step, scale=scale_loss)


def weights(each):
    is_wrapped = isinstance(each.model, bucketred.DDP)
    found = bucketred.full_state_dict(each.model) if is_wrapped else each.model.state_dict()
    return [value.to("cpu", copy=True) for value in found.values()]


def compare(program, *kinds):
    ours = [part(seed, kind, 2.0 ** (15 - 5 * seed)) for seed, kind in enumerate(kinds)]
    plain = [part(seed, "plain") for seed in range(len(kinds))]
    for parts in (ours, plain):
        for number in range(3):
            program(rows(number), *parts)
    torch.testing.assert_close(*([weights(each) for each in parts] for parts in (ours, plain)))


def cost(output):
    return output.sub(1).square().mean()


def hidden(model, x):
    return checkpoint(model, x.requires_grad_(), use_reentrant=True)


def shares_a_loss(x, head, tower):
    head.scale(cost(head.model(tower.model(x)))).backward()
    head.step(), tower.step()


def hides_the_tower_and_steps_it_first(x, head, tower):
    for _ in range(2):
        head.scale(cost(head.model(hidden(lambda y: hidden(tower.model, y), x)))).backward()
    tower.step(), head.step()


def adds_scaled_and_unscaled_losses(x, head, tower):
    shared = head.scale(cost(head.model(tower.model(x))))
    (shared + tower.scale(cost(tower.model(-x))) + cost(head.model(-x))).backward()
    head.step(), tower.step()


def gives_the_tower_a_loss_of_its_own_first(x, head, tower):
    cost(tower.model(-x)).backward()
    shares_a_loss(x, head, tower)


def is_a_gan(x, generator, critic):
    generator.scale(cost(critic.model(generator.model(x)))).backward()
    generator.step()
    critic.optimizer.zero_grad()
    cost(critic.model(x)).backward()
    critic.step()


def goes_on_from_a_detached_output(x, head, tower):
    cut = (output := tower.model(x)).detach().requires_grad_()
    head.scale(cost(head.model(cut))).backward()
    output.backward(cut.grad)
    head.step(), tower.step()


@pytest.mark.also_on_card
@pytest.mark.parametrize("kinds", [(2, 2), (1, 1), (3, 3), (2, "ddp"), (2, "plain")], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        shares_a_loss,
        hides_the_tower_and_steps_it_first,
        adds_scaled_and_unscaled_losses,
        gives_the_tower_a_loss_of_its_own_first,
        is_a_gan,
        goes_on_from_a_detached_output,
    ],
)
def test_two_optimizers_step_as_without_a_scale(program, kinds):
    compare(program, *kinds)


def steps_the_head_and_then_goes_on_in_parts(x, head, tower):
    outputs = [tower.model(chunk) for chunk in x.split(2)]
    cut = torch.cat(outputs).detach().requires_grad_()
    head.scale(cost(head.model(cut))).backward()
    head.step()
    for output, gradient in zip(outputs, cut.grad.split(2), strict=True):
        output.backward(gradient)
    tower.step()


@pytest.mark.parametrize("kind", [2, "ddp", "plain"])
def test_a_gradient_that_outlives_its_step_still_has_its_scale(kind):
    compare(steps_the_head_and_then_goes_on_in_parts, 2, kind)


def has_an_unscaled_loss_on_each_side(x, own):
    cost(own.model(-x)).backward()
    own.scale(cost(hidden(own.model, x))).backward()
    cost(hidden(own.model, 2 * x.detach())).backward()
    own.step()


def caches_gradients(x, own):
    with torch.no_grad():
        cached = own.model(x)
    own.scale(cost(cached.requires_grad_())).backward()
    for chunk, gradient in zip(x.split(2), cached.grad.split(2), strict=True):
        (own.model(chunk) * gradient).sum().backward()
    own.step()


def caches_gradients_of_a_scaled_and_a_plain_loss(x, own):
    with torch.no_grad():
        cached = own.model(x)
    own.scale(cost(cached.requires_grad_())).backward()
    cost(-cached).backward()
    (own.model(x) * cached.grad).sum().backward()
    own.scale(cost(own.model(-x))).backward()
    own.step()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize(
    "program",
    [
        has_an_unscaled_loss_on_each_side,
        caches_gradients,
        caches_gradients_of_a_scaled_and_a_plain_loss,
    ],
)
def test_a_plain_backward_gets_the_scale_unless_it_has_it_already(program, stage):
    compare(program, stage)


def test_a_tensor_that_is_no_parameter_is_unscaled_for_its_optimizer():
    head, shift = part(0, 2), torch.zeros((), device=world.device(), requires_grad=True)
    optimizer = torch.optim.SGD([shift], lr=1)
    for _ in range(2):
        head.scale(cost(head.model(rows(0))) + shift).backward()
        head.step(), optimizer.step(), optimizer.zero_grad()
    assert shift == -2


@pytest.mark.parametrize("kind", [2, "ddp"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_overflow_in_the_other_optimizer_skips_both_and_lowers_the_scale(kind, order):
    parts = head, tower = part(0, 2), part(1, kind)
    before = [weights(each) for each in parts]
    output = tower.model(rows(0))
    output.register_hook(lambda gradient: gradient * (math.inf if world.is_last() else 1))
    head.scale(cost(head.model(output))).backward()
    for each in parts[::order]:
        each.step()
    torch.testing.assert_close([weights(each) for each in parts], before, rtol=0, atol=0)
    assert head.optimizer.step_was_skipped and head.optimizer.loss_scale == 2**14
    compared = [part(seed, "plain") for seed in range(2)]
    shares_a_loss(rows(1), *parts), shares_a_loss(rows(1), *compared)
    torch.testing.assert_close(*([weights(each) for each in both] for both in (parts, compared)))


def test_a_rank_without_a_batch_skips_the_other_optimizers_overflow_too():
    parts = head, tower = part(0, 2), part(1, "ddp")
    shares_a_loss(rows(0), *parts)
    before = [weights(each) for each in parts]
    if world.rank() == 0:
        output = tower.model(rows(1))
        output.register_hook(lambda gradient: gradient * math.inf)
        head.scale(cost(head.model(output))).backward()
    else:
        tower.model.reduce()
    head.step(), tower.step()
    torch.testing.assert_close([weights(each) for each in parts], before, rtol=0, atol=0)


def test_the_overflow_of_a_batch_that_was_dropped_skips_no_step():
    def program(x, head, tower):
        output = tower.model(x)
        output.register_hook(lambda gradient: gradient * math.inf)
        head.scale(cost(head.model(output))).backward()
        head.optimizer.zero_grad(), tower.optimizer.zero_grad()
        shares_a_loss(x, head, tower)

    compare(program, 2, "plain")


def test_a_voided_step_leaves_no_factor_and_no_overflow_for_the_next():
    parts = head, tower = part(0, 2), part(1, "plain")
    output = tower.model(rows(0))
    output.register_hook(lambda gradient: gradient * math.inf)
    head.scale(cost(head.model(output))).backward()
    if world.rank() == 0:
        head.model.abort_step()
    else:
        for parameter in head.model.parameters():
            parameter.grad.div_(4)
        with pytest.raises(bucketred.StepAborted):
            head.step()
    tower.optimizer.zero_grad()
    compared = [part(seed, "plain") for seed in range(2)]
    shares_a_loss(rows(1), *parts), shares_a_loss(rows(1), *compared)
    torch.testing.assert_close(*([weights(each) for each in both] for both in (parts, compared)))


def test_ranks_that_mix_scaled_and_unscaled_gradients_in_the_first_step_are_refused():
    own = part(0, 2)
    before = weights(own)
    if world.rank() == 0:
        cost(own.model(rows(0))).backward()
    own.scale(cost(own.model(rows(1)))).backward()
    with pytest.raises(bucketred.MismatchError, match="only some ranks have also run a backward"):
        own.step()
    torch.testing.assert_close(weights(own), before, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_optimizer_that_never_gets_a_gradient_raises_on_all(stage):
    own = part(0, stage)
    for _ in range(12):  # As a script does to wind its scheduler forward.
        own.optimizer.step()
    with pytest.raises(bucketred.Error, match="nothing is being trained"):
        for _ in range(10):
            cost(own.model.module(rows(0))).backward()
            own.optimizer.zero_grad()
            own.step()


def test_an_optimizer_may_wait_for_its_turn_while_another_trains():
    early, late = part(0, "plain"), part(1, 2)
    start = copy.deepcopy(weights(late))
    for _ in range(12):
        late.model(rows(0))
        cost(early.model(rows(0))).backward()
        late.step(), early.step()
    torch.testing.assert_close(weights(late), start, rtol=0, atol=0)


def test_a_lack_of_memory_inside_the_update_does_not_look_like_a_void_step():
    class Greedy(torch.optim.SGD):
        def step(self, closure=None):
            raise torch.OutOfMemoryError("no room")

    module = layer(0)
    model, optimizer = bucketred.shard(module, Greedy(module.parameters()), 2, elementwise=True)
    cost(model(rows(0))).backward()
    with pytest.raises(bucketred.Error, match="no room.*only some slices") as caught:
        optimizer.step()
    assert not isinstance(caught.value, bucketred.StepAborted)
