"""What an unknown optimizer keeps beside its groups and its parameters' state, such as a count of
its steps. All ranks have the same: see [Note: counters]."""

import collections
import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from bucketred._compat.optimizers import named_entries
from bucketred._shard import counters
from bucketred._shard.local_optimizer import LocalOptimizer
from bucketred._shard.optimizer_list import OptimizerList

_initial: "weakref.WeakKeyDictionary[Optimizer, dict[str, Any]]" = weakref.WeakKeyDictionary()


def watch_attributes(optimizer: Optimizer) -> None:
    """From now on, checkpoints hold those that have changed, as few classes save them. The others
    are left out, since one may be the number of ranks."""
    if optimizer not in _initial:
        _initial[optimizer] = copy.deepcopy(_counters_in(vars(optimizer)))


def changed_attributes(optimizer: Optimizer) -> dict[str, Any]:
    if (initial := _initial.get(optimizer)) is None:
        return {}
    now = _counters_in(vars(optimizer)).items()
    return {k: v for k, v in now if k not in initial or not counters.are_equal(v, initial[k])}


def load_attributes(optimizer: Optimizer, changed: dict[str, Any]) -> None:
    if changed:
        watch_attributes(optimizer)
        _set_counters(optimizer, changed)


def _counters_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """An object that only holds numbers is a dict of those."""
    found = (item for item in attributes.items() if counters.is_counter(*item))
    return {key: counters.contents_of(value) for key, value in found}


def _set_counters(optimizer: Optimizer, values: dict[str, Any]) -> None:
    for key, value in _counters_in(values).items():
        old = vars(optimizer).get(key)
        if isinstance(value, dict) and counters.contents_of(old) is not old:
            vars(new := copy.copy(old)).update(value)  # A copy of the optimizer may share the old.
            value = new
        vars(optimizer)[key] = value


class Extras:
    """Those of a sharded optimizer's members. They go through the class's own `state_dict` and
    `load_state_dict`, so that an ordinary optimizer finds them there."""

    def __init__(self, members: list[LocalOptimizer]) -> None:
        self._members = members
        self.exist = any(each.traits.is_vouched and each.traits.has_counters for each in members)
        for each in (each for each in members if each.traits.is_vouched):
            watch_attributes(each.original)

    def _copies(self) -> list[Optimizer]:
        """Without their parameters' state."""
        copies = [each.copy() for each in self._members]
        for member, each in zip(self._members, copies, strict=True):
            each.param_groups = [dict(group) for group in member.original.param_groups]
            each.state.update(named_entries(member.original.state))
        return copies

    def describe(self) -> dict[str, Any]:
        """`loose` and `custom` are a state dict's entries in its `state` and beside that."""
        custom = dict(OptimizerList(self._copies()).state_dict())
        del custom["param_groups"]
        changed = [changed_attributes(each.original) for each in self._members]
        return {
            "loose": named_entries(custom.pop("state")),
            "custom": custom,
            "attributes": changed,
        }

    def prepare(self, saved: dict[str, Any]) -> Callable[[], None]:
        """Changes nothing. Returns what puts them in place."""
        if not self.exist:
            return lambda: None
        saved = copy.deepcopy({key: saved.get(key) for key in ("loose", "custom", "attributes")})
        whole = OptimizerList(copies := self._copies())
        befores = [dict(vars(each)) for each in copies]
        for each, member in zip(copies, self._members, strict=True):
            initial = _initial.get(member.original, {})
            changed = changed_attributes(member.original).keys() & initial.keys()
            _set_counters(each, copy.deepcopy({key: initial[key] for key in changed}))
        fresh = whole.state_dict()
        try:
            whole.load_state_dict(
                {**fresh, **saved["custom"], "state": fresh["state"] | saved["loose"]}
            )
        except Exception as error:
            raise ValueError(f"the optimizer refuses its own entries ({error!r:.200}).") from error
        for each, attributes in zip(copies, saved["attributes"] or (), strict=False):
            _set_counters(each, attributes)

        def put_in_place() -> None:
            for member, loaded, before in zip(self._members, copies, befores, strict=True):
                if member.traits.is_vouched:
                    new = {k: v for k, v in vars(loaded).items() if before.get(k, before) is not v}
                    new.pop("param_groups", None)
                    new["state"] = collections.defaultdict(dict, named_entries(loaded.state))
                    vars(member.original).update(new)

        return put_in_place
