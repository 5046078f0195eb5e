"""Finds or compiles an image of the CUDA kernels for each card, and knows why a card has none.

Each image is a file of its own, so hosts with different cards can share a cache. A compute
capability is one number here: 8.6 is 86.
"""

import ctypes
import hashlib
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import cache as _cache
from . import extension
from .nvrtc import CompileError, Nvrtc

LIST_VARIABLE = "TORCH_CUDA_ARCH_LIST"
OLDEST = 70  # The first with __grid_constant__.

_SOURCES = ("cuda.cu", "nvrtc_prelude.h", "tiles.h", "element.h", "job.h")

# No fused multiply-add: the card must round as the CPU does.
_OPTIONS = ("--std=c++20", "--fmad=false")

# One cubin for each generation from T4 to Blackwell, and PTX for any other card.
COMMON = "7.5+PTX;8.0;9.0;10.0;12.0"

# The names that torch.utils.cpp_extension accepts.
_NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


@dataclass(frozen=True)
class Target:
    """One image of the kernels: a cubin, or PTX for the driver to compile."""

    capability: int
    suffix: str = ""  # "a" is for this very capability, and "f" for its generation.
    is_ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.capability}{self.suffix}"

    @property
    def file_name(self) -> str:
        return f"{self}.{'ptx' if self.is_ptx else 'cubin'}"

    @staticmethod
    def of_file(name: str) -> "Target | None":
        match = re.fullmatch(r"(?:sm|compute)_(\d+)([af]?)\.(cubin|ptx)", name)
        return Target(int(match[1]), match[2], match[3] == "ptx") if match else None

    @property
    def newest(self) -> int:
        """The highest capability that it runs on."""
        if self.suffix == "a":
            return self.capability
        return 9999 if self.is_ptx and not self.suffix else self.capability // 10 * 10 + 9

    def runs_on(self, card: int) -> bool:
        return self.capability <= card <= self.newest

    def rank(self) -> tuple[bool, int, str]:
        """Sorts the better image first: a cubin before PTX, and then the newer one."""
        return self.is_ptx, -self.capability, self.suffix


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def parse(text: str) -> list[Target]:
    """Empty if the list leaves the choice to the cards that are present."""
    words = text.replace(";", " ").split()
    if words == ["native"]:
        return []
    targets = []
    for entry in (entry for word in words for entry in _NAMES.get(word, word).split()):
        match = re.fullmatch(r"([1-9][0-9]?)\.([0-9])([af]?)(\+PTX)?", entry)
        if match is None:
            raise extension.BuildError(
                f"{LIST_VARIABLE} is {text!r}, and {entry!r} is not a CUDA architecture. Give "
                'compute capabilities or their names, as in "8.0;9.0+PTX" or "Hopper". Or unset '
                "it, to compile for the cards of this host."
            )
        targets.append(Target(int(match[1] + match[2]), match[3]))
        if match[4]:
            targets.append(Target(int(match[1] + match[2]), match[3], is_ptx=True))
    return list(dict.fromkeys(targets))


def best_for(card: int, known: list[int]) -> Target:
    """Chooses among the capabilities that a compiler knows. If none will do, the card's own."""
    targets = (Target(each, is_ptx=is_ptx) for each in known for is_ptx in (False, True))
    usable = (each for each in targets if each.capability >= OLDEST and each.runs_on(card))
    return min(usable, key=Target.rank, default=Target(card))


