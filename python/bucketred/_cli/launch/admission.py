"""Admits a host to a job: refuses one that was started with another job's address, before it can
disturb that job, and gives one that starts while its job runs the place of a lost host."""

import argparse
import contextlib
import hashlib
import ipaddress
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from bucketred._cli.launch.hosts import SHORT_TIMEOUT_SECONDS, HostRecord, HostTable, Status, say
from bucketred._comm import identity
from bucketred._errors import Error

_RENDEZVOUS_KEY = "bucketred/rendezvous/"  # The rendezvous id follows, if there is one.
_POLL_SECONDS = 0.2


class JobIdentity(NamedTuple):
    """Which job a host belongs to. Two projects may both have a `train.py`, so an id that follows
    from the command comes with the script's path and text. Only one of those must match too: the
    script may have been edited since, or be in another folder on another machine."""

    job_id: str
    path: str = ""
    text: str = ""  # A digest.

    @staticmethod
    def of(arguments: argparse.Namespace) -> "JobIdentity":
        if arguments.job_id is not None:
            return JobIdentity(arguments.job_id.strip())
        script = arguments.training_script
        job_id = identity.of_command(script, arguments.training_script_args, arguments.rdzv_id)
        if not (arguments.module or arguments.no_python):
            with contextlib.suppress(OSError):
                text = hashlib.sha256(Path(script).read_bytes()).hexdigest()
                return JobIdentity(job_id, os.path.abspath(script), text)
        return JobIdentity(job_id)

    @staticmethod
    def decode(text: bytes) -> "JobIdentity":
        return JobIdentity(*json.loads(text))

    def matches(self, other: "JobIdentity") -> bool:
        has_other_script = self.path != other.path and self.text != other.text
        return self.job_id == other.job_id and not (self.path and other.path and has_other_script)

    def check(self, theirs: "JobIdentity", address: str) -> None:
        if self.matches(theirs):
            return
        difference = (
            f"That job runs {theirs.path}, and {self.path} here is another script."
            if self.job_id == theirs.job_id
            else f"Its id is {theirs.job_id}, and this host's is {self.job_id}. By default an id "
            "follows from the script, its arguments and the rendezvous id."
        )
        raise Error(
            f"{address} belongs to another job. {difference} Give this job a port of its own. If "
            f"this host does belong to that job, pass --job-id {theirs.job_id}"
        )

    def check_or_name_job(self, store: dist.Store, address: str, run_id: str = "") -> None:
        """In a rendezvous' store, the first host to come names the job. Jobs with different
        rendezvous ids may share the store of the c10d rendezvous, and torch keeps those apart."""
        theirs = store.compare_set(_RENDEZVOUS_KEY + run_id, "", json.dumps(self))
        self.check(self.decode(theirs), address)

    def check_against_node_0(self, store: dist.Store, address: str) -> bool:
        """For the other nodes of a static rendezvous. False if torchrun has started node 0."""
        deadline = time.monotonic() + SHORT_TIMEOUT_SECONDS
        while not store.check([_RENDEZVOUS_KEY]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self.check(self.decode(store.get(_RENDEZVOUS_KEY)), address)
        return True


class AddressRegistry:
    """Which job has which address, in a `bucketred store`. The rendezvous' own store cannot tell,
    once it is lost with its host."""

    def __init__(self, store: dist.Store, mine: JobIdentity, spec: WorkerSpec, endpoint: str):
        self._store, self._mine, self._endpoint = store, mine, endpoint
        host, port = parse_rendezvous_endpoint(endpoint, -1)
        host, handler = socket.gethostname() if _is_local(host) else host, spec.rdzv_handler
        run_id = "" if handler.get_backend() == "static" else handler.get_run_id()
        self._keys = [
            f"bucketred/addresses/{host}:{port}/{run_id}",
            f"{identity.scope(mine.job_id)}/credentials",
        ]

    def check(self) -> None:
        for key in self._keys:
            theirs = JobIdentity.decode(self._store.get(key)) if self._store.check([key]) else None
            is_foreign = theirs is not None and not self._mine.matches(theirs)
            if theirs and is_foreign and _is_running(HostTable(self._store, theirs.job_id)):
                self._mine.check(theirs, self._endpoint)

    def enter(self) -> None:
        for key in self._keys:
            self._store.set(key, json.dumps(self._mine))


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def claim(table: HostTable, address: str, node: int | None, workers: int) -> HostRecord | None:
    """Waits for a place: that node's, or any. None if no job is running, so one is to begin."""
    if not _is_running(table):
        return None
    polls = 0
    while True:
        for lost in _lost_hosts(table, address, node, workers):
            # Two agents that want one place must not write the same text.
            beat = secrets.randbits(48)
            mine = HostRecord(lost.place, "", Status.IDLE, beat=beat, errors=lost.errors)
            if table.swap(lost, mine):
                return mine
        if polls == round(SHORT_TIMEOUT_SECONDS / _POLL_SECONDS):
            say(
                "The job is running. This host waits until it has gone on without all workers of "
                f"{'a lost host' if node is None else f'node {node}'}, in a loop over steps(). "
                "If it is meant to begin another job, give that its own --job-id."
            )
        polls += 1
        time.sleep(_POLL_SECONDS)


def _is_running(table: HostTable) -> bool:
    """The keys outlive a job that was killed, so only a heartbeat shows that it runs."""
    while job := table.job():
        hosts = [each for each in table.read() if not each.has_left(job)]
        if any(each.has_heartbeat for each in hosts):
            return True
        if all(each.silent_for > SHORT_TIMEOUT_SECONDS for each in hosts):
            break
        time.sleep(_POLL_SECONDS)
    return False


def _lost_hosts(table: HostTable, address: str, node: int | None, workers: int) -> list[HostRecord]:
    """Those that this host may replace now. It raises if there will never be one."""
    try:
        hosts, job = table.read(), table.job()
    except RuntimeError:  # The store has ended.
        hosts, job = [], None
    if job is None or not any(each.may_be_working(job) for each in hosts):
        raise Error("The job ended before it had a place for this host.")
    places = [each for each in hosts if node in (None, each.host.place.node)]
    is_taken = node is not None and any(
        each.has_heartbeat and each.silent_for < 1 and not each.has_left(job) for each in places
    )
    if is_taken or not places:
        raise Error(
            f"A job with the id {table.job_id} is running on the store at {address}, and has no "
            "place for this host. To begin another job, give that its own port and --job-id."
        )
    if not (fitting := [each for each in places if len(each.host.place.ranks) == workers]):
        raise Error(
            f"This host would start {workers} workers, in place of one that had "
            f"{len(places[0].host.place.ranks)}. Give the same --nproc-per-node."
        )
    lost = [each.host for each in fitting if not (each.is_in(job) or each.has_members(job))]
    return lost if job.takes_replacements else []
