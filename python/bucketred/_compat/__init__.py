"""The one place for private names of other packages, each with its reason.

This file has those of torch that every wrapper needs, and the others each serve one feature. None
imports another part of bucketred. Checked on torch 2.11 to 2.16.
"""

import contextlib
import dataclasses
import gc
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms import join
from torch.distributed.utils import _cast_forward_inputs
from torch.nn.parallel import DistributedDataParallel

from bucketred._compat import environment

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Modules

# The dicts in which a module keeps its parts. The public iterators are too slow for every step,
# and wrappers such as FSDP override them.
MODULE_DICTS = ("_parameters", "_buffers", "_modules")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def is_localized(tensor: torch.Tensor) -> bool:
    """Stock DDP's recipe for tensor parallelism makes each DTensor's slice a plain parameter."""
    return hasattr(tensor, "_st_info")


def displaced_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """At the first forward, stock's recipe for tensor parallelism unregisters the slices, and
    leaves DTensors made of them."""
    if "torch.distributed.tensor.parallel.ddp" not in sys.modules:
        return {}
    found = {}
    for key, value in vars(module).items():
        if is_dtensor(value) and value.grad_fn is not None:
            leaf: Any = getattr(value.grad_fn.next_functions[0][0], "variable", None)
            if is_localized(leaf):
                found[key] = leaf
    return found


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Only `state_dict` shows this in public, and FSDP makes that a collective."""
    return buffer not in module._non_persistent_buffers_set


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given."""
    is_compiled = _is_a(module, "torch._dynamo", "OptimizedModule")
    return cast(nn.Module, module._orig_mod) if is_compiled else module


def marked_as_ignored(module: nn.Module) -> set[str]:
    """What torch's `_set_params_and_buffers_to_ignore_for_model` has marked."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ignored_names(marked: Iterable[str]) -> set[str]:
    """Torch spells a parameter of the root module with a leading dot."""
    return {name.removeprefix(".") for name in marked}


def unignored(named: Iterable[tuple[str, T]], wrapper: DistributedDataParallel) -> dict[str, T]:
    ignored = ignored_names(wrapper.parameters_to_ignore)
    return {name: tensor for name, tensor in named if name not in ignored}


def has_optimizer_in_backward(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def take_over_optimizers_in_backward(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Those that torch's `_apply_optimizer_in_backward` has marked, which expect DDP to step them.

    It has also hooked them, to step on the local gradient when there is no DDP.
    """
    marked = list(filter(has_optimizer_in_backward, parameters))
    applier = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    for parameter in marked if applier else []:
        for hook in vars(applier)["param_to_optim_hook_handle_map"].get(parameter, []):
            hook.remove()
    return marked


def step_in_backward(parameter: Any) -> None:
    for optimizer in parameter._in_backward_optimizers:
        optimizer.step()


# The wrapper


