"""Finds the extension that fits the installed torch, and compiles it once if there is none."""

import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from bucketred import _build


def load() -> None:
    """Makes the extension importable as `bucketred._C`."""
    import torch  # noqa: F401  It needs torch's libraries. The doctor runs without them.

    spec = importlib.util.spec_from_file_location("bucketred._C", _obtain())
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    vars(sys.modules["bucketred"])["_C"] = module


def cache_folder() -> Path:
    if chosen := os.environ.get("BUCKETRED_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bucketred"


def find_binary(stem: str, cuda: bool) -> Path | None:
    name = _build.binary_name(stem, cuda)
    places = (_build.PACKAGE / "_binaries" / name, cache_folder() / name)
    return next((path for path in places if os.path.exists(path)), None)


def cuda_failure_log(stem: str) -> Path:
    """While it exists, the CUDA build is not tried again."""
    return cache_folder() / f"{stem}-cuda-failed.log"


def _say(message: str) -> None:
    print(f"bucketred: {message}", file=sys.stderr, flush=True)


def _obtain() -> Path:
    target = _build.Torch.find()
    assert target is not None
    stem, cache = _build.binary_stem(target), cache_folder()
    find = functools.partial(find_binary, stem)
    if binary := find(cuda=True):
        return binary
    cuda_log = cuda_failure_log(stem)
    if not os.path.exists(cuda_log) and (nvcc := _build.find_nvcc(target)):
        try:
            return _compile_once(target, nvcc, cache / _build.binary_name(stem, True), cuda_log)
        except _build.BuildError as error:
            if not os.path.exists(cuda_log) and find(cuda=False) is None:
                raise
            reason = f"See {cuda_log}, and delete it to retry." if cuda_log.exists() else error
            _say(f"going on without the CUDA kernels, which did not build. {reason}")
    return find(cuda=False) or _compile_once(target, None, cache / _build.binary_name(stem, False))


def _compile_once(
    target: _build.Torch, nvcc: str | None, binary: Path, failure_log: Path | None = None
) -> Path:
    """The first rank to take the lock compiles. The others wait, and find its result."""
    from filelock import FileLock

    _build.find_compiler()
    cache = binary.parent
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cache / f"{_build.target_name(target)}.lock")
        held = lock.acquire()
    except OSError as error:
        raise _build.BuildError(
            f"bucketred must compile itself for torch {target.version}, but cannot write to "
            f"{cache} ({error.strerror}). Set BUCKETRED_CACHE to a folder that it may use."
        ) from error
    with held, tempfile.TemporaryDirectory(prefix="bucketred-") as scratch:
        if binary.exists():
            return binary
        if failure_log and failure_log.exists():
            raise _build.BuildError(failure_log.read_text())
        _say(
            f"compiling for torch {target.version}{' with CUDA' if nvcc else ''} into {cache}. "
            "This happens once, and takes a few minutes."
        )
        try:
            built = _build.compile_extension(target, nvcc, _work_folder(binary, scratch))
        except _build.BuildError as error:
            if failure_log:
                failure_log.write_text(str(error))
            raise
        # Ranks that do not wait for the lock must never see half a file.
        partial = binary.with_suffix(".partial")
        shutil.copy(built, partial)
        partial.replace(binary)
    return binary


def _work_folder(binary: Path, scratch: str) -> Path:
    """A checkout keeps its objects, so that an edit recompiles only what it touches."""
    root = _build.source_root()
    if not (root / "setup.py").exists():
        return Path(scratch)
    target, _, flavour = binary.stem.rsplit("-", 2)
    place = hashlib.sha256(f"{root} {sys.prefix}".encode()).hexdigest()[:8]
    return binary.parent / f"objects-{target}-{flavour}-{place}"
