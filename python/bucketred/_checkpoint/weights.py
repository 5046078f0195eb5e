"""The module's side of a checkpoint: parameters, buffers, and the rest of its state dict."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._checkpoint.items import Items, TensorSlice, is_dense
from bucketred._checkpoint.quantised import QuantisedWeights, record_of
from bucketred._checkpoint.schema import master_key, weight_key
from bucketred._checkpoint.source import Source
from bucketred._compat import checkpoint as compat
from bucketred._compat import quantised
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._reducer import inner_shards
from bucketred._reducer.trained import Trained
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import writes
from bucketred._shard.unshard.sharded_param import ShardedTensor, copy_of, is_sharded

_SAME_MODEL = "Build the model as it was when it was saved."


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copies on the CPU of the whole weights and buffers, under the module's own names.

    Call it on every rank. Tied weights share one copy.
    """
    weights = Weights(wrapper_of(model))
    weights.sharding.check_filled()
    return weights.copy()


def wrapper_of(model: Any) -> DDP:
    wrapper = _compat.uncompiled(model)
    if not isinstance(wrapper, DDP):
        raise Error(
            f"The model is a {type(wrapper).__name__}. Pass what bucketred.DDP, bucketred.shard or "
            "bucketred.attach returned."
        )
    return wrapper


def some(names: Iterable[str]) -> str:
    first, *rest = names
    return f"{first} and {len(rest)} more" if rest else first


