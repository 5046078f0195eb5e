"""At stage 3, state dicts, edits and casts do what they do in torch, and cost what they touch."""

import copy
import io
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred._reducer.reducer import Reducer
from bucketred._shard.unshard import compare, selection
from bucketred.integrations.deepspeed.package import zero
from support import world
from support.checkpoints import shared_folder
from support.models import Bag, Chain, linear, randn, train
from support.sharded import ShardedTwins, sgd, sharded_chain, weights_of
from support.stage3 import on_every_gather_backend, shard, sharded_names

pytestmark = pytest.mark.also_on_card

STAGE_3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def mixed():
    """Sharded, whole, tied and frozen parameters, and a buffer."""
    module = Chain(4)
    module.layers[1].weight = module.layers[0].weight
    module.layers[3].weight.requires_grad_(False)
    module.register_buffer("scale", torch.ones(3))
    return ShardedTwins(module, 3)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False)


def assert_same_state(twins):
    assert_close(bucketred.full_state_dict(twins.model), twins.plain.module.state_dict())


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def like(tensor, seed=0):
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return values.to(tensor.device)


# State dicts.


@on_every_gather_backend
def test_a_kept_state_dict_follows_training_and_its_copies_do_not():
    twins = mixed()
    kept = [twins.module.state_dict(), twins.module.state_dict(keep_vars=True)]
    with twins.model.gathered():
        kept.append(twins.module.state_dict())
    of_wrapper, of_part = twins.model.state_dict(), twins.module.layers[2].state_dict()
    row = kept[0]["layers.2.weight"][3]
    copies = [copy.deepcopy(kept[0]), saved(kept[0]), {k: v.clone() for k, v in kept[2].items()}]
    before = copy.deepcopy(twins.plain.module.state_dict())
    twins.steps(2)
    after = twins.plain.module.state_dict()
    assert_close(row, after["layers.2.weight"][3])
    assert_close(of_wrapper, twins.plain.state_dict())
    assert_close(of_part, twins.plain.module.layers[2].state_dict())
    for state in kept:
        assert_close(saved(state), after)
    for state in copies:
        assert {type(value) for value in state.values()} == {torch.Tensor}
        assert_close(state, before)
        state["layers.2.weight"].zero_()
    for state in copies[:2]:
        assert state["layers.0.weight"].data_ptr() == state["layers.1.weight"].data_ptr()
    twins.module.load_state_dict(kept[0])
    assert_same_state(twins)
    twins.module.load_state_dict(before)
    assert_close(kept[0], before)


@pytest.mark.ranks(2)
def test_a_state_dict_from_before_sharding_keeps_all_its_values():
    module = nn.Sequential(nn.Linear(130, 130), nn.BatchNorm1d(130)).to(world.device())
    kept = module.state_dict()
    before = copy.deepcopy(kept)
    model, optimizer = bucketred.shard(module, sgd(module.parameters()), stage=3)
    model(randn(4, 130)).square().sum().backward()
    optimizer.step()
    assert sharded_names(module) == ["0.weight"]
    assert not any(torch.equal(v.cpu(), before[k].cpu()) for k, v in module.state_dict().items())
    assert_close(kept, before)


@on_every_gather_backend
def test_every_kind_of_write_to_a_state_dict_changes_the_model():
    twins = mixed()
    writes = [
        lambda v: v.copy_(like(v)),
        lambda v: v.data.mul_(0.5).add_(like(v, 1), alpha=0.1),
        lambda v: v.lerp_(like(v, 2).to(world.device()), 0.25),
        lambda v: v.__setitem__(1, 0.25),
        lambda v: v.view(-1)[1::5].neg_(),
        lambda v: v.detach().t()[2:3].zero_(),
        lambda v: v.view(torch.int32)[:1].zero_(),
        lambda v: v[:0].zero_(),
        lambda v: torch.mul(like(v, 3), 0.3, out=v),
        lambda v: torch._foreach_add_([v[:1], v[2:]], 0.1),
        lambda v: nn.init.uniform_(v, 0.2, 0.2),
        torch.inference_mode()(lambda v: v.reshape(-1)[:2].fill_(0.4)),
    ]
    kept = twins.module.state_dict()
    for number, write in enumerate(writes):
        ours = kept if number % 2 else twins.module.state_dict()
        for state in (ours, twins.plain.module.state_dict()):
            for value in state.values():
                write(value)
        assert_same_state(twins)
        if number % 5 == 0:
            twins.steps(1)


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_a_collective_writes_to_a_state_dict():
    twins = sharded_chain(3)
    for module in (twins.module, twins.plain.module):
        for value in module.state_dict().values():
            dist.all_reduce(value)
    assert_same_state(twins)


