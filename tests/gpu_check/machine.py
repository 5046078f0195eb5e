"""What the check runs on. Torch is asked in another process, which may fail or hang."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
import time

from gpu_check import processes

_PACKAGES = ("pytest", "numpy", "safetensors", "scikit-learn", "transformers", "accelerate")
_SECONDS = 120

_ASK_TORCH = """
import json, pathlib, sys, torch
cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
has_nccl = cards and torch.distributed.is_nccl_available()
facts = {
    "cards": [torch.cuda.get_device_name(index) for index in cards],
    "torch": torch.__version__,
    "cuda": torch.version.cuda,
    "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
}
pathlib.Path(sys.argv[1]).write_text(json.dumps(facts))
"""


class NoCard(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Machine:
    cards: list[str]
    torch: str = ""
    cuda: str | None = None
    nccl: str | None = None
    python: str = platform.python_version()
    linux: str = platform.release()
    cores: int = len(os.sched_getaffinity(0))
    packages: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_simulated(self):
        return any("simulated" in name.lower() for name in self.cards)


def examine(environment, scratch, stop):
    answer, log = scratch / "machine.json", scratch / "machine.log"
    command = [sys.executable, "-c", _ASK_TORCH, str(answer)]
    if processes.run(command, environment, log, time.monotonic() + _SECONDS, stop) != 0:
        ending = log.read_text(errors="replace").splitlines()[-1]
        raise NoCard(
            f"{sys.executable} could not ask torch for a GPU, so nothing was checked. Name a "
            f"Python with a CUDA build of torch in PYTHON=. Its output ended with: {ending}"
        )
    found = Machine(**json.loads(answer.read_text()), packages=dict(_versions()))
    if not found.cards:
        raise NoCard(
            f"torch {found.torch} finds no GPU, so nothing was checked. To rehearse without one, "
            "run: make gpu-check CARD=simulated"
        )
    return found


def _versions():
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
