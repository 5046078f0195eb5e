"""Pairs what the search has found in this process with what it has found in the source's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from bucketred._elastic.transfer.search import Found
from bucketred._errors import MismatchError

Entry = dict[str, Any]  # The source's: the key, marks and title of a `Found`, and its packed state.

_MAKE_ALIKE = (
    "Make all optimizers, schedulers and gradient scalers before the loop, alike in every process, "
    "and delete those that are no longer used."
)


def match(ours: Sequence[Found], theirs: Sequence[Entry], here: str) -> list[tuple[Found, Entry]]:
    """Raises unless each that matters has exactly one counterpart. `here` names this process."""
    pairs: list[tuple[Found, Entry]] = []
    mine, yours = list(ours), list(theirs)

    def pair_by(identify: Callable[[str, str], object]) -> None:
        sides: dict[object, tuple[list[Found], list[Entry]]] = defaultdict(lambda: ([], []))
        for found in mine:
            sides[identify(found.key, found.marks)][0].append(found)
        for entry in yours:
            sides[identify(entry["key"], entry["marks"])][1].append(entry)
        mine.clear()
        yours.clear()
        for left, right in sides.values():
            # Among equal states, any pairing is right.
            if len(left) == len(right) and all(e["state"] == right[0]["state"] for e in right):
                pairs.extend(zip(left, right, strict=True))
            else:
                mine.extend(left)
                yours.extend(right)

    pair_by(lambda key, marks: (key, marks))
    yours[:] = [entry for entry in yours if not entry["is_retired"]]
    pair_by(lambda key, marks: key)
    mine[:] = [found for found in mine if found.is_related]
    pair_by(lambda key, marks: key)

    # A process without any optimizer makes its own in the loop, which is right if it has no state.
    makes_its_own = not any(found.optimizers and found.is_related for found in ours)
    for entry in yours:
        if any(found.key == entry["key"] for found in mine):
            raise MismatchError(
                f"There is more than one like {entry['title']}, and nothing tells which is which "
                f"on {here}. Pass each to steps() under a name of its own, or delete those that "
                "are no longer used."
            )
        if entry["is_required"] and not (makes_its_own and entry["is_stateless"]):
            raise MismatchError(f"The job has {entry['title']}, and {here} has not. {_MAKE_ALIKE}")
    for found in mine:
        if found.is_required:
            raise MismatchError(f"The job lacks {found.title}, which {here} has. {_MAKE_ALIKE}")
    return pairs
