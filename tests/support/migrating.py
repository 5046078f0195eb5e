"""Jobs that the real DeepSpeed saves halfway and finishes, and that bucketred resumes.

A step has the same six samples on any number of ranks.
"""

import contextlib
import copy
import dataclasses
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper

SAMPLES, SAVED_AT, STEPS = 6, 4, 8


class Model(nn.Module):
    """No size is a multiple of 2 or 3, so that partitions are padded and cut through tensors."""

    def __init__(self, seed=0, width=7):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen = nn.Linear(5, width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 3301), nn.Linear(3301, 5)
        self.down = offload_wrapper(self.down)  # It renames parameters in the state dict.
        self.lm_head = nn.Linear(5, width, bias=False)
        self.lm_head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(seed))

    def forward(self, x):
        self.calls += 1
        hidden = self.up(self.frozen(self.embed(x.to(self.up.weight.dtype)))).tanh()
        y = self.lm_head(self.down(hidden)) * self.gain
        return (y.float() - x.sum(-1, keepdim=True).sin()).square().mean()


@dataclasses.dataclass
class Job:
    stage: int
    settings: dict = dataclasses.field(default_factory=dict)
    zero: dict = dataclasses.field(default_factory=dict)
    optimizer: tuple = ("AdamW", {"torch_adam": True})
    has_torchs_scheduler: bool = False
    overflows: tuple = ()
    omits_frozen: bool = False
    tolerance: float = 1e-3

    def start(self, initialize, module, stage=None):
        kind, params = self.optimizer
        eps = {"eps": 1e-3} if kind.startswith(("Ada", "RMS")) else {}
        warmup = {"warmup_max_lr": 0.01, "warmup_num_steps": 3, "total_num_steps": 12}
        config = {
            "train_batch_size": SAMPLES,
            "gradient_clipping": 0.5 if self.stage and kind != "Muon" else 0,
            "optimizer": {"type": kind, "params": {"lr": 0.01, **eps, **params}},
            "scheduler": {"type": "WarmupDecayLR", "params": warmup},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5},
            "zero_allow_untested_optimizer": True,
            **copy.deepcopy(self.settings),
        }
        if stage is None:
            config["zero_optimization"].update(self.zero, stage=self.stage)
        # The decay and the scale are to come from the checkpoint. An elastic one has no options.
        decay = 0.1 if stage is None or "elastic_checkpoint" in self.zero else 0.9
        groups = [
            {"params": [p for p in module.parameters() if p.dim() == 2], "weight_decay": decay},
            {"params": []},
            {"params": [p for p in module.parameters() if p.dim() < 2], "weight_decay": 0.0},
        ]
        if "fp16" in config and stage is not None:
            config["fp16"]["initial_scale_power"] = 2

        def schedule(optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

        given = {"lr_scheduler": schedule} if self.has_torchs_scheduler else {}
        return initialize(model=module, model_parameters=groups, config=config, **given)[0]

    def train(self, engine, until):
        """Returns the loss scale after each step."""
        scales = []
        for step in range(engine.global_steps, until):
            loss = engine(batch(step))
            engine.backward(loss * (1e9 if step in self.overflows else 1))
            engine.step()
            scales.append(engine.optimizer.cur_scale if engine.fp16_enabled() else 1)
        return scales


def batch(step):
    x = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(step))
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def counters_of(engine):
    return engine.global_steps, engine.global_samples, engine.skipped_steps


# DeepSpeed's side. Its own optimizers keep their state as they do anywhere, around these kernels.


def _adam(_, __, lists, lr, first, second, eps, step, ___, ____, decay):
    for grad, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad, 1 - first), square.lerp_(grad.square(), 1 - second)
        size = (square / (1 - second**step)).sqrt() + eps
        weight.sub_(lr * (mean / (1 - first**step) / size + decay * weight))


def _lion(_, __, lists, lr, first, second, ___, decay):
    for grad, weight, mean in zip(*lists, strict=True):
        weight.sub_(lr * (mean.lerp(grad, 1 - first).sign() + decay * weight))
        mean.lerp_(grad, 1 - second)


