"""Gives back the pages of checkpoint files that a loader has mapped, read and not closed yet.

The kernel would reclaim them under pressure. Until then they count as the process's memory, and add
up to the whole model on rank 0.
"""

import contextlib
import ctypes
import mmap
import re
from pathlib import Path

_LEAST = 16 << 20
_MAPPING = re.compile(
    rb"^(\w+)-(\w+) r..p \w+ \S+ [1-9]\d* .*\n(?:[A-Z].*\n)*?Anonymous: +(\d+) kB$", re.MULTILINE
)
_CHECKPOINT = re.compile(rb"\.(safetensors|bin)\n|/blobs/[0-9a-f]{40,}\n")


class Sweeper:
    """A sweep walks all page tables, so it waits for a sixteenth of what has been loaded."""

    def __init__(self) -> None:
        self._loaded = self._swept = 0

    def count(self, loaded_bytes: int) -> None:
        self._loaded += loaded_bytes
        if self._loaded - self._swept >= max(_LEAST, self._swept // 16):
            self._swept = self._loaded
            with contextlib.suppress(OSError):
                sweep()
            # The same for whole weights that were freed between blocks that are still in use.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)


def sweep() -> None:
    """Only mappings without a written page, so that all can be read from the file again."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    for found in _MAPPING.finditer(Path("/proc/self/smaps").read_bytes()):
        if int(found[3]) == 0 and _CHECKPOINT.search(found[0]):
            start, stop = int(found[1], 16), int(found[2], 16)
            advise(start, stop - start, mmap.MADV_DONTNEED)
