"""`check_replicas_every`: whether the ranks still hold the same weights.

The ranks must agree on when to check, and only some of them may have stepped an optimizer. So they
count what they do together: rounds, or a sharded optimizer's steps. A replacement has counted from
its own start, so with `min_ranks` they ask each other in every round.

No error of one rank's may keep it from a check. So all checks come before whatever else follows a
round, and the error of a comm hook, which runs earlier still, waits for them.
"""

import contextlib
import json
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._diagnostics.digests import digests_of
from bucketred._errors import Error, MismatchError
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.handle import Handle, handles_of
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


@dataclass
class _Count:
    every: int
    is_sharded: bool
    rounds: int = 0  # Completed, when it last looked.
    steps: int = 0  # Since the last check.


class ReplicaChecks:
    """Those of all wrappers of one group."""

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[Handle, _Count] = weakref.WeakKeyDictionary()
        self._held: Exception | None = None

    @staticmethod
    def of(group: ReducerGroup) -> "ReplicaChecks":
        return _by_group.setdefault(group, ReplicaChecks())

    def add(self, handle: Handle, every: int, is_sharded: bool) -> None:
        self._counts[handle] = _Count(every, is_sharded)

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[None]:
        """An error inside, of a comm hook's, is raised by `after_round`."""
        try:
            yield
        except Exception as error:
            if not self._counts:
                raise
            self._held = self._held or error

    def after_round(self, is_void: bool) -> None:
        """Collective. Each of a round's wrappers calls it, and the first call does the work."""
        if not (self._counts or self._held):
            return
        held, self._held = self._held, None
        handles = sorted(self._counts, key=lambda handle: handle.number)
        for handle in [each for each in handles if self._has_had_a_round(each) and not is_void]:
            count = self._counts[handle]
            count.steps += 1
            is_due = count.steps >= count.every
            if handle.group.membership.survives_loss:
                is_due = any(handle.agree(_CALL, is_due))
            if is_due:
                self._check(handle, held)
        if held:
            raise held

    def _has_had_a_round(self, handle: Handle) -> bool:
        count = self._counts[handle]
        if count.is_sharded or not handle.is_open:
            return False
        stats = handle.stats()
        before, count.rounds = count.rounds, stats["rounds"] - stats["aborted_rounds"]
        return count.rounds > before

    def before_sharded_step(self, handle: Handle) -> None:
        """Collective. The step would overwrite the evidence with each slice's owner's values."""
        if count := self._counts.get(handle):
            count.steps += 1
            if count.steps >= count.every:
                self._check(handle, None)

    def _check(self, handle: Handle, held: Exception | None) -> None:
        self._counts[handle].steps = 0
        group, mine = handle.group, _answer(handle)
        texts = handle.agree(_CALL, mine)
        answers = set(texts) - {""}
        if len(answers) > 1 or any(text.startswith('"') for text in answers):
            by_answer = _ranks_by_answer(handle, answers, mine)
            if error := _explain([(json.loads(text), ranks) for text, ranks in by_answer.items()]):
                for each in handles_of(group):
                    each.owner.clear_gradients()
                raise error from held


_by_group: "weakref.WeakKeyDictionary[ReducerGroup, ReplicaChecks]" = weakref.WeakKeyDictionary()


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


def _answer(handle: Handle) -> str:
    """Digests by name, or what went wrong. A rank that has joined is behind, and gives none."""
    if handle.group.join_sync.is_open and _compat.has_joined():
        return ""
    try:
        named = handle.owner.replicated.items()
        return json.dumps(digests_of({name: p for name, p in named if _has_values(p)}))
    except Exception as error:  # The others are waiting for an answer.
        return json.dumps(f"{type(error).__name__}: {error}".partition("\n")[0][:400])


def _has_values(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, ShardedTensor) or is_lazy(tensor) or tensor.is_meta)


def _ranks_by_answer(handle: Handle, answers: set[str], mine: str) -> dict[str, list[int]]:
    """Global ranks."""
    by_sum = {zlib.crc32(text.encode()): text for text in answers}
    polled = handle.agree(_CALL, [dist.get_rank(), zlib.crc32(mine.encode())])
    ranks = defaultdict(list)
    for rank, checksum in sorted(polled):
        if checksum in by_sum:
            ranks[by_sum[checksum]].append(rank)
    return ranks


def _name_parties(parties: list[list[int]]) -> str:
    named = [_C.name_ranks(ranks) for ranks in parties[:_SHOWN]]
    return " and ".join(named + ["others"] * (len(parties) > _SHOWN))
