"""A rank's place among those that go on: what the native `Transactions` asks of Python."""

import atexit
import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import identity, shared_memory
from bucketred._comm.communicators import (
    INTERFACE_VARIABLE,
    LOOPBACK_ADDRESS,
    LOOPBACK_INTERFACE,
    Site,
    gather_texts,
)
from bucketred._elastic import records
from bucketred._elastic.connections import Connections
from bucketred._elastic.directory import Directory, open_store
from bucketred._elastic.records import Generation
from bucketred._elastic.terms import Terms, refusal
from bucketred._elastic.watcher import FATES, StoreLost, Watcher
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._util import forks

_log = logging.getLogger("bucketred")
_open: "weakref.WeakSet[Membership]" = weakref.WeakSet()
_directories: set[str] = set()  # The names of all that this process has been in.

# Process groups of the user's that have lost a rank, and have no wrapper that went on.
broken_groups: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()

# Regroups in a row that neither lose a rank nor get a transaction through.
_MOST_FUTILE_REGROUPS = 5

HandOver = Callable[[Connections, Generation], None]


class Membership:
    """Mirrors the native `Membership`, which calls it under the group's lock."""

    def __init__(
        self, group: dist.ProcessGroup, site: Site, terms: Terms, directory: Directory
    ) -> None:
        assert terms.peer_timeout is not None
        self._site, self._terms, self.directory = site, terms, directory
        self._peer_timeout, self._timeout = terms.peer_timeout, site.timeout.total_seconds()
        with site.listening():
            self.watcher = Watcher(
                directory, site.global_rank, self._peer_timeout, self._timeout, site.patience
            )
        self.hand_over: HandOver | None = None  # Between two steps.
        self._group = weakref.ref(group)
        self.loops = 0  # Calls of `steps()`.
        self.shares_memory = False
        self.settled: Generation  # That of the last transaction.
        self._announced: Generation
        self._in_use: Generation | None = None
        self._connections: Connections | None = None
        self._waited = 0.0
        self._futile = 0
        forks.never_destroy_in_child(self)
        _open.add(self)
        _directories.add(directory.name)

    @staticmethod
    def found(
        group: dist.ProcessGroup, device: torch.device, site: Site, terms: Terms
    ) -> "Membership":
        """Collective over the user's group."""
        assert terms.min_ranks is not None
        job_id, self = identity.of_this_process(), None

        def gather(mine: str | Exception) -> list[str]:
            problem = mine if isinstance(mine, Exception) else None
            texts = gather_texts(group, device, f"!{mine}" if problem else str(mine), site.patience)
            for rank, text in zip(site.ranks, texts, strict=True):
                if text.startswith("!"):
                    if self:
                        self.close()
                    said = problem if problem and rank == site.global_rank else text[1:]
                    raise Error(f"bucketred.DDP(...) failed on rank {rank}: {said}") from problem
            return texts

        mine: str | Exception
        try:
            if others := set(site.backends.values()) - {"gloo", *_compat.NCCL_BACKENDS}:
                raise refusal(f"the {others.pop()} back end", "only gloo and nccl can be aborted")
            self = Membership(group, site, terms, Directory(open_store(site.store), site.name))
            mine = f"{identity.scope(job_id)} {records.encode(self.watcher.me).decode()}"
        except RuntimeError as error:
            mine = error
        scopes, texts = zip(*(text.split(" ", 1) for text in gather(mine)), strict=True)
        assert self is not None
        members = [records.decode_member(text.encode()) for text in texts]
        first = Generation(0, terms.min_ranks, sorted(members, key=lambda member: member.rank))
        try:
            if site.rank == 0:
                self.directory.found(first)
                if len(members) == dist.get_world_size():
                    self.directory.publish(job_id, sorted(set(scopes)), _directories)
        except RuntimeError as error:
            mine = error
        gather(mine)
        self.settled = self._announced = first
        self.watcher.found(first)
        return self

    @staticmethod
    def of_replacement(group: dist.ProcessGroup, site: Site, terms: Terms) -> "Membership":
        """It works alone until `be_admitted`."""
        store, job_id = open_store(site.store), identity.of_this_process()
        directory = Directory.find(store, job_id)
        if directory is None and (other := Directory.newest_job_id(store)):
            raise Error(
                f"This process is a replacement with the job id {job_id}, and the store knows only "
                f"other jobs, the newest with the id {other}. By default an id follows from the "
                "script, its arguments and the rendezvous id. Start it as the lost worker was "
                f"started, on its own job's store, or give the id with {identity.HOW_TO_SET}."
            )
        if directory is None or len(site.ranks) < dist.get_world_size():
            raise Error(
                "This process is a replacement, and the store knows of no job that it could join. "
                "That takes a running bucketred.DDP with min_ranks, on a group of all ranks."
            )
        generation = directory.generation()
        hosts = {member.address.partition(" ")[0] for member in generation.members}
        if hosts == {LOOPBACK_ADDRESS} and not os.environ.get(INTERFACE_VARIABLE):
            site = dataclasses.replace(site, interface=LOOPBACK_INTERFACE)
        self = Membership(group, site, terms, directory)
        self.settled = self._announced = generation
        return self

    @property
    def is_outside(self) -> bool:
        """Whether this is a replacement that has yet to get its weights."""
        return self.watcher.me.token not in self.settled.tokens

    @property
    def member_group(self) -> dist.ProcessGroup:
        return self.connections.member_group()

    @property
    def connections(self) -> Connections:
        if self._connections is None:
            raise Error(
                "This rank is in no group now: it is a replacement whose loop over model.steps() "
                "has yet to begin, or it has raised PeerLost."
            )
        return self._connections

    def invite_replacements(self) -> None:
        with contextlib.suppress(RuntimeError):  # A store that is lost matters at the next loss.
            self.directory.invite_replacements(len(self._site.ranks) == dist.get_world_size())

    def end_generation(self) -> None:
        """The next transaction then regroups, unless that has happened since the last."""
        if self._connections:
            self._connections.abort_signal.trip("A replacement has asked to join.")

    def take_change(self) -> tuple[list[int], list[int]]:
        """The ranks that were lost, and those that have joined, since the last call."""
        old, new = self._announced, self.settled
        if old is new:
            return [], []
        self._announced = new
        lost = [member.rank for member in old.members if member.token not in new.tokens]
        joined = [member.rank for member in new.members if member.token not in old.tokens]
        if (lost or joined) and new.goes_on and new.ranks[0] == self.watcher.me.rank:
            news = [f"Rank {rank} {FATES[new.lost.get(str(rank), records.GONE)]}." for rank in lost]
            news += [f"A replacement for rank {rank} has joined." for rank in joined]
            _log.warning(
                "bucketred: %s Going on with %s.", " ".join(news), _C.name_ranks(new.ranks)
            )
        return lost, joined

    # For the native side.

    def connect(self) -> tuple[Connections, _C.SharedMemory | None] | None:
        if not self.watcher.has_started:
            return None
        if old := self._retire():
            old.give_aborts_a_moment()
            del old
        era = self.watcher.era
        self._in_use = generation = era.generation
        era.abort_signal.check()
        site = dataclasses.replace(
            self._site, name=self.directory.prefix(generation.number), ranks=generation.ranks
        )
        patience = max(self._timeout - self._waited, self._peer_timeout)
        self._connections = made = Connections(site, era, self.directory, self.watcher, patience)
        self.watcher.sever = made.sever
        if generation.newcomers:
            assert self.hand_over is not None
            self.hand_over(made, generation)
        # Later on, going on matters more than how.
        is_lenient = self._terms.transport == "shm" and generation.number > 0
        memory = shared_memory.connect_through(
            made, "auto" if is_lenient else self._terms.transport
        )
        self.shares_memory = memory is not None
        return made, memory

    def hold(self) -> None:
        if not self.watcher.has_started:
            return
        if self._in_use is None or not self.watcher.voter.hold(self._in_use.number):
            raise PeerLost("The generation is over.")

    def commit(self) -> None:
        if self._in_use is not None:
            self.watcher.voter.commit()
            self.settled, self._waited, self._futile = self._in_use, 0, 0

    def recover(self, reason: str, seconds_waited: float) -> tuple[bool, str]:
        """Returns whether the transaction stands, and what to say if too few ranks are left."""
        watcher, voter, old = self.watcher, self.watcher.voter, self._in_use
        self._waited = seconds_waited
        try:
            new = watcher.await_after(old.number if old else -1).generation
        except StoreLost as lost:
            # A rank that hosts the store may end as soon as it has finished the last round.
            if lost.has_ended and voter.held > voter.committed:
                return True, ""
            raise PeerLost(f"{_name_fates(voter.suspects())} {lost}".strip()) from None
        if self._connections:
            self._connections.sever()
        if watcher.me.token not in new.tokens:
            raise PeerLost(watcher.explain_eviction(new))
        if not new.has_weights:
            raise PeerLost("All ranks that had the weights were lost. Start all ranks again.")
        self._futile = self._futile + 1 if old and old.tokens == new.tokens else 0
        if self._futile > _MOST_FUTILE_REGROUPS:
            raise PeerLost(f"All ranks are alive, and still cannot finish a round. {reason}")
        stands = voter.stands()
        if new.goes_on:
            return stands, ""
        self.settled = self.settled if stands or self.is_outside else new
        return stands, (
            f"{_name_fates(new.lost)} That leaves {_C.name_ranks(new.ranks)}, and min_ranks is "
            f"{new.min_ranks}. Weights and optimizer are intact: save them, and start again."
        )

    def close(self) -> None:
        if self in _open and not forks.is_inherited(self):
            _open.discard(self)
            if self._connections:
                self._connections.flush()
            self.watcher.close()
            if (group := self._group()) and self._in_use and self._in_use.has_lost_a_founder:
                broken_groups.add(group)
            self._retire()
            threads.await_all()

    def _retire(self) -> Connections | None:
        old, self._connections, self.watcher.sever = self._connections, None, lambda: None
        if old:
            old.retire()
        return old


def has_joined() -> bool:
    """Whether this replacement has got its weights."""
    return any(not membership.is_outside for membership in list(_open))


def _name_fates(causes: dict[str, str]) -> str:
    return " ".join(f"Rank {rank} {FATES[causes[rank]]}." for rank in sorted(causes, key=int))


@atexit.register
def _close_all() -> None:
    for membership in list(_open):
        membership.close()