def not_compiled(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler along with this package."""
    return cast(F, torch._disable_dynamo(function))


def own_frame_not_compiled(function: F) -> F:
    """Like `not_compiled`, but what the function calls is compiled."""
    return cast(F, torch._disable_dynamo(function, recursive=False))


def _inert_attributes() -> dict[str, Any]:
    """What the inherited methods read, set so that they keep out of stock's reducer."""
    return {
        "_use_python_reducer": False,
        "_accum_grad_hooks": [],
        "_delay_all_reduce_params": [],
        "_delay_all_reduce_all_params": False,
        "_delay_grad_buffer": None,
        "_delay_grad_views": [],
        "_lazy_init_ran": True,
        "_static_graph_delay_allreduce_enqueued": True,
        "_has_rebuilt_buckets": True,  # ZeRO's hooks wait for the buckets to hold still.
    }


def init_without_reducer(wrapper: DistributedDataParallel) -> None:
    """Initialises the base classes of torch's wrapper, and what no argument decides."""
    nn.Module.__init__(wrapper)
    join.Joinable.__init__(wrapper)
    vars(wrapper).update(
        _inert_attributes(),
        _comm_hooks=[],
        _ddp_sink_clone=True,
        require_backward_grad_sync=True,
        require_forward_param_sync=True,
        broadcast_bucket_size=250 << 20,
        use_side_stream_for_tensor_copies=os.environ.get("PYTORCH_DDP_USE_SIDE_STREAM", "1") == "1",
    )


def objection_to(process_group: Any, device_mesh: Any) -> str:
    """Programs match torch's error for these arguments, which it raises before it does anything."""
    try:
        DistributedDataParallel(nn.Module(), process_group=process_group, device_mesh=device_mesh)
    except RuntimeError as error:
        return f"In torch's words: {error}"
    return ""


def deprecates_broadcast_buffers() -> bool:
    return "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters


def logger_of(wrapper: DistributedDataParallel) -> Any:
    return wrapper.logger


def comm_hooks_of(wrapper: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """Pairs of hook and state. A stock wrapper that delays all parameters has no list."""
    return getattr(wrapper, "_comm_hooks", [])


def check_comm_hook(wrapper: DistributedDataParallel, hook: Any) -> None:
    """Torch's checks, less its demands that bf16 have NCCL, and that a hook be a function."""
    if not str(getattr(hook, "__name__", "")).startswith("bf16_compress"):
        with contextlib.suppress(KeyError, AttributeError):
            wrapper._check_comm_hook(hook)


def move_inputs(wrapper: DistributedDataParallel, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Torch's own rules for moving nested inputs, which users rely on."""
    assert wrapper.device_ids
    moved_args, moved_kwargs = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
    return (moved_args[0], moved_kwargs[0]) if moved_args else ((), {})


def cast_inputs(dtype: torch.dtype, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Torch's own rules for casting nested inputs."""
    return _cast_forward_inputs(dtype, *args, **kwargs)


def device_index(device: int | str | torch.device) -> int:
    return int(torch._utils._get_device_index(device, optional=True))


# Taking over from a stock wrapper

# Stock registers these itself, for `mixed_precision` and for optimizers in backward.
_INTERNAL_COMM_HOOKS = ("_reducer_allreduce_and_upcast_hook", "apply_optim_in_backward_hook")
_REDUCERS_OWN = (
    *("reducer", "logger", "broadcast_buffers", "_mp_stream", "_submodule_to_event"),
    *("_module_parameters", "modules_buffers", "named_module_buffers"),
)


def wrap_stock_broadcast(wrap: Callable[[Any], Any]) -> None:
    """Wraps the function by which stock DDP gives all ranks one rank's parameters and buffers."""
    names = vars(sys.modules["torch.nn.parallel.distributed"])
    names["_sync_module_states"] = wrap(names["_sync_module_states"])


def without_reducer(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a stock wrapper, less all that belongs to its reducer."""
    kept = {key: value for key, value in attributes.items() if key not in _REDUCERS_OWN}
    kept.setdefault("forward_sync_buffers", attributes.get("broadcast_buffers", True))
    kept["_comm_hooks"] = [
        (hook, state)
        for hook, state in attributes.get("_comm_hooks", [])
        if getattr(hook, "__name__", "") not in _INTERNAL_COMM_HOOKS
    ]
    # It lists delayed parameters as ignored, and reduces them apart.
    module, delayed = attributes["_modules"]["module"], attributes["_delay_all_reduce_params"]
    kept["parameters_to_ignore"] = not_delayed(attributes["parameters_to_ignore"], module, delayed)
    return kept | _inert_attributes()


def not_delayed(marked: set[str], module: nn.Module, delayed: Iterable[nn.Parameter]) -> set[str]:
    ids = set(map(id, delayed))
    names = {name for name, p in module.named_parameters(remove_duplicate=False) if id(p) in ids}
    return {name for name in marked if name.removeprefix(".") not in names}


def delays_outside_its_module(stock: DistributedDataParallel) -> bool:
    """Whether a delayed parameter, or the one whose hook reduces them, is not the module's."""
    delayed, own = stock._delay_all_reduce_params, set(stock.module.parameters())
    hooks = (hook for parameter in own for hook in (parameter._backward_hooks or {}).values())
    has_trigger = any(getattr(hook, "__self__", None) is stock for hook in hooks)
    return bool(delayed) and not (has_trigger and own.issuperset(delayed))


def has_join_context(stock: DistributedDataParallel) -> bool:
    """The wrapper notes that a `Join` was made for it, and not that it has gone."""
    kind = vars(sys.modules["torch.nn.parallel.distributed"])["_DDPJoinHook"]
    objects = gc.get_objects() if stock._join_config.enable else []
    return any(type(each) is kind and each.ddp is stock for each in objects)


def awaits_finalization(stock: DistributedDataParallel) -> bool:
    """Stock's reducer shows this only by refusing to leave the manual mode."""
    if not getattr(stock, "_require_manual_backward_finalization", False):
        return False
    try:
        cast(Any, stock).require_manual_backward_finalization = False
    except RuntimeError:
        return True
    cast(Any, stock).require_manual_backward_finalization = True
    return False


def zero_knows_the_buckets(stock: DistributedDataParallel) -> bool:
    """`hook_with_zero_step` and its kin hold their optimizer, which notes each bucket once."""
    hooks = [hook for hook, _ in comm_hooks_of(stock)]
    zeros = [hook for hook in hooks if getattr(hook, "__module__", "").endswith(".ddp_zero_hook")]
    held = (inspect.getclosurevars(hook).nonlocals["zero"] for hook in zeros)
    return any(optimizer._overlap_info.params_per_bucket for optimizer in held)


def builtin_comm_hook_of(stock: DistributedDataParallel) -> str | None:
    """Only stock's log knows of a hook that was registered in C++."""
    name = stock._get_ddp_logging_data().get("comm_hook", "") if stock.logger else ""
    return name if name.startswith("BuiltinCommHookType") else None


def leave_low_precision(stock: DistributedDataParallel) -> None:
    """After a forward with no backward, `mixed_precision` leaves its casts in the parameters."""
    parameter: Any
    for parameter in stock.module.parameters():
        if hasattr(parameter, "_fp_param"):
            parameter.data = parameter._fp_param


def retire_reducer(stock: DistributedDataParallel) -> None:
    if "reducer" in vars(stock):  # There is none if all parameters are delayed.
        stock._remove_autograd_hooks()
    for hook in vars(stock).get("_accum_grad_hooks", []):
        hook.remove()
    remove_stock_hooks(stock.module, stock)


def remove_stock_hooks(module: nn.Module, stock: DistributedDataParallel) -> None:
    """Stock registers its own methods as hooks of modules and parameters, and keeps no handles."""
    tables = [each._forward_pre_hooks for each in module.modules()]
    tables += [parameter._backward_hooks or {} for parameter in module.parameters()]
    for table in tables:
        for key, hook in list(table.items()):
            is_stocks = getattr(hook, "__module__", "") == DistributedDataParallel.__module__
            if is_stocks and getattr(hook, "__self__", None) is stock:
                del table[key]
    for parameter in module.parameters():
        for name in ("_mp_param", "_fp_param"):
            vars(parameter).pop(name, None)
        if held := vars(parameter).pop("_ddp_mp_hook_state", None):
            held[1].remove()


# Join. Its hooks are given neither their context nor its settings.


def _callers(function: str) -> Iterator[Any]:
    """The `self` of each running method of this name, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == function)


def join_under_construction() -> join.Join | None:
    return next((each for each in _callers("__init__") if isinstance(each, join.Join)), None)


def join_hooks_of(context: join.Join) -> list[join.JoinHook]:
    return context._join_hooks


def join_config(wrapper: DistributedDataParallel) -> Any:
    return wrapper._join_config


def outside_join() -> dict[str, Any]:
    return {"_join_config": join._JoinConfig.construct_disabled_join_config()}


def note_authoritative_rank(wrapper: DistributedDataParallel, rank: int) -> None:
    wrapper._authoritative_rank = rank


def is_zero_join_hook(hook: join.JoinHook) -> bool:
    return _is_a(hook, "torch.distributed.optim.zero_redundancy_optimizer", "_ZeROJoinHook")


def has_joined() -> bool:
    """A rank that is out of inputs serves the others from the context's exit."""
    return any(isinstance(each, join.Join) for each in _callers("__exit__"))


def has_joined_and_is_uncounted() -> bool:
    """Whether a stock wrapper is giving zeros, under `divide_by_initial_world_size=False`.

    It tells its comm hook nothing of this.
    """
    if is_backward_running():
        return False
    shadowing = _callers("_match_all_reduce_for_bwd_pass")
    return any(not stock._divide_by_initial_world_size for stock in shadowing)


# Autograd


def is_backward_running() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_backward() -> int | None:
    """The id of the backward that this thread is in, which no other backward has."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def version_of(tensor: torch.Tensor) -> int:
    """A counter that each change in place advances."""
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return 0


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """What a subclass without memory of its own, such as a quantized weight, is made of."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for each in inner if isinstance(each, torch.Tensor)]


def nodes_of(tensor: torch.Tensor) -> list[Any]:
    """Changing a view in place takes its node out of the graph, but not that of its base."""
    tensors = [tensor] if tensor._base is None else [tensor, tensor._base]
    return [each.grad_fn for each in tensors if each.grad_fn is not None]


def differentiate_at_once(tensor: torch.Tensor) -> torch.Tensor:
    """The engine runs the newest node first, so one made before a forward would run last."""
    if tensor.grad_fn is not None:
        cast(Any, tensor.grad_fn)._set_sequence_nr(2**64 - 2)
    return tensor


def at_end_of_backward(action: Callable[[], None]) -> None:
    """Runs the action also if the backward fails, when the engine drops its callbacks uncalled."""

    def callback() -> None:
        once()

    once = weakref.finalize(callback, action)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward(error: BaseException) -> bool:
    """Whether the error came out of autograd's engine, whose one entry point has this name."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_engine_run_backward" for frame, _ in frames)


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


def ranks_of(group: dist.ProcessGroup) -> list[int]:
    """`reconfigure()` numbers a group's ranks anew, and leaves torch's table of them as it was."""
    listed = dist.get_process_group_ranks(group)
    return listed if len(listed) == group.size() else list(range(group.size()))


def configuration_of(group: dist.ProcessGroup) -> str | None:
    """What changes at each `reconfigure()`, or None for a group that was not made for that."""
    can_change = any(getattr(options, "enable_reconfigure", False) for options in _options(group))
    return str(cast(Any, group).get_reconfigure_handle()) if can_change else None


def has_high_priority(group: dist.ProcessGroup) -> bool:
    return any(getattr(options, "is_high_priority_stream", False) for options in _options(group))


# Torch's own. From 2.15 "nccl" means "nccl2", and before that "nccl-legacy".
NCCL_BACKENDS = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")

# At an error, NCCL's watchdog ends the process under torchrun's setting. Under any other it may
# still have the default group's monitor do so, minutes later. With blocking waits there is none.
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


def nccl_waits_block() -> bool:
    """Whether the user has asked NCCL for blocking waits."""
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    return value.lower() in ("1", "y", "yes", "t", "true")


def backend_plugin(backend: str) -> Any:
    """Its registered creator, or None. Torch's own back ends have one from 2.14, on demand."""
    if register := getattr(dist.Backend, "_ensure_backend_registered", None):
        register(backend)
    return dist.Backend._plugins.get(backend.upper())


def can_construct(backend: str) -> bool:
    """MPI's creator needs the ranks outside the group too."""
    return backend in ("gloo", "nccl") or (backend != "mpi" and bool(backend_plugin(backend)))


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    store: dist.Store  # The group's. Each back end has its own.
    name: str
    ranks: list[int]  # Global.
    rank: int  # This one's place among them.
    timeout: timedelta
    high_priority: bool
    card: torch.device | None  # NCCL's. Left to itself, torch guesses one from the rank.
    survives_loss: bool  # It can be aborted at any moment, and nothing of it ends the process.
    interface: str | None = None  # Gloo's, in place of GLOO_SOCKET_IFNAME.


def construct_group(
    spec: GroupSpec, backends: Mapping[str, str], stores: Mapping[str, dist.Store]
) -> dist.ProcessGroup:
    """A process group that torch does not list. Only Gloo connects here.

    Args:
        backends: Their names, by type of device. The first is the default.
        stores: By the name of the back end.
    """
    custom = dist.ProcessGroup.BackendType.CUSTOM
    kinds = {name: dist.Backend.backend_type_map.get(name, custom) for name in backends.values()}
    group = dist.ProcessGroup(spec.store, spec.rank, len(spec.ranks))
    if spec.card is not None and any(map(backend_plugin, set(backends.values()) - {"gloo"})):
        group.bound_device_id = spec.card
    made: dict[str, Any] = {}
    for device_type, backend in backends.items():
        if backend not in made:
            made[backend] = _construct_backend(spec, backend, stores[backend], group)
        if isinstance(made[backend], dist.ProcessGroup):  # It is written in Python.
            return cast(dist.ProcessGroup, made[backend])
        group._register_backend(torch.device(device_type), kinds[backend], made[backend])
    group._set_default_backend(next(iter(kinds.values())))
    group._set_group_name(cast(Any, spec.name))
    return group


def _construct_backend(
    spec: GroupSpec, backend: str, store: dist.Store, group: dist.ProcessGroup
) -> Any:
    rank, size, plugin = spec.rank, len(spec.ranks), backend_plugin(backend)
    is_torchs = plugin is None or plugin.creator_fn.__module__.startswith("torch.")
    if backend == "gloo" and (spec.survives_loss or (spec.interface and is_torchs)):
        return _eager_gloo(spec, store)
    if backend == "gloo" and plugin is None:
        return dist.ProcessGroupGloo(store, rank, size, spec.timeout)
    options = _nccl_options(spec) if backend in NCCL_BACKENDS else None
    with environment.variables(_NO_WATCHDOG) if spec.survives_loss else contextlib.nullcontext():
        if plugin is None:
            return dist.ProcessGroupNCCL(store, rank, size, cast(Any, options))
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, spec.timeout)
        common: Any = c10d._DistributedBackendOptions()
        common.store, common.group_rank, common.group_size = store, rank, size
        common.timeout, common.group_id = spec.timeout, spec.name
        common.global_ranks_in_group = spec.ranks
        newer = {"process_group": group, "group_desc": "bucketred", "enable_reconfigure": False}
        for name, value in newer.items():
            if hasattr(type(common), name):
                setattr(common, name, value)
        return plugin.creator_fn(common, options)


def _eager_gloo(spec: GroupSpec, store: dist.Store) -> Any:
    """Only its options can overrule TORCH_GLOO_LAZY_INIT, which a replacement has set, or name an
    interface, and its creator takes none."""
    kind: Any = dist.ProcessGroupGloo
    names = filter(None, (spec.interface or os.environ.get("GLOO_SOCKET_IFNAME", "")).split(","))
    devices = [kind.create_device(interface=name, lazy_init=False) for name in names]
    options = kind._Options()
    options._devices = devices or [kind.create_default_device(lazy_init=False)]
    options._timeout = spec.timeout
    return kind(store, spec.rank, len(spec.ranks), options)


def _nccl_options(spec: GroupSpec) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout, options.is_high_priority_stream = spec.timeout, spec.high_priority
    options.global_ranks_in_group, options.group_name = spec.ranks, spec.name
    if hasattr(options, "lazy_init"):  # Without it, 2.15 waits for all ranks in its constructor.
        options.lazy_init = True
    if spec.survives_loss:  # NCCL can be aborted at any moment only if none of its calls blocks.
        options.config.blocking = 0
    return options


def listed_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def open_batch_on(group_name: str) -> object:
    """Inside `batch_isend_irecv` on that group, an object that no other batch has. Else None."""
    batches = list(c10d._world.pg_coalesce_state.items())
    return next((batch for group, batch in batches if group.group_name == group_name), None)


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


def flat_fsdp_coordinate(module: Any) -> list[int] | None:
    """For a FairScale or torch FSDP wrapper, this rank's number in each group that it uses."""
    if _is_a(module, "fairscale.nn.data_parallel", "FullyShardedDataParallel"):
        return [module.rank]
    if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        between_nodes = getattr(module, "_inter_node_pg", None)
        return [module.rank, *([between_nodes.rank()] if between_nodes else [])]
    return None


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether a FairScale or torch FSDP wrapper manages the parameter."""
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


# Benchmarks


foreach_copy = torch._foreach_copy_  # What the pack kernel is compared with.


def delay_stream(cycles: int) -> None:
    """Keeps the current CUDA stream busy, and touches no memory."""
    torch.cuda._sleep(cycles)


def flat_collectives() -> tuple[Callable[..., object], Callable[..., object]]:
    """Reduce-scatter and all-gather of flat tensors, whose older names torch has deprecated."""
    return (
        getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor),
    )


# Optimizers and pipelines

HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def has_compiled() -> bool:
    """Whether `torch.compile` has made a graph in this process. Importing it takes seconds."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0


def running_steps(of: object = None) -> list[FrameType]:
    """The frames of this thread's steps, of one optimizer or of all. Torch keeps no count, but it
    puts the same function around each class's step, to run its hooks."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code is HOOKED_STEP and (of is None or frame.f_locals.get("self") is of):
            frames.append(frame)
    return frames


def is_in_nested_step(of: object = None) -> bool:
    """For a step's hook: whether another step, of one optimizer or of any, has called this one.
    A subclass's step may call its base class's, and torch runs the hooks around both."""
    return len(running_steps(of)) > 1


def stages_in(scaler: Any) -> dict[int, Any]:
    """How far an enabled gradient scaler is with each optimizer. Only `update()` clears that, and
    it changes the scale too."""
    return getattr(scaler, "_per_optimizer_states", {})


def pipeline_stage_base(module: Any) -> Any:
    """The class whose methods run the backwards of every stage, and have no hooks."""
    return module._PipelineStageBase
