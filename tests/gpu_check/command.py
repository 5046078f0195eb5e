"""Checks bucketred on a GPU, offline, in stages that each end within 8 minutes.

  core      The build, a plain all-reduce over NCCL, the kernels, and the core tests
  scripts   Whole jobs under torchrun: the demo, sharding, Trainer, a kill, a clean exit
  speed     The kernel's bandwidth, and one rank's step beside stock DDP and FSDP2
  rest      The doctor, some tests over Gloo, and the other tests over NCCL

It installs nothing. It exits with 0 if no step has failed or was left out for lack of time.
"""

import argparse
import os
import resource
import signal
import tempfile
import threading
from pathlib import Path

from gpu_check import binary, machine, stages
from gpu_check.processes import ROOT
from gpu_check.report import Report, UnusableReport
from gpu_check.schedule import Schedule
from gpu_check.steps import Context

STAGE_SECONDS = 450  # With the start, and the ending of what still runs, it is under 8 minutes.
TEST_SECONDS = 30

_VARIABLES = {
    # Ranks that share a card pass for separate hosts, whose only link is the loopback interface.
    "NCCL_NET": "Socket",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
}
_DEFAULTS = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1"}


def _positive(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser(
        "gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("names", nargs="*", metavar="name", help="stages, or single steps (default: all)")
    add("--out", type=Path, default=ROOT / "build/gpu-check", help="for the report and the logs")
    add("--binary", type=Path, help="an earlier run's binary.zip, or a filled BUCKETRED_CACHE")
    add("--unfinished", action="store_true", help="leave out what the report has as passed")
    add("--list", action="store_true", help="name the steps, and run none")
    add("--jobs", type=_positive, default=max(1, min(4, cores // 4)), help="steps at a time")
    add("--stage-seconds", type=_positive, default=STAGE_SECONDS, help="default: %(default)s")
    add("--test-seconds", type=_positive, default=TEST_SECONDS, help="default: %(default)s")
    return parser


def _environment():
    path = [str(ROOT / "python"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    ours = {**_VARIABLES, "PYTHONPATH": os.pathsep.join(filter(None, path))}
    return {**_DEFAULTS, **os.environ, **ours}


def main(words):
    parser = _parser()
    args = parser.parse_intermixed_args(words)
    try:
        names = stages.choose(args.names)
    except LookupError as error:
        parser.error(str(error))
    if args.list:
        print(*names, sep="\n")
        return 0

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hung step is ended by SIGABRT.
    stop, environment, out = threading.Event(), _environment(), args.out.resolve()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        try:
            if args.binary:
                environment["BUCKETRED_CACHE"] = str(binary.unpack(args.binary, Path(scratch)))
            found = machine.examine(environment, Path(scratch), stop)
            plan = stages.plan(found)
            report = Report(out, found, plan)
        except (binary.UnusableBinary, machine.NoCard, UnusableReport) as error:
            return f"gpu-check: {error}"
        names = [name for name in names if name in plan]
        if args.unfinished:
            names = [name for name in names if report.status_of(name) != "passed"]
        context = Context(found, environment, out, Path(scratch), args.test_seconds, stop)
        Schedule(context, report, args.jobs, args.stage_seconds).run(plan, names)
    return report.summarise(names)
