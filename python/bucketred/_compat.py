"""Every use of a private torch name from Python, each with its reason. Checked on 2.11 to 2.14."""

import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

F = TypeVar("F", bound=Callable[..., Any])

# Modules

# The dicts in which a module keeps its parts. The public iterators are too slow for every step,
# and wrappers such as FSDP override them.
MODULE_DICTS = ("_parameters", "_buffers", "_modules")


def own_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Only `state_dict` shows this in public, and FSDP makes that a collective."""
    return buffer not in module._non_persistent_buffers_set


def holder_of(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """A module with these parameters. `register_parameter` refuses names with dots."""
    holder = nn.Module()
    holder._parameters.update(parameters)
    return holder


def ignored_names(module: nn.Module) -> set[str]:
    """What torch's `_set_params_and_buffers_to_ignore_for_model` has marked."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def steps_in_backward(module: nn.Module) -> bool:
    """The mark of torch's `_apply_optimizer_in_backward`, which expects DDP to run the step."""
    return any(hasattr(parameter, "_in_backward_optimizers") for parameter in module.parameters())


# The wrapper


def not_compiled(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler along with this package."""
    return cast(F, torch._disable_dynamo(function))


def run_module(wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> Any:
    """Calls the module as torch's wrapper does, which tells the compiler to split at buckets."""
    return wrapper._run_ddp_forward(*args, **kwargs)


def init_without_reducer(wrapper: DistributedDataParallel) -> None:
    """Initialises the base classes of torch's wrapper, and what `run_module` reads."""
    nn.Module.__init__(wrapper)
    dist.algorithms.join.Joinable.__init__(wrapper)
    wrapper._use_python_reducer = False


def move_inputs(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """Torch's own rules for moving nested inputs, which users rely on."""
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, True)
    return (moved_args[0], moved_kwargs[0]) if moved_args else ((), {})


def device_index(device: int | str | torch.device) -> int:
    return int(torch._utils._get_device_index(device, optional=True))


def is_in_backward(error: BaseException) -> bool:
    """Whether the error came out of autograd's engine, whose one entry point has this name."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_name != "_engine_run_backward":
        frame = frame.tb_next
    return frame is not None


# Process groups. The public way to make one, `new_group`, needs the ranks outside it to take part,
# or names it by a count that differs between ranks.


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return cast(dist.Store, c10d._get_process_group_store(group))


def _options(group: dist.ProcessGroup) -> Iterator[Any]:
    for device in group._device_types:
        if options := getattr(group._get_backend(device), "options", None):
            yield options


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    timeouts = (options._timeout for options in _options(group))
    return max(timeouts, default=dist.default_pg_timeout)


def has_high_priority(group: dist.ProcessGroup) -> bool:
    return any(getattr(options, "is_high_priority_stream", False) for options in _options(group))


def can_construct(backend: str) -> bool:
    return backend in ("gloo", "nccl") or backend.upper() in dist.Backend._plugins


def construct_group(
    backend: str,
    device_type: str,
    store: dist.Store,
    name: str,
    ranks: list[int],
    timeout: timedelta,
    high_priority: bool = False,
) -> dist.ProcessGroup:
    """A process group of these global ranks, for one type of device, that torch does not list."""
    rank, size = ranks.index(dist.get_rank()), len(ranks)
    store = dist.PrefixStore(name, store)
    kinds = dist.ProcessGroup.BackendType
    made: Any
    if backend == "gloo":
        made, kind = dist.ProcessGroupGloo(store, rank, size, timeout), kinds.GLOO
    elif backend == "nccl":
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout, options.is_high_priority_stream = timeout, high_priority
        options.global_ranks_in_group, options.group_name = ranks, name
        made, kind = dist.ProcessGroupNCCL(store, rank, size, options), kinds.NCCL
    else:
        plugin, kind = dist.Backend._plugins[backend.upper()], kinds.CUSTOM
        if plugin.extended_api:
            options = c10d._DistributedBackendOptions()
            options.store, options.group_rank, options.group_size = store, rank, size
            options.timeout, options.group_id, options.global_ranks_in_group = timeout, name, ranks
            made = plugin.creator_fn(options, None)
        else:
            made = plugin.creator_fn(store, rank, size, timeout)
        if isinstance(made, dist.ProcessGroup):
            return made
    group = dist.ProcessGroup(store, rank, size)
    group._register_backend(torch.device(device_type), kind, made)
    group._set_default_backend(kind)
    group._set_group_name(cast(Any, name))
    return group


def listed_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def collectives_launched(group: dist.ProcessGroup, device_type: str) -> int:
    """The back end's sequence number. A group written in Python is its own back end."""
    source: Any = group._get_backend(torch.device(device_type)) if group._device_types else group
    return int(source._get_sequence_number_for_group())


# Sharding wrappers. None has a public way to tell which parameters it manages, and over which
# ranks. If its package is not imported, the model has none of it.


def _is_a(value: object, package: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def is_dtensor(tensor: object) -> bool:
    return _is_a(tensor, "torch.distributed.tensor", "DTensor")


def flat_fsdp_place(module: Any) -> list[int] | None:
    """For a FairScale or torch FSDP wrapper, this rank's number in each group that it uses."""
    if _is_a(module, "fairscale.nn.data_parallel", "FullyShardedDataParallel"):
        return [module.rank]
    if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        between_nodes = getattr(module, "_inter_node_pg", None)
        return [module.rank, *([between_nodes.rank()] if between_nodes else [])]
    return None


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether such a wrapper manages the parameter."""
    return hasattr(parameter, "_is_sharded") or getattr(parameter, "_fsdp_flattened", False)


def fsdp2_parameters(module: Any) -> list[tuple[torch.Tensor, list[torch.Tensor]]] | None:
    """For an FSDP2 unit, each parameter's shard, and all the forms that stand in the module."""
    if not _is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        return None
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    forms = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
    return [
        (each.sharded_param, [getattr(each, form) for form in forms if hasattr(each, form)])
        for group in groups
        if group is not None
        for each in group.fsdp_params
    ]
