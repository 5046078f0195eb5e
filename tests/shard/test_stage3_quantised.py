"""Weights of bitsandbytes and torchao at stage 3, against the same model in one process."""

import copy
import functools
import gc
import importlib
import io
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from bucketred import _C
from support import world
from support.checkpoints import shared_folder
from support.engines import LOW_BIT
from support.frameworks import alone, launched, training_arguments

if not (LOW_BIT / "bitsandbytes").exists():
    pytest.skip("`make test-long` installs bitsandbytes and torchao", allow_module_level=True)

on_two_ranks = pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo")

WIDTH = 256
BITSANDBYTES = ["nf4", "fp4-nested", "nf4-nested-in-bf16", "8bit"]
TORCHAO = ["int8", "int4", "float8", "NF4"]
OLD = Path(__file__).parent.parent / "data" / "106b7d0"


@functools.cache
def libraries():
    """On a rank, since these tests' ranks serve no others. Frameworks have looked for them."""
    sys.path.append(str(LOW_BIT))
    for name in ("transformers.utils.import_utils", "peft.import_utils"):
        for each in vars(sys.modules[name]).values() if name in sys.modules else ():
            getattr(each, "cache_clear", lambda: None)()
    import bitsandbytes
    import torchao.quantization

    if quantiser := sys.modules.get("transformers.quantizers.quantizer_torchao"):
        importlib.reload(quantiser)
    return bitsandbytes.nn, torchao.quantization


def quantised_linear(kind, width):
    bnb, ao = libraries()
    if kind == "8bit":
        return bnb.Linear8bitLt(width, width, has_fp16_weights=False).to("cpu")
    if kind in BITSANDBYTES:
        storage = torch.bfloat16 if "bf16" in kind else torch.uint8
        return bnb.Linear4bit(width, width, False, None, "nested" in kind, kind[:3], storage).to(
            "cpu"
        )
    layer = nn.Linear(width, width).requires_grad_(False)
    if kind == "parametrized":
        from bitsandbytes.nn.parametrize import replace_parameter_4bit

        replace_parameter_4bit(layer, "weight", compress_statistics=True)
        return layer
    if kind == "NF4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        layer.weight = nn.Parameter(to_nf4(layer.weight, 64, 16), requires_grad=False)
        return layer
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "float8": ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(layer, configs[kind])
    del layer.extra_repr  # It cannot be pickled.
    return layer


class Adapted(nn.Module):
    """Frozen experts between two layers that train."""

    def __init__(self, kind, seed=0, width=WIDTH, experts=3):
        super().__init__()
        libraries()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 4)
        self.experts = nn.ModuleList(quantised_linear(kind, width) for _ in range(experts))
        self.experts.requires_grad_(False)

    def forward(self, rank=0):
        """Rank 0 runs one expert, and rank 1 another twice under checkpointing."""
        x = self.first(torch.linspace(-1, rank, 12).view(3, 4).to(self.first.weight.dtype))
        if rank == 0:
            x = self.experts[0](x)
        for is_reentrant in (False, True) if rank else ():
            x = checkpoint(self.experts[1], x.tanh(), use_reentrant=is_reentrant)
        return self.last(x).float().square().mean()


def outputs(module):
    with torch.no_grad():
        x = torch.linspace(-1, 1, module.last.in_features).expand(2, -1).contiguous()
        return torch.stack([expert(x) for expert in module.experts])


def bytes_in_tensors():
    """Of all that Python can reach. Slices are not among them."""
    gc.collect()
    storages = {}
    for each in gc.get_objects():
        is_dense = issubclass(type(each), torch.Tensor) and not hasattr(each, "__tensor_flatten__")
        if is_dense and not _C.sharded_storage(each):
            for tensor in (each, each._base) if each._base is not None else (each,):
                if not (_C.sharded_storage(tensor) or hasattr(tensor, "__tensor_flatten__")):
                    storage = tensor.untyped_storage()
                    storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())


@pytest.fixture(scope="module", autouse=True)
def _needs_frameworks():
    pytest.importorskip("peft")


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