def _adagrad(_, __, lr, eps, decay, weight, grad, squares):
    grad = grad + decay * weight
    weight.sub_(lr * grad / (squares.add_(grad.square()).sqrt() + eps))


@contextlib.contextmanager
def real_deepspeed():
    """Its kernels would need a compiler, and minutes."""
    import deepspeed

    kernels = mock.Mock(multi_tensor_adam=_adam, multi_tensor_lion=_lion, adagrad_update=_adagrad)
    builder = mock.Mock(return_value=types.SimpleNamespace(load=lambda: kernels))
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    with (
        mock.patch("deepspeed.ops.adam.fused_adam.FusedAdamBuilder", builder),
        mock.patch("deepspeed.ops.lion.fused_lion.FusedLionBuilder", builder),
        mock.patch("deepspeed.ops.adagrad.cpu_adagrad.CPUAdagradBuilder", builder),
        mock.patch("deepspeed.runtime.utils.gc.collect"),
        torch.compiler.set_stance("force_eager"),
    ):
        yield deepspeed


def _snapshot(deepspeed, engine):
    """The state dict, and the same with the masters of stages 1 to 3."""
    named = engine.module.state_dict(keep_vars=True)
    masters = {
        name: deepspeed.utils.safe_get_full_fp32_param(p)
        for name, p in named.items()
        if p.requires_grad
    }
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        weights = {name: value.clone() for name, value in engine.module.state_dict().items()}
    return weights, weights | {n: m.detach().clone() for n, m in masters.items() if m is not None}


def write(root, jobs):
    results = {}
    with real_deepspeed() as deepspeed:
        for name, job in jobs.items():
            engine = job.start(deepspeed.initialize, Model())
            job.train(engine, SAVED_AT)
            client = {"epoch": 3, "rank": dist.get_rank()}
            options = {"exclude_frozen_parameters": True} if job.omits_frozen else {}
            engine.save_checkpoint(str(Path(root) / name), client_state=client, **options)
            saved, masters = _snapshot(deepspeed, engine)
            results[name] = {"saved": saved, "masters": masters, "counters": counters_of(engine)}
            results[name]["scales"] = job.train(engine, STEPS)
            results[name]["end"] = _snapshot(deepspeed, engine)[0]
            engine.destroy()
    return results


# bucketred's side.


def uninstall_deepspeed():
    for name in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        del sys.modules[name]
    sys.modules["deepspeed"] = None


def resume(root, runs):
    """`runs` are of a job's name, the job, and the stage to go on at."""
    import bucketred

    uninstall_deepspeed()
    results = []
    for name, job, stage in runs:
        module = Model(seed=1)
        if job.omits_frozen:
            module.frozen.load_state_dict(Model().frozen.state_dict())
        engine = job.start(bucketred.initialize, module, stage)
        _, client = engine.load_checkpoint(Path(root) / name, None, not job.omits_frozen)
        saved = dict(bucketred.full_state_dict(engine))
        result = {"saved": saved, "client": client, "counters": counters_of(engine)}
        result["scales"] = job.train(engine, STEPS)
        results.append({**result, "end": dict(bucketred.full_state_dict(engine))})
    return results


# Under Accelerate. One function serves both sides: the process says which.


def _start_accelerate(is_theirs):
    """By itself it starts DeepSpeed only on GPUs."""
    from bucketred._util.imports import wrap_method
    from bucketred.integrations.deepspeed.package import activation, adapters

    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_TORCH_DEVICE="cpu")
    if is_theirs:
        wrap_method("accelerate.state:PartialState.__init__", adapters.start_ranks)
        wrap_method("accelerate.state:AcceleratorState.__init__", adapters._start_run)
    else:
        activation.activate()
    return real_deepspeed() if is_theirs else contextlib.nullcontext()


