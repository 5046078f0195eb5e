"""Trainers with a DeepSpeed config on two ranks, against the stock class in one process."""

import contextlib
import functools
import gc
import json
import math
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bucketred
from support import world
from support.engines import STAGES
from support.frameworks import (
    alone,
    assert_same_weights,
    launched,
    logged,
    on_two_ranks,
    on_two_ranks_and_cards,
)

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from bucketred.integrations.transformers import Trainer  # noqa: E402
from support import fine_tuning  # noqa: E402
from support.fine_tuning import ADAM, DECAY, STEPS, arguments, config, make  # noqa: E402

Llama = transformers.LlamaForCausalLM
SAVES = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}


@contextlib.contextmanager
def job():
    """Yields a shared folder, whose "base" is the pretrained model."""
    model = fine_tuning.pretrained()
    try:
        with launched() as folder:
            if world.rank() == 0:
                with alone():
                    model.save_pretrained(f"{folder}/base")
            world.gather("saved")
            yield Path(folder)
    finally:
        sys.modules["transformers.integrations.deepspeed"].unset_hf_deepspeed_config()


def with_lora(model):
    torch.manual_seed(2)
    lora = peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def unchanged(model):
    return model


@functools.cache
def one_process(adapt=unchanged):
    with alone() as folder:
        args = arguments(folder, batch=4, **SAVES)
        trainer = make(transformers.Trainer, adapt(fine_tuning.pretrained()), args)
        trainer.train()
    return trainer


def on_ranks(folder, settings, kind=Trainer, adapt=unchanged, **options):
    args = arguments(str(folder / "run"), deepspeed=settings, **options)
    return make(kind, adapt(Llama.from_pretrained(folder / "base")), args)


def is_sharded(parameter):
    return type(parameter).__name__ == "ShardedParameter"


def load_plainly(path):
    sys.modules["transformers.integrations.deepspeed"].unset_hf_deepspeed_config()
    return Llama.from_pretrained(path)


@on_two_ranks
def test_accelerate_trains_with_every_optimizer_and_scheduler_that_it_prepares():
    import accelerate

    from bucketred.integrations.deepspeed.package import activation

    def parts(module):
        optimizers = [torch.optim.SGD([p], lr=0.1) for p in module.parameters()]
        return *optimizers, *(torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers)

    activation.activate()
    settings = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    settings |= {"gradient_accumulation_steps": 1, "zero_optimization": {"stage": 2}}
    with launched():
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=settings)
        accelerator = accelerate.Accelerator(cpu=True, deepspeed_plugin=plugin)
        before = (module := torch.nn.Linear(1, 1)).state_dict()
        model, *rest = accelerator.prepare(module, *parts(module))
        expected = {name: value - 0.15 for name, value in before.items()}
        for _ in range(2):  # Accelerate steps a scheduler once for each rank.
            accelerator.backward(model(torch.ones(1)).sum())
            for each in rest:
                each.step()
    torch.testing.assert_close(module.state_dict(), expected)


