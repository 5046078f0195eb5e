"""Checks the arguments of `DDP`, and turns them into what the reducer needs."""

import functools
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _compat
from bucketred._errors import Error
from bucketred._monitor.options import resolve_stall_seconds
from bucketred._shard.unshard.sharded_param import is_sharded

_MIB = 1 << 20
_DEFAULT_CAP = 25 * _MIB
_LARGEST_CAP = 1 << 60
_FIELDS = ("param_dtype", "reduce_dtype", "buffer_dtype")  # Of `mixed_precision`.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def resolve_group(process_group: Any, device_mesh: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise Error(
            "bucketred needs a process group. Call torch.distributed.init_process_group() "
            "first, in a script that is started with torchrun."
        )
    if device_mesh is not None:
        if process_group is not None:
            objection = _compat.objection_to(process_group, device_mesh)
            raise Error(f"Pass either process_group or device_mesh, not both. {objection}")
        if device_mesh.ndim != 1:
            raise Error(
                f"device_mesh has {device_mesh.ndim} dimensions. Pass the data-parallel one alone, "
                f'such as mesh["dp"]. {_compat.objection_to(None, device_mesh)}'
            )
        process_group = device_mesh.get_group(0)
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, dist.ProcessGroup):
        raise Error(
            f"Rank {dist.get_rank()} is not a member of process_group, or that is not a group made "
            "by torch.distributed. Wrap the module on the group's members only."
        )
    return group


def check_parameters(module: nn.Module, ignored: set[str], stage: int) -> set[torch.device]:
    """Returns their devices."""
    ignored = _compat.ignored_names(ignored)
    parameters = {name: p for name, p in module.named_parameters() if name not in ignored}
    if not parameters:
        raise Error("The module has no parameters to reduce. Use it without bucketred.DDP.")
    for name, parameter in parameters.items():
        if parameter.is_meta:
            raise Error(
                f"{name} is on the meta device. Give it real values before wrapping, or call "
                "bucketred.shard() with stage=3."
            )
        is_subclass = type(parameter) is not nn.Parameter and not is_lazy(parameter)
        if stage < 3 and is_subclass and is_sharded(parameter):
            raise Error(
                f"{name} is sharded at stage 3. Shard it at that stage again, or wrap a "
                "copy.deepcopy() of the module, which is whole."
            )
    return {parameter.device for parameter in parameters.values()}


def check_device_ids(device_ids: Any, output_device: Any, devices: set[torch.device]) -> None:
    if device_ids is not None and (not isinstance(device_ids, Sequence) or len(device_ids) > 1):
        raise ValueError(
            f"device_ids is {device_ids!r}. Pass a list of this process's one device, or None."
        )
    is_on_one_accelerator = len(devices) == 1 and next(iter(devices)).type != "cpu"
    if (device_ids or output_device) and not is_on_one_accelerator:
        raise ValueError(
            "device_ids and output_device are for a module on one accelerator, and this one is on "
            f"{', '.join(sorted(map(str, devices)))}. Move the module first, or leave them out."
        )


def check_delay(module: nn.Module, named_parameters: Any, trigger: Any) -> list[nn.Parameter]:
    """Returns them. They are reduced like all others: the plan finds out when they are ready."""
    if (named_parameters is None) != (trigger is None):
        raise ValueError(
            "Pass delay_all_reduce_named_params and param_to_hook_all_reduce together, or neither."
        )
    own, named = set(module.parameters()), list(named_parameters or [])
    for name, parameter in named:
        if parameter not in own:
            raise ValueError(
                f"delay_all_reduce_named_params has {name}, which is not a parameter of the "
                "module. Wrap a module that contains it."
            )
    return [parameter for _, parameter in named]


def check_dtypes(dtype: object, mixed_precision: Any = None) -> None:
    allowed = (*_DTYPES, None)
    given = [getattr(mixed_precision, field, "") for field in _FIELDS]
    if mixed_precision is not None and any(each not in allowed for each in given):
        raise ValueError(
            f"mixed_precision is {mixed_precision!r}. Pass torch's _MixedPrecision, with a "
            f"floating type of 16 bits or more, or None, for each of {', '.join(_FIELDS)}."
        )
    if dtype not in allowed:
        names = ", ".join(map(str, _DTYPES))
        raise ValueError(f"reduce_dtype is {dtype!r}. Pass {names} or None.")
    if dtype and mixed_precision and mixed_precision.reduce_dtype not in (None, dtype):
        raise ValueError(
            f"reduce_dtype is {dtype}, and that of mixed_precision is "
            f"{mixed_precision.reduce_dtype}. Leave one of them out."
        )


def check_diagnostics(
    strict: Any, stall_seconds: Any, find_nonfinite: Any, every: Any, check_drift: Any
) -> dict[str, Any]:
    """Returns them by name, as the plain values that a pickled wrapper stores."""
    options = {"strict": strict, "find_nonfinite": find_nonfinite, "check_drift": check_drift}
    for name, value in options.items():
        if isinstance(value, Integral) and value in (0, 1):
            options[name] = bool(value)
        elif value is not None or name != "check_drift":
            raise ValueError(f"{name} is {value!r}. Pass True or False.")
    if stall_seconds is not None:
        stall_seconds = resolve_stall_seconds(stall_seconds)
    is_count = isinstance(every, Integral) and not isinstance(every, bool) and int(every) > 0
    if every is not None and not is_count:
        raise ValueError(
            f"check_replicas_every is {every!r}. Give a whole number of steps, at least 1, or None."
        )
    return options | {"stall_seconds": stall_seconds, "check_replicas_every": every and int(every)}


def warn_of_deprecated(broadcast_buffers: bool | None, check_reduction: bool) -> None:
    """Of those arguments that the installed torch warns of."""
    warn = functools.partial(warnings.warn, category=FutureWarning, stacklevel=3)
    if broadcast_buffers is not None and _compat.deprecates_broadcast_buffers():
        warn(
            "torch has deprecated broadcast_buffers. Its successor, forward_sync_buffers, wins if "
            "both are given, and always lets buffers take rank 0's value at construction."
        )
    if check_reduction:
        warn("torch has deprecated check_reduction, which does nothing. Leave it out.")


def bucket_caps(cap_mb: Any, cap_mb_list: Any, device: torch.device) -> list[int]:
    """In bytes. The last one holds for all further buckets."""
    if cap_mb is None and not cap_mb_list:
        # A small first bucket gets a device's network going early. On a CPU, the same cores run
        # backward and the collective, so it would only be one collective more.
        return [_DEFAULT_CAP] if device.type == "cpu" else [_MIB, _DEFAULT_CAP]
    name, caps = ("bucket_cap_mb_list", cap_mb_list) if cap_mb_list else ("bucket_cap_mb", [cap_mb])
    is_list = isinstance(caps, Sequence)
    if not (is_list and all(isinstance(cap, Real) and float(cap) >= 0 for cap in caps)):
        raise ValueError(f"{name} is {cap_mb_list or cap_mb!r}. Give sizes in MiB, none negative.")
    return [int(min(cap * _MIB, _LARGEST_CAP)) for cap in caps]
