"""The parameters as this rank's optimizer steps them. See [Note: state layouts]."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from bucketred import _C
from bucketred._reducer.reducer import Reducer
from bucketred._shard.layout import StateLayout, pinned_copy
from bucketred._shard.unshard.compare import form_of

Groups = list[dict[str, Any]]  # An optimizer's `param_groups`.
# What an optimizer loads for a region: its master, if one was stored, and its entry of `state`.
OwnedState = tuple[torch.Tensor | None, dict[str, Any]]


class OwnedParam:
    """The optimizer steps the weights of a region, or a master that is then copied to them.

    Narrow weights have a master in fp32. Offloaded ones have one in host memory. The thread that
    steps the optimizer uses it.
    """

    def __init__(self, shard: _C.Shard, layout: StateLayout, offloads: bool) -> None:
        self.shard, self._layout, self._offloads = shard, layout, offloads
        self.parameter: nn.Parameter = shard.parameter
        self.region = layout.region_of(shard)
        self.index, self.group = shard.index, 0  # In the roster, and among the optimizer's groups.
        self.change: str | None = None  # One that it cannot follow, as of the last `refresh`.
        self.master: torch.Tensor | None = None
        self.has_state = False  # Some rank has state or a master, which only fits its present form.
        self._note_form()

    def _note_form(self) -> None:
        self._form = _, dtype, device = form_of(self.parameter)
        self.is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        # Of the master and the state.
        self.dtype = torch.float32 if self.is_narrow else dtype
        self.device = torch.device("cpu") if self._offloads else device
        self.is_offloaded = self.device != device
        # At stage 3, the weights may be offloaded too.
        storage = _C.sharded_storage(self.parameter)
        has_host_weights = storage is not None and storage.slice().is_cpu
        self._has_master = self.is_narrow or (self._offloads and not has_host_weights)

    def refresh(self, shard: _C.Shard, group: int) -> None:
        """Follows a change of the parameter, unless it has state."""
        self.shard, self.index, self.group, self.change = shard, shard.index, group, None
        form, region = form_of(self.parameter), self._layout.region_of(shard)
        if (form, region) == (self._form, self.region):
            return
        if not self.has_state:
            self.region = region
            self._note_form()
            return
        self.change = "has left the model, or been resized, and come back"
        for old, new in zip(self._form, form, strict=True):
            if old != new:
                self.change = f"has changed from {_name(old)} to {_name(new)}"

    def _like_master(self, tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
        """In the type and the memory of the master."""
        dtype = self.dtype if tensor.is_floating_point() or tensor.is_complex() else tensor.dtype
        if not self.is_offloaded:
            return tensor.to(self.device, dtype, copy=copy)
        if not copy and tensor.dtype == dtype and tensor.is_pinned():
            return tensor
        return pinned_copy(tensor, dtype)

    def place_state(self, state: dict[str, Any], counts_on_device: bool) -> dict[str, Any]:
        """Beside the master. Only fused and capturable optimizers keep their step count there."""
        placed = dict(state)
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                is_on_host = key in ("step", "mu_product") and not counts_on_device
                device = "cpu" if is_on_host else self.device
                placed[key] = self._like_master(value) if value.dim() else value.to(device)
        return placed

    def load_master(self, values: torch.Tensor | None) -> None:
        self.master = self._like_master(values) if self._has_master and values is not None else None

    def cast(self, dtype: torch.dtype) -> None:
        """Casts the parameter. What that rounds off stays in the master."""
        values = self._layout.read_weights(self.shard)
        cast_in_place(self.parameter, dtype)
        self._note_form()
        self.seed_master(values)

    def rounds(self, dtype: torch.dtype) -> bool:
        """Whether a master would keep bits that the weights lose of values of this type."""
        return self.is_narrow and dtype != self.parameter.dtype and self.parameter.requires_grad

    def seed_master(self, values: torch.Tensor) -> None:
        """`values` are what the region's weights have just been rounded from."""
        if self.rounds(values.dtype):
            self.master = self._like_master(self.region.view(values), copy=True)
            self.has_state = True

    def _merge_edits(self, master: torch.Tensor) -> None:
        """Whatever the user has written to the weights since the last step wins over the master."""
        weights = self._layout.read_weights(self.shard)
        if not self.is_narrow:
            master.copy_(weights)
            return
        if self.is_offloaded:
            weights = pinned_copy(weights, weights.dtype)
        if master.is_cpu and weights.dtype in (torch.float16, torch.bfloat16):
            _C.follow(master, weights)
        else:
            is_kept = master.to(weights.dtype) == weights
            torch.where(is_kept, master, weights.to(self.dtype), out=master)

    def master_with_edits(self) -> torch.Tensor | None:
        """For a checkpoint. The live one stays: the user may put the old weights back."""
        if self.master is None or not self.is_narrow:
            return None
        self._merge_edits(merged := self.master.clone())
        return self.master if torch.equal(merged, self.master) else merged

    def begin_step(self, buffer: torch.Tensor, offset: int, unscale: float) -> torch.Tensor:
        """The tensor to step. Its gradient may be at this offset in `buffer`."""
        layout, shard = self._layout, self.shard
        if self.master is not None:
            self._merge_edits(self.master)
        elif self._has_master:
            self.master = self._like_master(layout.read_weights(shard), copy=True)
        stepped = layout.read_weights(shard) if self.master is None else self.master
        stepped.grad = layout.read_gradient(shard, buffer, offset, unscale)
        return stepped

    def end_step(self, stepped: torch.Tensor) -> None:
        self._layout.write_weights(self.shard, stepped, stepped is self.master)


