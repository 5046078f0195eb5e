"""One rank's processes on this host: the first, and its replacements."""

import dataclasses
import math
import os
import signal
import time
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path

from torch.distributed.elastic.multiprocessing import ProcessFailure, SubprocessContext
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from bucketred._cli.launch import crashes
from bucketred._cli.launch.crashes import Crash
from bucketred._cli.launch.hosts import say
from bucketred._compat import launcher as compat
from bucketred._elastic.records import LATE, SILENT, Generation

# Time for an evicted worker to raise and say why, and, if the job is over, to save.
_EVICTED_SECONDS = 2.0
_EVICTED_FROM_ENDED_JOB_SECONDS = 60.0

_HINT_SECONDS = 60.0


class Phase(Enum):
    PENDING = auto()  # A replacement that has not been taken in.
    WORKING = auto()
    EXITED = auto()  # The store has not been read since.
    FAILED = auto()  # Until the job goes on without it.
    DROPPED = auto()  # The job has gone on without it, so it may be replaced.
    RETIRED = auto()  # Dropped, and not to be replaced.
    FINISHED = auto()


class Worker:
    """Only the agent's main thread touches it. See [Note: failures of workers]."""

    def __init__(
        self, processes: SubprocessContext, local_rank: int, rank: int, crash_folder: Path
    ) -> None:
        self.rank, self.phase, self.replacements = rank, Phase.WORKING, 0
        self.failure: ProcessFailure | None = None  # The last.
        self.exited_at = 0.0
        # The script's own error, and its report. Only a replacement that finishes clears them.
        self.error: str | None = None
        self.failure_by_error: ProcessFailure | None = None
        self._crash: Crash | None = None  # Of the last process.
        self._uncounted: Crash | None = None
        self._refusals: list[str] = []
        self._crash_folder = crash_folder
        crashes.take(crash_folder, rank, 0)  # One from before a restart.
        self._processes, self._local_rank = processes, local_rank
        self._error_file = processes.error_files[local_rank]
        self._was_pending = False  # When it exited.
        self._predecessor: int | None = None  # The last token that was admitted before its start.
        self._evicted_at: float | None = None
        self._hint_at = math.inf

    @property
    def is_running(self) -> bool:
        return self.phase in (Phase.PENDING, Phase.WORKING)

    @property
    def has_crashed(self) -> bool:
        return not self.is_running and bool(self._handler.proc.returncode or self._crash)

    @property
    def _handler(self) -> SubprocessHandler:
        """Closing it ends the children too. After a wait, the process id may be another's."""
        return self._processes.subprocess_handlers[self._local_rank]

    def poll(self) -> None:
        process = self._handler.proc
        if not self.is_running or (code := process.poll()) is None:
            return
        self._was_pending = self.phase is Phase.PENDING
        self.phase, self.exited_at = Phase.EXITED, time.monotonic()
        self._crash = crashes.take(self._crash_folder, self.rank, code)
        if self.has_crashed:
            self.failure = ProcessFailure(self._local_rank, process.pid, code, self._error_file)
            if self._crash and self._crash.traceback and not os.path.isfile(self._error_file):
                self.failure.message = self._crash.traceback.rstrip().replace("\n", "\n  ")

    def update(self, generation: Generation, read_at: float) -> None:
        """Advances the phase by a generation that was read no earlier than `read_at`."""
        is_admitted = generation.admitted.get(str(self.rank)) != self._predecessor
        if self.phase is Phase.PENDING and is_admitted:
            self.phase = Phase.WORKING
            say(f"The replacement of rank {self.rank} has joined.")
        if self.phase is Phase.PENDING and time.monotonic() > self._hint_at:
            self._hint_at = math.inf
            say(
                f"The replacement of rank {self.rank} has not joined after {_HINT_SECONDS:.0f} s. "
                "If it is not still loading, look for a collective on the default group ahead of "
                "steps(), such as dist.barrier(). No other rank would answer it."
            )
        if self.phase is Phase.WORKING and self._is_evicted(generation):
            self._kill_after_grace(generation)
        if self.phase is Phase.EXITED and read_at >= self.exited_at:
            self._classify_exit(generation, was_member=is_admitted or not self._was_pending)
        if self.phase is Phase.FAILED and self._is_dropped(generation):
            self.phase = Phase.DROPPED
            say(f"Rank {self.rank} {self._ending()}. The job goes on with {generation.ranks}.")

    def take_error_to_count(self) -> Crash | None:
        """Once the job has gone on without it. An error that ends all ranks is for a restart."""
        if self.phase is not Phase.DROPPED:
            return None
        crash, self._uncounted = self._uncounted, None
        return crash

    def await_admission(self, generation: Generation) -> None:
        self.phase, self._evicted_at = Phase.PENDING, None
        self._predecessor = generation.admitted.get(str(self.rank))
        self._hint_at = time.monotonic() + _HINT_SECONDS if self.replacements <= 1 else math.inf

    def replace(self, generation: Generation, variables: Mapping[str, str], limit: int) -> None:
        if self.replacements >= limit:
            self.phase = Phase.RETIRED
            say(f"Rank {self.rank} stays out, since --max-replacements is {limit}.")
            return
        if len(set(self._refusals)) < len(self._refusals):
            self.phase = Phase.RETIRED
            say(f"Rank {self.rank} stays out, since two replacements were refused for one reason.")
            return
        self.replacements += 1
        if (first := self._processes.error_files[self._local_rank]) not in ("", os.devnull):
            stem, suffix = os.path.splitext(first)
            self._error_file = f"{stem}-{self.replacements}{suffix}"
            variables = {**variables, "TORCHELASTIC_ERROR_FILE": self._error_file}
        compat.start_again(self._processes, self._local_rank, variables)
        self.await_admission(generation)
        say(f"Started replacement {self.replacements} of at most {limit} for rank {self.rank}.")

    def cancel_replacement(self) -> None:
        """Ends a replacement that comes too late. It has no state, so it gets no time to save."""
        if self.phase is Phase.PENDING:
            self._handler.close(signal.SIGKILL)
            self._handler.proc.wait()
            self.phase = Phase.RETIRED

    def retire(self) -> None:
        """The agent has ended its process."""
        if self.is_running:
            self.phase, self._crash = Phase.RETIRED, None

    def _classify_exit(self, generation: Generation, was_member: bool) -> None:
        if self._crash:
            self._classify_crash(self._crash, was_member and self._is_evicted(generation))
        if not was_member:
            self.phase = Phase.DROPPED if self.has_crashed else Phase.RETIRED
            say(f"The replacement of rank {self.rank} {self._ending()} before it joined.")
        elif self.has_crashed:
            self.phase = Phase.FAILED
            if not self._is_dropped(generation):
                say(f"Rank {self.rank} {self._ending()}. No other worker is ended for that.")
        elif self._is_evicted(generation):  # The script has caught its PeerLost.
            self.phase = Phase.DROPPED
        else:
            self.phase, self.error, self.failure_by_error = Phase.FINISHED, None, None

    def _classify_crash(self, crash: Crash, was_evicted: bool) -> None:
        if was_evicted and (crash.follows_loss or not crash.traceback):
            return  # The script has caught its PeerLost.
        if not crash.is_excused:
            self.error, self.failure_by_error = crash.headline, self.failure
        if crash.follows_loss:
            return
        if crash.is_refusal:
            self._refusals.append(crash.fingerprint)
        elif crash.is_excused:  # Faults of two cards are two accidents, however alike they read.
            fingerprint = f"{crash.fingerprint} of rank {self.rank}"
            self._uncounted = dataclasses.replace(crash, fingerprint=fingerprint)
        else:
            self._uncounted = crash

    def _is_dropped(self, generation: Generation) -> bool:
        return generation.goes_on and self.rank not in generation.ranks

    def _is_evicted(self, generation: Generation) -> bool:
        """A rank that is merely `GONE` has closed its wrapper, and may be saving."""
        return generation.lost.get(str(self.rank)) in (SILENT, LATE)

    def _kill_after_grace(self, generation: Generation) -> None:
        now = time.monotonic()
        self._evicted_at = self._evicted_at or now
        grace = _EVICTED_SECONDS if generation.goes_on else _EVICTED_FROM_ENDED_JOB_SECONDS
        if now - self._evicted_at > grace:
            say(f"Killing rank {self.rank}, which was {generation.lost[str(self.rank)]}.")
            self._handler.close(signal.SIGKILL)
            self._evicted_at = math.inf

    def _ending(self) -> str:
        code = self._handler.proc.returncode
        if self._crash and self._crash.traceback:
            return f"exited with code {code} ({self._crash.headline})"
        if code >= 0:
            return f"exited with code {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
