"""Accelerate on two ranks, against its own class in one process."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import bucketred
from support import world
from support.frameworks import (
    MAX_NORM,
    Awkward,
    adam,
    alone,
    assert_same_weights,
    assert_trained_as,
    launched,
    on_two_ranks,
    samples,
)
from support.oracle import assert_same_on_all_ranks, gradients

accelerate = pytest.importorskip("accelerate")

from bucketred.integrations.accelerate import Accelerator  # noqa: E402


class Loop:
    """A pass over the samples is 4 steps, each of two micro-batches."""

    def __init__(self, kind, batch, seed=0):
        self.accelerator = kind(cpu=True, gradient_accumulation_steps=2)
        self.module = Awkward(seed)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(
            self.module, adam(self.module.parameters()), DataLoader(samples(), batch)
        )

    def train(self, around=False):
        self.model.train()
        for batch in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward((self.module if around else self.model)(**batch)["loss"])
                if self.accelerator.sync_gradients:
                    norm = self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM)
                    assert norm > MAX_NORM
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        gather = self.accelerator.gather_for_metrics
        return torch.cat([gather(self.model(**batch)["logits"]) for batch in self.loader])


@on_two_ranks
@pytest.mark.parametrize("around", [False, True], ids=["through", "around"])
def test_it_accumulates_clips_evaluates_saves_and_resumes_as_one_process(around):
    with alone():
        reference = Loop(accelerate.Accelerator, batch=4).train().train()
        expected = reference.evaluate()
    with launched() as folder:
        first = Loop(Accelerator, batch=2).train(around)
        assert first.model.stats()["rounds"] == 4
        assert first.accelerator.unwrap_model(first.model) is first.module
        first.accelerator.save_state(folder)
        first.accelerator.wait_for_everyone()

        resumed = Loop(Accelerator, batch=2, seed=1)
        resumed.accelerator.load_state(folder)
        resumed.train(around)
        torch.testing.assert_close(resumed.evaluate(), expected)
    assert_trained_as(resumed.module, reference.module)


def test_one_process_trains_without_a_wrapper():
    with alone():
        ours, theirs = (Loop(kind, 4).train() for kind in (Accelerator, accelerate.Accelerator))
    assert ours.model is ours.module
    assert_same_weights(ours.module, theirs.module, tolerance=0)


def ranks_input():
    return torch.full((1, 1), (1 + world.rank()) / 3)


@on_two_ranks
def test_ddp_options_and_the_comm_hook_reach_the_wrapper():
    handler = accelerate.DistributedDataParallelKwargs(
        bucket_cap_mb=3,
        find_unused_parameters=True,
        comm_hook=accelerate.DDPCommunicationHookType.BF16,
    )
    with launched():
        model = Accelerator(cpu=True, kwargs_handlers=[handler]).prepare(nn.Linear(1, 1))
    assert model.bucket_bytes_cap == 3 * 2**20 and model.find_unused_parameters
    model(ranks_input() * 1.01).sum().backward()
    gradient = model.module.weight.grad
    assert gradient.item() == pytest.approx(0.505, abs=0.004)
    assert torch.equal(gradient, gradient.bfloat16().float())


@on_two_ranks
def test_a_model_that_is_unfrozen_after_prepare_is_averaged_with_or_without_another_prepare():
    with launched():
        accelerator = Accelerator(cpu=True)
        module = accelerator.prepare(nn.Linear(1, 1).requires_grad_(False)).requires_grad_()
        for prepares in (False, False, True):
            model = accelerator.prepare(module) if prepares else module
            model.zero_grad()
            accelerator.backward(model(ranks_input()).sum())
            assert module.weight.grad.item() == pytest.approx(0.5)


@on_two_ranks
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_bare_model_that_trains_behind_accelerates_back_raises_until_it_is_prepared(is_frozen):
    with launched():
        accelerator, module = Accelerator(cpu=True), nn.Linear(1, 1).requires_grad_(not is_frozen)
        accelerator.prepare_model(module, evaluation_mode=not is_frozen)
        optimizer, before = adam(module.requires_grad_().parameters()), module.weight.item()
        module(ranks_input()).sum().backward()
        with pytest.raises(bucketred.Error, match="nothing has averaged.* accelerator.prepare"):
            optimizer.step()
        assert module.weight.item() == before
        optimizer.zero_grad()
        model = accelerator.prepare(module)
        model(ranks_input()).sum().backward()
        optimizer.step()
    assert module.weight.grad.item() == pytest.approx(0.5)


@on_two_ranks
def test_a_model_that_was_prepared_for_evaluation_is_averaged_only_if_it_trains():
    with launched():
        accelerator = Accelerator(cpu=True)
        trained, judge = (
            accelerator.prepare_model(nn.Linear(1, 1), evaluation_mode=True) for _ in range(2)
        )
        accelerator.prepare(adam(trained.parameters()))
        accelerator.backward((trained(ranks_input()) + judge(ranks_input())).sum())
    assert trained.weight.grad.item() == pytest.approx(0.5)
    assert judge.weight.grad.item() == ranks_input().item()


@on_two_ranks
def test_ranks_with_uneven_inputs_join():
    with launched():
        accelerator = Accelerator(cpu=True)
        model = accelerator.prepare(nn.Linear(1, 1))
        # Accelerate joins only on accelerators.
        with (
            mock.patch.object(Accelerator, "multi_device", True),
            accelerator.join_uneven_inputs([model], even_batches=False),
        ):
            for _ in range(1 + world.rank()):
                model.zero_grad()
                accelerator.backward(model(ranks_input()).sum())
    if world.is_last():
        assert model.module.weight.grad.item() == pytest.approx(1 / 3)


@on_two_ranks
def test_a_backward_can_be_made_to_sync_after_a_local_forward():
    with launched():
        accelerator = Accelerator(cpu=True)
        model = accelerator.prepare(nn.Linear(1, 1))
        with accelerator.no_sync(model):
            loss = model(ranks_input()).sum()
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(loss)
    assert model.module.weight.grad.item() == pytest.approx(0.5)


@on_two_ranks
def test_lazy_parameters_are_accepted():
    with launched():
        model = Accelerator(cpu=True).prepare(nn.LazyLinear(1))
    model(ranks_input()).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx(0.5)


@on_two_ranks
@pytest.mark.parametrize("regional", [False, True], ids=["whole", "regional"])
def test_autocast_is_inside_the_wrapper_and_compiling_outside(regional):
    seen = []
    module = nn.Sequential(nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)]))
    module.forward = lambda x: seen.append(torch.is_autocast_enabled("cpu")) or module[0][1](x)
    plugin = accelerate.utils.TorchDynamoPlugin("eager", use_regional_compilation=regional)
    with launched():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", dynamo_plugin=plugin)
        model = accelerator.prepare(module)
        assert isinstance(model._orig_mod, bucketred.DDP)
        assert accelerator.unwrap_model(model, keep_torch_compile=False) is module
    model(ranks_input()).sum().backward()
    assert seen == [True]
    assert module[0][1].weight.grad.item() == pytest.approx(0.5, abs=0.004)


@on_two_ranks
def test_only_a_model_that_will_train_is_wrapped_and_only_once():
    with launched():
        accelerator = Accelerator(cpu=True)
        frozen, module = Awkward().requires_grad_(False), Awkward()
        assert accelerator.prepare(frozen) is frozen
        assert accelerator.prepare_model(module, evaluation_mode=True) is module
        model = accelerator.prepare(module)
        assert isinstance(model, bucketred.DDP) and model.module is module
        assert accelerator.prepare(model) is model
    model(**default_collate(samples()[world.rank() :: 8]))["loss"].backward()
    assert_same_on_all_ranks(gradients(module))


@pytest.mark.parametrize("kind", ["DEEPSPEED", "FSDP", "MEGATRON_LM"])
def test_other_kinds_of_parallelism_are_refused(kind):
    with alone():
        accelerator = Accelerator(cpu=True)
        accelerator.state.distributed_type = accelerate.DistributedType(kind)  # They need GPUs.
        with pytest.raises(bucketred.Error, match=f"distributed_type {kind}"):
            accelerator.prepare(Awkward())


def test_ranks_that_accelerate_does_not_connect_may_not_train():
    with alone():
        accelerator = Accelerator(cpu=True)
        os.environ["WORLD_SIZE"] = "2"
        model = accelerator.prepare(nn.Linear(1, 1))
        with pytest.raises(bucketred.Error, match="no gradient is averaged"):
            accelerator.backward(model(torch.ones(1)).sum())
