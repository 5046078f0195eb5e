"""TRL's trainers in DeepSpeed's place, each against the same trainer in one process."""

import functools
import json
import os
import shlex
import socket

import pytest

from support import commands, manual
from support.tiny_models import save_language_model
from support.trainers import Launcher, assert_trained_alike, environment, side_folder
from support.trl_jobs import MIDDLE, STEPS, arguments, rows, train

FOLDERS = ["trl", "datasets"]
IMPORTS = [
    *(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "grpo", "kto", "rloo")),
    "transformers.models.llama.modeling_llama",
    "support.trl_jobs",
]


@pytest.fixture(scope="module")
def on_cpus():
    with Launcher(FOLDERS, IMPORTS) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def on_cards():
    with Launcher(FOLDERS, IMPORTS, on_card=True) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_language_model(folder)
    return folder


@pytest.fixture(scope="module")
def check(on_cpus, pretrained, reloaded, tmp_path_factory):
    """Compares a run with the same job in one process, which runs once."""
    start = reloaded(pretrained)

    @functools.cache
    def oracle(job, kind, **options):
        folder = tmp_path_factory.mktemp("alone")
        norms = on_cpus.alone(job, kind, pretrained, folder, **options)
        assert len(norms) == STEPS and min(norms) > 0
        return reloaded(folder), norms

    def check(folder, norms, job, kind, **options):
        weights, expected = oracle(job, kind, **options)
        assert norms == pytest.approx(expected, rel=1e-4)
        assert_trained_alike(reloaded(folder), weights, start)

    return check


def assert_one_line(output, stage):
    ours = [line for line in output.splitlines() if "bucketred:" in line or "bucketred/" in line]
    assert len(ours) == 1 and f"ZeRO stage {stage}" in ours[0], output


def assert_trains_and_resumes(launcher, check, kind, pretrained, folder, stage):
    first, second = folder / "first", folder / "second"
    run = launcher.run(train, kind, pretrained, first, stage)
    check(first, run.results[0], train, kind)
    assert_one_line("\n".join(run.outputs), stage)
    run = launcher.run(
        train, kind, pretrained, second, stage, resume=first / f"checkpoint-{MIDDLE}"
    )
    check(second, run.results[0], train, kind)
    assert [path.name for path in second.glob("checkpoint-*")] == [f"checkpoint-{STEPS}"]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_it_trains_saves_and_resumes(on_cpus, check, pretrained, tmp_path, kind, stage):
    assert_trains_and_resumes(on_cpus, check, kind, pretrained, tmp_path, stage)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("KTO", {}), ("RLOO", {"sync_ref_model": True, "ref_model_sync_steps": 1})],
)
def test_the_other_trainers_work_at_stage_3(on_cpus, check, pretrained, tmp_path, kind, options):
    """Rank 0 alone writes to the reference model, inside `GatheredParameters`."""
    run = on_cpus.run(train, kind, pretrained, tmp_path, 3, **options)
    check(tmp_path, run.results[0], train, kind, **options)


@pytest.mark.card
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_it_trains_saves_and_resumes_on_cards(on_cards, check, pretrained, tmp_path, kind):
    assert_trains_and_resumes(on_cards, check, kind, pretrained, tmp_path, 3)


@pytest.mark.card
@pytest.mark.parametrize(
    ("kind", "stage", "options"),
    [
        ("SFT", 2, {}),
        ("DPO", 2, {}),
        ("GRPO", 2, {}),
        ("GRPO", 3, {"ds3_gather_for_generation": False}),
    ],
)
def test_it_trains_on_cards(on_cards, check, pretrained, tmp_path, kind, stage, options):
    run = on_cards.run(train, kind, pretrained, tmp_path, stage, **options)
    check(tmp_path, run.results[0], train, kind)


def test_the_manuals_launch_line(check, pretrained, tmp_path):
    spans = manual.code_in(manual.prose_of("docs/trainers.md"))
    [line] = [span for span in spans if span.startswith("python -m bucketred.patch trl ")]
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    files = {
        "zero3.yaml": {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "DEEPSPEED",
            "deepspeed_config": {
                "zero_stage": 3,
                "zero3_init_flag": True,
                "zero3_save_16bit_model": True,
            },
            "mixed_precision": "no",
            "num_machines": 1,
            "num_processes": 2,
            "main_process_ip": host,
            "main_process_port": port,
        },
        "sft.yaml": {
            **arguments("SFT", None, 2),
            "model_name_or_path": str(pretrained),
            "dataset_name": "data",
            "output_dir": "out",
        },
        "data/train.json": rows("SFT"),
    }
    (tmp_path / "data").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    done = commands.python(
        *shlex.split(line)[1:],
        cwd=tmp_path,
        **environment(FOLDERS),
        PATH=os.pathsep.join([str(side_folder("trl") / "bin"), os.environ["PATH"]]),
        HF_HOME=str(tmp_path),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert_one_line(done.stdout + done.stderr, 3)
    state = json.loads((tmp_path / f"out/checkpoint-{STEPS}/trainer_state.json").read_text())
    check(tmp_path / "out", [entry["grad_norm"] for entry in state["log_history"]], train, "SFT")
