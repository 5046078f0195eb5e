"""What a test sees of the rank that it runs on."""

import dataclasses
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from bucketred._comm.communicators import _starting_batch_threads

TIMEOUT = timedelta(seconds=300)  # Longer than a test's deadline, which shows the stacks.


@dataclasses.dataclass(frozen=True)
class World:
    size: int
    backend: str = "gloo"
    device_type: str = "cpu"  # Or "cuda", or "simulated" for ranks that get the simulated card.


_device = torch.device("cpu")
_side_group = None


def join(world, rank, store_path):
    global _device, _side_group
    torch.set_num_threads(1)
    if world.device_type != "cpu":
        _device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(_device)
        torch.backends.cudnn.allow_tf32 = False
        if world.size > torch.cuda.device_count():
            # NCCL refuses two ranks on one card, unless it takes them for two hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    else:  # Torch's own notes a stack trace for each kind of device: a quarter of some tests' time.
        torch.manual_seed = torch.default_generator.manual_seed
    store = dist.FileStore(store_path, world.size)
    dist.init_process_group(
        world.backend, store=store, rank=rank, world_size=world.size, timeout=TIMEOUT
    )
    with _starting_batch_threads():
        _side_group = dist.new_group(backend="gloo", timeout=TIMEOUT)


def device():
    return _device


def is_on_card():
    return _device.type == "cuda"


def rank():
    return dist.get_rank()


def size():
    return dist.get_world_size()


def is_last():
    return rank() == size() - 1


def gather(value, group=None):
    """Every rank's value. It travels over a Gloo group that nothing under test uses."""
    group = group or _side_group
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values
