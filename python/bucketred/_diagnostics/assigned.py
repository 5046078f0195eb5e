"""Compares gradients that were assigned by hand between the ranks, before a step on them.

[Note: who comes]
One rank alone may assign, or step, while the others wait for it in a collective of the user's. If
it began an exchange, all would wait for ever. So the ranks first sign in at the store, which is
the one place where a rank can wait and then withdraw. If not all come, the step goes ahead, and the
drift check judges what it has done. But if others have gone on to a round, the rank does begin the
exchange, and so all learn that they are in different calls.

A loop without rounds has no drift check, and nothing keeps its ranks in step. There a rank that has
waited in vain leaves its digests at the store. A later one compares, and leaves the error for all.
"""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from bucketred import _C, _compat
from bucketred._diagnostics.digests import digests_of
from bucketred._diagnostics.options import DRIFT_SWITCH
from bucketred._diagnostics.sample import spacing
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer

_CALL = (
    "optimizer.step() on gradients that were assigned by hand and that no round has seen (call "
    "model.reduce() on every rank before it)"
)
_PATIENCE_SECONDS = 5.0  # It halves each time that the others have not come,
_MOST_MISSES = 8  # and after so many times running, the rank no longer waits.
_LONGEST_NAP = 0.1
_COMPARED = 1 << 16  # Elements of a gradient.

Step = tuple[int, int]  # The rounds so far, and the suspect steps since. All ranks count alike.


class Attendance:
    """One wrapper's. See [Note: who comes]."""

    def __init__(self) -> None:
        self._misses = 0
        self._keys: list[str] = []  # For this rank to delete, once all have read them.

    def should_exchange(
        self, reducer: Reducer, step: Step, is_harmless: Callable[[], bool]
    ) -> bool:
        """A step that `is_harmless` may be taken by one rank alone."""
        group = reducer.group
        if group.membership.survives_loss or group.is_solo:  # The store may go with a lost rank.
            return True
        has_all = is_left_behind = False
        if self._misses < _MOST_MISSES:
            with contextlib.suppress(dist.DistError):  # The store's host may have finished.
                has_all, is_left_behind = self._sign_in(reducer, step)
        if has_all or (is_left_behind and not is_harmless()):
            self._misses = 0
            return True
        self._misses, self._keys = self._misses + 1, []
        return False

    def _sign_in(self, reducer: Reducer, step: Step) -> tuple[bool, bool]:
        """Returns whether all have come, and whether others have gone on to a round."""
        group = reducer.group
        store, count = group.mesh.store, _key_of(reducer, *step)
        outcome, is_left_behind = f"{count}/outcome", False
        if store.add(count, 1) == len(group.mesh.ranks):
            self._keys = [count, outcome]
            return store.compare_set(outcome, "", "all") == b"all", False
        deadline, nap = time.monotonic() + _PATIENCE_SECONDS / 2**self._misses, 1e-4
        while not (is_left_behind or store.check([outcome]) or time.monotonic() > deadline):
            time.sleep(nap := min(2 * nap, _LONGEST_NAP))
            is_left_behind = nap == _LONGEST_NAP and group.is_awaited_in_a_round()
        return store.compare_set(outcome, "", "not all") == b"all", is_left_behind

    def compare_apart(
        self,
        reducer: Reducer,
        step: Step,
        optimizer: Optimizer,
        stepped: Mapping[str, torch.Tensor],
    ) -> None:
        """For a step to which not all have come. Raises what any rank has found since the round."""
        store, rank = reducer.group.mesh.store, reducer.group.mesh.global_rank
        verdict = _key_of(reducer, step[0], "error")
        with contextlib.suppress(dist.DistError):
            if self._misses <= _MOST_MISSES:
                digests = _digests(stepped)
                key, mine = _key_of(reducer, *step, "digests"), json.dumps([rank, digests])
                other, theirs = json.loads(store.compare_set(key, "", mine))
                if error := _error_of(optimizer, sorted({other: theirs, rank: digests}.items())):
                    store.compare_set(verdict, "", str(error))
            if store.check([verdict]):
                raise Error(store.get(verdict).decode())

    def clean_up(self, reducer: Reducer) -> None:
        """After the exchange."""
        while self._keys:
            with contextlib.suppress(RuntimeError):  # Its host may have finished.
                reducer.group.mesh.store.delete_key(self._keys.pop())


def _key_of(reducer: Reducer, *parts: object) -> str:
    return "/".join(map(str, [reducer.group.mesh.name, "assigned", reducer.number, *parts]))


def _digests(stepped: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """A gradient that is missing counts as zero."""
    parts = {name: _part_of(p.grad) for name, p in stepped.items() if p.grad is not None}
    return dict.fromkeys(stepped, "") | digests_of(parts)


def find_difference(
    reducer: Reducer, optimizer: Optimizer, stepped: Mapping[str, torch.Tensor]
) -> Error | None:
    """Collective."""
    digests, problem = {}, None
    try:
        digests = _digests(stepped)
    except RuntimeError as error:  # The others are waiting.
        problem = error
    answers = reducer.agree(_CALL, digests, problem)
    if all(each is answers[0] for each in answers):
        return None
    ranks = reducer.agree(_CALL, reducer.group.mesh.global_rank)
    return _error_of(optimizer, zip(ranks, answers, strict=False))  # One may just have been lost.


def _error_of(optimizer: Optimizer, answers: Iterable[tuple[int, dict[str, str]]]) -> Error | None:
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, answer in answers:
        for name, digest in answer.items():
            holders[name][digest].append(rank)
    if not (differing := sorted(name for name in holders if len(holders[name]) > 1)):
        return None
    first, second, *_ = map(_C.name_ranks, holders[differing[0]].values())
    more = f", as do those of {len(differing) - 1} more" * (len(differing) > 1)
    return Error(
        f"{type(optimizer).__name__} steps on gradients that were assigned by hand, and that no "
        f"round has seen. That of {differing[0]} differs between {first} and {second}{more}. Call "
        "model.reduce() on every rank between the assignment and the step. If the ranks are meant "
        f"to step apart, do both inside no_sync(), or {DRIFT_SWITCH}"
    )


def _part_of(gradient: torch.Tensor) -> torch.Tensor:
    size = gradient.numel()
    if gradient.layout != torch.strided or _compat.inner_tensors(gradient) is not None:
        return gradient
    part = gradient.detach().flatten()[:: spacing(size, _COMPARED)]
    return part + 0 if part.itemsize > 1 else part  # The sum makes a negative zero positive.
