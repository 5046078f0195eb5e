"""The launch lines of docs/trainers.md, with real launchers, and what a healthy run prints."""

import json
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest
import torch

import bucketred
from bucketred._cli import deepspeed as launcher
from support.commands import python
from support.trainers import environment

PATCH = ["-m", "bucketred.patch"]
IN_USE = "bucketred: this run uses bucketred in place of DeepSpeed: ZeRO stage"
AUTOMATIC = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "none", "pin_memory": True},
        "overlap_comm": True,
        "reduce_bucket_size": 2e8,
    },
    "steps_per_print": 100,
    "wall_clock_breakdown": False,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_shell(folder, text, side_folders=()):
    (folder / "job.sh").write_text(text)
    result = python(*PATCH, "bash", "job.sh", cwd=folder, deadline=300, **environment(side_folders))
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def from_us(result):
    """With warnings that point into the package, or at the script for a call of it."""
    lines = (result.stdout + result.stderr).splitlines()
    ours = rf"bucketred[:' ]|DeepSpeed config|{re.escape(bucketred.__path__[0])}|train\.py:\d+"
    return [line for line in lines if re.search(ours, line)]


LOOP = """
import json, os, sys, deepspeed, torch
config = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
config["zero_optimization"] = {"stage": 0, "overlap_comm": True, "offload_param": {"device": "cpu"}}
reference = deepspeed.initialize(model=torch.nn.Linear(1, 1), config=config)[0]
for config["zero_optimization"]["stage"] in (2, 1):
    torch.nn.init.zeros_((module := torch.nn.Linear(1, 1, bias=False)).weight)
    engine = deepspeed.initialize(model=module, config=config)[0]
    engine.backward(engine(torch.tensor([0.25 + engine.global_rank / 2])))
    engine.step()
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CROSS_SIZE OMP_NUM_THREADS"
facts = [module.weight.item(), sys.argv[1:], *map(os.environ.get, names.split())]
sys.stdout.write(json.dumps(facts) + "\\n")
"""


def test_a_shell_scripts_deepspeed_line_trains_and_one_line_tells_of_the_trained_model(tmp_path):
    (tmp_path / "train.py").write_text(LOOP)
    # As at a logout, which a job under nohup outlives.
    fails = '[ "$RANK" = 0 ] && exec sleep 200; sleep 1; kill -HUP $PPID; exit 7'
    (tmp_path / "fails.sh").write_text(fails)
    job = f"""
unset OMP_NUM_THREADS
export PYTHONPATH=. name=a folder=b
python -c "import os; assert os.environ['name'] + os.environ['folder'] == 'ab'" || exit
python -c "import os; assert 'commands/shell' not in os.environ['PATH']" || exit
python -c "import os; assert os.system('python -c pass --deepspeed')" 2>no_engine || exit
deepspeed --num_gpus 2 --master_port {free_port()} train.py --deepspeed --num_gpus 9 || exit
nohup deepspeed -i localhost:1,3 --no_python --no_local_rank sh fails.sh --deepspeed 2>failure
echo $? >status
"""
    result = run_shell(tmp_path, job)
    flags = ["--deepspeed", "--num_gpus", "9"]
    assert sorted(map(json.loads, result.stdout.splitlines())) == [
        [-0.25, [f"--local_rank={rank}", *flags], rank, rank, "2", "2", "0", "1", None]
        for rank in "01"
    ]
    clipping = "gradient_clipping is not set, so it is 1.0, as in DeepSpeed 0.20."
    assert from_us(result) == [f"{IN_USE} 2, no cast, 2 ranks. {clipping}"]
    assert (tmp_path / "status").read_text() == "7\n"
    assert "bucketred: " not in (tmp_path / "failure").read_text()
    assert "no engine was made" in (tmp_path / "no_engine").read_text()


