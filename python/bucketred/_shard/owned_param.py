"""The parameters as this rank's optimizer steps them. See [Note: state layouts]."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from bucketred import _C
from bucketred._compat import optimizers as compat
from bucketred._reducer.reducer import Reducer
from bucketred._shard.home_layout import HomeLayout
from bucketred._shard.layout import COUNTERS, FlatLayout, StateLayout, pinned_copy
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
        self._edited: torch.Tensor | None = None  # See `note_edits`.
        self.is_settled = False  # Its home is final.
        self.has_state = False  # Some rank has state or a master, which only fits its present form.
        self._note_form()

    @property
    def is_whole(self) -> bool:
        return self.region.shape is not None

    @property
    def home(self) -> int | None:
        """The rank that steps a whole tensor, once it has needed one."""
        layout = self._layout
        return layout.homes.get(self.parameter) if isinstance(layout, HomeLayout) else None

    def move_home(self, rank: int | None) -> None:
        """On all ranks alike. The master is dropped, and the caller replaces the state."""
        assert isinstance(self._layout, HomeLayout)
        self._layout.homes.pop(self.parameter, None)
        if rank is not None:
            self._layout.homes[self.parameter] = rank
        self.region, self.master = self._layout.region_of(self.shard), None
        self.is_settled = False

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

    def refresh(self, shard: _C.Shard, group: int, layout: StateLayout) -> None:
        """Follows a change of the parameter, unless it has state."""
        self.shard, self.index, self.group, self.change = shard, shard.index, group, None
        form, region = form_of(self.parameter), layout.region_of(shard)
        if (form, region) == (self._form, self.region):
            return
        if not self.has_state:
            self.region, self._layout = region, layout
            self._note_form()
            return
        self.change = "has left the model, or been resized, and come back"
        if layout is not self._layout:
            self.change = "has moved to another optimizer"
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

    def place_state(
        self, state: dict[str, Any], counts_on_device: bool, is_vouched: bool
    ) -> dict[str, Any]:
        """Beside the master. Only fused and capturable optimizers keep their step count there.
        Only the state of a known elementwise optimizer is sure to have the master's type."""
        placed = dict(state)
        for key, value in state.items():
            is_on_host = key in ("step", "mu_product") and not counts_on_device
            if isinstance(value, torch.Tensor) and not value.dim():
                placed[key] = value.to("cpu" if is_on_host else self.device)
                # ASGD's counters have names that another class may give to its moments.
                if is_vouched and key in ("mu", "eta") and not (self.is_whole or self._form[0]):
                    placed[key] = placed[key].view(1)
            elif self.is_whole or is_vouched:
                placed[key] = compat.map_tensors(self._beside_master, value)
            elif isinstance(value, torch.Tensor):
                placed[key] = self._like_master(value)
        return placed

    def _beside_master(self, tensor: torch.Tensor) -> torch.Tensor:
        """bitsandbytes' paged state is in managed memory, which torch takes for the host's."""
        return tensor if getattr(tensor, "is_paged", False) else tensor.to(self.device)

    def cast_state(self, state: dict[str, Any], made_for: torch.dtype) -> dict[str, Any]:
        """What has taken its type from the tensor that was stepped before gets this one's."""

        def cast(key: str, tensor: torch.Tensor) -> torch.Tensor:
            is_number = not tensor.dim() and (self.parameter.dim() or key in COUNTERS)
            return tensor.to(self.dtype) if tensor.dtype == made_for and not is_number else tensor

        if made_for == self.dtype:
            return state
        return {key: compat.map_tensors(functools.partial(cast, key), state[key]) for key in state}

    def load_master(self, values: torch.Tensor | None) -> None:
        self._edited = None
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
        if weights.device != master.device:
            weights = pinned_copy(weights, weights.dtype).to(master.device)
        if master.is_cpu and weights.dtype in (torch.float16, torch.bfloat16):
            _C.follow(master, weights)
        else:
            is_kept = master.to(weights.dtype) == weights
            torch.where(is_kept, master, weights.to(self.dtype), out=master)

    def master_with_edits(self) -> torch.Tensor | None:
        """For a checkpoint. The live one stays: the user may put the old weights back."""
        if self.master is None or not self.is_narrow:
            return None
        if not self._layout.can_read_weights(self.shard):
            return self.master if self._edited is None else self._edited
        self._merge_edits(merged := self.master.clone())
        return self.master if torch.equal(merged, self.master) else merged

    def note_edits(self) -> None:
        """At stage 3, a home has the weights only while they visit it."""
        self._edited = None
        if (merged := self.master_with_edits()) is not self.master:
            self._edited = merged

    def begin_step(self) -> torch.Tensor:
        """The tensor to step."""
        self._edited = None
        if self.master is not None:
            self._merge_edits(self.master)
            return self.master
        weights = self._layout.read_weights(self.shard)
        if self._has_master:
            self.master = self._like_master(weights, copy=True)
            return self.master
        return self._like_master(weights) if self.is_whole and self.is_offloaded else weights

    def read_gradient(self, buffer: torch.Tensor, offset: int, unscale: float) -> torch.Tensor:
        """It may be at this offset in `buffer`."""
        return self._layout.read_gradient(self.shard, buffer, offset, unscale)

    def end_step(self, stepped: torch.Tensor) -> None:
        self._layout.write_weights(self.shard, stepped, stepped is self.master)


class ParamTable:
    """Matches an optimizer's groups with the shards of its model. Either may change between steps.
    Only the user's thread calls it, never collectively."""

    def __init__(
        self, reducer: Reducer, is_whole: Callable[[dict[str, Any]], bool], offloads: bool
    ) -> None:
        """`is_whole` says of a group whether its optimizer needs whole tensors."""
        self.reducer, self._is_whole, self._offloads = reducer, is_whole, offloads
        self.home_layout, self._flat_layout = HomeLayout(reducer), FlatLayout()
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
        layouts = [self.home_layout if self._is_whole(g) else self._flat_layout for g in groups]
        known = self._absent | self.owned
        kinds: dict[object, list[OwnedParam]] = {}
        for shard in self.reducer.shards():
            if (parameter := shard.parameter) in numbers:
                layout = layouts[numbers[parameter]]
                each = known.get(parameter) or OwnedParam(shard, layout, self._offloads)
                each.refresh(shard, numbers[parameter], layout)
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
