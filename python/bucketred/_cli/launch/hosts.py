"""What the agents of one job tell each other through the store, as JSON.

Each has one key, and rewrites it twice a second as a heartbeat. A key that stays the same is a
lost host's.
"""

import json
import sys
import threading
import time
from dataclasses import asdict, dataclass, field, replace
from enum import Enum

import torch.distributed as dist

from bucketred._comm import identity
from bucketred._elastic.directory import Directory
from bucketred._elastic.records import Generation
from bucketred._errors import Error

_BEAT_SECONDS = 0.5
_EAGER_BEAT_SECONDS = 0.05

# How long a host may be silent. Giving up on one that has members can take the store from them.
_TIMEOUT_SECONDS = 30.0
SHORT_TIMEOUT_SECONDS = 3.0


def say(message: str) -> None:
    sys.stderr.write(f"bucketred run: {message}\n")
    sys.stderr.flush()


class Status(str, Enum):
    WORKING = "working"  # It has a process that is or was a member.
    IDLE = "idle"  # The job went on without each of its workers.
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True)
class HostRanks:
    """What the rendezvous gave a host."""

    node: int
    nodes: int
    ranks: list[int]
    world_size: int
    role_ranks: list[int]
    role_size: int


@dataclass(frozen=True)
class HostRecord:
    """The value of a host's key."""

    place: HostRanks
    after: str  # The job that the store named before these workers began, which is not theirs.
    status: Status = Status.WORKING
    generation: int = -1  # In which it has that status.
    has_left: bool = False
    beat: int = 0
    # By rank, the script's own error that ended it, unless a replacement has finished since.
    errors: dict[str, str] = field(default_factory=dict)

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def decode(text: bytes) -> "HostRecord":
        fields = json.loads(text)
        fields.update(place=HostRanks(**fields["place"]), status=Status(fields["status"]))
        return HostRecord(**fields)


@dataclass(frozen=True)
class Job:
    name: str
    generation: Generation
    takes_replacements: bool


@dataclass(frozen=True)
class SeenHost:
    """A host's record, and what this agent has seen of its heartbeat."""

    host: HostRecord
    silent_for: float  # At least: it counts from this agent's first look.
    has_heartbeat: bool

    def has_members(self, job: Job) -> bool:
        return not set(self.host.place.ranks).isdisjoint(job.generation.ranks)

    def is_in(self, job: Job) -> bool:
        timeout = _TIMEOUT_SECONDS if self.has_members(job) else SHORT_TIMEOUT_SECONDS
        return not self.has_left(job) and self.silent_for < timeout

    def has_left(self, job: Job) -> bool:
        return self.host.has_left or self.host.after == job.name

    def may_be_working(self, job: Job) -> bool:
        is_behind = self.host.generation < job.generation.number
        return self.is_in(job) and (is_behind or self.host.status is Status.WORKING)


class HostTable:
    """The keys of one job's hosts. One thread at a time uses it."""

    def __init__(self, store: dist.Store, job_id: str) -> None:
        self.store, self.job_id = store, job_id
        # By node: the record last read, when it changed, and whether it was ever seen to change.
        self._last: dict[int, tuple[HostRecord, float, bool]] = {}

    def job(self) -> Job | None:
        if (directory := Directory.find(self.store, self.job_id)) is None:
            return None
        latest = directory.generation()
        return Job(directory.name, latest, directory.invites_replacements() and latest.goes_on)

    def count_error(self, job: Job, fingerprint: str, text: str) -> None:
        if self.store.add(f"{job.name}/errors/{fingerprint}", 1) > 1:
            self.store.compare_set(f"{job.name}/repeated", "", json.dumps(text))

    def repeated_error(self, job: Job) -> str | None:
        key = f"{job.name}/repeated"
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def begin(self, host: HostRecord) -> bool:
        """Writes the host's first record, unless a running job with the same id has its key."""
        key, text = self._key(host.place.node), host.encode()
        old = self.store.compare_set(key, "", text)
        if old == text.encode():
            return True
        deadline = time.monotonic() + SHORT_TIMEOUT_SECONDS * (not HostRecord.decode(old).has_left)
        while time.monotonic() < deadline and self.store.get(key) == old:
            time.sleep(_EAGER_BEAT_SECONDS)
        return self.store.compare_set(key, old.decode(), text) == text.encode()

    def write(self, host: HostRecord) -> None:
        self.store.set(self._key(host.place.node), host.encode())

    def swap(self, old: HostRecord, new: HostRecord) -> bool:
        key, text = self._key(new.place.node), new.encode()
        return self.store.compare_set(key, old.encode(), text) == text.encode()

    def read(self) -> list[SeenHost]:
        """By node. It is empty if another launcher has started some of the ranks."""
        if not self.store.check([self._key(0)]):
            return []
        nodes = HostRecord.decode(self.store.get(self._key(0))).place.nodes
        keys = [self._key(node) for node in range(nodes)]
        if not self.store.check(keys):
            return []
        now = time.monotonic()
        for node, host in enumerate(map(HostRecord.decode, self.store.multi_get(keys))):
            if node not in self._last or self._last[node][0] != host:
                self._last[node] = host, now, node in self._last
        seen = [self._last[node] for node in range(nodes)]
        return [SeenHost(host, now - since, has_heartbeat) for host, since, has_heartbeat in seen]

    def _key(self, node: int) -> str:
        return f"{identity.scope(self.job_id)}/host/{node}"


