"""What the ranks write in the store, as JSON."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from bucketred._errors import Error

# Ranks with different formats cannot be in one job. Nothing outlives the job.
FORMAT = 1

# Why a rank is suspected. The first is certain, but for a firewall that resets connections.
GONE, SILENT, LATE = "gone", "silent", "late"


@dataclass(frozen=True)
class Member:
    """One process. A replacement has the rank of the one before it, and another token."""

    rank: int  # Global.
    token: int
    address: str  # Where it sends heartbeats from.
    since: int = -1  # The transaction that takes a replacement in.


@dataclass(frozen=True)
class Generation:
    number: int
    min_ranks: int
    members: list[Member]  # By rank.
    done: int = 0  # Transactions that had committed when it began.
    lost: dict[str, str] = field(default_factory=dict)  # Why each absent rank is out.
    admitted: dict[str, int] = field(default_factory=dict)  # Each rank's last replacement.

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.members]

    @property
    def tokens(self) -> set[int]:
        return {member.token for member in self.members}

    def member(self, rank: int) -> Member | None:
        return next((member for member in self.members if member.rank == rank), None)

    @property
    def newcomers(self) -> list[Member]:
        """Those that have no weights yet."""
        return [member for member in self.members if member.since == self.done]

    @property
    def has_weights(self) -> bool:
        return len(self.newcomers) < len(self.members)

    @property
    def goes_on(self) -> bool:
        return self.has_weights and len(self.members) >= self.min_ranks


@dataclass(frozen=True)
class Note:
    """What a member says when its generation is over."""

    generation: int
    token: int
    held: int  # Transactions whose whole result it has had.
    suspects: dict[str, str]  # By rank.
    welcomes: int | None  # The transaction in which it can take replacements in.


def encode(record: Member | Generation | Note) -> bytes:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}).encode()


def _fields(text: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(text)
    if (found := fields.pop("format")) != FORMAT:
        raise Error(
            f"Another rank writes records of format {found}, and this one reads format {FORMAT}. "
            "Install the same version of bucketred on every host."
        )
    return fields


def decode_member(text: bytes) -> Member:
    return Member(**_fields(text))


def decode_note(text: bytes) -> Note:
    return Note(**_fields(text))


def decode_generation(text: bytes) -> Generation:
    fields = _fields(text)
    fields["members"] = [Member(**each) for each in fields["members"]]
    return Generation(**fields)
