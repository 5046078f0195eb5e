"""Torch's form of an optimizer's state, in which a parameter is its position in the groups."""

import base64
import copy
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer
from bucketred._shard.owned_param import Groups, OwnedParam, OwnedState, ParamTable
from bucketred._util import serialize

CALL = "load_state_dict()"
KEY = "bucketred"  # A dict without it is an ordinary optimizer's.
_FORMAT = 1
_ADVICE = "bucketred.save() and bucketred.load() keep all ranks' state, and cut it anew."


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


def _rank_and_size(reducer: Reducer) -> list[int]:
    return [reducer.process_group.rank(), reducer.process_group.size()]


def shard_info(groups: Groups, table: ParamTable, scaler: dict[str, Any]) -> dict[str, Any]:
    """What one rank's dict has beyond torch's, under `KEY`."""
    owned = {n: table.owned[p] for n, p in enumerate(_members(groups)) if p in table.owned}
    return {
        "format": _FORMAT,
        "place": _rank_and_size(table.reducer),
        "slices": {n: [each.region.start, each.region.stop] for n, each in owned.items()},
        "masters": {n: each.master for n, each in owned.items() if each.master is not None},
        "homes": {n: each.home for n, each in owned.items() if each.is_whole},
        "dtypes": {n: each.dtype for n, each in owned.items()},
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
                "the state of this kind of optimizer, for this model."
            ) from None
        result[parameter] = None, state
    return result


class Parsed:
    """A state dict as one rank is to load it. Making one changes nothing. Its ValueError has a
    message that follows "On rank 1, "."""

    def __init__(self, saved: Any, groups: Groups, table: ParamTable) -> None:
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ValueError("this is no optimizer's state. Pass what state_dict() returned.")
        theirs, ours = (
            [len(g["params"]) for g in each] for each in (saved["param_groups"], groups)
        )
        if theirs != ours:
            raise ValueError(
                f"the saved groups have {theirs} parameters, and this optimizer's have {ours}. "
                "Make the same groups before you load."
            )
        self._table, self._info = table, saved.get(KEY)
        numbers = dict(zip(_members(groups), _members(saved["param_groups"]), strict=True))
        self._numbers = {each: numbers[parameter] for parameter, each in table.owned.items()}
        self._states = {
            parameter: compat.without_nesting(saved["state"].get(number, {}))
            for parameter, number in numbers.items()
        }
        self.extras = {
            "loose": compat.named_entries(saved["state"]),
            "custom": {key: saved[key] for key in saved.keys() - {"state", "param_groups", KEY}},
            "attributes": (self._info or {}).get("attributes"),
        }
        self.homes: dict[OwnedParam, int | None] = {}  # As the dict has them.
        self.homeless: list[OwnedParam] = []  # Whole tensors that will have state, wherever.
        if self._info is None:
            self._cut = cut_whole(self._states, table)
            self.homeless = [e for e in self._numbers if e.is_whole and self._states[e.parameter]]
        else:
            self._check_regions(self._info)

    def _check_regions(self, info: Mapping[str, Any]) -> None:
        check_place(info, self._table.reducer)
        homes = info.get("homes", {})
        for each, number in self._numbers.items():
            bounds = [each.region.start, each.region.stop]
            if each.is_whole and number in homes:
                self.homes[each] = homes[number]
            elif each.is_whole:
                self.homeless += [each] * (number in info["slices"])
            elif number in homes or list(info["slices"].get(number, bounds)) != bounds:
                name = self._table.name_of(each.parameter)
                raise ValueError(f"this state has another slice of {name}. {_ADVICE}")

    def states(self) -> dict[nn.Parameter, OwnedState]:
        """Collective. Call it once the homeless have their homes."""
        result, info, sliced = {}, self._info, set(self.homeless)
        for each, number in self._numbers.items():
            parameter, state = each.parameter, self._states[each.parameter]
            if info is None:  # As in torch, all floating state takes the stepped tensor's type.
                master, state = self._cut[parameter]
                floats = (
                    t for t in compat.tensors_in(state) if t.dtype.to_real().is_floating_point
                )
                dtypes = {tensor.dtype for tensor in floats}
            else:
                master, dtypes = info["masters"].get(number), {info.get("dtypes", {}).get(number)}
                if each in sliced:
                    master, state = join_slices(self._table.reducer, info, number, parameter, state)
            if self.homes.get(each, each.home) in (None, self._table.home_layout.rank):
                master, state = compat.map_tensors(_copy_of, (master, state))
                for dtype in filter(None, dtypes):
                    state = each.cast_state(state, dtype)
                result[parameter] = master, state
        return result


def check_place(info: Mapping[str, Any], reducer: Reducer) -> None:
    if info["format"] != _FORMAT:
        raise ValueError(
            f"this state has format {info['format']}, and this version of bucketred reads format "
            f"{_FORMAT}. Upgrade bucketred."
        )
    if list(info["place"]) != _rank_and_size(reducer):
        rank, size = info["place"]
        raise ValueError(f"this state has only the slices of rank {rank} of {size}. {_ADVICE}")


def join_slices(
    reducer: Reducer, info: Mapping[str, Any], number: int, parameter: torch.Tensor, state: Any
) -> OwnedState:
    """Collective. A parameter's whole master and state, from the ranks' dicts of flat slices."""
    start, stop = info["slices"].get(number, (0, 0))
    mine = serialize.encode([start, stop - start, info["masters"].get(number), state], "The state")
    texts = reducer.agree(CALL, base64.b64encode(mine).decode())
    every = (serialize.decode(base64.b64decode(text), "state") for text in texts)
    parts = sorted((part for part in every if part[1]), key=lambda part: part[0])

    def join(key: str, values: list[Any]) -> Any:
        if [getattr(value, "shape", None) for value in values] == [(part[1],) for part in parts]:
            return torch.cat(values).view(parameter.shape)
        for tensors in zip(*map(compat.tensors_in, values), strict=False):
            if tensors[0].dim() and not all(map(tensors[0].equal, tensors)):
                raise Error(
                    f"This state has {key!r} for each slice of a parameter, and the optimizer "
                    "steps whole tensors. Load the weights alone."
                )
        return values[0]

    if not parts:
        return None, {}
    states = [part[3] for part in parts]
    whole = {key: join(key, [each[key] for each in states]) for key in states[0]}
    return join("master", [part[2] for part in parts]), whole


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """The subclasses that hold quantised state cannot be cloned."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor.detach().clone()
    copied: torch.Tensor = serialize.decode(serialize.encode(tensor, "The state"), "state")
    return copied
