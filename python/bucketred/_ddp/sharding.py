"""`shard`, and the checks of its arguments."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, overload

import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from bucketred import _compat
from bucketred._comm import shared_memory
from bucketred._comm.agreement import agree
from bucketred._ddp import arguments
from bucketred._ddp.wrapper import DDP
from bucketred._elastic.rule import refusal_of_shards
from bucketred._errors import Error
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.inner_shards import find_shards
from bucketred._reducer.tensors import first_device
from bucketred._shard import casting, local_optimizer
from bucketred._shard.casting import Casts
from bucketred._shard.layout import Region
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred._shard.traits import Traits, traits_of
from bucketred._shard.unshard.partitioner import Partitioner, Stage3Options, device_for

_CALL = "bucketred.shard(...)"
_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Smaller ones are slower over Gloo. Larger ones are no faster, and take more memory.
_CPU_CAP_MB = 8

Optimizers = optim.Optimizer | Sequence[optim.Optimizer]


@dataclass(frozen=True)
class Request:
    """The arguments of `shard` that are not `DDP`'s."""

    stage: int
    casts: Casts
    stage3: Stage3Options
    offloads_optimizer: bool = False
    loss_scale: float = 1.0
    is_elementwise: bool = False
    is_per_tensor: bool = False


@overload
def shard(
    module: nn.Module, optimizer: Optimizers, stage: int = 1, **options: Any
) -> tuple[DDP, ShardedOptimizer]: ...
@overload
def shard(
    module: nn.Module, optimizer: None = None, stage: int = 1, **options: Any
) -> tuple[DDP, None]: ...
def shard(
    module: nn.Module,
    optimizer: Optimizers | None = None,
    stage: int = 1,
    *,
    dtype: torch.dtype | None = None,
    offload_optimizer: bool = False,
    initial_loss_scale: float = 2.0**15,
    elementwise: bool = False,
    per_tensor: bool = False,
    units: Any = None,
    keep_whole: Any = None,
    offload_parameters: bool = False,
    device: torch.device | str | int | None = None,
    **options: Any,
) -> tuple[DDP, ShardedOptimizer | None]:
    """Wraps the module as `DDP` does, and divides the optimizer's work and memory among the ranks.

    It is collective. Use the two results in place of the two arguments. See docs/sharding.md.

    Args:
        optimizer: One, or a list of them over different parameters. May be None at stage 3.
        stage: 1 shards the optimizer's state. 2 also keeps only a shard of the gradients while they
            accumulate, and so reduces in every backward. 3 also shards the parameters.
        dtype: Casts the floating parameters. The fp32 masters start from the values before that.
        offload_optimizer: Keeps the masters and the optimizer's state in host memory.
        initial_loss_scale: Where `optimizer.scale_loss` starts, for fp16.
        elementwise: Vouches that an unknown optimizer updates each element on its own.
        per_tensor: Vouches that its update of a tensor depends on that tensor alone.
        units: At stage 3, the submodules, or their classes, that are gathered in one piece each.
        keep_whole: At stage 3, the parameters, submodules or classes that are not sharded.
        offload_parameters: At stage 3, keeps the weights' slices in host memory, and the optimizer.
        device: At stage 3, where the model is to run, if it is not there yet.
        options: Those of `DDP`.
    """
    stage3 = Stage3Options(units, keep_whole, bool(offload_parameters), device)
    vouched = bool(elementwise), bool(per_tensor)
    asked = Request(stage, Casts(dtype), stage3, offload_optimizer, initial_loss_scale, *vouched)
    model = DDP.__new__(DDP)
    return model, shard_into(model, module, optimizer, asked, options)


shard.__module__ = "bucketred"


