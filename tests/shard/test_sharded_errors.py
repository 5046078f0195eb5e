"""What sharding refuses: on every rank, with the fix, and with nothing lost."""

import copy
import functools
import io
import os
import pickle
import signal

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import bucketred
from support import world
from support.models import Boom, Chain, in_backward, linear, randn, train, weigh_all
from support.oracle import assert_same_on_all_ranks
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


class SignDescent(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    total = self.state[parameter].get("total", 0) + parameter.grad
                    self.state[parameter] = {"total": total}
                    parameter.sub_(total.tanh(), alpha=group["lr"])


class Normalised(optim.SGD):
    @functools.wraps(optim.SGD.step)
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class Prodigy(SignDescent):
    pass


class Wrapping(SignDescent):
    def __init__(self, parameters):
        self.inner = sgd(parameters)
        super().__init__(self.inner.param_groups)


class Combining(SignDescent):
    def __init__(self, parameters):
        self.parts = [sgd(parameters)]
        super().__init__(self.parts[0].param_groups)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "kind, vouch, words",
    [
        (optim.LBFGS, "per_tensor", "couples tensors.*bucketred.DDP"),
        (Prodigy, "elementwise", "couples tensors.*bucketred.DDP"),
        (optim.SparseAdam, "per_tensor", "needs sparse gradients"),
        (Wrapping, "per_tensor", "wraps another optimizer"),
        (Combining, "elementwise", "wraps another optimizer"),
        (SignDescent, None, "needs whole tensors.*per_tensor=True.*bucketred.DDP"),
        (Normalised, None, "needs whole tensors.*per_tensor=True.*bucketred.DDP"),
    ],
)
def test_an_optimizer_that_may_get_another_update_is_refused_and_left_as_it_was(kind, vouch, words):
    module = linear(bias=False)
    optimizer = kind(module.parameters())
    with pytest.raises(bucketred.Error, match=f"{kind.__name__} {words}"):
        bucketred.shard(module, optimizer, 1, **{vouch: True} if vouch else {})
    train(module)
    assert type(module.weight.grad) is torch.Tensor and "step" not in vars(optimizer)


@pytest.mark.ranks(2)
def test_an_optimizer_of_the_users_is_taken_on_their_word():
    ShardedTwins(assorted(), 2, SignDescent, elementwise=True).steps(3, weigh_all)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    "options, words",
    [
        ({"stage": 0}, "stage is 0"),
        ({"stage": 2}, "stage is 1 on rank"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"dtype": torch.bfloat16}, "dtype is None on rank"),
        ({"initial_loss_scale": -1}, "initial_loss_scale is -1"),
        ({"offload": True}, "no argument 'offload'"),
        ({"bucket_cap_mb": -1}, "bucket_cap_mb is -1"),
        ({"optimizer": optim.SGD}, "Pass a torch.optim.Optimizer"),
    ],
)
def test_a_bad_argument_on_one_rank_is_named_on_all(options, words):
    module = Chain()
    arguments = {"optimizer": sgd(module.parameters()), "stage": 1}
    with pytest.raises((bucketred.Error, TypeError, ValueError), match=words):
        bucketred.shard(module, **arguments | (options if world.is_last() else {}))
    model, optimizer = bucketred.shard(module, **arguments)
    train(model)
    optimizer.step()


@pytest.mark.ranks(2)
def test_modules_and_optimizers_that_do_not_belong_together_are_refused():
    def refused(module, optimizer, words):
        with pytest.raises((bucketred.Error, ValueError), match=words):
            bucketred.shard(module, optimizer, 1)

    module, lazy = Chain(), nn.LazyLinear(3)
    refused(module, sgd(Chain().parameters()), "not in the module")
    refused(bucketred.DDP(module), sgd(module.parameters()), "wrapped already")
    refused(lazy, sgd(lazy.parameters()), "no shape yet")
    refused(module, adamw(module.parameters(), differentiable=True), "differentiable")
    bucketred.DDP._set_params_and_buffers_to_ignore_for_model(module, ["layers.0.bias"])
    refused(module, sgd(module.parameters()), "layers.0.bias is not the same on all ranks")
    aliased = Chain()
    aliased.layers[1].weight.data = aliased.layers[0].weight.data
    refused(aliased, sgd(aliased.parameters()), "layers.0.weight and layers.1.weight are two")
    pair = linear()
    refused(pair, [sgd(pair.parameters()), adamw([pair.bias])], "bias is in optimizers 0 and 1")
    twins = sharded_chain(1)
    refused(twins.module, twins.original, "sharded already")
    refused(twins.module, twins.optimizer, "sharded already")
    twins.steps(1)


