"""The optimizer's side of a checkpoint. Ordinary and sharded ones store the same items.

A parameter's state is stored as a record, and beside it each *elementwise* tensor, which has one
element for each of the parameter's and so can be cut anywhere. The record names those tensors, and
holds the rest of the state and the dtype of the tensor that was stepped. If the rest has more than
numbers, it can be loaded for a slice only if the slices that saved it had it in common.
"""

import abc
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from bucketred._checkpoint import schema
from bucketred._checkpoint.items import Items, TensorSlice, is_dense
from bucketred._checkpoint.schema import master_key, outside_key, record_key, state_key, weight_key
from bucketred._checkpoint.source import Group, Source
from bucketred._checkpoint.weights import Weights, check_form, some
from bucketred._compat import checkpoint as compat
from bucketred._compat.optimizers import unhooked_copy, unhooked_step, without_nesting
from bucketred._errors import Error
from bucketred._shard import savable
from bucketred._shard.extras import changed_attributes, load_attributes
from bucketred._shard.layout import COUNTERS
from bucketred._shard.masters import MasterOptimizer, is_narrow
from bucketred._shard.optimizer import ShardedOptimizer, kind_of, originals_of
from bucketred._shard.optimizer_list import OptimizerList
from bucketred._shard.owned_param import OwnedParam, OwnedState
from bucketred._util.serialize import encode

# These say how this process runs the optimizer, and so stay as they are.
_LOCAL_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# Each has an AdamW or an Adafactor with a state of its own. A user's class may move to any module.
_PACKAGES = {"torch", "transformers", "bitsandbytes", "torchao"}
_EMPTY_RECORD_BYTES = 4096  # At most.
_KEPT = "_bucketred_kept"
_STATE = "The optimizer's state for {}"
_SAME_OPTIMIZER = "Build the optimizer as it was, or pass none to load the weights alone."


def state_of(optimizer: Any, weights: Weights) -> "OptimizerState | None":
    if optimizer is None:
        return None
    if isinstance(optimizer, list | tuple):
        members = list(map(_unwrapped, optimizer))
        if len(members) == 1:
            return state_of(members[0], weights)
        if any(isinstance(each, ShardedOptimizer | MasterOptimizer) for each in members):
            raise Error("A list is for ordinary optimizers. Pass a sharded one by itself.")
        return _Ordinary(OptimizerList(members), weights)
    optimizer = _unwrapped(optimizer)
    if isinstance(optimizer, MasterOptimizer):
        return _WithMasters(optimizer, weights)
    kind = _Sharded if isinstance(optimizer, ShardedOptimizer) else _Ordinary
    return kind(optimizer, weights)