class Weights:
    """The one place where a module's values are read and replaced."""

    def __init__(self, wrapper: DDP) -> None:
        self._module = _compat.uncompiled(wrapper.module)
        _check_is_whole(self._module)
        self._reducer, self.sharding = wrapper._reducer, wrapper._reducer.listener(ShardState)
        self._live = self._module.state_dict(keep_vars=True)
        self.values = {plain_name(key): value for key, value in self._live.items()}
        self.quantised = QuantisedWeights(self._module, self.values)
        self._replicas = {id(p): p for p in wrapper._reducer.parameters().values()}
        self._names: dict[int, str] = {}  # Of a tied tensor, its first.
        for name, value in (*self.values.items(), *self._module.named_parameters()):
            if isinstance(value, torch.Tensor):
                self._names.setdefault(id(value), plain_name(name))

    def name_of(self, parameter: torch.Tensor) -> str | None:
        return self._names.get(id(parameter))

    def is_replica(self, value: Any) -> bool:
        return id(value) in self._replicas

    def trained(self) -> list[str]:
        """The names of those that this rank knows to have been trained."""
        return [self._names[id(each)] for each in self._reducer.listener(Trained).parameters()]

    def replicas_differ(self, items: Items) -> bool:
        names = (name for name, value in self.values.items() if self.is_replica(value))
        return any(weight_key(name) in items.differing for name in names)

    def copy(self, *, keep_sharded: bool = False) -> dict[str, Any]:
        tensors = {id(v): v for v in self._live.values() if isinstance(v, torch.Tensor)}
        copies = {
            key: each if keep_sharded and is_sharded(each) else copy_of(each, "cpu")
            for key, each in tensors.items()
        }
        return self._as_state_dict(
            copies[id(value)] if id(value) in copies else copy.deepcopy(value)
            for value in self._live.values()
        )

    def _as_state_dict(self, values: Iterable[Any]) -> dict[str, Any]:
        state = OrderedDict(zip(self._live, values, strict=True))
        compat.copy_versions(self._live, state)
        return state

    def describe(self, items: Items, omit_frozen: bool, trained: set[str]) -> dict[str, Any]:
        """Adds the values to `items`, and returns their part of the contents."""
        self.sharding.check_filled()
        stored, unshared, omitted, frozen = {}, [], list[str](), list[str]()
        for name, value in self.values.items():
            if self.is_frozen(name) and self._names.get(id(value)) not in trained:
                (omitted if omit_frozen else frozen).append(name)
                if omit_frozen:
                    continue
            stored[name] = self._names.get(id(value), name)
            if stored[name] != name:
                continue
            is_replica = self.is_replica(value)
            if isinstance(value, nn.Parameter) and not (is_replica or _storage_of(value)):
                unshared.append(name)
            if name in self.quantised.wrappers and not value.requires_grad:
                for key, part in self.quantised.wrappers[name].items():
                    _add(items, f"{name}.{key}", part, is_replica)
                value = record_of(value)
            _add(items, name, value, is_replica)
        return {"weights": stored, "omitted": omitted, "unshared": unshared, "frozen": frozen}

    def is_frozen(self, name: str) -> bool:
        """A quantised weight may keep its scales under its own name, or be packed in a tuple."""
        value = self.values.get(self.quantised.owners.get(name, name))
        for each in (value, self.values.get(name.rpartition(".")[0])):
            if isinstance(each, nn.Parameter):
                return not each.requires_grad
        parts = value if isinstance(value, tuple) else (value,)
        return any(isinstance(part, torch.Tensor) and part.is_quantized for part in parts)

    def _stored(self, reader: Source) -> dict[str, str]:
        """The names that both sides have, each with that of its data."""
        return {n: source for n, source in reader.contents["weights"].items() if n in self.values}

    def check(self, reader: Source, strict: bool) -> None:
        stored, omitted = self._stored(reader), set(reader.contents["omitted"])
        absent = [name for name in reader.contents["weights"] if name not in stored]
        if absent and (strict or not stored):
            raise Error(f"The checkpoint has {some(absent)}, which the model lacks. {_SAME_MODEL}")
        absent = [name for name in self.values if name not in stored and name not in omitted]
        if absent and strict:
            raise Error(f"The model has {some(absent)}, which the checkpoint lacks. {_SAME_MODEL}")
        trained = (n for n, value in self.values.items() if getattr(value, "requires_grad", False))
        absent = [name for name in trained if name in omitted]
        if loose := [name for name in absent if self.name_of(self.values[name]) not in stored]:
            warnings.warn(
                f"The checkpoint omits {some(loose)} as frozen, and the model trains it. It keeps "
                "the value that it has now.",
                stacklevel=1,
            )
        if reader.is_resized:
            check_ranks_are_alike(reader)
        for name, source in stored.items():
            value = self.values[name]
            if isinstance(value, nn.Parameter):
                check_form(name, value, reader.form(weight_key(source)))
                if stored.get(first := self._names[id(value)], source) != source:
                    raise Error(
                        f"{name} is tied to {first} in the model, and not in the checkpoint. "
                        f"{_SAME_MODEL}"
                    )

    def view_for(self, value: Any, reader: Source) -> Source:
        """Replicas that differed stay so only on the same number of ranks, and unsharded."""
        is_common = self.is_replica(value) and (reader.is_resized or self.sharding.stage)
        return reader.as_rank(0) if is_common else reader

    def read(self, reader: Source) -> None:
        """Stages `slices`, this rank's of each sharded parameter, and `loaded`, a state dict on the
        host. For those parameters, and for what is omitted, that has the module's own values."""
        state, by_source = dict(self.values), {}
        self.slices: dict[torch.Tensor, torch.Tensor] = {}
        stored, owners = self._stored(reader), self.quantised.owners
        for name, source in stored.items():
            ours = self.values[name]
            view = self.view_for(self.values[owners.get(name, name)], reader)
            if name in owners:
                if owners[name] in stored:  # The scales go with the bits.
                    self._read_part(view, source, self.quantised.parts[name])
            elif name in self.quantised.wrappers and self._read_wrapper(view, source, ours):
                continue
            elif not _storage_of(ours):
                if source not in by_source:
                    by_source[source] = _read(view, source, ours)
                state[name] = by_source[source]
            elif ours not in self.slices:
                self.slices[ours] = staged(ours, _read(view, source, ours))
        self.loaded = self._as_state_dict(state.values())
        # Only loading can tell if the module takes any other state: modules interpret their extra
        # state themselves, and some resize a buffer to fit.
        own = {id(tensor) for tensor in (*self._module.parameters(), *self._module.buffers())}
        own.update(id(self.values[name]) for name in owners)
        surely_fits = all(
            id(old) in own and (old is new or (is_dense(new) and new.shape == old.shape))
            for old, new in zip(self._live.values(), state.values(), strict=True)
        )
        self.backup = None if surely_fits else self.copy(keep_sharded=True)
        # A save that omitted frozen parameters kept these, so the next one must.
        self._kept = reader.contents["weights"] if reader.contents["omitted"] else ()

    def _read_part(self, reader: Source, name: str, part: torch.Tensor) -> None:
        key = weight_key(name)
        if key not in reader or (saved := reader.form(key)) is None:
            raise Error(f"{name} is not a plain tensor in the checkpoint. {_SAME_MODEL}")
        if quantised.holds_offset(name):
            self.slices[part] = offset_in(name, reader.value(key))
        else:
            check_form(name, part, saved)
            self._stage_part(part, reader.elements(key, part.shape, *range_of(part)))

    def _stage_part(self, part: torch.Tensor, flat: torch.Tensor) -> None:
        self.slices[part] = flat if _storage_of(part) else flat.view(part.shape)

    def _read_wrapper(self, reader: Source, name: str, ours: torch.Tensor) -> bool:
        """Returns false if the checkpoint has what only the wrapper's own class can convert."""
        key = weight_key(name)
        saved: Any = reader.value(key) if reader.form(key) is None else None
        is_pickled = quantised.is_wrapper(saved)
        if not isinstance(saved, dict) and not (is_pickled and is_sharded(ours)):
            return False
        if (record := record_of(saved) if is_pickled else saved) != record_of(ours):
            raise Error(
                f"{name} is {record!s:.200} in the checkpoint and {record_of(ours)} in the model. "
                f"{_SAME_MODEL}"
            )
        pickled = quantised.parts_of(saved)
        for key, part in quantised.parts_of(ours).items():
            if is_pickled:
                check_form(f"{name}.{key}", part, pickled[key])
                self._stage_part(part, pickled[key].reshape(-1)[slice(*range_of(part))].clone())
            else:
                self._read_part(reader, f"{name}.{key}", part)
        return True

    def finish_loading(self) -> None:
        kept = [p for p in map(self.values.get, self._kept) if isinstance(p, nn.Parameter)]
        self._reducer.listener(Trained).add(kept)
        for parameter in self._replicas.values():
            parameter.grad = None

    def write(self, values: dict[torch.Tensor, torch.Tensor], call: str) -> None:
        """Collective. For a sharded parameter, the value is this rank's slice."""
        reducer = self._reducer.connected()
        with writes.writing(reducer, writes.unshard_caches_of(values), call), torch.no_grad():
            for tensor, value in values.items():
                if storage := _storage_of(tensor):
                    storage.slice().copy_(value)
                    storage.is_uninitialized = False
                    torch.autograd.graph.increment_version(tensor)
                else:
                    tensor.copy_(value)

    def replace(self, state: dict[str, Any]) -> None:
        """Without the parts of quantised weights, which are for `write`."""
        state = copy.copy(state)
        for key, ours in self._live.items():
            is_kept = plain_name(key) in self.quantised.wrappers and state[key] is ours
            if is_kept or plain_name(key) in self.quantised.owners:
                del state[key]
        try:
            # The names are checked already. Some modules save keys that they do not load.
            result = self._module.load_state_dict(state, strict=False)
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise Error(f"The module refused the checkpoint: {reason}. {_SAME_MODEL}") from error
        # An override of `state_dict` may rename parameters, and leave loading as it was.
        for key in getattr(result, "unexpected_keys", ()):
            if isinstance(parameter := self._live.get(key), nn.Parameter):
                parameter.detach().copy_(state[key])


