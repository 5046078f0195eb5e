"""Puts a wrapper's `stats(detail=True)` into words."""

import statistics
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from bucketred import _C

_LINES_PER_HEADING = 8
_MOST_ARRIVALS = 55  # The ranks report no higher count.

_HEADINGS = {
    "repeated": "Gradients that arrive several times in one backward",
    "late": "Gradients that arrive late, after they were sent",
    "unused": "Parameters that get no gradient on any rank",
    "never": "Parameters that never get a gradient on some ranks",
    "sometimes": "Parameters that get a gradient in some rounds only",
}

_CAUSES = {
    "order": "the buckets now follow the order in which gradients first arrived",
    "disorder": "gradients kept arriving far from the order of the buckets",
    "idle": "{} left the plan, being unused",
    "used": "{} entered the plan, being used",
    "late": "{} moved to the end of backward, being late too often",
    "added": "the module gained {}",
    "removed": "the module lost {}",
    "changed": "{} changed in shape, type, layout or device, or got a new tensor",
    "route": "a comm hook changed how gradients travel",
    "regroup": "the ranks regrouped",
    "checkpoint": "a checkpoint brought its own plan",
}


def explanation(stats: dict[str, Any], stage: int) -> str:
    if not stats["rounds"]:
        return "No round has run yet. Call explain() after a backward."
    parts = _overview(stats, stage), _arrival_patterns(stats), _replans(stats, stage), _costs(stats)
    return "\n\n".join("\n".join(map(_wrapped, part)) for part in parts)


def _overview(stats: dict[str, Any], stage: int) -> Iterator[str]:
    text = f"bucketred has run {_counted(stats['rounds'], 'round')}"
    if ranks := stats["waits"]["ranks"]:
        text += f" on {_C.name_ranks(ranks)}"
    if stats["aborted_rounds"]:
        text += f", {stats['aborted_rounds']} of them void"
    size = f"{_counted(stats['buckets'], 'bucket')}, {_bytes(stats['bucket_bytes'])} in all"
    sent = f"At stage {stage}, the last one sent" if stage else "The plan has"
    yield f"{text}. {sent} {size}."


def _arrival_patterns(stats: dict[str, Any]) -> Iterator[str]:
    if not stats["waits"]["ranks"]:
        yield "No round has completed, so nothing is known of the gradients."
        return
    if not stats["habits"]:
        yield "No gradient has arrived several times or late, and none was left out of a backward."
    for habit, heading in _HEADINGS.items():
        found = [each for each in stats["habits"] if each["habit"] == habit]
        lines = [line for each in found for line in _finding(each)]
        if lines:
            yield f"{heading}:"
            yield from (f"- {line}." for line in lines[:_LINES_PER_HEADING])
        if (others := len(lines) - _LINES_PER_HEADING) > 0:
            yield f'- {others} more like these are in stats(detail=True)["habits"].'
    if stats["habits"] and stats["habits_as_of"] < stats["rounds"]:
        yield f"The ranks named here are those known in round {stats['habits_as_of']}."


def _finding(finding: dict[str, Any]) -> Iterator[str]:
    habit, parameters = finding["habit"], finding["parameters"]
    where = "some ranks" if finding["ranks"] is None else _C.name_ranks(finding["ranks"])
    names = _parameters(list(parameters), len(parameters))
    if habit == "unused":
        never = [name for name, each in parameters.items() if each["rounds"] == each["out_of"]]
        stopped = [name for name, each in parameters.items() if each["rounds"] < each["out_of"]]
        for some, when in [(never, "never, in"), (stopped, "none in the last")]:
            if some:
                rounds = _span((parameters[name]["rounds"] for name in some), "round")
                yield f"{_parameters(some, len(some))}: {when} {rounds}"
    elif habit == "repeated":
        most = max(each["most_arrivals"] for each in parameters.values())
        times = f"{most} times or more" if most >= _MOST_ARRIVALS else f"up to {most} times"
        yield f"{names}: {'twice' if most == 2 else times} on {where}, {_how_often(parameters)}"
    elif habit == "late":
        yield f"{names}: late on {where}, {_how_often(parameters)}"
    elif habit == "never":
        yield f"{names}: never on {where}"
    else:
        yield f"{names}: sometimes none on {where}. Some rank had one {_how_often(parameters)}"