def cards_present() -> list[int]:
    """Asks NVML, which does not start CUDA: the process can still fork, and choose its cards."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() != 0:
            return []
    except (OSError, AttributeError):
        return []
    cards, count, handle = set(), ctypes.c_uint(), ctypes.c_void_p()
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) != 0:
            continue  # It is another job's.
        status = nvml.nvmlDeviceGetCudaComputeCapability(
            handle, ctypes.byref(major), ctypes.byref(minor)
        )
        if status == 0:
            cards.add(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return sorted(cards)


@dataclass(frozen=True)
class Images:
    files: dict[Target, Path]  # The better image first.
    missing: dict[Target, str]  # Each with its cause and fix.
    asked: str | None  # TORCH_CUDA_ARCH_LIST, if that chose the targets.

    def why_none_for(self, card: int) -> str | None:
        if any(target.runs_on(card) for target in self.files):
            return None
        if card < OLDEST:
            return _too_old(card)
        for target in sorted(self.missing, key=Target.rank):
            if target.runs_on(card):
                return self.missing[target]
        if self.asked:
            return (
                f"{LIST_VARIABLE} is {self.asked!r}, which leaves out this card. Add "
                f"{dotted(card)} to it, or unset it."
            )
        return f"NVML did not show this card at import. Set {LIST_VARIABLE}={dotted(card)}."


def obtain(
    cuda: str, cache: Path, *read_only: Path, cards: list[int] | None = None, werror: bool = False
) -> Images:
    """For `cards`, or else those of this host, unless TORCH_CUDA_ARCH_LIST says otherwise.

    It compiles into `cache` what no folder has. A failure to compile does not raise.
    """
    text = os.environ.get(LIST_VARIABLE, "")
    asked = parse(text)
    digest = hashlib.sha256(repr(_OPTIONS).encode())
    for name in _SOURCES:
        digest.update((extension.source_root() / "csrc/kernels" / name).read_bytes() + b"\0")
    name = f"kernels-cuda{cuda}-{digest.hexdigest()[:16]}"
    folders = [place / name for place in (cache, *read_only)]
    present = _images_in(folders)
    if not asked and cards is None:
        cards = cards_present()
    if asked or not cards:
        wanted = asked or parse(COMMON)
    else:
        wanted = _wanted_by(cuda, cards, [target for target in present if not target.is_ptx])
    absent = [target for target in wanted if target not in present]
    missing = _compile(cuda, absent, folders[0], werror) if absent else {}
    files = _images_in(folders)
    chosen = [target for target in files if not asked or target in asked]
    if cards and not asked:
        chosen = [target for target in chosen if any(map(target.runs_on, cards))]
    best_first = {target: files[target] for target in sorted(chosen, key=Target.rank)}
    return Images(best_first, missing, text if asked else None)


def _wanted_by(cuda: str, cards: list[int], cubins: list[Target]) -> list[Target]:
    uncovered = [card for card in cards if not any(cubin.runs_on(card) for cubin in cubins)]
    nvrtc = Nvrtc.find(cuda) if uncovered else None
    known = nvrtc.capabilities() if nvrtc else []
    return list(dict.fromkeys(best_for(card, known) for card in uncovered))


def _compile(cuda: str, targets: list[Target], folder: Path, werror: bool) -> dict[Target, str]:
    """Returns the reason for each target that it could not compile."""
    if (nvrtc := Nvrtc.find(cuda)) is None:
        major = cuda.partition(".")[0]
        package = "nvidia-cuda-nvrtc" + "-cu12" * (major == "12")
        return dict.fromkeys(
            targets,
            f"The kernels are compiled by libnvrtc.so.{major}, which was not found. Set CUDA_HOME "
            f'to the toolkit that torch was built with, or run: pip install "{package}=={cuda}.*"',
        )
    missing = {target: why for target in targets if (why := _obstacle(nvrtc, target))}
    if not (possible := [target for target in targets if target not in missing]):
        return missing
    for target, why in missing.items():
        extension.say(f"leaving out {target}. {why}")

    def left() -> list[Target]:
        return [target for target in possible if not _cache.is_whole(folder / target.file_name)]

    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The first rank to take the lock compiles. The others wait, and find its results.
        with _cache.claim(folder / "compiling", lambda: not left(), extension.say) as is_mine:
            if not (mine := left() if is_mine else []):
                return missing
            names = ", ".join(map(str, mine))
            extension.say(f"compiling the CUDA kernels for {names} into {folder}.")
            with ThreadPoolExecutor(extension.count_jobs()) as pool:
                failures = pool.map(lambda each: _compile_one(nvrtc, each, folder, werror), mine)
                return missing | {t: why for t, why in zip(mine, failures, strict=True) if why}
    except OSError as error:
        why = (
            f"The kernels cannot be compiled into {folder.parent} ({error.strerror}). Set "
            "BUCKETRED_CACHE to a folder that may be written."
        )
        return missing | dict.fromkeys(possible, why)


def _compile_one(nvrtc: Nvrtc, target: Target, folder: Path, werror: bool) -> str | None:
    csrc = extension.source_root() / "csrc"
    options = [*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={csrc}"]
    try:
        with tempfile.TemporaryDirectory(prefix="bucketred-") as scratch:
            image = Path(scratch, target.file_name)
            nvrtc.compile(csrc / "kernels/cuda.cu", image, options, werror=werror)
            _cache.publish(image, folder / target.file_name)
    except CompileError as error:
        return (
            f"NVRTC {nvrtc.version} ({nvrtc.path}) failed to compile the kernels for "
            f"{target}. The next import tries again. It ended with:\n{str(error)[-3000:]}"
        )
    return None


def _images_in(folders: list[Path]) -> dict[Target, Path]:
    """Damaged files are left out."""
    paths = (path for folder in folders if os.path.isdir(folder) for path in folder.glob("*"))
    images = ((Target.of_file(path.name), path) for path in paths)
    return {target: path for target, path in images if target and _cache.is_whole(path)}


def _obstacle(nvrtc: Nvrtc, target: Target) -> str | None:
    known = nvrtc.capabilities()
    if target.capability < OLDEST:
        return _too_old(target.capability)
    if target.capability in known:
        return None
    age = "an older" if target.capability < min(known) else "a newer"
    return (
        f"NVRTC {nvrtc.version} cannot compile for compute capability {dotted(target.capability)}, "
        f"only for {', '.join(map(dotted, known))}. Install a torch for {age} CUDA."
    )


def _too_old(card: int) -> str:
    return f"The kernels need compute capability {dotted(OLDEST)} or later, not {dotted(card)}."
