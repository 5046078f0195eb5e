"""`python -m bucketred.patch`, on DeepSpeed scripts that never name bucketred."""

import os
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import bucketred
from bucketred.integrations.deepspeed.package import presence, zero
from support.commands import path_with, python
from support.engines import PEERS

PATCH = ["-m", "bucketred.patch"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
IN_USE = "bucketred: this run uses bucketred in place of DeepSpeed: ZeRO stage"
NOTHING = "bucketred took over nothing of DeepSpeed's"

LOOP = """
try:
    from deepspeed.ops.adam import FusedAdam
except ImportError:
    raise SystemExit("Install DeepSpeed.")
import argparse, deepspeed, torch
args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args()
deepspeed.init_distributed()
config = {"train_batch_size": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=config):
    module = torch.nn.Linear(200, 200)
with deepspeed.zero.GatheredParameters(module.weight, modifier_rank=0):
    torch.nn.init.ones_(module.weight)
optimizer = FusedAdam(module.parameters(), lr=0.25)
engine, *_ = deepspeed.initialize(args, module, optimizer, config=config)
engine.backward(engine(torch.ones(200)).sum())
engine.step()
print("weight", round(module.weight.mean().item(), 4), deepspeed.comm.get_world_size())
print("its own", hasattr(deepspeed, "init_inference"))
"""


def run(folder, text, *arguments, **variables):
    (folder / "train.py").write_text(text)
    return python(*PATCH, "train.py", *arguments, cwd=folder, **variables)


@pytest.mark.parametrize("deepspeed", ["absent", "installed", "broken"])
def test_a_loop_is_taken_over_whether_or_not_deepspeed_is_installed(deepspeed, tmp_path):
    if deepspeed == "installed" and not PEERS.exists():
        pytest.skip("make test-long installs DeepSpeed")
    (tmp_path / "deepspeed").mkdir()  # As projects name their folder of configs.
    if deepspeed == "broken":
        (tmp_path / "deepspeed/__init__.py").write_text("raise OSError('CUDA_HOME is not set')")
    path = path_with(PEERS) if deepspeed == "installed" else path_with()
    flags = ["--deepspeed"] * (deepspeed != "absent")
    result = run(tmp_path, LOOP, *flags, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr
    assert f"weight 0.75 1\nits own {deepspeed == 'installed'}\n" in result.stdout
    assert result.stderr.count(f"{IN_USE} 3") == result.stderr.count("bucketred: ") == 1
    assert ("CUDA_HOME" in result.stderr) == (deepspeed == "broken")


def test_an_older_deepspeed_gets_our_names_in_the_modules_that_it_has(monkeypatch):
    root, last = ModuleType("deepspeed"), ModuleType("utils")
    root.zero, root.__path__ = ModuleType("zero"), []
    monkeypatch.setitem(sys.modules, "deepspeed", root)
    monkeypatch.setitem(sys.modules, "deepspeed.checkpoint.utils", last)
    presence._overlay(root)
    assert root.zero.Init is zero.Init and last.clone_tensors_for_torch_save


def test_a_command_on_path_finds_deepspeed_before_torch_and_behind_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to(Path(bucketred.__file__).parents[1])
    (tmp_path / "tool").mkdir()  # As in the tool's own repository.
    (tool := tmp_path / "bin/tool").parent.mkdir()
    tool.write_text(f"#!/bin/sh\n{sys.executable} train.py")
    tool.chmod(0o755)
    (tmp_path / "train.py").write_text("""
import importlib.metadata as metadata, importlib.util, inspect, pickle, sys
assert importlib.util.find_spec("deepspeed") and metadata.version("DeepSpeed") == "0.20.3"
assert [each.version for each in metadata.distributions() if each.name == "deepspeed"] == ["0.20.3"]
assert not list(metadata.distributions(path=["bin"])) and "torch" not in sys.modules
import deepspeed
for line in ("from deepspeed.moe.layer import MoE", "from deepspeed.utils import x"):
    try:
        exec(line)
    except ModuleNotFoundError as error:
        print(error.name, "lacks" in str(error))
assert importlib.util.find_spec("deepspeed.ops.deepspeed4science") is None
assert importlib.util.find_spec("deepspeed.ops.adam") and not hasattr(deepspeed, "moe")
assert open(deepspeed.__file__).read()
assert inspect.stack() and pickle.whichmodule(object(), "x") == "__main__"
print(deepspeed.__spec__.origin)
""")
    paths = {"PYTHONPATH": path_with(tmp_path / "link"), "PATH": str(tool.parent)}
    result = python(*PATCH, "tool", cwd=tmp_path, **paths)
    assert result.stdout == "deepspeed True\n" * 2 + "bucketred\n", result.stderr


def test_the_trainers_deepspeed_init_takes_its_arguments_by_name(tmp_path):
    text = """
from unittest.mock import MagicMock
from accelerate import DeepSpeedPlugin
DeepSpeedPlugin()
from transformers.trainer import deepspeed_init
trainer = MagicMock()
trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config = {}
print(deepspeed_init(trainer=trainer, num_training_steps=1, inference=True))
"""
    result = run(tmp_path, text)
    assert result.stdout == "(None, None)\n", result.stderr


@pytest.mark.parametrize(
    ("flags", "status"),
    [(["--deepspeed", "ds.json"], 1), (["--deepspeed=ds.json"], 1), (["--deepspeed", "None"], 0)],
)
def test_a_run_that_asks_for_deepspeed_and_makes_no_engine_fails(flags, status, tmp_path):
    result = run(tmp_path, "log = open('log', 'w'); log.write('kept'); print('done')", *flags)
    assert (result.returncode, result.stdout) == (status, "done\n")
    assert (tmp_path / "log").read_text() == "kept"
    assert (NOTHING in result.stderr) == bool(status)


def test_it_fails_at_the_first_step_of_a_ddp_and_an_import_alone_takes_over_nothing(tmp_path):
    script = """
import deepspeed, torch
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
assert not deepspeed.comm.comm.is_initialized()
class Mine(deepspeed.ops.adam.FusedAdam):
    def step(self):
        return super().step() or "stepped"
torch.nn.init.ones_(weight := model.module.weight).grad = torch.ones(1, 1)
word = Mine(model.parameters(), 0.25, weight_decay=1).step()
assert abs(weight.item() - 0.5) < 1e-6
print(word)
"""
    asked, unasked = (run(tmp_path, script, *flags) for flags in (["--deepspeed"], []))
    assert (asked.returncode, asked.stdout) == (1, "") and NOTHING in asked.stderr
    assert (unasked.returncode, unasked.stdout) == (0, "stepped\n"), unasked.stderr
    assert "uses bucketred.DDP" in unasked.stderr and unasked.stderr.count("\n") == 1


def test_an_accelerate_script_asks_through_its_plugin(tmp_path):
    pytest.importorskip("accelerate")
    script = """
from accelerate.utils import DummyOptim
import accelerate, torch
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
config["optimizer"] = {"type": "Adam", "params": {"lr": "auto", "fuse": True}}
accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config))
module = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(module.weight)
model, _ = accelerator.prepare(module, DummyOptim(module.parameters(), lr=0.5))
accelerator.backward(model(torch.ones(1)))
print(round(module.weight.item(), 4))
"""
    result = run(tmp_path, script)
    assert result.stdout == "-0.5\n" and f"{IN_USE} 1" in result.stderr, result.stderr


def test_our_trainer_takes_over_from_an_installed_deepspeed_before_the_model_is_loaded(tmp_path):
    pytest.importorskip("transformers")
    if not PEERS.exists():
        pytest.skip("make test-long installs DeepSpeed")
    script = """
import transformers
from bucketred.integrations.transformers import Trainer
config = {"train_batch_size": "auto", "zero_optimization": {"stage": 3}}
args = transformers.TrainingArguments("run", deepspeed=config, max_steps=1, report_to="none")
layout = transformers.GPT2Config(vocab_size=512, n_embd=32, n_layer=1, n_head=1)
model = transformers.AutoModelForCausalLM.from_config(layout)
print(type(model.lm_head.weight).__name__)
Trainer(model, args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
"""
    result = python("-c", script, cwd=tmp_path, PYTHONPATH=path_with(PEERS))
    assert result.returncode == 0 and f"{IN_USE} 3" in result.stderr, result.stderr
    assert "ShardedParameter" in result.stdout


def test_a_pretrained_model_fine_tuned_at_stage_3_reloads_with_plain_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    examples = os.path.join(os.path.dirname(__file__), "..", "..", "examples")
    with open(script := os.path.join(examples, "finetune.py")) as file:
        assert "bucketred" not in file.read()
    config = os.path.join(examples, "ds_config.json")
    flags = ["--deepspeed", config, "--output_dir", tmp_path, "--max_steps", "3", "--use_cpu"]
    result = python(*TORCHRUN, *PATCH, script, *flags)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"{IN_USE} 3") == 1  # Though it evaluates first.
    assert "no optimizer" not in result.stderr and "DeepSpeed config" not in result.stderr
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", result.stdout))
    assert after < before - 0.3

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    tokens = tokenizer(re.search(r"Held-out text: (.*)", result.stdout)[1], return_tensors="pt")
    with torch.no_grad():
        assert model(**tokens, labels=tokens.input_ids).loss == pytest.approx(after, abs=1e-3)
