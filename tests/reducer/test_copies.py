"""Pickling and copying a wrapper."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.hooks import power_sgd
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Boom,
    Chain,
    batch,
    bomb,
    both_ways,
    linear,
    loss_of,
    marked_by_rank,
    marks,
    randn,
    train,
    unruly,
)
from support.oracle import Twins, assert_same_on_all_ranks, chain, gradients, run_together

pytestmark = pytest.mark.ranks(2)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


each_way = pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])


def twins_of(model):
    return Twins(model.module, lambda _: model)


@each_way
@both_ways
def test_a_copy_reduces_by_itself_with_the_options_of_its_original(duplicate, around):
    original = chain(find_unused_parameters=True)
    original.steps(2)
    original.zero_grad()
    twins = twins_of(duplicate(original.model))
    assert type(twins.model) is bucketred.DDP and twins.model.find_unused_parameters
    twins.steps(2, lambda model: unruly(model.module if around else model))
    assert twins.steps(2)["early_launches"] > 0
    assert not any(g is not None for g in gradients(original.module).values())
    original.step()


@pytest.mark.ranks(2, 3, least=2, device="cuda", backend="nccl")
@each_way
def test_one_rank_alone_may_copy_and_evaluate_and_the_original_keeps_its_overlap(duplicate):
    original = chain()
    if world.is_last():
        average = duplicate(original.model)
        x = batch()
        assert torch.equal(average(x), original.module(x))
        with average.no_sync():
            train(average)
    assert original.steps(3)["early_launches"] > 0


def test_a_copy_may_share_its_first_backward_with_its_original():
    pair = [chain()]
    pair.append(twins_of(copy.deepcopy(pair[0].model)))
    for step in range(3):
        run_together(pair, lambda first, second: loss_of(second(first(batch()))).backward(), step)
        for twins in pair:
            twins.check()


@pytest.mark.parametrize("handles", [False, True], ids=["goes on", "calls abort_step"])
def test_a_copys_first_backward_may_fail_on_one_rank(handles):
    twins = twins_of(copy.deepcopy(bucketred.DDP(Chain())))
    try:
        train(twins.model, [0, bomb, 1] if world.is_last() else None)
    except (Boom, bucketred.StepAborted) as error:
        assert isinstance(error, Boom) == world.is_last()
        if handles:
            twins.model.abort_step()
    twins.steps(2)
    assert twins.model.stats()["aborted_rounds"] == 1


def test_copies_that_differ_raise_on_every_rank_until_they_are_mended():
    model = copy.deepcopy(bucketred.DDP(Chain(1)))
    model.module.extra = torch.nn.Parameter(randn(2 + world.rank()))
    for _ in range(2):
        with pytest.raises(bucketred.MismatchError, match="extra"):
            train(model)
    del model.module.extra
    twins_of(model).steps(2)


@each_way
def test_a_copy_goes_on_with_its_own_copy_of_the_comm_hooks_state(duplicate):
    original = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    original.register_comm_hook(power_sgd(), powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        train(original)
    models = [original, duplicate(original)]
    for model in models:
        model.zero_grad()
        torch.manual_seed(world.rank())
        train(model)
    torch.testing.assert_close(*map(gradients, models), rtol=0, atol=0)


def test_on_another_group_it_can_be_copied_but_not_pickled():
    group = dist.new_group()
    model = bucketred.DDP(Chain(), process_group=group)
    with pytest.raises(bucketred.Error, match=r"\.module"):
        pickle.dumps(model)
    twin = copy.deepcopy(model)
    assert twin.process_group is group
    twins_of(twin).step()


def test_a_shallow_copy_shares_the_reducer():
    twins = chain()
    if world.is_last():
        twins.model = copy.copy(twins.model)
    twins.steps(2)


@pytest.mark.ranks(2, backend="gloo")
def test_it_takes_the_pickled_state_of_a_stock_wrapper():
    state = pickle.loads(pickle.dumps(DistributedDataParallel(Chain()).__getstate__()))
    model = object.__new__(bucketred.DDP)
    model.__setstate__(state)
    twins_of(model).steps(2, unruly)


def test_a_pickle_of_a_later_format_is_refused():
    state = bucketred.DDP(Chain()).__getstate__()
    assert state["_bucketred_format"] == 1
    with pytest.raises(bucketred.Error, match="format 2.*Upgrade"):
        object.__new__(bucketred.DDP).__setstate__({**state, "_bucketred_format": 2})


@pytest.mark.ranks(2, least=2)
@each_way
def test_a_parameter_that_is_new_before_a_copys_first_round_takes_rank_zeros_value(duplicate):
    model = duplicate(bucketred.DDP(marked_by_rank(), init_sync=False))
    torch.manual_seed(world.rank())
    model.module.layers[0] = linear()
    with pytest.warns(UserWarning, match="new parameter layers.0"):
        train(model)
    assert_same_on_all_ranks(model.module.layers.state_dict())
    assert marks(model.module)[:2] == [world.rank()] * 2


def test_a_lazy_layer_of_a_copy_takes_its_value_from_the_rank_that_made_it():
    module = Chain(1)
    module.lazy = torch.nn.LazyLinear(WIDTH, device=world.device())
    model = copy.deepcopy(bucketred.DDP(module))
    train(model, [0, *[lambda chain, x: chain.lazy(x)] * world.is_last()])
    assert_same_on_all_ranks(model.state_dict())
    assert 0 < model.module.lazy.weight.abs().max() < 1


class Locked(bucketred.DDP):
    def __getstate__(self):
        return {key: value for key, value in super().__getstate__().items() if key != "lock"}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


@each_way
def test_a_subclass_decides_what_is_copied(duplicate):
    original = Locked(Chain())
    original.lock = threading.Lock()
    model = duplicate(original)
    assert model.lock is not original.lock
    twins_of(model).steps(2)
