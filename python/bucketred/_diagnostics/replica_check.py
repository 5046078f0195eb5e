"""`check_replicas_every`: whether the ranks still hold the same weights.

The ranks must agree on when to check, and only some of them may have stepped an optimizer. So they
count what they do together: rounds, or a sharded optimizer's steps. A replacement has counted from
its own start, so with `min_ranks` they ask each other in every round.

No error of one rank's may keep it from a check. So all checks come before whatever else follows a
round, and the error of a comm hook, which runs earlier still, waits for them.
"""

import weakref
from typing import Any

from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._diagnostics.digests import digests_of, find_splits
from bucketred._errors import Error, MismatchError
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer, clear_all_gradients, reducers_of
from bucketred._shard.unshard.sharded_param import is_sharded

_CALL = "the check of check_replicas_every"
_SHOWN = 4
_CAUSES = (
    "Likely causes: a step on gradients that no round has seen; a step that only some ranks took; "
    "a learning rate, clipping, loss scale or noise that differs between ranks; weights that were "
    "loaded or edited on some ranks only, or init_sync=False; faulty memory. This step's gradients "
    "are cleared. Remove the cause, and load a checkpoint on every rank, or broadcast one rank's "
    "weights and optimizer state."
)

# The groups in which some wrapper has had the option.
_checked_groups: "weakref.WeakSet[ReducerGroup]" = weakref.WeakSet()


class ReplicaCheck(Listener):
    """Each wrapper has one, because a round's first wrapper runs the checks of all."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._rounds = 0  # The completed rounds, at the last `_has_new_round`.
        self._steps = 0  # Since the last check.
        self._deferred: Exception | None = None  # A comm hook's error, to raise after the checks.

    def shared_settings(self) -> dict[str, object]:
        return {"check_replicas_every": self._every}

    def on_connect(self, reducer: Reducer) -> None:
        self._rounds = self._steps = 0
        if self._every:
            _checked_groups.add(reducer.group)

    def defer_comm_hook_error(self, reducer: Reducer, error: Exception) -> bool:
        if is_checked := reducer.is_open and reducer.group in _checked_groups:
            self._deferred = error
        return is_checked

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        if not (_checked_groups and reducer.group in _checked_groups):
            return
        checks = {each: each.listener(ReplicaCheck) for each in reducers_of(reducer.group)}
        deferred = None
        for check in checks.values():
            deferred, check._deferred = deferred or check._deferred, None
        for each in [r for r, check in checks.items() if check._has_new_round(r) and not is_void]:
            is_due = checks[each]._count_step()
            if each.group.membership.survives_loss:
                is_due = any(each.agree(_CALL, is_due))
            if is_due:
                checks[each]._check(each, deferred)
        if deferred:
            raise deferred

    def on_sharded_step(self, reducer: Reducer) -> None:
        """The step would overwrite the evidence with the values of each slice's owner."""
        if self._count_step():
            self._check(reducer, None)

    def _has_new_round(self, reducer: Reducer) -> bool:
        if not self._every or reducer.settings.stage:
            return False
        stats = reducer.stats()
        before, self._rounds = self._rounds, stats["rounds"] - stats["aborted_rounds"]
        return self._rounds > before

    def _count_step(self) -> bool:
        """Returns whether a check is due."""
        self._steps += 1
        return self._every is not None and self._steps >= self._every

    def _check(self, reducer: Reducer, deferred: Exception | None) -> None:
        self._steps = 0
        if error := _error_of(reducer.agree_by_rank(_CALL, _answer(reducer))):
            clear_all_gradients(reducer.group)
            raise error from deferred


def _answer(reducer: Reducer) -> dict[str, str] | str | None:
    """Digests by name, or what went wrong. A rank that has joined is behind, and gives neither."""
    if reducer.group.join_sync.is_open and _compat.has_joined():
        return None
    try:
        named = reducer.tensors.replicated.items()
        whole = {name: p for name, p in named if not is_sharded(p)}
        return digests_of({name: p for name, p in whole.items() if not (is_lazy(p) or p.is_meta)})
    except Exception as error:  # The others are waiting for an answer.
        return f"{type(error).__name__}: {error}".partition("\n")[0][:400]


def _error_of(answers: dict[int, Any]) -> Error | None:
    if failure := next((each for each in answers.values() if isinstance(each, str)), None):
        ranks = [rank for rank, each in answers.items() if each == failure]
        return Error(
            f"check_replicas_every could not read the weights on {_C.name_ranks(ranks)} "
            f"({failure}). This step's gradients are cleared. Remove the cause, or leave "
            "the option out."
        )
    by_rank = {rank: digests for rank, digests in answers.items() if digests}
    if not (splits := find_splits(by_rank)):
        return None
    named = [f"{name} differs between {_name_parties(splits[name])}" for name in splits]
    if len(named) > _SHOWN:
        total = len(set().union(*by_rank.values()))
        named[_SHOWN:] = [f"and {len(named) - _SHOWN} more of {total} parameters differ"]
    return MismatchError(f"The ranks' weights differ: {'; '.join(named)}. {_CAUSES}")


def _name_parties(parties: list[list[int]]) -> str:
    largest = sorted(parties, key=lambda ranks: (-len(ranks), ranks))[:_SHOWN]
    return " and ".join([*map(_C.name_ranks, largest), *["others"] * (len(parties) > _SHOWN)])
