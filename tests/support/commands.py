"""Runs a command with a deadline, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import sys

from simulated_card import build
from support.pool import DEADLINE_SECONDS


def python(*arguments, cwd=None, prefix=(), deadline=DEADLINE_SECONDS, **variables):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**environment, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=deadline)
        except BaseException:
            process.terminate()  # Only torchrun can end its workers, which leave the group.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def python_on_card(*arguments, **options):
    """The same with simulated cards. The test needs the marker `card`."""
    prefix = [sys.executable, build.TESTS / "simulated_card" / "run.py"]
    return python(*arguments, prefix=prefix, CUDA_VISIBLE_DEVICES="0,1,2,3", **options)


def path_with(*folders):
    """A PYTHONPATH that has these first."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
