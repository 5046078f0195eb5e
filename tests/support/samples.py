"""Runs a Python sample of the manual on a rank.

A name that a sample reads and has not defined is made by the `fixture` of that name. With no such
fixture, the sample fails.
"""

import ast
import contextlib
import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import bucketred
from support import frameworks, manual, world

WIDTH = 4
_fixtures = {}


def fixture(make):
    _fixtures[make.__name__.lstrip("_")] = make
    return make


class Scope(dict):
    def __init__(self):
        super().__init__(bucketred=bucketred, torch=torch, nn=nn, dist=dist, __name__="sample")
        self.checks = []  # What a fixture wants to see once the sample has run.

    def __missing__(self, name):
        return self.setdefault(name, _fixtures[name](self))


@contextlib.contextmanager
def running(block):
    """Yields the sample's names once it has run, in a folder that all ranks share."""
    tree = ast.increment_lineno(ast.parse(block.text), block.line)
    file, before, scope = str(manual.ROOT / block.page), os.getcwd(), Scope()
    with frameworks.launched() as folder:
        os.chdir(folder)
        world.gather("in the folder")  # Which goes when the sample fails on rank 0.
        try:
            for name, write in _FILES.items():
                if f'"{name}"' in block.text:
                    write(scope, Path(name))
            with _lines_run_in(file) as reached:
                exec(compile(tree, file, "exec"), scope)
            missed = set(_lines_that_must_run(tree)).difference(*world.gather(reached))
            assert not missed, f"No rank has run lines {sorted(missed)} of {block.page}."
            for check in scope.checks:
                check()
            yield scope
        finally:
            os.chdir(before)
            scope.clear()
            scope.checks.clear()


def _lines_that_must_run(node):
    """A function that nobody calls, or a loop over nothing, would be a sample that never ran."""
    for statement in getattr(node, "body", []):
        if not isinstance(getattr(statement, "value", None), ast.Constant):
            if not hasattr(statement, "body"):
                yield statement.lineno
            elif not isinstance(statement, ast.If):
                yield from _lines_that_must_run(statement)


@contextlib.contextmanager
def _lines_run_in(file):
    lines, before = set(), sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename == file:
            lines.add(frame.f_lineno)
            return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


class Net(nn.Module):
    """It returns its loss."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x, labels=None):
        loss = self.head(self.body(x.to(self.head.weight.dtype)).tanh()).float().square().mean()
        return loss if labels is None else {"loss": loss}


def batch_of(step):
    """Each rank has its own."""
    seed = step * world.size() + world.rank()
    return torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(seed))


_fixtures.update(
    module=lambda scope: Net(),
    frozen_module=lambda scope: Net().requires_grad_(False),
    model=lambda scope: bucketred.DDP(scope["module"]),
    ddp=lambda scope: DistributedDataParallel(scope["module"]),
    optimizer=lambda scope: torch.optim.AdamW(scope["module"].parameters()),
    scheduler=lambda scope: torch.optim.lr_scheduler.StepLR(scope["optimizer"], 1),
    batch=lambda scope: batch_of(0),
    batch_for=lambda scope: lambda step, ranks: batch_of(step),
    loader=lambda scope: DataLoader(torch.cat([batch_of(step) for step in range(4)]), 2),
    device=lambda scope: world.device(),
    step=lambda scope: 1,
    epoch=lambda scope: 1,
    last_step=lambda scope: 3,
    prompt=lambda scope: {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 1 + world.rank()},
    texts=lambda scope: [None] * world.size(),
    lightning=lambda scope: importlib.import_module("lightning"),
)


@fixture
def _train_step(scope):
    def train_step(model, step):
        model(batch_of(step)).backward()
        scope["optimizer"].step()
        scope["optimizer"].zero_grad()

    return train_step


# Frameworks.


@fixture
def _SFTTrainer(scope):
    return type("SFTTrainer", (importlib.import_module("transformers").Trainer,), {})


@fixture
def _arguments(scope):
    from transformers import TrainingArguments

    return frameworks.training_arguments(TrainingArguments, "output", 1, num_train_epochs=1)


@fixture
def _dataset(scope):
    generator = torch.Generator().manual_seed(0)
    return [{"x": x, "labels": 0.0} for x in torch.randn(8, WIDTH, generator=generator)]


@fixture
def _lightning_module(scope):
    net = scope["module"]

    class Module(scope["lightning"].LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            assert isinstance(self.trainer.strategy.model, bucketred.DDP)
            return self.net(batch)

        def configure_optimizers(self):
            return frameworks.adam(self.parameters())

    return Module()


# Language models, with some weights that are large enough for stage 3 to shard.

_SIZES = {"vocab_size": 1024, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}


@fixture
def _AutoModelForCausalLM(scope):
    return importlib.import_module("transformers").AutoModelForCausalLM


@fixture
def _config(scope):
    return importlib.import_module("transformers").LlamaConfig(**_SIZES)


@fixture
def _language_model(scope):
    return scope["AutoModelForCausalLM"].from_config(scope["config"])


@fixture
def _mixtral(scope):
    config = importlib.import_module("transformers").MixtralConfig(**_SIZES, num_local_experts=3)
    return scope["AutoModelForCausalLM"].from_config(config)


# Files, which are written if a sample names them.


def _pretrained(make, old_key):
    def write(scope, folder):
        original = make(scope)
        if world.rank() == 0:
            original.save_pretrained(folder, is_main_process=True)
            assert any(old_key in key for key in load_file(folder / "model.safetensors"))
        expected = world.gather(original.state_dict())[0]

        def check():
            loaded = bucketred.full_state_dict(scope["model"])
            assert loaded.keys() == expected.keys()
            for name, value in loaded.items():
                assert torch.equal(value, expected[name].to(value.dtype)), name

        scope.checks.append(check)

    return write


def _write_config(scope, file):
    if world.rank() == 0:
        file.write_text(next(b.text for b in manual.blocks("json") if "deepspeed" in b.page))
    world.gather("written")


_FILES = {
    "ds_config.json": _write_config,
    "path/to/pretrained": _pretrained(_language_model, "lm_head"),
    "path/to/mixtral": _pretrained(_mixtral, "block_sparse_moe.experts.2.w3"),
}
