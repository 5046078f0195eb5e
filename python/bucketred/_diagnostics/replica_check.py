"""`check_replicas_every`: whether the ranks still hold the same weights.

The ranks must agree on when to check, and only some of them may have stepped an optimizer. So they
count what they do together: rounds, or a sharded optimizer's steps. A replacement has counted from
its own start, so with `min_ranks` they ask each other in every round.

No error of one rank's may keep it from a check. So all checks come before whatever else follows a
round, and the error of a comm hook, which runs earlier still, waits for them.
"""

import json
import weakref
import zlib
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._diagnostics.digests import digests_of
from bucketred._errors import Error, MismatchError
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer, clear_all_gradients, reducers_of
from bucketred._shard.unshard.sharded_param import ShardedTensor

_CALL = "the check of check_replicas_every"
_SHOWN = 4
_CAUSES = (
    "Likely causes: a step on gradients that no round has seen; a step that only some ranks took; "
    "a learning rate, clipping, loss scale or noise that differs between ranks; weights that were "
    "loaded or edited on some ranks only, or init_sync=False; faulty memory. This step's gradients "
    "are cleared. Remove the cause, and load a checkpoint on every rank, or broadcast one rank's "
    "weights and optimizer state."
)


_checked_groups: "weakref.WeakSet[ReducerGroup]" = (
    weakref.WeakSet()
)  # A wrapper there has had the option.


class ReplicaCheck(Listener):
    """Each wrapper has one, because a round's first wrapper runs the checks of all."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._rounds = 0  # Completed, when it last looked.
        self._steps = 0  # Since the last check.
        self._deferred: Exception | None = None  # A comm hook's.

    def shared_settings(self) -> dict[str, object]:
        return {"check_replicas_every": self._every}

    def on_connect(self, reducer: Reducer) -> None:
        self._rounds = self._steps = 0
        if self._every:
            _checked_groups.add(reducer.group)

    def defer_comm_hook_error(self, reducer: Reducer, error: Exception) -> bool:
        if not (reducer.is_open and reducer.group in _checked_groups):
            return False
        self._deferred = error
        return True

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
        self._steps, mine = 0, _answer(reducer)
        answers = set(reducer.agree(_CALL, mine)) - {""}
        if len(answers) > 1 or any(text.startswith('"') for text in answers):
            by_answer = _ranks_by_answer(reducer, answers, mine)
            if error := _explain([(json.loads(text), ranks) for text, ranks in by_answer.items()]):
                clear_all_gradients(reducer.group)
                raise error from deferred


def _explain(answers: list[tuple[dict[str, str] | str, list[int]]]) -> Error | None:
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for answer, ranks in answers:
        if isinstance(answer, str):
            return Error(
                f"check_replicas_every could not read the weights on {_C.name_ranks(ranks)} "
                f"({answer}). This step's gradients are cleared. Remove the cause, or leave "
                "the option out."
            )
        for name, digest in answer.items():
            holders[name][digest] += ranks
    splits = {
        name: sorted(map(sorted, by_digest.values()), key=lambda ranks: (-len(ranks), ranks))
        for name, by_digest in holders.items()
        if len(by_digest) > 1
    }
    if not splits:
        return None
    named = [f"{name} differs between {_name_parties(splits[name])}" for name in splits]
    if len(named) > _SHOWN:
        named[_SHOWN:] = [f"and {len(named) - _SHOWN} more of {len(holders)} parameters differ"]
    return MismatchError(f"The ranks' weights differ: {'; '.join(named)}. {_CAUSES}")


def _answer(reducer: Reducer) -> str:
    """Digests by name, or what went wrong. A rank that has joined is behind, and gives none."""
    if reducer.group.join_sync.is_open and _compat.has_joined():
        return ""
    try:
        named = reducer.tensors.replicated.items()
        return json.dumps(digests_of({name: p for name, p in named if _has_values(p)}))
    except Exception as error:  # The others are waiting for an answer.
        return json.dumps(f"{type(error).__name__}: {error}".partition("\n")[0][:400])


def _has_values(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, ShardedTensor) or is_lazy(tensor) or tensor.is_meta)


def _ranks_by_answer(reducer: Reducer, answers: set[str], mine: str) -> dict[str, list[int]]:
    """Global ranks."""
    by_sum = {zlib.crc32(text.encode()): text for text in answers}
    polled = reducer.agree(_CALL, [dist.get_rank(), zlib.crc32(mine.encode())])
    ranks = defaultdict(list)
    for rank, checksum in sorted(polled):
        if checksum in by_sum:
            ranks[by_sum[checksum]].append(rank)
    return ranks


def _name_parties(parties: list[list[int]]) -> str:
    named = [_C.name_ranks(ranks) for ranks in parties[:_SHOWN]]
    return " and ".join(named + ["others"] * (len(parties) > _SHOWN))
