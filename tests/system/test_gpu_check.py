"""The GPU check's own machinery, with steps that need no card. See also its rehearsal."""

import json
import os
import signal
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

from gpu_check import binary, stages, steps
from gpu_check.machine import Machine
from gpu_check.report import Report, UnusableReport
from gpu_check.schedule import Schedule
from gpu_check.steps import Command
from support import commands

ROOT = Path(__file__).resolve().parents[2]
CARD, SIMULATED_CARD = Machine(["Some card"]), Machine(["Simulated card"])

# As under torchrun, the child has a process group of its own. Neither ends when asked to.
HANGS_WITH_A_CHILD = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGABRT, signal.SIG_IGN)
    print("child", os.getpid(), flush=True)
def wait_for_ever():
    time.sleep(600)
wait_for_ever()
"""

TESTS = """
import os, time, pytest
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3, "a wrong sum"
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("no such thing here")
def test_needs_hjson(): raise ModuleNotFoundError("No module named 'hjson'")
def test_crashes(): os.abort()
def test_passes_at_last(): pass
"""


def python(code, **options):
    return Command(["-c", code], **options)


def check(folder, plan, names=None, machine=CARD, jobs=1, stage_seconds=120, stop=None):
    """Returns the exit code, and the report's steps."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT / "tests"),
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    scratch, out = folder / f"scratch-{time.monotonic_ns()}", folder / "out"
    context = steps.Context(machine, environment, out, scratch, 2, stop or threading.Event())
    report, names = Report(out, machine, plan), names or list(plan)
    Schedule(context, report, jobs, stage_seconds).run(plan, names)
    return report.summarise(names), json.loads((out / "report.json").read_text())["steps"]


def statuses(results):
    return {name: result["status"] for name, result in results.items()}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_failing_step_is_reported_and_the_rest_goes_on(tmp_path, jobs):
    plan = {
        "a/fails": python("raise SystemExit('no luck')"),
        "a/needs-it": python("pass", needs=("a/fails",)),
        "a/is-silent": python("'trained'", says="trained"),
        "a/should-fail": python("pass", exit_code=1),
        "a/lacks-a-package": python("pass", packages=("no_such_package",)),
        "a/has-no-results": steps.Benchmark(["-c", "pass"]) if jobs == 1 else python("1 / 0"),
        "b/passes": python("print('trained')", says="trained"),
    }
    code, results = check(tmp_path, plan, jobs=jobs)
    expected = ["failed", "not run", "failed", "failed", "skipped", "failed", "passed"]
    assert code == 1 and list(statuses(results).values()) == expected
    assert results["a/fails"]["details"]["output_ends"].endswith("\nno luck\n")
    assert "no_such_package" in results["a/lacks-a-package"]["reason"]
    assert "\nno luck\n" in (tmp_path / "out/a.log").read_text()


def test_a_hanging_step_shows_its_stack_and_is_killed_with_its_children(tmp_path):
    plan = {"a/hangs": python(HANGS_WITH_A_CHILD, seconds=3), "a/passes": python("pass")}
    code, results = check(tmp_path, plan)
    assert code == 1 and statuses(results) == {"a/hangs": "failed", "a/passes": "passed"}
    assert "had not finished after 3 s" in results["a/hangs"]["reason"]
    log = (tmp_path / "out/a.log").read_text()
    assert " in wait_for_ever" in log
    assert not is_alive(int(log.partition("\nchild ")[2].split()[0]))


def test_a_stage_ends_at_its_limit_and_the_next_has_its_own_time(tmp_path):
    sleeps = python("import time; time.sleep(600)")
    plan = {"a/sleeps": sleeps, "a/late": python("pass"), "b/passes": python("pass")}
    code, results = check(tmp_path, plan, stage_seconds=2)
    assert code == 1 and list(statuses(results).values()) == ["failed", "not run", "passed"]
    assert results["a/sleeps"]["seconds"] < 10


def test_tests_go_on_after_one_that_fails_hangs_or_crashes(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    code, results = check(tmp_path, {"a/tests": steps.Tests([tmp_path / "test_some.py"])})
    details = results["a/tests"]["details"]
    assert code == 1 and results["a/tests"]["status"] == "failed"
    assert details["counts"] == {"passed": 2, "failed": 1, "unfinished": 2, "skipped": 2}
    failures = {name.partition("::")[2]: text for name, text in details["failures"].items()}
    assert list(failures) == ["test_fails", "test_hangs", "test_crashes"]
    assert "a wrong sum" in failures["test_fails"]
    assert details["skips"] == {"no such thing here": 1, "it needs the package hjson": 1}
    assert " in test_hangs" in (tmp_path / "out/a.log").read_text()


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("import pytest\npytest.importorskip('no_such_package')", "skipped"),
        ("raise ModuleNotFoundError(\"No module named 'safetensors'\")", "skipped"),
        ("import no_such_package", "failed"),
        ("", "failed"),
    ],
    ids=["skipped", "lacking", "broken", "empty"],
)
def test_a_check_in_which_no_test_has_run_does_not_pass(tmp_path, text, status):
    (tmp_path / "test_some.py").write_text(text)
    code, results = check(tmp_path, {"a/tests": steps.Tests([tmp_path / "test_some.py"])})
    assert (code, results["a/tests"]["status"]) == (1, status)