@on_two_ranks
def test_it_trains_with_the_scripts_optimizers_also_as_a_list_and_offloaded():
    def groups(model):
        vectors = [p for p in model.parameters() if p.dim() == 1]
        matrices = [p for p in model.parameters() if p.dim() == 2]
        return [{"params": matrices, "lr": 0.1}, {"params": vectors, "lr": 0.5}]

    with alone() as folder:
        both = torch.optim.SGD(groups(expected := fine_tuning.pretrained()))
        make(transformers.Trainer, expected, arguments(folder, 4), optimizers=(both, None)).train()
    settings = config(3)
    settings["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    with job() as folder:
        args = arguments(str(folder / "run"), deepspeed=settings)
        model = Llama.from_pretrained(folder / "base")
        optimizers = [torch.optim.SGD([group]) for group in groups(model)]
        make(Trainer, model, args, optimizers=(optimizers, None)).train()
        assert_same_weights(model, expected, 2e-6)

        args = arguments(str(folder / "run"), deepspeed=config(1))
        own = torch.optim.SGD(groups(model := fine_tuning.pretrained()))
        schedule = transformers.get_linear_schedule_with_warmup(own, 2, STEPS)
        (trainer := make(Trainer, model, args, optimizers=(own, schedule))).train()
        assert trainer.lr_scheduler is schedule
        assert_same_weights(model, expected, 2e-6)


@on_two_ranks_and_cards
@pytest.mark.parametrize("stage", STAGES)
def test_it_trains_evaluates_saves_and_resumes_as_one_process(stage):
    reference = one_process()
    with job() as folder:
        trainer = on_ranks(folder, config(stage), **SAVES)
        assert is_sharded(trainer.model.lm_head.weight) == (stage == 3)
        trainer.train()
        assert trainer.model_wrapped.zero_optimization_stage() == stage
        assert_same_weights(trainer.model, reference.model, 2e-6)
        assert min(logged(trainer, "grad_norm")) > trainer.args.max_grad_norm
        for key in ("grad_norm", "loss", "eval_loss", "learning_rate"):
            assert logged(trainer, key) == pytest.approx(logged(reference, key), rel=1e-4)

        resumed = on_ranks(folder, config(stage))
        resumed.train(resume_from_checkpoint=str(folder / "run/checkpoint-2"))
        assert resumed.model_wrapped.global_steps == STEPS
        assert_same_weights(resumed.model, trainer.model, 0)
        resumed.save_model(str(folder / "final"))
        world.gather("saved")
        assert_same_weights(load_plainly(folder / "final"), trainer.model, 0)


@on_two_ranks
def test_auto_is_resolved_anew_when_it_evaluates_first_and_trains_twice():
    module = fine_tuning.pretrained()
    for shares in ([0, 0, 1, 1], [0, 0, 1]):  # Of the rate, as DeepSpeed's WarmupDecayLR has them.
        adam = torch.optim.AdamW(module.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(adam, [*shares, 0].__getitem__)
        with alone() as folder:
            args = arguments(folder, batch=4, max_steps=len(shares))
            make(transformers.Trainer, module, args, optimizers=(adam, schedule)).train()
    with alone() as folder:
        before = make(transformers.Trainer, fine_tuning.pretrained(), arguments(folder)).evaluate()
    for stage in (2, 3):
        with job() as folder:
            trainer = on_ranks(folder, config(stage, optimizer=ADAM, scheduler=DECAY))
            assert trainer.evaluate()["eval_loss"] == pytest.approx(before["eval_loss"])
            for trainer.args.max_steps in (4, 3):
                trainer.train()
                assert trainer.model_wrapped.lr_scheduler.total_num_steps == trainer.args.max_steps
            assert_same_weights(trainer.model, module, 2e-6)


class OwnSteps(transformers.Trainer):
    """As older scripts do it: the engine divides the loss, and the wrapper is passed by."""

    def compute_loss(self, model, inputs, return_outputs=False):
        output = self.model.base_model(**inputs)
        return (output.loss, output) if return_outputs else output.loss

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(output_dir, state_dict=state_dict)


@on_two_ranks_and_cards
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_subclass_with_lora_divides_once_and_saves_no_frozen_weight(stage):
    reference = one_process(with_lora)
    with job() as folder:
        saves = {"save_strategy": "steps", "save_steps": 2}
        trainer = on_ranks(folder, config(stage), OwnSteps, with_lora, **saves)
        trainer.train()
        assert_same_weights(trainer.model, reference.model, 2e-6)
        assert logged(trainer, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), 1e-4)
        world.gather("saved")
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        names = get_fp32_state_dict_from_zero_checkpoint(folder / "run/checkpoint-4")
        adapter = load_file(folder / "run/checkpoint-4/adapter_model.safetensors")
        assert len(names) == len(adapter) == 2 and all("lora_" in name for name in names)

        resumed = on_ranks(folder, config(stage), OwnSteps, with_lora)
        resumed.train(resume_from_checkpoint=str(folder / "run/checkpoint-2"))
        assert_same_weights(resumed.model, trainer.model, 0)


@pytest.mark.ranks(2, exact=True, device="cuda", backend="nccl")
def test_stage_3_loads_trains_and_saves_whole_modules_beside_lora_by_the_rules_of_nccl():
    def adapt(model):
        lora = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["down_proj"])
        return peft.get_peft_model(model, lora)

    with job() as folder:
        trainer = on_ranks(folder, config(3), adapt=adapt, **SAVES)
        trainer.train()
        whole = bucketred.full_state_dict(trainer.model_wrapped)
        saved = load_file(folder / "run/checkpoint-4/adapter_model.safetensors")
    name = "base_model.model.model.layers.0.mlp.down_proj"
    assert is_sharded(trainer.model.get_parameter(f"{name}.modules_to_save.default.weight"))
    assert torch.equal(saved[f"{name}.weight"], whole[f"{name}.modules_to_save.default.weight"])
    assert not torch.equal(saved[f"{name}.weight"], whole[f"{name}.original_module.weight"])


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).float().square().mean()}