def ranks_for(line, monkeypatch, tmp_path, visible="", cards=4):
    (tmp_path / "hosts").write_text("# Ours\na slots=2\n\nb slots=4\n")
    (tmp_path / ".deepspeed_env").write_text("NCCL_DEBUG='a=b'\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(sys, "argv", ["deepspeed", *shlex.split(line), "train.py"])
    return launcher._environments(launcher._parser().parse_args())


@pytest.mark.parametrize(
    ("line", "visible", "devices", "first", "size", "address"),
    [
        ("", "", "0,1,2,3", 0, 4, "127.0.0.1"),
        ("--hostfile=''", "3,1", "3,1", 0, 2, "127.0.0.1"),
        ("--num_gpus=2 --num_nodes 1", "1,2,3", "1,2", 0, 2, "127.0.0.1"),
        ("--num_gpus 3", "2", "0,1,2", 0, 3, "127.0.0.1"),
        ("--include localhost:3,2", "0", "2,3", 0, 2, "127.0.0.1"),
        ("--exclude localhost:0,2", "", "1,3", 0, 2, "127.0.0.1"),
        ("-H hosts --num_nodes 1", "", "0,1", 0, 2, "127.0.0.1"),
        ("-H hosts --no_ssh --node_rank 1", "", "0,1,2,3", 2, 6, "a"),
        ("-H hosts --no_ssh --node_rank 1 -i b:1,2@a", "", "1,2", 2, 4, "a"),
        ("--no_ssh --num_nodes 3 --node_rank 2 --num_gpus 2 --master_addr m", "", "0,1", 4, 6, "m"),
    ],
)
def test_the_deepspeed_command_chooses_devices_and_ranks(
    line, visible, devices, first, size, address, monkeypatch, tmp_path
):
    ranks = ranks_for(line, monkeypatch, tmp_path, visible)
    names = ("CUDA_VISIBLE_DEVICES", "RANK", "WORLD_SIZE", "MASTER_ADDR", "NCCL_DEBUG")
    shared = "a=b" if "--no_ssh" in line else None
    assert [tuple(map(each.get, names)) for each in ranks] == [
        (devices, str(first + index), str(size), address, shared)
        for index in range(devices.count(",") + 1)
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-H hosts", "deepspeed --no_ssh --node_rank N --master_addr a -H hosts train.py"),
        ("-H hosts -i b --force_multi", "does not log in to other hosts"),
        ("--num_nodes 2", "no hostfile names so many"),
        ("-H hosts --no_ssh", "needs a --node_rank from 0 to 1"),
        ("--no_ssh --num_nodes 2 --node_rank 0", "Give --master_addr"),
        ("--num_gpus 5", "has 4 GPUs"),
        ("--num_gpus 1 -i localhost:0", "Give only one of"),
        ("-i other:0", "is no choice among the hosts localhost"),
        ("-H hosts -i a:2", "slots that hosts lacks"),
        ("-e localhost", "No device is left"),
        ("-H .deepspeed_env", "Name each host once"),
    ],
)
def test_the_deepspeed_command_never_starts_another_job_than_was_asked_for(
    line, words, monkeypatch, tmp_path
):
    with pytest.raises(bucketred.Error, match=re.escape(words)):
        ranks_for(line, monkeypatch, tmp_path)


ACCELERATED = """
import sys, accelerate, torch
accelerator = accelerate.Accelerator()
torch.nn.init.zeros_((module := torch.nn.Linear(1, 1, bias=False)).weight)
loader = torch.utils.data.DataLoader(torch.tensor([[0.25], [0.75]]))
optimizer = torch.optim.SGD(module.parameters(), 0.5)
model, optimizer, loader = accelerator.prepare(module, optimizer, loader)
for batch in loader:
    accelerator.backward(model(batch.to(module.weight.dtype)).sum())
    optimizer.step()
sys.stdout.write(f"weight {module.weight.item()}\\n")
"""
INLINE = {
    "zero_stage": 3,
    "zero3_init_flag": False,
    "zero3_save_16bit_model": True,
    "offload_optimizer_device": "none",
    "offload_param_device": "none",
    "deepspeed_multinode_launcher": "standard",
}


