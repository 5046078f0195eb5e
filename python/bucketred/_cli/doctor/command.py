"""The doctor's options, and the order of its sections."""

import argparse
import math
import sys
from typing import NoReturn

from bucketred._cli.doctor import build, host, runner
from bucketred._cli.doctor.report import Report

SUMMARY = "Reports the build, torch, CUDA, NCCL and shared memory, and runs a two-rank self-test."


def main(words: list[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="bucketred doctor",
        description=SUMMARY,
        epilog="It exits with 1 if it has found a problem.",
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        default=60,
        help="the deadline of each self-test (default: 60)",
    )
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
        binary = build.examine(report, found)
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
