"""A small training run to checkpoint, and ways to see all of its state."""

import contextlib
import copy
import functools
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import bucketred
from support import world


class Awkward(nn.Module):
    """Has one of each thing that a checkpoint could get wrong."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.first, self.tied, self.frozen, self.idle = (nn.Linear(5, 5) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        x = self.conv(x.to(self.gain.dtype)).flatten(1)
        return (self.tied(self.frozen(self.first(x).tanh())) * self.gain).float().square().mean()


def adamw(module):
    vectors = [p for p in module.parameters() if p.dim() < 2]
    matrices = [p for p in module.parameters() if p.dim() >= 2]
    return torch.optim.AdamW([{"params": vectors, "weight_decay": 0}, {"params": matrices}], 0.01)


class Run:
    """Stage 0 is `DDP` with an ordinary optimizer, and stage None is plain torch."""

    def __init__(self, stage=0, dtype=None, seed=0, build=Awkward, optimizer=adamw, **options):
        torch.manual_seed(seed)
        self.model = self.module = build().to(world.device())
        if stage == 3:
            options.setdefault("bucket_cap_mb", 0)  # Or it would keep them all whole.
        if stage:
            self.model, self.optimizer = bucketred.shard(
                self.module, optimizer(self.module), stage=stage, dtype=dtype, **options
            )
        else:
            self.optimizer = optimizer(self.module.to(dtype) if dtype else self.module)
            if stage == 0:
                self.model = bucketred.DDP(self.module, **options)

    def train(self, steps, same_batch=False):
        for step in steps:
            torch.manual_seed(100 * step + (0 if same_batch else world.rank()))
            batch = torch.randn(4, 3, 2, 2, device=world.device())
            self.optimizer.step(functools.partial(self._backward, batch))
            self.optimizer.zero_grad()
        return self

    def _backward(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(batch)
        getattr(self.optimizer, "scale_loss", lambda loss: loss)(loss).backward()
        return loss

    def save(self, path, extra=None, **options):
        bucketred.save(path, self.model, self.optimizer, extra, **options)
        return self

    def load(self, path):
        return bucketred.load(path, self.model, self.optimizer)

    def state(self):
        """Of a run that is not sharded."""
        return copy.deepcopy([self.module.state_dict(), self.optimizer.state_dict()])


def assert_same(actual, expected, where="the value"):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, f"{where} is {actual.dtype}, not {expected.dtype}"
        assert torch.equal(actual.cpu().to_dense(), expected.cpu().to_dense()), f"{where} differs"
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where} has {[*actual]}, not {[*expected]}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), where)
    else:
        assert actual == expected, f"{where} is {actual!r}, not {expected!r}"


def on_first(action):
    """Runs on rank 0 while the others wait. All get the result."""
    world.gather(None)
    return world.gather(action() if world.rank() == 0 else None)[0]


@contextlib.contextmanager
def shared_path():
    """A path that is the same on all ranks, and does not exist yet."""
    parent = Path(on_first(lambda: tempfile.mkdtemp(prefix="bucketred-checkpoint-")))
    yield parent / "checkpoint"
    on_first(lambda: shutil.rmtree(parent))


@contextlib.contextmanager
def shared_folder():
    with shared_path() as path:
        yield path.parent


@functools.cache
def last_ranks(count):
    """Collective. The group of the last ranks, or None outside it."""
    ranks = list(range(world.size() - count, world.size()))
    group = dist.new_group(ranks, timeout=world.TIMEOUT)
    return group if world.rank() in ranks else None


def data_of(path):
    (data,) = path.glob("generation-*")
    return data


def read_with_torch(path):
    """All that a checkpoint holds, according to torch's own tool."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(data_of(path), file.name)
        return torch.load(file.name)
