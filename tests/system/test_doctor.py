"""`bucketred doctor` reports on a healthy host, and above all on a broken one."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch

import bucketred
from bucketred._cli.doctor import command, host, runner, self_test
from bucketred._cli.doctor.report import Report
from support import commands, world


def doctor(*words, program=("-m", "bucketred"), **variables):
    result = commands.python(*program, "doctor", *words, **variables)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def test_a_healthy_host_passes_inside_another_jobs_variables():
    job = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "none"}
    job |= {"SLURM_PROCID": "5", "BUCKETRED_REPLACEMENT": "1", "TORCH_GLOO_LAZY_INIT": "1"}
    code, text = doctor(**job, BUCKETRED_TRANSPORT="auto")
    assert code == 0 and text.endswith("No problems found."), text
    assert "CPU, shared memory passed CPU, Gloo passed" in text
    assert f"binary {bucketred._C.__file__}" in text and f"torch {torch.__version__}" in text


@pytest.mark.skipif(Path(bucketred.__file__).with_name("_binaries").exists(), reason="has a binary")
def test_without_a_binary_or_a_compiler_the_script_still_reports_all_else(tmp_path):
    script = tmp_path / "bucketred"
    script.write_text("from bucketred._cli.command import main\nmain()\n")
    code, text = doctor(
        program=[script],
        prefix=["sh", "-c", 'ulimit -f 100000 && exec "$@"', "sh"],
        BUCKETRED_CACHE=str(tmp_path / "cache"),
        CXX="no-such-compiler",
        BUCKETRED_TRANSPORT="pigeon",
    )
    assert code == 1 and text.endswith("3 problems found."), text
    for words in ["compiler not found", "apt install g++", "ulimit -f unlimited", "'pigeon'"]:
        assert words in text


def test_a_torch_that_does_not_import_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    code, text = doctor(
        PYTHONPATH=commands.path_with(tmp_path),
        BUCKETRED_STALL_SECONDS="soon",
        GLOO_SOCKET_IFNAME="lo,absent0",
    )
    assert code == 1 and text.endswith("3 problems found."), text
    for words in ["libcudnn.so.9 is missing Fix: pip install", "'soon'", "names absent0"]:
        assert words in text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os; os.kill(os.getpid(), 9)", "was ended by signal 9"),
        ("raise ImportError('undefined symbol')", "ImportError: undefined symbol"),
        ("import time; time.sleep(600)", "had not finished after"),
    ],
)
def test_an_import_that_crashes_raises_or_hangs_is_reported(
    source, words, tmp_path, monkeypatch, capsys
):
    (tmp_path / "bucketred.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in source:
        monkeypatch.setattr(runner, "_IMPORT_SECONDS", 0.1)
        monkeypatch.setattr(runner, "cases_for", lambda found: [])
    runner.run(report := Report(), host.Capabilities(), Path("/cache/it.so"), 1)
    assert report.finish() == 1
    text = capsys.readouterr().out
    assert words in text and "Fix: Delete /cache/it.so" in text


@pytest.mark.parametrize(
    ("serve", "timeout", "words"),
    [
        (lambda *_: self_test.signal.pause(), 0.05, "After 0.05 s, ranks 0-1 had not finished"),
        (lambda *_: self_test.os._exit(3), 60, "exited with code 3"),
        (lambda case, rank, *rest: rest[-1].send(("passed", rank)), 60, "differ in their bits"),
    ],
)
def test_ranks_that_hang_die_or_disagree_fail_the_self_test(
    serve, timeout, words, tmp_path, monkeypatch
):
    monkeypatch.setattr(self_test, "_serve", serve)
    case = next(runner.cases_for(host.Capabilities()))
    assert words in self_test._run_case(case, tmp_path / "case", timeout)[0]


@pytest.mark.ranks(2, exact=True)
def test_a_slightly_wrong_mean_fails_the_self_test():
    module = self_test._IrregularModel().to(world.device(), torch.float64)
    plain = copy.deepcopy(module)
    model = bucketred.DDP(module, reduce_dtype=torch.float32)
    with pytest.raises(self_test.WrongMean, match="repeated.weight in step 0"):
        self_test._train(model, plain, world.rank())


@pytest.mark.parametrize(
    ("cards", "has_nccl", "last"),
    [(0, True, "CPU, Gloo"), (1, True, "one card, Gloo"), (2, False, "one card, Gloo")]
    + [(2, True, "two cards, NCCL")],
)
def test_the_cards_decide_what_is_tested_on_them(cards, has_nccl, last):
    assert (
        list(runner.cases_for(host.Capabilities(cards=cards, has_nccl=has_nccl)))[-1].name == last
    )


@pytest.mark.parametrize(
    ("version", "code", "words"),
    [("2.10.0", 1, "Problem: Torch 2.10.0 is too old"), ("2.16.0+cu132", 0, "\nNo problems")]
    + [("2.17.0.dev1", 0, "Note: Torch 2.17.0.dev1 is newer than the tested releases")],
)
def test_an_older_torch_is_a_problem_and_a_newer_one_a_note(
    version, code, words, monkeypatch, capsys
):
    monkeypatch.setattr(torch, "__version__", version)
    host.examine_torch(report := Report(), host.Capabilities())
    assert report.finish() == code
    text = capsys.readouterr().out
    assert words in text and ("Note" in text) == ("Note" in words)


def test_a_rank_without_kernels_has_its_reason_reported(tmp_path, monkeypatch, capsys):
    def serve(case, rank, folder, timeout, pipe):
        monkeypatch.setattr(self_test._C, "is_fused", lambda device: False)
        monkeypatch.setattr(self_test.dist, "init_process_group", None)  # Ends the rank there.
        real_serve(case, rank, folder, timeout, pipe)

    real_serve, case = self_test._serve, next(runner.cases_for(host.Capabilities()))
    monkeypatch.setattr(self_test, "_serve", serve)
    monkeypatch.setattr(self_test.loader, "why_no_kernels", lambda device: f"Not for {device}.")
    self_test.run([list(case)], str(tmp_path), 60)
    lines = capsys.readouterr().out.split(runner.MARK)[1:]
    runner._follow(report := Report(), None, [case], map(json.loads, lines))
    report.finish()
    assert "packed more slowly.\n  Fix: Not for cpu." in capsys.readouterr().out


def test_another_programs_word_doctor_is_left_to_it(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-m", "doctor", "--timeout=0"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "my.bucketred", *sys.argv[1:]])
    command.run_if_asked()
    monkeypatch.setattr(sys, "orig_argv", ["python", "-umbucketred", *sys.argv[1:]])
    with pytest.raises(SystemExit, match="2"):
        command.run_if_asked()
