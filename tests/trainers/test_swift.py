"""ms-swift with the configs that it ships, against its own runs without DeepSpeed."""

import json
import os
import socket

import pytest
import yaml

from support import commands, tiny_models
from support.trainers import Launcher, assert_trained_alike, environment, lines_from_us, side_folder

FOLDERS = ["swift", "llamafactory", "datasets"]
IMPORTS = ["swift.pipelines.train", "swift.rlhf_trainers.grpo_trainer", __name__]
# A reward, and a metric in place of the default, which needs three more packages.
PLUGIN = """
from swift.metrics import eval_metrics_map
from swift.metrics.base import EvalMetrics
from swift.rewards import ORM, orms

class Sevens(ORM):
    def __call__(self, completions, **_):
        return [text.count("7") + len(text) / 10 for text in completions]

class Count(EvalMetrics):
    def compute_metrics(self, found):
        return {"count": len(found.predictions)}

orms["sevens"], eval_metrics_map["count"] = Sevens, Count
"""


def recipe(folder, name, stage=None, **options):
    return {
        **({"deepspeed": f"zero{stage}"} if stage else {}),
        "model": str(folder / "model"),
        "model_type": "llama",
        "template": "default",
        "tuner_type": "full",
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "external_plugins": str(folder / "plugin.py"),
        "dataset": str(folder / "rows.jsonl"),
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "dataloader_num_workers": 0,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 0.001,  # Or Adam would hide a wrong divisor.
        "max_grad_norm": 100.0,  # And so would clipping.
        "check_model": False,  # It would ask a hub.
        "report_to": "none",
        "add_version": False,
        "output_dir": str(folder / name),
        **options,
    }


def supervised(folder, name, stage=None, **options):
    """It generates for the validation set in the middle of training, and at its end."""
    generation = {"predict_with_generate": True, "max_new_tokens": 6, "temperature": 0}
    metric = {"eval_metric": "count", "metric_for_best_model": "count"}
    validation = {"val_dataset": str(folder / "validation.jsonl"), "eval_steps": 2}
    return recipe(folder, name, stage, **generation, **metric, **validation, **options)


def grpo(folder, name, stage=None, **options):
    """With a reference model that follows the trained one."""
    sampling = {"num_generations": 2, "max_completion_length": 6, "use_vllm": False}
    reference = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}
    options = {"rlhf_type": "grpo", "reward_funcs": "sevens", **sampling, **reference, **options}
    return recipe(folder, name, stage, **options)


def train(arguments):
    from swift.pipelines import rlhf_main, sft_main

    main = rlhf_main if "rlhf_type" in arguments else sft_main
    main([str(word) for key, value in arguments.items() for word in (f"--{key}", value)])


def answers_in(run):
    """What the model has generated before each checkpoint."""
    files = sorted(run.glob("checkpoint-*/predict.jsonl"))
    return [[json.loads(row)["response"] for row in f.read_text().splitlines()] for f in files]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    (folder / "plugin.py").write_text(PLUGIN)
    for name, numbers in (("rows", range(32)), ("validation", range(32, 36))):
        with open(folder / f"{name}.jsonl", "w") as file:
            for number in numbers:
                question = tiny_models.sentence(number, 4)
                answer = tiny_models.sentence(100 + number, 12 + number % 5)
                print(json.dumps({"query": question, "response": answer}), file=file)
    return folder


@pytest.fixture(scope="module")
def start(folder):
    """With small weights, it would soon answer everything with the end token."""
    return tiny_models.save_language_model(folder / "model", initializer_range=0.3)


@pytest.fixture(scope="module")
def offline(folder):
    return {"USE_HF": "1", "MODELSCOPE_CACHE": str(folder / "cache")}


@pytest.fixture(scope="module")
def launcher(start, offline):
    with Launcher(FOLDERS, IMPORTS, **offline) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def assert_as_in_one_process(folder, launcher, start, reloaded):
    launcher.alone(train, supervised(folder, "alone", gradient_accumulation_steps=4))
    expected = reloaded(folder / "alone/checkpoint-4")
    middle, last = answers = answers_in(folder / "alone")
    assert len(set(last)) > 2 and middle != last

    def check(name, evaluations=2):
        assert_trained_alike(reloaded(folder / name / "checkpoint-4"), expected, start)
        assert answers_in(folder / name) == answers[-evaluations:]

    return check


def resume(launcher, folder, name, stage):
    middle = folder / name / "checkpoint-2"
    launcher.run(train, supervised(folder, f"{name}-resumed", stage, resume_from_checkpoint=middle))
    return f"{name}-resumed"


def test_stage_2_trains_generates_and_resumes(launcher, folder, assert_as_in_one_process):
    finished = launcher.run(train, supervised(folder, "two", 2))
    (line,) = lines_from_us("".join(finished.outputs))
    assert "ZeRO stage 2" in line
    assert_as_in_one_process("two")
    assert_as_in_one_process(resume(launcher, folder, "two", 2), evaluations=1)


def test_its_command_trains_and_generates_at_stage_3_and_resumes(
    launcher, folder, offline, assert_as_in_one_process
):
    (folder / "train.yaml").write_text(yaml.safe_dump(supervised(folder, "three", 3)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    done = commands.python(
        *["-m", "bucketred.patch", "swift", "sft", "train.yaml"],
        **environment(FOLDERS),
        **offline,
        PATH=os.pathsep.join([str(side_folder("swift") / "bin"), os.environ["PATH"]]),
        NPROC_PER_NODE="2",
        MASTER_PORT=str(port),
        HF_HOME=str(folder / "cache"),
        cwd=folder,
        deadline=240,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (line,) = lines_from_us(done.stdout + done.stderr)
    assert "ZeRO stage 3" in line and "2 ranks" in line
    assert_as_in_one_process("three")
    assert_as_in_one_process(resume(launcher, folder, "three", 3), evaluations=1)


def test_grpo_generates_at_stage_3(launcher, folder, offline, start, reloaded):
    """Each rank samples from a seed of its own, so the oracle is two ranks of torch's DDP."""
    with Launcher(FOLDERS, IMPORTS, patched=False, **offline) as stock:
        launcher.run(train, grpo(folder, "grpo", 3))
        stock.run(train, grpo(folder, "grpo-stock", use_cpu=True, ddp_backend="gloo"))
    found, expected = (reloaded(folder / name / "checkpoint-4") for name in ("grpo", "grpo-stock"))
    assert_trained_alike(found, expected, start)


def refusal(arguments):
    import bucketred

    with pytest.raises(bucketred.Error) as caught:
        train(arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [("use_flash_ckpt", True, "Leave out use_flash_ckpt"), ("deepspeed_autotp_size", 2, "autotp")],
)
def test_what_we_lack_is_refused_with_the_arguments(launcher, folder, option, value, words):
    arguments = recipe(folder, "refused", 2, dataset=folder / "never-read.jsonl", **{option: value})
    assert all(words in message for message in launcher.run(refusal, arguments).results)
