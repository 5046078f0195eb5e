"""Compiles the extension against the installed torch.

setup.py runs this file by its path, so it must not import from the package.
"""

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

PACKAGE = Path(__file__).resolve().parent


class BuildError(ImportError):
    """The extension could not be compiled."""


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


def binary_stem(torch: Torch) -> str:
    root, digest = source_root(), hashlib.sha256()
    for path in source_files(root):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return f"{target_name(torch)}-{digest.hexdigest()[:16]}"


def binary_name(stem: str, cuda: bool) -> str:
    return f"{stem}-{'cuda' if cuda else 'cpu'}.so"


def find_nvcc(torch: Torch) -> str | None:
    """An nvcc whose runtime is the one that torch loads."""
    if torch.cuda is None:
        return None
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    candidates = [os.environ.get("CUDACXX"), *(f"{home}/bin/nvcc" for home in homes if home)]
    for candidate in (*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"):
        nvcc = shutil.which(candidate) if candidate else None
        if nvcc is None:
            continue
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        release = re.search(r"release (\d+)\.", banner)
        if release and release[1] == torch.cuda.split(".")[0]:
            return nvcc
    return None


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


def compile_extension(
    torch: Torch, nvcc: str | None, build_dir: Path, *, werror: bool = False
) -> Path:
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
        "BUCKETRED_CUDA": nvcc is not None,
    }
    configure = [cmake, "-G", "Ninja", "-S", str(source_root()), "-B", str(build_dir)]
    configure += [f"-D{name}={value}" for name, value in options.items()]
    # A file that includes torch's Python headers takes the compiler over a gigabyte.
    jobs = os.environ.get("MAX_JOBS") or str(min(len(os.sched_getaffinity(0)), 8))
    environment = {**os.environ, "CXX": compiler, **({"CUDACXX": nvcc} if nvcc else {})}
    for command in (configure, [cmake, "--build", str(build_dir), "--parallel", jobs]):
        result = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if result.returncode != 0:
            raise BuildError(
                f"bucketred did not compile against torch {torch.version}. It needs torch 2.11 to "
                f"2.14, and g++ 11 or later. The build ended with:\n{result.stdout[-6000:]}"
            )
    return build_dir / "_C.so"


def main() -> None:
    """Compiles the CUDA build with warnings as errors, into the folder given. It needs no GPU."""
    torch = Torch.find()
    nvcc = find_nvcc(torch) if torch else None
    if torch is None or nvcc is None:
        sys.exit("This needs a CUDA build of torch, and an nvcc of the same major version.")
    binary = compile_extension(torch, nvcc, Path(sys.argv[1]), werror=True)
    print(f"Compiled {binary} against torch {torch.version}")


if __name__ == "__main__":
    main()
