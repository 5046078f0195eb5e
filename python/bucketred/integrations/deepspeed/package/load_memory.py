"""Keeps rank 0's resident memory small while `from_pretrained` loads a sharded model.

The loader maps the checkpoint's files, and closes them only at its end. The kernel would reclaim
the pages that have been read only under pressure. Until then they add up to the whole model.
"""

import ctypes
import mmap
import weakref
from typing import Any

import torch

_LEAST_BYTES = 16 << 20
# Linux 5.4. It reclaims pages and loses no data, whereas MADV_DONTNEED would zero a tensor that is
# not mapped from a file. It may refuse a file that this user can only read.
_MADV_PAGEOUT = 21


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
        self._trimmed, libc = self._loaded, ctypes.CDLL(None)
        libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
        for reference in self._tensors:
            if (tensor := reference()) is not None:
                offset = tensor.data_ptr() % mmap.PAGESIZE
                libc.madvise(tensor.data_ptr() - offset, tensor.nbytes + offset, _MADV_PAGEOUT)
        # Whole weights that were freed lie between blocks that are still in use.
        if trim := getattr(libc, "malloc_trim", None):
            trim(0)
