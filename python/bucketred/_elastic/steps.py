"""The loop of `DDP.steps`, between whose steps replacements join."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bucketred._comm.agreement import agree
from bucketred._elastic.catch_up import CatchUp
from bucketred._elastic.handover import Handover
from bucketred._elastic.listener import announce_ranks
from bucketred._elastic.membership import ElasticMembership
from bucketred._elastic.transfer.script import ScriptBaseline
from bucketred._elastic.transfer.state import PLAIN, TrainingState
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.reducer import Reducer, reducers_of

_CALL = "steps()"
_ADMISSION = "the admission of a replacement in steps()"


def steps(reducer: Reducer, start: Any, stop: Any, carried: Mapping[str, Any]) -> Iterator[int]:
    group = reducer.connected().group
    if not isinstance(membership := group.membership, ElasticMembership):
        start, stop = _check_arguments(start, stop, carried)
        return itertools.count(start) if stop is None else iter(range(start, stop))
    try:
        start, stop = _check_arguments(start, stop, carried)
        _check_can_send(group, carried)
    except TypeError as error:
        agree(group.native, _CALL, problem=error)
    same = {"start": start, "stop": stop, "What steps() carries": sorted(carried)}
    agree(group.native, _CALL, same=same)
    membership.loops += 1
    if membership.ranks[0] == membership.mesh.global_rank:
        membership.invite_replacements()
    return _Loop(group, membership, carried).run(start, stop)


def _check_arguments(start: Any, stop: Any, carried: Mapping[str, Any]) -> tuple[int, int | None]:
    bounds = _whole(start, "start"), None if stop is None else _whole(stop, "stop")
    for name, value in carried.items():
        has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        if not (has_state or isinstance(value, dict)):
            raise TypeError(
                f"{name} is a {type(value).__name__}. Give steps() objects with state_dict() and "
                "load_state_dict(), such as an optimizer, or dicts."
            )
    return bounds


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}. Give steps() a whole number.") from None


def _check_can_send(group: ReducerGroup, carried: Mapping[str, Any]) -> None:
    """Raises now what a replacement would meet later. It looks only at what is carried."""
    wrappers = [reducer.tensors for reducer in reducers_of(group)]
    try:
        TrainingState(wrappers, carried, among=carried.values()).check()
    except TypeError as error:
        raise TypeError(f"{error}, which cannot be sent to a replacement. {PLAIN}") from None


@dataclass
class _Loop:
    """One use of `steps()` under `min_ranks`. Only the user's thread touches it."""

    group: ReducerGroup
    membership: ElasticMembership
    carried: Mapping[str, Any]

    def run(self, step: int, stop: int | None) -> Iterator[int]:
        # How things stand as the loop begins. An optimizer that steps no more after this is
        # retired, and a replacement need not have it.
        self._counts = [(s, s.finished) for s in optimizer_steps.all_steps() if s.finished]
        wrappers = [reducer.tensors for reducer in reducers_of(self.group)]
        self._baseline = ScriptBaseline(wrappers, self.carried)
        if self.membership.is_outside:
            self.membership.regrouper.await_admission()
            step = self._hand_over(Handover(self._state(), step))
        elif stop is None or step < stop:
            self._admit_replacements(step)
        while stop is None or step < stop:
            announce_ranks(self.group)
            yield step
            step += 1
            if stop is None or step < stop:
                self._admit_replacements(step)

    def _admit_replacements(self, step: int) -> None:
        """Collective, between two steps. It does more only if some rank has a join request."""
        native, regrouper = self.group.native, self.membership.regrouper
        if not CatchUp.of(self.group).run_outside_step(
            self.group, lambda: native.pass_boundary(regrouper.is_join_requested())
        ):
            return
        # Gradients that differ between the ranks are no state that a peer could give.
        if any(agree(native, _ADMISSION, native.is_accumulating()).values()):
            return
        regrouper.clear_join_requests()
        try:
            handover = Handover(self._state(), step)
        except Exception as error:
            handover = Handover(error, step)
        # A regroup admits replacements only if every member is ready for them. So all say that, a
        # transaction tells each that all have, and only then do they end the generation.
        regrouper.voter.welcomes = regrouper.voter.committed + 1
        self.membership.hand_over = handover.run
        agree(native, _ADMISSION)
        self.membership.end_generation()
        self._hand_over(handover)

    def _hand_over(self, handover: Handover) -> int:
        """Runs the transaction that connects the new generation. Returns the members' step."""
        self.membership.hand_over = handover.run
        try:
            agree(self.group.native, _ADMISSION)
        finally:
            self.membership.hand_over = self.membership.regrouper.voter.welcomes = None
        return handover.step

    def _state(self) -> TrainingState:
        reducers, carried = reducers_of(self.group), self.carried
        setup: dict[str, object] = {
            "The number of calls of steps()": self.membership.loops,
            "What steps() carries": {key: type(carried[key]).__name__ for key in sorted(carried)},
            "The list of wrappers": [reducer.number for reducer in reducers],
        }
        for reducer in reducers:
            shared = reducer.shared_settings.items()
            setup |= {f"{name} of wrapper {reducer.number}": value for name, value in shared}
        wrappers = [reducer.tensors for reducer in reducers]
        retired = [each.optimizer() for each, count in self._counts if each.finished == count]
        return TrainingState(
            wrappers, carried, setup, retired=retired, for_newcomer=True, baseline=self._baseline
        )