def test_the_parts_of_the_tests_have_each_file_once(tmp_path):
    (tmp_path / "some").mkdir()
    for count in (1, 2, 4):
        tests = "".join(f"def test_{number}(): pass\n" for number in range(count))
        (tmp_path / "some" / f"test_{count}.py").write_text(tests)
    plan = {f"a/{part}": steps.Tests([tmp_path / "some", f"--part={part}/2"]) for part in (1, 2)}
    code, results = check(tmp_path, plan)
    assert code == 0 and [each["reason"] for each in results.values()] == ["5 passed", "2 passed"]


def test_the_report_is_written_as_it_goes_and_a_later_run_adds_to_it(tmp_path):
    reads = f"print(open({str(tmp_path / 'out/report.json')!r}).read())"
    plan = {"a/first": python("pass"), "a/reads": python(reads), "b/later": python("pass")}
    code, results = check(tmp_path, plan, ["a/first", "a/reads"])
    assert code == 0 and list(statuses(results).values()) == ["passed", "passed", "not run"]
    meanwhile = json.loads("{" + (tmp_path / "out/a.log").read_text().partition("\n{")[2])
    assert list(statuses(meanwhile["steps"]).values()) == ["passed", "running", "not run"]
    code, results = check(tmp_path, plan, ["b/later"])
    assert code == 0 and set(statuses(results).values()) == {"passed"}
    assert [result["run"] for result in results.values()] == [0, 0, 1]


def test_an_interrupt_ends_the_step_and_leaves_the_others_as_not_run(tmp_path):
    stop = threading.Event()
    interrupts = f"import os, time; os.kill({os.getpid()}, {signal.SIGUSR2:d}); time.sleep(600)"
    previous = signal.signal(signal.SIGUSR2, lambda *_: stop.set())
    try:
        code, results = check(tmp_path, {"a/x": python(interrupts), "b/y": python("")}, stop=stop)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert code == 1 and statuses(results) == {"a/x": "failed", "b/y": "not run"}
    assert all("interrupted" in result["reason"] for result in results.values())


def test_simulated_and_real_results_are_never_mixed_and_another_file_is_kept(tmp_path):
    Report(tmp_path, SIMULATED_CARD, [])
    with pytest.raises(UnusableReport, match="is of a simulated card"):
        Report(tmp_path, CARD, [])
    (tmp_path / "report.json").write_text("[1]")
    with pytest.raises(UnusableReport, match="no report of this check"):
        Report(tmp_path, CARD, [])
    assert (tmp_path / "report.json").read_text() == "[1]"
    with pytest.raises(UnusableReport, match="Cannot write"):
        Report(tmp_path / "report.json" / "below", CARD, [])


def test_a_binary_travels_with_its_kernels_and_without_the_objects(tmp_path):
    cache, wanted = tmp_path / "old", {"torch-2.11.0+cu130.so", "kernels-1/sm_90.cubin"}
    for name in [*wanted, "objects-1/_C.so"]:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text(name)
    binary.pack(cache / "torch-2.11.0+cu130.so", cache, tmp_path)
    for number, source in enumerate([cache, tmp_path / binary.NAME]):
        new = binary.unpack(source, tmp_path / str(number))
        assert {str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()} == wanted
        assert all((new / name).read_text() == name for name in wanted)
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    for source in ("missing.zip", "empty.zip", "old/kernels-1/sm_90.cubin"):
        with pytest.raises(binary.UnusableBinary, match="Cannot take a binary"):
            binary.unpack(tmp_path / source, tmp_path / "unused")


def test_stages_and_steps_are_chosen_by_name_and_run_in_their_own_order():
    chosen = stages.choose(["speed", "scripts/kill"])
    assert chosen == ["scripts/kill", "speed/kernels", "speed/beside-ddp", "speed/beside-fsdp2"]
    assert stages.choose([])[:3] == ["core/build", "core/all-reduce", "core/kernels"]
    with pytest.raises(LookupError, match="cor is none of core, scripts, speed, rest"):
        stages.choose(["cor"])


def test_only_ranks_that_share_a_card_pass_for_separate_hosts():
    def has_own_host(cards):
        arguments = stages.plan(Machine(["Some card"] * cards))["core/all-reduce"].arguments
        assert arguments[-2] == sys.executable
        return "NCCL_HOSTID=rank${local_rank}" in arguments

    assert has_own_host(1) and not has_own_host(2)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = commands.python("tests/gpu_check", "--out", tmp_path / "out", cwd=ROOT)
    assert done.returncode == 1 and "finds no GPU, so nothing was checked" in done.stderr
    assert not (tmp_path / "out").exists()
