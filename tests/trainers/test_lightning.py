"""Lightning's `DeepSpeedStrategy` under the patch, against plain torch in one process.

It takes only GPUs, so the ranks have the simulated card, and nothing of Lightning's is replaced.
"""

import dataclasses
import enum
import functools
import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.trainers import Launcher, assert_trained_alike

pytestmark = pytest.mark.card

INPUTS = torch.randn(16, 128, generator=torch.Generator().manual_seed(1))
MAX_NORM = 1.0  # Some steps are clipped, and some are not.
LIGHTNING = "lightning.pytorch"
QUIET = {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    mode: Mode
    folder: Path


class Opaque:
    """Nothing says that a file may make one."""

    def __init__(self, number):
        self.number = number


def hyperparameters():
    from lightning.pytorch.utilities import AttributeDict
    from omegaconf import OmegaConf

    return {
        "settings": Settings(Mode.FAST, Path("data")),
        "nested": AttributeDict(dtype=torch.bfloat16, activation=nn.functional.gelu),
        "tree": OmegaConf.create({"width": 8, "sizes": [1, "${width}"]}),
        "optimizer": functools.partial(torch.optim.AdamW, lr=0.1),
        "opaque": Opaque(3),
    }


def assert_are_the_hyperparameters(found):
    expected = hyperparameters()
    for name in ("settings", "nested", "tree"):
        assert type(found[name]) is type(expected[name]) and found[name] == expected[name]
    assert (found["optimizer"].func, found["optimizer"].keywords) == (
        torch.optim.AdamW,
        {"lr": 0.1},
    )


def network(seed):
    torch.manual_seed(seed)
    linear = functools.partial(nn.Linear, dtype=torch.float32)  # The same under any default.
    net = nn.Sequential(linear(128, 256), nn.Tanh(), linear(256, 128))
    net[0].bias.requires_grad = False
    net.register_buffer("shift", INPUTS[seed].clone())
    return net


def loss_of(net, inputs):
    return (net(inputs) - inputs + net.shift.to(inputs.dtype)).square().sum(1).mean() / 50


def optimize(net):
    trained = [each for each in net.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-2)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)


