"""Masters, loss scaling, clipping and offloading."""

import math
import warnings

import pytest
import torch
from torch import nn

import bucketred
from bucketred import _C
from bucketred._shard import scaler
from support import world
from support.models import Bag, Chain, batch, loss_of, randn, weigh_all
from support.sharded import (
    ShardedTwins,
    adamw,
    all_stages,
    assert_unchanged,
    assorted,
    owned_states,
    sgd,
    sharded_chain,
    weights_of,
)

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
pytestmark = [
    pytest.mark.filterwarnings("ignore:Gradients pass through fp16"),
    pytest.mark.also_on_card,
]


def linear_loss(bag):
    """Its gradients are small integers on any rank, so their mean has next to no rounding."""
    return sum((p * torch.randint_like(p, -8, 8)).float().sum() for p in bag.parameters())


def linearly(model):
    model(linear_loss).backward()


def assert_masters(twins, tolerance=1e-6):
    for name in ("wide", "pair", "small", "scalar"):
        expected = twins.oracle.master_of(twins.plain.module.get_parameter(name))
        torch.testing.assert_close(
            twins.whole(name, "master"), expected.cpu(), rtol=0, atol=tolerance
        )


@pytest.mark.ranks(2, transports=("auto", "c10d"))
@all_stages
@halves
@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_masters_start_from_the_original_values_and_take_fp32_steps(stage, dtype, offload):
    twins = ShardedTwins(assorted(), stage, adamw, dtype=dtype, offload_optimizer=offload)
    assert {each.dtype for each in twins.module.parameters()} == {dtype}
    assert_masters(twins, 0)
    twins.steps(3, linearly)
    assert_masters(twins)
    assert twins.whole("wide", "exp_avg").dtype == torch.float32


@pytest.mark.ranks(2)
def test_updates_too_small_for_bf16_add_up_in_the_master():
    module = Bag(weight=torch.ones(2000, dtype=torch.bfloat16, device=world.device()))
    model, optimizer = bucketred.shard(module, torch.optim.SGD(module.parameters(), lr=2**-12), 2)
    for _ in range(32):
        model(lambda bag: bag.weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (module.weight == 1 - 2**-7).all()


@pytest.mark.ranks(2, 3)
@all_stages
def test_mixed_dtypes_work_without_a_cast_and_only_narrow_trainable_ones_get_a_master(stage):
    module = Bag(full=randn(900), brain=randn(900, dtype=torch.bfloat16), frozen=randn(900).half())
    module.frozen.requires_grad_(False)
    module.packed = nn.Parameter(torch.ones(900, dtype=torch.uint8), requires_grad=False)
    twins = ShardedTwins(module, stage, adamw)
    twins.steps(3, lambda m: m(lambda bag: (bag.full * bag.brain * bag.frozen).sum()).backward())
    names = [name for name, _ in module.named_parameters()]
    assert [name for name in names if twins.whole(name, "master") is not None] == ["brain"]
    assert twins.model.stats()["bucket_bytes"] < 900 * (4 + 2) * 1.8


@pytest.mark.ranks(2)
def test_a_cast_leaves_quantised_parameters_and_buffers_alone():
    class Packed(nn.Parameter):
        pass

    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).to(world.device())
    module[2].requires_grad_(False)
    module.bits = Packed(randn(4), requires_grad=False)
    module.eight = nn.Parameter(randn(4).to(torch.float8_e4m3fn), requires_grad=False)
    module.register_buffer("frequencies", randn(4))
    model, optimizer = bucketred.shard(module, sgd(module.parameters()), 2, dtype=torch.bfloat16)
    loss_of(model(batch(torch.bfloat16))).backward()
    optimizer.step()
    kept = [module.bits.dtype, module.eight.dtype, module.frequencies.dtype]
    assert kept == [torch.float32, torch.float8_e4m3fn, torch.float32]
    assert module[2].weight.dtype == torch.bfloat16
    assert owned_states(optimizer)[module[2].weight].master is None


