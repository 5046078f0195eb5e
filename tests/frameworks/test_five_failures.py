"""The examples in examples/failures on two ranks, against one process.

Adam and clipping both hide a gradient's scale from the weights, so the norms are compared too.
"""

import ast
import json
import re
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import bucketred
from bucketred._shard.unshard.sharded_param import ShardedTensor
from support import commands, world
from support.failures import FOLDER, LossScale, PlainFp16, example, weights_of
from support.frameworks import alone, launched, on_two_ranks
from support.oracle import assert_same_on_all_ranks

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

# With this, the stock Trainer takes its `deepspeed` argument to bucketred.
from bucketred.integrations.transformers import Seq2SeqTrainer  # noqa: E402

# The example has to set a variable before FairScale is imported.
needs_fairscale = pytest.mark.skipif(not find_spec("fairscale"), reason="needs FairScale")

STEPS = 4
MAX_NORM = 0.5  # In all the examples.
# Relative, for losses and norms, and for a tensor as a part of the way that it has moved.
FP32 = {"figures": 2e-5, "weights": 1e-3}
FP16 = {"figures": 3e-3, "weights": 0.1}  # A norm's weights move by only a few roundings.


def assert_same_figures(what, ours, theirs, tolerance):
    """A step that overflowed has None for a norm."""
    assert [a is None for a in ours] == [b is None for b in theirs], f"{what}: {ours} != {theirs}"
    errors = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True) if b is not None]
    assert all(error < tolerance["figures"] for error in errors), f"{what}: {ours} != {theirs}"
    print(f"The {what} differ by at most {max(errors):.1e} of their size.")


def assert_same_training(ours, theirs, start, tolerance):
    """Each tensor is close for how far it has moved, so one that has not must be equal."""
    assert ours.keys() == theirs.keys()
    assert_same_on_all_ranks(ours)
    moved = {name: (theirs[name].double() - start[name]).norm().item() for name in ours}
    # A key's bias has no gradient but rounding, which Adam amplifies.
    least = 0.05 * torch.tensor([way for way in moved.values() if way]).median().item()
    parts = []
    for name, way in moved.items():
        distance = (ours[name].double() - theirs[name]).norm().item()
        assert way or not distance, f"{name} has changed, and did not in one process"
        parts.append((distance / max(way, least), name))
    worst, name = max(parts)
    assert worst < tolerance["weights"], f"{name} is off by {worst} of the way that it moved"
    print(f"The weights differ by at most {worst:.1e} of the way that they moved, in {name}.")


def whole_weights(wrapper):
    state = bucketred.full_state_dict(wrapper)
    return {name: state[name] for name, _ in wrapper.module.named_parameters()}


def sharded(wrapper):
    return {
        name
        for name, weight in wrapper.module.named_parameters()
        if isinstance(weight, ShardedTensor)
    }


# With a Trainer


def in_one_process(script, *flags):
    """The stock Trainer, on both ranks' samples."""
    with alone():
        return script.main([f"--steps={STEPS}", "--batch-size=4", *flags])


def with_config(script, config, *flags, steps=STEPS):
    with launched(), mock.patch.object(example("shared"), "import_deepspeed"):
        return script.main([f"--steps={steps}", f"--deepspeed={FOLDER / config}", *flags])


def logged(history, key):
    return [float(entry[key]) for entry in history if key in entry]


def assert_same_log(history, reference, tolerance=FP32):
    expected = reference.state.log_history
    assert min(logged(expected, "grad_norm")) > MAX_NORM
    for what, key in [("losses", "loss"), ("norms", "grad_norm")]:
        assert_same_figures(what, logged(history, key), logged(expected, key), tolerance)


