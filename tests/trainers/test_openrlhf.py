"""OpenRLHF's own SFT command under the patch, against plain torch in one process.

It takes only GPUs, so the ranks have the simulated card. flash_attn, which it imports for packed
samples alone, is a stand-in that has only the names.
"""

import json
import runpy
import shutil
import sys
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import tiny_models
from support.trainers import Launcher, assert_trained_alike

pytestmark = pytest.mark.card

SAMPLES = [
    {"input": tiny_models.sentence(n, 3), "output": " " + tiny_models.sentence(100 + n, 3 + n)}
    for n in range(8)
]
STEPS, RATE, EPSILON = 4, 0.01, 0.01
FLASH_ATTN = {
    "flash_attn.bert_padding": ["index_first_axis", "pad_input", "rearrange", "unpad_input"],
    "flash_attn.utils.distributed": ["all_gather"],
}
IMPORTS = [
    *("deepspeed", "peft", "torchdata.stateful_dataloader", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "openrlhf.datasets", "openrlhf.utils"),
    *("bucketred._checkpoint.storage", __name__),
]


def command(module, *arguments):
    import datasets

    stock = datasets.Dataset.map  # Each rank would start eight processes for eight samples.
    datasets.Dataset.map = lambda *args, num_proc=None, **kwargs: stock(*args, **kwargs)
    for name, names in FLASH_ATTN.items():
        sys.modules[name] = types.SimpleNamespace(**dict.fromkeys(names))
    sys.argv[1:] = map(str, arguments)
    runpy.run_module(module, run_name="__main__")


def options(folder, stage):
    """Each step has all the samples, so their order does not matter."""
    given = {
        "model.model_name_or_path": folder / "model",
        "data.dataset": folder / "data.json",
        "data.output_key": "output",
        "data.input_template": "{}",
        "train.micro_batch_size": 2,
        "train.batch_size": len(SAMPLES),
        "train.max_epochs": STEPS,
        "ds.zero_stage": stage,
        "ds.attn_implementation": "eager",
        "adam.lr": RATE,
        "adam.eps": EPSILON,
        "max_norm": 100,
        "lr_scheduler": "linear",
        "lr_warmup_ratio": 0,
        "ckpt.path": folder / "run",
        "ckpt.save_steps": 1,
    }
    return [f"--{name}={value}" for name, value in given.items()]


def trained_alone(folder):
    """In fp32, from the weights as rounded to bf16. Returns them before and after."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().float()
    start = {name: value.clone() for name, value in model.state_dict().items()}
    texts = [f"{each['input']}{each['output']} <end>" for each in SAMPLES]
    batch = tiny_models.tokenizer()(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    labels[:, :3] = -100
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), EPSILON, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return start, model.state_dict()


def convert(folder):
    """As `python zero_to_fp32.py` in the checkpoints' folder."""
    sys.argv[1:] = [str(folder), str(folder / "fp32"), "--safe_serialization"]
    runpy.run_path(str(folder / "zero_to_fp32.py"), run_name="__main__")


@pytest.fixture(scope="module")
def launcher():
    with Launcher(["openrlhf", "datasets"], IMPORTS, on_card=True) as launcher:
        yield launcher


@pytest.mark.parametrize("stage", [2, 3])
def test_sft_trains_prunes_resumes_and_saves(stage, launcher, reloaded, tmp_path):
    tiny_models.save_language_model(tmp_path / "model")
    (tmp_path / "data.json").write_text(json.dumps(SAMPLES))
    sft, run = [command, "openrlhf.cli.train_sft", *options(tmp_path, stage)], tmp_path / "run"
    first = launcher.run(*sft, f"--ckpt.output_dir={tmp_path / 'first'}")
    assert sorted(each.name[-1] for each in run.glob("global_step*")) == ["2", "3", "4"]
    for step in (3, 4):
        shutil.rmtree(run / f"global_step{step}")
    (run / "latest").write_text("global_step2")
    second = launcher.run(*sft, f"--ckpt.output_dir={tmp_path / 'second'}", "--ckpt.load_enable")
    assert "consumed_samples: 16" in second.outputs[0]

    launcher.alone(convert, run)
    masters, (start, expected) = (
        load_file(run / "fp32/model.safetensors"),
        trained_alone(tmp_path / "model"),
    )
    assert_trained_alike(masters, expected, start, tolerance=0.05)
    rounded = {name: value.bfloat16() for name, value in masters.items()}
    torch.testing.assert_close(reloaded(tmp_path / "second"), rounded, rtol=0, atol=0)
    unbroken = load_file(tmp_path / "first/model.safetensors")
    torch.testing.assert_close(unbroken, rounded, rtol=0, atol=0)
    for output in ("".join(first.outputs), "".join(second.outputs)):
        assert output.count("bucketred: ") == 1 and f"DeepSpeed: ZeRO stage {stage}" in output
        assert "bucketred/" not in output, output  # A warning names its file.
