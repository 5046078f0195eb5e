"""Sharded training gives the weights of unsharded training, step for step."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn, optim

import bucketred
from support import world
from support.models import (
    Bag,
    Boom,
    Chain,
    along,
    batch,
    bomb,
    linear,
    loss_of,
    randn,
    reentrant,
    train,
    unruly,
    weigh_all,
)
from support.oracle import Twins, assert_same_on_all_ranks, run_together
from support.sharded import (
    ShardedTwins,
    adamw,
    assert_unchanged,
    assorted,
    both_stages,
    sgd,
    sharded_chain,
    weights_of,
)

pytestmark = pytest.mark.also_on_card

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1),
    "SGD fused": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, fused=True),
    "SGD foreach": functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, foreach=True),
    "Adam": functools.partial(optim.Adam, eps=1e-4, weight_decay=0.1, amsgrad=True, maximize=True),
    "AdamW": adamw,
    "AdamW fused": functools.partial(adamw, fused=True),
    "AdamW foreach": functools.partial(adamw, foreach=True),
    "AdamW loop": functools.partial(adamw, foreach=False),
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.3),
    "Adadelta": optim.Adadelta,
    "Adamax": functools.partial(optim.Adamax, eps=1e-4),
    "ASGD": optim.ASGD,
    "NAdam": functools.partial(optim.NAdam, eps=1e-4),
    "RAdam": optim.RAdam,
    "RMSprop": functools.partial(optim.RMSprop, eps=1e-3, centered=True, momentum=0.5),
    "Rprop": optim.Rprop,
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_elementwise_optimizer_of_torchs_gives_its_own_update(name):
    ShardedTwins(assorted(), 2, OPTIMIZERS[name]).steps(3, weigh_all)


@pytest.mark.ranks(1, 2, 3, transports=("auto", "c10d"))
@both_stages
def test_a_parameter_that_spans_many_buckets_is_reduced_and_gathered_in_place(stage):
    twins = ShardedTwins(Bag(large=randn(701, 301), small=randn(5)), stage, adamw)
    addresses = [each.data_ptr() for each in twins.module.parameters()]
    twins.steps(2, weigh_all)
    assert addresses == [each.data_ptr() for each in twins.module.parameters()]
    assert twins.model.stats()["buckets"] > 10


@pytest.mark.ranks(3, transports=("auto", "c10d"))
@pytest.mark.parametrize("reduce_dtype", [None, torch.float64], ids=["as is", "cast"])
def test_long_and_short_slices_share_a_bucket_also_if_missing_or_accumulated(reduce_dtype):
    """Over Gloo, the long ones travel from where they lie."""
    module = Bag(a=randn(9), long=randn(500, 401), b=randn(700), turned=randn(401, 500).t())

    def program(model):
        model(lambda bag: (bag.long.sum(0) * randn(401)).sum() + bag.b.sum()).backward()
        if not world.is_last():
            model(
                lambda bag: sum((p * torch.randn_like(p)).sum() for p in bag.parameters())
            ).backward()

    ShardedTwins(module, 2, bucket_cap_mb=8, reduce_dtype=reduce_dtype).steps(2, program)


@pytest.mark.ranks(2, 3)
@both_stages
def test_each_rank_holds_its_share_of_the_state_and_all_together_hold_it_once(stage):
    twins = ShardedTwins(assorted(), stage, adamw)
    twins.steps(2, weigh_all)
    for name in ("wide", "pair", "small", "scalar"):
        expected = twins.oracle.optimizer.state[twins.plain.module.get_parameter(name)]
        torch.testing.assert_close(twins.whole(name, "exp_avg"), expected["exp_avg"].cpu())
    mine = twins.optimizer.state[twins.module.wide]["exp_avg"]
    assert mine.untyped_storage().nbytes() <= 4 * (67 * 45 / world.size() + 16)
    assert not twins.original.state


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"))
@both_stages
@pytest.mark.parametrize("set_to_none", [True, False])
def test_several_arrivals_and_missing_gradients(stage, set_to_none):
    twins = sharded_chain(stage)
    twins.steps(2, unruly, set_to_none)
    twins.steps(1, along(world.rank(), 3), set_to_none)
    twins.steps(2, along(1), set_to_none)


@pytest.mark.ranks(2, 3)
@both_stages
def test_a_parameter_that_no_rank_used_keeps_its_value_its_moments_and_its_step_count(stage):
    twins, name = sharded_chain(stage, adamw), "layers.1.weight"
    twins.steps(2, along(0, 1))
    before = twins.module.get_parameter(name).clone(), twins.whole(name, "exp_avg")
    twins.steps(3, along(0))
    assert torch.equal(twins.module.get_parameter(name), before[0])
    assert torch.equal(twins.whole(name, "exp_avg"), before[1])
    assert twins.whole(name, "step") == 2 and twins.whole("layers.2.weight", "step") is None
    twins.steps(2, along(0, 1, 2))


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"))
@both_stages
@pytest.mark.parametrize("local", ["none", "all but the last", "all"])
def test_ranks_may_accumulate_different_numbers_of_batches(stage, local):
    def program(model):
        for left in reversed(range(2 * world.rank() + 1)):
            model.require_backward_grad_sync = local == "none" or (local != "all" and left == 0)
            train(model, [left % 4, 3])

    sharded_chain(stage).steps(2, program)


@pytest.mark.ranks(2, least=2)
def test_no_sync_sends_nothing_at_stage_1_and_leaves_no_whole_gradient_at_stage_2():
    for stage, rounds in [(1, 0), (2, 1)]:
        twins = sharded_chain(stage)
        with twins.model.no_sync():
            train(twins.model)
        assert twins.model.stats()["rounds"] == rounds
        is_whole = [type(each.grad) is torch.Tensor for each in twins.module.parameters()]
        assert is_whole == [stage == 1] * 8


@pytest.mark.ranks(2, 3, least=2)
@both_stages
def test_a_rank_without_a_batch_may_go_straight_to_the_step(stage):
    sharded_chain(stage).steps(2, lambda model: None if world.is_last() else train(model))


@pytest.mark.ranks(2)
@both_stages
def test_gradients_that_are_not_cleared_go_on_accumulating_past_a_step(stage):
    twins = sharded_chain(stage)
    for route in ([0, 1], [1, 2], [3]):
        twins.run(along(*route))
        twins.update()


@pytest.mark.ranks(2)
@both_stages
def test_every_way_of_clearing_a_gradient_clears_its_slices(stage):
    def program(model):
        for clear in (model.zero_grad, model.module.zero_grad, lambda: model.zero_grad(False)):
            train(model)
            clear()
        train(model, [0, 1, 2])
        model.module.layers[0].weight.grad = None
        model.module.layers[1].weight.grad.data.zero_()
        model.module.layers[2].weight.grad = randn(8, 8)

    sharded_chain(stage).steps(2, program)


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"), least=2)
@both_stages
@pytest.mark.parametrize("where", ["backward", "before backward", "after backward"])
def test_an_aborted_step_leaves_no_trace_and_the_next_is_right(stage, where):
    twins = sharded_chain(stage, adamw)
    twins.steps(1)
    before, is_failing = weights_of(twins.module), world.is_last()
    with pytest.raises(Boom if is_failing else bucketred.StepAborted):
        try:
            with twins.model.no_sync():
                train(twins.model)
            if is_failing and where == "before backward":
                raise Boom
            train(twins.model, [0, 1, *([bomb] if is_failing and where == "backward" else []), 2])
            if is_failing:
                raise Boom
            twins.optimizer.step()
        except (Boom, bucketred.StepAborted):
            twins.model.abort_step()
            raise
    twins.optimizer.step()
    assert_unchanged(twins.module, before)
    twins.steps(2)


@pytest.mark.ranks(2, 3)
@both_stages
def test_groups_and_frozen_parameters_are_kept_and_may_change_in_the_run(stage):
    def in_two_groups(parameters):
        return adamw([{"params": parameters[:2], "lr": 0.03}, {"params": parameters[2:6]}])

    module = Chain()
    module.layers[1].requires_grad_(False)
    twins = ShardedTwins(module, stage, in_two_groups)
    twins.steps(2)
    assert twins.whole("layers.1.weight", "step") is None
    twins.change(lambda module, _: module.layers[1].requires_grad_(True))
    twins.steps(2)

    def add_groups(module, optimizer):
        module.zero_grad()
        module.layers.append(nn.Sequential(linear(8, 300), linear(300, 8)))
        optimizer.add_param_group({"params": module.layers[3].parameters(), "weight_decay": 0})
        optimizer.add_param_group({"params": module.layers[4].parameters(), "lr": 0.02})

    twins.change(add_groups)
    twins.steps(2)
    twins.change(lambda module, _: module.layers[0].requires_grad_(False))
    twins.steps(2)
    assert [twins.whole(f"layers.{n}.weight", "step") for n in (0, 1, 3)] == [6, 6, 4]


@pytest.mark.ranks(2)
@both_stages
def test_a_layer_may_be_replaced_by_one_of_the_same_names_and_shapes(stage):
    def replace(module, optimizer):
        module.layers[1] = linear()
        optimizer.add_param_group({"params": module.layers[1].parameters()})

    twins = sharded_chain(stage)
    twins.steps(1)
    twins.change(replace)
    twins.steps(2)


@pytest.mark.ranks(2)
def test_a_parameter_may_be_resized_until_its_first_step():
    def resize(module, _):
        module.wide.data = randn(90, 45)

    twins = ShardedTwins(assorted(), 2, adamw)
    twins.change(resize)
    twins.steps(2, weigh_all)


@pytest.mark.ranks(2)
def test_fused_sgd_takes_a_parameter_that_is_first_used_later():
    def fused_for_ours(parameters, made=[]):  # noqa: B006
        made.append(None)  # Torch's own fused step raises here.
        return optim.SGD(parameters, lr=0.1, momentum=0.9, fused=len(made) % 2 == 0)

    twins = sharded_chain(2, fused_for_ours)
    twins.steps(1, along(0))
    twins.steps(2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_scheduler_works_whether_it_was_made_before_or_after_sharding(made):
    schedulers = []

    def scheduled(optimizer):
        schedulers.append(optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5))
        return optimizer

    twins = sharded_chain(2, (lambda ps: scheduled(adamw(ps))) if made == "before" else adamw)
    if made == "after":
        scheduled(twins.oracle.optimizer), scheduled(twins.optimizer)
    assert isinstance(twins.optimizer, optim.Optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(4):
            twins.steps(1)
            for scheduler in schedulers:
                scheduler.step()
    assert twins.optimizer.param_groups[0]["lr"] < 0.01


@pytest.mark.ranks(2)
def test_step_hooks_run_once_a_step_and_a_closure_is_called():
    module, calls = Bag(a=randn(300, 300), b=randn(300, 300), c=randn(300, 300)), []
    original = sgd(module.parameters())
    original.register_step_pre_hook(lambda *_: calls.append("before"))
    model, optimizer = bucketred.shard(module, original, 1, bucket_cap_mb=0)
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    before = weights_of(module)
    with torch.no_grad():
        assert optimizer.step(lambda: weigh_all(model) or "loss") == "loss"
    assert calls == ["before", "after"] and not torch.equal(module.a, before["a"])


@pytest.mark.ranks(2, 3)
def test_an_optimizer_that_has_stepped_already_goes_on_from_its_state():
    def stepped(parameters):
        optimizer = adamw(parameters)
        for parameter in parameters:
            parameter.grad = parameter.detach().cos()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    ShardedTwins(assorted(), 1, stepped).steps(2, weigh_all)


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"))
@both_stages
def test_tied_sparse_complex_double_and_channels_last_parameters_train_together(stage):
    module = Bag(wave=randn(40, 40, dtype=torch.complex64), fine=randn(900, dtype=torch.float64))
    module.table, module.head = nn.Embedding(200, 8, sparse=True), nn.Linear(8, 200)
    module.twin = nn.Linear(8, 200)
    module.twin.weight = module.head.weight
    module.conv = nn.Conv2d(8, 16, 3)
    if world.is_last():
        module.conv.to(memory_format=torch.channels_last)

    def loss(bag):
        x = bag.table(torch.randint(200, (5,), device=world.device()))
        parts = bag.head(x) + bag.twin(x), bag.conv(randn(2, 8, 4, 4)), bag.wave, bag.fine
        return sum(loss_of(part * torch.randn_like(part)) for part in parts)

    ShardedTwins(module, stage, adamw).steps(3, lambda model: model(loss).backward())
    assert module.conv.weight.is_contiguous() != world.is_last()


@pytest.mark.ranks(1, 2)
def test_a_graph_from_before_the_step_is_refused_as_after_any_optimizer():
    twins = sharded_chain(1)
    loss = loss_of(twins.model(batch()))
    loss.backward(retain_graph=True)
    twins.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2, least=2)
@both_stages
@pytest.mark.parametrize("is_final", [True, False], ids=["final", "only local"])
def test_buffers_follow_rank_0(stage, is_final):
    module = Chain(1)
    module.layers.append(nn.BatchNorm1d(8))
    twins = ShardedTwins(module, stage)
    twins.model.require_backward_grad_sync = is_final
    twins.steps(2)
    assert_same_on_all_ranks(dict(module.named_buffers()))


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"))
@both_stages
def test_a_sharded_model_and_an_unsharded_one_share_a_backward(stage):
    sharded, whole = sharded_chain(stage), Twins(Chain(), bucket_cap_mb=0)

    def program(first, second):
        with first.no_sync(), second.no_sync():
            for _ in range(world.rank()):
                train(lambda x: second(first(x)))
        train(lambda x: second(first(x, [0, reentrant(1), 2])))

    for step in range(3):
        run_together([sharded, whole], program, step)
        whole.check()
        sharded.update()
        sharded.zero_grad(), whole.zero_grad()


@pytest.mark.ranks(2)
def test_a_copy_of_a_sharded_model_is_an_ordinary_wrapper():
    twins = sharded_chain(2)
    twins.run()
    twin = copy.deepcopy(twins.model)
    twins.update()
    train(twin)
    assert_same_on_all_ranks({name: each.grad for name, each in twin.named_parameters()})
