"""`bucketred.DDP` stands in for torch's wrapper: values, buffers, names, groups and lifetime."""

import collections
import copy
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.models import (
    WIDTH,
    Bag,
    Chain,
    batch,
    linear,
    loss_of,
    marked_by_rank,
    marks,
    randn,
    ranked,
    reentrant,
    train,
)
from support.oracle import Twins, assert_mean, exact, gradients, run_together

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


@pytest.mark.ranks(2, 3)
def test_construction_gives_every_rank_the_values_of_rank_zero():
    assert marks(bucketred.DDP(marked_by_rank()).module) == [0, 0, 0, 0]


def test_init_sync_false_leaves_the_values_alone():
    twins = Twins(marked_by_rank(), init_sync=False)
    assert marks(twins.module) == [world.rank()] * 4
    twins.steps(2)
    assert marks(twins.module)[:2] == [world.rank()] * 2


def test_broadcast_buffers_false_leaves_buffers_alone():
    twins = Twins(marked_by_rank(), broadcast_buffers=False)
    twins.steps(2)
    assert marks(twins.module) == [0, 0, world.rank(), world.rank()]


@pytest.mark.ranks(2, 3)
def test_running_statistics_are_those_of_rank_zero_after_backward():
    twins = Twins(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH, affine=False), linear()))
    twins.module[0].bias.requires_grad_(False)  # The norm cancels its gradient down to noise.
    twins.plain.module[0].bias.requires_grad_(False)
    for _ in range(3):
        twins.step(lambda model: [train(model) for _ in range(2)])
        for ours, plain in zip(twins.module.buffers(), twins.plain.buffers(), strict=True):
            assert exact(ours) == pytest.approx(world.gather(exact(plain))[0])


def test_a_buffer_lands_without_a_version_bump():
    model = bucketred.DDP(marked_by_rank())
    state = model.module.state.fill_(world.rank() + 1)
    version = state._version
    loss = model(batch(), [lambda module, x: x[:, :3] * module.mark * module.state]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert state._version == version and state.tolist() == [1, 1, 1]


def test_buffers_that_are_replaced_or_added_are_synchronised():
    twins = Twins(marked_by_rank())
    for step in range(1, 4):
        twins.module.state = ranked(step) + step
        twins.module.register_buffer(f"flag{step}", ranked() == 0)
        twins.step()
        assert twins.module.state.tolist() == [step] * step
        assert twins.module.get_buffer(f"flag{step}").all()


@pytest.mark.ranks(2, 3, least=2)
def test_non_persistent_and_uneven_buffers_are_left_alone():
    twins = Twins(marked_by_rank())
    twins.module.cache.fill_(world.rank())
    twins.module.state = ranked(2 + world.rank())
    if world.is_last():
        twins.module.register_buffer("only_here", ranked())
    twins.steps(2)
    assert marks(twins.module)[2:] == [world.rank()] * 2


def test_it_passes_for_torchs_wrapper():
    module = marked_by_rank()
    keys = [f"module.{key}" for key in module.state_dict()]
    model = bucketred.DDP(module, find_unused_parameters=True, static_graph=True)
    assert isinstance(model, DistributedDataParallel) and model.module is module
    assert list(model.state_dict()) == keys
    model.load_state_dict(model.state_dict())
    assert not model.eval().module.training and model.train().module.training
    assert "Chain" in repr(model)


def test_it_takes_torchs_calls_for_runtime_statistics():
    model = bucketred.DDP(Chain())
    model._set_ddp_runtime_logging_sample_rate(10)
    model.logger.set_runtime_stats_and_log()


def test_ignored_parameters_and_buffers_stay_local():
    module = marked_by_rank()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["mark", "state"])
    model = bucketred.DDP(module)
    model(batch(), [0, lambda module, x: x.sum() + module.mark.square().sum()]).backward()
    assert marks(module) == [world.rank(), 0, world.rank(), 0]
    assert module.mark.grad.tolist() == [2 * world.rank()] * 3


Pair = collections.namedtuple("Pair", "loss extra")


@dataclasses.dataclass
class Result:
    loss: torch.Tensor


