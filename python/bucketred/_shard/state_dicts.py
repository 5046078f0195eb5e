"""Torch's form of an optimizer's state, in which a parameter is its position in the groups."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from bucketred._shard.owned_param import Groups, OwnedState, ParamTable

KEY = "bucketred"  # A dict without it is an ordinary optimizer's.
_FORMAT = 1


class WatchedDict(dict[str, Any]):
    """Sets `stored` once the thread that made it has pickled it, and not only read it. Its copies
    and pickles are ordinary, so `torch.load` takes them with `weights_only`."""

    def __init__(self, items: Any = (), stored: threading.Event | None = None) -> None:
        super().__init__(items)
        self._stored, self._thread = stored, threading.get_ident()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A thread in the background gets here in another step on each rank.
        if self._stored and threading.get_ident() == self._thread:
            self._stored.set()
        return OrderedDict, (), None, None, iter(self.items())

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)


def _members(groups: Groups) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def _rank_and_size(table: ParamTable) -> list[int]:
    return [table.reducer.process_group.rank(), table.reducer.process_group.size()]


def shard_info(groups: Groups, table: ParamTable, scaler: dict[str, Any]) -> dict[str, Any]:
    """What one rank's dict has beyond torch's, under `KEY`."""
    owned = {n: table.owned[p] for n, p in enumerate(_members(groups)) if p in table.owned}
    return {
        "format": _FORMAT,
        "place": _rank_and_size(table),
        "slices": {n: [each.region.start, each.region.stop] for n, each in owned.items()},
        "masters": {n: each.master for n, each in owned.items() if each.master is not None},
        "scaler": scaler,
    }


def cut_whole(states: Mapping[Any, Any], table: ParamTable) -> dict[nn.Parameter, OwnedState]:
    """From the `state` of an ordinary optimizer."""
    result: dict[nn.Parameter, OwnedState] = {}
    for parameter, each in table.owned.items():
        entries = states.get(parameter, {}).items()
        try:
            state = {key: each.region.cut(key, value, parameter.shape) for key, value in entries}
        except ValueError as error:
            raise ValueError(
                f"the optimizer's state does not fit {table.name_of(parameter)}: {error}. Use "
                "the state of an elementwise optimizer for this model."
            ) from None
        result[parameter] = None, state
    return result


def parse(saved: Any, groups: Groups, table: ParamTable) -> dict[nn.Parameter, OwnedState]:
    """Changes nothing. A ValueError has a message that follows "On rank 1, "."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("this is no optimizer's state. Pass what state_dict() returned.")
    theirs, ours = ([len(g["params"]) for g in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ValueError(
            f"the saved groups have {theirs} parameters, and this optimizer's have {ours}. Make "
            "the same groups before you load."
        )
    numbers = dict(zip(_members(groups), _members(saved["param_groups"]), strict=True))
    states = {parameter: saved["state"].get(number, {}) for parameter, number in numbers.items()}
    if KEY not in saved:
        return cut_whole(states, table)

    info = saved[KEY]
    if info["format"] != _FORMAT:
        raise ValueError(
            f"this state has format {info['format']}, and this version of bucketred reads format "
            f"{_FORMAT}. Upgrade bucketred."
        )
    advice = "bucketred.save() and bucketred.load() keep all ranks' state, and cut it anew."
    if list(info["place"]) != _rank_and_size(table):
        rank, size = info["place"]
        raise ValueError(f"this state has only the slices of rank {rank} of {size}. {advice}")
    result = {}
    for parameter, each in table.owned.items():
        bounds, number = [each.region.start, each.region.stop], numbers[parameter]
        if list(info["slices"].get(number, bounds)) != bounds:
            name = table.name_of(parameter)
            raise ValueError(f"this state has another slice of {name}. {advice}")
        result[parameter] = copy.deepcopy((info["masters"].get(number), states[parameter]))
    return result