def _how_often(parameters: dict[str, dict[str, int]]) -> str:
    rounds = _span(each["rounds"] for each in parameters.values())
    return f"in {rounds} of {_span((each['out_of'] for each in parameters.values()), 'round')}"


def _replans(stats: dict[str, Any], stage: int) -> Iterator[str]:
    replans = stats["replans"]
    if not replans:
        yield "Sharding has no plan, so there are no re-plans." if stage else "No re-plan so far."
        return
    total = replans[-1]["number"]
    heading = _counted(total, "new cut") + " into slices" if stage else _counted(total, "re-plan")
    shown = f", of which these are the last {len(replans)}" if total > len(replans) else ""
    yield f"{heading}{shown}:"
    for replan in replans:
        when = f"After round {replan['round']}" if replan["round"] else "Before the first round"
        causes = (
            _CAUSES[each["cause"]].format(_parameters(each["parameters"], each["count"]))
            for each in replan["causes"]
        )
        yield f"- {when}, {'; '.join(causes)}."


def _costs(stats: dict[str, Any]) -> Iterator[str]:
    sent, resent = stats["bytes_sent"], stats["bytes_resent"]
    again = f"{_bytes(resent)} ({resent / sent:.1%})" if resent else "none"
    yield f"Bytes sent again for late gradients: {again} of the {_bytes(sent)} sent."

    recent = stats["recent"]
    exposed = statistics.median(each["exposed_seconds"] for each in recent)
    backward = statistics.median(each["backward_seconds"] for each in recent)
    text = f"Time exposed after backward on this rank: {_time(stats['exposed_seconds'])}"
    if len(recent) > 1:
        text += f" in all. The median of the last {len(recent)} rounds is {_time(exposed)}"
    yield f"{text}, after a backward of {_time(backward)}."

    waits, slowest = stats["waits"], stats["slowest_rank"]
    if slowest < 0:
        return
    others = dict(zip(waits["ranks"], waits["seconds"], strict=True))
    own = others.pop(slowest)
    first, last = waits["first_round"], waits["last_round"]
    when = f"In round {last}" if first == last else f"On average over rounds {first}-{last}"
    behind = _time(statistics.mean(others.values()) - own)
    yield f"The slowest is rank {slowest}. {when}, it ended backward {behind} after the others."
    empty = {rank: n for rank, n in zip(waits["ranks"], waits["empty_rounds"], strict=True) if n}
    if empty:
        rounds = _span(empty.values(), "round")
        yield f"Up to round {last}, {_C.name_ranks(list(empty))} had no backward in {rounds}."


def _parameters(names: list[str], count: int) -> str:
    """`names` are the first of `count`."""
    if not names:
        return "a parameter"
    text = _C.name_parameters(names)
    if count > len(names):
        return f"{count} parameters (among them {text})"
    return text if names[-1] in text and names[0] in text else f"{count} parameters ({text})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _span(counts: Iterable[int], noun: str = "") -> str:
    ordered = sorted(counts)
    least, most = ordered[0], ordered[-1]
    return (f"{least} to " if least < most else "") + (_counted(most, noun) if noun else str(most))


def _bytes(count: int) -> str:
    for power, unit in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return _counted(count, "byte")


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"


def _wrapped(line: str) -> str:
    wrapper = textwrap.TextWrapper(width=100, break_long_words=False, break_on_hyphens=False)
    wrapper.subsequent_indent = "  " if line.startswith("- ") else ""
    return wrapper.fill(line)
