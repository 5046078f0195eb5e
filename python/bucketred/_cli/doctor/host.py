"""What this host has: torch, cards, shared memory, variables, and the extension's build."""

import contextlib
import mmap
import os
import platform
import re
import resource
import shutil
import socket
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from bucketred._build import extension, loader
from bucketred._build.nvrtc import Nvrtc
from bucketred._cli.doctor.report import Report
from bucketred._monitor.options import STALL_VARIABLE, resolve_stall_seconds

_TORCH = extension.INSTALL_TESTED
_TRANSPORT = "BUCKETRED_TRANSPORT"
_SHOWN = re.compile(
    r"(BUCKETRED|NCCL|TORCH_NCCL|GLOO)_.*|CUDA_VISIBLE_DEVICES|TORCH_CUDA_ARCH_LIST|RANK|WORLD_SIZE"
)
WITHOUT_SHARED_MEMORY = f"To do without shared memory, set {_TRANSPORT}=c10d."


@dataclass
class Capabilities:
    has_torch: bool = False
    has_gloo: bool = False
    has_nccl: bool = False
    cards: int = 0
    shares_memory: bool = False


def examine_torch(report: Report, found: Capabilities) -> None:
    report.fact("Python", f"{platform.python_version()}, {sys.executable}")
    report.fact("system", f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")
    try:
        import torch
        import torch.distributed as dist
    except Exception as error:
        report.fact("torch", "cannot be imported")
        return report.problem(f"Importing torch raised {type(error).__name__}: {error}", _TORCH)
    found.has_torch = True
    report.fact("torch", f"{torch.__version__}, {Path(torch.__file__).parent}")
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if release < extension.OLDEST_TORCH:
        report.problem(f"Torch {torch.__version__} is too old for bucketred.", _TORCH)
    elif release > extension.NEWEST_TESTED_TORCH:
        report.note(
            f"Torch {torch.__version__} is newer than the tested releases, {extension.TESTED}.",
            f"None, if all else here passes. Otherwise update bucketred, or run: {_TORCH}",
        )
    found.has_gloo = dist.is_available() and dist.is_gloo_available()
    found.has_nccl = dist.is_available() and dist.is_nccl_available()
    report.fact("Gloo", "yes" if found.has_gloo else "no")
    if not found.has_gloo:
        report.problem(
            "This torch was built without Gloo, which bucketred needs beside NCCL too.",
            f"Install one of torch's own builds: {_TORCH}",
        )


def examine_cuda(report: Report, found: Capabilities) -> None:
    import torch

    without = f"none: this torch is for ROCm {torch.version.hip}" if torch.version.hip else None
    report.fact("CUDA", torch.version.cuda or without or "none in this torch")
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if found.has_nccl else None
    report.fact("NCCL", nccl or "none in this torch")
    with warnings.catch_warnings(record=True) as caught:  # How torch tells of an old driver.
        warnings.simplefilter("always")
        cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    report.fact("cards", cards or "none")
    for number in range(cards):
        card = torch.cuda.get_device_properties(number)
        size = _size(card.total_memory)
        report.fact(f"card {number}", f"{card.name}, sm_{card.major}{card.minor}, {size}")
    found.cards = cards
    if not cards and caught:
        report.problem(
            f"CUDA does not start: {caught[0].message}",
            "Install a torch for a CUDA version that the driver supports (nvidia-smi shows it), or "
            "update the driver. To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
        )
    elif not torch.version.cuda and os.path.exists("/dev/nvidiactl"):
        report.note("This host has an NVIDIA driver, and torch no CUDA.", "Install a CUDA build.")


def examine_shared_memory(report: Report, found: Capabilities) -> None:
    obstacle = _obstacle_to_sharing()
    is_declined = os.environ.get(_TRANSPORT, "").strip().lower() == "c10d"
    found.shares_memory = not (obstacle or is_declined)
    state = f"no: {obstacle[0]}" if obstacle else "yes"
    report.fact("usable", state + f" (turned off by {_TRANSPORT})" * is_declined)
    if obstacle and not is_declined:
        report.problem(
            f"Ranks cannot share memory, and fall back to c10d, which is slower: {obstacle[0]}.",
            f"{obstacle[1]} {WITHOUT_SHARED_MEMORY}",
        )
    report.fact("memory", f"{_memory()}; buckets take from this")
    if not os.path.isdir("/dev/shm"):
        return report.fact("/dev/shm", "none")
    total, _, free = shutil.disk_usage("/dev/shm")
    report.fact("/dev/shm", f"{_size(total)}, {_size(free)} free; for NCCL and data loaders")
    if found.cards > 1 and free < 1 << 30:
        report.note(
            f"/dev/shm has {_size(free)} free, which may be too little for NCCL.",
            "Enlarge it. For Docker, pass --shm-size=1g or more.",
        )


def _obstacle_to_sharing() -> tuple[str, str] | None:
    """Returns the cause and its fix. The segment is a sparse file of terabytes."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < 1 << 40:
        return "ulimit -f forbids a large sparse file", "Run ulimit -f unlimited."
    try:
        with open(os.memfd_create("bucketred"), "r+b") as file:
            file.truncate(1 << 40)
            with mmap.mmap(file.fileno(), mmap.PAGESIZE) as page:
                page[0] = 1
    except AttributeError:  # This Python lacks the call, which the extension makes by itself.
        pass
    except OSError as error:
        return f"a memfd cannot be used ({error})", "Allow memfd_create in the sandbox."
    return None


def _memory() -> str:
    fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    total, free = (int(fields.get(name, 0)) << 10 for name in ("MemTotal", "MemAvailable"))
    text = f"{_size(total)}, {_size(free)} free"
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            if (limit := int(Path("/sys/fs/cgroup", name).read_text())) < total:
                return f"{text}, limited to {_size(limit)} by the cgroup"
    return text


def examine_variables(report: Report) -> None:
    """The self-test runs without most of these, so here is where a bad one shows."""
    shown = sorted(filter(_SHOWN.fullmatch, os.environ))
    for name in shown:
        print(f"  {name}={os.environ[name]}")
    if not shown:
        report.fact("variables", "none of bucketred's, NCCL's or Gloo's")
    transport = os.environ.get(_TRANSPORT, "")
    if transport.strip().lower() not in ("", "auto", "shm", "c10d"):
        report.problem(f"{_TRANSPORT} is {transport!r}.", "Set it to auto, shm or c10d.")
    try:
        resolve_stall_seconds()
    except ValueError as error:
        report.problem(str(error), f"Change or unset {STALL_VARIABLE}.")
    if asked := [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]:
        present = [name for _, name in socket.if_nameindex()]
        if missing := [name for name in asked if name.partition(":")[0] not in present]:
            report.problem(
                f"GLOO_SOCKET_IFNAME names {missing[0]}, and this host has no such interface.",
                f"Name the one that joins your hosts, of {', '.join(present)}, or unset it.",
            )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def examine_build(report: Report, found: Capabilities) -> Path | None:
    """Returns the binary that an import would load, if that has nothing to compile."""
    version = next((each.version for each in distributions(name="bucketred")), "not installed")
    report.fact("bucketred", f"{version}, {extension.PACKAGE}")
    cache = loader.cache_folder()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    is_writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    report.fact("cache", f"{cache}{'' if is_writable else ' (not writable)'}")
    report.fact("compiler", _tool(extension.find_compiler))
    for name in ("cmake", "ninja"):
        report.fact(name, _tool(extension.find_tool, name))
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


def _tool(find: Callable[..., str], *arguments: str) -> str:
    """Its path, and the line in which it gives its version."""
    try:
        command = find(*arguments)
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
