"""Compiles the simulated card once, and says how a process gets it. It never imports torch."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TORCH_RELEASE = "2.13"
LIBRARY_VARIABLE = "SIMULATED_CARD"

_HERE = Path(__file__).resolve().parent
_NATIVE = _HERE / "native"
TESTS = _HERE.parent
_CSRC = TESTS.parent / "csrc"

# Each folder compiles as one unit, the slowest first.
_OPTIONS = {
    "c10d": ["-O0"],
    "aten": ["-O1", "-DAT_PER_OPERATOR_HEADERS"],
    "kernel": ["-O1", "-ffp-contract=off", "-fno-strict-aliasing"],
    "card": ["-O2"],
}
_KERNEL_HEADERS = [_CSRC / "kernels" / name for name in ("element.h", "job.h", "tiles.h")]

# See native/c10d/gloo_headers.h.
_EMPTY_HEADERS = [
    *("gloo/algorithm.h", "gloo/common/error.h", "gloo/context.h", "gloo/rendezvous/store.h"),
    *("gloo/transport/device.h", "torch/csrc/distributed/c10d/logger.hpp"),
]


def has_torch_release() -> bool:
    return importlib.metadata.version("torch").startswith(f"{TORCH_RELEASE}.")


def why_unavailable() -> str | None:
    """The card takes the place of torch's CUDA parts, by way of names that are private to torch."""
    version = importlib.metadata.version("torch")
    has_gpu_parts = any((_torch() / "lib").glob("libc10_*.so"))
    if has_torch_release() and not has_gpu_parts:
        return None
    return (
        f"the simulated card needs a CPU build of torch {TORCH_RELEASE}, and this is a "
        f"{'GPU' if has_gpu_parts else 'CPU'} build of {version}"
    )


def environment() -> dict[str, str]:
    """With these variables, every Python process that imports torch has the cards."""
    paths = [str(_HERE / "startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        LIBRARY_VARIABLE: str(library()),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        "USE_HUB_KERNELS": "NO",  # Or transformers asks the hub for kernels when it sees a card.
    }


@functools.cache
def library() -> Path:
    if reason := why_unavailable():
        raise RuntimeError(reason)
    if inherited := os.environ.get(LIBRARY_VARIABLE):
        return Path(inherited)
    cache = _cache()
    objects = {unit: cache / f"{unit}-{_digest_of(unit)}.o" for unit in _OPTIONS}
    names = " ".join(path.name for path in objects.values())
    built = cache / f"card-{hashlib.sha256(names.encode()).hexdigest()[:16]}.so"
    if built.exists():
        return built
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            print(f"Compiling the simulated card into {cache}.", file=sys.stderr, flush=True)
            _build(objects, built, Path(scratch))
    return built


def _torch() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def _cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bucketred"
    return (
        Path(os.environ.get("BUCKETRED_CACHE") or usual).expanduser().resolve() / "simulated-card"
    )


def _digest_of(unit: str) -> str:
    """A unit includes its own headers, and those of card/ and aten/ at most."""
    files = {*(_NATIVE / unit).iterdir(), *_NATIVE.glob("card/*.h")}
    files |= {*_KERNEL_HEADERS} if unit == "kernel" else {*_NATIVE.glob("aten/*.h")}
    digest = hashlib.sha256(f"{_torch()} {sys.version} {_OPTIONS[unit]}".encode())
    for path in [*sorted(files), _torch() / "version.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(objects: dict[str, Path], built: Path, scratch: Path) -> None:
    for name in _EMPTY_HEADERS:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).touch()
    includes = [scratch, _torch() / "include", sysconfig.get_path("include")]
    common = [
        *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-DUSE_DISTRIBUTED"),
        *(["-Werror"] if os.environ.get("BUCKETRED_WERROR") else []),
        *(f"-I{_NATIVE}", f"-I{_CSRC}", *(f"-isystem{each}" for each in includes)),
    ]

    def compile_unit(unit: str) -> None:
        source = scratch / f"{unit}.cpp"
        files = sorted((_NATIVE / unit).glob("*.cpp"))
        source.write_text("".join(f'#include "{path}"\n' for path in files))
        _run_compiler([*common, *_OPTIONS[unit], "-c", source], objects[unit], scratch)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, [unit for unit, path in objects.items() if not path.exists()]))
    libraries = [f"-L{_torch() / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    # The linker keeps the first copy of an inline function, which should be an optimised one.
    _run_compiler(["-shared", *reversed(objects.values()), *libraries], built, scratch)


def _run_compiler(arguments: list[str | Path], output: Path, scratch: Path) -> None:
    """Those who do not wait for the lock must never see half a file."""
    command = [os.environ.get("CXX", "g++"), *arguments, "-o", scratch / output.name]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"The simulated card did not compile:\n{result.stderr[:8000]}")
    (scratch / output.name).replace(output)
