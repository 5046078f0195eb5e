"""Keeps rank 0's resident memory small while `from_pretrained` loads a sharded model.

The loader maps the checkpoint's files, and closes them only at its end. The kernel would reclaim
the pages that have been read only under pressure. Until then they add up to the whole model.
"""

import contextlib
import ctypes
import os
import weakref
from mmap import MADV_DONTNEED, PAGESIZE
from typing import Any

import torch

_LEAST_BYTES = 16 << 20
# Pagemap has 8 bytes for each page. The top three bits are: present, swapped, and a file's.
_ABSENT, _OF_A_FILE = 0b000, 0b101
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


class MemoryTrimmer:
    """For one load, on its thread. A trim takes a call for each tensor of the checkpoint, so it
    waits for a sixteenth of what has been loaded."""

    def __init__(self) -> None:
        self._loaded = self._trimmed = 0
        self._tensors: list[weakref.ref[torch.Tensor]] = []

    def track(self, state: dict[str, Any]) -> None:
        tensors = (each for each in state.values() if type(each) is torch.Tensor)
        self._tensors += (weakref.ref(t) for t in tensors if t.is_cpu and t.layout == torch.strided)

    def count(self, loaded_bytes: int) -> None:
        self._loaded += loaded_bytes
        if self._loaded - self._trimmed < max(_LEAST_BYTES, self._trimmed // 16):
            return
        self._trimmed = self._loaded
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for reference in self._tensors:
                if (tensor := reference()) is not None:
                    _unmap_if_unwritten(tensor, pagemap.fileno())
        # Whole weights that were freed lie between blocks that are still in use.
        if trim := getattr(_libc, "malloc_trim", None):
            trim(0)


def _unmap_if_unwritten(tensor: torch.Tensor, pagemap: int) -> None:
    """MADV_DONTNEED leaves a file's pages in the page cache, but would lose any other's data."""
    first = -(-tensor.data_ptr() // PAGESIZE)  # Only the pages that are all the tensor's own.
    count = (tensor.data_ptr() + tensor.nbytes) // PAGESIZE - first
    if count <= 0 or os.pread(pagemap, 8, 8 * first)[7:] == b"\0":
        return  # It has not been read since the last trim.
    tops = os.pread(pagemap, 8 * count, 8 * first)[7::8]
    if len(tops) == count and {top >> 5 for top in set(tops)} <= {_ABSENT, _OF_A_FILE}:
        _libc.madvise(first * PAGESIZE, count * PAGESIZE, MADV_DONTNEED)
