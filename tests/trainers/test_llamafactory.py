"""LLaMA-Factory on a vision-language model, against its own run in one process.

Rank 0's batches have pictures, and rank 1's are text alone. The vision tower is trained too.
"""

import json
import os
import sys

import pytest
import torch
import transformers
import yaml

from support import commands, tiny_models
from support.trainers import Launcher, assert_trained_alike, environment, lines_from_us, side_folder

FOLDERS = ["llamafactory", "datasets"]
KIND = "AutoModelForImageTextToText"


def save_model_and_data(folder):
    from PIL import Image

    words = tiny_models.tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 64, "intermediate_size": 320, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=len(words), **sizes),
        image_token_index=words.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder / "model")
    pictures = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    transformers.LlavaProcessor(
        pictures, words, 8, "default", num_additional_image_tokens=1
    ).save_pretrained(folder / "model")

    rows = []
    for number in range(32):
        files = [str(folder / f"{number}.png")] if number % 4 < 2 else []  # Batches of two.
        for file in files:
            Image.fromarray(torch.randint(256, [16, 16, 3], dtype=torch.uint8).numpy()).save(file)
        question = "<image> " * len(files) + tiny_models.sentence(number, 4)
        answer = tiny_models.sentence(100 + number, 3 + number % 5)
        rows.append({"prompt": question, "response": answer, "images": files})
    (folder / "rows.json").write_text(json.dumps(rows))
    index = {"rows": {"file_name": "rows.json", "columns": {key: key for key in rows[0]}}}
    (folder / "dataset_info.json").write_text(json.dumps(index))


def recipe(folder, name, stage=None, **options):
    """Without a stage it is for one process, which takes both ranks' micro-batches."""
    if stage:
        zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
        automatic = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"
        config = dict.fromkeys([*automatic.split(), "gradient_clipping"], "auto")
        config |= {"zero_optimization": {**zero, "overlap_comm": False, "reduce_bucket_size": 5e8}}
        options["deepspeed"] = str(file := folder / f"ds_z{stage}_config.json")
        file.write_text(json.dumps(config))
    return {
        "stage": "sft",
        "do_train": True,
        "model_name_or_path": str(folder / "model"),
        "finetuning_type": "full",
        "freeze_vision_tower": False,
        "freeze_multi_modal_projector": False,
        "dataset_dir": str(folder),
        "dataset": "rows",
        "template": "llava",
        "disable_shuffling": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2 if stage else 4,
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 0.001,  # Or Adam would hide a wrong divisor.
        "max_grad_norm": 100.0,  # And so would clipping.
        "report_to": "none",
        "output_dir": str(folder / name),
        **options,
    }


def train(arguments):
    """Returns, for each batch that this process has made, its number of pictures."""
    from llamafactory.data.collator import MultiModalDataCollatorForSeq2Seq as Collator
    from llamafactory.train.tuner import run_exp

    counts, collate = [], Collator.__call__

    def count(self, rows):
        counts.append(sum(len(row["images"] or []) for row in rows))
        return collate(self, rows)

    Collator.__call__ = count
    run_exp(arguments)
    return counts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llamafactory")


@pytest.fixture(scope="module")
def stand_ins(folder):
    """LLaMA-Factory imports torchaudio, and uses it only for sound. No build fits this torch."""
    (path := folder / "stand-ins").mkdir()
    (path / "torchaudio.py").touch()
    return {"PYTHONPATH": os.pathsep.join([environment(FOLDERS)["PYTHONPATH"], str(path)])}


@pytest.fixture(scope="module")
def launcher(folder, stand_ins):
    imports = ["llamafactory.train.tuner", "transformers.models.llava.modeling_llava", __name__]
    with Launcher(FOLDERS, imports, **stand_ins) as launcher:
        launcher.alone(save_model_and_data, folder)
        yield launcher


@pytest.fixture(scope="module")
def assert_as_in_one_process(folder, launcher, reloaded):
    def weights(name):  # The keys' bias has no effect, so rounding alone moves it.
        return {k: v for k, v in reloaded(folder / name, KIND).items() if "k_proj.bias" not in k}

    launcher.alone(train, recipe(folder, "alone"))
    start, expected = weights("model"), weights("alone")
    tower = [name for name in start if "vision_tower" in name and "mlp" in name]
    assert tower and all((expected[name] - start[name]).abs().max() > 1e-3 for name in tower)
    return lambda name: assert_trained_alike(weights(name), expected, start)


def resume(launcher, folder, name, stage):
    middle = str(folder / name / "checkpoint-2")
    again = recipe(folder, f"{name}-resumed", stage, resume_from_checkpoint=middle)
    with_pictures, text_only = launcher.run(train, again).results
    assert set(with_pictures) == {2} and set(text_only) == {0}
    assert not (folder / f"{name}-resumed" / "checkpoint-2").exists()
    return f"{name}-resumed"


def test_stage_2_trains_and_resumes(launcher, folder, assert_as_in_one_process):
    finished = launcher.run(train, recipe(folder, "two", 2))
    (line,) = lines_from_us("".join(finished.outputs))
    assert "ZeRO stage 2" in line
    assert_as_in_one_process("two")
    assert_as_in_one_process(resume(launcher, folder, "two", 2))


def test_its_command_trains_at_stage_3_and_resumes(
    launcher, folder, stand_ins, assert_as_in_one_process
):
    (folder / "train.yaml").write_text(yaml.safe_dump(recipe(folder, "three", 3)))
    path = [side_folder("llamafactory") / "bin", os.path.dirname(sys.executable)]
    done = commands.python(
        *["-m", "bucketred.patch", "llamafactory-cli", "train", "train.yaml"],
        **{**environment(FOLDERS), **stand_ins},
        PATH=os.pathsep.join([*map(str, path), os.environ["PATH"]]),
        FORCE_TORCHRUN="1",  # With several GPUs it does this itself.
        NPROC_PER_NODE="2",
        HF_HOME=str(folder / "cache"),
        cwd=folder,
        deadline=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (line,) = lines_from_us(done.stdout + done.stderr)
    assert "ZeRO stage 3" in line and "2 ranks" in line
    assert_as_in_one_process("three")
    assert_as_in_one_process(resume(launcher, folder, "three", 3))