@dataclass(frozen=True)
class JobView:
    """What the store said at the latest reading."""

    began: float  # When that reading began.
    job: Job | None = None
    others: list[SeenHost] | None = None  # Read only while this host is not working.
    counted: int = 0  # How many of this host's errors the store has.
    repeated: str | None = None  # An error that has ended two workers, on any hosts.

    @property
    def is_over(self) -> bool:
        assert self.job is not None
        return self.others is not None and not any(o.may_be_working(self.job) for o in self.others)


class Reporter:
    """Writes the heartbeat and reads the job on a thread, so that a hung store blocks no signal.

    That thread alone uses the store, and replaces `view`. The agent's thread calls the methods.
    """

    def __init__(self, table: HostTable, host: HostRecord, address: str, job: Job | None) -> None:
        self.view = JobView(time.monotonic(), job)
        self._table, self._written, self._wanted, self._address = table, host, host, address
        self._errors: list[tuple[str, str]] = []
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="bucketred-reporter", daemon=True)
        self._thread.start()

    @property
    def has_lost_store(self) -> bool:
        return not self._thread.is_alive() or time.monotonic() - self.view.began > _TIMEOUT_SECONDS

    def report(self, status: Status, generation: int, errors: dict[str, str]) -> None:
        self._wanted = replace(self._wanted, status=status, generation=generation, errors=errors)

    def count_error(self, fingerprint: str, text: str) -> None:
        self._errors.append((fingerprint, text))
        self.wake()

    def has_counted_all(self, view: JobView) -> bool:
        return view.counted == len(self._errors)

    def wake(self) -> None:
        self._wake.set()

    def leave(self) -> None:
        self._wanted = replace(self._wanted, has_left=True)
        self.wake()
        self._thread.join(SHORT_TIMEOUT_SECONDS)

    def _run(self) -> None:
        try:
            while self._beat():
                self._read_view()
                time.sleep(_EAGER_BEAT_SECONDS)
                self._wake.wait(_BEAT_SECONDS - _EAGER_BEAT_SECONDS)
                self._wake.clear()
        except Error as error:
            say(str(error))
        except RuntimeError:
            if self.view.job and not self._wanted.has_left:
                say(
                    f"The store at {self._address} is lost. No worker can be replaced, and the "
                    "next loss of a rank ends the job. To place the store elsewhere, use --store."
                )

    def _beat(self) -> bool:
        host = replace(self._wanted, beat=self._written.beat + 1)
        if not self._table.swap(self._written, host):
            raise Error("Another agent has taken this host's place, so this one starts no workers.")
        self._written = host
        return not host.has_left

    def _read_view(self) -> None:
        began, me, others = time.monotonic(), self._written, None
        if me.status is not Status.WORKING:
            others = [each for each in self._table.read() if each.host.place.node != me.place.node]
        job = self._table.job()  # Read after the hosts, so that none of them is ahead of it.
        job = job if job and job.name != me.after else self.view.job
        counted, repeated = self.view.counted, self.view.repeated
        if job:
            for error in self._errors[counted:]:
                self._table.count_error(job, *error)
                counted += 1
            repeated = repeated or self._table.repeated_error(job)
        self.view = JobView(began, job, others, counted, repeated)
