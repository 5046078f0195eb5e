"""With sharded parameters, ranks may still do what they like."""

import contextlib
import copy
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import bucketred
from bucketred._shard.unshard import partitioner
from support import world
from support.models import (
    LAYER_BYTES,
    Bag,
    Chain,
    along,
    batch,
    in_backward,
    linear,
    loss_of,
    randn,
    recomputed,
    reentrant,
    train,
    weigh_all,
)
from support.sharded import ShardedTwins, adamw, sgd, sharded_chain, weights_of
from support.stage3 import counted, llama, on_every_gather_backend, shard, sharded_names, tokens

pytestmark = pytest.mark.also_on_card


def takes_turns():
    return dist.get_backend() != "gloo"


def assert_same_state(twins):
    """Copies of sharded weights are on the host."""
    ours, theirs = twins.model.state_dict(), twins.plain.state_dict()
    torch.testing.assert_close(ours, theirs, check_device=False)


def assert_all_reduce_works():
    ones = torch.ones(3, device=world.device())
    dist.all_reduce(ones)
    assert ones.eq(world.size()).all()


@on_every_gather_backend
def test_ranks_take_branches_of_equal_size_and_call_a_tower_any_number_of_times():
    twins = sharded_chain(3, adamw, depth=5)
    assert sharded_names(twins.module) == [f"layers.{number}.weight" for number in range(5)]
    for step in range(4):
        turn = step + world.rank()
        tower = [(reentrant, recomputed)[step % 2](3, 4)] * (turn % 3)
        twins.steps(1, along(0, 1 + turn % 2, *tower))


@on_every_gather_backend
def test_a_weight_may_be_tied_read_outside_its_module_or_reached_past_the_root():
    module = Chain(3)
    module.layers[2].weight = module.layers[0].weight

    def program(model):
        layers = model.module.layers
        x = model(batch(), [2]) if world.is_last() else layers[0](batch())
        x = functional.linear(x, layers[1].weight.t()[:4]) + layers[1].weight.norm()
        loss_of(x).backward()

    twins = ShardedTwins(module, 3, adamw)
    twins.steps(3, program)
    assert module.layers[2].weight is module.layers[0].weight


@on_every_gather_backend
def test_a_gradient_penalty_reads_sharded_weights_twice_over():
    def program(model):
        x = batch()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        loss_of(slope).backward()

    sharded_chain(3).steps(2, program)


@on_every_gather_backend
def test_a_model_without_an_optimizer_guides_one_with_while_ranks_differ():
    policy, plain = sharded_chain(3), copy.deepcopy(sharded_chain(1).module).requires_grad_(False)
    reference, optimizer = shard(copy.deepcopy(plain))
    assert optimizer is None and len(sharded_names(reference)) == 4

    def program(model):
        x, route = batch(), [world.rank() % 4, 3] * (1 + world.rank())
        with torch.no_grad():
            target = (reference if model is policy.model else plain)(x, route)
        loss_of(model(x, route[::-1]) - target).backward()

    policy.steps(3, program)


