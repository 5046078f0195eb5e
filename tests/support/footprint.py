"""What a process holds, and whether that has stayed flat over a run."""

import ctypes
import gc
import os
import sys
from pathlib import Path

# By how much the least of a run's last quarter may exceed the most of its second quarter.
ALLOWED = {
    "threads": 0,
    "descriptors": 0,
    "mappings": 16,
    "resident KiB": 4096,
    "shared KiB": 1024,
    "allocated KiB": 128,
    "Python objects": 1000,
}


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _according_to_the_kernel():
    folder = Path("/proc/self")
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    return {
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir(folder / "fd")),
        "mappings": (folder / "maps").read_text().count("\n"),
        "resident KiB": int(status["RssAnon"].split()[0]),
        "shared KiB": int(status["RssShmem"].split()[0]),
    }


def of_this_process():
    """The allocators' own counts show a leak long before resident memory does."""
    gc.collect()
    sample = _according_to_the_kernel() | {"Python objects": sys.getallocatedblocks()}
    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _Mallinfo
        counts = mallinfo().counts
        sample["allocated KiB"] = (counts[4] + counts[7]) >> 10  # Mapped apart, and in the heap.
    return sample


def early_and_late(samples):
    quarter = len(samples) // 4
    assert quarter > 0, "There are too few samples."
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {key: (max(s[key] for s in early), min(s[key] for s in late)) for key in samples[0]}


def assert_flat(samples):
    spans = early_and_late(samples)
    grown = {key: span for key, span in spans.items() if span[1] - span[0] > ALLOWED[key]}
    assert not grown, f"These have grown: {grown}\n" + "\n".join(
        f"{key}: {[sample[key] for sample in samples]}" for key in grown
    )
