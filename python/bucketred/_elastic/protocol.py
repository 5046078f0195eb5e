"""How ranks agree on who goes on, and on whether a round stands. It has no threads or sockets.

[Note: regrouping]
Each collective call of a group, such as a round, is a numbered *transaction*.

1. A rank that has the whole result *holds* the transaction, and votes on the channel. When it has
   seen every vote it commits, and lets go of its own gradients.
2. A rank that cannot finish raises the alarm. From then on no member holds anything more in this
   generation. Each writes a *note* in the store: how much it holds, and whom it suspects.
3. Any member that has read a note of each rank that it does not suspect proposes the next
   generation, by compare-and-set. One proposal wins, so of two sides at most one goes on.
4. The transaction stands if every member of the new generation holds it. That is so whenever any
   rank has committed, since all had voted. Otherwise they all undo it, and run it again.

Suspicion may be wrong, and then costs a rank, never agreement.
"""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from bucketred._elastic import records
from bucketred._elastic.records import GONE, LATE, SILENT, Generation, Member, Note

BLANK = b"-"


class Board(Protocol):
    """The store, as the protocol uses it. Each call is atomic."""

    def read(self, ranks: list[int], /) -> tuple[bytes, list[bytes]]:
        """The newest generation, and these ranks' notes."""

    def read_join_requests(self, ranks: list[int], /) -> list[bytes]: ...
    def swap_note(self, rank: int, expected: bytes, note: bytes, /) -> None: ...
    def swap_generation(self, expected: bytes, generation: bytes, /) -> None: ...


class Voter:
    """One process's part. One thread runs `regroup`, and any may call the rest."""

    def __init__(self, me: Member, generation: Generation) -> None:
        self.me, self.generation = me, generation
        self.held = self.committed = generation.done
        self.welcomes: int | None = None
        self._suspects: dict[int, str] = {}  # By token.
        self._is_over = False
        self._lock = threading.Lock()

    @property
    def is_out(self) -> bool:
        return self.me.token not in self.generation.tokens

    def hold(self, generation: int) -> bool:
        """Returns whether this rank may vote for a result that it got in that generation."""
        with self._lock:
            if self._is_over or generation != self.generation.number:
                return False
            self.held = self.committed + 1
            return True

    def commit(self) -> None:
        self.committed += 1

    def stands(self) -> bool:
        """Whether a regroup has decided for the transaction under way."""
        return self.generation.done > self.committed

    def suspect(self, token: int, cause: str) -> None:
        with self._lock:
            self._suspects.setdefault(token, cause)

    def suspects(self) -> dict[str, str]:
        with self._lock:
            causes, members = self._suspects, self.generation.members
            return {str(each.rank): causes[each.token] for each in members if each.token in causes}

    def regroup(self, board: Board, has_waited: Callable[[str], bool]) -> Iterator[bool]:
        """Ends with a newer generation. It yields ahead of each use of the board: true to pause.

        `has_waited` says whether a larger side, suspected for that cause, has had time to propose.
        For LATE, it says whether a rank that is not suspected has had time to write its note.
        """
        with self._lock:
            self._is_over = True
        old, me, pauses = self.generation, self.me, False
        while True:
            yield pauses
            text, texts = board.read(old.ranks)
            if (newest := records.decode_generation(text)).number > old.number:
                return self._adopt(newest)
            mine = Note(old.number, me.token, self.held, self.suspects(), self.welcomes)
            written, pauses = texts[old.ranks.index(me.rank)], False
            if written != records.encode(mine):
                yield False
                board.swap_note(me.rank, written, records.encode(mine))
                continue
            notes = _notes_of(old, texts)
            if (proposal := _propose(old, notes, mine, has_waited)) is None:
                pauses = True
                continue
            if proposal.lost and all(notes[r].welcomes == proposal.done for r in proposal.ranks):
                yield False
                proposal = _admit(proposal, board.read_join_requests(list(map(int, proposal.lost))))
            yield False
            board.swap_generation(text, records.encode(proposal))

    def _adopt(self, generation: Generation) -> None:
        with self._lock:
            self.generation, self.held = generation, generation.done
            self._is_over = self.is_out
            self._suspects = {t: c for t, c in self._suspects.items() if t in generation.tokens}


def _notes_of(generation: Generation, texts: list[bytes]) -> dict[int, Note]:
    notes = {}
    for member, text in zip(generation.members, texts, strict=True):
        note = None if text == BLANK else records.decode_note(text)
        if note and (note.generation, note.token) == (generation.number, member.token):
            notes[member.rank] = note
    return notes


def _propose(
    old: Generation, notes: Mapping[int, Note], mine: Note, has_waited: Callable[[str], bool]
) -> Generation | None:
    """None while it is too early."""
    absent = [str(rank) for rank in old.ranks if rank not in notes]
    if any(rank not in mine.suspects for rank in absent) and not has_waited(LATE):
        return None
    lost = {rank: mine.suspects.get(rank, LATE) for rank in absent}
    disputed = _settle_disputes(notes, {member.rank for member in old.newcomers})
    # Heartbeats time out one by one. A cut-off rank's first charge looks like any other.
    if set(disputed.values()) - {GONE} and not has_waited(SILENT):
        return None
    lost |= disputed
    members = [member for member in old.members if str(member.rank) not in lost]
    for cause in (GONE, SILENT):
        others = [rank for rank in absent if cause == GONE or lost[rank] != GONE]
        if len(others) > len(members) and not has_waited(cause):
            return None
    done = min(notes[member.rank].held for member in members)
    return dataclasses.replace(
        old, number=old.number + 1, members=members, done=done, lost=old.lost | lost
    )


def _settle_disputes(notes: Mapping[int, Note], newcomers: set[int]) -> dict[str, str]:
    """Whom to leave out of the ranks that wrote notes, so that none suspects another."""
    charges = {
        (accuser, int(accused)): cause
        for accuser, note in notes.items()
        for accused, cause in note.suspects.items()
        if int(accused) in notes
    }
    lost = {}
    while charges:
        # A rank that died after its note goes first, and then whoever is at odds with most.
        dead = {b for (a, b), cause in charges.items() if cause == GONE and (b, a) not in charges}
        odds = Counter(rank for pair in set(map(frozenset, charges)) for rank in pair)
        against = {accused: cause for (_, accused), cause in charges.items()}
        *_, out = max((r in dead, odds[r], r in newcomers, r in against, r) for r in odds)
        lost[str(out)] = against.get(out, SILENT)
        charges = {pair: cause for pair, cause in charges.items() if out not in pair}
    return lost


def _admit(generation: Generation, join_requests: list[bytes]) -> Generation:
    """Each request is granted once, or a replacement that has died would be let in for ever."""
    waiting = [records.decode_member(text) for text in join_requests if text != BLANK]
    new = {
        str(member.rank): dataclasses.replace(member, since=generation.done)
        for member in waiting
        if generation.admitted.get(str(member.rank)) != member.token
    }
    return dataclasses.replace(
        generation,
        members=sorted([*generation.members, *new.values()], key=lambda member: member.rank),
        lost={rank: cause for rank, cause in generation.lost.items() if rank not in new},
        admitted=generation.admitted | {rank: member.token for rank, member in new.items()},
    )