def _weights_of(engine, is_theirs):
    import deepspeed

    assert type(engine).__module__.startswith("deepspeed." if is_theirs else "bucketred.")
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {name: p.detach().clone() for name, p in engine.module.named_parameters()}


def fine_tune(root, stage, has_lora, is_theirs):
    """A Trainer's job. With LoRA, one group is empty, and the Trainer saves the schedule itself."""
    import peft
    import transformers

    from support import fine_tuning

    model = fine_tuning.pretrained()
    if has_lora:
        lora = peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    own = {} if has_lora else {"optimizer": fine_tuning.ADAM, "scheduler": fine_tuning.DECAY}
    config = fine_tuning.config(stage, **own)
    config["zero_optimization"]["reduce_bucket_size"] = 1e5
    with _start_accelerate(is_theirs):
        saves = {"save_strategy": "steps", "save_steps": 2 if is_theirs else 4}
        steps = {"gradient_accumulation_steps": 4 // dist.get_world_size()}
        args = fine_tuning.arguments(str(root), deepspeed=config, **saves, **steps)
        trainer = fine_tuning.make(transformers.Trainer, model, args)
        trainer.train(resume_from_checkpoint=None if is_theirs else f"{root}/checkpoint-2")
        return start, _weights_of(trainer.model_wrapped, is_theirs)


def accelerate_loop(root, stage, is_theirs):
    import accelerate

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.5}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5}}
    start = dict(Model().named_parameters())
    with _start_accelerate(is_theirs):
        plugin = accelerate.DeepSpeedPlugin(config, gradient_accumulation_steps=1)
        accelerator = accelerate.Accelerator(cpu=True, deepspeed_plugin=plugin)
        optimizer = torch.optim.AdamW((module := Model(int(not is_theirs))).parameters(), eps=1e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        engine, optimizer = accelerator.prepare(module, optimizer)
        accelerator.register_for_checkpointing(schedule)
        if not is_theirs:
            accelerator.load_state(str(root))
        for step in range(engine.global_steps, STEPS):
            if step == SAVED_AT + (not is_theirs):
                accelerator.save_state(str(root))
            accelerator.backward(engine(batch(step)))
            schedule.step()
        return start, _weights_of(engine, is_theirs)


def lightning_fit(root, stage, is_theirs):
    """Two epochs, of which ours has the second. By itself the strategy takes only GPUs."""
    import lightning.pytorch as pl
    import lightning.pytorch.utilities.deepspeed  # noqa: F401

    class Steps(pl.LightningModule):
        def __init__(self, job):
            super().__init__()
            self.save_hyperparameters(logger=False)
            self.net = Model(int(not is_theirs))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), eps=1e-3)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        def training_step(self, step, _):
            return self.net(batch(int(step)))

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.5}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5}}
    start = {f"net.{name}": p for name, p in Model().named_parameters()}
    strategies = pl.strategies.deepspeed
    with (
        _start_accelerate(is_theirs),
        mock.patch.object(strategies, "CUDAAccelerator", object),
        mock.patch.object(strategies, "_validate_device_index_selection"),
        mock.patch.object(strategies, "argparse", mock.Mock(Namespace=lambda device_rank: None)),
    ):
        epochs = [pl.callbacks.ModelCheckpoint(root, "{epoch}", save_top_k=-1)] * is_theirs
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=strategies.DeepSpeedStrategy(config=config),
            callbacks=epochs,
            enable_checkpointing=is_theirs,
            max_epochs=2,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        first = Path(root) / "epoch=0.ckpt"
        trainer.fit(Steps(Job(stage)), range(3), ckpt_path=None if is_theirs else first)
        if not is_theirs:
            convert = pl.utilities.deepspeed.convert_zero_checkpoint_to_fp32_state_dict
            whole = convert(Path(root) / "epoch=1.ckpt", Path(root) / "whole")
            assert whole["hyper_parameters"] == {"job": Job(3)} and trainer.global_step == 6
            trainer.save_checkpoint(first)
        return start, _weights_of(trainer.strategy.model, is_theirs)