def shard_into(
    model: DDP,
    module: nn.Module,
    optimizer: Optimizers | None,
    asked: Request,
    options: dict[str, Any],
) -> ShardedOptimizer | None:
    """Constructs `model`, which has only been allocated."""
    stage, casts, stage3 = asked.stage, asked.casts, asked.stage3
    group = arguments.resolve_group(options.get("process_group"), options.get("device_mesh"))
    place, partitioner = first_device(module), None
    originals, traits = _as_list(optimizer), []
    if stage == 3 and isinstance(module, nn.Module):
        with contextlib.suppress(TypeError, ValueError):  # It is raised below, on all ranks.
            place = device_for(module, group, stage3.device, options.get("device_ids"))
    reducer_group = ReducerGroup.of(group, place, stall_seconds=options.get("stall_seconds"))
    try:
        _check_values(stage, casts.dtype, asked.loss_scale, options)
        _check_module(module)
        if optimizer is not None or stage < 3:
            traits = check_optimizer(optimizer, module, asked.is_elementwise, asked.is_per_tensor)
        if stage < 3:
            for name, value in vars(stage3).items():
                if value is not None and value is not False:
                    raise ValueError(f"{name} is for stage 3. Pass stage=3, or leave it out.")
        else:
            place = device_for(module, group, stage3.device, options.get("device_ids"))
        if place.type == "cpu" and options.get("bucket_cap_mb") is None:
            options["bucket_cap_mb"] = _CPU_CAP_MB
        if stage == 3:
            sizes = options.get("bucket_cap_mb"), options.get("bucket_cap_mb_list")
            cap = arguments.bucket_caps(*sizes, place)[-1]
            partitioner = Partitioner(module, stage3, cap, casts, place)
    except (Error, TypeError, ValueError) as error:
        agree(reducer_group.native, _CALL, problem=error)
    settings = {
        "stage": stage,
        "dtype": str(casts.dtype),
        "initial_loss_scale": float(asked.loss_scale),
        "The optimizer's class": "+".join(type(each).__name__ for each in originals),
        "per_tensor": any(each.is_vouched and each.is_whole for each in traits),
        "offload_parameters": stage3.offload_parameters,
    }
    agree(reducer_group.native, _CALL, same=settings)

    sharded = None
    rounded = [p for p in module.parameters() if p.requires_grad and casts.type_for(p) != p.dtype]
    vars(model)["_stage"] = stage
    with torch.inference_mode(False):
        if partitioner:
            partitioner.compare(reducer_group)
        try:
            if partitioner:
                partitioner.swap_tensors()
            DDP.__init__(model, module, **options)
            reducer = model._reducer
            if partitioner:
                partitioner.open(reducer, shared_memory.resolve(model._transport))
            if optimizer is not None:
                offloads = asked.offloads_optimizer or stage3.offload_parameters
                scale = float(asked.loss_scale)
                sharded = ShardedOptimizer(originals, traits, reducer, offloads, scale)
        except BaseException:
            if partitioner:  # It leaves the module as it was.
                if "_reducer" in vars(model):
                    model._reducer.close()
                partitioner.undo()
            raise
        owned = sharded._table.owned if sharded else {}
        if sharded and casts.dtype is not None:  # Their masters start from the values before it.
            sharded._give_homes([owned[p] for p in rounded if p in owned], _CALL, settles=False)
        if partitioner:
            partitioner.fill(reducer, bool(options.get("init_sync", True)), owned)
    if casts.dtype is not None:
        casting.cast_module(module, owned, casts)
        reducer.assemble()  # The ranks agree on the new types.
        if sharded:
            sharded._refresh()
    return sharded


def _check_values(stage: Any, dtype: Any, loss_scale: Any, options: dict[str, Any]) -> None:
    if type(stage) is not int or stage not in (1, 2, 3):
        raise ValueError(
            f"stage is {stage!r}. Pass 1, 2 or 3, or use bucketred.DDP to shard nothing."
        )
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}. Pass one of {', '.join(map(str, _DTYPES))}.")
    if not (isinstance(loss_scale, Real) and 0 < float(loss_scale) < math.inf):
        raise ValueError(f"initial_loss_scale is {loss_scale!r}. Pass a positive number.")
    if options.get("min_ranks") is not None:
        raise refusal_of_shards("bucketred.shard")
    if unknown := sorted(options.keys() - inspect.signature(DDP).parameters.keys()):
        raise TypeError(
            f"bucketred.shard has no argument {unknown[0]!r}. It takes its own, and those of "
            "bucketred.DDP."
        )


