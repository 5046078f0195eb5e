"""Where the ranks meet for a collective call of a sharded optimizer."""

import json
from typing import Any

import torch

from bucketred import _C
from bucketred._errors import MismatchError, StepAborted
from bucketred._handle import Handle

Problem = str | torch.OutOfMemoryError | None


def meet(handle: Handle, call: str, mine: Any = None, problem: Problem = None) -> list[Any]:
    """Returns what each rank has brought. Raises on all, unless all are in the same call and none
    has a problem. A lack of memory voids the step."""
    lack = None
    if isinstance(problem, torch.OutOfMemoryError):
        lack, problem = str(problem).split("\n")[0][:400], None
    polled = handle.link.native.poll(json.dumps([handle.number, call, problem, lack, mine]))
    answers = {}
    for text, ranks in polled:
        answers.update(dict.fromkeys(ranks, json.loads(text)))
    by_rank = [answers[rank] for rank in sorted(answers)]
    numbers, calls, problems, lacks, values = zip(*by_rank, strict=True)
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
    if short := [rank for rank, each in enumerate(lacks) if each is not None]:
        handle.owner.clear_gradients()
        raise StepAborted(
            f"bucketred ran out of memory on {_C.name_ranks(short)} ({lacks[short[0]]}). No weight "
            "has changed, and this step's gradients are cleared on every rank: go on with the next "
            "batch."
        )
    return list(values)


def name_values(by_rank: Any) -> str:
    """Such as "1 on ranks 0-2 and 5 on rank 3"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(by_rank):
        ranks.setdefault(str(value), []).append(rank)
    return " and ".join(f"{value} on {_C.name_ranks(each)}" for value, each in ranks.items())
