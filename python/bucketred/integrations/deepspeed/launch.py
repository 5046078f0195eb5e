"""The process group and the device, which DeepSpeed's users never set up themselves."""

import atexit
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bucketred._comm.mesh import backends_of
from bucketred._errors import Error

_MPI = {"RANK": "RANK", "WORLD_SIZE": "SIZE", "LOCAL_RANK": "LOCAL_RANK"}


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """With DeepSpeed's arguments. A process that no launcher started is a group of one."""
    if dist.is_initialized():
        return
    for name, theirs in _MPI.items() if auto_mpi_discovery else ():
        if value := os.environ.get(f"OMPI_COMM_WORLD_{theirs}"):
            os.environ.setdefault(name, value)
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if "nccl" in backend:
        torch.cuda.set_device(_own_card())
    if "gloo" in backend:
        # These scripts never destroy the group. Gloo's thread needs the GIL to drop the tensors of
        # the last collective, and aborts the process if Python has begun to shut down by then.
        atexit.register(time.sleep, 0.1)
    if init_method is None and world_size < 0 and "WORLD_SIZE" not in os.environ:
        for name in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"):
            if (size := os.environ.get(name, "1")) != "1":
                raise Error(
                    f"{name} is {size} and WORLD_SIZE is not set, so each process would train "
                    "alone. Start them with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE and "
                    "MASTER_ADDR."
                )
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    if init_method is None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, init_method, timeout, world_size, rank)


def _own_card() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def device_for(module: torch.nn.Module | None = None) -> torch.device:
    """This rank's card, unless the group is on Gloo alone and the module is on the host."""
    for parameter in module.parameters() if module is not None else ():
        if parameter.device.type not in ("cpu", "meta"):
            return parameter.device
    has_cards = torch.cuda.is_available()
    if has_cards and dist.is_initialized():
        assert dist.group.WORLD is not None
        has_cards = backends_of(dist.group.WORLD).get("cuda", "gloo") != "gloo"
    return _own_card() if has_cards else torch.device("cpu")
