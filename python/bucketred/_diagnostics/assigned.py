"""Compares gradients that were assigned by hand between the ranks, before a step on them.

[Note: store barrier]
One rank alone may assign, or step, while the others wait for it in a collective of the user's. If
it began an exchange, all would wait for ever. So the ranks first meet at a barrier in the store,
which is the one place where a rank can wait and then withdraw. If not all come, the step goes
ahead, and the drift check judges what it has done. But if others have gone on to a round, the rank
does begin the exchange, and so all learn that they are in different calls.

A loop without rounds has no drift check, and nothing keeps its ranks in step. There a rank that has
waited in vain leaves its digests in the store. A later one compares, and leaves the error for all.
"""

import contextlib
import json
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._diagnostics.digests import digests_of, find_splits
from bucketred._diagnostics.drift import DRIFT_SWITCH
from bucketred._diagnostics.sample import spacing
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer

_CALL = (
    "optimizer.step() on gradients that were assigned by hand and that no round has seen (call "
    "model.reduce() on every rank before it)"
)
_TIMEOUT_SECONDS = 5.0  # It halves each time that the others have not come,
_MOST_MISSES = 8  # and after so many times running, the rank stops waiting.
_LONGEST_SLEEP = 0.1
_COMPARED = 1 << 16  # Elements of a gradient.

Step = tuple[int, int]  # The rounds so far, and the suspect steps since. All ranks count alike.
Named = Mapping[str, torch.Tensor]


class StoreBarrier:
    """One wrapper's, for the thread that steps the optimizer. See [Note: store barrier]."""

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
                has_all, is_left_behind = self._wait(reducer, step)
        if has_all or (is_left_behind and not is_harmless()):
            self._misses = 0
            return True
        self._misses, self._keys = self._misses + 1, []
        return False

    def _wait(self, reducer: Reducer, step: Step) -> tuple[bool, bool]:
        """Returns whether all have come, and whether others have gone on to a round."""
        group = reducer.group
        store, count = group.mesh.store, _key_of(reducer, *step)
        outcome, is_left_behind = f"{count}/outcome", False
        if store.add(count, 1) == len(group.mesh.ranks):
            self._keys = [count, outcome]
            return store.compare_set(outcome, "", "all") == b"all", False
        deadline, sleep = time.monotonic() + _TIMEOUT_SECONDS / 2**self._misses, 1e-4
        while not (is_left_behind or store.check([outcome]) or time.monotonic() > deadline):
            time.sleep(sleep := min(2 * sleep, _LONGEST_SLEEP))
            if sleep == _LONGEST_SLEEP and group.stall_inspector:
                is_left_behind = group.stall_inspector.is_awaited_in_a_round()
        return store.compare_set(outcome, "", "not all") == b"all", is_left_behind

    def compare_in_store(self, reducer: Reducer, step: Step, kind: str, stepped: Named) -> None:
        """For a step to which not all have come. Raises what any rank has found since the round."""
        store, rank = reducer.group.mesh.store, reducer.group.mesh.global_rank
        verdict = _key_of(reducer, step[0], "error")
        with contextlib.suppress(dist.DistError):
            if self._misses <= _MOST_MISSES:
                digests = _digests(stepped)
                key, mine = _key_of(reducer, *step, "digests"), json.dumps([rank, digests])
                other, theirs = json.loads(store.compare_set(key, "", mine))
                if error := _error_of(kind, {other: theirs, rank: digests}):
                    store.compare_set(verdict, "", str(error))
            if store.check([verdict]):
                raise Error(store.get(verdict).decode())

    def find_difference(self, reducer: Reducer, kind: str, stepped: Named) -> Error | None:
        """Collective. `kind` is the name of the optimizer's class."""
        digests, problem = {}, None
        try:
            digests = _digests(stepped)
        except RuntimeError as error:  # The others are waiting.
            problem = error
        by_rank = reducer.agree_by_rank(_CALL, digests, problem)
        while self._keys:
            with contextlib.suppress(RuntimeError):  # The store's host may have finished.
                reducer.group.mesh.store.delete_key(self._keys.pop())
        return _error_of(kind, by_rank)


def _key_of(reducer: Reducer, *parts: object) -> str:
    return "/".join(map(str, [reducer.group.mesh.name, "assigned", reducer.number, *parts]))


def _digests(stepped: Named) -> dict[str, str]:
    """A gradient that is missing counts as zero."""
    parts = {name: p.grad for name, p in stepped.items() if p.grad is not None}
    for name, gradient in parts.items():
        if gradient.layout == torch.strided and _compat.inner_tensors(gradient) is None:
            part = gradient.detach().flatten()[:: spacing(gradient.numel(), _COMPARED)]
            parts[name] = part + 0 if part.itemsize > 1 else part  # The sum turns -0.0 into 0.0.
    return dict.fromkeys(stepped, "") | digests_of(parts)


def _error_of(kind: str, by_rank: dict[int, dict[str, str]]) -> Error | None:
    if not (splits := find_splits(by_rank)):
        return None
    differing = sorted(splits)
    first, second, *_ = map(_C.name_ranks, splits[differing[0]])
    more = f", as do those of {len(differing) - 1} more" * (len(differing) > 1)
    return Error(
        f"{kind} steps on gradients that were assigned by hand, and that no "
        f"round has seen. That of {differing[0]} differs between {first} and {second}{more}. Call "
        "model.reduce() on every rank between the assignment and the step. If the ranks are meant "
        f"to step apart, do both inside no_sync(), or {DRIFT_SWITCH}"
    )