@pytest.mark.parametrize(
    ("settings", "side_folders", "details"),
    [
        ({"deepspeed_config": INLINE, "mixed_precision": "bf16"}, [], "3, bf16"),
        ({"deepspeed_config": {"deepspeed_config_file": "ds.json"}}, ["peers"], "2, no cast"),
    ],
    ids=["inline", "file and DeepSpeed installed"],
)
def test_accelerate_launch_takes_a_deepspeed_yaml(settings, side_folders, details, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(ACCELERATED)
    (tmp_path / "ds.json").write_text(json.dumps(AUTOMATIC))
    job = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED"}
    job |= {"num_processes": 2, "main_process_port": free_port(), "use_cpu": False}
    (tmp_path / "job.yaml").write_text(json.dumps(job | settings))
    line = ["accelerate", "launch", "--config_file", "job.yaml", "train.py"]
    result = python(*PATCH, *line, cwd=tmp_path, deadline=300, **environment(side_folders))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("weight -0.25\n") == 2
    assert from_us(result) == [f"{IN_USE} {details}, 2 ranks."]


def test_a_script_for_transformers_4_33_trains_as_one_process_does(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(AUTOMATIC))
    job = f"""
torchrun --standalone --nproc_per_node 2 {Path(__file__).parents[1] / "support/old_finetune.py"} \\
    --deepspeed ds.json --output_dir run --max_steps 3 --optim sgd --learning_rate 0.5 \\
    --lr_scheduler_type constant --max_grad_norm 0.2 --gradient_accumulation_steps 2 \\
    --per_device_train_batch_size 2 --gradient_checkpointing True --save_steps 2 \\
    --remove_unused_columns False --report_to none --disable_tqdm True
"""
    result = run_shell(tmp_path, job, ["transformers433"])
    assert result.stdout.count("as in one process\n") == 3
    assert from_us(result) == [f"{IN_USE} 2, no cast, 2 ranks."]


# Each case is a forked process, which then ends as a script does.
ENDINGS = """
import importlib, os, sys, deepspeed, torch, torch._dynamo

def only_evaluates():
    for module in torch.nn.Linear(1, 1), torch.nn.Linear(1, 1):
        deepspeed.initialize(model=module, config={"zero_optimization": {"stage": 3}})

def trains_without_its_config():
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    HfDeepSpeedConfig({"zero_optimization": {"stage": 2}})
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()

def imports_releases_that_lack_every_target():
    sys.path.insert(0, "bare")
    only_evaluates()
    for name in sys.argv[1:]:
        assert "bare" in importlib.import_module(name).__file__

for case in only_evaluates, trains_without_its_config, imports_releases_that_lack_every_target:
    if not os.fork():
        os.dup2(1, 2)
        sys.exit(case())
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_run_without_a_training_engine_says_so_and_no_release_fails_to_import(tmp_path):
    pytest.importorskip("accelerate")
    modules = {
        "accelerate": "accelerator state utils",
        "transformers": "trainer training_args modeling_utils integrations.deepspeed",
        "peft": "peft_model tuners.tuners_utils",
    }
    names = [f"{package}.{name}" for package in modules for name in modules[package].split()]
    for name in (*names, *modules):
        (folder := tmp_path.joinpath("bare", *name.split("."))).mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").write_text("class Trainer: pass\nclass Accelerator: pass")
    (tmp_path / "train.py").write_text(ENDINGS)
    result = python(*PATCH, "train.py", *names, cwd=tmp_path)
    evaluated = [f"{IN_USE} 3, no cast, no optimizer, 1 rank.", "status 0"]
    lines = result.stdout.splitlines()
    assert lines[:2] == lines[4:] == evaluated, result.stdout + result.stderr
    assert "no engine was made" in lines[2] and lines[3] == "status 1"