@on_every_gather_backend
def test_lora_trains_on_a_frozen_base_and_then_generates_to_different_lengths():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    module = peft.get_peft_model(llama(tie_word_embeddings=True), config)
    module.gradient_checkpointing_enable()
    twins = ShardedTwins(module, 3, lambda all_: sgd([p for p in all_ if p.requires_grad]))
    assert any("base_layer" in name for name in sharded_names(module))
    twins.steps(2, lambda model: model(text := tokens(), labels=text).loss.backward())

    prompt, length = tokens(), 1 + 4 * world.rank()
    options = {"max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
    with twins.model.serving() if takes_turns() else contextlib.nullcontext():
        text = module.eval().generate(input_ids=prompt, **options)
    assert_all_reduce_works()
    assert text.shape[1] == 5 + length
    assert torch.equal(text, twins.plain.module.eval().generate(input_ids=prompt, **options))


@pytest.mark.ranks(2, transports=("auto", "c10d"), backend="gloo")
def test_over_gloo_one_rank_may_evaluate_and_take_the_state_dict_while_others_wait():
    twins = sharded_chain(3)
    twins.steps(1)
    if world.rank() == 0:
        with torch.inference_mode():
            torch.testing.assert_close(twins.model(x := batch()), twins.plain(x))
        assert_same_state(twins)
    dist.barrier()
    twins.steps(1)


@pytest.mark.ranks(2, device="cuda", backend="nccl", exact=True)
def test_in_turns_a_forward_that_nobody_serves_raises_naming_the_fix_and_loses_nothing():
    with mock.patch.object(partitioner, "_PATIENCE", timedelta(seconds=0.2)):
        twins = sharded_chain(3)
    leaf = twins.module.layers[1]
    for _ in range(2):
        if world.rank() == 0:
            with torch.no_grad(), pytest.raises(bucketred.Error, match=r"model\.serving\(\)"):
                twins.model(batch())
            assert_same_state(twins)
            with torch.no_grad():  # A layer without submodules only reads its weights.
                torch.testing.assert_close(leaf(x := batch()), twins.plain.module.layers[1](x))
        world.gather(None)
        twins.steps(1)
    with twins.model.gathered(), torch.no_grad():
        for _ in range(world.rank()):
            twins.model(batch())
        assert_all_reduce_works()
    with twins.model.serving():
        if world.rank() == 0:
            assert_same_state(twins)
    assert_all_reduce_works()


@pytest.mark.ranks(2, transports=("c10d", "card"), least=2)
def test_ranks_that_repeat_themselves_have_each_unit_ordered_before_they_need_it():
    twins = sharded_chain(3, depth=8)

    def step():
        train(twins.model)
        twins.optimizer.step()
        twins.optimizer.zero_grad()

    counts = [counted(twins.model, step) for _ in range(4)]
    assert counts[0]["unforeseen_gathers"] >= 8
    assert counts[-1]["unforeseen_gathers"] <= 1 and counts[-1]["wasted_gathers"] == 0
    assert 8 < counts[-1]["gathers"] <= 16
    if takes_turns():
        assert counts[-1]["waited_turns"] <= 2 < 14 <= counts[0]["waited_turns"]


@pytest.mark.ranks(2)
def test_units_are_the_largest_submodules_within_the_cap_unless_they_are_given():
    def sizes(**options):
        module = nn.Sequential(*(nn.Sequential(linear(), linear()) for _ in range(4)))
        given = {key: value(module) for key, value in options.items()}
        stats = shard(module, bucket_cap_mb=3 * LAYER_BYTES / 2**20, **given)[0].stats()
        return stats["units"], stats["largest_unit_bytes"] // 256, len(sharded_names(module))

    module = Bag(small=randn(100, 100), large=randn(200, 100))
    shard(module, bucket_cap_mb=None)
    assert sharded_names(module) == ["large"]
    assert sizes(keep_whole=lambda m: [each.bias for pair in m for each in pair]) == (4, 2, 8)
    assert sizes(units=lambda _: nn.Linear)[:2] == (8, 1)
    assert sizes(units=lambda m: [m, m[0]])[:2] == (2, 6)
    assert sizes(keep_whole=lambda m: [m[0], m[1][0].weight])[0] == 3


@pytest.mark.ranks(2)
def test_parameters_that_their_modules_change_in_forward_stay_whole():
    module = Chain(1)
    module.table, module.cell = nn.Embedding(20, 8, max_norm=1), nn.GRU(8, 8)
    shard(module.to(world.device()))
    assert "layers.0.weight" in sharded_names(module)
    assert not any(name.startswith(("table", "cell")) for name in sharded_names(module))


@on_every_gather_backend
def test_parameters_of_several_types_and_shapes_train_with_offload():
    module = Bag(wave=randn(9, 9, dtype=torch.complex64), fine=randn(901, dtype=torch.float64))
    module.turned, module.empty = nn.Parameter(randn(30, 7).t()), nn.Parameter(randn(0, 4))
    twins = ShardedTwins(module, 3, adamw, offload_parameters=True)
    twins.steps(3, weigh_all)
    assert sharded_names(module) == ["wave", "fine", "turned"]
    assert all(
        each.shard.weights().is_cpu
        for each in twins.optimizer._table.owned.values()
        if each.parameter.numel()
    )
    assert module.wave.device == world.device()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["autocast", "mixed_precision"])
def test_casts_for_mixed_precision_are_not_kept_whole_for_backward(how):
    from torch.nn.parallel.distributed import _MixedPrecision

    options = {"mixed_precision": _MixedPrecision(torch.bfloat16, torch.float32)}
    layers = nn.Sequential(*(linear(8, 8, bias=False) for _ in range(3)))
    twins, saved = ShardedTwins(layers, 3, **({} if how == "autocast" else options)), []

    def program(model):
        is_cast = how == "autocast" or model is twins.plain
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t) or t, lambda t: t
        )
        with torch.autocast(world.device().type, torch.bfloat16, is_cast), hooks:
            saved.clear()
            output = model(batch())
        loss_of(output.float()).backward()

    twins.steps(2, program)
    weights = [each for each in saved if each.shape == (8, 8)]
    assert len(weights) == 3 and all(map(bucketred._C.sharded_storage, weights))
    with torch.autocast(world.device().type, torch.bfloat16):
        assert type(layers[0].weight.to(torch.bfloat16)) is torch.Tensor


