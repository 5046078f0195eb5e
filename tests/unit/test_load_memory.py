"""What `from_pretrained` does at stage 3 to the tensors that it has read from a checkpoint."""

import ctypes
import mmap
import os
from pathlib import Path

import pytest
import torch

from bucketred.integrations.deepspeed.package.load_memory import MemoryTrimmer

SIZE = 16 << 20


@pytest.fixture
def mapped(tmp_path):
    with open(tmp_path / "weights", "wb") as file:
        file.write(b"\1" * SIZE)
        file.flush()
        os.fsync(file.fileno())  # The kernel evicts only clean pages.
    return torch.from_file(str(tmp_path / "weights"), shared=False, size=SIZE, dtype=torch.uint8)


def trim(*tensors):
    trimmer = MemoryTrimmer()
    trimmer.track(dict(enumerate(tensors)))
    trimmer.count(SIZE)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def cached_bytes(tensor):
    pages = ctypes.create_string_buffer(SIZE // mmap.PAGESIZE)
    start = ctypes.c_void_p(tensor.data_ptr())
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(SIZE), pages) == 0
    return sum(page & 1 for page in pages.raw) * mmap.PAGESIZE


def test_pages_that_were_read_leave_the_process_and_stay_in_the_page_cache(mapped):
    trim()
    assert mapped.min() == 1
    before = resident_bytes()
    trim(mapped)
    assert before - resident_bytes() > SIZE / 2 and cached_bytes(mapped) > SIZE / 2
    assert mapped.min() == 1


def test_values_that_no_file_has_are_kept(mapped):
    assert mapped.min() == 1
    mapped[SIZE // 2] = 7
    copy = mapped.clone()
    trim(mapped, copy, copy[5:9], torch.empty(0))
    assert mapped[SIZE // 2] == 7 and torch.equal(copy, mapped)
