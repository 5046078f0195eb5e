"""Several ordinary optimizers as one, with nothing sharded."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from bucketred._errors import Error
from bucketred._reducer.optimizer_steps import parameters_of

_OWN = "optimizers"  # In a state dict, what each has beyond its groups and its parameters' state.


class _States(collections.ChainMap[Any, Any]):
    def __getitem__(self, key: Any) -> Any:
        """A plain lookup would add the key to the first optimizer's defaultdict."""
        return next((each[key] for each in self.maps if key in each), {})


class OptimizerList(Optimizer):
    """It has the groups of all its optimizers, and steps those in their order."""

    _is_half_stepped = False  # Each of them has a record of its own.

    def __init__(self, optimizers: Sequence[Any]) -> None:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise Error("A list of optimizers must hold one torch.optim.Optimizer or more.")
        ids = [set(map(id, parameters_of(each))) for each in optimizers]
        if sum(map(len, ids)) > len(set().union(*ids)):
            raise Error("Two of the optimizers have the same parameter. Give it to one of them.")
        self.optimizers: list[Optimizer] = list(optimizers)
        # Torch's constructor would make groups and state of its own.
        self.__setstate__({"defaults": dict(getattr(optimizers[0], "defaults", {}))})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "optimizers": self.optimizers}

    def __getattr__(self, name: str) -> Callable[[], None]:
        """It has `train` and `eval` if one of its optimizers has, as schedule-free ones do."""
        members = self.optimizers if name in ("train", "eval") else ()
        if not (methods := [getattr(each, name) for each in members if hasattr(each, name)]):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def switch() -> None:
            for method in methods:
                method()

        return switch

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return _States(*(each.state for each in self.optimizers))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        chosen = 0
        if len(self.optimizers) > 1 and isinstance(param_group, dict):
            check_is_new(param_group, self.param_groups)
            chosen = best_for(param_group, self.optimizers)
        self.optimizers[chosen].add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in self.optimizers:
            each.zero_grad() if set_to_none else each.zero_grad(set_to_none=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:
            raise Error("Several optimizers cannot share a closure. Step each one by itself.")
        for each in self.optimizers:
            each.step()

    def state_dict(self) -> dict[str, Any]:
        """In torch's form, as if one optimizer had all the groups."""
        if len(self.optimizers) == 1:
            return self.optimizers[0].state_dict()
        states, groups, own, numbers = {}, [], [], itertools.count()
        for each in self.optimizers:
            whole = dict(each.state_dict())
            state = dict(whole.pop("state"))
            for group in whole.pop("param_groups"):
                renumbered = {old: next(numbers) for old in group["params"]}
                states.update({n: state.pop(old) for old, n in renumbered.items() if old in state})
                groups.append({**group, "params": [*renumbered.values()]})
            own.append({**whole, "state": state})
        return {"state": states, "param_groups": groups, _OWN: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(self.optimizers) == 1:
            return self.optimizers[0].load_state_dict(state_dict)
        states, saved = state_dict["state"], state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in each] for each in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"The saved groups have {theirs} parameters, and these optimizers' have {ours}. "
                "Make the same groups before you load."
            )
        remaining, extras = iter(saved), iter(state_dict.get(_OWN, ()))
        for each in self.optimizers:
            groups = [next(remaining) for _ in each.param_groups]
            own: dict[str, Any] = next(extras, {"state": {}})
            state = {n: states[n] for group in groups for n in group["params"] if n in states}
            each.load_state_dict({**own, "state": own["state"] | state, "param_groups": groups})


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """The user's own optimizers."""
    if not isinstance(optimizer, OptimizerList):
        return [optimizer]
    return [member for each in optimizer.optimizers for member in members_of(each)]


def check_is_new(group: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    """An optimizer compares a new group only with its own. An iterator in it becomes a list."""
    if not isinstance(group["params"], torch.Tensor | set):
        group["params"] = list(group["params"])
    if not {p for each in groups for p in each["params"]}.isdisjoint(_parameters_in(group)):
        raise ValueError("Some of these parameters are in a group already. Leave them out.")


def best_for(group: dict[str, Any], optimizers: Sequence[Optimizer]) -> int:
    """The last of those that suit the parameters, and know the most of the group's options."""
    are_matrices = all(parameter.dim() == 2 for parameter in _parameters_in(group))

    def fit(number: int) -> tuple[bool, int, int]:
        each = optimizers[number]
        suits = are_matrices or all(kind.__name__ != "Muon" for kind in type(each).__mro__)
        return suits, len(group.keys() & getattr(each, "defaults", {}).keys()), number

    return max(range(len(optimizers)), key=fit)


def _parameters_in(group: dict[str, Any]) -> list[torch.Tensor]:
    """Before an optimizer has taken the group, it may have one alone, or names beside them."""
    given = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    found = (each[1] if isinstance(each, tuple) else each for each in given)
    return [each for each in found if isinstance(each, torch.Tensor)]