@pytest.mark.ranks(2)
def test_a_compiled_model_trains():
    twins = sharded_chain(3, depth=2)
    compiled = torch.compile(twins.model, backend="aot_eager")
    twins.steps(2, lambda model: train(compiled if model is twins.model else model))


# Reading and editing.


@on_every_gather_backend
def test_gathered_parameters_are_ordinary_and_rank_0s_edits_are_kept():
    twins = sharded_chain(3, adamw)
    twins.steps(1)
    layer, plain = twins.module.layers[1], twins.plain.module.layers[1]
    with twins.model.gathered(layer):
        assert type(layer.weight) is nn.Parameter and layer.weight.data_ptr()
        assert len(sharded_names(twins.module)) == 3
        torch.testing.assert_close(layer.weight, plain.weight)
    with twins.model.gathered([layer], edit=True):
        nn.init.constant_(layer.weight, 0.1 + world.rank())
        layer.bias.data.fill_(0.2 + world.rank())
    nn.init.constant_(plain.weight, 0.1)
    nn.init.constant_(plain.bias, 0.2)
    assert len(sharded_names(twins.module)) == 4
    twins.steps(2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 2])
def test_the_contexts_mean_the_same_for_a_model_with_whole_parameters(stage):
    model = sharded_chain(stage).model if stage else bucketred.DDP(Chain())
    with model.serving(), model.gathered(edit=True):
        model.module.layers[0].weight.data.fill_(1 + world.rank())
    assert model.module.layers[0].weight.eq(1).all()


@on_every_gather_backend
def test_an_edit_that_fails_or_differs_on_one_rank_changes_nothing_on_any():
    twins = sharded_chain(3)
    layers = twins.module.layers
    expected = ZeroDivisionError if world.is_last() else bucketred.MismatchError
    with pytest.raises(expected, match="division"), twins.model.gathered(layers[0], edit=True):
        layers[0].weight.data.zero_()
        layers[0].bias.data = randn(8)
        _ = 1 / (not world.is_last())
    if world.size() > 1:
        own = twins.model.gathered(layers[min(world.rank(), 1)], edit=True)
        with pytest.raises(bucketred.MismatchError, match=r"layers\.0\..*layers\.1\."), own:
            pass
    for parameter in layers[2].parameters():
        with pytest.raises(bucketred.Error, match="edit=True"), twins.model.gathered():
            parameter.data.neg_()
    with twins.model.gathered(), pytest.raises(bucketred.Error, match="Leave that context"):
        twins.optimizer.step()
    twins.check()
    twins.steps(1)


@pytest.mark.ranks(2)
def test_a_parameter_that_is_resized_in_an_edit_stays_whole_and_trains():
    twins = ShardedTwins(Bag(table=randn(30, 8), other=randn(30, 8)), 3)
    with twins.model.gathered(edit=True):
        twins.change(lambda bag, _: setattr(bag.table, "data", randn(40, 8)))
    assert sharded_names(twins.module) == ["other"]
    twins.steps(2, weigh_all)


@pytest.mark.ranks(2)
def test_a_write_outside_an_edit_raises_with_the_fix():
    twins = sharded_chain(3)
    weight, before = twins.module.layers[0].weight, weights_of(twins.module)
    writes = [
        lambda: weight.data.mul_(2),
        lambda: weight.data[0].copy_(randn(8)),
        lambda: nn.init.normal_(weight),
        lambda: setattr(weight, "data", randn(8, 8)),
        lambda: torch.add(randn(8, 8), 1, out=weight.data),
        lambda: torch._foreach_mul_([weight.data], 2),
        lambda: dist.broadcast(weight.data, 0),
        twins.model.double,
    ]
    for write in writes:
        with pytest.raises(bucketred.Error, match=r"layers\.0\.weight .*edit=True"):
            write()
    with pytest.raises(RuntimeError, match=r"layers\.0\.weight .*keep_whole"):
        weight.data_ptr()
    twins.model.to(world.device())
    torch.testing.assert_close(weights_of(twins.module), before, rtol=0, atol=0)
    assert weight.tolist() == before["layers.0.weight"].tolist()
    assert f"{weight[0, 1]:.3f}" == f"{before['layers.0.weight'][0, 1]:.3f}"
    gathers = counted(twins.model, lambda: (repr(weight), torch.zeros_like(weight), weight[2:].t()))
    assert gathers["gathers"] == 0


