"""The membership of a job with `min_ranks`, which goes on without lost ranks."""

import atexit
import dataclasses
import logging
import os
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import identity, shared_memory
from bucketred._comm.membership import Membership, broken_groups
from bucketred._comm.mesh import INTERFACE_VARIABLE, LOOPBACK_ADDRESS, LOOPBACK_INTERFACE, Mesh
from bucketred._comm.rendezvous import gather_texts
from bucketred._elastic import records
from bucketred._elastic.communicators import ElasticCommunicators
from bucketred._elastic.directory import Directory, open_store
from bucketred._elastic.member_group import MemberGroup, in_no_group
from bucketred._elastic.records import GONE, Generation
from bucketred._elastic.regrouper import CAUSES, Regrouper, StoreLost
from bucketred._elastic.rule import MinRanksRule, refusal
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.options import stall_seconds_or_never
from bucketred._util import forks

_log = logging.getLogger("bucketred")
_open: "weakref.WeakSet[ElasticMembership]" = weakref.WeakSet()
_directories: set[str] = set()  # The names of all that this process has been in.

# Regroups in a row that neither lose a rank nor get a transaction through.
_MOST_FUTILE_REGROUPS = 5


class ElasticMembership(Membership):
    """Goes from one generation of members to the next. See [Note: regrouping].

    The native group calls `connect`, `hold`, `commit` and `recover` under its lock, and `close`.
    """

    survives_loss = True

    def __init__(
        self, group: dist.ProcessGroup, mesh: Mesh, rule: MinRanksRule, directory: Directory
    ) -> None:
        super().__init__(group, mesh)
        self._rule, self.directory = rule, directory
        self.regrouper = Regrouper(directory, mesh, rule.peer_timeout)
        self.stall_inspector = self.regrouper.monitor.stall_inspector
        # Gives replacements their state. It is set only between two steps.
        self.hand_over: Callable[[ElasticCommunicators, Generation], None] | None = None
        self._member_group = MemberGroup()
        self.loops = 0  # Calls of `steps()`.
        self._in_use: Generation | None = None  # That of the last `connect`.
        self._communicators: ElasticCommunicators | None = None
        self._waited = 0.0  # Seconds in the transaction that has failed.
        self._futile = 0
        forks.never_destroy_in_child(self)
        _open.add(self)
        _directories.add(directory.name)

    def open(self) -> _C.Group:
        return _C.Group.elastic(self)

    def begin_in(self, generation: Generation) -> None:
        self._announced = generation  # That of the last `take_change`.
        self._settle(generation)

    def _settle(self, generation: Generation) -> None:
        """Records the generation of the last transaction."""
        self._settled, self.generation = generation, generation.number
        holder = generation.member(self.mesh.global_rank)
        self.is_replacement = holder is not None and holder.since >= 0
        self.is_outside = self.regrouper.me.token not in generation.tokens

    @property
    def ranks(self) -> list[int]:
        return self._settled.ranks

    @property
    def member_group(self) -> dist.ProcessGroup:
        self._member_group.register()
        return self._member_group

    def label_of(self, global_rank: int) -> int:
        return global_rank

    def stats(self) -> dict[str, object]:
        return {"generation": self.generation, "shared_memory": self._shares_memory}

    def uses_shared_memory(self, native: _C.Group, transport: str) -> bool:
        """No wrapper chooses: `connect` picks one transport for the whole generation."""
        return False

    def connect_among(
        self, purpose: str, labels: list[int]
    ) -> tuple[ElasticCommunicators, list[int]]:
        """The generation's own, whose waits a loss ends."""
        if self._communicators is None:
            raise in_no_group()
        return self._communicators, [self._communicators.mesh.ranks.index(each) for each in labels]

    def end_generation(self) -> None:
        """The next transaction then regroups, unless that has happened since the last."""
        if self._communicators:
            self._communicators.abort_signal.abort("A replacement has asked to join.")

    def take_change(self) -> tuple[list[int], list[int]]:
        old, new = self._announced, self._settled
        if old is new:
            return [], []
        self._announced = new
        lost = [member.rank for member in old.members if member.token not in new.tokens]
        joined = [member.rank for member in new.members if member.token not in old.tokens]
        if (lost or joined) and new.goes_on and new.ranks[0] == self.regrouper.me.rank:
            news = [f"Rank {rank} {CAUSES[new.lost.get(str(rank), GONE)]}." for rank in lost]
            news += [f"A replacement for rank {rank} has joined." for rank in joined]
            news += [f"Going on with {_C.name_ranks(new.ranks)}."]
            _log.warning("bucketred: %s", " ".join(news))
        return lost, joined

    # For the native side.

    def connect(self) -> tuple[ElasticCommunicators, _C.SharedMemory | None] | None:
        if not self.regrouper.has_started:
            return None
        if old := self._retire():
            old.await_aborts()
            del old
        current = self.regrouper.current
        self._in_use = generation = current.generation
        current.abort_signal.check()
        name = self.directory.prefix(generation.number)
        mesh = dataclasses.replace(self.mesh, name=name, ranks=generation.ranks)
        timeout = max(mesh.timeout.total_seconds() - self._waited, self._rule.peer_timeout)
        self._communicators = made = ElasticCommunicators(mesh, current, self.regrouper, timeout)
        self.regrouper.sever = made.sever
        self._member_group.follow(made.for_user, mesh, made.abort_signal)
        if generation.newcomers:
            assert self.hand_over is not None
            self.hand_over(made, generation)
        # After a regroup, to go on over c10d is better than to fail for lack of shared memory.
        is_lenient = self._rule.transport == "shm" and generation.number > 0
        memory = shared_memory.connect_through(made, "auto" if is_lenient else self._rule.transport)
        self._shares_memory = memory is not None
        return made, memory

    def hold(self) -> None:
        regrouper, in_use = self.regrouper, self._in_use
        if regrouper.has_started and not (in_use and regrouper.voter.hold(in_use.number)):
            raise PeerLost("The generation is over.")

    def commit(self) -> None:
        if self._in_use is not None:
            self.regrouper.voter.commit()
            self._waited = self._futile = 0
            if self._in_use is not self._settled:
                self._settle(self._in_use)

    def recover(self, reason: str, seconds_waited: float) -> tuple[bool, str]:
        """Returns whether the transaction stands, and what to say if too few ranks are left."""
        regrouper, voter, old = self.regrouper, self.regrouper.voter, self._in_use
        self._waited = seconds_waited
        try:
            new = regrouper.await_next(old.number if old else -1).generation
        except StoreLost as lost:
            # A rank that hosts the store may end as soon as it has finished the last round.
            if lost.has_ended and voter.held > voter.committed:
                return True, ""
            raise PeerLost(f"{_name_losses(voter.suspects())} {lost}".strip()) from None
        if self._communicators:
            self._communicators.sever()
        if regrouper.me.token not in new.tokens:
            raise PeerLost(regrouper.explain_eviction(new))
        if not new.has_weights:
            raise PeerLost("All ranks that had the weights were lost. Start all ranks again.")
        self._futile = self._futile + 1 if old and old.tokens == new.tokens else 0
        if self._futile > _MOST_FUTILE_REGROUPS:
            raise PeerLost(f"All ranks are alive, and still cannot finish a round. {reason}")
        stands = voter.stands()
        if new.goes_on:
            return stands, ""
        if not (stands or self.is_outside):
            self._settle(new)
        return stands, (
            f"{_name_losses(new.lost)} That leaves {_C.name_ranks(new.ranks)}, and min_ranks is "
            f"{new.min_ranks}. Weights and optimizer are intact: save them, and start again."
        )

    def close(self) -> None:
        if self in _open and not forks.is_inherited(self):
            _open.discard(self)
            if self._communicators:
                self._communicators.flush()
            self.regrouper.close()
            has_lost_a_rank = self._in_use and (self._in_use.lost or self._in_use.admitted)
            group = self._group()
            # Another wrapper's member_group goes on without the lost rank.
            if has_lost_a_rank and group and not isinstance(group, MemberGroup):
                broken_groups.add(group)
            self._retire()
            threads.await_all()

    def _retire(self) -> ElasticCommunicators | None:
        old, self._communicators, self.regrouper.sever = self._communicators, None, lambda: None
        if old:
            old.sever()
            self._member_group.unfollow()
        return old


