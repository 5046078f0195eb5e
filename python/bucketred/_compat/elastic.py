"""The private torch names that the group of members and a replacement need."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from bucketred import _compat
from bucketred._comm.communicators import Site

G = TypeVar("G", bound=dist.ProcessGroup)

_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")


def group_over(plain: Any, kind: type[G], site: Site, backends: Mapping[str, str]) -> G:
    """A group of a subclass with the same back ends. In older releases it cannot have a store."""
    construct: Any = kind
    group: Any
    try:
        group = construct(site.store, site.rank, len(site.ranks))
    except TypeError:
        group = construct(site.rank, len(site.ranks))
    group.bound_device_id = plain.bound_device_id
    for device_type, backend in backends.items():
        device = torch.device(device_type)
        group._register_backend(device, _compat.backend_kind(backend), plain._get_backend(device))
    group._set_default_backend(_compat.backend_kind(backends["cpu"]))
    group._set_group_name(plain.group_name)
    return cast(G, group)


@functools.cache
def keep_batches_whole(kind: type[Any]) -> None:
    """Older releases launch a `batch_isend_irecv` on a subclass one operation at a time, which
    deadlocks on NCCL. So its check of the operations moves them to that group's `plain`."""
    if "type" not in inspect.unwrap(dist.batch_isend_irecv).__code__.co_names:
        return  # It asks `isinstance`.
    check = c10d._check_p2p_op_list

    def check_and_move(operations: Any) -> None:
        check(operations)
        if isinstance(group := operations[0].group, kind):
            for operation in operations:
                operation.group = group.plain

    vars(c10d)["_check_p2p_op_list"] = check_and_move


def register(group: dist.ProcessGroup, site: Site) -> None:
    """Torch's functions look a group up in these tables. Only `new_group` would enter it, and that
    needs the ranks outside it too."""
    world: Any = c10d._world
    if group in world.pg_map or not dist.is_initialized():
        return
    on_cuda = site.backends.get("cuda", "gloo")
    world.pg_map[group] = (dist.Backend(on_cuda), site.store)
    world.pg_names[group] = group.group_name
    world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(site.ranks)}
    world.pg_backend_config[group] = f"cpu:gloo,cuda:{on_cuda}"
    world.pg_to_tag[group] = f"ptd:{group.group_name}"


def unregister(group: dist.ProcessGroup) -> None:
    for table in _TABLES:
        getattr(c10d._world, table).pop(group, None)


def connect_nccl_lazily() -> None:
    """From torch 2.15, `init_process_group` waits until all ranks have connected to NCCL. Those of
    a replacement did so long ago."""
    for name in _compat.NCCL_BACKENDS:
        if plugin := _compat.backend_plugin(name):
            lazy = plugin._replace(creator_fn=_lazily(plugin.creator_fn))
            dist.Backend._plugins[name.upper()] = lazy if plugin.extended_api else plugin


def _lazily(create: Any) -> Any:
    def create_lazily(common: Any, options: Any) -> Any:
        if options is None and dist.is_nccl_available():
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = common.timeout
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        return create(common, options)

    return create_lazily