@on_two_ranks
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_inputs_are_cast_and_the_loss_is_scaled_once(kind):
    """On CPUs without `use_cpu`, too, where Accelerate would run each rank alone."""
    rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    data = [{"x": row, "labels": row.sum()} for row in rows]
    options = {"max_steps": 2, "warmup_steps": 0, "dataloader_pin_memory": False}

    def train(args):
        torch.manual_seed(0)
        (trainer := Trainer(Regression(4, 1), args, train_dataset=data)).train()
        return trainer

    with alone() as folder:
        reference = train(arguments(folder, batch=4, **options))
    with job() as folder:
        options |= {kind: True, "use_cpu": kind == "bf16" or torch.cuda.is_available()}
        trainer = train(arguments(str(folder), deepspeed=config(2), **options))
    assert trainer.model.weight.dtype == (torch.float16 if kind == "fp16" else torch.bfloat16)
    assert trainer.model_wrapped.optimizer.cur_scale == (256 if kind == "fp16" else 1)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=0.02)
    assert_same_weights(trainer.model, reference.model, 4e-3)


@on_two_ranks
def test_the_best_model_is_loaded_at_the_end_from_a_config_in_hjson():
    with job() as folder:
        text = json.dumps(config(3), indent=1).replace("\n", "  // Mine.\r\n")
        (file := folder / f"ds{world.rank()}.json").write_text(text, encoding="utf-8-sig")
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        trainer = on_ranks(folder, str(file), **SAVES, **best, greater_is_better=True)
        trainer.train()
        assert trainer.args.deepspeed == str(file)
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
        assert_same_weights(load_plainly(folder / "run/checkpoint-2"), trainer.model, 0)


@on_two_ranks
def test_a_config_is_refused_as_the_arguments_are_made():
    settings = config(3)
    settings["zero_optimization"]["offload_param"] = {"device": "nvme"}
    with job() as folder, pytest.raises(bucketred.Error, match="offload_param.device.*NVMe"):
        arguments(str(folder), deepspeed=settings)


@on_two_ranks_and_cards
def test_from_pretrained_shards_ties_and_initialises_what_the_files_lack():
    plain = fine_tuning.pretrained().to(world.device())
    tokens = torch.arange(5, device=world.device())[None]
    with job() as folder:
        args = arguments(str(folder), deepspeed=config(3))
        model = Llama.from_pretrained(folder / "base")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert sum(map(is_sharded, model.parameters())) == 4
        with torch.no_grad():
            assert torch.equal(model(tokens).logits, plain(tokens).logits)

        kind = transformers.LlamaForSequenceClassification
        head = kind.from_pretrained(folder / "base", num_labels=256).score.weight
        made = transformers.AutoModelForCausalLM.from_config(plain.config).lm_head.weight
        for weight in (head, made):
            assert is_sharded(weight) and weight.std().item() == pytest.approx(0.02, rel=0.05)

        model.resize_token_embeddings(304, mean_resizing=False)
        trainer = make(Trainer, model, args)
        assert torch.equal(model.lm_head.weight[:300], plain.lm_head.weight)
        trainer.train()
        assert is_sharded(model.lm_head.weight) and math.isfinite(logged(trainer, "loss")[-1])


@on_two_ranks
def test_a_loaded_model_may_be_cast_or_given_new_values_before_the_engine():
    with job() as folder:
        trainer = on_ranks(folder, config(3), bf16=True)
        model, mlp = trainer.model.float(), trainer.model.model.layers[0].mlp
        assert is_sharded(mlp.up_proj.weight)
        mlp.up_proj.weight.data = torch.zeros(256, 64)
        trainer.evaluate()
        assert is_sharded(mlp.up_proj.weight) and not mlp.up_proj.weight.any()
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        with pytest.raises(bucketred.Error, match="GatheredParameters"):
            model.float()


@on_two_ranks
def test_weights_that_do_not_fit_raise_on_every_rank_and_the_next_load_works():
    with job() as folder:
        args = arguments(str(folder), deepspeed=config(3))
        with pytest.raises(RuntimeError, match="mismatch"):
            Llama.from_pretrained(folder / "base", vocab_size=400)
        model = Llama.from_pretrained(folder / "base")
        assert is_sharded(model.lm_head.weight), args.deepspeed
        assert_same_weights(model, fine_tuning.pretrained(), 0)


def resident_mib(field):
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1024


