"""From DeepSpeed's optimizer state to the items that `bucketred.save` would have written.

A checkpoint does not name the optimizer's class, nor at stage 0 its parameters. So it is read for
a given optimizer, and refused unless it has the state which that one makes.
"""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from bucketred._checkpoint.deepspeed import layout, pickles
from bucketred._checkpoint.deepspeed.files import Files
from bucketred._checkpoint.deepspeed.layout import FlatGroup, Pieces
from bucketred._checkpoint.deepspeed.pickles import StoredTensor
from bucketred._checkpoint.schema import master_key, outside_key, record_key, state_key
from bucketred._checkpoint.source import Group
from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import traits
from bucketred._shard.layout import COUNTERS

_FIX = "Build the optimizer as it was, or pass load_optimizer_states=False to begin its state anew."
_TELLTALE_OPTIONS = ("betas", "momentum")  # A class has them or not, in every release.
_MOMENTUM = "momentum_buffer"


class Translation:
    """`items` has `Pieces` and objects by their keys, and `contents` is the optimizer's part."""

    def __init__(
        self, files: Files, flats: list[FlatGroup], kind: str, groups: Sequence[Group]
    ) -> None:
        self._files, self._kind = files, kind
        self.items: dict[str, Any] = {}
        self._wrapper = wrapper = layout.wrapper_state(files, 0)
        self._inner = inner = layout.inner_state(files, 0)
        scaler = wrapper.get("loss_scaler")
        self._scaler = scaler.state if isinstance(scaler, pickles.Call) else wrapper
        if isinstance(inner, list):
            step = wrapper.get("base_optimizer_state_step")
            theirs: list[dict[str, Any]] = [
                {"params": [number], "step": step} for number in range(len(inner))
            ]
        else:
            theirs = inner["param_groups"]
        # DeepSpeed drops the groups that are empty.
        used = [group for group in groups if group.parameters or len(theirs) == len(groups)]
        if len(theirs) != len(used):
            raise Error(
                f"The checkpoint's optimizer has {len(theirs)} parameter groups that are not "
                f"empty, and this one has {len(used)}. {_FIX}"
            )
        saved = {}
        for number, (group, their) in enumerate(zip(used, theirs, strict=True)):
            options = self._options(group, their)
            self._group, self._made = group, _StateMade(group, options)
            if files.is_partitioned or "fp32_groups_flat" in wrapper:
                own = [flats[n] for n in their["params"]] if flats else [self._whole(number)]
                names = [name for flat in own for name in self._add_flat(flat, their)]
            else:
                names = self._add_tensors(number, their)
            empty = [n for n, p in group.parameters.items() if not p.numel() and n not in names]
            saved[id(group)] = {**options, "params": names + empty}
        self.contents = {
            "kind": kind,
            "groups": [saved.get(id(group), {"params": []}) for group in groups],
            "scaler": self._loss_scale(),
            **self._extras(),
        }

    def _options(self, group: Group, theirs: dict[str, Any]) -> dict[str, Any]:
        """The class says how the weights decay. A `step` is FusedAdam's, from before it had one for
        each tensor."""
        dropped = {"params", "decoupled_weight_decay"}
        if _is_plain(group):
            dropped |= {"step", "bias_correction"}
            if not theirs.get("bias_correction", True):
                raise Error(f"The checkpoint's Adam has no bias correction, and this has. {_FIX}")
            for key in _TELLTALE_OPTIONS if "lr" in theirs else ():
                if (key in theirs) != (key in group.options):
                    raise Error(
                        f"Only one of the checkpoint's optimizer and this {self._kind} has the "
                        f"option {key}. {_FIX}"
                    )
            if theirs.get("use_muon", False) != group.options.get("use_muon", False):
                raise Error(f"Only one of the checkpoint and this {self._kind} uses Muon. {_FIX}")
        options = {key: value for key, value in theirs.items() if key not in dropped}
        return pickles.revive_all(options, "optimizer")  # type: ignore[no-any-return]

    def _in_their_order(self, only_trained: bool) -> dict[str, torch.Tensor]:
        """At stage 0. DeepSpeed's Muon sorts its matrices."""
        named = list(self._group.parameters.items())
        if self._group.options.get("use_muon") and _is_plain(self._group):
            named.sort(key=lambda each: each[1].shape, reverse=True)
        return {n: p for n, p in named if not only_trained or (p.requires_grad and p.numel())}

    def _whole(self, number: int) -> FlatGroup:
        shapes = {name: p.shape for name, p in self._in_their_order(only_trained=True).items()}
        try:
            return FlatGroup(self._files, number, shapes)
        except ValueError:
            raise self._other_parameters(number) from None

    def _other_parameters(self, number: int) -> Error:
        return Error(f"Parameter group {number} has other parameters in the checkpoint. {_FIX}")

    def _add_flat(self, flat: FlatGroup, their: dict[str, Any]) -> list[str]:
        # Unless it is offloaded, ZeRO keeps Muon's momentum at the loss scale. Up to stage 2 it
        # then keeps whole matrices too.
        is_muon = their.get("use_muon") and "zero_stage" in self._wrapper and not self._offloads()
        for name, shape in flat.shapes.items():
            self.items[master_key(name)] = flat.pieces(name)
            elementwise, rest = {}, {}
            for key, value in flat.state().items():
                if is_muon and key == _MOMENTUM:
                    find = flat.pieces if self._files.is_stage_3 else flat.uncut_pieces
                    factor = 1 / self._scaler["cur_scale"]
                    elementwise[key] = dataclasses.replace(find(name, key), factor=factor)
                elif key not in COUNTERS and flat.is_flat(value):
                    elementwise[key] = flat.pieces(name, key)
                elif _is_number(value):
                    rest[key] = value
                else:
                    raise Error(
                        f"DeepSpeed has stepped flat partitions, and the optimizer's {key} cannot "
                        "be divided among their parameters. Pass load_optimizer_states=False to "
                        "begin its state anew."
                    )
            self._add_state(name, shape, elementwise, rest, torch.float32, their)
        return list(flat.shapes)

    def _add_tensors(self, number: int, their: dict[str, Any]) -> list[str]:
        """At stage 0. In 16 bits, the optimizer had a master for each trained parameter."""
        masters = self._wrapper.get("fp32_groups")
        named = self._in_their_order(only_trained=masters is not None)
        if len(named) != len(their["params"]):
            raise self._other_parameters(number)
        for place, (name, parameter) in enumerate(named.items()):
            state = compat.without_nesting(self._inner["state"].get(their["params"][place], {}))
            elementwise = {
                key: Pieces.of(value)
                for key, value in state.items()
                if isinstance(value, StoredTensor) and value.shape == parameter.shape
                if parameter.dim() or key not in COUNTERS
            }
            rest = {key: value for key, value in state.items() if key not in elementwise}
            if masters is not None:
                self.items[master_key(name)] = Pieces.of(masters[number][place])
            is_elementwise = _is_plain(self._group) and self._made.is_elementwise
            if is_elementwise and not all(map(_is_number, rest.values())):
                raise self._other_parameters(number)
            weight = self._files.model(0)["module"].get(name, parameter)
            dtype = weight.dtype if masters is None else torch.float32
            self._add_state(name, parameter.shape, elementwise, rest, dtype, their)
            self.items[outside_key(name)] = parameter.detach()  # DeepSpeed saves no such value.
        return list(named)

    def _add_state(
        self,
        name: str,
        shape: torch.Size,
        elementwise: dict[str, Pieces],
        rest: dict[str, Any],
        dtype: torch.dtype,
        their: dict[str, Any],
    ) -> None:
        rest = {key: value for key, value in rest.items() if value is not None}
        if (elementwise or rest) and (made := self._made.for_shape(shape)) is not None:
            if "sum" in made and elementwise.keys() == {"exp_avg_sq"}:  # DeepSpeed's Adagrad.
                elementwise = {"sum": elementwise["exp_avg_sq"]}
            step = rest.pop("step", their.get("step"))
            if "step" in made and step is not None:
                is_converted = torch.is_tensor(made["step"]) and isinstance(step, int | float)
                rest["step"] = _Step(step) if is_converted else step
            found = elementwise.keys() | rest.keys()
            if made.keys() - found or (found - made.keys() and _is_plain(self._group)):
                raise Error(
                    f"The checkpoint's optimizer has {sorted(found)} for {name}, and this "
                    f"{self._kind} keeps {sorted(made)}. {_FIX}"
                )
        for key, pieces in elementwise.items():
            self.items[state_key(name, key)] = pieces
        self.items[record_key(name)] = Record(list(elementwise), rest, dtype)

    def _offloads(self) -> bool:
        zero = self._files.model(0)["ds_config"].get("zero_optimization", {})
        device = (zero.get("offload_optimizer") or {}).get("device", "none")
        return bool(device != "none" or zero.get("cpu_offload"))

    def _loss_scale(self) -> dict[str, Any] | None:
        """None unless it is dynamic."""
        if "last_overflow_iter" not in (scaler := self._scaler):
            return None
        good_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        left = {"hysteresis": scaler["cur_hysteresis"]} if "cur_hysteresis" in scaler else {}
        return {"scale": float(scaler["cur_scale"]), "good_steps": good_steps, **left}

    def _extras(self) -> dict[str, Any]:
        """What the optimizer's class adds to its state dict."""
        inner = self._inner if isinstance(self._inner, dict) else {"state": {}}
        extras = {
            "loose": compat.named_entries(inner["state"]),
            "custom": {key: inner[key] for key in inner.keys() - {"state", "param_groups"}},
        }
        return pickles.revive_all(extras, "optimizer")  # type: ignore[no-any-return]