@on_two_ranks
@pytest.mark.parametrize("kind", [*BITSANDBYTES, "parametrized", *TORCHAO])
def test_a_quantised_model_is_freed_and_trains_as_in_one_process(kind):
    reference = Adapted(kind)
    gc.freeze()
    module = Adapted(kind, seed=world.rank())
    before = bytes_in_tensors()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Stage 3 leaves")
        model, optimizer = bucketred.shard(module, sgd(module), 3, bucket_cap_mb=0.05)
    trained = sum(p.nbytes for p in module.parameters() if p.requires_grad)
    assert bytes_in_tensors() - trained < (before - trained) / 10
    for _ in range(2):
        model(world.rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert bytes_in_tensors() - 2 * trained < (before - trained) / 10
    for _ in range(2):
        (reference(0) / 2 + reference(1) / 2).backward()
        sgd(reference).step()
        reference.zero_grad()
    torch.testing.assert_close(module.first.weight.clone(), reference.first.weight)

    expected, stream = outputs(reference), io.BytesIO()
    assert torch.equal(outputs(module.to("cpu")), expected)
    if kind in TORCHAO:
        with pytest.raises(bucketred.Error, match="is sharded"):
            module.experts[0].to("meta")
    with torch.autocast("cpu"):
        assert torch.equal(outputs(module), outputs(reference))
    with model.gathered():
        assert torch.equal(outputs(module), expected)
    copied = copy.deepcopy(module)
    assert type(copied.experts[0].weight) is type(reference.experts[0].weight)
    assert torch.equal(outputs(copied.to("cpu")), expected)
    if kind != "parametrized":  # Torch refuses to pickle those.
        torch.save(module, io.BytesIO())
    assert not any(map(_C.sharded_storage, module.experts[0].state_dict().values()))
    torch.save(module.state_dict(), stream)
    stream.seek(0)
    # Some releases of Python 3.11 pickle an enum, as torchao's float8 weights have, by `getattr`.
    with torch.serialization.safe_globals([getattr]):
        loaded = torch.load(stream)
    for state in (loaded, bucketred.full_state_dict(model)):
        assert_same_bits(state, reference.state_dict())
    module.load_state_dict(bucketred.full_state_dict(model), strict=False)
    for options in ({"keep_whole": module.experts[1]}, {"offload_parameters": True}):
        bucketred.shard(module, stage=3, **options)
        assert torch.equal(outputs(module), expected)


def assert_same_bits(state, expected):
    assert state.keys() == expected.keys()
    for key in (key for key in state if key.startswith("experts")):
        assert type(state[key]) is type(expected[key])
        names = getattr(state[key], "__tensor_flatten__", lambda: [["data"]])()[0]
        for name in names:
            ours, theirs = (getattr(s[key], name).reshape(-1) for s in (state, expected))
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), key


@on_two_ranks
@pytest.mark.parametrize(
    "kind", ["nf4", "nf4-nested-in-bf16", "8bit", "parametrized", "int4", "NF4"]
)
def test_a_checkpoint_has_the_scales_and_loads_at_any_size_and_stage(kind):
    expected = outputs(Adapted(kind))
    own = [dist.new_group([rank]) for rank in range(2)][world.rank()]
    with shared_folder() as folder:
        model, _ = bucketred.shard(Adapted(kind), stage=3)
        bucketred.save(folder / "sharded", model)
        bucketred.save(folder / "adapters", model, omit_frozen=True)
        whole = bucketred.DDP(Adapted(kind, world.rank()))
        assert torch.equal(outputs(whole.to("cpu").module), expected)
        bucketred.save(folder / "whole", whole)
        for name in ("sharded", "whole"):
            for wrap in (
                bucketred.DDP,
                lambda module: bucketred.shard(module, stage=3)[0],
                lambda module: bucketred.shard(module, stage=3, process_group=own)[0],
            ):
                model = wrap(Adapted(kind, seed=5))
                other = outputs(model.module)
                bucketred.load(folder / "adapters", model)
                assert torch.equal(outputs(model.module), other)
                bucketred.load(folder / name, model)
                assert torch.equal(outputs(model.module), expected)


@on_two_ranks
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_ranks_may_run_different_layers_that_cast_their_biases(stage):
    def build(kind):
        module = Adapted(kind, width=128, experts=2)
        for number in range(2 * (kind == "nf4")):
            module.experts[number] = libraries()[0].Linear4bit(128, 128, True, torch.bfloat16)
        for expert in module.experts.to("cpu"):
            expert.bias.data = expert.bias.data.half()
        module.experts[0].bias.requires_grad_(False)
        module.experts[1].bias.requires_grad_(True)
        return module

    for kind in ("nf4", "8bit"):
        module, reference = build(kind), build(kind)
        if stage:
            model, optimizer = bucketred.shard(module, sgd(module), stage, bucket_cap_mb=0)
        else:
            model, optimizer = bucketred.DDP(module), sgd(module)
        before = module.experts[1].bias.clone()
        (loss := model(world.rank())).backward()
        optimizer.step()
        assert loss == reference(world.rank())
        (reference(0) / 2 + reference(1) / 2).backward()
        torch.testing.assert_close(
            module.experts[1].bias.float(),
            before.float() - 0.1 * reference.experts[1].bias.grad.float(),
            atol=1e-4,
            rtol=0,
        )
        assert not torch.equal(module.experts[1].bias, before)
        assert all(type(expert.bias) is nn.Parameter for expert in module.experts)
        assert b"bucketred" not in pickle.dumps(module)


def all_kinds(seed):
    kinds = ["nf4-nested-in-bf16", "8bit", "int8"]
    return nn.ModuleList(Adapted(kind, seed, width=128, experts=1) for kind in kinds)


@on_two_ranks
def test_a_checkpoint_from_when_these_weights_were_whole_loads():
    model, _ = bucketred.shard(all_kinds(seed=5), stage=3)
    bucketred.load(OLD / "quantised", model)
    for ours, theirs in zip(model.module, all_kinds(seed=0), strict=True):
        torch.testing.assert_close(outputs(ours), outputs(theirs))


