"""The kinds of step: how each starts its command, and how it judges what came of it."""

import collections
import dataclasses
import json
import sys
import threading
import time
from pathlib import Path

from gpu_check import binary, processes
from gpu_check.machine import Machine
from gpu_check.report import Result

_ENDING_CHARACTERS = 3000  # Of a failure's output, in the report. The log has all of it.
_PYTEST = (
    *("-m", "pytest", "-v", "--continue-on-collection-errors"),
    *("-p", "no:cacheprovider", "-p", "gpu_check.recorder"),
)
_NO_TESTS = 5  # One of pytest's exit codes.


@dataclasses.dataclass(frozen=True)
class Context:
    machine: Machine
    environment: dict[str, str]
    out: Path
    scratch: Path
    test_seconds: int
    stop: threading.Event


class Attempt:
    """One step's deadline, its log, and a folder that it may write to."""

    def __init__(self, context, name, deadline):
        self.context, self._deadline = context, deadline
        self.started, self._seconds = time.time(), deadline - time.monotonic()
        self.folder = context.scratch / name
        self.folder.mkdir(parents=True)
        self._log = self.folder / "log"
        self._log.touch()

    def python(self, arguments, variables):
        """Returns the exit code, or None if it had to be ended. "{folder}" stands for ours."""
        words = [str(word).replace("{folder}", str(self.folder)) for word in arguments]
        environment, stop = {**self.context.environment, **variables}, self.context.stop
        return processes.run([sys.executable, *words], environment, self._log, self._deadline, stop)

    def output(self):
        return self._log.read_text(errors="replace")

    def describe(self, code):
        if code is not None:
            return f"it exited with {code}" if code >= 0 else f"it died of signal {-code}"
        if self.context.stop.is_set():
            return "it was interrupted"
        return f"it had not finished after {self._seconds:.0f} s, and was killed"

    def failure(self, reason):
        return Result("failed", reason, {"output_ends": self.output()[-_ENDING_CHARACTERS:]})


@dataclasses.dataclass(frozen=True)
class Command:
    """It passes if Python, given these arguments, exits with `exit_code` and has said `says`."""

    arguments: list
    seconds: float = 120  # Its stage may end it sooner.
    needs: tuple[str, ...] = ()  # Steps without which it would only waste the card's time.
    packages: tuple[str, ...] = ()
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    exit_code: int = 0
    says: str = ""

    always = False  # It runs even if it was not chosen.
    is_timed = False  # Nothing else may run beside it.

    def run(self, attempt):
        code = attempt.python(self.arguments, self.variables)
        if code != self.exit_code:
            return attempt.failure(attempt.describe(code))
        if self.says not in attempt.output().partition("\n")[2]:  # The first line is the command.
            return attempt.failure(f'it did not say "{self.says}"')
        return self.conclude(attempt)

    def conclude(self, attempt):
        return Result("passed")


class Build(Command):
    """Its command writes build.json. The binary is kept beside the report."""

    always = True

    def conclude(self, attempt):
        facts = json.loads((attempt.folder / "build.json").read_text())
        extension = Path(facts["extension"])
        binary.pack(extension, Path(facts["cache"]), attempt.context.out)
        is_new = extension.stat().st_mtime > attempt.started
        reason = "compiled" if is_new else "a built binary was reused"
        return Result("passed", reason, {"extension": extension.name, "compiled": is_new})


class Benchmark(Command):
    """Its command writes the benchmarks' results.json, whose tables go into the report."""

    is_timed = True

    def conclude(self, attempt):
        tables = json.loads((attempt.folder / "results.json").read_text())["tables"]
        is_simulated = attempt.context.machine.is_simulated
        reason = "simulated, so its figures mean nothing" if is_simulated else ""
        return Result("passed", reason, {"tables": tables})


class Tests(Command):
    """Its arguments are pytest's. After a test that hangs or kills pytest, a new one goes on."""

    def run(self, attempt):
        path, seconds = attempt.folder / "tests.jsonl", attempt.context.test_seconds
        path.touch()
        ours = [f"--record={path}", f"--test-seconds={seconds}", "--basetemp={folder}/tmp"]
        tests = {}
        while True:
            before = len(tests)
            code = attempt.python([*_PYTEST, *ours, *self.arguments], self.variables)
            records = [json.loads(line) for line in path.read_text().splitlines()]
            tests = {record["test"]: record for record in records}
            is_cut = len(tests) > before and records[-1]["outcome"] == "unfinished"
            if code is None or not is_cut:
                return self._judge(attempt, code, list(tests.values()))

    @staticmethod
    def _judge(attempt, code, tests):
        counts = collections.Counter(test["outcome"] for test in tests)
        bad = {t["test"]: t["message"] for t in tests if t["outcome"] in ("failed", "unfinished")}
        skips = collections.Counter(t["message"] for t in tests if t["outcome"] == "skipped")
        details = {"counts": dict(counts), "failures": bad, "skips": dict(skips)}
        totals = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        is_explained = code == 0 or bad or (code == _NO_TESTS and skips)
        if code is None or not is_explained:
            failure = attempt.failure("; ".join(filter(None, [attempt.describe(code), totals])))
            return dataclasses.replace(failure, details={**details, **failure.details})
        if bad or counts["passed"]:
            return Result("failed" if bad else "passed", totals, details)
        return Result("skipped", "; ".join(skips), details)
