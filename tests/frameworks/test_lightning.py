"""Lightning's strategy on two ranks, against Lightning in one process."""

import importlib
import weakref

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, default_collate

import bucketred
from support import world
from support.frameworks import (
    MAX_NORM,
    Awkward,
    adam,
    alone,
    assert_trained_as,
    launched,
    on_two_ranks,
    samples,
)
from support.hooks import averaging

pl = pytest.importorskip("lightning.pytorch")

from bucketred.integrations.lightning import DDPStrategy  # noqa: E402

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    """A module's methods, for either of Lightning's packages."""

    def __init__(self, seed=0):
        super().__init__()
        self.net = Awkward(seed)
        self.rounds = self.wrapper = None

    def training_step(self, batch, index):
        return self.net(**batch)["loss"]

    def validation_step(self, batch, index):
        self.log("loss", self.net(**batch)["loss"], sync_dist=self.trainer.world_size > 1)

    def configure_optimizers(self):
        return adam(each for each in self.parameters() if each.requires_grad)

    def on_train_end(self):
        if isinstance(wrapper := self.trainer.strategy.model, bucketred.DDP):
            self.rounds, self.wrapper = wrapper.stats()["rounds"], weakref.ref(wrapper)


class Automatic(Steps, pl.LightningModule):
    pass


