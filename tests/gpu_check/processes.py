"""Runs a command until a deadline, and leaves none of its processes behind."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import uuid
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

_POLL_SECONDS = 0.1
_STACK_SECONDS = 1  # For Python's fault handler to print, after SIGABRT.


def run(command, environment, log, deadline, stop):
    """Returns the exit code, or None if it was ended: at `deadline`, on the monotonic clock, or
    because the event `stop` was set. Its output is added to the file `log`."""
    mark = f"GPU_CHECK_{uuid.uuid4().hex}"
    with open(log, "a") as output:
        print("$", shlex.join(command), file=output, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**environment, mark: "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while process.poll() is None and time.monotonic() < deadline and not stop.is_set():
            time.sleep(_POLL_SECONDS)
        if (code := process.poll()) is None:
            _signal_groups(process, mark, signal.SIGABRT)
            time.sleep(_STACK_SECONDS)
        return code
    finally:
        _signal_groups(process, mark, signal.SIGKILL)
        # A process that is stuck in the driver outlasts even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)


def _signal_groups(process, mark, number):
    """torchrun gives each worker a process group of its own, and a worker may outlive its parent.
    All of them have inherited the variable `mark`."""
    groups = {process.pid} if process.returncode is None else set()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                groups.add(os.getpgid(int(path.parent.name)))
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)
