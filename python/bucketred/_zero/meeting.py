"""Where the ranks meet for a collective call of a sharded optimizer."""

import json
from typing import Any

from bucketred import _C
from bucketred._errors import MismatchError
from bucketred._handle import Handle


def meet(handle: Handle, call: str, mine: Any = None, problem: str | None = None) -> list[Any]:
    """Returns what each rank has brought. Raises on all, unless all are in the same call and none
    has a problem."""
    polled = handle.link.native.poll(json.dumps([handle.number, call, problem, mine]))
    answers = {}
    for text, ranks in polled:
        answers.update(dict.fromkeys(ranks, json.loads(text)))
    numbers, calls, problems, values = zip(*(answers[r] for r in sorted(answers)), strict=True)
    if len(set(calls)) > 1:
        raise MismatchError(
            f"The ranks are in different calls: {name_values(calls)}. Each holds a slice of every "
            "gradient, so make these calls on every rank, also on one that had no batch. With a "
            "GradScaler, such a rank calls model.reduce() first."
        )
    if len(set(numbers)) > 1:
        raise MismatchError(
            f"The ranks have called {call} for different models. Step the optimizers in the same "
            "order on every rank."
        )
    if found := next(filter(None, problems), None):
        ranks = [rank for rank, each in enumerate(problems) if each == found]
        raise MismatchError(f"On {_C.name_ranks(ranks)}, {found}")
    return list(values)


def name_values(by_rank: Any) -> str:
    """Such as "1 on ranks 0-2 and 5 on rank 3"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(by_rank):
        ranks.setdefault(str(value), []).append(rank)
    return " and ".join(f"{value} on {_C.name_ranks(each)}" for value, each in ranks.items())