@on_two_ranks
def test_from_pretrained_never_has_the_whole_model_on_a_rank():
    layout = transformers.LlamaConfig(
        vocab_size=8, hidden_size=512, intermediate_size=2048, num_hidden_layers=20
    )
    with job() as folder:
        if world.rank() == 0 and (child := os.fork()) == 0:  # So that this process stays small.
            try:
                with torch.device("meta"):
                    model = Llama(layout)
                with alone():
                    model.to_empty(device="cpu").save_pretrained(folder / "large")
            finally:
                os._exit(0)
        world.gather(world.rank() == 0 and os.waitpid(child, 0))
        size = (folder / "large/model.safetensors").stat().st_size / 2**20
        args = arguments(str(folder), deepspeed=config(3))
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
        before = resident_mib("VmRSS")
        Llama.from_pretrained(folder / "large")
        assert resident_mib("VmHWM") - before < 0.85 * size and size > 300, args.deepspeed


@on_two_ranks_and_cards
def test_scripts_gather_edit_and_consolidate_as_under_deepspeed():
    plain = fine_tuning.pretrained().to(world.device())
    with job() as folder:
        trainer = on_ranks(folder, config(3))
        from deepspeed import zero

        weight, norm = edited = trainer.model.lm_head.weight, trainer.model.model.norm.weight
        with zero.GatheredParameters(edited, modifier_rank=1):
            for parameter in edited if world.rank() == 1 else ():
                parameter.data[0] = 7
        with (
            pytest.raises(bucketred.Error, match="pass modifier_rank=0"),
            zero.GatheredParameters(weight),
        ):
            assert type(weight) is torch.nn.Parameter and weight[0, 0] == norm[0] == 7
            weight.data.zero_()
        assert is_sharded(weight) and torch.equal(weight[1:], plain.lm_head.weight[1:])

        trainer.train()
        state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
        expected = bucketred.full_state_dict(trainer.model_wrapped)
        torch.testing.assert_close(state, None if world.rank() else expected, rtol=0, atol=0)
        # Over Gloo it is alone, which DeepSpeed would not survive.
        if world.rank() == 0 or torch.distributed.get_backend() == "nccl":
            trainer.save_model(str(folder / "final"))
        world.gather("saved")
        assert_same_weights(load_plainly(folder / "final"), trainer.model, 0)


@on_two_ranks
def test_zero_init_shards_each_model_that_is_made_inside_with_rank_0s_values():
    with job() as folder:
        arguments(str(folder), deepspeed=config(2))
        import deepspeed

        with deepspeed.zero.Init(config_dict_or_path=config(3, bf16={"enabled": True})):
            torch.manual_seed(world.rank())
            first = torch.nn.Sequential(torch.nn.Linear(200, 200))
            first[0].weight.data.mul_(2)
            second = torch.nn.Linear(200, 200)
            settings = {"zero_optimization": {"stage": 3}}
            engine = deepspeed.initialize(model=torch.nn.Linear(200, 200), config=settings)[0]
        assert engine(torch.ones(200)).dtype == torch.float32
        torch.manual_seed(0)
        assert torch.equal(first[0].weight, 2 * torch.nn.Linear(200, 200).weight.bfloat16())
        assert is_sharded(first[0].weight) and is_sharded(second.weight)
        assert not is_sharded(torch.nn.Linear(200, 200).weight)
        with pytest.raises(ImportError, match="lacks deepspeed.moe. Do without it"):
            import deepspeed.moe


@on_two_ranks
def test_accelerates_own_loop_with_offloading_saves_and_loads_its_state():
    import accelerate

    from support.engines import Net, batch

    plain = Net()
    adam = torch.optim.AdamW(plain.parameters(), lr=0.01, betas=(0.8, 0.9), eps=1e-3)
    for number in range(4):
        ((plain(batch(number, 0)) + plain(batch(number, 1))) / 4).backward()
        if number % 2:
            adam.step(), adam.zero_grad()
    with job() as folder:
        arguments(str(folder), deepspeed=config(2))
        plugin = accelerate.DeepSpeedPlugin(
            gradient_accumulation_steps=2, offload_optimizer_device="cpu"
        )
        plugin.deepspeed_config.update(train_micro_batch_size_per_gpu=3, gradient_clipping=0)
        accelerator = accelerate.Accelerator(cpu=True, deepspeed_plugin=plugin)
        module = Net()
        adam = torch.optim.AdamW(module.parameters(), lr=0.01, betas=(0.8, 0.9), eps=1e-3)
        model, optimizer = accelerator.prepare(module, adam)
        for number in (0, 1, "save", 6, 7, "load", 2, 3):
            if isinstance(number, str):
                getattr(accelerator, f"{number}_state")(str(folder / "state"))
                continue
            with accelerator.accumulate(model):
                accelerator.backward(model(batch(number)))
                optimizer.step(), optimizer.zero_grad()
    assert model.zero_optimization_stage() == 2
    assert_same_weights(module, plain, 2e-6)