def _add(items: Items, name: str, value: Any, is_replica: bool) -> None:
    if not (storage := _storage_of(value)):
        items.add(weight_key(name), value, name, is_replica=is_replica)
    elif len(flat := storage.slice()):
        items.sharded[weight_key(name)] = TensorSlice(flat, storage.start(), value.shape)


def offset_in(name: str, settings: torch.Tensor) -> torch.Tensor:
    try:
        return quantised.offset_in(settings)
    except (ValueError, KeyError, TypeError):
        raise Error(f"{name} lacks the offset of nested statistics. {_SAME_MODEL}") from None


def range_of(target: torch.Tensor) -> tuple[int, int]:
    """The elements that this rank holds."""
    storage = _C.sharded_storage(target)
    start = storage.start() if storage else 0
    return start, start + (storage.slice() if storage else target).numel()


def staged(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """What to keep until `Weights.write`. An uninitialized parameter takes the values at once."""
    storage = _storage_of(target)
    return storage.slice().copy_(value) if storage and storage.is_uninitialized else value


def check_ranks_are_alike(reader: Source) -> None:
    contents = reader.contents
    if names := [name for name in contents["unshared"] if weight_key(name) in reader.differing]:
        raise Error(
            f"Each rank saved its own {some(names)}, which DDP was told to ignore. Such a "
            f"checkpoint can only be loaded, and on {contents['ranks']} ranks."
        )


def check_form(name: str, ours: torch.Tensor, saved: torch.Tensor | None) -> None:
    if saved is None:
        return
    are_floats = ours.is_floating_point() and saved.is_floating_point()
    are_floats &= not quantised.is_4bit(ours)  # Its type only holds bits.
    if ours.shape != saved.shape:
        forms = f"shape {list(saved.shape)} in the checkpoint and {list(ours.shape)}"
    elif ours.dtype != saved.dtype and not (are_floats or ours.is_complex() and saved.is_complex()):
        forms = f"dtype {saved.dtype} in the checkpoint and {ours.dtype}"
    else:
        return
    raise Error(f"{name} has {forms} in the model. {_SAME_MODEL}")


def _read(reader: Source, name: str, ours: Any) -> Any:
    """A weight that changes its dtype comes from the master, which has more bits."""
    key = weight_key(name)
    saved, storage = reader.form(key), _storage_of(ours)
    if saved is None and storage:
        raise Error(f"{name} is not a plain tensor in the checkpoint. {_SAME_MODEL}")
    if saved is None or not isinstance(ours, nn.Parameter):
        return reader.own_value(key)
    if ours.dtype != saved.dtype and master_key(name) in reader:
        key = master_key(name)
    if storage:
        return reader.elements(key, ours.shape, *range_of(ours)).to(ours.dtype)
    return reader.whole(key, ours.shape).to(ours.dtype)


def _storage_of(value: Any) -> _C.ShardedStorage | None:
    return _C.sharded_param_storage(value) if isinstance(value, ShardedTensor) else None


def plain_name(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != compat.COMPILED)


def _check_is_whole(module: nn.Module) -> None:
    for node in inner_shards.walk(module):
        tensors = {**_compat.own_parameters(node.module), **_compat.own_buffers(node.module)}
        has_slices = any(_compat.is_dtensor(t) or _compat.is_localized(t) for t in tensors.values())
        if node.is_unit or has_slices or _compat.displaced_parameters(node.module):
            raise Error(
                f"{node.prefix[:-1] or 'The module'} is sharded by FSDP or as DTensors, which "
                "bucketred's checkpoints do not cover. Use torch.distributed.checkpoint and its "
                "get_state_dict."
            )
        for key, tensor in tensors.items():
            if tensor is not None and (is_lazy(tensor) or tensor.is_meta):
                raise Error(
                    f"{node.prefix}{key} has no values yet. Run one forward of a lazy module "
                    "first, and move a module off the meta device."
                )
