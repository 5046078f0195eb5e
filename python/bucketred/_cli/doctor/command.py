"""The doctor's options, and the order of its sections."""

import argparse
import math
import os
import re
import sys
from typing import NoReturn

from bucketred._cli.doctor import host, runner
from bucketred._cli.doctor.report import Report

SUMMARY = "Reports the build, torch, CUDA, NCCL and shared memory, and runs a two-rank self-test."


def run_if_asked() -> None:
    """Both forms of the command import the package first, which is what may be broken."""
    if sys.argv[1:2] != ["doctor"] or len(sys.orig_argv) <= len(sys.argv):
        return
    program = os.path.basename(sys.orig_argv[-len(sys.argv)])
    if re.fullmatch(r"(-[a-zA-Z]*m)?bucketred", program):
        main(sys.argv[2:])


def main(words: list[str]) -> NoReturn:
    epilog = "It exits with 1 if it has found a problem."
    parser = argparse.ArgumentParser("bucketred doctor", description=SUMMARY, epilog=epilog)
    meaning = "the deadline of each self-test (default: 60)"
    parser.add_argument("--timeout", metavar="SECONDS", type=float, default=60, help=meaning)
    timeout = parser.parse_args(words).timeout
    if not 0 < timeout < math.inf:
        parser.error(f"--timeout is {timeout:g}. Give seconds above 0.")
    try:
        sys.exit(_examine(min(timeout, 86400)))
    except KeyboardInterrupt:
        sys.exit(130)


def _examine(timeout: float) -> int:
    report, found, binary = Report(), host.Capabilities(), None
    with report.section("Torch"):
        host.examine_torch(report, found)
    if found.has_torch:
        with report.section("CUDA"):
            host.examine_cuda(report, found)
    with report.section("Build"):
        binary = host.examine_build(report, found)
    with report.section("Shared memory"):
        host.examine_shared_memory(report, found)
    with report.section("Environment"):
        host.examine_variables(report)
    with report.section("Self-test: two ranks on loopback, against plain autograd"):
        if found.has_gloo:
            runner.run(report, found, binary, timeout)
        else:
            report.fact("not run", "it needs torch, with Gloo")
    return report.finish()