def fit(module, folder, strategy=None, package=pl, resume=None, **options):
    """Two passes over the samples, in batches of 4 over all ranks."""
    ranks = 1 if strategy is None else world.size()
    trainer = package.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy or "auto",
        default_root_dir=folder,
        use_distributed_sampler=False,  # It would shuffle.
        **{"max_epochs": 2, "enable_checkpointing": False, **QUIET, **options},
    )
    mine = slice(world.rank() % ranks, None, ranks)
    loaders = (DataLoader(samples(count)[mine], 4 // ranks) for count in (32, 8))
    trainer.fit(module, *loaders, ckpt_path=resume)
    return trainer


@on_two_ranks
@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_it_accumulates_clips_evaluates_saves_and_resumes_as_one_process(name):
    package = pl if name == "lightning" else pytest.importorskip(name)
    strategy = importlib.import_module(f"bucketred.integrations.{name}").DDPStrategy
    options = {"package": package, "accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM}

    class Module(Steps, package.LightningModule):
        pass

    reference, first, resumed = Module(), Module(), Module(seed=1)
    with alone() as folder:
        expected = fit(reference, folder, **options).callback_metrics["loss"].item()
    with launched() as folder:
        fit(first, folder, strategy(), max_epochs=1, **options).save_checkpoint(f"{folder}/saved")
        trainer = fit(resumed, folder, strategy(), resume=f"{folder}/saved", **options)
        assert trainer.callback_metrics["loss"].item() == pytest.approx(expected)
        validation = DataLoader(samples(8)[world.rank() :: 2], 2)
        assert trainer.validate(resumed, validation)[0]["loss"] == pytest.approx(expected)
    assert first.rounds == resumed.rounds == 4
    assert_trained_as(resumed.net, reference.net)


class Manual(Automatic):
    """Two optimizers that take turns, each frozen for the other. The second one accumulates."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        body = [*self.net.stem.parameters(), *self.net.experts.parameters()]
        return adam(body), adam(self.net.tower.parameters())

    def training_step(self, batch, index):
        for optimizer, steps in zip(self.optimizers(), [True, index % 2 == 1], strict=True):
            with optimizer.toggle_model(sync_grad=steps):
                # A reentrant checkpoint needs an input with a gradient, and the stem may be frozen.
                loss = self.net(**{**batch, "x": batch["x"].requires_grad_()})["loss"]
                self.manual_backward(loss)
            if steps:
                self.clip_gradients(optimizer, MAX_NORM, "norm")
                optimizer.step()
                optimizer.zero_grad()
        return loss


@on_two_ranks
@pytest.mark.parametrize("static_graph", [False, True], ids=["plain", "static_graph"])
def test_manual_optimisation_reduces_each_backward_that_asks_for_it(static_graph):
    reference, module = Manual(), Manual()
    with alone() as folder:
        fit(reference, folder)
    with launched() as folder:
        fit(module, folder, DDPStrategy(static_graph=static_graph))
    assert_trained_as(module.net, reference.net)
    assert module.rounds == 16 + 8


@on_two_ranks
def test_a_constant_loss_on_one_rank_counts_as_zero_in_manual_optimisation():
    seen = []

    class Skips(Manual):
        def training_step(self, batch, index):
            self.zero_grad()
            constant = torch.tensor(0.0, requires_grad=True)
            self.manual_backward(constant if world.is_last() else self.net.stem.bias.sum())
            seen.append(self.net.stem.bias.grad.mean().item())

    with launched() as folder:
        fit(Skips(), folder, DDPStrategy(), max_epochs=1, limit_train_batches=2)
    assert seen == [0.5, 0.5]


@on_two_ranks
def test_a_subclass_may_build_its_own_wrapper_and_register_its_own_hook():
    calls = []

    class Own(DDPStrategy):
        def _setup_model(self, model):
            return torch.nn.parallel.DistributedDataParallel(model)

        def _register_ddp_hooks(self):
            self.model.register_comm_hook(calls, averaging)

    reference, module = Automatic(), Automatic()
    with alone() as folder:
        fit(reference, folder)
    with launched() as folder:
        fit(module, folder, Own())
    assert len(calls) == module.rounds == 16
    assert_trained_as(module.net, reference.net)


@on_two_ranks
def test_a_backbone_that_is_unfrozen_during_training_is_reduced():
    class Finetuned(Automatic):
        @property
        def backbone(self):
            return self.net.tower

    def callbacks():
        return [pl.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]

    reference, module = Finetuned(), Finetuned()
    with alone() as folder:
        fit(reference, folder, callbacks=callbacks())
    with launched() as folder:
        trainer = fit(module, folder, DDPStrategy(), callbacks=callbacks())
    assert len(trainer.optimizers[0].param_groups) == 2
    assert_trained_as(module.net, reference.net)


@on_two_ranks
def test_ddp_options_and_the_comm_hook_reach_the_wrapper():
    seen = []

    def hook(state, bucket):
        seen.append((state, bucket.buffer().dtype))
        return default_hooks.allreduce_hook(None, bucket)

    class Checks(Automatic):
        def on_train_start(self):
            wrapper = self.trainer.strategy.model
            seen.append((wrapper.bucket_bytes_cap, wrapper.find_unused_parameters))

    strategy = DDPStrategy(
        ddp_comm_state="state",
        ddp_comm_hook=hook,
        ddp_comm_wrapper=default_hooks.fp16_compress_wrapper,
        bucket_cap_mb=3,
        find_unused_parameters=True,
    )
    with launched() as folder:
        fit(Checks(), folder, strategy, max_steps=1)
    assert seen == [(3 * 2**20, True), ("state", torch.float16)]


@on_two_ranks
def test_after_fit_the_wrapper_is_gone_and_one_rank_may_run_backward():
    module = Automatic()
    with launched() as folder:
        trainer = fit(module, folder, DDPStrategy(), max_steps=1)
    assert module.wrapper() is None and trainer.strategy.model is module
    if world.is_last():
        module.net(**default_collate(samples(2)))["loss"].backward()


@pytest.mark.ranks(1, exact=True, device="cpu", backend="gloo")
def test_the_strategy_works_on_one_device():
    reference, module = Automatic(), Automatic()
    with alone() as folder:
        fit(reference, folder)
    with launched() as folder:
        fit(module, folder, DDPStrategy())
    assert module.rounds == 16
    assert_trained_as(module.net, reference.net)


@on_two_ranks
def test_min_ranks_is_refused():
    with launched(), pytest.raises(bucketred.Error, match="min_ranks does not work with Lightning"):
        fit(Automatic(), None, DDPStrategy(min_ranks=1))