@on_every_gather_backend
def test_a_write_that_differs_between_ranks_by_more_than_rounding_raises_and_changes_nothing():
    twins = sharded_chain(3)
    layer = twins.module.layers[0]
    entry, own = layer.state_dict()["weight"], like(layer.weight, world.rank())
    for write in (entry.copy_, layer.weight.data.copy_):
        with pytest.raises(bucketred.MismatchError, match="0.weight is given other .* on rank 1"):
            write(own)
    with pytest.raises(RuntimeError, match="rank 0's values win"):
        layer.load_state_dict({"weight": own}, strict=False)
    with pytest.raises(bucketred.MismatchError, match="elements 0 to 7 of layers.0.weight"):
        entry[world.rank()] = 0
    assert_close(entry, twins.plain.module.layers[0].weight.detach())
    assert_same_state(twins)
    entry.copy_(like(entry) * (1 + 2e-7 * world.rank()))
    assert torch.equal(entry, layer.weight)
    assert_close(entry, like(entry))


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("auto", "c10d"))
def test_arrays_of_a_state_dict_follow_the_model_and_refuse_writes_that_would_be_lost():
    twins = mixed()
    modules = twins.module, twins.plain.module
    ours, theirs = ({k: v.numpy() for k, v in each.state_dict().items()} for each in modules)
    with pytest.raises(ValueError, match="read-only"):
        ours["layers.0.weight"][0] = 0
    with twins.model.gathered(edit=True):
        twins.change(lambda module, _: module.layers[0].weight.data.mul_(2))
    assert_close(ours, theirs)
    twins.steps(2)
    assert_close(ours, theirs)
    twins.change(lambda module, _: module.layers[2].weight.data.copy_(randn(8, 8)))
    assert_close(ours, theirs)


@on_every_gather_backend
def test_a_kept_state_dict_follows_a_checkpoint_that_is_loaded():
    twins = mixed()
    kept, before = twins.module.state_dict(), copy.deepcopy(twins.plain.module.state_dict())
    with shared_folder() as folder:
        bucketred.save(folder / "checkpoint", twins.model)
        twins.steps(1)
        assert_close(kept, twins.plain.module.state_dict())
        bucketred.load(folder / "checkpoint", twins.model)
    assert_close(kept, before)


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("auto", "c10d"))
def test_a_write_to_a_state_dict_on_one_rank_raises_on_all_and_changes_nothing():
    twins = sharded_chain(3)
    entry = twins.module.state_dict()["layers.0.weight"]
    with pytest.raises(bucketred.MismatchError, match="different calls"):
        twins.optimizer.step() if world.rank() else entry.zero_()
    assert_close(entry, twins.plain.module.layers[0].weight.detach())
    twins.steps(1)


@on_every_gather_backend
def test_a_state_dict_and_an_edit_see_each_others_changes():
    twins = mixed()
    outside, weight = twins.module.state_dict(), twins.module.layers[2].weight
    with twins.model.gathered(edit=True):
        inside = twins.module.state_dict()
        outside["layers.2.weight"].fill_(1)
        inside["layers.2.weight"].add_(1)
        weight.data.add_(1)
        assert outside["layers.2.weight"].eq(3).all()
    inside["layers.2.weight"].add_(1)
    with pytest.raises(bucketred.Error, match="edit=True"), twins.model.gathered():
        twins.module.state_dict()["layers.2.weight"].zero_()
    for value in (weight, inside["layers.2.weight"], outside["layers.2.weight"]):
        assert value.eq(4).all()


@pytest.mark.ranks(2, device="cuda", backend="nccl")
def test_a_state_dict_that_all_ranks_took_or_wrote_is_saved_by_one_without_the_others():
    twins = mixed()
    with twins.model.gathered():
        inside = twins.module.state_dict()
    if world.rank() == 0:
        assert_close(saved(inside), twins.plain.module.state_dict())
    del inside
    state = twins.module.state_dict()
    on_host = {key: value.cpu() for key, value in state.items()}
    for each in (state, twins.plain.module.state_dict()):
        each["layers.2.weight"].mul_(2)
    if world.rank() == 0:
        assert_close(saved(state), twins.plain.module.state_dict())
    if world.is_on_card():  # There, torch's `cpu()` is a copy.
        assert_close(2 * on_host["layers.2.weight"], state["layers.2.weight"])
        on_host["layers.2.weight"].zero_()
    world.gather(None)
    twins.steps(1)


