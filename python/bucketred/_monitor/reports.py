"""The text of the stall inspector's reports."""

from bucketred import _C
from bucketred._C import NoReply, RankActivity, StatusSnapshot

Replies = dict[int, StatusSnapshot | NoReply]  # By rank.

_ACTIVITIES = {
    RankActivity.outside: "outside forward and backward",
    RankActivity.forward: "in forward",
    RankActivity.after_forward: "between forward and backward",
    RankActivity.backward: "in backward",
    RankActivity.after_backward: "at the end of backward",
    RankActivity.round: "in reduce(), abort_step() or join()",
    RankActivity.assembly: "at a sharded step or a checkpoint",
    RankActivity.boundary: "between two steps of steps()",
    RankActivity.call: "in a collective call (wrapping, a sharded step or a checkpoint)",
    RankActivity.comm_hook: "in the comm hook",
}
_NO_REPLIES = {
    NoReply.silent: "no answer, so frozen or cut off",
    NoReply.gone: "ended, or no longer in this group",
    NoReply.unreachable: "cannot be asked",
}

_MOST_LINES = 12
_SHORTEST_WAIT_MS = 50  # A rank that serves weights waits for a moment, wherever it is.

_FIXES = (
    "A rank that runs no backward in a step must call model.reduce(), or model.abort_step() to "
    "void the step on all ranks. Ranks with different numbers of batches need model.join()."
)
_GOES_ON = "The wait goes on. stall_seconds sets when it is reported."


def is_waiting(reply: StatusSnapshot | NoReply) -> bool:
    return isinstance(reply, StatusSnapshot) and reply.wait_ms >= _SHORTEST_WAIT_MS


def stall(rank: int, own: StatusSnapshot, replies: Replies) -> str:
    absent = {other: it for other, it in replies.items() if other != rank and not is_waiting(it)}
    lines = [f"{_opening(rank, own)} {_name_absent(sorted(absent))}", *_table(replies)]
    if drift := _drift(own, absent):
        lines.append(f"{drift} {_FIXES}")
    if NoReply.silent in absent.values():
        lines.append("With peer_timeout, a frozen rank is a PeerLost.")
    return "\n".join([*lines, _GOES_ON])


def stall_among_many(rank: int, own: StatusSnapshot, first: int) -> str:
    return f"{_opening(rank, own)} So does rank {first}, whose log says where each rank is."


def stall_at_start(rank: int, own: StatusSnapshot, absent: list[int] | None) -> str:
    who = "The store does not say who has come." if absent is None else _name_absent(absent)
    opening = _opening(rank, own, "the ranks of its process group to meet")
    return f"{opening} {who} Every rank must wrap the same modules, in the same order.\n{_GOES_ON}"


def skipped_step(rank: int, round_number: int, behind: list[int]) -> str:
    return (
        f"bucketred: Before round {round_number}, rank {rank} ran a training forward that no "
        f"backward followed, and {_C.name_ranks(behind)} did not. If it has skipped a batch or "
        "used a constant loss, the ranks have drifted a step apart: each of its steps now pairs "
        f"with the others' step before, and it will run out of batches first. {_FIXES}"
    )


def _opening(rank: int, own: StatusSnapshot, what: str = "other ranks") -> str:
    return f"bucketred: Rank {rank} has waited {_time(own.wait_ms)} for {what}."


def _name_absent(ranks: list[int]) -> str:
    if not ranks:
        return "All have come, so the network or the back end is slow, or they wait for each other."
    return f"{_subject(ranks)} not come."


def _subject(ranks: list[int]) -> str:
    return f"{_C.name_ranks(ranks).capitalize()} {'has' if len(ranks) == 1 else 'have'}"


def _table(replies: Replies) -> list[str]:
    """Ranks with the same status share a line. Those that have not come go first."""
    alike: dict[tuple[bool, str], list[int]] = {}
    for rank, reply in sorted(replies.items()):
        where = _where(reply) if isinstance(reply, StatusSnapshot) else _NO_REPLIES[reply]
        alike.setdefault((is_waiting(reply), where), []).append(rank)
    lines = []
    for (waits, where), ranks in sorted(alike.items(), key=lambda item: item[0][0]):
        statuses = [it for rank in ranks if isinstance(it := replies[rank], StatusSnapshot)]
        durations = [status.activity_ms for status in statuses]
        since = f", for {_time(min(durations))}" if durations and not waits else ""
        lines.append(f"  {_C.name_ranks(ranks)}: {where}{since}")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"  and ranks in {len(lines) - _MOST_LINES + 1} more places"]
    return lines


def _where(status: StatusSnapshot) -> str:
    text = ("waiting " if is_waiting(status) else "") + _ACTIVITIES[status.activity]
    if status.is_in_round:
        buckets = f"{status.buckets} bucket{'s' * (status.buckets != 1)}"
        text += f", in round {status.rounds + 1}, with {buckets} launched"
    else:
        text += f", after round {status.rounds}" if status.rounds else ", before any round"
    if not is_waiting(status) and status.other_wait_ms >= _SHORTEST_WAIT_MS:
        text += ", but waiting in another group"
    return text


def _drift(own: StatusSnapshot, absent: Replies) -> str:
    found = {rank: it for rank, it in sorted(absent.items()) if isinstance(it, StatusSnapshot)}
    if ahead := [rank for rank, status in found.items() if status.dropped > own.dropped]:
        return (
            f"{_subject(ahead)} run more forwards than this rank that no backward followed, as "
            "when a batch is skipped or the loss is a constant. So the ranks have probably drifted "
            "a step apart."
        )
    if any(not status.is_in_round and status.rounds for status in found.values()):
        return (
            "If a rank has skipped a batch, or has run out of them, the ranks have drifted a step "
            "apart."
        )
    return ""


def _time(ms: int) -> str:
    return f"{ms / 1000:.1f} s" if ms < 10_000 else f"{ms / 1000:.0f} s"
