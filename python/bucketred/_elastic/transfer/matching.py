"""Pairs what the search has found in this process with what it has found in the source's."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from bucketred._elastic.transfer.search import StateHolder
from bucketred._errors import MismatchError

Packed = dict[str, Any]  # A `StateHolder` of the source's, with its serialised state.
Pairs = list[tuple[StateHolder, Packed]]

_MAKE_ALIKE = (
    "Make all optimizers, schedulers and gradient scalers before the loop, alike in every process, "
    "and delete those that are no longer used."
)


def match(ours: Sequence[StateHolder], theirs: Sequence[Packed], here: str) -> Pairs:
    """Raises unless each that matters has exactly one counterpart. `here` names this process."""
    pairs: Pairs = []
    mine, yours = list(ours), list(theirs)

    def pair_by(*fields: str) -> None:
        sides: dict[object, tuple[list[StateHolder], list[Packed]]] = defaultdict(lambda: ([], []))
        for holder in mine:
            sides[operator.attrgetter(*fields)(holder)][0].append(holder)
        for packed in yours:
            sides[operator.itemgetter(*fields)(packed)][1].append(packed)
        mine.clear()
        yours.clear()
        for left, right in sides.values():
            # Among equal states, any pairing is right.
            if len(left) == len(right) and all(e["state"] == right[0]["state"] for e in right):
                pairs.extend(zip(left, right, strict=True))
            else:
                mine.extend(left)
                yours.extend(right)

    # Each pass drops those that need no counterpart, which may leave the rest unambiguous.
    pair_by("key", "tiebreak")
    yours[:] = [packed for packed in yours if not packed["is_retired"]]
    pair_by("key")
    mine[:] = [holder for holder in mine if holder.is_related]
    pair_by("key")

    # A process without any optimizer makes its own in the loop, which is right if it has no state.
    makes_its_own = not any(holder.optimizers and holder.is_related for holder in ours)
    for packed in yours:
        if any(holder.key == packed["key"] for holder in mine):
            raise MismatchError(
                f"There is more than one like {packed['title']}, and nothing tells which is which "
                f"on {here}. Pass each to steps() under a name of its own, or delete those that "
                "are no longer used."
            )
        if packed["is_required"] and not (makes_its_own and packed["is_stateless"]):
            raise MismatchError(f"The job has {packed['title']}, and {here} has not. {_MAKE_ALIKE}")
    for holder in mine:
        if holder.is_required:
            raise MismatchError(f"The job lacks {holder.title}, which {here} has. {_MAKE_ALIKE}")
    return pairs
