"""The long checks under sanitizers. `make tsan` runs the first three, and `make fuzz` the rest."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
TORCH = Path(torch.__file__).parent
RACE = "WARNING: ThreadSanitizer: data race"

THREAD_TESTS = sorted(
    name
    for source in (ROOT / "tests" / "sanitizers").glob("*.cpp")
    for name in re.findall(r"^TEST\(\s*(\w+)\)", source.read_text(), re.MULTILINE)
)

# Each counter, once it is raised with no memory order, must be missed by a test of this name.
_WEAKENINGS = [
    ("comm/shm/or_exchange.h", "shared_.frames_written", "ranks_merge_words"),
    ("comm/shm/queue.cpp", "slot_of(posted_).posted", "each_kind_of_collective"),
    ("comm/shm/queue.cpp", "slot.done", "each_kind_of_collective"),
]


def run(*command, deadline=1800, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return subprocess.run(
        command,
        env={**os.environ, "PATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=deadline,
    )


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, f"Exit status {done.returncode}\n{done.stdout[-20_000:]}"
    return done.stdout


def build(target, name, *options, source=ROOT / "tests" / "sanitizers"):
    """The objects stay in the checkout, so that a later run compiles only what has changed."""
    folder = ROOT / "build" / name
    cache = folder / "CMakeCache.txt"
    if cache.exists() and f"CMAKE_HOME_DIRECTORY:INTERNAL={source}\n" not in cache.read_text():
        shutil.rmtree(folder)  # The checkout has moved, which CMake does not accept.
    succeed(
        "cmake", "-GNinja", "-S", source, "-B", folder, f"-DBUCKETRED_TORCH_DIR={TORCH}", *options
    )
    succeed("cmake", "--build", folder, "--target", target)
    return folder / target


def at_fixed_addresses():
    """The start of a command. An older TSan cannot live with a newer kernel's random addresses."""
    prefix = ["setarch", platform.machine(), "-R"]
    return prefix if shutil.which("setarch") and run(*prefix, "true").returncode == 0 else []


def check_threads(args):
    program = build("threads", "threads")
    names = [name for name in THREAD_TESTS if not name.startswith("racy_")]
    for _ in range(args.repeats):
        succeed(*at_fixed_addresses(), program, *names)
    print(f"threads: {len(names)} tests, {args.repeats} times, with no report")


def check_weakened(_):
    copy = ROOT / "build" / "weakened-csrc"
    for file, counter, test in _WEAKENINGS:
        shutil.copytree(ROOT / "csrc", copy, dirs_exist_ok=True)
        text, weak = (copy / file).read_text(), f"{counter}.fetch_add(1, std::memory_order_relaxed)"
        assert f"++{counter} ==" in text, f"{file} no longer raises {counter} in that way."
        (copy / file).write_text(text.replace(f"++{counter} ==", f"{weak} + 1 =="))
        program = build("threads", "weakened", f"-DBUCKETRED_SOURCES={copy}")
        names = [name for name in THREAD_TESTS if name.startswith(test)]
        done = run(*at_fixed_addresses(), program, *names, TSAN_OPTIONS="halt_on_error=1")
        assert RACE in done.stdout, f"A relaxed {counter} has gone unnoticed.\n{done.stdout}"
        print(f"weakened: a relaxed {counter} is reported")


def check_extension(_):
    """Torch is not instrumented, so its reference counts and Gloo's threads seem to race. Only a
    report whose first two stacks both begin in the extension counts."""
    from bucketred._build import extension

    binary = build(
        "_C",
        "extension-tsan",
        "-DCMAKE_CXX_FLAGS=-O1 -g1 -DNDEBUG -fsanitize=thread -Wno-tsan",
        f"-DBUCKETRED_PYTHON_INCLUDE={sysconfig.get_path('include')}",
        source=ROOT,
    ).with_suffix(".so")
    name = extension.binary_name(extension.Torch.find())
    runtime = succeed("g++", "-print-file-name=libtsan.so").strip()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(binary, Path(folder) / name)
        succeed(
            *at_fixed_addresses(),
            *["env", f"LD_PRELOAD={runtime}", sys.executable, "-m", "support.soak"],
            *["--rounds=150", "--ranks=2", "--samples=1", "--kinds", "plain", "stage2", "stage3"],
            BUCKETRED_CACHE=folder,
            OMP_NUM_THREADS="1",
            TSAN_OPTIONS=f"log_path={folder}/report die_after_fork=0 exitcode=0",
        )
        texts = [file.read_text(errors="replace") for file in Path(folder).glob("report.*")]
    reports = [report for text in texts for report in text.split("=" * 18)[1::2]]
    ours = [report for report in reports if _is_within(report, name)]
    assert not ours, "".join(ours[:5])
    print(f"extension: {len(reports)} reports, none of them within the extension")


def _is_within(report, library):
    stacks = [re.findall(r"\((\S+)\+0x\w+\)", part) for part in report.split("\n\n")]
    callers = [[each for each in s if not re.match(r"libtsan|libstdc", each)] for s in stacks if s]
    return all(stack[:1] == [library] for stack in callers[:2])


def check_decoders(args):
    program = build("fuzz", "fuzz", f"-DCMAKE_CXX_COMPILER={args.clang}")
    for name in ["descriptors", "all_gather_bytes", "ledger", "negotiation", "archive"]:
        _fuzz(name, [program], args.seconds, "-malloc_limit_mb=64", DECODER=name)


def check_checkpoints(args):
    for name in ["bucketred.json", ".metadata", "__0_0.distcp"]:
        _fuzz(name, [sys.executable, "-m", "support.garbling", name], args.seconds)


def _fuzz(name, command, seconds, *flags, **variables):
    """An input that fails is kept in build/."""
    flags += (f"-max_total_time={seconds}", "-timeout=20", f"-artifact_prefix={ROOT}/build/")
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        output = succeed(*command, corpus, *flags, deadline=seconds + 600, **variables)
    inputs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", output)[-1]
    print(f"{name}: {int(inputs):,} inputs, {edges} edges, no finding", flush=True)


def main():
    checks = {name[6:]: check for name, check in globals().items() if name.startswith("check_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--repeats", type=int, default=50, help="of the threads' tests")
    parser.add_argument("--seconds", type=int, default=60, help="for each fuzzer")
    parser.add_argument("--clang", default=shutil.which("clang++-16") or "clang++")
    args = parser.parse_args()
    for name in args.checks:
        checks[name](args)


if __name__ == "__main__":
    main()
