"""A job's keys in the store. Their number does not grow with the generations."""

import contextlib
import json
import threading
import time
from collections.abc import Container, Iterator
from datetime import timedelta

import torch.distributed as dist

from bucketred import _C
from bucketred._comm import identity
from bucketred._comm.identity import STORE_VARIABLE, digest_of, split_address
from bucketred._elastic import records
from bucketred._elastic.protocol import BLANK
from bucketred._elastic.records import Generation, Member
from bucketred._errors import Error

# Names the directory of a scope. That name is random, so no two runs share a key.
_ENTRY_KEY = "{}/directory"
_NEWEST_KEY = "bucketred/newest"  # The id of the last job to begin, for a refusal's message.
_MEMBERS_TO_ASK = 16  # They are asked whether their job still runs.

_ABSENT = "no such key"  # For a missing key, compare-and-set returns what was expected.
_LONGEST_POLL_GAP = 2.0  # Seconds.


def connect(address: str, timeout: timedelta = timedelta(seconds=60)) -> dist.Store:
    host, port = split_address(address)
    try:
        return dist.TCPStore(host, port, is_master=False, timeout=timeout)
    except RuntimeError as error:
        raise Error(
            f"No store answers at {address}. Start `bucketred store --port {port}` on that host, "
            f"or unset {STORE_VARIABLE}."
        ) from error


def open_store(address: str, of_group: dist.Store) -> dist.Store:
    """A connection of its own, since a wait on the user's would hold up every other call."""
    if address:
        return connect(address)
    while isinstance(of_group, dist.PrefixStore):
        of_group = of_group.underlying_store
    try:
        return of_group.clone()  # type: ignore[attr-defined,no-any-return]
    except RuntimeError as error:
        raise Error(
            f"min_ranks needs a second connection to the store, and a {type(of_group).__name__} "
            f"gave none ({error}). Start `bucketred store`, and set {STORE_VARIABLE}."
        ) from error


class Directory:
    """The `Board` of the protocol. No call waits for another rank, and any thread may make one."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self.store, self.name = store, name
        self._calls: dict[int, float] = {}  # When each thread's began.
        self._polled, self._resumed = time.monotonic(), 0.0

    @staticmethod
    def find(store: dist.Store, job_id: str) -> "Directory | None":
        """That of all ranks of that job, if they have wrapped a module with `min_ranks`."""
        key = _ENTRY_KEY.format(identity.scope(job_id))
        return Directory(store, store.get(key).decode()) if store.check([key]) else None

    @staticmethod
    def newest_job_id(store: dist.Store) -> str | None:
        return json.loads(store.get(_NEWEST_KEY)) if store.check([_NEWEST_KEY]) else None

    def create(self, generation: Generation) -> None:
        keys = [self._key(kind, rank) for kind in ("note", "join") for rank in generation.ranks]
        self.store.multi_set(keys, [BLANK.decode()] * len(keys))  # type: ignore[attr-defined]
        self.store.set(self._key("generation"), records.encode(generation).decode())

    def publish(self, job_id: str, scopes: list[str], own: Container[str]) -> None:
        """Lets replacements and agents find it. It raises if a job that still runs has that id.

        Args:
            scopes: Of all ranks' ids. Without a launcher, each may have arguments of its own.
            own: The directories that this job has had before.
        """
        self.store.set(self._key("scopes"), json.dumps(scopes))
        ended = {self.name}
        for key in map(_ENTRY_KEY.format, scopes):
            holder = ""
            while (holder := self.store.compare_set(key, holder, self.name).decode()) != self.name:
                if not (holder in own or holder in ended) and self._is_running(holder):
                    raise Error(identity.second_job(job_id))
                ended.add(holder)
        self.store.set(_NEWEST_KEY, json.dumps(job_id))

    def _is_running(self, name: str) -> bool:
        """Keys outlive their job, so only an answer of a member shows it."""
        members = Directory(self.store, name).generation().members
        addresses = {m.rank: m.address for m in members[:: 1 + len(members) // _MEMBERS_TO_ASK]}
        answers = _C.query_status(addresses, digest_of(name)).values()
        return any(isinstance(answer, _C.StatusSnapshot) for answer in answers)

    def generation(self) -> Generation:
        return records.decode_generation(self.read([])[0])

    def invite_replacements(self, spans_all: bool) -> None:
        self.store.set(self._key("invites"), json.dumps(True))
        if spans_all:  # A wrapper with another rule may have been made since.
            for scope in json.loads(self.store.get(self._key("scopes"))):
                self.store.set(_ENTRY_KEY.format(scope), self.name)

    def invites_replacements(self) -> bool:
        """Whether the ranks have begun a loop over `steps()`."""
        return self.store.check([self._key("invites")])

    def request_join(self, member: Member) -> None:
        with self._calling():
            self.store.set(self._key("join", member.rank), records.encode(member).decode())

    def read(self, ranks: list[int]) -> tuple[bytes, list[bytes]]:
        keys = [self._key("generation"), *(self._key("note", rank) for rank in ranks)]
        with self._calling():
            generation, *notes = self.store.multi_get(keys)
        return generation, notes

    def read_join_requests(self, ranks: list[int]) -> list[bytes]:
        with self._calling():
            return self.store.multi_get([self._key("join", rank) for rank in ranks])

    def swap_note(self, rank: int, expected: bytes, note: bytes) -> None:
        with self._calling():
            self.store.compare_set(self._key("note", rank), expected.decode(), note.decode())

    def swap_generation(self, expected: bytes, generation: bytes) -> None:
        with self._calling():
            self.store.compare_set(self._key("generation"), expected.decode(), generation.decode())

    def prefix(self, generation: int) -> str:
        """The back ends of that generation meet under it, with `put` and `get`."""
        return self._key("meeting", generation)

    def put(self, key: str, value: bytes) -> None:
        with self._calling():
            self.store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes | None:
        """The store's own would wait for a key that a sweep has just deleted."""
        with self._calling():
            value = self.store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT.encode() else value

    def sweep(self, generation: int) -> None:
        """Deletes what earlier generations have left."""
        meetings = self._key("meeting") + "/"
        with self._calling():
            for key in self.store.list_keys():
                before, _, rest = key.partition(meetings)
                if rest and not before.strip("/") and int(rest.partition("/")[0]) < generation:
                    self.store.delete_key(meetings + rest)

    def seconds_unanswered(self) -> float:
        """For a caller that asks often. A gap means that this process was frozen, not the store."""
        now = time.monotonic()
        if now - self._polled > _LONGEST_POLL_GAP:
            self._resumed = now
        self._polled = now
        return now - max(min(list(self._calls.values()), default=now), self._resumed)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._calls[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._calls[threading.get_ident()]

    def _key(self, *parts: object) -> str:
        return "/".join([self.name, *map(str, parts)])