@pytest.mark.ranks(2)
def test_a_state_dict_may_be_assigned_to_a_module():
    twins = sharded_chain(3)
    other = Chain()
    other.load_state_dict(twins.module.state_dict(), assign=True)
    assert {type(each) for each in copy.deepcopy(other).parameters()} == {nn.Parameter}
    assert_close(weights_of(other), weights_of(twins.plain.module))
    twins.module.load_state_dict(twins.module.state_dict(), assign=True)
    twins.model, twins.optimizer = shard(twins.module, sgd(twins.module.parameters()))
    assert len(sharded_names(twins.module)) == 4
    twins.steps(2)


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_an_entry_becomes_the_data_of_its_own_parameter_and_of_no_other():
    twins = sharded_chain(3)
    layer, other = twins.module.layers[0], linear()
    entry = layer.state_dict()["weight"]
    twins.steps(1)
    with pytest.raises(bucketred.Error, match=r"Assign a \.clone"):
        other.weight.data = entry
    with pytest.raises(bucketred.Error, match=r"Assign a \.clone"):
        torch.empty(0).set_(entry)
    with twins.model.gathered(layer, edit=True):
        layer.weight.data = entry
    twins.steps(1)
    assert_close(entry, twins.plain.module.layers[0].weight.detach())


@on_every_gather_backend
def test_a_kept_state_dict_stays_with_the_last_values_when_an_edit_casts_the_model():
    twins = sharded_chain(3)
    kept, expected = twins.module.state_dict(), twins.plain.module.state_dict()
    twins.steps(1)
    with twins.model.gathered(edit=True):
        twins.change(lambda module, _: nn.init.ones_(module.double().layers[0].weight))
    assert_close(kept, expected)


# Before the engine.


def made_in_init(dtype):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(130, 130), nn.LayerNorm(130))

    with zero.Init(config_dict_or_path=STAGE_3, dtype=dtype):
        module = make()
    return module, make().to(world.device(), dtype)


def cast_by_data(module):
    for parameter in module.parameters():
        parameter.data = parameter.data.to(torch.float64)


