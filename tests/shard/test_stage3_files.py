"""Stage 3 from the meta device and to files: no rank holds the model, and no file holds a shard."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import bucketred
from bucketred.bench._run import recording
from support import world
from support.checkpoints import on_first, shared_folder
from support.models import Bag, Chain, batch, linear, train
from support.sharded import ShardedTwins, adamw, owned_states, sharded_chain, weights_of
from support.stage3 import llama, on_every_gather_backend, shard, sharded_names, tokens

save_file = pytest.importorskip("safetensors.torch").save_file

RELOAD = """
import sys
sys.modules["bucketred"] = None
import torch, transformers
folder = sys.argv[1]
expected = torch.load(f"{folder}/expected.pt")
pickled = torch.load(f"{folder}/pickled.pt", map_location="cpu", weights_only=False)
pretrained = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/pretrained")
for state in pretrained.state_dict(), pickled.state_dict(), torch.load(f"{folder}/state.pt"):
    torch.testing.assert_close(state, expected)
for model in pretrained, pickled:
    assert model.lm_head.weight is model.model.embed_tokens.weight
text = torch.arange(5)[None]
torch.testing.assert_close(pickled(text).logits, pretrained(text).logits)
"""


def stack(width=8, depth=3, device="meta"):
    with torch.device(device):
        layers = (nn.Linear(width, width) for _ in range(depth))
        return nn.Sequential(*layers, nn.BatchNorm1d(width))


def shard_blank(module, **options):
    return shard(module, adamw(module.parameters()), device=world.device(), **options)


def assert_state(model, expected):
    torch.testing.assert_close(bucketred.full_state_dict(model), expected, rtol=0, atol=0)


@pytest.mark.ranks(2, device="cuda", backend="nccl")
def test_what_one_rank_saves_is_whole_and_loads_without_bucketred():
    twins = ShardedTwins(llama(tie_word_embeddings=True), 3)
    twins.steps(1, lambda model: model(text := tokens(), labels=text).loss.backward())
    with shared_folder() as folder:
        with twins.model.serving():
            if world.rank() == 0:
                twins.module.save_pretrained(folder / "pretrained")
                torch.save(twins.module.state_dict(), folder / "state.pt")
                torch.save(twins.module, folder / "pickled.pt")
        if world.rank() == 0:
            torch.save(twins.plain.module.cpu().state_dict(), folder / "expected.pt")
            subprocess.run([sys.executable, "-c", RELOAD, folder], check=True)


@on_every_gather_backend
def test_a_copy_and_the_state_dict_of_a_part_are_whole():
    twins = sharded_chain(3)
    twins.module.layers[1].weight = twins.module.layers[0].weight
    twin, state = copy.deepcopy(twins.module), twins.module.layers.state_dict()
    assert not sharded_names(twin) and twin.layers[1].weight is twin.layers[0].weight
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    part = twins.module.layers[2].state_dict()["weight"]
    assert type(copy.deepcopy(part)) is torch.Tensor and part.is_cpu
    assert torch.equal(part, twins.plain.module.layers[2].weight.cpu())
    if world.rank() == 0:
        train(twin)


@on_every_gather_backend
def test_a_meta_model_is_filled_from_a_checkpoint_and_trains_on_bit_for_bit():
    def steps(model, optimizer):
        torch.manual_seed(world.rank())
        for _ in range(2):
            model(batch(torch.bfloat16)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    first = shard_blank(stack(device="cpu"), dtype=torch.bfloat16)
    second = shard_blank(stack(), dtype=torch.bfloat16)
    steps(*first)
    with shared_folder() as folder:
        for use in (lambda: second[0](batch()), second[0].state_dict):
            with pytest.raises(bucketred.Error, match=r"0\.weight .*meta.*load_safetensors"):
                use()
        with pytest.raises(bucketred.Error, match="meta device"):
            bucketred.save(folder / "saved", *second)
        bucketred.save(folder / "saved", *first)
        bucketred.load(folder / "saved", *second)
    steps(*first)
    steps(*second)
    assert_state(second[0], bucketred.full_state_dict(first[0]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", ["checkpoint", "safetensors"])
def test_no_rank_ever_holds_a_meta_model_whole(source):
    torch.manual_seed(0)
    whole = stack(128, 32, "cpu")
    size = sum(each.nbytes for each in whole.parameters())
    with shared_folder() as folder:
        # A file for each tensor, since the profiler counts all of a file that is mapped.
        state = whole.state_dict().items()
        on_first(lambda: [save_file({k: v}, folder / f"{k}.safetensors") for k, v in state])
        bucketred.save(folder / "saved", bucketred.DDP(copy.deepcopy(whole).to(world.device())))
        with recording(world.device()) as usage:
            usage.begin("all")
            model, _ = shard(stack(128, 32), device=world.device(), bucket_cap_mb=0.1)
            if source == "checkpoint":
                bucketred.load(folder / "saved", model)
            else:
                bucketred.load_safetensors(folder, model)
    assert usage.peaks["all"] < size * (1 / world.size() + 0.2)
    assert_state(model, whole.state_dict())


@pytest.mark.ranks(3)
def test_a_pretrained_model_in_several_files_fills_a_meta_model_and_its_masters():
    whole = llama(tie_word_embeddings=True)
    with torch.device("meta"):
        module = llama(tie_word_embeddings=True)
    model, optimizer = shard_blank(module, dtype=torch.bfloat16)
    with shared_folder() as folder:
        on_first(lambda: whole.save_pretrained(folder, max_shard_size="4KB"))
        assert len(list(folder.glob("*.safetensors"))) > 2
        assert bucketred.load_safetensors(folder, model, optimizer) == ([], [])
    part = owned_states(optimizer)[module.lm_head.weight]
    if part.region.start < part.region.stop:
        expected = whole.lm_head.weight.flatten()[part.region.start : part.region.stop]
        assert torch.equal(part.master.cpu(), expected)
    for parameter in whole.parameters():
        parameter.data = parameter.data.bfloat16()
    text = tokens()
    assert torch.equal(model(text).logits, whole.to(world.device())(text).logits)


@pytest.mark.ranks(2)
def test_files_that_do_not_fit_are_an_error_on_all_ranks_and_change_nothing():
    twins = sharded_chain(3, depth=2)
    good = {key: value.cpu() for key, value in weights_of(Chain(2)).items()}
    good = world.gather(good)[0]
    lacking = {key: value for key, value in good.items() if key != "layers.1.weight"}
    with shared_folder() as folder:

        def write():
            save_file({f"base.{key}": value for key, value in lacking.items()}, folder / "renamed")
            save_file(lacking, folder / "lacking")
            save_file({**good, "more": torch.ones(1)}, folder / "more")
            save_file({**good, "layers.1.weight": torch.ones(4, 16)}, folder / "shape")
            (folder / "cut").write_bytes((folder / "more").read_bytes()[:-9])
            (folder / "a.json").write_text(json.dumps({"weight_map": {"a": "gone"}}))
            (folder / "b.json").write_text("[")

        on_first(write)
        for name, message in [
            ("lacking", r"has layers\.1\.weight, which the files lack"),
            ("more", "have more, which the model lacks"),
            ("shape", r"shape \[4, 16\]"),
            ("cut", "is damaged"),
            ("a.json", "lists gone"),
            ("b.json", "is not an index"),
            ("absent", "does not exist"),
            ("", "has no safetensors file"),
        ]:
            with pytest.raises(bucketred.Error, match=message):
                bucketred.load_safetensors(folder / name, twins.model)
        twins.check()
        options = {"strict": False, "key_of": "base.{}".format}
        unmatched = bucketred.load_safetensors(folder / "renamed", twins.model, **options)
    assert unmatched == (["layers.1.weight"], [])
    twins.plain.module.load_state_dict(lacking, strict=False)
    twins.steps(1)


@on_every_gather_backend
def test_a_meta_model_is_initialised_a_layer_at_a_time_or_from_rank_0():
    torch.manual_seed(0)
    expected = stack(device=world.device())
    model, _ = shard_blank(stack())
    x = batch()
    torch.manual_seed(world.rank())
    for layer in model.module:
        with pytest.raises(bucketred.Error, match="has no values yet"):
            model(x)
        with model.gathered(layer, edit=True):
            layer.reset_parameters()
    assert_state(model, {key: value.cpu() for key, value in expected.state_dict().items()})
    module = stack() if world.rank() else copy.deepcopy(expected)
    options = {"init_sync": False, "forward_sync_buffers": False}
    assert_state(shard_blank(module, **options)[0], bucketred.full_state_dict(model))
    train(model)


@pytest.mark.ranks(2)
def test_a_meta_buffer_that_nothing_would_fill_is_refused():
    module = nn.Sequential(linear(), nn.Identity())
    module[1].register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(bucketred.Error, match=r"1\.table is on the meta device"):
        shard(module)
    assert module[1].table.is_meta and not sharded_names(module)


@pytest.mark.ranks(2)
def test_small_and_boolean_tensors_that_are_still_blank_are_not_used_or_saved():
    module = stack(depth=1)[:1]
    module.register_buffer("mask", torch.ones(3, dtype=torch.bool, device="meta"))
    model, _ = shard(module, device=world.device(), bucket_cap_mb=1)
    for name, fill in [("0.weight", module[0].reset_parameters), ("mask", module.mask.zero_)]:
        for use in (module.state_dict, lambda: module(batch())):
            with pytest.raises(bucketred.Error, match=f"{name} was made on the meta device"):
                use()
        with model.gathered(edit=True):
            fill()
    train(model)


@pytest.mark.ranks(2)
def test_an_optimizer_with_state_on_the_meta_device_is_refused_with_a_fix_that_works():
    module = stack(depth=1)[:1]
    optimizer = torch.optim.Adagrad(module.parameters(), lr=0.3, initial_accumulator_value=5)
    with pytest.raises(bucketred.Error, match=r"optimizer\.state\.clear\(\)"):
        shard(module, optimizer, device=world.device())
    optimizer.state.clear()
    model, optimizer = shard(module, optimizer, device=world.device())
    with model.gathered(edit=True):
        nn.init.ones_(module[0].weight)
        nn.init.ones_(module[0].bias)
    for expected in (1 - 0.3 * 2 / 9**0.5, 0.8 - 0.3 * 2 / 13**0.5):
        optimizer.zero_grad()
        model(torch.full_like(module[0].weight[:1], 2)).sum().backward()
        optimizer.step()
        weight = module[0].weight.clone()
        torch.testing.assert_close(weight, torch.full_like(weight, expected))


@pytest.mark.ranks(2)
def test_a_tensor_may_be_built_from_several_in_the_files():
    parts = {f"experts.{number}": torch.full((5, 8), float(number)) for number in range(3)}
    model, _ = shard(Bag(stacked=torch.empty(3, 5, 8, device="meta")), device=world.device())

    def build(name, read):
        return torch.stack([read(key) for key in parts])

    with shared_folder() as folder:
        on_first(lambda: save_file(parts, folder / "model.safetensors"))
        assert bucketred.load_safetensors(folder, model, build=build) == ([], [])
    assert_state(model, {"stacked": torch.stack([*parts.values()])})