CONTAINERS = {
    "tensor": (lambda x: x, lambda output: output),
    "named_tuple": (lambda x: Pair(x, None), lambda output: output.loss),
    "nested": (lambda x: {"a": [1, "text", (x,)]}, lambda output: output["a"][2][0]),
    "dataclass": (Result, lambda output: output.loss),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_forward_returns_the_modules_own_output_and_finds_the_tensors_in_it(container):
    pack, unpack = CONTAINERS[container]
    twins = Twins(Chain(1))
    made = []

    def finish(_, x):
        made.append(pack(x))
        return made[-1]

    def program(model):
        with model.no_sync():
            output = model(batch(), route=[reentrant(0), finish])
        assert output is made[-1]
        loss_of(unpack(output)).backward()

    twins.run(program)
    twins.check_local()


def test_forward_may_return_a_parameter_itself():
    Twins(Bag(w=randn(3))).steps(2, lambda model: model(lambda bag: bag.w).backward(randn(3)))


@pytest.mark.ranks(3, exact=True)
def test_on_a_subgroup_the_other_ranks_do_nothing():
    group, side = dist.new_group([1, 2]), dist.new_group([1, 2], backend="gloo")
    if world.rank() == 0:
        with pytest.raises(bucketred.Error, match="not a member"):
            bucketred.DDP(Chain(), process_group=group)
        return
    plain = marked_by_rank()
    model = bucketred.DDP(copy.deepcopy(plain), process_group=group)
    assert marks(model.module) == [1, 1, 1, 1]
    x = batch() * world.rank()
    for twin in (plain, model):
        loss_of(twin(x.detach())).backward()
    assert_mean(gradients(model.module), gradients(plain), side)


def test_wrappers_on_different_groups_may_share_a_backward():
    pair = [Twins(Chain(), process_group=group) for group in (None, dist.new_group())]

    def program(*models):
        first, second = models[::-1] if world.is_last() else models
        loss_of(second(first(batch()))).backward()

    for step in range(3):
        run_together(pair, program, step)
        for twins in pair:
            twins.check()


@pytest.mark.ranks(1, exact=True)
def test_one_rank_alone_gets_its_own_gradients():
    twins = Twins(marked_by_rank())
    twins.steps(3)
    twins.model.abort_step()
    twins.step(lambda model: train(model, [reentrant(0), 0]))


def test_a_deleted_wrapper_lets_go_of_its_module():
    twins = Twins(Chain())
    twins.steps(2)
    module = twins.module
    del twins.model
    for twin in (twins.plain.module, module):
        twin.zero_grad()
        torch.manual_seed(world.rank())
        train(twin)
    twins.check_local()
    reference = weakref.ref(module.layers[0].weight)
    del twins, module, twin
    gc.collect()
    assert reference() is None


def test_wrappers_may_be_collected_at_different_times_on_each_rank():
    kept = []
    for _ in range(4):
        twins = Twins(Chain())
        twins.steps(2)
        if world.is_last():
            kept.append(twins)
        del twins
        gc.collect()


def test_a_wrapper_may_go_on_one_rank_while_another_trains():
    staying, leaving = Twins(Chain()), Twins(Chain())
    leaving.step()
    if world.is_last():
        del leaving
    staying.steps(3)


def test_wrapping_a_module_again_retires_the_old_wrapper():
    twins = Twins(Chain())
    twins.steps(2)
    old, twins.model = twins.model, bucketred.DDP(twins.module)
    assert twins.steps(2)["arrivals"] == 8
    with pytest.raises(bucketred.Error, match="wrapped again"):
        old.reduce()


def test_a_replaced_wrapper_works_through_its_successor_and_raises_without_one():
    twins = Twins(Chain())
    newer = bucketred.DDP(twins.module)
    for _ in range(2):
        twins.run()
        twins.check()
        twins.zero_grad()
    if world.is_last():
        with twins.model.no_sync():
            loss = loss_of(twins.model(batch()))
        loss.backward()
    assert newer.stats()["rounds"] == 2
    del newer
    with torch.no_grad():
        twins.model(batch())
    with pytest.raises(bucketred.Error, match="newer wrapper deleted"):
        twins.model(batch())


@pytest.mark.ranks(2, least=2)
def test_a_wrapper_goes_on_if_wrapping_its_module_again_fails():
    twins = Twins(Chain())
    twins.steps(2)
    twins.module.extra = nn.Parameter(randn(1 + world.rank()))
    with pytest.raises(bucketred.MismatchError, match="extra"):
        bucketred.DDP(twins.module)
    del twins.module.extra
    twins.steps(2)


def test_stats_keep_a_bounded_list_of_recent_rounds():
    model = bucketred.DDP(Chain(1))
    for _ in range(70):
        train(model)
    stats = model.stats()
    assert stats["rounds"] == 70 and stats["arrivals"] == 140
    assert 0 < len(stats["recent"]) < 70
    assert stats["recent"][-1]["arrivals"] == 2 and not stats["recent"][-1]["aborted"]