@pytest.mark.ranks(2)
def test_calls_that_a_sharded_model_cannot_serve_say_what_to_do():
    twins = sharded_chain(2)
    for call, words in [
        (twins.original.step, r"the one that bucketred.shard\(\) returned"),
        (twins.original.state_dict, r"the one that bucketred.shard\(\) returned"),
        (lambda: pickle.dumps(twins.optimizer), "bucketred.save"),
        (twins.model.join, "skip its forward and backward"),
        (lambda: twins.model.register_comm_hook(None, lambda _, bucket: None), "reduce_dtype"),
        (lambda: twins.optimizer.clip_grad_norm_(-1), "max_norm is -1"),
    ]:
        with pytest.raises(bucketred.Error, match=words):
            call()
    twins.model.register_comm_hook(None, default_hooks.allreduce_hook)
    twins.steps(2)


@pytest.mark.ranks(2, 3)
@both_stages
@pytest.mark.parametrize(
    "shape, dtype, words",
    [
        ((2, 5), torch.float32, r"from shape \[3, 5\] to shape \[2, 5\]"),
        ((5, 3), torch.float32, r"from shape \[3, 5\] to shape \[5, 3\]"),
        ((3, 5), torch.float64, "from torch.float32 to torch.float64"),
    ],
    ids=["resized", "reshaped", "cast"],
)
def test_a_change_that_sharding_cannot_follow_is_a_mismatch_until_it_is_undone(
    stage, shape, dtype, words
):
    twins = ShardedTwins(assorted(), stage, adamw)
    twins.steps(1, weigh_all)
    original = twins.module.small.data
    twins.module.small.data = randn(*shape, dtype=dtype)
    with pytest.raises(bucketred.MismatchError, match=f"small has changed {words}.*Undo that"):
        weigh_all(twins.model)
        twins.optimizer.step()
    twins.optimizer.zero_grad()
    twins.module.small.data = original
    twins.steps(2, weigh_all)


@pytest.mark.ranks(2, least=2)
@both_stages
def test_a_parameter_that_is_resized_on_one_rank_is_a_mismatch_on_all(stage):
    twins = ShardedTwins(assorted(), stage)
    twins.steps(1, weigh_all)
    original = twins.module.wide.data
    twins.module.wide.data = randn(70, 45) if world.is_last() else original
    with pytest.raises(bucketred.MismatchError, match=r"wide.*\[70, 45\]"):
        weigh_all(twins.model)
    twins.module.wide.data = original
    twins.steps(1, weigh_all)


def _another_rate(twins):
    twins.optimizer.param_groups[0]["lr"] = 0.5


def _another_decay(twins):
    twins.optimizer.param_groups[0]["weight_decay"] = 0


def _another_group(twins):
    twins.optimizer.add_param_group({"params": twins.module.layers[3].parameters()})


def _clear(twins):
    twins.optimizer.zero_grad()


def _clip(twins):
    twins.optimizer.clip_grad_norm_(1.0)


def _skip_the_step(twins):
    twins.model.zero_grad()
    train(twins.model)


def _stray(twins):
    stray = nn.Parameter(randn(7))
    stray.grad = randn(7)
    twins.optimizer.add_param_group({"params": [stray]})


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    "deed, words",
    [
        (_another_rate, "lr of group 0 is 0.05 on rank.* and 0.5 on rank"),
        (_another_decay, "weight_decay of group 0 is 0.1 on rank"),
        (_another_group, "layers.3.weight is not in the optimizer on rank.*add_param_group"),
        (_stray, r"shape \[7\] with a gradient"),
        (_clear, "layers.0.weight has a gradient in group 0"),
        (_clip, r"step\(\) on rank.*clip_grad_norm_"),
        (_skip_the_step, "cleared on some ranks"),
    ],
    ids=["rate", "decay", "group", "stray", "cleared", "clip", "no step"],
)
def test_a_rank_that_goes_its_own_way_before_the_step_is_a_mismatch_on_all(deed, words):
    twins = sharded_chain(2, lambda parameters: sgd(parameters[:6]))
    before = weights_of(twins.module)
    train(twins.model)
    with pytest.raises(bucketred.MismatchError, match=words):
        if world.is_last():
            deed(twins)
        twins.optimizer.step()
    assert_unchanged(twins.module, before)


