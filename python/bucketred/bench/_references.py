"""What our all-reduce is held against, beside c10d."""

import importlib
import mmap
import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist

from bucketred import _C
from bucketred.bench._run import gather

# From a size to a tensor of that many floats, and a call that all-reduces it.
AllReduce = Callable[[int], tuple[torch.Tensor, Callable[[], object]]]


def floor(most_floats: int) -> AllReduce | None:
    """See csrc/diagnostics/floor.h. Collective. None if the ranks cannot open rank 0's memory."""
    rank, size, header = dist.get_rank(), dist.get_world_size(), mmap.PAGESIZE
    length = header + 4 * size * most_floats
    descriptor = _C.Segment.create(size) if rank == 0 else -1
    try:
        with open(gather(f"/proc/{os.getpid()}/fd/{descriptor}")[0], "r+b") as file:
            is_it = "memfd:bucketred" in os.readlink(file.name)
            memory = mmap.mmap(file.fileno(), length) if is_it else None
    except OSError:
        memory = None
    is_shared = all(gather(memory is not None))
    if rank == 0:
        os.close(descriptor)
    if memory is None or not is_shared:
        return None
    counter = torch.frombuffer(memory, dtype=torch.int64, count=1)
    rows = torch.frombuffer(memory, dtype=torch.float32, offset=header).view(size, most_floats)

    def prepare(numel: int) -> tuple[torch.Tensor, Callable[[], object]]:
        buffers = list(rows[:, :numel])
        return buffers[rank], lambda: _C.average_share(buffers, counter, rank)

    return prepare


def deepspeed() -> AllReduce:
    """Its operator for CPU inference, called directly. It compiles at the first use."""
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        extension = importlib.import_module("deepspeed.comm.torch").build_shm_op()
        extension.initialize(dist.get_world_size(), dist.get_rank())
        all_reduce = torch.ops.deepspeed.inference_all_reduce_.default
    except (ImportError, AttributeError, RuntimeError) as error:
        sys.exit(f"--deepspeed needs DeepSpeed and its shared-memory operator: {error}")

    def prepare(numel: int) -> tuple[torch.Tensor, Callable[[], object]]:
        tensor = torch.empty(numel)
        return tensor, lambda: all_reduce(tensor)

    return prepare
