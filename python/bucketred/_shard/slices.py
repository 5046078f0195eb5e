"""One parameter, as this rank's optimizer steps it. See [Note: slices]."""

from typing import Any

import torch
from torch import nn

from bucketred import _C
from bucketred._shard.part import is_narrow

_HALVES = (torch.float16, torch.bfloat16)


class Slice:
    """The optimizer steps the weights where they are, or a *master* that is then copied to them.

    Narrow weights have a master in fp32. Offloaded ones have one in host memory.
    """

    def __init__(self, shard: _C.Shard, offloads: bool) -> None:
        self.shard = shard
        self.parameter: nn.Parameter = shard.parameter
        self.start, self.stop = shard.start, shard.stop
        self.index, self.group = shard.index, 0  # In the roster, and among the optimizer's groups.
        self.change: str | None = None  # One that it cannot follow, as of the last `catch_up`.
        self.master: torch.Tensor | None = None
        self.is_settled = False  # It has a past, on some rank, that only fits its present form.
        self._offloads = offloads
        self.take_form()

    def take_form(self) -> None:
        """Notes the parameter's shape, type and device as they are now."""
        self._form = shape, dtype, device = self._present_form()
        self.is_narrow = is_narrow(dtype)
        self.dtype = torch.float32 if self.is_narrow else dtype
        self.home = torch.device("cpu") if self._offloads else device
        self.is_away = self.home != device
        is_at_home = (
            unshard_cache := _C.home_of(self.parameter)
        ) and unshard_cache.slice().device == self.home
        self._has_master = self.is_narrow or (self._offloads and not is_at_home)

    def _present_form(self) -> tuple[torch.Size, torch.dtype, torch.device]:
        return self.parameter.shape, self.parameter.dtype, self.parameter.device

    def catch_up(self) -> None:
        """Follows a change of the parameter if it has no past."""
        form, place = self._present_form(), (self.shard.start, self.shard.stop)
        self.change = None
        if form == self._form and place == (self.start, self.stop):
            return
        if not self.is_settled:
            self.start, self.stop = place
            self.take_form()
            return
        self.change = "has left the model, or been resized, and come back"
        for old, new in zip(self._form, form, strict=True):
            if old != new:
                self.change = f"has changed from {_name(old)} to {_name(new)}"

    def at_home(self, tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
        """In the type and the memory of the master."""
        dtype = self.dtype if tensor.is_floating_point() or tensor.is_complex() else tensor.dtype
        if not self.is_away:
            return tensor.to(self.home, dtype, copy=copy)
        if not copy and tensor.dtype == dtype and tensor.is_pinned():
            return tensor
        return _pinned(tensor, dtype)

    def state_at_home(self, state: dict[str, Any], counts_there: bool) -> dict[str, Any]:
        """Fused and capturable optimizers keep their step count beside the master."""

        def place(key: str, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if value.dim() > 0:
                return self.at_home(value)
            is_on_host = key in ("step", "mu_product") and not counts_there
            return value.to("cpu" if is_on_host else self.home)

        return {key: place(key, value) for key, value in state.items()}

    def adopt_master(self, values: torch.Tensor | None) -> None:
        self.master = self.at_home(values) if self._has_master and values is not None else None

    def cast(self, dtype: torch.dtype) -> None:
        """Casts the parameter. What that rounds off stays in the master."""
        values = self.shard.weights()
        cast_in_place(self.parameter, dtype)
        self.take_form()
        self.seed_master(values)

    def seed_master(self, values: torch.Tensor) -> None:
        """`values` are what this rank's slice of the weights has just been rounded from."""
        is_rounded = self.is_narrow and values.dtype != self.parameter.dtype
        if is_rounded and self.parameter.requires_grad:
            self.master, self.is_settled = self.at_home(values, copy=True), True

    def _follow_weights(self, master: torch.Tensor) -> None:
        """Whatever the user has written to the weights since the last step wins over the master."""
        weights = self.shard.weights()
        if not self.is_narrow:
            master.copy_(weights)
            return
        if self.is_away:
            weights = _pinned(weights, weights.dtype)
        if master.is_cpu and weights.dtype in _HALVES:
            _C.follow(master, weights)
        else:
            is_kept = master.to(weights.dtype) == weights
            torch.where(is_kept, master, weights.to(self.dtype), out=master)

    def master_as_followed(self) -> torch.Tensor | None:
        """For a checkpoint. The live one stays: the user may put the old weights back."""
        if self.master is None or not self.is_narrow:
            return None
        followed = self.master.clone()
        self._follow_weights(followed)
        return self.master if torch.equal(followed, self.master) else followed

    def begin_step(self, room: torch.Tensor, offset: int, unscale: float) -> torch.Tensor:
        """The tensor to step. Its gradient may be at this offset in `room`."""
        if self.master is not None:
            self._follow_weights(self.master)
        elif self._has_master:
            self.master = self.at_home(self.shard.weights(), copy=True)
        stepped = self.shard.weights() if self.master is None else self.master
        if self.is_away:  # It travels while it is narrow.
            sent = self.shard.gradient()
            gradient = room.narrow(0, offset, len(stepped)).copy_(_pinned(sent, sent.dtype))
            stepped.grad = gradient.mul_(self.shard.factor * unscale)
        else:
            stepped.grad = self.shard.gradient_in(room, offset, unscale)
        return stepped

    def end_step(self, stepped: torch.Tensor) -> None:
        if not self.parameter.is_contiguous():
            weights = self.parameter.data
            rows = weights.contiguous()
            rows.view(-1)[self.start : self.stop] = stepped
            weights.copy_(rows)
        elif stepped is self.master:
            self.shard.weights().copy_(stepped, non_blocking=True)


def _pinned(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor)


def _name(trait: object) -> str:
    return f"shape {list(trait)}" if isinstance(trait, torch.Size) else str(trait)


def cast_in_place(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = parameter.data.to(dtype)
    if gradient is not None:
        parameter.grad = gradient.to(parameter.grad_dtype or dtype)
