"""Compiles the extension against the installed torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from . import cache as _cache

PACKAGE = Path(__file__).resolve().parents[1]
OLDEST_TORCH, NEWEST_TESTED_TORCH = (2, 11), (2, 16)
TESTED = "{}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TESTED_TORCH)
INSTALL_TESTED = 'pip install "torch>={}.{},<{}.{}"'.format(
    *OLDEST_TORCH, NEWEST_TESTED_TORCH[0], NEWEST_TESTED_TORCH[1] + 1
)


class BuildError(ImportError):
    """The extension could not be compiled, or does not fit this torch."""


class MissingTool(BuildError):
    """A build tool that pip installs along with the package is not there."""


@dataclass(frozen=True)
class Torch:
    """The torch to build against. Finding it does not import it."""

    folder: Path
    version: str
    commit: str
    cuda: str | None

    @staticmethod
    def find() -> "Torch | None":
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            return None
        folder = Path(spec.origin).parent
        fields: dict[str, str] = {}
        exec((folder / "version.py").read_text(), fields)
        return Torch(folder, fields["__version__"], fields["git_version"], fields["cuda"])

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def is_untested(self) -> bool:
        return self.release > NEWEST_TESTED_TORCH

    def advice(self, otherwise: str) -> str:
        """The likely cause of a failure, and its fix."""
        if not self.is_untested:
            return otherwise
        return (
            f"That is newer than the releases that it was tested with, {TESTED}. Update bucketred, "
            f"or go back to one of those: {INSTALL_TESTED}"
        )


def source_root() -> Path:
    """The folder with CMakeLists.txt and csrc: shipped in the package, or the checkout."""
    shipped = PACKAGE / "_sources"
    return shipped if shipped.is_dir() else PACKAGE.parents[1]


def source_files(root: Path) -> list[Path]:
    code = (path for path in (root / "csrc").rglob("*") if path.suffix in (".h", ".cpp", ".cu"))
    return [root / "CMakeLists.txt", *sorted(code)]


def target_name(torch: Torch) -> str:
    """Differs whenever a binary built for one torch or Python may not load in the other."""
    return f"torch-{torch.version}-{torch.commit[:8]}-{sysconfig.get_config_var('SOABI')}"


def binary_name(torch: Torch) -> str:
    root, digest = source_root(), hashlib.sha256()
    for path in source_files(root):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return f"{target_name(torch)}-{digest.hexdigest()[:16]}-{'cuda' if torch.cuda else 'cpu'}.so"


def say(message: str) -> None:
    print(f"bucketred: {message}", file=sys.stderr, flush=True)


def count_jobs() -> int:
    # A file that includes torch's Python headers takes the compiler over a gigabyte.
    text = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 8))
    if not text.strip().isdecimal() or int(text) == 0:
        raise BuildError(f"MAX_JOBS is {text!r}. Set it to a number of processes, or unset it.")
    return int(text)


def find_nvtx(torch: Torch) -> Path | None:
    if torch.cuda is None:
        return None
    from . import nvrtc

    homes = (*nvrtc.pip_folders(torch.cuda, "nvtx"), *nvrtc.toolkit_folders())
    folders = (home / "include" for home in homes)
    return next((each for each in folders if os.path.exists(each / "nvtx3/nvToolsExt.h")), None)


def find_tool(name: str) -> str:
    # pip puts cmake and ninja beside the interpreter, which need not be on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    tool = shutil.which(name, path=path)
    if tool is None:
        raise MissingTool(f"bucketred needs {name} to compile itself. Run: pip install {name}")
    return tool


def find_compiler() -> str:
    chosen = os.environ.get("CXX", "").split()
    for candidate in chosen[:1] or ["g++", "c++", "clang++"]:
        if compiler := shutil.which(candidate):
            return " ".join([compiler, *chosen[1:]])
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none is on PATH"
    raise BuildError(
        f"bucketred needs a C++20 compiler to build itself for this torch, and {missing}. Install "
        "g++ 11 or later (apt install g++), or set CXX. Or install a wheel that was built on a "
        "machine with a compiler and the same torch."
    )


def compile_extension(torch: Torch, build_dir: Path, *, werror: bool = False) -> Path:
    """Returns the binary, inside `build_dir`. A folder that is used again builds incrementally."""
    compiler, cmake = find_compiler(), find_tool("cmake")
    python_include = Path(sysconfig.get_path("include"))
    if not (python_include / "Python.h").exists():
        raise BuildError(
            f"bucketred needs Python's headers to compile itself, and {python_include} has no "
            "Python.h. Install them (apt install python3-dev)."
        )
    options = {
        "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
        "BUCKETRED_TORCH_DIR": torch.folder,
        "BUCKETRED_PYTHON_INCLUDE": python_include,
        "BUCKETRED_WERROR": werror,
        "BUCKETRED_CUDA": torch.cuda is not None,
        "BUCKETRED_NVTX_INCLUDE": find_nvtx(torch) or "",
    }
    configure = [cmake, "-G", "Ninja", "-S", str(source_root()), "-B", str(build_dir)]
    configure += [f"-D{name}={value}" for name, value in options.items()]
    environment = {**os.environ, "CXX": compiler}
    failed = f"bucketred did not compile against torch {torch.version}."
    for command in (configure, [cmake, "--build", str(build_dir), "--parallel", str(count_jobs())]):
        result = subprocess.run(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if result.returncode != 0:
            advice = torch.advice(
                "It needs g++ 11 or later, and 2 GiB of memory for each of MAX_JOBS processes."
            )
            raise BuildError(f"{failed} {advice}\nThe build ended with:\n{result.stdout[-6000:]}")
    if not _cache.is_whole(binary := build_dir / "_C.so"):
        advice = "Check that its disk has room, and try again."
        raise BuildError(f"{failed} The linker left {binary} incomplete. {advice}")
    return binary
