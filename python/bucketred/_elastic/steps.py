"""The loop of `DDP.steps`, between whose steps replacements join."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from bucketred._comm.agreement import agree
from bucketred._elastic.catch_up import CatchUp
from bucketred._elastic.handover import Handover
from bucketred._elastic.listener import announce_ranks
from bucketred._elastic.membership import ElasticMembership
from bucketred._elastic.transfer import search
from bucketred._elastic.transfer.script import Notes
from bucketred._elastic.transfer.state import PLAIN, TrainingState
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.reducer import Reducer, reducers_of

_CALL = "steps()"
_WELCOME = "the admission of a replacement in steps()"


class _Start:
    """How things stood when the loop began."""

    def __init__(self, group: ReducerGroup, carried: Mapping[str, Any]) -> None:
        self.counts = [
            (each, each.finished) for each in optimizer_steps.all_steps() if each.finished
        ]
        self.notes = Notes([reducer.tensors for reducer in reducers_of(group)], carried)


def steps(reducer: Reducer, start: Any, stop: Any, carried: Mapping[str, Any]) -> Iterator[int]:
    group = reducer.connected().group
    membership = group.membership if isinstance(group.membership, ElasticMembership) else None
    try:
        start, stop = _whole(start, "start"), None if stop is None else _whole(stop, "stop")
        for name, each in carried.items():
            _check_can_carry(name, each)
        if membership:
            _check_can_send(group, carried)
    except TypeError as error:
        if membership:
            agree(group.native, _CALL, problem=error)
        raise
    if membership is None:
        return itertools.count(start) if stop is None else iter(range(start, stop))
    same = {"start": start, "stop": stop, "What steps() carries": sorted(carried)}
    agree(group.native, _CALL, same=same)
    membership.loops += 1
    if membership.settled.ranks[0] == membership.watcher.me.rank:
        membership.invite_replacements()
    return _loop(group, membership, start, stop, carried)


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}. Give steps() a whole number.") from None


def _check_can_carry(name: str, value: Any) -> None:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (has_state or isinstance(value, dict)):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Give steps() objects with state_dict() and "
            "load_state_dict(), such as an optimizer, or dicts."
        )


def _check_can_send(group: ReducerGroup, carried: Mapping[str, Any]) -> None:
    """Raises now what a replacement would meet later. It makes no search."""
    owners = [reducer.tensors for reducer in reducers_of(group)]
    found = search.describe(owners, carried, carried.values())
    try:
        TrainingState(owners, carried, found=found).check()
    except TypeError as error:
        raise TypeError(f"{error}, which cannot be sent to a replacement. {PLAIN}") from None


def _prepare(group: ReducerGroup, carried: Mapping[str, Any], start: _Start, step: int) -> Handover:
    assert isinstance(group.membership, ElasticMembership)
    reducers = reducers_of(group)
    setup: dict[str, object] = {
        "The number of calls of steps()": group.membership.loops,
        "What steps() carries": {name: type(carried[name]).__name__ for name in sorted(carried)},
        "The list of wrappers": [reducer.number for reducer in reducers],
    }
    for reducer in reducers:
        shared = reducer.shared_settings.items()
        setup |= {f"{name} of wrapper {reducer.number}": value for name, value in shared}
    owners = [reducer.tensors for reducer in reducers]
    retired = [each.optimizer() for each, count in start.counts if each.finished == count]
    state = TrainingState(
        owners, carried, setup, retired=retired, for_newcomer=True, notes=start.notes
    )
    return Handover(state, step)


def _loop(
    group: ReducerGroup,
    membership: ElasticMembership,
    step: int,
    stop: int | None,
    carried: Mapping[str, Any],
) -> Iterator[int]:
    start = _Start(group, carried)
    if membership.is_outside:
        membership.watcher.be_admitted()
        step = _meet(group, membership, _prepare(group, carried, start, step))
    elif stop is None or step < stop:
        _pass_boundary(group, membership, carried, start, step)
    while stop is None or step < stop:
        announce_ranks(group)
        yield step
        step += 1
        if stop is None or step < stop:
            _pass_boundary(group, membership, carried, start, step)


def _pass_boundary(
    group: ReducerGroup,
    membership: ElasticMembership,
    carried: Mapping[str, Any],
    start: _Start,
    step: int,
) -> None:
    watcher = membership.watcher
    if not CatchUp.of(group).meet(
        group, lambda: group.native.pass_boundary(watcher.is_join_requested())
    ):
        return
    # Gradients that differ between the ranks are no state that a peer could give.
    if any(agree(group.native, _WELCOME, group.native.is_accumulating()).values()):
        return
    watcher.forget_knocks()
    try:
        handover = _prepare(group, carried, start, step)
    except Exception as error:
        handover = Handover(error, step)
    # The first of two transactions tells each rank that all have said this.
    watcher.voter.welcomes, membership.hand_over = watcher.voter.committed + 1, handover.run
    agree(group.native, _WELCOME)
    membership.end_generation()
    _meet(group, membership, handover)


def _meet(group: ReducerGroup, membership: ElasticMembership, handover: Handover) -> int:
    membership.hand_over = handover.run
    try:
        agree(group.native, _WELCOME)
    finally:
        membership.hand_over = membership.watcher.voter.welcomes = None
    return handover.step
