"""How the ranks inside `join()` keep in step. One of these serves a `ReducerGroup`.

[Note: join sync]
A rank that has run out of inputs sits in torch's `Join`: it all-reduces a count on the user's
group, calls each joinable's hook, and repeats. Stock DDP matches that count in every forward, so
its ranks must all run the same number. Here it is matched once a round, and followed by a poll in
which each rank says what it is about to do. So forwards may differ between ranks, as they may
outside `join()`.

A forward has such a poll too where the user needs it: when the context is to throw, which must
happen before a forward's own collectives, and when another joinable expects its hook to run after
each local backward. A rank that wants a round then repeats its poll until no other is at a forward.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bucketred import _C
from bucketred._comm.agreement import agree
from bucketred._errors import MismatchError


@dataclass(frozen=True)
class JoinContext:
    """What one use of torch's `Join` asks for."""

    match_count: Callable[[], object]  # Raises if the context is to throw, and a rank has joined.
    divides_by_all: bool
    throws: bool
    polls_local_forwards_of: int | None  # A wrapper's number.


class JoinSync:
    """The native group calls `before_round` under its lock, and the user's thread the rest."""

    def __init__(self, native: _C.Group) -> None:
        self._native = native
        self._contexts: list[JoinContext] = []
        self._last_active: list[int] = []
        self._forwards = 0  # Since the last round.

    @property
    def is_open(self) -> bool:
        return bool(self._contexts)

    def open(self, context: JoinContext, size: int) -> None:
        if not self._contexts:
            self._last_active, self._forwards = list(range(size)), 0
            self._native.set_join_sync(self)
        self._contexts.append(context)

    def close(self) -> None:
        self._contexts.pop()
        if not self._contexts:
            self._native.set_join_sync(None)

    def before_forward(self, wrapper: int, is_local: bool) -> None:
        context = self._contexts[-1]
        self._forwards += 1
        if context.throws or (is_local and context.polls_local_forwards_of == wrapper):
            context.match_count()
            self._poll("forward")

    def before_round(self) -> _C.JoinStatus:
        while True:
            self._contexts[-1].match_count()
            if join_status := self._poll("round"):
                return join_status

    def answer_as_joined(self) -> _C.JoinStatus | None:
        return self._poll("joined")

    def last_joiners(self) -> list[int]:
        """The ranks that joined last, newest weights first. Collective, once all have joined."""
        forwards = agree(self._native, "the end of join()", self._forwards)
        return sorted(self._last_active, key=lambda rank: (forwards[rank], rank), reverse=True)

    def _poll(self, intent: str) -> _C.JoinStatus | None:
        """Returns who takes part, if a round is next."""
        divides_by_all = self._contexts[-1].divides_by_all
        by_rank = agree(self._native, "join()", [intent, divides_by_all])
        by_all = [rank for rank, (_, flag) in by_rank.items() if flag]
        if 0 < len(by_all) < len(by_rank):
            raise MismatchError(
                f"divide_by_initial_world_size is True on {_C.name_ranks(by_all)} only. Pass the "
                "same value to join() on every rank."
            )
        intents = {intent for intent, _ in by_rank.values()}
        active = [rank for rank, (intent, _) in by_rank.items() if intent != "joined"]
        self._last_active = active or self._last_active
        if "forward" in intents or not active:
            return None
        self._forwards = 0
        return _C.JoinStatus(
            divisor=None if divides_by_all else len(active),
            buffer_source=active[0] if "joined" in intents else None,
        )