def trained_alone(epochs, micro_batches=1, max_norm=MAX_NORM):
    """Lightning divides the loss by the number of micro-batches, and so does DeepSpeed's engine."""
    optimizer, schedule = optimize(net := network(0))
    for _ in range(epochs):
        for inputs in INPUTS.split(8):
            (loss_of(net, inputs) / micro_batches).backward()
            nn.utils.clip_grad_norm_(net.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
    return net


def weights(net):
    return {f"net.{name}": value for name, value in net.state_dict().items()}


def loader(rank):
    return DataLoader(INPUTS[rank::2], 2)


class Steps:
    """A module's methods, for either of Lightning's packages."""

    def __init__(self, seed=0, **others):
        super().__init__()
        self.save_hyperparameters()
        self.net = self.loaded = None

    def configure_model(self):
        self.net = self.net or network(self.hparams.seed)

    def configure_optimizers(self):
        return tuple([each] for each in optimize(self.net))

    def training_step(self, inputs, index):
        return loss_of(self.net, inputs)

    def validation_step(self, inputs, index):
        self.log("loss", loss_of(self.net, inputs), sync_dist=True)

    test_step = validation_step

    def forward(self, inputs):
        return self.net(inputs)

    def on_save_checkpoint(self, checkpoint):
        if self.trainer.strategy.zero_stage_3:  # No rank has made a whole copy.
            assert checkpoint["state_dict"]["net.0.weight"] is self.net[0].weight

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint.get("hyper_parameters")


def model_class(package=LIGHTNING, steps=Steps):
    return type("Model", (steps, importlib.import_module(package).LightningModule), {})


def trainer_for(stage, package=LIGHTNING, strategy=None, **options):
    package = importlib.import_module(package)
    strategy = package.strategies.DeepSpeedStrategy(stage=stage, **strategy or {})
    options = {"enable_checkpointing": "callbacks" in options, **QUIET, **options}
    return package.Trainer(accelerator="cuda", devices=2, strategy=strategy, **options)


def fit(stage, folder, epochs, resume=None):
    """Also saves after the fit, and then evaluates."""
    from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary

    best = ModelCheckpoint(folder, "best", "loss", enable_version_counter=False)
    callbacks = [best, ModelSummary()]
    clips = {"accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM}
    trainer = trainer_for(stage, max_epochs=epochs, callbacks=callbacks, **clips)
    model = model_class()(seed=int(bool(resume)), **hyperparameters())
    data = loader(trainer.global_rank)
    summary = []
    callbacks[1].summarize = lambda rows, total, trained, *_, **__: summary.extend(
        [dict(rows).get("Params per Device"), total, trained]
    )
    trainer.fit(model, data, data, ckpt_path=resume)
    trainer.save_checkpoint(folder / f"after{epochs}.ckpt")
    if resume:
        assert_are_the_hyperparameters(model.loaded)
        assert model.loaded["opaque"].unpickle().number == 3
    return {
        "summary": summary,
        "best": best.best_model_score.item(),
        "test": trainer.test(model, data, verbose=False)[0]["loss"],
        "predict": torch.cat(trainer.predict(model, data, ckpt_path="best")),
    }


def convert(checkpoint, file):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(checkpoint, file)


def load_without_bucketred(file):
    model = model_class().load_from_checkpoint(file, weights_only=False)
    assert_are_the_hyperparameters(model.hparams)
    assert model.hparams.opaque.number == 3 and "bucketred" not in sys.modules
    return model.state_dict()


@pytest.fixture(scope="module")
def launchers():
    folders, imports = ["lightning"], [__name__, LIGHTNING, "omegaconf"]
    lazily = ["deepspeed", "pytorch_lightning", "torch._dynamo", "bucketred._checkpoint.storage"]
    with (
        Launcher(folders, imports + lazily, on_card=True) as patched,
        Launcher(folders, imports, patched=False) as plain,
    ):
        yield patched, plain


@pytest.mark.parametrize("stage", [2, 3])
def test_it_trains_saves_resumes_evaluates_and_converts(stage, launchers, tmp_path):
    patched, plain = launchers
    first = patched.run(fit, stage, tmp_path, 1)
    second = patched.run(fit, stage, tmp_path, 3, tmp_path / "after1.ckpt")
    patched.alone(convert, tmp_path / "after3.ckpt", file := tmp_path / "one.pt")
    expected = trained_alone(3, micro_batches=2)
    found = plain.alone(load_without_bucketred, file)
    assert_trained_alike(found, weights(expected), weights(network(0)))
    assert first.results[0]["summary"] == [["33.0 K"] if stage == 3 else None, 65_920, 65_664]
    with torch.no_grad():
        for rank, result in enumerate(second.results):
            loss = pytest.approx(loss_of(expected, INPUTS).item(), rel=1e-4)
            assert result["best"] == loss and result["test"] == loss
            torch.testing.assert_close(result["predict"], expected(INPUTS[rank::2]))
    for output in ("".join(first.outputs), "".join(second.outputs)):
        assert output.count("bucketred: ") == 1 and f"DeepSpeed: ZeRO stage {stage}" in output
        assert "bucketred/" not in output, output  # A warning names its file.


class Manual(Steps):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.manual_backward(loss_of(self.net, inputs))
        self.optimizers().step()


def fit_otherwise(stage, precision, strategy, folder, is_manual):
    package = "pytorch_lightning" if stage == 2 else LIGHTNING
    model = model_class(package, Manual if is_manual else Steps)()
    count = 1 if is_manual else 2
    options = {"max_epochs": 1, "precision": precision, "accumulate_grad_batches": count}
    trainer = trainer_for(stage, package, strategy, **options)
    mine = INPUTS[trainer.global_rank :: 2]
    # The fit ends in the middle of a step, which is never taken.
    trainer.fit(model, DataLoader(torch.cat([mine, mine[: 2 * count - 2]]), 4 // count))
    trainer.save_checkpoint(folder / "after.ckpt")
    if stage < 3:  # As under DeepSpeed, the model ends on the host.
        assert model(INPUTS.to(model.net[0].weight.dtype)).is_cpu
    trainer.validate(model, loader(trainer.global_rank), verbose=False)


@pytest.mark.parametrize(
    ("stage", "precision", "strategy", "is_manual"),
    [
        (2, "16-mixed", {"initial_scale_power": 8, "offload_optimizer": True}, False),
        (3, "bf16-true", {"cpu_checkpointing": True, "partition_activations": True}, False),
        (3, "32-true", {"offload_optimizer": True, "offload_parameters": True}, True),
    ],
)
def test_other_precisions_options_and_packages_train_alike(
    stage, precision, strategy, is_manual, launchers, tmp_path
):
    launchers[0].run(fit_otherwise, stage, precision, strategy, tmp_path, is_manual)
    launchers[0].alone(convert, tmp_path / "after.ckpt", tmp_path / "one.pt")
    found = torch.load(tmp_path / "one.pt")["state_dict"]
    expected, start = (
        weights(trained_alone(1, 1 if is_manual else 2, max_norm=1e9)),
        weights(network(0)),
    )
    moved = {name: found[name] for name in ("net.0.weight", "net.2.weight", "net.2.bias")}
    assert not any(torch.equal(each, each.half().float()) for each in moved.values())  # Masters.
    tolerance = {"16-mixed": 0.01, "bf16-true": 0.05, "32-true": 1e-3}[precision]
    assert_trained_alike(moved, {name: expected[name] for name in moved}, start, tolerance)


def fit_across_epochs(stage):
    trainer = trainer_for(stage, max_epochs=2, accumulate_grad_batches=2)
    trainer.fit(model_class()(), DataLoader(INPUTS[trainer.global_rank :: 2], 8))
    return trainer.strategy.model.get_global_grad_norm()


@pytest.mark.parametrize("stage", [1, 3])
def test_a_step_that_spans_two_epochs_has_all_its_micro_batches(stage, launchers):
    (loss_of(net := network(0), INPUTS) / 2).backward()  # As in `trained_alone`.
    norm = pytest.approx(nn.utils.clip_grad_norm_(net.parameters(), 1).item(), rel=1e-5)
    assert launchers[0].run(fit_across_epochs, stage).results == [norm] * 2


def validate_from_one_file(file):
    trainer = trainer_for(3, strategy={"load_full_weights": True})
    return trainer.validate(model_class()(seed=1), loader(trainer.global_rank), file)[0]["loss"]


def test_every_rank_gets_the_weights_and_buffers_of_one_file(launchers, tmp_path):
    state = {"state_dict": weights(net := network(0)), "pytorch-lightning_version": "2.6.6"}
    torch.save(state, file := tmp_path / "one.pt")
    expected = pytest.approx(loss_of(net, INPUTS).item(), rel=1e-5)
    assert launchers[0].run(validate_from_one_file, file).results == [expected] * 2


def train_with_fabric(stage, folder, epoch):
    from lightning import fabric as package

    strategy = package.strategies.DeepSpeedStrategy(stage=stage)
    strategy.config["gradient_clipping"] = MAX_NORM
    (fabric := package.Fabric(accelerator="cuda", strategy=strategy, devices=2)).launch()
    with fabric.init_module():
        net = network(epoch)
    optimizer, schedule = optimize(net)
    model, optimizer = fabric.setup(net, optimizer)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "settings": None}
    if epoch:
        fabric.load(folder, state)
        assert state["settings"] == hyperparameters()["settings"]
    for inputs in INPUTS[fabric.global_rank :: 2].split(4):
        fabric.backward(loss_of(model, inputs.to(fabric.device)))
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    fabric.save(folder, {**state, "settings": hyperparameters()["settings"]})


@pytest.mark.parametrize("stage", [2, 3])
def test_fabric_trains_saves_and_resumes(stage, launchers, tmp_path):
    for epoch in range(2):
        launchers[0].run(train_with_fabric, stage, tmp_path / "run", epoch)
    launchers[0].alone(convert, tmp_path / "run", tmp_path / "one.pt")
    found = torch.load(tmp_path / "one.pt", weights_only=False)["state_dict"]
    assert_trained_alike(found, trained_alone(2).state_dict(), network(0).state_dict())
