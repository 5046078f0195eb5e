"""What a loss means under `min_ranks`: the ranks that are left agree on the next generation."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from bucketred import _C
from bucketred._comm.identity import digest_of
from bucketred._comm.mesh import Mesh
from bucketred._elastic.directory import Directory
from bucketred._elastic.protocol import Voter
from bucketred._elastic.records import GONE, LATE, SILENT, Generation, Member
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads
from bucketred._monitor.peer_monitor import PeerMonitor

_Kind = _C.MessageKind
_LOSSES = {_Kind.peer_closed: GONE, _Kind.peer_refused: GONE, _Kind.peer_silent: SILENT}

_IDLE_SECONDS = 3600.0
_JOIN_RETRY_SECONDS = 1.0

# A rank that has simply ended may have done its part in the user's last collective.
_GRACE_SECONDS = 0.5

CAUSES = {
    GONE: "has died or ended",
    SILENT: "was frozen or cut off for longer than peer_timeout",
    LATE: "did not reach the round before the process group's timeout",
}


class StoreLost(PeerLost):
    def __init__(self, problem: str, has_ended: bool) -> None:
        super().__init__(
            f"The ranks cannot agree on who goes on, because {problem}. Either "
            "this rank is cut off, or the store went with its host. Weights and optimizer are "
            "intact: save them with torch.save. A store on another host avoids this: see "
            "`bucketred store`."
        )
        self.has_ended = has_ended


class Current(NamedTuple):
    """The newest generation and the signal that ends its waits, which are replaced together."""

    generation: Generation
    abort_signal: _C.AbortSignal


class Regrouper:
    """Watches all members through the peer monitor, and votes for this rank in a regroup, whatever
    training is doing. It has a thread of its own from `start` on. The thread that holds the native
    group's lock, or runs `steps()`, calls the public methods."""

    voter: Voter
    current: Current

    def __init__(self, directory: Directory, mesh: Mesh, peer_timeout: float) -> None:
        self.directory, self._peer_timeout = directory, peer_timeout
        secret, rank, token = digest_of(directory.name), mesh.global_rank, secrets.randbits(62)
        with mesh.listening():
            self.monitor = PeerMonitor(secret, rank, token, peer_timeout, mesh.stall_seconds)
            self.monitor.check_listening()
        self.me = Member(rank, token, self.monitor.address)
        self.sever: Callable[[], None] = lambda: None  # Ends the waits that no abort signal does.
        # How long a regroup waits for a suspect to answer, by the cause of the suspicion.
        self._suspect_timeouts = {GONE: 0.15, SILENT: min(peer_timeout / 2, 3)}
        self._suspect_timeouts[LATE] = mesh.timeout.total_seconds()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="bucketred-regrouper", daemon=True)
        self._losses: dict[int, str] = {}  # By token.
        self.join_requests: set[int] = set()  # Tokens. To forget them, replace it whole.
        self._ended = -1  # The newest generation that some member has declared ended.
        self._sever_at = math.inf
        self._failure: Exception | None = None
        self._is_closing = False

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self, generation: Generation) -> None:
        self.voter = Voter(self.me, generation)
        self._enter(generation)
        self._thread.start()

    def await_admission(self) -> None:
        """For a replacement. It returns once it is in a generation."""
        me, requested_at, vacant_at = self.me, 0.0, time.monotonic()
        while me.token not in (generation := self.directory.generation()).tokens:
            self._watch(generation)
            now, holder = time.monotonic(), generation.member(me.rank)
            if generation.admitted.get(str(me.rank)) == me.token:
                raise PeerLost(self.explain_eviction(generation))
            if not generation.goes_on or generation.tokens <= self._losses.keys():
                raise PeerLost(
                    f"This replacement for rank {me.rank} has nobody to take weights from: the job "
                    "has ended, or has lost too many ranks. Start all ranks again."
                )
            if holder is None or holder.token in self._losses:
                vacant_at = now
            elif now - vacant_at > 2 * self._peer_timeout:
                raise Error(
                    f"Rank {me.rank} is alive and in the job, so it needs no replacement. Give "
                    "this process the RANK of one that was lost."
                )
            if holder is None and now - requested_at > _JOIN_RETRY_SECONDS:
                requested_at = now
                self.directory.request_join(me)
                self.monitor.broadcast(_C.Message(_Kind.join_request, me.token, 0))
            self._handle_events(0.02)
        self.start(generation)

    def is_join_requested(self) -> bool:
        """Whether a replacement has asked to join, and is not in."""
        return bool(self.join_requests - set(self.current.generation.admitted.values()))

    def await_next(self, number: int) -> Current:
        """Ends that generation, and returns a newer one."""
        abort_signal = self.current.abort_signal
        if number >= 0 and not abort_signal.is_interrupted:
            self.monitor.post(_C.Message(_Kind.regroup, self.me.token, number))
        with self._changed, threads.waiting(abort_signal):
            while self.current.generation.number <= number:
                if abort_signal.is_interrupted:
                    abort_signal.check()
                self.check_store()
                self._changed.wait(0.05)
            return self.current

    def check_store(self) -> None:
        if self._is_closing:
            raise PeerLost("This rank has left its group.")
        if isinstance(failure := self._failure, Error):
            raise failure
        if failure is not None:
            said = str(failure).partition("\n")[0]
            has_ended = SILENT not in self.voter.suspects().values()
            raise StoreLost(f"the store has failed ({said})", has_ended)
        if (seconds := self.directory.seconds_unanswered()) > max(2 * self._peer_timeout, 5):
            raise StoreLost(f"the store has not answered for {seconds:.0f} s", has_ended=False)

    def explain_eviction(self, generation: Generation) -> str:
        cause = CAUSES[generation.lost.get(str(self.me.rank), SILENT)]
        return (
            f"The others have gone on without this process, having found that rank {self.me.rank} "
            f"{cause}. Its weights are out of date, so do not save them. End it, and start a "
            "replacement."
        )

    def close(self) -> None:
        """The others then find this rank gone."""
        self._is_closing = True
        self.monitor.close()
        self.monitor.post(_C.Message(_Kind.goodbye, self.me.token, 0))  # Wakes the thread.
        if self.has_started:
            self.current.abort_signal.abort("This rank has left its group.")
            if self._thread is not threading.current_thread():
                self._thread.join(1)  # The store may never answer it.

    def _run(self) -> None:
        try:
            while not (self._is_closing or self.voter.is_out):
                if self._ended >= self.current.generation.number:
                    self._regroup()
                elif (left := self._sever_at - time.monotonic()) > 0:
                    self._handle_events(min(left, _IDLE_SECONDS))
                else:
                    self._sever_at = math.inf
                    self.sever()
        except Exception as error:
            self._failure = error.with_traceback(None)
        self.monitor.close()

    def _regroup(self) -> None:
        number, began = self.current.generation.number, time.monotonic()
        self.current.abort_signal.abort("Another rank has asked to regroup.")
        self.monitor.broadcast(_C.Message(_Kind.regroup, self.me.token, number))
        self.sever()

        def has_waited(cause: str) -> bool:
            return time.monotonic() - began >= self._suspect_timeouts[cause]

        for pauses in self.voter.regroup(self.directory, has_waited):
            self._handle_events(pause_after(time.monotonic() - began) if pauses else 0)
            if self._is_closing:
                return
        self._enter(self.voter.generation)

    def _enter(self, generation: Generation) -> None:
        self._sever_at = math.inf
        self._losses = {t: cause for t, cause in self._losses.items() if t in generation.tokens}
        self._watch(generation)
        with self._changed:
            self.current = Current(generation, _C.AbortSignal(self.monitor.rank_status))
            self._act_on_losses()
            self._changed.notify_all()

    def _watch(self, generation: Generation) -> None:
        members = generation.members
        self.monitor.watch({m.token: m.address for m in members if m.token != self.me.token})
        self.monitor.stall_inspector.addresses = {m.rank: m.address for m in members}

    def _handle_events(self, seconds: float) -> None:
        for message in self.monitor.take_events(float(seconds)):
            if cause := _LOSSES.get(message.kind):
                self._losses.setdefault(message.token, cause)
                if self.has_started:
                    self._act_on_losses()
            elif message.kind == _Kind.regroup:
                self._ended = max(self._ended, message.value)
            elif message.kind == _Kind.join_request:
                self.join_requests.add(message.token)

    def _act_on_losses(self) -> None:
        """A rank that is gone may have finished the job, so the regroup waits for the next round.
        Silence cannot wait: the other side of a partition may be regrouping already."""
        generation = self.current.generation
        for member in generation.members:
            if cause := self._losses.get(member.token):
                self.voter.suspect(member.token, cause)
                self.current.abort_signal.abort(f"Rank {member.rank} {CAUSES[cause]}.")
                self._sever_at = min(self._sever_at, time.monotonic() + _GRACE_SECONDS)
                if cause == SILENT:
                    self._ended = max(self._ended, generation.number)


def pause_after(seconds: float) -> float:
    """Between two polls of the store, so that waiting adds a tenth at most."""
    return min(max(seconds / 10, 0.001), 0.1)