def create(
    group: dist.ProcessGroup, device: torch.device, mesh: Mesh, rule: MinRanksRule
) -> ElasticMembership:
    """Collective over the user's group."""
    job_id, made, mine = identity.of_this_process(), None, ""
    problem: Exception | None = None

    def gather() -> list[str]:
        texts = gather_texts(group, device, f"!{problem}" if problem else mine, mesh.stall_seconds)
        for rank, text in zip(mesh.ranks, texts, strict=True):
            if text.startswith("!"):
                if made:
                    made.close()
                said = problem if problem and rank == mesh.global_rank else text[1:]
                raise Error(f"bucketred.DDP(...) failed on rank {rank}: {said}") from problem
        return texts

    try:
        if others := set(mesh.backends.values()) - {"gloo", *_compat.NCCL_BACKENDS}:
            raise refusal(f"the {others.pop()} back end", "only gloo and nccl can be aborted")
        directory = Directory(open_store(rule.store, mesh.store), mesh.name)
        made = ElasticMembership(group, mesh, rule, directory)
        mine = f"{identity.scope(job_id)} {records.encode(made.regrouper.me).decode()}"
    except RuntimeError as error:
        problem = error
    scopes, texts = zip(*(text.split(" ", 1) for text in gather()), strict=True)
    assert made is not None
    members = [records.decode_member(text.encode()) for text in texts]
    first = Generation(0, rule.min_ranks, sorted(members, key=lambda member: member.rank))
    try:
        if mesh.rank == 0:
            directory.create(first)
            if len(members) == dist.get_world_size():
                directory.publish(job_id, sorted(set(scopes)), _directories)
    except RuntimeError as error:
        problem = error
    gather()
    made.begin_in(first)
    made.regrouper.start(first)
    return made


