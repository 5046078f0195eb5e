"""How an agent that starts while the job runs takes the place of a lost host."""

import itertools
import secrets
import time

from bucketred._cli.launch.hosts import (
    SHORT_TIMEOUT_SECONDS,
    HostRecord,
    HostTable,
    Job,
    SeenHost,
    Status,
    say,
)
from bucketred._errors import Error

_POLL_SECONDS = 0.2


def claim(table: HostTable, address: str, node: int | None, workers: int) -> HostRecord | None:
    """Waits for a place: that node's, or any. None if no job is running, so one is to begin."""
    if not is_running(table):
        return None
    for looks in itertools.count():
        try:
            hosts, job = table.read(), table.job()
        except RuntimeError:
            break
        if job is None or not any(each.may_be_working(job) for each in hosts):
            break
        for each in _candidates(hosts, job, address, table.job_id, node, workers):
            if _is_replaceable(each, job):
                # Two agents that want one place must not write the same text.
                beat, errors = secrets.randbits(48), each.host.errors
                mine = HostRecord(each.host.place, "", Status.IDLE, beat=beat, errors=errors)
                if table.swap(each.host, mine):
                    return mine
        if looks == round(SHORT_TIMEOUT_SECONDS / _POLL_SECONDS):
            say(
                "The job is running. This host waits until it has gone on without all workers of "
                f"{'a lost host' if node is None else f'node {node}'}, in a loop over steps(). "
                "If it is meant to begin another job, give that its own --job-id."
            )
        time.sleep(_POLL_SECONDS)
    raise Error("The job ended before it had a place for this host.")


def is_running(table: HostTable) -> bool:
    """The keys outlive a job that was killed, so only a heartbeat shows that it runs."""
    while job := table.job():
        hosts = [each for each in table.read() if not each.has_left(job)]
        if any(each.has_heartbeat for each in hosts):
            return True
        if all(each.silent_for > SHORT_TIMEOUT_SECONDS for each in hosts):
            break
        time.sleep(_POLL_SECONDS)
    return False


def _candidates(
    hosts: list[SeenHost], job: Job, address: str, job_id: str, node: int | None, workers: int
) -> list[SeenHost]:
    places = [each for each in hosts if node in (None, each.host.place.node)]
    is_taken = node is not None and any(
        each.has_heartbeat and each.silent_for < 1 and not each.has_left(job) for each in places
    )
    if is_taken or not places:
        raise Error(
            f"A job with the id {job_id} is running on the store at {address}, and has no "
            "place for this host. To begin another job, give that its own port and --job-id."
        )
    if not (fitting := [each for each in places if len(each.host.place.ranks) == workers]):
        raise Error(
            f"This host would start {workers} workers, in place of one that had "
            f"{len(places[0].host.place.ranks)}. Give the same --nproc-per-node."
        )
    return fitting


def _is_replaceable(seen: SeenHost, job: Job) -> bool:
    return (
        job.invites_replacements
        and job.generation.goes_on
        and not seen.is_in(job)
        and set(seen.host.place.ranks).isdisjoint(job.generation.ranks)
    )
