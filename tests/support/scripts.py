"""Runs a script as two whole processes."""

import contextlib
import subprocess
import sys


@contextlib.contextmanager
def two_ranks(script, *arguments):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", script, str(rank), *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
