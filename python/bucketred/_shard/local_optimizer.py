"""The user's optimizer, run on the regions that this rank owns."""

import collections
import itertools
import types
from typing import Any, NoReturn

import torch
from torch import optim

from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard.owned_param import Groups, OwnedParam

# Each element's update depends on that element alone, so a slice steps as it would in the whole.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
_NEEDS_WHOLE_TENSORS = (optim.Adafactor, optim.Muon, optim.LBFGS, optim.SparseAdam)


def check(optimizer: optim.Optimizer, is_elementwise: bool) -> None:
    """Raises unless it gives a slice the update that it would give it in the whole tensor."""
    kind, own_step = type(optimizer), vars(optimizer).get("step")
    if getattr(own_step, "__name__", "") == _refuse_use.__name__:
        raise Error("This optimizer has been sharded already. Make a new one.")
    if isinstance(optimizer, _NEEDS_WHOLE_TENSORS):
        raise Error(
            f"{kind.__name__} needs whole tensors, and a slice of one would get another update. "
            "Use it with bucketred.DDP, or shard an elementwise optimizer such as AdamW."
        )
    if own_step and not compat.is_schedulers_wrapper(own_step):
        raise Error(
            "This optimizer's step has been replaced, and sharding would pass the replacement by. "
            "Shard it first, and wrap the optimizer that shard() returns."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Error("Autograd cannot go through a sharded step. Leave out differentiable=True.")
    if not is_elementwise and not is_known(kind):
        raise Error(
            f"bucketred does not know whether {kind.__name__} needs whole tensors. If it updates "
            "each element on its own, with no norm, trust ratio or factored moment, pass "
            "elementwise=True. Otherwise use it with bucketred.DDP."
        )


def is_known(kind: type[optim.Optimizer]) -> bool:
    return compat.unhooked_step(kind) in map(compat.unhooked_step, _ELEMENTWISE)


@compat.as_schedulers_wrapper
def _refuse_use(self: optim.Optimizer, *args: Any, **kwargs: Any) -> NoReturn:
    raise Error(
        "This optimizer has been sharded. Use the one that bucketred.shard() returned: "
        "model, optimizer = bucketred.shard(module, optimizer)."
    )


class LocalOptimizer:
    """Steps a shallow copy of the original, a bucket at a time, on the user's thread. The step
    hooks are left to the sharded optimizer, which runs them once for all buckets."""

    def __init__(self, original: optim.Optimizer) -> None:
        self._inner = compat.unhooked_copy(original)
        self._inner.state = collections.defaultdict(dict)
        self._step = compat.unhooked_step(type(original))
        self.buffer: torch.Tensor | None = None  # The caller drops it at the end of a step.
        self._is_adam = self._step is compat.unhooked_step(optim.Adam)
        self._is_adagrad = self._step is compat.unhooked_step(optim.Adagrad)
        self._is_known = is_known(type(original))
        original.state = collections.defaultdict(dict)
        for name in ("step", "state_dict", "load_state_dict"):
            vars(original)[name] = types.MethodType(_refuse_use, original)

    def step(
        self, owned: list[OwnedParam], groups: Groups, states: dict[Any, Any], unscale: float
    ) -> None:
        """Steps regions of one type and device. `states` is keyed by parameter."""
        inner = self._inner
        work: list[tuple[OwnedParam, torch.Tensor, Any]] = []
        batches: dict[tuple[int, bool], list[torch.Tensor]] = {}
        offsets = [0, *itertools.accumulate((each.region.numel + 15) & ~15 for each in owned)]
        buffer = self._gradient_buffer(offsets.pop(), owned[0])
        try:
            for each, offset in zip(owned, offsets, strict=True):
                tensor, state = each.begin_step(buffer, offset, unscale), states.get(each.parameter)
                work.append((each, tensor, state))
                if state:
                    inner.state[tensor] = state
                elif self._is_adagrad:  # In torch 2.11, only its constructor makes state.
                    start = inner.defaults["initial_accumulator_value"]
                    fused = groups[each.group]["fused"]
                    fresh = optim.Adagrad([tensor], initial_accumulator_value=start, fused=fused)
                    inner.state[tensor] = fresh.state[tensor]
                # Fused SGD cannot take a first step and a later one in one call.
                batches.setdefault((each.group, not state), []).append(tensor)
            inner.param_groups = [
                {**self._options_of(groups[number], owned[0]), "params": tensors}
                for (number, _), tensors in batches.items()
            ]
            self._step(inner) if self._is_known else self._step_and_check()
            for each, tensor, before in work:
                each.end_step(tensor)
                if (state := inner.state.get(tensor)) and state is not before:
                    placed = each.place_state(state, False) if each.is_offloaded else state
                    states[each.parameter] = placed
        finally:
            for _, tensor, _ in work:
                tensor.grad = None
            inner.state, inner.param_groups = collections.defaultdict(dict), []

    def _gradient_buffer(self, numel: int, example: OwnedParam) -> torch.Tensor:
        """For gradients in the masters' type. One buffer serves a whole step: separate ones would
        leave holes between the first step's moments, which malloc cannot fill."""
        buffer, kind = self.buffer, (example.dtype, example.device)
        if buffer is None or len(buffer) < numel or (buffer.dtype, buffer.device) != kind:
            buffer = self.buffer = None
            buffer = self.buffer = torch.empty(numel, dtype=example.dtype, device=example.device)
        return buffer

    def _options_of(self, group: dict[str, Any], example: OwnedParam) -> dict[str, Any]:
        options = {key: value for key, value in group.items() if key != "param_names"}
        if example.is_offloaded:
            options = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
            if "capturable" in options:
                options["capturable"] = False
        # Left to choose, torch makes a dozen passes on a CPU, where its fused kernel makes one.
        if self._is_adam and example.device.type == "cpu" and not example.dtype.is_complex:
            is_default = options["foreach"] is None and options["fused"] is None
            has_numbers = all(isinstance(beta, float) for beta in options["betas"])
            if is_default and has_numbers and not options["capturable"]:
                options["fused"] = True
        return options

    def _step_and_check(self) -> None:
        """Refuses an optimizer that counts its own steps: that count would grow at every bucket."""
        places = [vars(self._inner), *self._inner.param_groups]
        befores = [dict(place) for place in places]
        self._step(self._inner)
        for place, before in zip(places, befores, strict=True):
            for key, value in place.items():
                if type(value) in (int, float) and value != before.get(key):
                    raise Error(
                        f"{type(self._inner).__name__} keeps {key!r} outside the state of its "
                        "parameters, and a sharded step calls it many times. Use it with "
                        "bucketred.DDP."
                    )