class _Step(float):
    """DeepSpeed's own optimizers count in numbers, and torch's in tensors."""


@dataclasses.dataclass(frozen=True)
class Record:
    elementwise: list[str]
    rest: dict[str, Any]
    dtype: torch.dtype

    def read(self) -> dict[str, Any]:
        """Each parameter gets tensors of its own, since a step changes them in place."""
        rest = pickles.revive_all(self.rest, "optimizer")
        if isinstance(rest.get("step"), _Step):
            rest["step"] = torch.tensor(float(rest["step"]), dtype=torch.float32, device="cpu")
        return {"elementwise": self.elementwise, "rest": rest, "dtype": self.dtype}


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, StoredTensor) and not value.shape
    return is_scalar or value is None or isinstance(value, int | float | str)


def _is_plain(group: Group) -> bool:
    """Whether its class is torch's or ours, which stand in for DeepSpeed's own."""
    package = compat.unhooked_step(type(group.owner)).__module__.partition(".")[0]
    return package in ("torch", "bucketred")


class _StateMade:
    """The state that a group's optimizer makes with the checkpoint's options."""

    def __init__(self, group: Group, options: dict[str, Any]) -> None:
        self._owner, self._known = group.owner, traits.known(type(group.owner))
        self.is_elementwise = self._known is not None and not self._known.is_whole
        on_host = {"fused": None, "foreach": False, "capturable": False}
        self._options = group.options | options | on_host | {"lr": 1e-3}
        self._by_dimensions: dict[int, dict[str, Any] | None] = {}

    def for_shape(self, shape: torch.Size) -> dict[str, Any] | None:
        """None for an unknown class, which is not run, and for one that needs a GPU."""
        if (dimensions := len(shape)) not in self._by_dimensions:
            self._by_dimensions[dimensions] = self._step_once(dimensions) if self._known else None
        return self._by_dimensions[dimensions]

    @torch.no_grad()
    def _step_once(self, dimensions: int) -> dict[str, Any] | None:
        probe = nn.Parameter(torch.ones((2,) * dimensions, dtype=torch.float32, device="cpu"))
        probe.grad = torch.ones_like(probe)
        copy = compat.unhooked_copy(self._owner)
        copy.state = collections.defaultdict(dict)
        copy.param_groups = [{**self._options, "params": [probe]}]
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(), compat.eager_and_alone():
                warnings.simplefilter("ignore")
                compat.unhooked_step(type(copy))(copy)
        except Exception:
            return None
        return {key: value for key, value in copy.state[probe].items() if value is not None}