def of_replacement(group: dist.ProcessGroup, rule: MinRanksRule) -> ElasticMembership:
    """It works alone until the regrouper's `await_admission`."""
    mesh = Mesh.of(group, "", stall_seconds_or_never())
    store, job_id = open_store(rule.store, mesh.store), identity.of_this_process()
    directory = Directory.find(store, job_id)
    if directory is None and (other := Directory.newest_job_id(store)):
        raise Error(
            f"This process is a replacement with the job id {job_id}, and the store knows only "
            f"other jobs, the newest with the id {other}. By default an id follows from the "
            "script, its arguments and the rendezvous id. Start it as the lost worker was "
            f"started, on its own job's store, or give the id with {identity.HOW_TO_SET}."
        )
    if directory is None or len(mesh.ranks) < dist.get_world_size():
        raise Error(
            "This process is a replacement, and the store knows of no job that it could join. "
            "That takes a running bucketred.DDP with min_ranks, on a group of all ranks."
        )
    generation = directory.generation()
    hosts = {member.address.partition(" ")[0] for member in generation.members}
    if hosts == {LOOPBACK_ADDRESS} and not os.environ.get(INTERFACE_VARIABLE):
        mesh = dataclasses.replace(mesh, interface=LOOPBACK_INTERFACE)
    made = ElasticMembership(group, mesh, rule, directory)
    made.begin_in(generation)
    return made


def has_joined() -> bool:
    """Whether this process, if it is a replacement, has got its weights."""
    return any(not membership.is_outside for membership in list(_open))


def _name_losses(causes: dict[str, str]) -> str:
    return " ".join(f"Rank {rank} {CAUSES[causes[rank]]}." for rank in sorted(causes, key=int))


@atexit.register
def _close_all() -> None:
    for membership in list(_open):
        membership.close()
