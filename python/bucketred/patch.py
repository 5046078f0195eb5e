"""Runs an unchanged script with bucketred in place of DistributedDataParallel and DeepSpeed.

usage: python -m bucketred.patch script.py [argument ...]
       python -m bucketred.patch -m module [argument ...]
       python -m bucketred.patch command [argument ...]
       torchrun --nproc-per-node 2 -m bucketred.patch script.py [argument ...]

A command is found on PATH, such as accelerate, deepspeed or bash. All Python processes that it or
the script starts are patched too. DeepSpeed need not be installed. A run with --deepspeed among its
arguments fails unless an engine is made.
"""

# This process becomes a plain `python script.py`, so argv, sys.path, __main__, tracebacks and exit
# codes need no imitation, and the script may set variables that torch reads on import. The patch
# travels in the environment, which is also how it reaches children: see sitecustomize.py there.

import os
import re
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

__all__: list[str] = []

_STARTUP = Path(__file__).resolve().parent / "_cli/startup"
_COMMANDS = _STARTUP.with_name("commands")


def _fail(message: str) -> NoReturn:
    print(f"bucketred.patch: {message} See python -m bucketred.patch --help.", file=sys.stderr)
    sys.exit(2)


def _command(arguments: list[str]) -> list[str]:
    """The whole command, as it would be without the patch."""
    # torch.distributed.launch puts this first, and means it for the script.
    count = 1 if arguments and re.match("--local[-_]rank=", arguments[0]) else 0
    for_script, arguments = arguments[:count], arguments[count:]
    if arguments in ([], ["-m"]):
        _fail("Name a script, a command, or a module after -m.")
    first = arguments[0]
    if first in ("-h", "--help"):
        print(__doc__, end="")
        sys.exit(0)
    if first.startswith("-") and first != "-m":
        _fail(f"Unknown option {first}. Python's go before -m, and the script's after its name.")
    end = 2 if first == "-m" else 1
    return [*_program(first), *arguments[1:end], *for_script, *arguments[end:]]


def _program(name: str) -> list[str]:
    """How to start it. A folder may have a command's name, as in that command's own repository."""
    python = [sys.executable, *_interpreter_options(), name]
    if name == "-m" or os.path.exists(os.path.join(name, "__main__.py")):
        return python
    if os.path.isfile(name):
        with open(name, "rb") as file:
            line = b"" if name.endswith(".py") else file.readline(256)
        if line.startswith(b"\x7fELF"):
            return [os.path.abspath(name)]
        if line.startswith(b"#!") and b"python" not in line:
            return [*os.fsdecode(line[2:]).strip().split(maxsplit=1), name]
        return ["bash", name] if name.endswith(".sh") else python
    if os.path.exists(name) and not os.path.isdir(name):  # Such as a pipe.
        return python
    if not (found := shutil.which(name)):
        _fail(f"There is no script {os.path.abspath(name)}, and no command {name} on PATH.")
    return [found]


def _interpreter_options() -> list[str]:
    """Such as the -u of torchrun. The last of them may be joined to the -m."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if before[-1:] == ["bucketred.patch"]:
        before[-2:] = ["".join(before[-2:])]
    last = re.fullmatch(r"-([a-zA-Z]*)mbucketred\.patch", before[-1]) if before else None
    if last is None:
        return []
    return [*before[:-1], *([f"-{last[1]}"] if last[1] else [])]


def _prepend(variable: str, folders: list[str]) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*folders, os.environ.get(variable)]))


def _main() -> NoReturn:
    # This Python's own commands are found even if its environment has not been activated.
    folders = os.get_exec_path()
    if (own := sysconfig.get_path("scripts")) not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, own])
    if os.environ.get("BUCKETRED_KEEP_DEEPSPEED") != "1":
        _prepend("PATH", [str(_COMMANDS)])
    command = _command(sys.argv[1:])
    if sys.flags.ignore_environment or sys.flags.no_site:
        _fail("Python's options -E, -I and -S would keep the patch from loading. Leave them out.")
    if command[0] != sys.executable:
        _prepend("PATH", [str(_COMMANDS / "shell")])
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    needed = [_STARTUP, *(os.path.abspath(p) for p in paths if Path(p, "bucketred").is_dir())]
    _prepend("PYTHONPATH", [str(_STARTUP)])
    os.environ["_BUCKETRED_PATCH_PATH"] = os.pathsep.join(map(str, needed))
    os.environ["_BUCKETRED_PATCH_PYTHON"] = sys.executable
    os.environ["_BUCKETRED_PATCH_PID"] = str(os.getpid())
    # Python ignores these, and a shell would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        _fail(f"{command[0]} cannot be started: {error.strerror}.")


if __name__ == "__main__":
    _main()
