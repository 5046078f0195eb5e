"""Every stage of the GPU check, on one simulated card, so that a rented one meets no mistake of
the check's own."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import bucketred
from gpu_check import selection, stages
from gpu_check.machine import Machine
from support import commands
from support.manual import ROOT

pytestmark = pytest.mark.card

STEPS = list(stages.plan(Machine(["Simulated card"])))


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    """As on a bare machine, which has neither hjson nor a compiler. Returns the report."""
    folder = tmp_path_factory.mktemp("gpu-check")
    (folder / "hjson.py").write_text("raise ModuleNotFoundError(\"No module named 'hjson'\")")
    (folder / "built").mkdir()
    shutil.copy(bucketred._C.__file__, folder / "built")

    def run(*words):
        kept = folder / "out" / "binary.zip"
        binary = kept if kept.exists() else folder / "built"
        done = commands.python_on_card(
            # The other worker's tests share the two cores, so a test gets more than its 30 s.
            *["tests/gpu_check", *words, "--out", folder / "out", "--test-seconds=90"],
            *["--binary", binary],
            cwd=ROOT,
            deadline=600,
            SIMULATED_CARDS="1",
            PYTHONPATH=commands.path_with(folder),
            CXX="no-such-compiler",
        )
        logs = "".join(path.read_text()[-20_000:] for path in folder.glob(f"out/{words[0]}.log"))
        assert done.returncode == 0, logs + done.stdout + done.stderr
        assert "SIMULATED" in done.stdout
        return json.loads((folder / "out" / "report.json").read_text())

    run.out = folder / "out"
    return run


@pytest.mark.parametrize("stage", ["core", "scripts", "speed", "rest"])
def test_every_step_of_a_stage_passes(rehearse, stage):
    report = rehearse(stage)
    assert list(report["steps"]) == STEPS
    ours = {name: step for name, step in report["steps"].items() if name.startswith(stage)}
    assert ours and {step["status"] for step in ours.values()} == {"passed"}, ours
    assert report["simulated"] and "timings mean nothing" in report["note"]
    assert report["steps"]["core/build"]["details"]["compiled"] is False
    with zipfile.ZipFile(rehearse.out / "binary.zip") as archive:
        assert archive.namelist() == [Path(bucketred._C.__file__).name]
    if stage == "speed":
        assert_has_ratios(ours)


def assert_has_ratios(steps):
    ratios = {
        "speed/kernels": "Share of plain copy",
        "speed/beside-ddp": "Times as fast as stock",
        "speed/beside-fsdp2": "Times as fast as FSDP2",
    }
    for name, heading in ratios.items():
        assert "mean nothing" in steps[name]["reason"] and steps[name]["details"]["tables"]
        for table in steps[name]["details"]["tables"]:
            assert table["rows"][-1][heading]["median"] > 0, table
            assert "fails" not in table["note"] and "other weights" not in table["note"], table


FORGETS_THE_OPTIMIZER = """
import runpy, sys, bucketred
load = bucketred.load
bucketred.load = lambda path, model, optimizer: load(path, model, None)
sys.path.insert(0, "tests/gpu_check/scripts")
runpy.run_module("sharded", run_name="__main__")
"""


def test_a_script_fails_on_a_checkpoint_that_loses_the_optimizers_state(tmp_path):
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    arguments = ["-c", FORGETS_THE_OPTIMIZER, "2", tmp_path]
    done = commands.python_on_card(*arguments, cwd=ROOT, **one_rank, **store)
    assert "right: the checkpoint has the weights' bits" in done.stdout, done.stderr
    assert done.returncode == 1 and "WRONG" in done.stderr, done.stderr


def test_a_real_card_gets_only_tests_that_run_on_the_simulated_one(tmp_path):
    def collected(python, *options):
        done = python("-m", "pytest", "--collect-only", "-q", *options, cwd=ROOT, **path)
        assert done.returncode == 0, done.stdout + done.stderr
        tests = re.findall(r"^tests/(.*::.*)", done.stdout, re.MULTILINE)
        return {re.sub(r"(?<=ranks)-(auto|c10d|shm|card)\b", "", test) for test in tests}

    (tmp_path / "record").touch()
    path = {"PYTHONPATH": commands.path_with(ROOT / "tests")}
    recorder = ["-p", "gpu_check.recorder", f"--record={tmp_path / 'record'}", "--test-seconds=30"]
    chosen = collected(commands.python_on_card, *recorder, "--rehearsed", "--device=cuda")
    assert chosen <= collected(commands.python, "-m", "card")
    assert {*selection.CORE, *selection.SLOW} < {test.partition("::")[0] for test in chosen}