def _check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"bucketred.shard takes a torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(_compat.uncompiled(module), DistributedDataParallel):
        raise Error(
            "The module is wrapped already. Pass its .module: shard() does the wrapping, and takes "
            "over from the old wrapper. For two optimizers, pass a list of them."
        )
    for name, parameter in module.named_parameters():
        if is_lazy(parameter):
            raise Error(f"{name} has no shape yet. Run one forward before you shard the module.")
        if _compat.has_optimizer_in_backward(parameter):
            raise Error(
                f"{name} has an optimizer that steps in backward, on whole gradients. Leave that "
                "out, or use bucketred.DDP."
            )


def _as_list(optimizer: Any) -> list[Any]:
    return list(optimizer) if isinstance(optimizer, list | tuple) and optimizer else [optimizer]


def check_optimizer(
    optimizer: Any, module: nn.Module, is_elementwise: bool, is_per_tensor: bool = False
) -> list[Traits]:
    """Takes one, or a list. Returns how each is to be sharded."""
    originals, traits = _as_list(optimizer), []
    for each in originals:
        if not isinstance(each, optim.Optimizer):
            raise TypeError(
                f"optimizer is {each!r}. Pass a torch.optim.Optimizer that was made from the "
                "module's parameters, or a list of them. Only stage 3 can do without."
            )
        if isinstance(each, ShardedOptimizer):
            raise Error("This optimizer has been sharded already. Make a new one.")
        local_optimizer.check_unclaimed(each)
        traits.append(traits_of(each, is_elementwise, is_per_tensor))

    ignored = _compat.ignored_names(_compat.marked_as_ignored(module))
    apart = ignored | {each.name for each in find_shards(module, ignored)}
    names = {parameter: name for name, parameter in module.named_parameters()}
    _check_apart({p: name for p, name in names.items() if p.requires_grad and name not in apart})
    owners: dict[nn.Parameter, int] = {}
    for number, each in enumerate(originals):
        _check_groups(each, traits[number], names, apart)
        for parameter in (p for group in each.param_groups for p in group["params"]):
            if owners.setdefault(parameter, number) != number:
                raise ValueError(
                    f"{names[parameter]} is in optimizers {owners[parameter]} and {number} of the "
                    "list. Give each parameter to one."
                )
    return traits


def _check_groups(
    optimizer: optim.Optimizer, traits: Traits, names: dict[nn.Parameter, str], apart: set[str]
) -> None:
    for number, group in enumerate(optimizer.param_groups):
        if len(set(group["params"])) < len(group["params"]):
            raise ValueError(f"Group {number} has a parameter twice. List each one once.")
        for parameter in group["params"]:
            if parameter not in names:
                raise ValueError(
                    f"Group {number} has a parameter of shape {list(parameter.shape)} that is not "
                    "in the module. Register it there, or give it an optimizer of its own."
                )
            if names[parameter] in apart or _compat.is_flattened(parameter):
                raise Error(
                    f"{names[parameter]} is not the same on all ranks: it is sharded already, or "
                    "marked as ignored. Give it an ordinary optimizer of its own."
                )
            state = optimizer.state.get(parameter, {})
            if any(getattr(value, "is_meta", False) for value in state.values()):
                raise Error(
                    f"The optimizer's state for {names[parameter]} is on the meta device. Call "
                    "optimizer.state.clear(), and each rank will make its own slices."
                )
            try:
                for key, value in () if traits.is_whole else state.items():
                    Region().cut(key, value, parameter.shape)
            except ValueError as error:
                raise Error(
                    f"The optimizer's state for {names[parameter]} cannot be sliced: {error}. Make "
                    "a new optimizer, or pass per_tensor=True if it needs whole tensors."
                ) from None


def _check_apart(names: dict[nn.Parameter, str]) -> None:
    """Each parameter is cut in its own way, so two in one memory would overwrite each other."""
    dense = (p for p in names if type(p.data) is torch.Tensor and p.layout == torch.strided)
    spans = sorted(
        (str(p.device), p.data_ptr(), p.nbytes if p.is_contiguous() else 1, names[p])
        for p in dense
        if p.numel() and not p.is_meta
    )
    for (device, start, size, name), following in itertools.pairwise(spans):
        if following[0] == device and following[1] < start + size:
            raise Error(
                f"{name} and {following[3]} are two parameters in the same memory. Tie the "
                "Parameter itself, as in a.weight = b.weight, and not its .data."
            )
