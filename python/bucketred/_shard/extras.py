"""What an optimizer that `per_tensor=True` vouches for keeps beside its groups and its parameters'
state, such as a count of its steps. All ranks have the same: see [Note: counters]."""

import collections
import copy
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from bucketred._shard import counters
from bucketred._shard.local_optimizer import LocalOptimizer
from bucketred._shard.optimizer_list import OptimizerList


class Extras:
    """They go through the class's own `state_dict` and `load_state_dict`, so that an ordinary
    optimizer finds them there. Attributes that have changed are stored too, as few classes do."""

    def __init__(self, members: list[LocalOptimizer]) -> None:
        self._members = members
        self.exist = any(each.traits.is_vouched and each.traits.has_counters for each in members)
        self._initial = [copy.deepcopy(self._attributes_of(each)) for each in members]

    def _attributes_of(self, member: LocalOptimizer) -> dict[str, Any]:
        attributes = vars(member.original).items() if member.traits.is_vouched else ()
        return {key: value for key, value in attributes if counters.is_counter(key, value)}

    def _copies(self) -> list[Optimizer]:
        """Without their parameters' state."""
        copies = [each.copy() for each in self._members]
        for member, each in zip(self._members, copies, strict=True):
            each.param_groups = [dict(group) for group in member.original.param_groups]
            each.state.update(_loose(member.original.state))
        return copies

    def describe(self) -> dict[str, Any]:
        """`loose` and `custom` are a state dict's entries in its `state` and beside that."""
        custom = dict(OptimizerList(self._copies()).state_dict())
        del custom["param_groups"]
        changed = [
            {
                key: value
                for key, value in self._attributes_of(member).items()
                if key not in initial or not counters.are_equal(value, initial[key])
            }
            for member, initial in zip(self._members, self._initial, strict=True)
        ]
        return {"loose": _loose(custom.pop("state")), "custom": custom, "attributes": changed}

    def prepare(self, saved: dict[str, Any]) -> Callable[[], None]:
        """Changes nothing. Returns what puts them in place."""
        if not self.exist:
            return lambda: None
        saved = copy.deepcopy({key: saved.get(key) for key in ("loose", "custom", "attributes")})
        whole = OptimizerList(copies := self._copies())
        befores = [dict(vars(each)) for each in copies]
        for each, initial in zip(copies, self._initial, strict=True):
            vars(each).update(copy.deepcopy(initial))
        fresh = whole.state_dict()
        try:
            whole.load_state_dict(
                {**fresh, **saved["custom"], "state": fresh["state"] | saved["loose"]}
            )
        except Exception as error:
            raise ValueError(f"the optimizer refuses its own entries ({error!r:.200}).") from error
        for each, attributes in zip(copies, saved["attributes"] or (), strict=False):
            vars(each).update(attributes)

        def put_in_place() -> None:
            for member, loaded, before in zip(self._members, copies, befores, strict=True):
                if member.traits.is_vouched:
                    new = {k: v for k, v in vars(loaded).items() if before.get(k, before) is not v}
                    new.pop("param_groups", None)
                    new["state"] = collections.defaultdict(dict, _loose(loaded.state))
                    vars(member.original).update(new)

        return put_in_place


def _loose(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if isinstance(key, str)}
