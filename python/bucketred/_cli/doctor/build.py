"""The extension's binary, and the tools that would compile it."""

import importlib.metadata
import os
import subprocess
import sysconfig
from collections.abc import Callable
from pathlib import Path

from bucketred._build import extension, loader
from bucketred._build.cuda.nvrtc import Nvrtc
from bucketred._cli.doctor.host import Capabilities
from bucketred._cli.doctor.report import Report


def examine(report: Report, found: Capabilities) -> Path | None:
    """Returns the binary that an import would load, if that has nothing to compile."""
    report.fact("bucketred", f"{_version()}, {extension.PACKAGE}")
    cache = loader.cache_folder()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    report.fact("cache", f"{cache}{'' if is_writable else ' (not writable)'}")
    report.fact("compiler", _tool(extension.find_compiler))
    for name in ("cmake", "ninja"):
        report.fact(name, _tool(lambda name=name: extension.find_tool(name)))  # type: ignore[misc]
    headers = Path(sysconfig.get_path("include"))
    report.fact("Python.h", headers if (headers / "Python.h").exists() else "not found")
    target = extension.Torch.find() if found.has_torch else None
    if target is None:
        return None

    if target.cuda:
        nvrtc = Nvrtc.find(target.cuda)
        report.fact("NVRTC", f"{nvrtc.path} ({nvrtc.version})" if nvrtc else "not found")
    binary = loader.find_binary(target)
    report.fact("binary", binary or "none yet for this torch and Python")
    return binary


def _version() -> str:
    try:
        return importlib.metadata.version("bucketred")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _tool(find: Callable[[], str]) -> str:
    """Its path, and the line in which it gives its version."""
    try:
        command = find()
        words = [command] if os.path.exists(command) else command.split()
        result = subprocess.run(
            [*words, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
        )
    except extension.BuildError:
        return "not found"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"does not run ({error})"
    if result.returncode:
        return f"{command}, which exits with {result.returncode}"
    lines = result.stdout.splitlines() or [""]
    return f"{command} ({lines[0]})"
