"""Parameters may change between steps, and buckets and views follow."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

import bucketred
from support import world
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Bag,
    Chain,
    along,
    batch,
    both_ways,
    called,
    linear,
    loss_of,
    randn,
    train,
    weigh_all,
)
from support.oracle import (
    Twins,
    assert_mean,
    assert_same_on_all_ranks,
    chain,
    exact,
    gradients,
    new_parameter_warnings,
)

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


def trained_chain():
    twins = chain()
    twins.steps(3)
    twins.zero_grad()
    return twins


@pytest.mark.parametrize("as_view", [False, True])
def test_a_parameter_may_grow_shrink_and_be_reshaped(as_view):
    twins = Twins(Bag(a=randn(5), b=randn(3, 4), c=randn(7)), gradient_as_bucket_view=as_view)
    for shape in [(9, 4), (2, 4), (4, 2), (0, 4), (), (3, 4)]:
        twins.steps(2, weigh_all)
        twins.zero_grad()
        twins.change(lambda bag, shape=shape: setattr(bag.b, "data", randn(*shape)))
    twins.steps(2, weigh_all)


@both_ways
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_layer_may_be_cast(around, set_to_none):
    twins = trained_chain()
    for dtype in [torch.float64, torch.bfloat16, torch.float32]:
        twins.change(lambda chain, dtype=dtype: chain.layers[1].to(dtype))
        for _ in range(2):
            twins.step(called(around), set_to_none)


def test_a_cast_works_while_the_last_loss_is_still_alive():
    losses = []

    def program(model):
        losses.append(loss_of(model(batch())))
        losses[-1].backward()

    twins = trained_chain()
    twins.step(program)
    twins.change(lambda chain: chain.double())
    twins.steps(2, program)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("changed_rank", [0, 1])
def test_strides_may_differ_between_ranks_and_each_keeps_its_own(changed_rank):
    twins = Twins(Bag(kernel=randn(4, 3, 2, 5), other=randn(3)))
    twins.steps(2, weigh_all)
    if world.rank() == changed_rank:
        twins.change(lambda bag: bag.to(memory_format=torch.channels_last))
    for set_to_none in [False, True, True]:
        twins.step(weigh_all, set_to_none)
        assert twins.module.kernel.grad.stride() == twins.module.kernel.stride()


@both_ways
def test_parameters_may_be_frozen_and_unfrozen(around):
    module = Chain()
    module.layers[0].requires_grad_(False)
    twins = Twins(module, bucket_cap_mb=SMALL_BUCKETS)
    for trainable in [{1, 2, 3}, {0}, {3}, {0, 1, 2, 3}, {world.rank() % 4}]:
        for twin in (twins.plain, twins.model):
            for number, layer in enumerate(twin.module.layers):
                layer.requires_grad_(number in trainable)
        twins.steps(3, called(around))


@both_ways
def test_layers_may_be_added_replaced_and_removed_without_a_warning(around):
    twins = trained_chain()
    changes = [
        lambda chain: chain.layers.append(linear()),
        lambda chain: chain.layers.__setitem__(1, linear()),
        lambda chain: chain.layers.__delitem__(0),
        lambda chain: setattr(chain.layers[2], "bias", None),
        lambda chain: setattr(chain.layers[2], "bias", nn.Parameter(randn(WIDTH))),
        lambda chain: chain.load_state_dict(copy.deepcopy(chain.state_dict()), assign=True),
        lambda chain: nn.utils.parametrizations.weight_norm(chain.layers[0]),
    ]
    with new_parameter_warnings() as warnings:
        for change in changes:
            twins.change(change)
            twins.steps(2, called(around))
    assert not warnings


@pytest.mark.ranks(2, 3, least=2)
def test_a_new_parameter_that_differs_takes_rank_zeros_value_with_a_warning_on_every_rank():
    twins = trained_chain()
    twins.change(lambda chain: chain.layers.append(linear(bias=False)), seed=int(world.is_last()))
    weight = twins.module.layers[4].weight
    first = world.gather(exact(weight))[0]
    with new_parameter_warnings() as warnings:
        twins.step()
    assert (exact(weight) == first).all()
    assert len(warnings) == 1 and "layers.4.weight" in warnings[0]
    twins.plain.load_state_dict(twins.model.state_dict())
    with new_parameter_warnings() as warnings:
        twins.step()
    assert not warnings


def test_a_new_parameter_does_not_make_old_ones_take_rank_zeros_value():
    twins = trained_chain()
    twins.change(lambda chain: chain.layers[0].bias.data.fill_(world.rank()))
    twins.change(lambda chain: chain.layers.append(linear()))
    twins.step()
    assert (twins.module.layers[0].bias == world.rank()).all()


def test_a_removed_layer_no_longer_starts_rounds():
    twins = trained_chain()
    removed = twins.module.layers[3]
    twins.change(lambda chain: chain.layers.__delitem__(3))
    twins.step()
    if world.is_last():
        train(removed)
    twins.step()


def test_a_parameter_may_be_added_between_accumulating_backwards():
    def program(model):
        with model.no_sync():
            train(model)
        model.module.layers.append(linear())
        model.module.layers[-1].load_state_dict(model.module.layers[0].state_dict())
        train(model)

    trained_chain().steps(2, program)


@both_ways
def test_adapters_may_be_added_to_a_frozen_base(around):
    def add_adapters(chain):
        for number in (0, 2):
            chain.layers[number] = nn.Sequential(chain.layers[number], linear())

    twins = Twins(Chain().requires_grad_(False))
    twins.change(add_adapters)
    twins.steps(3, called(around))
    assert twins.module.layers[0][1].weight.grad is not None


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("made_on", ["all", "first", "last"])
def test_a_lazy_layer_is_made_by_whichever_rank_runs_it(made_on):
    module = Chain(2)
    module.layers.append(nn.LazyLinear(WIDTH, device=world.device()))
    model = bucketred.DDP(module)
    train(model, [0, 1])
    model.zero_grad()

    runs_it = {"all": True, "first": world.rank() == 0, "last": world.is_last()}[made_on]
    route = [0, 1, 2] if runs_it else [0, 1]
    x = batch() + world.rank()
    with new_parameter_warnings() as warnings:
        loss_of(model(x, route)).backward()
    assert not warnings
    assert_same_on_all_ranks(module.state_dict())

    plain = Chain(3)
    plain.load_state_dict(module.state_dict())
    loss_of(plain(x, route)).backward()
    assert_mean(gradients(module), gradients(plain))
    for twin in (plain, model):
        twin.zero_grad()
        loss_of(twin(x)).backward()
    assert_mean(gradients(module), gradients(plain))
    assert_same_on_all_ranks(module.state_dict())


def test_tensors_that_functional_call_swaps_in_are_not_new_parameters():
    def program(model):
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        loss_of(functional_call(model, doubled, (batch(),))).backward()

    twins = trained_chain()
    for _ in range(2):
        assert twins.step(program if world.is_last() else train)["plans"] == 0


def test_weights_may_be_tied_and_untied_after_wrapping():
    twins = trained_chain()
    twins.change(lambda chain: setattr(chain.layers[3], "weight", chain.layers[0].weight))
    twins.steps(2)
    twins.step(along(3 if world.is_last() else 0))
    twins.change(lambda chain: setattr(chain.layers[0], "weight", linear().weight))
    twins.steps(2)
