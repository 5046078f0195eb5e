"""Takes the ranks through a save or a load one stage at a time, so that all fail together."""

import contextlib
import errno
import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from bucketred._comm.agreement import agree
from bucketred._ddp.wrapper import DDP
from bucketred._elastic.catch_up import CatchUp
from bucketred._errors import Error, PeerLost
from bucketred._reducer.reducer import keeping_payloads

T = TypeVar("T")


class Regrouped(Exception):
    """A rank was lost. All that go on raise it at the same stage."""


def until_done(action: Callable[[], T]) -> T:
    """Starts the action again, over the ranks that are left, after each loss."""
    while True:
        with contextlib.suppress(Regrouped):
            return action()


class Ranks:
    """It talks over the wrapper's host channel, never over the user's process group."""

    def __init__(self, wrapper: DDP, call: str) -> None:
        self.reducer = reducer = wrapper._reducer.connected()
        self._group, self._call = reducer.group, call
        try:
            # As a round begins, so a rank that is in one gets a clear error.
            with keeping_payloads(self._group):
                CatchUp.of(self._group).run_outside_step(self._group, reducer.assemble)
            reducer.agree(call)
        except PeerLost as error:
            raise PeerLost(
                f"Not all ranks came to {call}: one has died, or is doing something else. Call it "
                "on every rank, not only on rank 0."
            ) from error
        membership = self._group.membership
        ranks = [dist.get_rank()] if membership.is_outside else membership.ranks
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        self.labels: list[int] = list(map(membership.label_of, ranks))
        self._generation = membership.generation

    def run(self, action: Callable[[], T]) -> T:
        """This rank's result, once the action has succeeded on all."""
        results: list[T] = []
        self.gather(lambda: results.append(action()))
        return results[0]

    def from_first(self, action: Callable[[], T]) -> T:
        """Runs the action on rank 0 alone. All get its result, which must suit JSON."""
        return cast(T, self.gather(lambda: action() if self.rank == 0 else None)[0])

    def require_same(self, action: Callable[[], dict[str, Any]]) -> None:
        """The action names things that must be the same on all ranks."""
        self.gather(action, is_the_same=True)

    def gather(self, action: Callable[[], Any], is_the_same: bool = False) -> list[Any]:
        """Every rank's result, which must suit JSON."""
        result = problem = None
        try:
            json.dumps(result := action())
        except Exception as error:
            result, problem = None, Error(explain(error))
            problem.__cause__ = error
        mine, same = (None, result) if is_the_same else (result, None)
        advice = f"Call {self._call} on every rank, with the same arguments."
        try:
            by_rank = agree(
                self._group.native, self._call, mine, same=same, problem=problem, advice=advice
            )
        except PeerLost:
            raise
        except Error:
            self._check_same_ranks()
            raise
        finally:
            del problem  # Its traceback holds this frame, and so all that the action had read.
        self._check_same_ranks()
        return list(by_rank.values())

    def _check_same_ranks(self) -> None:
        if self._group.membership.generation != self._generation:
            raise Regrouped


def explain(error: BaseException) -> str:
    """`torch.save` reports a failed write as an assert, with the system's error behind it."""
    if isinstance(error, Error):
        return str(error)
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return f"{type(error).__name__}: {error}"
    if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}. Make room for the new files beside the old, or choose another path."
    return f"{cause}. Check the path, its permissions and its disk."
