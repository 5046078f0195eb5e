"""The loop of `DDP.steps`, between whose steps replacements join."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from bucketred._comm.agreement import agree
from bucketred._elastic.catch_up import CatchUp
from bucketred._elastic.communicators import ElasticCommunicators
from bucketred._elastic.listener import announce_ranks
from bucketred._elastic.membership import ElasticMembership
from bucketred._elastic.records import Generation
from bucketred._elastic.transfer.script import ScriptBaseline
from bucketred._elastic.transfer.state import HostChannel, TrainingState, send_problem
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.reducer import Reducer, reducers_of
from bucketred._reducer.tensors import ModuleTensors

_CALL = "steps()"
_ADMISSION = "the admission of a replacement in steps()"


def steps(reducer: Reducer, start: Any, stop: Any, carried: Mapping[str, Any]) -> Iterator[int]:
    group = reducer.connected().group
    membership = group.membership
    try:
        start, stop = _whole(start, "start"), None if stop is None else _whole(stop, "stop")
        for name, value in carried.items():
            has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
            if not (has_state or isinstance(value, dict)):
                raise TypeError(
                    f"{name} is a {type(value).__name__}. Give steps() objects with state_dict() "
                    "and load_state_dict(), such as an optimizer, or dicts."
                )
        if membership.survives_loss:  # What a replacement would meet later is raised now.
            TrainingState(_tensors_of(group), carried, among=carried.values()).check()
    except TypeError as error:
        if membership.survives_loss:
            agree(group.native, _CALL, problem=error)
        raise
    if not isinstance(membership, ElasticMembership):
        return itertools.count(start) if stop is None else iter(range(start, stop))
    same = {"start": start, "stop": stop, "What steps() carries": sorted(carried)}
    agree(group.native, _CALL, same=same)
    membership.loops += 1
    if membership.ranks[0] == membership.mesh.global_rank:
        with contextlib.suppress(RuntimeError):  # A store that is lost matters at the next loss.
            spans_all = len(membership.mesh.ranks) == dist.get_world_size()
            membership.directory.invite_replacements(spans_all)
    return _Loop(group, membership, carried).run(start, stop)


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}. Give steps() a whole number.") from None


def _tensors_of(group: ReducerGroup) -> list[ModuleTensors]:
    return [reducer.tensors for reducer in reducers_of(group)]


@dataclass
class _Handover:
    """Gives replacements all that training has changed, from the lowest rank that has it."""

    state: TrainingState | Exception  # Why a member could not find it, which must not end the job.
    step: int

    def run(self, communicators: ElasticCommunicators, generation: Generation) -> None:
        """A replacement that does not fit raises, and the others go on without it."""
        newcomers = [generation.members.index(member) for member in generation.newcomers]
        source = min(set(range(len(generation.members))) - set(newcomers))
        if isinstance(self.state, Exception):
            if communicators.mesh.rank == source:
                send_problem(HostChannel(communicators), newcomers, self.state)
        elif communicators.mesh.rank == source:
            self.state.send(HostChannel(communicators), newcomers, self.step)
        elif communicators.mesh.rank in newcomers:
            self.step = self.state.receive(HostChannel(communicators), source)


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
        self._baseline = ScriptBaseline(_tensors_of(self.group), self.carried)
        if has_just_joined := self.membership.is_outside:
            self.membership.regrouper.await_admission()
            step = self._hand_over(_Handover(self._state(), step))
        while stop is None or step < stop:
            if not has_just_joined:
                self._admit_replacements(step)
            announce_ranks(self.group)
            yield step
            step, has_just_joined = step + 1, False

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
        regrouper.join_requests = set()
        try:
            handover = _Handover(self._state(), step)
        except Exception as error:
            handover = _Handover(error, step)
        # A regroup admits replacements only if every member is ready for them. So all say that, a
        # transaction tells each that all have, and only then do they end the generation.
        regrouper.voter.welcomes = regrouper.voter.committed + 1
        self.membership.hand_over = handover.run
        agree(native, _ADMISSION)
        self.membership.end_generation()
        self._hand_over(handover)

    def _hand_over(self, handover: _Handover) -> int:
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
        wrappers = _tensors_of(self.group)
        retired = [each.optimizer() for each, count in self._counts if each.finished == count]
        return TrainingState(
            wrappers, carried, setup, retired=retired, for_newcomer=True, baseline=self._baseline
        )
