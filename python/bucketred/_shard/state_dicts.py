"""Torch's form of an optimizer's state, in which a parameter is its position in the groups."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from bucketred._shard.lineup import Lineup
from bucketred._shard.part import Part
from bucketred._shard.scaler import Scaler

KEY = "bucketred"  # A dict without it is an ordinary optimizer's.
_FORMAT = 1

Groups = list[dict[str, Any]]


def _members(groups: Groups) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def _place_of(lineup: Lineup) -> list[int]:
    return [lineup.reducer.process_group.rank(), lineup.reducer.process_group.size()]


def marks_of(groups: Groups, lineup: Lineup, scaler: Scaler) -> dict[str, Any]:
    """What one rank's dict has beyond torch's."""
    found = [(number, lineup.slices.get(p)) for number, p in enumerate(_members(groups))]
    slices = {number: each for number, each in found if each}
    return {
        "format": _FORMAT,
        "place": _place_of(lineup),
        "slices": {number: [each.start, each.stop] for number, each in slices.items()},
        "masters": {n: each.master for n, each in slices.items() if each.master is not None},
        "scaler": scale_of(scaler),
    }


def scale_of(scaler: Scaler) -> dict[str, Any]:
    """With what only another kind of scaler uses, such as an engine's hysteresis."""
    return {**scaler.restored, **scaler.state_dict()}


def restore_scale(scaler: Scaler, state: dict[str, Any]) -> None:
    scaler.load_state_dict(state)
    scaler.restored = dict(state)


def cut_whole(states: Mapping[Any, Any], lineup: Lineup) -> dict[nn.Parameter, Part]:
    """From the `state` of an ordinary optimizer."""
    parts = {}
    for parameter, each in lineup.slices.items():
        try:
            state = states.get(parameter, {})
            parts[parameter] = Part.of_whole(state, parameter.shape, each.start, each.stop)
        except ValueError as error:
            raise ValueError(
                f"the optimizer's state does not fit {lineup.name_of(parameter)}: {error}. Use "
                "the state of an elementwise optimizer for this model."
            ) from None
    return parts


def parts_of(saved: Any, groups: Groups, lineup: Lineup) -> dict[nn.Parameter, Part]:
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
        return cut_whole(states, lineup)

    marks = saved[KEY]
    if marks["format"] != _FORMAT:
        raise ValueError(
            f"this state has format {marks['format']}, and this version of bucketred reads format "
            f"{_FORMAT}. Upgrade bucketred."
        )
    advice = "bucketred.save() and bucketred.load() keep all ranks' state, and cut it anew."
    if list(marks["place"]) != _place_of(lineup):
        rank, size = marks["place"]
        raise ValueError(f"this state has only the slices of rank {rank} of {size}. {advice}")
    parts = {}
    for parameter, each in lineup.slices.items():
        place, number = [each.start, each.stop], numbers[parameter]
        if list(marks["slices"].get(number, place)) != place:
            name = lineup.name_of(parameter)
            raise ValueError(f"this state has another slice of {name}. {advice}")
        master, state = copy.deepcopy((marks["masters"].get(number), states[parameter]))
        parts[parameter] = Part(each.start, each.stop, master, state)
    return parts


def load_options(saved: Mapping[str, Any], groups: Groups, scaler: Scaler) -> None:
    """In place, because the original optimizer's schedulers hold the same groups."""
    for group, options in zip(groups, saved["param_groups"], strict=True):
        group.update(copy.deepcopy({key: options[key] for key in options if key != "params"}))
    if KEY in saved:
        restore_scale(scaler, saved[KEY]["scaler"])