@pytest.mark.ranks(2, least=2)
def test_an_optimizer_that_raises_on_one_rank_raises_on_all_and_the_ranks_stay_in_step():
    class Fragile(SignDescent):
        is_broken = world.is_last()

        def step(self):
            if Fragile.is_broken:
                raise Boom("no memory")
            super().step()

    module = assorted()
    model, optimizer = bucketred.shard(module, Fragile(module.parameters()), 2, elementwise=True)
    weigh_all(model)
    with pytest.raises(Boom if world.is_last() else bucketred.Error, match="no memory"):
        optimizer.step()
    Fragile.is_broken = False
    optimizer.step()
    assert_same_on_all_ranks(dict(module.named_parameters()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["in a group", "in itself", "in state"])
def test_an_optimizer_that_counts_its_steps_apart_from_its_parameters_is_refused(where):
    class Counting(SignDescent):
        def step(self):
            places = {"in a group": self.param_groups[0], "in itself": vars(self)}
            place = places.get(where, self.state)
            place["count"] = place.get("count", 0) + 1

    module = assorted()
    model, optimizer = bucketred.shard(module, Counting(module.parameters()), 2, elementwise=True)
    weigh_all(model)
    with pytest.raises(bucketred.Error, match="keeps 'count' outside the state"):
        optimizer.step()


@pytest.mark.ranks(3, exact=True, backend="gloo", transports=("auto", "c10d"), dying=(1,))
@pytest.mark.parametrize("when", ["in backward", "in the step"])
def test_a_killed_rank_is_peer_lost_on_the_others(when):
    def die(*_):
        if world.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    twins = sharded_chain(2)
    twins.steps(1)
    twins.optimizer._local.step = die
    with pytest.raises(bucketred.PeerLost):
        train(twins.model, [0, *([in_backward(die)] if when == "in backward" else []), 1, 2, 3])
        twins.optimizer.step()
    with pytest.raises(bucketred.PeerLost):
        twins.optimizer.step()


# `state_dict` and `load_state_dict`.


@pytest.mark.ranks(2, 3, least=2)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_ranks_state_dict_resumes_that_rank_bit_for_bit(dtype):
    def go_on(twins):
        torch.manual_seed(world.rank())
        for _ in range(2):
            weigh_all(twins.model)
            twins.optimizer.step()
            twins.optimizer.zero_grad()

    first, second = (ShardedTwins(assorted(), 2, adamw, dtype=dtype) for _ in range(2))
    go_on(first)
    first.optimizer.param_groups[0]["lr"] = 0.03
    with pytest.warns(UserWarning, match="only this rank's slices"):
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.module.load_state_dict(first.module.state_dict())
    go_on(first), go_on(second)
    assert_unchanged(second.module, weights_of(first.module))


@pytest.mark.ranks(2, 3)
def test_an_ordinary_optimizers_state_is_cut_when_it_is_loaded():
    twins = ShardedTwins(assorted(), 1, adamw)
    twins.steps(1, weigh_all)
    saved = copy.deepcopy(twins.oracle.optimizer.state_dict())
    twins.steps(2, weigh_all)
    twins.change(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(saved)))
    twins.steps(2, weigh_all)
    assert twins.whole("wide", "step") == 3


@pytest.mark.ranks(2, least=2)
def test_a_state_that_only_one_rank_stores_raises_on_all_at_the_next_step():
    twins = ShardedTwins(assorted(), 1, adamw)
    twins.steps(1, weigh_all)
    if world.rank() == 0:
        copy.deepcopy(twins.optimizer.state_dict())
    twins.steps(1, weigh_all)
    torch.save(twins.optimizer.state_dict(), file := io.BytesIO())
    twins.steps(1, weigh_all)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["bucketred"]["format"] == 1
    checkpoint = {"optimizer": twins.optimizer.state_dict()}
    if world.rank() == 0:
        torch.save(checkpoint, io.BytesIO())
    with pytest.raises(bucketred.MismatchError, match="Only rank 0 stored.*bucketred.save"):
        twins.optimizer.step()
    twins.steps(1, weigh_all)


@pytest.mark.ranks(2, least=2)
def test_gradients_that_ranks_divide_by_different_numbers_raise_on_all():
    twins = ShardedTwins(assorted(), 2, adamw)
    weigh_all(twins.model)
    for parameter in twins.module.parameters():
        if parameter.grad is not None:
            parameter.grad.div_(100 + world.rank())
    with pytest.raises(bucketred.MismatchError, match="by different numbers"):
        twins.optimizer.step()
    twins.optimizer.zero_grad()
    twins.steps(1, weigh_all)


@pytest.mark.ranks(2, least=2)
def test_a_state_that_is_not_this_ranks_is_refused_on_all_and_changes_nothing():
    twins = ShardedTwins(assorted(), 1, adamw)
    twins.steps(1, weigh_all)
    mine = twins.optimizer.state_dict()
    for saved, words in [
        (world.gather(mine)[0], "only the slices of rank 0"),
        (mine | {"bucketred": mine["bucketred"] | {"format": 2}}, "Upgrade bucketred"),
        (adamw(Chain().parameters()).state_dict(), r"have \[8\] parameters"),
        (twins.module.state_dict(), "no optimizer's state"),
    ]:
        with pytest.raises(bucketred.MismatchError, match=words):
            twins.optimizer.load_state_dict(saved)
    twins.steps(1, weigh_all)
