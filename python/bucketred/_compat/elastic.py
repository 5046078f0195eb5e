"""The private torch names that the group of members and a replacement need."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from bucketred import _compat

# What torch's C++ calls on a process group that is written in Python.
GETTERS_OF_A_GROUP: dict[str, Callable[[Any], object]] = {
    "getRank": lambda group: group.rank(),
    "getSize": lambda group: group.size(),
    # Stock DDP's logger would ask a group named "gloo" for a native back end.
    "getBackendName": lambda group: f"bucketred-{group.name()}",
    "getGroupName": lambda group: group.group_name,
}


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


def register(group: dist.ProcessGroup, ranks: list[int], store: dist.Store, on_cuda: str) -> None:
    """Torch's functions look a group up in these tables. Only `new_group` would enter it, and that
    needs the ranks outside it too."""
    world: Any = c10d._world
    if group in world.pg_map or not dist.is_initialized():
        return
    world.pg_map[group] = (dist.Backend(on_cuda), store)
    world.pg_names[group] = group.group_name
    world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
    world.pg_backend_config[group] = f"cpu:gloo,cuda:{on_cuda}"
    world.pg_to_tag[group] = f"ptd:{group.group_name}"


def unregister(group: dist.ProcessGroup) -> None:
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        getattr(c10d._world, table).pop(group, None)


def connect_nccl_lazily() -> None:
    """From torch 2.15, `init_process_group` waits until all ranks have connected to NCCL. Those of
    a replacement did so long ago."""
    for name in _compat.NCCL_BACKENDS:
        if plugin := _compat.backend_plugin(name):
            lazy = plugin._replace(creator_fn=functools.partial(_create_lazily, plugin.creator_fn))
            dist.Backend._plugins[name.upper()] = lazy if plugin.extended_api else plugin


def _create_lazily(create: Any, common: Any, options: Any) -> Any:
    if options is None and dist.is_nccl_available():
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = common.timeout
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return create(common, options)
