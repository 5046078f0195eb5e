"""The one way in which ranks agree on a call: all go on, or all raise."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from bucketred import _C
from bucketred._errors import Error, MismatchError, StepAborted

Problem = str | Exception | None
ControlChannel = _C.Group | _C.Transport


def agree(
    channel: ControlChannel,
    call: str,
    mine: Any = None,
    *,
    same: Mapping[str, object] | None = None,
    problem: Problem = None,
    advice: str = "Pass the same value on every rank.",
) -> dict[int, Any]:
    """Collective. Returns what each rank has brought, by rank and in their order.

    Args:
        call: What the user has called. Ranks that are in different calls get a MismatchError.
        mine: Anything that suits JSON. Ranks that bring the same value get the same object.
        same: Named values. One that differs between ranks is a MismatchError with `advice`.
        problem: Why this rank cannot go on, which makes all ranks raise. A text is a MismatchError.
            A StepAborted stands for a lack of memory. Any other exception is an Error that names
            this rank, which itself raises that exception unless it is a plain Error.
    """
    gathered = channel.all_gather_bytes(call, json.dumps([_describe(problem), same or {}, mine]))
    answers = [(json.loads(text), ranks) for text, ranks in gathered]

    def by_rank(field: int) -> dict[int, Any]:
        return dict(sorted((rank, answer[field]) for answer, ranks in answers for rank in ranks))

    if any(answer[0] for answer, _ in answers):
        try:
            raise _error_of(call, by_rank(0), problem)
        finally:
            del problem  # Its traceback would hold this frame, and so itself, until a collection.
    if any(answer[1] != answers[0][0][1] for answer, _ in answers):
        settings = by_rank(1)
        for name in dict.fromkeys(name for each in settings.values() for name in each):
            values = {rank: each.get(name) for rank, each in settings.items()}
            first = next(iter(values.values()))
            if any(value != first for value in values.values()):
                raise MismatchError(f"{name} is {name_values(values)}. {advice}")
    return by_rank(2)


def name_values(by_rank: Mapping[int, object] | Iterable[object]) -> str:
    """Such as "1 on ranks 0-2 and 5 on rank 3"."""
    ranks: dict[str, list[int]] = {}
    for rank, value in by_rank.items() if isinstance(by_rank, Mapping) else enumerate(by_rank):
        ranks.setdefault(str(value), []).append(rank)
    return " and ".join(f"{value} on {_C.name_ranks(each)}" for value, each in ranks.items())


def _describe(problem: Problem) -> list[str] | None:
    if isinstance(problem, Exception):
        return ["memory" if isinstance(problem, StepAborted) else "exception", str(problem)]
    return ["mismatch", problem] if problem else None


def _error_of(call: str, problems: dict[int, list[str] | None], own: Problem) -> Exception:
    """Any other problem goes before a lack of memory, which a script catches and survives."""
    found = min(filter(None, problems.values()), key=lambda problem: problem[0] == "memory")
    kind, text = found
    ranks = [rank for rank, problem in problems.items() if problem == found]
    named = _C.name_ranks(ranks)
    error: Error
    if kind == "memory":
        error = StepAborted(
            f"bucketred ran out of memory on {named} ({text}). No weight has changed, and this "
            "step's gradients are cleared on every rank: go on with the next batch."
        )
    elif kind == "mismatch":
        error = MismatchError(f"On {named}, {text}")
    elif isinstance(own, Exception) and type(own) not in (Error, StepAborted):
        return own
    else:
        error = Error(f"{call} failed{f' on {named}' * (len(ranks) < len(problems))}: {text}")
    if isinstance(own, Exception):
        error.__cause__ = own.__cause__ or own
    return error
