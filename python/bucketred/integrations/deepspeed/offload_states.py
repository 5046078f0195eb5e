"""DeepSpeed's calls that lend an engine's memory on the device to another job, such as vLLM."""

import enum
from collections.abc import Container
from typing import Any

import torch

from bucketred import _compat
from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import offloading
from bucketred._shard.masters import MasterOptimizer
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred.integrations.deepspeed.parameter_access import EngineParameters


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    """DeepSpeed's own members are strings too, and so equal to these."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"  # Ours last only as long as a round.


_GRADIENTS = (OffloadStateTypeEnum.lp_grads, OffloadStateTypeEnum.contiguous_grad_buffer)


def offload_states(
    engine: Any,
    include: Container[str] | None = None,
    device: str = OffloadDeviceEnum.cpu,
    pin_memory: bool = True,
    non_blocking: bool = False,
) -> None:
    """Moves these kinds of state, or all, to the host. It waits for the copies once, at their end.

    At stage 3 it is collective if it moves `lp_params`.
    """
    if device == OffloadDeviceEnum.none:
        return
    if device != OffloadDeviceEnum.cpu:
        raise ValueError(f"States cannot be offloaded to {device!r}. Pass OffloadDeviceEnum.cpu.")
    if _compat.is_backward_running():
        raise Error("offload_states() cannot run during backward. Call it after that has returned.")
    (reducer := engine._reducer).await_abort()
    offloader = offloading.Offloader.of(reducer)
    for kind in (each for each in OffloadStateTypeEnum if include is None or each in include):
        if kind == OffloadStateTypeEnum.lp_params:
            offloader.offload_weights(reducer, pin_memory)
            continue
        offloader.offload_state(_tensors_of(engine, kind), pin_memory)
        if kind == OffloadStateTypeEnum.lp_grads and reducer.settings.stage:
            offloader.are_gradients_away = True
            reducer.listener(EngineParameters).used_up = None
            for shard in set(reducer.shards()).difference(_with_means(engine)):
                shard.clear()
    torch.cuda.empty_cache()


def reload_states(engine: Any, non_blocking: bool = False) -> None:
    """Brings them back, as the next step would. The current stream waits for the copies."""
    offloading.reload(engine._reducer)


def get_state_devices(model: Any, state: str) -> set[torch.device]:
    """State that is made when it is needed counts as where it will be."""
    kind, optimizer = OffloadStateTypeEnum(state), model._trained_by
    is_away = offloading.Offloader.of(model._reducer).are_gradients_away
    if is_away and kind in _GRADIENTS:
        return {torch.device("cpu")} if kind == OffloadStateTypeEnum.lp_grads else set()
    if devices := {each.device for each in _tensors_of(model, kind) if each.dim()}:
        return devices
    if kind not in _GRADIENTS and isinstance(optimizer, ShardedOptimizer):
        return {each.device for each in optimizer._table.owned.values()}
    return {model.device}


def _with_means(engine: Any) -> list[Any]:
    """A step may still claim what another loss has left. See [Note: what zero_grad drops]."""
    if not engine._reducer.settings.stage or engine._trained_by is None:
        return []
    other = engine._scale_group.other_backward
    return [s for s in engine._reducer.shards() if s.is_in_grad()] + (other.own if other else [])


def _tensors_of(engine: Any, kind: OffloadStateTypeEnum) -> list[torch.Tensor]:
    optimizer = engine._trained_by
    if kind == OffloadStateTypeEnum.lp_params:
        return offloading.weights_of(engine._reducer)
    if kind == OffloadStateTypeEnum.lp_grads:
        return [shard.gradient() for shard in _with_means(engine)]
    if kind == OffloadStateTypeEnum.optim_states and optimizer is not None:
        return compat.tensors_in(list(optimizer.state.values()))
    if kind == OffloadStateTypeEnum.hp_params and isinstance(optimizer, MasterOptimizer):
        return list(optimizer._masters.values())
    if kind == OffloadStateTypeEnum.hp_params and isinstance(optimizer, ShardedOptimizer):
        return [each.master for each in optimizer._table.owned.values() if each.master is not None]
    return []
