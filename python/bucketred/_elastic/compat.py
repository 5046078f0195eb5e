"""The private torch names that a generation's communicators need. Run without NCCL only."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from bucketred import _compat, _environment
from bucketred._communicators import Site

_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


def gloo(store: dist.Store, site: Site) -> Any:
    """Only its options can overrule TORCH_GLOO_LAZY_INIT, which a replacement has set."""
    kind: Any = dist.ProcessGroupGloo
    names = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [kind.create_device(interface=name, lazy_init=False) for name in names]
    options = kind._Options()
    options._devices = devices or [kind.create_default_device(lazy_init=False)]
    options._timeout = site.timeout
    return kind(store, site.rank, len(site.ranks), options)


def nccl(store: Any, name: str, site: Site) -> Any:
    """NCCL can be aborted at any moment only if none of its calls blocks.

    At an error, the watchdog ends the process under torchrun's setting. Under any other it still
    has the default group's monitor do so, minutes later. With blocking waits there is no watchdog.
    """
    kind: Any = dist.ProcessGroupNCCL
    options = _compat.nccl_options(name, site.ranks, site.timeout, site.high_priority)
    options.config.blocking = 0
    own = store.clone()  # NCCL waits in it.
    own.set_timeout(site.timeout)
    with _environment.variables(_NO_WATCHDOG):
        return kind(dist.PrefixStore(name, own), site.rank, len(site.ranks), options)


def warm_up(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL connects in its first collective."""
    with torch.cuda.device(device):
        group.allreduce([torch.zeros(1, device=device)]).wait()


def group_of(site: Site, name: str, gloo: Any = None, nccl: Any = None) -> dist.ProcessGroup:
    kinds = dist.ProcessGroup.BackendType
    backends = {} if gloo is None else {"cpu": (kinds.GLOO, gloo)}
    backends["cuda"] = (kinds.GLOO, gloo) if nccl is None else (kinds.NCCL, nccl)
    return _compat.group_around(backends, site.store, name, site.rank, len(site.ranks))


def register(group: dist.ProcessGroup, site: Site) -> None:
    """Torch's functions look a group up in these tables. Only `new_group` would enter it, and that
    needs the ranks outside it too."""
    on_cuda = "nccl" if site.backends.get("cuda") == "nccl" else "gloo"
    world: Any = c10d._world
    world.pg_map[group] = (dist.Backend(on_cuda), site.store)
    world.pg_names[group] = group.group_name
    world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(site.ranks)}
    world.pg_backend_config[group] = f"cpu:gloo,cuda:{on_cuda}"


def unregister(group: dist.ProcessGroup) -> None:
    world: Any = c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
        table.pop(group, None)