@on_every_gather_backend
def test_a_cast_before_the_engine_applies_to_every_parameter_and_leaves_them_sharded():
    module, plain = made_in_init(torch.float32)
    x = randn(2, 130)
    for cast in (nn.Module.half, cast_by_data, nn.Module.bfloat16, lambda m: m.to(torch.float32)):
        cast(module), cast(plain)
        torch.testing.assert_close(weights_of(module), weights_of(plain), rtol=0, atol=0)
        assert sharded_names(module) == ["0.weight"]
    torch.testing.assert_close(module(x), plain(x))
    engine, *_ = bucketred.initialize(model=module, config=STAGE_3)
    torch.testing.assert_close(weights_of(module), weights_of(plain), rtol=0, atol=0)
    torch.testing.assert_close(engine(x), plain(x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_a_write_after_a_cast_keeps_every_bit_of_the_new_type(dtypes):
    def edit(module):
        with zero.GatheredParameters(module.parameters(), modifier_rank=0):
            module[0].weight.data.copy_(like(module[0].weight, 1))

    for write in (
        edit,
        lambda module: module.load_state_dict({k: like(v) for k, v in module.state_dict().items()}),
        lambda module: module.state_dict()["0.weight"][5].add_(0.001),
    ):
        module, plain = made_in_init(dtypes[0])
        for each in (module, plain):
            write(each.bfloat16().to(dtypes[1]))
        torch.testing.assert_close(weights_of(module), weights_of(plain), rtol=0, atol=0)
        assert bool(sharded_names(module)) == (dtypes[0] == torch.float32)


@pytest.mark.ranks(2, device="cuda", backend="nccl")
def test_a_move_before_the_engine_applies_to_every_parameter():
    module, plain = made_in_init(torch.float32)
    torch.testing.assert_close(weights_of(module.cpu()), weights_of(plain.cpu()))
    bucketred.initialize(model=module, config=STAGE_3)
    assert sharded_names(module) == ["0.weight"]
    torch.testing.assert_close(weights_of(module), weights_of(plain.to(world.device())))


@pytest.mark.ranks(2)
def test_an_engines_adapter_is_merged_and_unloaded_without_advice_about_shard():
    torch.manual_seed(0)
    base, head = nn.Linear(128, 128).requires_grad_(False), nn.Linear(128, 1)
    module = nn.Sequential(nn.Sequential(base), head).to(world.device())
    merged, optimizer = base.weight + 0.5, torch.optim.SGD(head.parameters())
    engine = bucketred.initialize(model=module, optimizer=optimizer, config=STAGE_3)[0]
    with pytest.raises(bucketred.Error, match="inside `with deepspeed.zero.Gath") as refusal:
        base.weight.data += 0.5
    assert "shard()" not in str(refusal.value)
    time.sleep(0.1 * world.rank())  # It still needs the slices of a rank that has merged.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with zero.GatheredParameters(module.parameters()):
            base.weight.data += 0.5
            module[0] = base
        assert torch.equal(base.weight, merged)
        engine.backward(engine(torch.ones(128, device=world.device())))
        engine.step()
    assert torch.equal(bucketred.full_state_dict(engine)["0.weight"], merged.cpu())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_a_modifier_rank_a_change_raises_unless_it_was_taken_back(dtype):
    module, plain = made_in_init(dtype)
    weight = module[0].weight
    with zero.GatheredParameters(module.parameters()):
        adapter = 0.01 * like(weight)
        weight.data += adapter
        weight.data -= adapter
        assert not torch.equal(weight, plain[0].weight)
    for parameter in module[0].parameters():
        reading = zero.GatheredParameters(parameter)
        with pytest.raises(bucketred.Error, match=r"0\.\w+ .*modifier_rank=0"), reading:
            parameter.data[3] += 0.01
    torch.testing.assert_close(weights_of(module), weights_of(plain), rtol=0, atol=0)
    with zero.GatheredParameters(weight, modifier_rank=0), zero.GatheredParameters(weight):
        weight.data.fill_(2)
    assert weight.eq(2).all()


# Cost.


@pytest.mark.ranks(2)
def test_parameters_that_an_edit_adds_or_replaces_take_rank_0s_values():
    twins = sharded_chain(3)
    layer = twins.module.layers[0]
    torch.manual_seed(world.rank())
    with twins.model.gathered(layer, edit=True):
        layer.weight, layer.adapter = nn.Parameter(randn(8, 8)), linear()
    with twins.model.gathered(layer.adapter):
        first, *others = world.gather({k: v.cpu() for k, v in weights_of(layer).items()})
    assert all(torch.equal(first[key], other[key]) for other in others for key in first)
    removed = layer.adapter
    del layer.adapter
    with pytest.raises(ValueError, match="not a part"), twins.model.gathered(removed):
        pass


def test_in_16_bits_rounding_is_told_from_an_edit_by_the_typical_weight():
    torch.manual_seed(0)
    old = torch.empty(256, 256).uniform_(-0.04, 0.04).bfloat16()
    delta, gain = (0.005 * torch.randn(256, 256)).bfloat16(), (1 + torch.randn(256, 1) / 20)
    gain = gain.bfloat16()
    assert compare.is_rounding(old, (old + delta) * gain / gain - delta)  # DoRA, merged and back.
    assert not compare.is_rounding(old, old * 0.98)
    old[0, 0] = 8  # An outlier must not hide that a token's row was reset.
    assert not compare.is_rounding(old, old.index_fill(0, torch.tensor(5), 0))


@pytest.mark.ranks(2)
def test_a_parameter_that_an_edit_resizes_takes_the_modifier_ranks_values():
    module, _ = made_in_init(torch.float32)
    with zero.GatheredParameters(module[0].weight, modifier_rank=1):
        module[0].weight.data = torch.full((3, 130), 1.0 + world.rank(), device=world.device())
    assert module[0].weight.eq(2).all()


@on_every_gather_backend
def test_in_a_loop_of_writes_only_the_first_walks_the_model():
    module = nn.ModuleList(linear(bias=False) for _ in range(520))
    model, optimizer = shard(module, sgd(module.parameters()))
    entries = {number: module[number].state_dict()["weight"] for number in range(4)}
    with (
        mock.patch.object(
            Reducer, "assemble", autospec=True, side_effect=Reducer.assemble
        ) as rounds,
        mock.patch.object(selection, "_all", side_effect=selection._all) as walks,
    ):
        for number, entry in entries.items():
            layer = module[number]
            with model.gathered(layer):
                pass
            with model.gathered(layer.weight, edit=True):
                nn.init.ones_(layer.weight)
            with zero.GatheredParameters(layer.weight, modifier_rank=0):
                layer.weight.data.add_(1)
            layer.load_state_dict({"weight": 2 * layer.weight})
            entry.add_(1)
            assert layer.weight.eq(5).all()
            layer.adapter = nn.Linear(2, 2, device=world.device())
            with model.gathered(layer.adapter.weight, edit=True):
                nn.init.zeros_(layer.adapter.weight)
            del layer.adapter
        assert rounds.call_count == 1
        assert [call.args[0] for call in walks.call_args_list].count(module) == 1
    for _ in range(1 + world.rank()):  # The next write serves the rank that has more to do.
        with model.no_sync():
            train(module[0])
    entries[1].zero_()
    optimizer.step()
    assert not module[1].weight.any()
    entries[2].zero_()
    train(module[0]) if world.rank() else model.reduce()  # Between writes, one has no batch.
    entries[2].add_(1)
    assert module[2].weight.eq(1).all()


@on_every_gather_backend
def test_a_write_to_one_of_many_stacked_experts_gathers_nothing():
    model, _ = shard(Bag(experts=randn(16, 8, 8)))
    entry, gathers = model.module.state_dict()["experts"], model.stats()["gathers"]
    for number, expert in enumerate(entry):
        expert.fill_(number)
    assert model.stats()["gathers"] == gathers
    assert model.module.experts.mean((1, 2)).tolist() == list(range(16))