def _unwrapped(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise Error(
            f"The optimizer is a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, a list "
            "of them or None, and put anything else into extra."
        )
    if compat.is_torch_zero(optimizer):
        raise Error(
            "A ZeroRedundancyOptimizer's state cannot be checkpointed here. Use bucketred.shard "
            "with stage=1 in its place."
        )
    is_own = "param_groups" in vars(optimizer) or isinstance(optimizer, OptimizerList)
    inner = None if is_own else getattr(optimizer, "optimizer", None)  # Of a framework's proxy.
    return optimizer if inner is None else _unwrapped(inner)


class OptimizerState(abc.ABC):
    """Call `collect`. Then `describe` to save, or `check`, `make_room`, `read` and `replace`."""

    _unused: tuple[str, ...]  # Entries of the contents that it only keeps for the next save.

    def __init__(self, optimizer: Optimizer, weights: Weights) -> None:
        self.kind = kind_of(optimizer)
        self.label = f"a sharded {self.kind}" if isinstance(self, _Sharded) else self.kind
        self.optimizer, self._weights = optimizer, weights
        self._members = originals_of(optimizer)
        self._packages = [_package_of(type(each)) for each in self._members]
        self._groups = [
            {
                weights.name_of(p) or f"<parameter {index} of group {number}>": p
                for index, p in enumerate(group["params"])
            }
            for number, group in enumerate(optimizer.param_groups)
        ]
        self._parameters = {name: p for group in self._groups for name, p in group.items()}
        # Those outside the model, such as a loss's temperature. Nothing else would save them.
        self._outside = {n: p for n, p in self._parameters.items() if not weights.name_of(p)}
        if self._outside and len(self._outside) == len(self._parameters):
            raise Error(
                "The optimizer has none of the model's parameters. Pass the one that trains it."
            )

    def collect(self) -> None:  # noqa: B027
        """Collective. Gets a sharded optimizer's state ready."""

    def stepped(self) -> list[str]:
        """The names of those for which this rank has state."""
        states = self.optimizer.state
        return [name for name, p in self._parameters.items() if states.get(p)]

    def describe(self, items: Items) -> dict[str, Any]:
        """Adds the state to `items`, and returns its part of the contents."""
        for name, parameter in self._outside.items():
            items.add(outside_key(name), parameter, name)
        groups = [
            {**{key: group[key] for key in group if key not in _LOCAL_OPTIONS}, "params": [*names]}
            for group, names in zip(self.optimizer.param_groups, self._groups, strict=True)
        ]
        kept = {"loose": {}, "custom": {}, "scaler": None} | vars(self.optimizer).get(_KEPT, {})
        kind = {"kind": self.kind, "packages": self._packages}
        return {**kind, "groups": groups, **kept, **self._describe_state(items)}

    def _check(self, saved: dict[str, Any] | None, reader: Source) -> None:
        if saved is None:
            raise Error(
                "The checkpoint was saved without an optimizer. Pass none, to load its weights."
            )
        if saved["kind"] != self.kind:
            raise Error(
                f"The checkpoint's optimizer is {saved['kind']}, and this one is {self.kind}. "
                f"{_SAME_OPTIMIZER}"
            )
        for theirs, ours in zip(saved.get("packages", ()), self._packages, strict=False):
            if theirs != ours and {theirs, ours} <= _PACKAGES:
                raise Error(
                    f"The checkpoint's {self.kind} is from {theirs}, and this one is from {ours}. "
                    f"{_SAME_OPTIMIZER}"
                )
        if len(saved["groups"]) != len(self._groups):
            raise Error(
                f"The checkpoint's optimizer has {len(saved['groups'])} parameter groups, and this "
                f"one has {len(self._groups)}. {_SAME_OPTIMIZER}"
            )
        for number, (group, own) in enumerate(zip(saved["groups"], self._groups, strict=True)):
            odd = sorted(own.keys() ^ set(group["params"]))
            if odd := [name for name in odd if not self._weights.is_frozen(name)]:
                raise Error(
                    f"Parameter group {number} has {some(odd)} in only one of the checkpoint and "
                    f"the optimizer. {_SAME_OPTIMIZER}"
                )
        for name, parameter in self._outside.items():
            check_form(name, parameter, reader.form(outside_key(name)))

    def check(self, reader: Source) -> None:
        owners = {id(group): each for each in self._members for group in each.param_groups}
        groups = [
            Group(parameters, group, owners.get(id(group), self._members[0]))
            for parameters, group in zip(self._groups, self.optimizer.param_groups, strict=True)
        ]
        saved: Any = reader.optimizer_for(self.kind, groups)
        self._saved = saved
        self._check(self._saved, reader)
        known = {name for group in self._saved["groups"] for name in group["params"]}
        views = {name: self._weights.view_for(p, reader) for name, p in self._parameters.items()}
        self._readers = views
        self._stored = {name for name in views if name in known and record_key(name) in views[name]}

    def make_room(self) -> None:  # noqa: B027
        """Collective. Decides which rank will hold what."""

    def read(self, reader: Source) -> None:
        """Brings this rank's state to the host, and changes nothing."""
        self._values = {name: reader.value(outside_key(name)) for name in self._outside}
        self._read_state()

    def _record_of(self, name: str) -> dict[str, Any]:
        return self._readers[name].record(record_key(name), schema.is_state)

    def _master_key(self, name: str) -> str | None:
        """Without a stored master, weights of another dtype are the best that there is."""
        parameter, reader = self._parameters[name], self._readers[name]
        source = reader.contents["weights"].get(name)
        if source is None or not (parameter.is_floating_point() and parameter.itemsize < 4):
            return None
        if master_key(source) in reader:
            return master_key(source)
        form = reader.form(weight_key(source))
        is_finer = form is not None and form.dtype != parameter.dtype and parameter.requires_grad
        return weight_key(source) if is_finer else None

    @torch.no_grad()
    def replace(self) -> None:
        """Call it once the weights are loaded."""
        for name, value in self._values.items():
            self._outside[name].copy_(value)
        self._replace_state()
        vars(self.optimizer)[_KEPT] = {key: self._saved[key] for key in self._unused}
        for group, saved in zip(self.optimizer.param_groups, self._saved["groups"], strict=True):
            for key in (key for key in saved if key not in _LOCAL_OPTIONS):
                _set_option(group, key, saved[key])

    @abc.abstractmethod
    def _describe_state(self, items: Items) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _read_state(self) -> None: ...

    @abc.abstractmethod
    def _replace_state(self) -> None: ...


def _package_of(kind: type[Optimizer]) -> str:
    return unhooked_step(kind).__module__.partition(".")[0]


def _record(state: dict[Any, Any], elementwise: list[str], dtype: torch.dtype) -> dict[str, Any]:
    rest = {key: value for key, value in state.items() if key not in elementwise}
    return {"elementwise": elementwise, "rest": rest, "dtype": dtype}


def _set_option(group: dict[str, Any], key: str, value: Any) -> None:
    """A learning rate may be a tensor that a compiled step or a CUDA graph has captured."""
    ours = group.get(key)
    if isinstance(ours, torch.Tensor) and isinstance(value, int | float):
        ours.fill_(value)
    elif isinstance(ours, torch.Tensor) and getattr(value, "shape", None) == ours.shape:
        ours.copy_(torch.as_tensor(value))
    else:
        group[key] = value


class _Ordinary(OptimizerState):
    """It goes through `state_dict` and `load_state_dict`, which subclasses and hooks extend."""

    _unused: tuple[str, ...] = ("scaler",)

    def __init__(self, optimizer: Optimizer, weights: Weights) -> None:
        super().__init__(optimizer, weights)
        if weights.sharding.stage and any(map(weights.is_replica, self._parameters.values())):
            raise Error(
                "The model is sharded, and this optimizer has none of its state. Pass the one that "
                "bucketred.shard returned."
            )
        self._numbers = {name: number for number, name in enumerate(self._parameters)}
        self._ordinary = (
            optimizer.optimizer if isinstance(optimizer, MasterOptimizer) else optimizer
        )

    def _describe_state(self, items: Items) -> dict[str, Any]:
        whole = dict(self._ordinary.state_dict())
        loose = dict(whole.pop("state"))
        states = {
            name: loose.pop(number, {})
            for names, group in zip(self._groups, whole.pop("param_groups"), strict=True)
            for name, number in zip(names, group["params"], strict=False)
        }
        scalars = COUNTERS | {
            key
            for name, state in states.items()
            for key, value in state.items()
            if is_dense(value) and value.dim() == 0 < self._parameters[name].dim()
        }
        for name, state in states.items():
            parameter, what = self._parameters[name], _STATE.format(name)
            elementwise = [
                key
                for key, value in state.items()
                if isinstance(key, str) and is_dense(value) and value.shape == parameter.shape
                if parameter.dim() or key not in scalars
            ]
            is_replica, dtype = self._weights.is_replica(parameter), self._stepped_dtype(parameter)
            for key in elementwise:
                items.add(state_key(name, key), state[key], what, is_replica=is_replica)
            items.add_object(record_key(name), _record(state, elementwise, dtype), what)
        attributes = list(map(changed_attributes, self._members))
        return {"loose": loose, "custom": whole, "attributes": attributes}

    def _stepped_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return parameter.dtype

    def _read_state(self) -> None:
        readers, self._states = self._readers, {}
        self._records = {name: self._record_of(name) for name in readers if name in self._stored}
        for name, record in self._records.items():
            state, parameter = dict(record["rest"]), self._parameters[name]
            for key in record["elementwise"]:
                value = state[key] = readers[name].whole(state_key(name, key), parameter.shape)
                if not parameter.is_contiguous():  # Fused steps assume the parameter's strides.
                    like = torch.empty_like(parameter, dtype=value.dtype, device="cpu")
                    state[key] = like.copy_(value)
            if state:
                self._states[name] = state
        for member in self._members:
            if type(member).__module__.startswith("torch.optim."):
                self._try_on_a_copy(member)

    def _names_in(self, member: Optimizer) -> list[str]:
        """Those for which it is to get state."""
        own = {p for group in member.param_groups for p in group["params"]}
        return [name for name in self._states if self._parameters[name] in own]

    def _try_on_a_copy(self, member: Optimizer) -> None:
        """Torch's optimizers look at their new state only once they have dropped the old."""
        trial, names = unhooked_copy(member), self._names_in(member)
        states = {self._parameters[name]: dict(self._states[name]) for name in names}
        groups = [dict(group) for group in trial.param_groups]
        try:
            trial.__setstate__({"state": defaultdict(dict, states), "param_groups": groups})
        except Exception as error:
            raise Error(
                f"{self.kind} refuses the checkpoint's state ({error!r:.200}). {_SAME_OPTIMIZER}"
            ) from error

    def _replace_state(self) -> None:
        groups, saved = self.optimizer.param_groups, self._saved
        states = {self._numbers[name]: state for name, state in self._states.items()}
        numbered = [
            {**group, "params": [self._numbers[name] for name in names]}
            for group, names in zip(groups, self._groups, strict=True)
        ]
        state = {**saved["loose"], **states}
        own_groups = [member.param_groups for member in self._members]
        self._ordinary.load_state_dict(
            {**saved["custom"], "state": state, "param_groups": numbered}
        )
        for member, own in zip(self._members, own_groups, strict=True):
            member.param_groups = own  # Users and schedulers may hold on to the old dicts.
            if type(member).load_state_dict is Optimizer.load_state_dict:
                for name in self._names_in(member):
                    self._undo_casts(name, member)
        for member, attributes in zip(self._members, saved.get("attributes", ()), strict=False):
            load_attributes(member, attributes)

    def _undo_casts(self, name: str, member: Optimizer) -> None:
        """Torch casts all state but `step` to the parameter's dtype, which would lose bits."""
        parameter, record = self._parameters[name], self._records[name]
        loaded = member.state[parameter]
        for key, value in self._states[name].items():
            if isinstance(value, str):
                loaded[key] = value
            elif isinstance(value, torch.Tensor) and key != "step" and key in loaded:
                is_scalar = value.dim() == 0 and key not in record["elementwise"]
                if is_scalar or record["dtype"] == parameter.dtype:
                    if loaded[key].dtype != value.dtype:
                        loaded[key] = value.to(loaded[key].device)
                elif value.is_complex():
                    loaded[key] = loaded[key].to(parameter.dtype)


class _WithMasters(_Ordinary):
    """An engine's, at stage 0 in 16 bits."""

    optimizer: MasterOptimizer
    _unused = ()

    def _stepped_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        return torch.float32 if is_narrow(parameter) else parameter.dtype

    def _describe_state(self, items: Items) -> dict[str, Any]:
        for name, parameter in self._parameters.items():
            if (master := self.optimizer.master_with_edits(parameter)) is not None:
                items.add(master_key(name), master, name, is_replica=True)
        scaler = self.optimizer._scaler
        scale = scaler.state_dict() if scaler.is_in_use or scaler.restored else None
        return {**super()._describe_state(items), "scaler": scale}

    def _read_state(self) -> None:
        super()._read_state()
        self._masters = {}
        for name, parameter in self._parameters.items():
            if key := self._master_key(name):
                self._masters[parameter] = self._readers[name].whole(key, parameter.shape)
            elif name in self._states and is_narrow(parameter):  # It may be frozen by now.
                self._masters[parameter] = parameter

    def _replace_state(self) -> None:
        self.optimizer.load_masters(self._masters)
        with self.optimizer.swapped():
            super()._replace_state()
        if self._saved["scaler"] is not None:
            self.optimizer._scaler.load_state_dict(self._saved["scaler"])


class _Sharded(OptimizerState):
    optimizer: ShardedOptimizer
    _unused = ("loose", "custom")

    def collect(self) -> None:
        optimizer, owned = self.optimizer, self.optimizer._prepare_checkpoint()
        self._owned = {name: owned[p] for name, p in self._parameters.items() if p in owned}
        odd_sizes = savable.odd_sizes(owned.values(), optimizer.state)
        self._constants = savable.constants_of(optimizer._reducer.agree("a checkpoint", odd_sizes))

    def _own(self) -> list[tuple[str, OwnedParam]]:
        return [(name, each) for name, each in self._owned.items() if each.region.numel]

    def _describe_state(self, items: Items) -> dict[str, Any]:
        for name, each in self._own():
            region, state = each.region, self.optimizer.state.get(each.parameter, {})
            elementwise = region.elementwise(state, self._constants)
            tensors = {state_key(name, key): state[key] for key in elementwise}
            if (master := each.master_with_edits()) is not None:
                tensors[master_key(name)] = master
            for key, tensor in tensors.items():
                flat = tensor.detach().reshape(-1)
                items.sharded[key] = TensorSlice(flat, region.start, each.parameter.shape)
            if region.start == 0:
                # Paged state has attributes that would be untrue of what is loaded.
                state = {k: v.detach() if is_dense(v) else v for k, v in state.items()}
                record = _record(state, elementwise, each.dtype) | {"common": not each.is_whole}
                items.sharded[record_key(name)] = encode(record, _STATE.format(name))
        scaler, extras = self.optimizer._scaler, self.optimizer._extras
        has_scale = self.optimizer._sharding.may_overflow or scaler.restored
        scale = scaler.state_dict() if has_scale else None
        return {"scaler": scale, **(extras.describe() if extras.exist else {})}

    def check(self, reader: Source) -> None:
        """Frozen and unused parameters have records too, and would upset the balance."""
        super().check(reader)
        self._with_state, self._with_master = [], []
        is_first = self.optimizer._table.home_layout.rank == 0  # It chooses the homes.
        for name, each in self._owned.items():
            if is_first and each.is_whole and not each.is_settled:
                if name in self._stored and self._has_state(name):
                    self._with_state.append(each)
                elif self._master_key(name) is not None:
                    self._with_master.append(each)

    def _has_state(self, name: str) -> bool:
        """A record may hold all of a quantised state, which only its home is to read."""
        if self._readers[name].bytes_in(record_key(name)) > _EMPTY_RECORD_BYTES:
            return True
        record = self._record_of(name)
        return bool(record["rest"] or record["elementwise"])

    def make_room(self) -> None:
        self.optimizer._give_homes(self._with_state, "bucketred.load")
        self.optimizer._give_homes(self._with_master, "bucketred.load", settles=False)

    def _read_state(self) -> None:
        self._loaded: dict[Any, OwnedState] = {}
        for name, each in self._own():
            region, reader, state = each.region, self._readers[name], {}
            extent = each.parameter.shape, region.start, region.stop
            if name in self._stored:
                record = self._record_of(name)
                state = without_nesting(record["rest"])
                if not record.get("common"):
                    state = {key: _cut(key, value, name, each) for key, value in state.items()}
                for key in record["elementwise"]:
                    state[key] = region.view(reader.elements(state_key(name, key), *extent))
                state = each.cast_state(state, record["dtype"])
            key = self._master_key(name)
            master = region.view(reader.elements(key, *extent)).float() if key else None
            self._loaded[each.parameter] = master, state
        self._load_extras = self.optimizer._extras.prepare(self._saved)

    def _replace_state(self) -> None:
        self.optimizer._load_states(self._loaded)
        self._load_extras()
        if self._saved["scaler"] is not None:
            self.optimizer._scaler.load_state_dict(self._saved["scaler"])


class MastersAlone:
    """For a load that leaves the optimizer's state as it is. It is used as an `OptimizerState`."""

    def __init__(self, optimizer: ShardedOptimizer, weights: Weights) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._owned = optimizer._refresh()

    def check(self, reader: Source) -> None:
        self._keys = {}
        for parameter, each in self._owned.items():
            source = reader.contents["weights"].get(self._weights.name_of(parameter))
            if source and master_key(source) in reader and each.rounds(torch.float32):
                self._keys[each] = master_key(source)

    def make_room(self) -> None:
        self._optimizer._give_homes(self._keys, "bucketred.load", settles=False)

    def read(self, reader: Source) -> None:
        self._masters = {
            each: reader.as_rank(0).elements(key, each.parameter.shape, *each.region[:2])
            for each, key in self._keys.items()
        }

    def replace(self) -> None:
        while self._masters:
            OwnedParam.seed_master(*self._masters.popitem())


def _cut(key: str, value: Any, name: str, owned: OwnedParam) -> Any:
    """A record holds a tensor of some size if it is sparse, or does not follow the elements."""
    if isinstance(value, torch.Tensor) and value.dim() == 0:
        return value
    try:
        return owned.region.cut(key, value, owned.parameter.shape)
    except ValueError as error:
        raise Error(
            f"The checkpoint's state for {name} is not elementwise: {error}. Load it into an "
            "optimizer that is sharded with per_tensor=True, or into an ordinary one."
        ) from None
