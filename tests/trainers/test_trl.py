"""TRL's trainers in DeepSpeed's place, against the same trainer in one process."""

import pytest

from support import tiny_models
from support.trainers import Launcher, assert_trained_alike


@pytest.fixture(scope="module")
def launcher():
    with Launcher(["trl", "datasets"], ["trl.trainer.sft_trainer"]) as launcher:
        yield launcher


def train(model, folder, batch, stage=None):
    import datasets
    import trl

    from support.fine_tuning import config

    args = trl.SFTConfig(
        str(folder),
        per_device_train_batch_size=batch,
        max_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        use_cpu=True,
        bf16=False,
        deepspeed=stage and config(stage),
    )
    rows = datasets.Dataset.from_list([{"text": tiny_models.sentence(n, 5)} for n in range(16)])
    trainer = trl.SFTTrainer(str(model), args, train_dataset=rows)
    trainer.train()
    trainer.save_model()


def test_sft_at_stage_2(launcher, reloaded, tmp_path):
    start = tiny_models.save_language_model(tmp_path / "start")
    launcher.alone(train, tmp_path / "start", tmp_path / "one", 4)
    launcher.run(train, tmp_path / "start", tmp_path / "two", 2, stage=2)
    assert_trained_alike(reloaded(tmp_path / "two"), reloaded(tmp_path / "one"), start)