@pytest.mark.ranks(3, transports=("auto", "c10d"))
@all_stages
def test_gradients_of_16_bit_weights_may_be_summed_in_fp32(stage):
    options = {"dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    twins = ShardedTwins(assorted(), stage, sgd, **options)
    twins.steps(2, linearly)
    assert_masters(twins)


@pytest.mark.ranks(2, least=2)
def test_gradients_of_fp32_weights_may_travel_in_bf16():
    sent = []
    for dtype in (None, torch.bfloat16):
        twins = ShardedTwins(assorted(), 2, sgd, reduce_dtype=dtype)
        twins.steps(2, linearly)
        sent.append(twins.model.stats()["bytes_sent"])
    assert sent[0] == 2 * sent[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_weights_that_the_user_writes_between_steps_win_over_the_masters(dtype, offload):
    twins = ShardedTwins(assorted(), 2, sgd, dtype=dtype, offload_optimizer=offload)
    twins.steps(1, linearly)
    for module in (twins.module, twins.plain.module):
        module.wide.data[::2] = 0.25
    twins.oracle.master_of(twins.plain.module.wide).data[::2] = 0.25
    twins.steps(2, linearly)
    if dtype:
        assert_masters(twins, 2e-3)


@pytest.mark.ranks(2, device="cuda")
def test_offloaded_masters_and_moments_are_pinned_in_host_memory():
    twins = ShardedTwins(assorted(), 2, adamw, dtype=torch.bfloat16, offload_optimizer=True)
    twins.steps(2, linearly)
    part = owned_states(twins.optimizer)[twins.module.wide]
    assert part.master.is_pinned() and part.state["exp_avg"].is_pinned()


# Loss scaling.


def scaled(twins, loss=linear_loss):
    def program(model):
        value = model(loss)
        (twins.optimizer.scale_loss(value) if model is twins.model else value).backward()

    return program


def overflow_one_element(bag):
    """On the last rank, in the slice of one rank."""
    return linear_loss(bag) + bag.wide[0, 0].float() * (1e6 if world.is_last() else 1)


@pytest.mark.ranks(2, transports=("auto", "c10d"))
@all_stages
def test_an_overflow_on_one_rank_skips_the_step_on_all_and_halves_the_scale(stage):
    twins = ShardedTwins(assorted(), stage, adamw, dtype=torch.float16, initial_loss_scale=1024)
    optimizer = twins.optimizer
    twins.steps(2, scaled(twins))
    before = weights_of(twins.module)
    scaled(twins, overflow_one_element)(twins.model)
    assert not optimizer.clip_grad_norm_(1.0).isfinite()
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.step_was_skipped and optimizer.loss_scale == 512
    assert_unchanged(twins.module, before)
    twins.steps(2, scaled(twins))
    assert not optimizer.step_was_skipped and twins.whole("wide", "step") == 4
    assert_masters(twins)


@pytest.mark.ranks(2)
def test_the_scale_saves_small_gradients_and_grows_also_while_they_accumulate():
    module = Bag(weight=torch.zeros(1000, device=world.device()))
    optimizer = torch.optim.SGD(module.parameters(), lr=2.0**30)
    model, optimizer = bucketred.shard(module, optimizer, 2, dtype=torch.float16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scaler, "_STEPS_TO_GROW", 2)
        for _ in range(4):
            optimizer.scale_loss(model(lambda bag: bag.weight.float().sum() * 2**-30)).backward()
            optimizer.step()
    assert optimizer.loss_scale == 2**17
    assert (module.weight == -(1 + 2 + 3 + 4)).all()


@pytest.mark.ranks(2, least=2)
def test_a_rank_without_a_batch_unscales_as_the_others_do():
    twins = ShardedTwins(assorted(), 2, sgd, dtype=torch.float16, initial_loss_scale=64)
    twins.steps(2, lambda model: None if world.is_last() else scaled(twins)(model))


@pytest.mark.ranks(2)
def test_fp16_without_scaling_warns_once_and_still_skips_an_overflow():
    twins = ShardedTwins(assorted(), 2, sgd, dtype=torch.float16)
    before = weights_of(twins.module)
    with pytest.warns(UserWarning, match="scale_loss") as caught:
        for _ in range(2):
            twins.model(overflow_one_element).backward()
            twins.optimizer.step()
    assert len(caught) == 1
    assert_unchanged(twins.module, before)


@pytest.mark.ranks(2)
def test_a_loss_that_is_not_scaled_after_others_were_is_refused():
    twins = ShardedTwins(assorted(), 2, sgd, dtype=torch.float16, initial_loss_scale=64)
    twins.steps(1, scaled(twins))
    linearly(twins.model)
    with pytest.raises(bucketred.Error, match="pass every loss through it"):
        twins.optimizer.step()
    twins.zero_grad()
    twins.steps(1, scaled(twins))


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("way", ["frozen layer", "autocast", "reduce_dtype"])
def test_fp32_parameters_whose_gradients_pass_through_fp16_are_scaled_and_checked(way):
    module = Bag(adapter=torch.zeros(2, 1000, device=world.device()))
    options = {"reduce_dtype": torch.float16} if way == "reduce_dtype" else {}
    base = torch.ones(1000, 1, device=world.device())
    module.base = nn.Parameter(base.half() if way == "frozen layer" else base, requires_grad=False)
    optimizer = torch.optim.SGD([module.adapter], lr=2.0**30)
    model, optimizer = bucketred.shard(module, optimizer, 2, **options)
    for size in (1e9, 2**-30):
        if not world.is_last():  # Which hears of the scale from the others.
            with torch.autocast(world.device().type, torch.float16, enabled=way == "autocast"):
                output = model(lambda bag: bag.adapter.to(bag.base.dtype) @ bag.base)
            optimizer.scale_loss(output.float().sum() * size).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.step_was_skipped == (size > 1)
    assert module.adapter[0, 0].item() == pytest.approx(1 / world.size() - 1, rel=1e-2)


@pytest.mark.ranks(2)
@all_stages
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("unscales", [False, True], ids=["step", "unscale and clip"])
def test_torchs_grad_scaler_gives_the_right_result(stage, dtype, unscales):
    twins = ShardedTwins(assorted(), stage, sgd, dtype=dtype)
    grad_scaler = torch.amp.GradScaler(world.device().type, init_scale=256)

    def overflow(bag):
        return linear_loss(bag) + bag.wide[0, 0] * (math.inf if world.is_last() else 1)

    for loss in (linear_loss, overflow, linear_loss):
        twins.run(
            lambda m, f=loss: (grad_scaler.scale(m(f)) if m is twins.model else m(f)).backward()
        )
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if unscales:
                grad_scaler.unscale_(twins.optimizer)
                twins.optimizer.clip_grad_norm_(10.0)
            grad_scaler.step(twins.optimizer)
        grad_scaler.update()
        if loss is linear_loss:
            twins.oracle.average()
            masters = twins.oracle.optimizer.param_groups[0]["params"]
            nn.utils.clip_grad_norm_(masters, 10.0 if unscales else math.inf)
            twins.oracle.step()
        twins.check()
        twins.zero_grad()
    assert grad_scaler.get_scale() == 128


@pytest.mark.ranks(2, least=2)
def test_a_grad_scaler_that_has_seen_only_local_gradients_cannot_split_the_ranks():
    twins = sharded_chain(1)
    grad_scaler = torch.amp.GradScaler(world.device().type)
    with twins.model.no_sync():
        loss = loss_of(twins.model(batch())) * (math.inf if world.is_last() else 1)
        grad_scaler.scale(loss).backward()
    with pytest.raises(bucketred.MismatchError, match="GradScaler's overflow"):
        grad_scaler.step(twins.optimizer)


# Clipping.


@pytest.mark.ranks(2, 3)
@all_stages
@pytest.mark.parametrize("order", [2, 1, 3.5, math.inf])
def test_clipping_returns_the_global_norm_and_clips_as_torch_does(stage, order):
    twins = ShardedTwins(assorted(), stage, sgd)
    for limit in (0.01, 1e6, 0.1):
        twins.run(weigh_all)
        twins.oracle.average()
        nonempty = [each for each in twins.plain.parameters() if each.numel()]
        expected = nn.utils.clip_grad_norm_(nonempty, limit, order)
        norm = twins.optimizer.clip_grad_norm_(limit, order)
        torch.testing.assert_close(norm, expected)
        assert len(set(world.gather(norm.item()))) == 1
        again = twins.optimizer.clip_grad_norm_(math.inf, order)
        assert again.item() == pytest.approx(min(limit, norm.item()), rel=1e-3)
        twins.update()
        twins.zero_grad()


@pytest.mark.ranks(2)
def test_norm_overflow_check_and_unscale_share_one_pass():
    twins = ShardedTwins(assorted(), 2, sgd, dtype=torch.float16, initial_loss_scale=1024)
    twins.run(scaled(twins))
    twins.oracle.average()
    expected = nn.utils.clip_grad_norm_(twins.oracle.optimizer.param_groups[0]["params"], 1.0)
    stored, read, measure = twins.module.wide.grad._shard.gradient(), [], _C.sums_of_squares
    before = stored.clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_C, "sums_of_squares", lambda each: read.extend(each) or measure(each))
        torch.testing.assert_close(twins.optimizer.clip_grad_norm_(1.0), expected)
        twins.optimizer.step()
    assert sum(each.data_ptr() == stored.data_ptr() for each in read) == stored.is_cpu
    assert torch.equal(stored, before)
    twins.oracle.step()
    assert_masters(twins)


@pytest.mark.ranks(2)
@all_stages
def test_other_reads_of_a_gradient_raise_with_the_fix_and_change_nothing(stage):
    twins = sharded_chain(stage)
    twins.run()
    gradient = twins.module.layers[0].weight.grad
    for read in (
        lambda: gradient.norm(dim=0),
        lambda: gradient.sum(0),
        lambda: gradient / 2,
        lambda: gradient.abs().mul_(2),
        lambda: setattr(gradient, "data", gradient.double()),  # As casting its module does.
        gradient.clone,
        lambda: gradient.add_(torch.ones_like(twins.module.layers[0].weight)),
        lambda: torch.ones_like(twins.module.layers[0].weight).mul_(gradient),
        sgd(twins.module.parameters()).step,
    ):
        with pytest.raises(bucketred.Error, match=r"optimizer\.clip_grad_norm_"):
            read()
    assert "ShardedGradient" in repr(gradient)
    twins.update()


@pytest.mark.ranks(2)
@all_stages
def test_elementwise_edits_of_a_gradient_reach_its_slices(stage):
    def edit(module):
        for parameter in module.parameters():
            parameter.grad /= 4
            parameter.grad.data.mul_(torch.tensor(3.0))
        nn.utils.clip_grad_value_(module.parameters(), 1e-3)
        torch._foreach_mul_([each.grad for each in module.parameters()], 20.0)

    twins = ShardedTwins(assorted(), stage)
    twins.run(weigh_all)
    twins.oracle.average()
    edit(twins.module), edit(twins.plain.module)
    twins.update()


@pytest.mark.ranks(2)
def test_clipping_by_value_is_refused_while_gradients_are_scaled():
    twins = ShardedTwins(Chain(), 2, dtype=torch.float16)
    twins.optimizer.scale_loss(loss_of(twins.model(batch()))).backward()
    with pytest.raises(bucketred.Error, match="loss scale"):
        nn.utils.clip_grad_value_(twins.module.parameters(), 1.0)
