"""What the tests of frameworks share: a model that stock DDP cannot train, and ways to run it.

The one-process run that a test compares with is made on each rank, inside `alone()`, and on the
CPU.
"""

import contextlib
import os
import sys
import tempfile
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import world
from support.oracle import assert_same_on_all_ranks

WIDTH = 6
MAX_NORM = 0.1  # Low enough to clip every step.

on_two_ranks = pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo")
on_two_ranks_and_cards = pytest.mark.ranks(2, exact=True, transports=("auto", "card"))


class Awkward(nn.Module):
    """Each sample runs the tower 0 to 2 times under reentrant checkpointing, and one expert.

    No sample picks the last expert, so weight decay must never touch it. It is in float64, in which
    the order of a sum is too small a difference for Adam to amplify.
    """

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.tower = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(5))
        self.double()

    def forward(self, x, passes, expert, labels):
        outputs = []
        for row, count, chosen in zip(self.stem(x), passes, expert, strict=True):
            for _ in range(count):
                if self.training:
                    row = checkpoint(self.tower, row, use_reentrant=True)
                else:
                    row = self.tower(row)
            outputs.append(self.experts[chosen](row.tanh()))
        logits = torch.cat(outputs)
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def samples(count=32):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(count, WIDTH, dtype=torch.float64, generator=generator)
    return [
        {"x": x, "passes": index % 3, "expert": index % 7 % 4, "labels": x.sum()}
        for index, x in enumerate(rows)
    ]


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def training_arguments(kind, folder, batch, **options):
    """For a Trainer that accumulates, and logs every step."""
    defaults = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not (world.is_on_card() and "LOCAL_RANK" in os.environ),
    }
    return kind(folder, **{**defaults, **options})


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_weights(module, reference, tolerance=1e-9):
    ours, theirs = dict(module.named_parameters()), dict(reference.named_parameters())
    assert ours.keys() == theirs.keys()
    largest, name = max(((ours[n].cpu() - theirs[n].cpu()).abs().max().item(), n) for n in ours)
    assert largest <= tolerance, f"{name} is {largest} away from the one-process run"
    return largest


def assert_trained_as(module, reference):
    """For an `Awkward`."""
    assert not torch.equal(module.tower.weight.cpu(), Awkward().tower.weight), "It has not trained"
    assert_same_weights(module, reference)
    assert_same_on_all_ranks(dict(module.named_parameters()))


@contextlib.contextmanager
def _environment(**variables):
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            _forget_accelerate_state()


def _forget_accelerate_state():
    """Accelerate reads the environment once a process."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@contextlib.contextmanager
def alone():
    """Frameworks see a single process. Yields a folder of this rank's own."""
    with tempfile.TemporaryDirectory() as folder, _environment():
        yield folder


@contextlib.contextmanager
def launched():
    """Frameworks see the ranks as under torchrun. Yields a folder that all of them share."""
    rank, size = str(world.rank()), str(world.size())
    with (
        tempfile.TemporaryDirectory() as folder,
        _environment(
            RANK=rank,
            LOCAL_RANK=rank,
            GROUP_RANK="0",
            WORLD_SIZE=size,
            LOCAL_WORLD_SIZE=size,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="0",  # Never opened: the process group is there already.
            TORCHELASTIC_RUN_ID="test",
            OMP_NUM_THREADS="1",
            # Older releases choose "cpu:0", to which torch.load cannot map a checkpoint.
            ACCELERATE_TORCH_DEVICE=str(world.device()),
        ),
    ):
        yield world.gather(folder)[0]
        world.gather("done with the folder")