class ParamTable:
    """Matches an optimizer's groups with the shards of its model. Either may change between steps.
    Only the user's thread calls it, never collectively."""

    def __init__(self, reducer: Reducer, layout: StateLayout, offloads: bool) -> None:
        self.reducer, self.layout, self._offloads = reducer, layout, offloads
        # Those of one type and device are together, in an order that is the same on all ranks.
        self.owned: dict[nn.Parameter, OwnedParam] = {}
        self.unsharded: list[nn.Parameter] = []  # In a group, and not among the shards.
        self._absent: dict[nn.Parameter, OwnedParam] = {}  # Those that once were, and may return.
        self._seen: object = None

    def refresh(self, groups: Groups) -> bool:
        """Returns whether anything has changed."""
        now = self.reducer.rosters, [list(map(id, group["params"])) for group in groups]
        if now == self._seen:
            return False
        numbers = {p: number for number, group in enumerate(groups) for p in group["params"]}
        known = self._absent | self.owned
        kinds: dict[object, list[OwnedParam]] = {}
        for shard in self.reducer.shards():
            if (parameter := shard.parameter) in numbers:
                each = known.get(parameter) or OwnedParam(shard, self.layout, self._offloads)
                each.refresh(shard, numbers[parameter])
                kinds.setdefault((parameter.dtype, parameter.device), []).append(each)
        self.owned = {each.parameter: each for kind in kinds.values() for each in kind}
        self.unsharded = [parameter for parameter in numbers if parameter not in self.owned]
        self._absent = {p: known[p] for p in self.unsharded if p in known}
        self._seen = now
        return True

    def find_problem(self, needed: Iterable[OwnedParam]) -> str | None:
        """A change that sharding cannot follow."""
        for each in needed:
            if each.change:
                return (
                    f"{self.name_of(each.parameter)} {each.change}, and its optimizer state is "
                    "sharded for what it was. Undo that, or put a new Parameter in its place and "
                    "pass it to add_param_group(), or shard the module again with a new optimizer."
                )
        for parameter in self.unsharded:
            if parameter.grad is not None:
                return (
                    f"the optimizer has a parameter of shape {list(parameter.shape)} with a "
                    "gradient that the model does not shard. Register it in the module, or take it "
                    "out of the optimizer."
                )
        return None

    def name_of(self, parameter: nn.Parameter) -> str:
        named = self.reducer.parameters().items()
        return next((name for name, each in named if each is parameter), "a parameter")


def _name(trait: object) -> str:
    return f"shape {list(trait)}" if isinstance(trait, torch.Size) else str(trait)


def cast_in_place(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    gradient, parameter.grad = parameter.grad, None
    parameter.data = parameter.data.to(dtype)
    if gradient is not None:
        parameter.grad = gradient.to(parameter.grad_dtype or dtype)
