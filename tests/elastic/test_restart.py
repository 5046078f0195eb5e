"""Runs that cannot go on without a rank: three lose one, and two resume from the checkpoint."""

import contextlib
import copy
import json
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch

import bucketred
from support import world
from support.frameworks import (
    MAX_NORM,
    Awkward,
    assert_same_weights,
    assert_trained_as,
    launched,
    on_two_ranks,
    samples,
    training_arguments,
)
from support.pool import Pool
from support.world import World

STEPS, GLOBAL_BATCH, RATE = 6, 12, 0.01
SAVED_AT, KILLED_IN = 2, 3  # So one step that was complete is lost too.
SAMPLES = samples(4 * GLOBAL_BATCH)  # The restart falls inside the first pass over them.
VICTIM = 2


@pytest.fixture(scope="module")
def two_ranks():
    """Gives a pool that is open. A test that fails closes its own."""
    pools = []

    def pool():
        if not (pools and pools[-1].is_open):
            pools.append(Pool(World(2)))
        return pools[-1]

    yield pool
    for each in pools:
        each.close()


def lose_one_of_three(function, transport, **arguments):
    Pool(World(3)).run(function, arguments, transport, dying=(VICTIM,))


def die_in_backward(module, is_due):
    """The stem's gradient is the last, so the victim has produced the others."""

    def die(_):
        if is_due():
            os.kill(os.getpid(), signal.SIGKILL)

    def arm(_module, _inputs, output):
        output.register_hook(die)

    if world.rank() == VICTIM:
        module.stem.register_forward_hook(arm)


def expect_the_loss():
    return pytest.raises(bucketred.PeerLost, match=f"[Rr]ank {VICTIM}")


def loss_of(model, indices):
    return model(**torch.utils.data.default_collate([SAMPLES[each] for each in indices]))["loss"]


def adam(module):
    return torch.optim.Adam(module.parameters(), RATE)


def plain_training(global_batches):
    """One process that is never interrupted, with nothing but torch."""
    module = Awkward()
    optimizer = adam(module)
    for step, indices in enumerate(global_batches):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        optimizer.zero_grad()
        loss_of(module, indices).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)
        optimizer.step()
    return module


# A loop of one's own, under `shard`


def global_batch(step):
    return [(step * GLOBAL_BATCH + each) % len(SAMPLES) for each in range(GLOBAL_BATCH)]