@on_two_ranks
@pytest.mark.parametrize("kind", ["nf4-nested-in-bf16", "8bit", "int8"])
def test_an_engine_casts_no_packed_bits_and_resumes(kind):
    def start(seed, stage=3, module=None):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "Adam"},
            "fp16": {"enabled": True, "initial_scale_power": 2},
            "zero_optimization": {"stage": stage},
        }
        module = module or Adapted(kind, seed)
        return bucketred.initialize(
            model=module, model_parameters=module.parameters(), config=config
        )[0]

    engine, other = start(0), start(5)
    engine.backward(engine(1))
    engine.step()
    state = {k: v for k, v in bucketred.full_state_dict(engine).items() if "bias" not in k}
    assert_same_bits(state, {k: v for k, v in Adapted(kind).state_dict().items() if k in state})
    with shared_folder() as folder:
        engine.save_checkpoint(folder)
        other.load_checkpoint(folder)
    loss = engine(0)
    assert other(0) == loss
    assert start(0, stage=2, module=other.module)(0) == loss


@on_two_ranks
@pytest.mark.parametrize("kind", ["nf4", "fp4-nested"])
def test_inference_on_a_cpu_does_not_repack_a_sharded_weight(kind):
    libraries()
    from bitsandbytes.functional import _convert_weight_packed_for_cpu as repack

    module = Adapted(kind).eval()
    expected = outputs(Adapted(kind))
    for expert in module.experts:
        expert.support_avx512bf16_for_cpu = True
    weight = module.experts[0].weight
    weight.data, _ = repack(weight.data, weight.quant_state)  # As an earlier forward has.
    bucketred.shard(module, stage=3)
    assert torch.equal(outputs(module)[1:], expected[1:])
    torch.testing.assert_close(outputs(module), expected, atol=0.02, rtol=0)


@on_two_ranks
@pytest.mark.parametrize("kind", ["4bit", "8bit", "torchao"])
def test_qlora_trains_generates_saves_and_merges(kind):
    _, ao = libraries()
    import peft
    import transformers

    from bucketred.integrations.transformers import Trainer

    def load(path, **options):
        return transformers.LlamaForCausalLM.from_pretrained(path, **options)

    def adapted():
        if kind == "torchao":
            how = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig())
        else:
            options = {f"load_in_{kind}": True, "bnb_4bit_use_double_quant": True}
            how = transformers.BitsAndBytesConfig(**options, llm_int8_threshold=0.0)
        return load(saved / "base", quantization_config=how)

    def train(trainer, place, batch, **options):
        base = adapted()
        torch.manual_seed(1)
        lora = peft.LoraConfig(
            r=2,
            init_lora_weights=False,
            target_modules=["up_proj", "q_proj"],
            use_dora=kind == "4bit",
        )
        model = peft.get_peft_model(base, lora)
        options |= {"optim": "sgd", "gradient_checkpointing": True, "max_steps": 1}
        args = training_arguments(transformers.TrainingArguments, place, batch, **options)
        trainer(model, args, train_dataset=[{"input_ids": t, "labels": t} for t in text]).train()
        return model.eval()

    torch.manual_seed(0)
    text = torch.randint(160, (4, 6))
    sizes = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    config.tie_word_embeddings = kind != "torchao"
    auto = ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping")
    settings = {**dict.fromkeys(auto, "auto"), "zero_optimization": {"stage": 3}}
    with alone() as folder, shared_folder() as saved:
        transformers.LlamaForCausalLM(config).save_pretrained(saved / "base")
        world.gather("saved")
        reference = train(transformers.Trainer, folder, 2)
        try:
            with launched() as shared:
                model = train(Trainer, shared, 1, deepspeed=settings)
        finally:
            sys.modules["transformers.integrations.deepspeed"].unset_hf_deepspeed_config()
        weight = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
        with pytest.raises(RuntimeError, match="is sharded"):
            getattr(weight, "qdata", weight).data_ptr()
        assert model.get_nb_trainable_parameters() == reference.get_nb_trainable_parameters()
        with torch.no_grad():
            torch.testing.assert_close(
                model(text).logits, reference(text).logits, atol=2e-3, rtol=0
            )
        length = {"max_new_tokens": 2 + world.rank(), "do_sample": False}
        assert torch.equal(*(each.generate(text[:1], **length) for each in (model, reference)))
        merged, expected = model.merge_and_unload(), reference.merge_and_unload()
        torch.testing.assert_close(merged(text).logits, expected(text).logits, atol=2e-2, rtol=0)
        assert merged.config.tie_word_embeddings == config.tie_word_embeddings

        base = adapted()
        logits = base(text).logits
        bucketred.shard(base, stage=3)
        base.save_pretrained(saved / "quantised")
        world.gather("saved")
        assert torch.equal(load(saved / "quantised")(text).logits, logits)
        other, _ = bucketred.shard(merged, stage=3)
        bucketred.load_safetensors(saved / "quantised", other)
        assert torch.equal(other(text).logits, logits)
