"""What sharding knows of other packages' optimizers. None of these packages is imported here."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

# Classes by module and name. Those of bitsandbytes and torchao are private bases, which have the
# `step` of all their public optimizers.
_ADAFACTOR = "transformers.optimization", "Adafactor"
_BITSANDBYTES = "bitsandbytes.optim.optimizer", "Optimizer8bit"
_TORCHAO = "torchao.optim.adam", "_AdamBase"
_SCHEDULE_FREE = (
    *("AdamWScheduleFree", "AdamWScheduleFreePaper", "AdamWScheduleFreeReference"),
    *("RAdamScheduleFree", "SGDScheduleFree", "SGDScheduleFreeReference"),
)


def _imported(*names: tuple[str, str]) -> Iterator[Any]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return (kind for kind in found if isinstance(kind, type))


def _is(optimizer: Optimizer, name: tuple[str, str]) -> bool:
    return isinstance(optimizer, tuple(_imported(name)))


def whole_tensor_classes() -> Iterator[type[Optimizer]]:
    lars = "bitsandbytes.optim.lars", "PytorchLARS"
    return _imported(_ADAFACTOR, _BITSANDBYTES, lars, _TORCHAO)


def schedule_free_classes() -> Iterator[type[Optimizer]]:
    return _imported(*(("schedulefree", name) for name in _SCHEDULE_FREE))


def quantised_state_bytes(
    optimizer: Any, group: Mapping[str, Any], numel: int, override: Mapping[str, Any]
) -> float | None:
    """For an fp32 tensor. None unless the optimizer is bitsandbytes' or torchao's."""
    if _is(optimizer, _BITSANDBYTES) and hasattr(optimizer, "args"):
        has_two = _is(optimizer, (_BITSANDBYTES[0], "Optimizer2State"))
        moments = max(2, len(group["betas"])) if has_two else 1
        config = {**vars(optimizer.args), **override}
        is_quantised = config["optim_bits"] == 8 and numel >= config["min_8bit_size"]
        bits, block = 8, 256
    elif _is(optimizer, _TORCHAO):
        moments, block = 2 + bool(group["amsgrad"]), optimizer.block_size
        is_quantised = numel >= 4096 and numel % block == 0
        bits = 4 if "4bit" in type(optimizer).__name__ else 8
    else:
        return None
    # Each block has a scale, and each moment a table of its codes' values.
    return moments * (numel * (bits / 8 + 4 / block) + 4 * 2**bits if is_quantised else 4 * numel)


# bitsandbytes keeps options for single parameters in a global manager, by their `id` and by their
# position in the groups. The tensors that a sharded step gives it have neither.


def overrides_of(optimizer: Any, is_step: bool = False) -> dict[torch.Tensor, dict[str, Any]]:
    """By parameter. Those that were registered by module count until the first step."""
    if not _is(optimizer, _BITSANDBYTES):
        return {}
    if not optimizer.initialized:
        optimizer.check_overrides()
        optimizer.initialized = is_step
    by_place, by_id = optimizer.mng.index2config, optimizer.mng.pid2config
    return {
        parameter: {**by_place.get((number, place), {}), **by_id.get(id(parameter), {})}
        for number, group in enumerate(optimizer.param_groups if by_place or by_id else ())
        for place, parameter in enumerate(group["params"])
    }


def set_overrides(optimizer: Any, overrides: Mapping[torch.Tensor, dict[str, Any]]) -> None:
    """Gives a copy of an optimizer a manager of its own, for the tensors now in its groups."""
    if _is(optimizer, _BITSANDBYTES):
        optimizer.initialized, optimizer.mng = True, copy.copy(optimizer.mng)
        optimizer.mng.pid2config = {}
        optimizer.mng.index2config = {
            (number, place): overrides[tensor]
            for number, group in enumerate(optimizer.param_groups)
            for place, tensor in enumerate(group["params"])
            if tensor in overrides
        }


# transformers' AdafactorSchedule asks its optimizer's `_get_lr` for each group's rate, and passes
# it the state of the group's first parameter, which only one rank has.


def is_adafactor(optimizer: Optimizer) -> bool:
    return _is(optimizer, _ADAFACTOR)


def state_for_schedule(group: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, float]:
    """Where the step has not read the size of the weights, it is not worth a sync."""
    return {"step": state["step"], "RMS": float(state["RMS"]) if group["scale_parameter"] else 0.0}


def lend_schedule(adafactor: Any, successor: Optimizer) -> None:
    """`adafactor.state` must get each `state_for_schedule`."""

    def rate_of(group: dict[str, Any], _: object) -> Any:
        return adafactor._get_lr(group, adafactor.state[group["params"][0]])

    vars(successor)["_get_lr"] = rate_of