@on_two_ranks
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("stage", [2, 3])
def test_minicpm_v_with_a_tower_that_is_called_for_each_sample(stage, lora):
    if lora:
        pytest.importorskip("peft")
    script, flags = example("minicpm_v"), ["--lora"] * lora
    start, reference = weights_of(script.build_model(lora)), in_one_process(script, *flags)
    trainer = with_config(script, f"zero{stage}.json", *flags)
    engine = trainer.model_wrapped
    assert_same_log(trainer.state.log_history, reference)
    assert_same_training(whole_weights(engine), weights_of(reference.model), start, FP32)

    trained = {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    checkpointed = {name for name in trained if re.search(r"vpm\..*layers", name)}
    assert engine.stats()["repeated_arrivals"] == STEPS * len(checkpointed) > 0
    assert any("lora_" in name for name in trained) == lora
    assert bool(sharded(engine) & checkpointed) == (stage == 3)
    assert bool(sharded(engine) - trained) == (stage == 3 and lora)


@on_two_ranks
def test_xcomposer2_in_fp16_with_text_on_one_rank_and_images_on_the_other():
    script, steps = example("xcomposer2"), 8

    def loss_of(module, batch):
        return module(**{k: v.half() if k == "images" else v for k, v in batch.items()})["loss"]

    plain = PlainFp16(
        script.build_model(),
        loss_of,
        LossScale(2**19),
        MAX_NORM,
        decays=lambda name: "norm" not in name and "bias" not in name,
        lr=3e-3,
        eps=1e-5,
        weight_decay=0.1,
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(plain.optimizer, lambda step: 1 - step / steps)
    batches = script.batches()
    for first in range(0, 4 * steps, 4):
        if plain.step([batches[first + rank : first + 4 : 2] for rank in range(2)]):
            scheduler.step()
    taken = [step for step, norm in enumerate(plain.norms) if norm is not None]
    saw_images = {tuple("projector.0.bias" in names for names in plain.used[n]) for n in taken}
    assert saw_images == {(True, True), (True, False), (False, False)}

    trainer = with_config(script, "zero2.json", steps=steps)
    engine, history = trainer.model_wrapped, trainer.state.log_history[:steps]
    assert engine.skipped_steps == steps - len(taken) > 1
    assert engine.optimizer.cur_scale == plain.scales[-1] < 2**19
    assert_same_figures("losses", logged(history, "loss"), plain.losses, FP16)
    norms = logged([history[step] for step in taken], "grad_norm")
    assert_same_figures("norms", norms, [plain.norms[step] for step in taken], FP16)
    assert_same_training(whole_weights(engine), weights_of(plain.module), plain.start, FP16)
    assert min(norms) > MAX_NORM
    for counter in ("repeated_arrivals", "missing_gradients", "unused_gradients"):
        assert engine.stats()[counter] > 0


@on_two_ranks
def test_mt5_at_stage_3():
    script = example("mt5")
    start, reference = weights_of(script.build_model()), in_one_process(script)
    trainer = with_config(script, "zero3.json")
    engine = trainer.model_wrapped
    assert_same_log(trainer.state.log_history, reference)
    assert_same_training(whole_weights(engine), weights_of(reference.model), start, FP32)
    assert "shared.weight" in sharded(engine)


@needs_fairscale
@on_two_ranks
def test_mt5_in_fairscale_inside_the_wrapper():
    script = example("mt5")
    start, reference = weights_of(script.build_model()), in_one_process(script)
    with launched(), mock.patch.object(script.transformers, "Seq2SeqTrainer", Seq2SeqTrainer):
        trainer = script.main([f"--steps={STEPS}", "--fairscale"])
    assert type(trainer.model_wrapped) is bucketred.DDP
    [held] = trainer.model_wrapped.parameters()
    assert 2 * held.numel() == sum(map(torch.numel, start.values()))
    assert_same_log(trainer.state.log_history, reference)
    state = trainer.model.state_dict()
    ours = {name: state[name] for name in start}
    assert_same_training(ours, weights_of(reference.model), start, FP32)


@needs_fairscale
@on_two_ranks
def test_mt5_in_fairscale_saves_and_resumes_each_ranks_slices():
    script, states = example("mt5"), []
    with launched() as folder:
        for checkpoint in (None, f"{folder}/checkpoint-2"):
            args = script.shared.training_arguments(transformers.Seq2SeqTrainingArguments, 4, None)
            args.output_dir, args.save_strategy, args.save_steps = folder, "steps", 2
            model = script.in_fairscale(script.build_model(), args.device)
            trainer = Seq2SeqTrainer(model=model, args=args, train_dataset=script.samples())
            trainer.model_accepts_loss_kwargs = False
            trainer.train(resume_from_checkpoint=checkpoint)
            states.append({name: value.clone() for name, value in model.state_dict().items()})
            world.gather("saved")
    assert not states[0]["shared.weight"].equal(script.build_model().shared.weight)
    torch.testing.assert_close(*states, rtol=0, atol=0)


@needs_fairscale
def test_mt5_in_fairscale_as_a_user_launches_it():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    script = [FOLDER / "mt5.py", "--fairscale", f"--steps={STEPS}"]
    result = commands.python(*torchrun, "-m", "bucketred.patch", *script)
    assert result.returncode == 0, result.stderr
    assert "on bucketred's" in result.stdout
    history = map(ast.literal_eval, re.findall(r"\{'loss'.*?\}", result.stdout))
    reference = in_one_process(example("mt5"))
    assert_same_log(list(history), reference, {"figures": 1e-3})  # It prints four digits.


@needs_fairscale
@on_two_ranks
def test_mt5_in_fairscale_fails_in_stock_ddp():
    """Before any collective of backward, so the ranks can go on to the next test."""
    with launched(), pytest.raises(RuntimeError, match=r"bucket_view.numel\(\) INTERNAL ASSERT"):
        example("mt5").main(["--steps=1", "--fairscale"])


# With initialize


def plain_run(script, module, steps):
    config = json.loads(script.CONFIG.read_text())
    scale = LossScale(
        2 ** config["fp16"]["initial_scale_power"], config["fp16"]["loss_scale_window"]
    )
    plain = PlainFp16(module, script.loss_of, scale, MAX_NORM, lr=1e-3, eps=1e-5, weight_decay=0.1)
    for batches in zip(*(script.batches(rank, steps) for rank in range(2)), strict=True):
        plain.step([[batch] for batch in batches])
    return plain


def assert_same_run(engine, steps, plain):
    losses, norms, scales = map(list, zip(*steps, strict=True))
    assert scales == plain.scales
    assert engine.skipped_steps == plain.norms.count(None) > 1
    assert max(filter(None, norms)) > MAX_NORM
    assert_same_figures("losses", losses, plain.losses, FP16)
    assert_same_figures("norms", norms, plain.norms, FP16)
    assert_same_training(whole_weights(engine), weights_of(plain.module), plain.start, FP16)


@on_two_ranks
def test_beit3_at_stage_1_with_an_unused_branch():
    script, count = example("beit3"), 10
    plain = plain_run(script, script.build_model(), count)
    engine, steps = script.train(bucketred.initialize, count)
    assert_same_run(engine, steps, plain)
    assert steps[0].scale > min(step.scale for step in steps) < steps[-1].scale

    weights = whole_weights(engine)
    untouched = {name for name in weights if weights[name].equal(plain.start[name])}
    assert untouched == {name for name in weights if "text" in name.split(".")}
    assert engine.stats()["unused_gradients"] == count * len(untouched) > 0


@on_two_ranks
@pytest.mark.parametrize("stacked", [False, True], ids=["modules", "stacked"])
def test_mixtral_at_stage_3_with_idle_experts(stacked):
    script, count = example("mixtral"), 10
    module, chosen = script.build_model(stacked), []
    for layer in module.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, x: chosen.append(x[1].unique()))
    plain = plain_run(script, module, count)
    engine, steps = script.train(bucketred.initialize, count, stacked)
    assert_same_run(engine, steps, plain)

    assert sum(len(experts) < script.EXPERTS for experts in chosen) > len(chosen) / 2
    assert {name for name in plain.start if ".experts." in name} <= sharded(engine)
    # A stacked tensor has a gradient if any of its experts has a token.
    for counter in ("missing_gradients", "unused_gradients"):
        assert (engine.stats()[counter] > 0) == (not stacked)


@on_two_ranks
@pytest.mark.parametrize("stacked", [False, True], ids=["modules", "stacked"])
def test_an_expert_that_no_rank_used_is_skipped_only_if_it_has_tensors_of_its_own(stacked):
    script = example("mixtral")
    module, chosen = script.build_model(stacked), set()
    adam = {"type": "Adam", "params": {"lr": 0.1, "weight_decay": 0.5}}
    config = {"train_batch_size": 2, "optimizer": adam, "zero_optimization": {"stage": 3}}
    experts = module.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, x: chosen.update(x[1].flatten().tolist()))

    def down_projections():
        if stacked:
            return experts.down_proj.detach().clone()
        return torch.stack([expert.w2.weight.detach() for expert in experts])

    before = down_projections()
    engine, *_ = bucketred.initialize(
        model=module, model_parameters=module.parameters(), config=config
    )
    engine.backward(script.loss_of(engine, {"tokens": torch.tensor([[2 + world.rank(), 2]])}))
    engine.step()
    after = down_projections()
    idle = sorted(set(range(script.EXPERTS)).difference(*world.gather(chosen)))
    assert idle and not after.equal(before)
    decay = 1 - 0.1 * 0.5 if stacked else 1
    torch.testing.assert_close(after[idle], decay * before[idle], atol=0, rtol=1e-6)


# Without the tool that fails


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("minicpm_v", ["--deepspeed=zero2.json"]),
        ("xcomposer2", ["--deepspeed=zero2.json"]),
        ("mt5", ["--deepspeed=zero3.json"]),
        ("beit3", []),
    ],
)
def test_an_example_says_that_deepspeed_is_missing(name, flags, monkeypatch):
    script = example(name)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(SystemExit, match="DeepSpeed is not installed"):
        script.main(flags)


def test_mixtral_says_that_colossalai_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "colossalai", None)
    with pytest.raises(SystemExit, match="--gemini needs ColossalAI"):
        example("mixtral").train_on_gemini(torch.device("cpu"), 1, stacked=False)