@on_every_gather_backend
def test_load_state_dict_and_sharding_again_keep_whole_values():
    twins, other = sharded_chain(3), sharded_chain(1)
    for model in (twins.model, twins.plain):
        model.load_state_dict(other.model.state_dict())
    twins.check()
    twins.model, twins.optimizer = shard(
        twins.module, sgd(twins.module.parameters()), keep_whole=twins.module.layers[0]
    )
    assert len(sharded_names(twins.module)) == 3
    twins.steps(2)
    with pytest.raises(bucketred.Error, match=r"layers\.1\.weight is sharded at stage 3"):
        bucketred.DDP(twins.module)
    twins.steps(1)


@pytest.mark.ranks(2, device="cpu", transports=("auto", "c10d"), backend="gloo")
def test_what_is_gathered_in_the_middle_of_a_step_is_not_kept():
    """As a logging thread may do. The read races with the step, which a simulated card reports."""
    twins = sharded_chain(3, depth=1)
    step = twins.optimizer._local.step

    def read_and_step(*arguments):
        twins.module.layers[0].weight.sum()
        step(*arguments)

    with mock.patch.object(twins.optimizer._local, "step", read_and_step):
        twins.steps(2)


@pytest.mark.ranks(2, device="cpu", transports=("auto", "c10d"), backend="gloo")
def test_a_forked_child_is_refused_weights_that_its_parent_may_be_stepping():
    twins = sharded_chain(3)
    if (child := os.fork()) == 0:
        try:
            twins.model.state_dict()
        except bucketred.Error as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    twins.steps(1)


@pytest.mark.ranks(2)
def test_a_model_that_was_built_under_inference_mode_is_sharded():
    with torch.inference_mode():
        module = Chain().requires_grad_(False)
    expected = world.gather({name: each.cpu() for name, each in weights_of(module).items()})[0]
    model, _ = shard(module)
    torch.testing.assert_close(bucketred.full_state_dict(model), expected)
    assert model(batch()).isfinite().all()


@pytest.mark.ranks(2, device="cuda", backend="nccl")
def test_beside_a_stage_3_model_gradients_still_wait_for_the_end_if_overlap_is_off():
    """The user's all-reduce falls after other gradients on each rank."""
    reference, _ = shard(Chain().requires_grad_(False))
    twins = sharded_chain(2, overlap=False)
    route = [0, in_backward(assert_all_reduce_works), *range(1, 1 + 3 * world.rank())]
    twins.steps(3, along(*route))
    assert twins.model.stats()["early_launches"] == 0 and reference.stats()["units"] == 4


# Errors.


@pytest.mark.ranks(2, transports=("c10d", "card"))
def test_a_rank_without_room_for_its_slices_raises_on_all_and_leaves_the_module_whole():
    module, full = Chain(), mock.Mock(side_effect=torch.OutOfMemoryError("simulated"))
    no_room = mock.patch.object(bucketred._C.Unit, "with_shares", full)
    with (
        no_room if world.is_last() else contextlib.nullcontext(),
        pytest.raises(bucketred.Error, match="no room"),
    ):
        shard(module)
    assert not sharded_names(module)
    ShardedTwins(module, 3).steps(1)


@pytest.mark.ranks(2, least=2)
def test_a_bad_argument_on_one_rank_raises_on_all_and_leaves_the_module_as_it_was():
    cases = [
        ({"units": [linear()]}, "units has a Linear that is not a part"),
        ({"keep_whole": nn.Conv1d}, "keep_whole has the class Conv1d"),
        ({"units": "layers"}, "units has a str"),
        ({"device": "nowhere"}, "device is 'nowhere'"),
        ({"keep_whole": nn.Linear}, r"layers\.0\.weight is gathered with.* on rank.*whole"),
        ({"offload_parameters": True}, "offload_parameters is False on .* True"),
        ({"transport": "pigeon"}, "transport is 'pigeon'"),
    ]
    module = Chain()
    before = weights_of(module)
    for options, message in cases:
        with pytest.raises((bucketred.Error, ValueError), match=message):
            shard(module, **(options if world.is_last() else {}))
        assert not sharded_names(module)
        torch.testing.assert_close(weights_of(module), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="units is for stage 3"):
        bucketred.shard(module, sgd(module.parameters()), 2, units=nn.Linear)
    ShardedTwins(module, 3).steps(1)


@pytest.mark.ranks(2, exact=True, transports=("auto", "c10d"), dying=(1,), backend="gloo")
def test_a_rank_that_dies_with_its_slices_is_a_peer_lost():
    twins = sharded_chain(3)
    twins.steps(1)
    if world.rank() == 1:
        os._exit(1)
    with pytest.raises(bucketred.PeerLost):
        train(twins.model)
