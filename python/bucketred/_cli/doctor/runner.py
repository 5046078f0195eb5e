"""Runs the self-test in another process, which may fail to import, crash or hang."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from bucketred._cli.doctor.host import WITHOUT_SHARED_MEMORY, Capabilities
from bucketred._cli.doctor.report import Report

MARK = "bucketred doctor: "  # Begins each of that process's reports. Libraries print too.
_IMPORT_SECONDS, _COMPILE_SECONDS = 300, 3600

_PROGRAM = f"""
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
try:
    from bucketred._cli.doctor import self_test
except Exception as error:
    failure = {{"kind": type(error).__name__, "failure": str(error)}}
    sys.exit(print("\\n" + {MARK!r} + json.dumps(failure)))
self_test.run(**arguments)
"""

# What a launcher has set is about other ranks, and other hosts.
_JOB_VARIABLES = re.compile(
    r"(GROUP_|ROLE_|LOCAL_)?(RANK|WORLD_SIZE)|(MASTER|TORCHELASTIC|SLURM|OMPI|PMI|PMIX)_.*"
    r"|NCCL_COMM_ID|NCCL_SOCKET_FAMILY|TORCH_GLOO_LAZY_INIT|_?BUCKETRED_(?!CACHE).*"
)


class Case(NamedTuple):
    name: str
    backend: str
    transport: str
    devices: list[str]
    fix: str


def cases_for(found: Capabilities) -> Iterator[Case]:
    cpus, transport = ["cpu", "cpu"], "auto" if found.shares_memory else "c10d"
    loopback = "Check that the interface lo is up, and that no firewall blocks it."
    if found.shares_memory:
        fix = f"If Gloo has failed too, mend that first. {WITHOUT_SHARED_MEMORY}"
        yield Case("CPU, shared memory", "gloo", "shm", cpus, fix)
    yield Case("CPU, Gloo", "gloo", "c10d", cpus, loopback)
    room = "Check with nvidia-smi that there is room for two more processes."
    if found.cards > 1 and found.has_nccl:
        fix = f"{room} Run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1."
        yield Case("two cards, NCCL", "nccl", transport, ["cuda:0", "cuda:1"], fix)
    elif found.cards:
        yield Case("one card, Gloo", "gloo", transport, ["cuda:0", "cuda:0"], room)


def run(report: Report, found: Capabilities, binary: Path | None, timeout: float) -> None:
    cases = list(cases_for(found))
    if binary is None:
        report.fact("compiling", "this happens once, and takes a few minutes")
    seconds = (_IMPORT_SECONDS if binary else _COMPILE_SECONDS) + len(cases) * (timeout + 10)
    with tempfile.TemporaryDirectory(prefix="bucketred-doctor-") as folder:
        arguments = {"cases": cases, "folder": folder, "timeout": timeout}
        with open(Path(folder, "log"), "w+", errors="replace") as log:
            with _started(arguments, log, seconds) as process:
                unfinished = _follow(report, binary, cases, _reports_of(process))
            log.seek(0)
            ending = f"{describe_exit(process.returncode)}\n{log.read()[-2000:]}"
    if unfinished is None:
        report.fact("extension", "does not load")
        report.problem(f"Importing bucketred {ending}", _fix_of_import(binary))
    elif unfinished:
        case = unfinished[0]
        report.problem(f'Before "{case.name}" was done, the test {ending}', case.fix)


def _follow(
    report: Report, binary: Path | None, cases: list[Case], reports: Iterator[Any]
) -> list[Case] | None:
    """Returns the cases that the process has left open, or None if it has said nothing at all."""
    if (first := next(reports, None)) is None:
        return None
    if "failure" in first:
        report.fact("extension", "does not load")
        if first["kind"] in ("BuildError", "MissingTool"):  # Their messages end with the fix.
            report.problem(first["failure"], "Do as that says, and run the doctor again.")
        else:
            what = f"Importing bucketred raised {first['kind']}: {first['failure']}"
            is_missing = first["kind"] == "ModuleNotFoundError"
            report.problem(what, _fix_of_import(None if is_missing else binary))
        return []
    report.fact("extension", "loads")
    report.fact("CUDA kernels", ", ".join(first["kernels"]) or "none")
    for number, case in enumerate(cases):
        if (result := next(reports, None)) is None:
            return cases[number:]
        report.fact(case.name, "failed" if result["failure"] else "passed")
        if result["unfused"]:
            report.note("Without kernels, gradients are packed more slowly.", result["unfused"])
        if result["failure"]:
            fix = result["fix"] or case.fix
            report.problem(f'The self-test "{case.name}" failed. {result["failure"]}', fix)
    return []


def _fix_of_import(binary: Path | None) -> str:
    if binary:
        return f"Delete {binary}, which the next import compiles again. Or reinstall bucketred."
    return "Reinstall bucketred with its dependencies, which pip check lists."


def describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"exited with code {code}."


@contextlib.contextmanager
def _started(arguments: object, log: IO[str], seconds: float) -> Iterator["subprocess.Popen[str]"]:
    """Yields the process. Its whole process group is killed at the deadline, or on leaving."""
    kept = {key: value for key, value in os.environ.items() if not _JOB_VARIABLES.fullmatch(key)}
    paths = [str(path) for path in sys.path]
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, json.dumps([paths, arguments])],
        env=kept | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def end() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def give_up() -> None:
        print(f"It had not finished after {seconds:.0f} s.", file=log, flush=True)
        end()

    timer = threading.Timer(seconds, give_up)
    timer.start()
    with process:
        try:
            yield process
        finally:
            timer.cancel()
            end()


def _reports_of(process: "subprocess.Popen[str]") -> Iterator[Any]:
    for line in process.stdout or ():
        if line.startswith(MARK):
            yield json.loads(line.removeprefix(MARK))
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)  # For its own exit code.
