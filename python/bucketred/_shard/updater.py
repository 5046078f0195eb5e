"""Runs the user's optimizers on all ranks, and gives the weights' holders the result."""

from collections.abc import Callable
from typing import Any

import torch

from bucketred import _C
from bucketred._comm.agreement import Problem
from bucketred._errors import Error
from bucketred._shard.home_layout import Exchange
from bucketred._shard.members import Members
from bucketred._shard.owned_param import OwnedParam, ParamTable
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import writes


class Updater:
    """One sharded optimizer's, for the thread that steps it. All but `caches_of` is collective, and
    `call` is what the user has called."""

    def __init__(self, table: ParamTable, members: Members) -> None:
        self._table, self._members, self._reducer = table, members, table.reducer
        self.is_half_done = False  # An update has begun, and has not finished on all ranks.

    def caches_of(self, owned: list[OwnedParam]) -> set[_C.UnshardCache]:
        """Call their `begin_writing`, then `agree`, then `run`. See [Note: writing shares]."""
        is_whole = self._reducer.listener(ShardState).unsharder is None
        return set() if is_whole else writes.unshard_caches_of(each.parameter for each in owned)

    @torch.inference_mode(False)
    def _plan_exchange(self, owned: list[OwnedParam], call: str, has_gradients: bool) -> Exchange:
        """If a rank lacks the memory, all raise, and no weight has changed. A step is then void."""
        problem: Problem = None
        try:
            shards = [each.shard for each in owned]
            exchange = Exchange(self._table.home_layout, shards, has_gradients)
            for part in filter(None, exchange.own_parts() if has_gradients else ()):
                self._members.reserve(self._owned(part))
        except RuntimeError as error:  # A CPU's allocator raises no OutOfMemoryError.
            self._members.buffer, reason = None, str(error).partition("\n")[0]
            problem = f"there is no room for whole tensors ({reason}). Free some memory."
            problem = torch.OutOfMemoryError(reason) if has_gradients else problem
        self._reducer.agree(call, problem=problem)
        return exchange

    def _owned(self, shards: list[_C.Shard]) -> list[OwnedParam]:
        return [self._table.owned[shard.parameter] for shard in shards]

    def run(
        self,
        owned: list[OwnedParam],
        states: dict[Any, Any],
        call: str,
        unscale: float | None,
    ) -> None:
        """Runs the method that `Members.begin` was given. It has gradients if `unscale` is set."""
        members, whole = self._members, [each for each in owned if each.is_whole]
        exchange = self._plan_exchange(whole, call, unscale is not None) if whole else None
        errors: list[BaseException] = []

        def attempt(action: Callable[[], None]) -> None:
            try:
                action()
            except BaseException as error:  # The others are gathering, and this rank must too.
                errors.append(error)

        def step(mine: list[OwnedParam]) -> None:
            if mine and not errors:
                members.step(mine, states, unscale)

        def step_some(begin: int, end: int) -> None:
            self.is_half_done = True
            if exchange and begin == 0:
                exchange.run(lambda shards: step(self._owned(shards)), attempt, writes=True)
            sliced = (each for each in owned[begin:end] if not each.is_whole)
            attempt(lambda: step([each for each in sliced if each.region.numel]))

        try:
            self._reducer.update([each.shard for each in owned], step_some)
        finally:
            members.buffer = exchange = None
        for each in owned:
            each.has_state = True
        mine = repr(errors[0])[:400] if errors else None, members.report(states)
        answers = writes.end_writing(self._reducer, self.caches_of(owned), call, mine)
        # The handler for a lack of memory in backward would go on as if the step were void.
        if errors and not isinstance(errors[0], torch.OutOfMemoryError):
            raise errors.pop()
        errors.clear()
        if failed := [rank for rank, (failure, _) in enumerate(answers) if failure]:
            raise Error(
                f"The optimizer raised on {_C.name_ranks(failed)} ({answers[failed[0]][0]}). All "
                "ranks have the same weights, but only some slices have taken this step. Remove "
                "the cause, and load a checkpoint if the run must be exact. Until then, or until "
                "a step has finished, no checkpoint can be saved."
            )
        members.end([report for _, report in answers])
        self.is_half_done = False

    def note_edits(self, call: str) -> None:
        """Shows the homes those weights that are sharded, for `OwnedParam.master_with_edits`."""
        housed = (e for e in self._table.owned.values() if e.home is not None and e.is_narrow)
        if not (owned := [each for each in housed if _C.sharded_storage(each.parameter)]):
            return
        exchange, problems = self._plan_exchange(owned, call, has_gradients=False), []

        def attempt(action: Callable[[], None]) -> None:
            try:
                action()
            except RuntimeError as error:
                problems.append(f"the masters cannot be compared with the weights: {error}")

        def visit(shards: list[_C.Shard]) -> None:
            for each in self._owned(shards):
                each.note_edits()

        self._reducer.run_collective(call, lambda: exchange.run(visit, attempt, writes=False))
        self._reducer.agree(call, problem=problems[0] if problems else None)
