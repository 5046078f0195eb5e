"""Finds or compiles an image of the kernels for each card, and knows why a card has none.

Each image is a file of its own, so hosts with different cards can share a cache.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .. import cache as _cache
from . import architectures
from .architectures import LIST_VARIABLE, OLDEST, Target, dotted
from .nvrtc import CompileError, Nvrtc

_SOURCES = ("cuda.cu", "nvrtc_prelude.h", "tiles.h", "element.h", "job.h")

# No fused multiply-add: the card must round as the CPU does.
_OPTIONS = ("--std=c++20", "--fmad=false")


@dataclass(frozen=True)
class Images:
    files: dict[Target, Path]  # The better image first.
    missing: dict[Target, str]  # Each with its cause and fix.
    asked: str | None  # The list of architectures, if it chose them.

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


@dataclass(frozen=True)
class Builder:
    cuda: str  # Torch's version of it.
    csrc: Path
    count_jobs: Callable[[], int]
    say: Callable[[str], None]
    werror: bool = False

    def obtain(self, cache: Path, *read_only: Path, cards: list[int] | None = None) -> Images:
        """Compiles into `cache` what no folder has. Only a bad list of architectures raises."""
        text = os.environ.get(LIST_VARIABLE, "")
        asked = architectures.parse(text)
        name = self._folder_name()
        folders = [place / name for place in (cache, *read_only)]
        present = _images_in(folders)
        if not asked and cards is None:
            cards = architectures.cards_present()
        if asked or not cards:
            wanted = asked or architectures.parse(architectures.COMMON)
        else:
            wanted = self._wanted_by(cards, [target for target in present if not target.is_ptx])
        missing = self._compile([target for target in wanted if target not in present], folders[0])
        files = _images_in(folders)
        chosen = [target for target in files if not asked or target in asked]
        if cards and not asked:
            chosen = [target for target in chosen if any(map(target.runs_on, cards))]
        best_first = {target: files[target] for target in sorted(chosen, key=Target.rank)}
        return Images(best_first, missing, text if asked else None)

    def _folder_name(self) -> str:
        digest = hashlib.sha256(repr(_OPTIONS).encode())
        for name in _SOURCES:
            digest.update((self.csrc / "kernels" / name).read_bytes() + b"\0")
        return f"kernels-cuda{self.cuda}-{digest.hexdigest()[:16]}"

    def _wanted_by(self, cards: list[int], cubins: list[Target]) -> list[Target]:
        bare = [card for card in cards if not any(cubin.runs_on(card) for cubin in cubins)]
        nvrtc = Nvrtc.find(self.cuda) if bare else None
        known = nvrtc.capabilities() if nvrtc else []
        return list(dict.fromkeys(architectures.best_for(card, known) for card in bare))

    def _compile(self, targets: list[Target], folder: Path) -> dict[Target, str]:
        """Returns the reason for each target that it could not compile."""
        if not targets:
            return {}
        nvrtc = Nvrtc.find(self.cuda)
        if nvrtc is None:
            return dict.fromkeys(targets, _no_nvrtc(self.cuda))
        missing = {target: why for target in targets if (why := _obstacle(nvrtc, target))}
        if possible := [target for target in targets if target not in missing]:
            for target, why in missing.items():
                self.say(f"leaving out {target}. {why}")
            try:
                missing |= self._compile_once(nvrtc, possible, folder)
            except OSError as error:
                why = (
                    f"The kernels cannot be compiled into {folder.parent} ({error.strerror}). Set "
                    "BUCKETRED_CACHE to a folder that may be written."
                )
                missing |= dict.fromkeys(possible, why)
        return missing

    def _compile_once(self, nvrtc: Nvrtc, targets: list[Target], folder: Path) -> dict[Target, str]:
        """The first rank to take the lock compiles. The others wait, and find its results."""

        def left() -> list[Target]:
            return [target for target in targets if not _cache.is_whole(folder / target.file_name)]

        def compile_one(target: Target) -> str | None:
            options = [*_OPTIONS, f"--gpu-architecture={target}", f"--include-path={self.csrc}"]
            source = self.csrc / "kernels" / "cuda.cu"
            try:
                with tempfile.TemporaryDirectory(prefix="bucketred-") as scratch:
                    image = Path(scratch, target.file_name)
                    nvrtc.compile(source, image, options, werror=self.werror)
                    _cache.publish(image, folder / target.file_name)
            except CompileError as error:
                return (
                    f"NVRTC {nvrtc.version} ({nvrtc.path}) failed to compile the kernels for "
                    f"{target}. The next import tries again. It ended with:\n{str(error)[-3000:]}"
                )
            return None

        folder.mkdir(parents=True, exist_ok=True)
        with _cache.claim(folder / "compiling", lambda: not left(), self.say) as is_mine:
            if not (mine := left() if is_mine else []):
                return {}
            self.say(f"compiling the CUDA kernels for {', '.join(map(str, mine))} into {folder}.")
            with ThreadPoolExecutor(self.count_jobs()) as pool:
                failures = zip(mine, pool.map(compile_one, mine), strict=True)
                return {target: why for target, why in failures if why}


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


def _no_nvrtc(cuda: str) -> str:
    major = cuda.partition(".")[0]
    package = "nvidia-cuda-nvrtc" + "-cu12" * (major == "12")
    return (
        f"The kernels are compiled by libnvrtc.so.{major}, which was not found. Set CUDA_HOME to "
        f'the toolkit that torch was built with, or run: pip install "{package}=={cuda}.*"'
    )
