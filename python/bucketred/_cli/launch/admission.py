"""Refuses a host that was started with another job's address, before it can disturb that job."""

import argparse
import contextlib
import dataclasses
import hashlib
import ipaddress
import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from bucketred._cli.launch import rejoin
from bucketred._cli.launch.hosts import SHORT_TIMEOUT_SECONDS, HostTable
from bucketred._comm import identity
from bucketred._errors import Error


@dataclass(frozen=True)
class JobIdentity:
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

    def encode(self) -> str:
        return json.dumps(dataclasses.astuple(self))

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


def check_or_name_job(store: dist.Store, mine: JobIdentity, address: str, run_id: str = "") -> None:
    """In a rendezvous' store, the first host to come names the job. Jobs with different rendezvous
    ids may share the store of the c10d rendezvous, and torch keeps those apart."""
    mine.check(JobIdentity.decode(store.compare_set(_key(run_id), "", mine.encode())), address)


def check_against_node_0(store: dist.Store, mine: JobIdentity, address: str) -> bool:
    """For the other nodes of a static rendezvous. False if torchrun has started node 0."""
    deadline = time.monotonic() + SHORT_TIMEOUT_SECONDS
    while not store.check([_key("")]):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    mine.check(JobIdentity.decode(store.get(_key(""))), address)
    return True


def _key(run_id: str) -> str:
    return f"bucketred/rendezvous/{run_id}"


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
            if theirs and is_foreign and rejoin.is_running(HostTable(self._store, theirs.job_id)):
                self._mine.check(theirs, self._endpoint)

    def enter(self) -> None:
        for key in self._keys:
            self._store.set(key, self._mine.encode())


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
