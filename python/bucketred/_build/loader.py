"""Finds the extension that fits the installed torch, and compiles it once if there is none."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from bucketred._build import cache as _cache
from bucketred._build import extension

if TYPE_CHECKING:
    import torch

    from bucketred._build.images import Images

_SHIPPED = extension.PACKAGE / "_binaries"


def load() -> None:
    """Makes the extension importable as `bucketred._C`, and gives it the CUDA kernels."""
    import torch  # noqa: F401  The binary needs its libraries. The doctor runs without.

    target = _torch()
    if target.release < extension.OLDEST_TORCH:
        raise extension.BuildError(
            f"bucketred does not work with torch {target.version}, which is too old. Run: "
            f"{extension.INSTALL_TESTED}"
        )
    binary = find_binary(target) or _compile_once(target)
    spec = importlib.util.spec_from_file_location("bucketred._C", binary)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        advice = target.advice(f"Delete {binary}, which the next import compiles again.")
        raise extension.BuildError(
            f"bucketred did not load with torch {target.version}. {advice}\nThe error was: {error}"
        ) from error
    sys.modules[spec.name] = module
    vars(sys.modules["bucketred"])["_C"] = module
    if kernels := cuda_kernels():
        images = [
            module.CudaImage(str(path), image.capability, image.newest, path.read_bytes())
            for image, path in kernels.files.items()
        ]
        module.set_cuda_images(images)


@contextlib.contextmanager
def blaming_an_untested_torch() -> Iterator[None]:
    """Around the package's imports, which use names that a newer torch may have changed."""
    try:
        yield
    except Exception as error:
        target = _torch()
        missing = str(error.name) if isinstance(error, ModuleNotFoundError) else "torch"
        if not (target.is_untested and missing.startswith("torch")):
            raise
        raise extension.BuildError(
            f"bucketred did not load with torch {target.version}. {target.advice('')}\n"
            f"The error was: {type(error).__name__}: {error}"
        ) from error


@functools.cache
def cuda_kernels() -> "Images | None":
    """None if torch has no CUDA."""
    if (cuda := _torch().cuda) is None:
        return None
    from bucketred._build import images  # A CPU build of torch never loads it.

    kernels = images.obtain(cuda, cache_folder(), _SHIPPED)
    if kernels.missing and not kernels.files:
        extension.say(f"going on without the CUDA kernels. {next(iter(kernels.missing.values()))}")
    return kernels


def why_no_kernels(device: "torch.device") -> str:
    """The cause and its fix, for a device of which `_C.is_fused` has said no."""
    import torch

    from bucketred import _C

    if device.type != "cuda":
        return f"Its kernels are for CPUs and NVIDIA's cards, and not for {device.type} devices."
    if torch.version.hip:
        return f"This torch is for ROCm {torch.version.hip}, and the kernels are for CUDA only."
    if (kernels := cuda_kernels()) is None:
        return f"Torch {torch.__version__} was built without CUDA. Install a CUDA build."
    major, minor = torch.cuda.get_device_capability(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    return kernels.why_none_for(10 * major + minor) or (
        f"The CUDA driver did not load the kernels: {_C.cuda_failure(index)}. If it is older than "
        f"CUDA {torch.version.cuda}, update it, or set TORCH_CUDA_ARCH_LIST={major}.{minor}."
    )


def cache_folder() -> Path:
    if chosen := os.environ.get("BUCKETRED_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bucketred"


def find_binary(target: extension.Torch) -> Path | None:
    """An undamaged one, shipped in the wheel or else in the cache."""
    name = extension.binary_name(target)
    return next(filter(_cache.is_whole, (_SHIPPED / name, cache_folder() / name)), None)


def _torch() -> extension.Torch:
    target = extension.Torch.find()
    assert target is not None
    return target


def _compile_once(target: extension.Torch) -> Path:
    """The first rank to take the lock compiles. The others wait, and find its result."""
    cache, name = cache_folder(), extension.binary_name(target)
    binary, lock = cache / name, cache / f"{extension.target_name(target)}.compiling"
    for path in (_SHIPPED / name, binary):
        if os.path.exists(path) and not _cache.is_whole(path):
            extension.say(f"{path} is damaged or cannot be read, so it is compiled again.")
    extension.find_compiler()
    with contextlib.ExitStack() as stack:
        with _writing_to(cache, target):
            cache.mkdir(parents=True, exist_ok=True)
            is_done = functools.partial(_cache.is_whole, binary)
            if not stack.enter_context(_cache.claim(lock, is_done, extension.say)):
                return binary
        untested = f", which is newer than the tested {extension.TESTED}," * target.is_untested
        extension.say(
            f"compiling for torch {target.version}{untested} into {cache}. "
            "This happens once, and takes a few minutes."
        )
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bucketred-"))
        with _writing_to(cache, target):
            _cache.publish(_compile_in(_work_folder(binary, scratch), target), binary)
    return binary


@contextlib.contextmanager
def _writing_to(cache: Path, target: extension.Torch) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise extension.BuildError(
            f"bucketred must compile itself for torch {target.version}, but cannot write to "
            f"{cache} ({error}). Set BUCKETRED_CACHE to a folder that it may use."
        ) from error


def _compile_in(folder: Path, target: extension.Torch) -> Path:
    """Ninja goes by the times of files, so it would link what a dead host has left half written."""
    folder.mkdir(exist_ok=True)
    unfinished = folder / "unfinished"
    outputs = (*folder.rglob("*.o"), *folder.glob("*.so"))
    damaged = [path for path in outputs if not _cache.is_whole(path)]
    is_suspect = bool(damaged) or unfinished.exists()
    for path in (*damaged, *folder.glob("*.a"), folder / "_C.so"):
        path.unlink(missing_ok=True)
    unfinished.touch()
    try:
        return extension.compile_extension(target, folder)
    except extension.BuildError:
        if not is_suspect:
            raise
        extension.say(f"an earlier build in {folder} was cut short, so this one starts afresh.")
        shutil.rmtree(folder, ignore_errors=True)
        return extension.compile_extension(target, folder)
    finally:
        unfinished.unlink(missing_ok=True)


def _work_folder(binary: Path, scratch: str) -> Path:
    """A checkout keeps its objects, so that an edit recompiles only what it touches."""
    root = extension.source_root()
    if not (root / "setup.py").exists():
        return Path(scratch)
    target, _, flavour = binary.stem.rsplit("-", 2)
    place = hashlib.sha256(f"{root} {sys.prefix}".encode()).hexdigest()[:8]
    return binary.parent / f"objects-{target}-{flavour}-{place}"