class ShardedScript:
    """The same for both starts: it resumes if there is a checkpoint."""

    def __init__(self, path, stage, seed):
        self.path, self.module, self.step = path, Awkward(seed), 0
        self.model, self.optimizer = bucketred.shard(
            self.module, adam(self.module), stage=stage, bucket_cap_mb=0
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 - n / STEPS)
        with contextlib.suppress(FileNotFoundError):
            extra = bucketred.load(path, self.model, self.optimizer)
            self.schedule.load_state_dict(extra["schedule"])
            self.step = extra["step"]

    def train(self):
        while self.step < STEPS:
            loss_of(self.model, global_batch(self.step)[world.rank() :: world.size()]).backward()
            self.optimizer.clip_grad_norm_(MAX_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            self.step += 1
            if self.step % SAVED_AT == 0:
                extra = {"step": self.step, "schedule": self.schedule.state_dict()}
                bucketred.save(self.path, self.model, self.optimizer, extra)


def shard_until_the_loss(path, stage):
    script = ShardedScript(path, stage, seed=0)
    die_in_backward(script.module, lambda: script.step == KILLED_IN)
    with expect_the_loss():
        script.train()
    assert script.step == KILLED_IN


def shard_to_the_end(path, stage):
    script = ShardedScript(path, stage, seed=1)
    assert script.step == SAVED_AT
    assert (type(script.module.tower.weight).__name__ == "ShardedParameter") == (stage == 3)
    script.train()
    assert_trained_as(script.module, plain_training(map(global_batch, range(STEPS))))


@pytest.mark.parametrize("transport", ["auto", "c10d"])
@pytest.mark.parametrize("stage", [2, 3], ids=["stage2", "stage3"])
def test_a_sharded_run_names_the_dead_rank_and_resumes_on_two_ranks(
    stage, transport, tmp_path, two_ranks
):
    arguments = {"path": tmp_path / "last", "stage": stage}
    lose_one_of_three(shard_until_the_loss, transport, **arguments)
    two_ranks().run(shard_to_the_end, arguments, transport)


# The Trainer


def make_trainer(folder, config, seed):
    """It keeps the global batch by accumulating more: transformers 4 takes the batch of a device
    from the checkpoint, whatever the arguments say."""
    import transformers

    from bucketred.integrations.transformers import Trainer

    module = Awkward(seed).float()  # As a config would make it.
    dataset = [{**sample, "x": sample["x"].float()} for sample in SAMPLES]
    args = training_arguments(
        transformers.TrainingArguments,
        str(folder),
        batch=2,
        gradient_accumulation_steps=GLOBAL_BATCH // (2 * world.size()),
        learning_rate=RATE,
        weight_decay=0,
        max_steps=STEPS,
        max_grad_norm=MAX_NORM,
        save_strategy="steps",
        save_steps=SAVED_AT,
        deepspeed=copy.deepcopy(config),
    )
    trainer = Trainer(model=module, args=args, train_dataset=dataset)
    labels = torch.stack([sample["labels"] for sample in SAMPLES])

    def record(_module, _arguments, batch):
        indices = (batch["labels"][:, None] - labels).abs().argmin(1).tolist()
        with Path(folder, f"seen-{world.size()}-{world.rank()}").open("a") as file:
            print(json.dumps([trainer.state.global_step, indices]), file=file)

    module.register_forward_pre_hook(record, with_kwargs=True)
    return trainer


def seen_by(ranks, folder):
    """For each step, the samples that the run on that many ranks was given."""
    steps = {}
    for file in folder.glob(f"seen-{ranks}-*"):
        for step, indices in map(json.loads, file.read_text().splitlines()):
            steps.setdefault(step, set()).update(indices)
    return steps


def trainer_until_the_loss(folder, config):
    with expect_the_loss(), launched():
        trainer = make_trainer(folder, config, seed=0)
        die_in_backward(trainer.model, lambda: trainer.state.global_step == KILLED_IN)
        trainer.train()
    assert trainer.state.global_step == KILLED_IN


def trainer_that_loses_a_rank_between_steps(folder):
    """Its own all-gather for the log is the first to fail."""
    import transformers

    class Dies(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_log = True
            if world.rank() == VICTIM:
                os.kill(os.getpid(), signal.SIGKILL)

    with expect_the_loss(), launched():
        trainer = make_trainer(folder, None, seed=0)
        trainer.add_callback(Dies())
        trainer.train()


def test_a_trainer_names_a_rank_that_its_own_collective_finds_dead(tmp_path):
    pytest.importorskip("transformers")
    pool = Pool(World(VICTIM + 1))
    pool.run(trainer_that_loses_a_rank_between_steps, {"folder": tmp_path}, "auto", (VICTIM,))


@on_two_ranks
def test_a_trainer_refuses_a_wrapper_with_min_ranks():
    pytest.importorskip("transformers")
    with launched(), tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, None, seed=0)
        trainer.model_wrapped = model = bucketred.DDP(trainer.model, min_ranks=1)
        for call in (trainer.train, lambda: trainer.accelerator.prepare(model)):
            with pytest.raises(bucketred.Error, match="min_ranks does not work with.*Trainer"):
                call()


def trainer_to_the_end(folder, config):
    with launched():
        trainer = make_trainer(folder, config, seed=1)
        trainer.train(resume_from_checkpoint=True)
    before, after = seen_by(3, folder), seen_by(2, folder)
    assert sorted(after) == list(range(SAVED_AT, STEPS))
    assert after[SAVED_AT] == before[SAVED_AT]
    batches = [sorted((before | after)[step]) for step in range(STEPS)]
    first_pass = [index for batch in batches[: len(SAMPLES) // GLOBAL_BATCH] for index in batch]
    assert sorted(first_pass) == list(range(len(SAMPLES)))
    assert_same_weights(trainer.model, plain_training(batches), tolerance=1e-5)


STAGE_2 = {
    "zero_optimization": {"stage": 2},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.mark.parametrize(
    "config, transport",
    [(None, "auto"), (None, "c10d"), (STAGE_2, "auto")],
    ids=["ddp-auto", "ddp-c10d", "stage2-auto"],
)
def test_a_trainer_names_the_dead_rank_and_resumes_on_two_ranks_with_the_same_batches(
    config, transport, tmp_path, two_ranks
):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    arguments = {"folder": tmp_path, "config": config}
    lose_one_of_three(trainer_until_the_loss, transport, **arguments)
    two_ranks().run(trainer_to_the_end, arguments, transport)
