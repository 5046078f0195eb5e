"""Ranks as child processes that can be killed, and the events by which they report."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(seconds=120)  # With any one thing that the parent waits for.
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

_FORKS = multiprocessing.get_context("forkserver")


def prepare(preloaded: list[str]) -> None:
    """Before the first job. A rank is forked with these modules imported, so it starts at once."""
    os.environ.update(_ENVIRONMENT)
    _FORKS.set_forkserver_preload(["torch._dynamo", "bucketred.bench._training", *preloaded])


def now() -> float:
    """The same clock in every process."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


@dataclass(frozen=True)
class Event:
    kind: str
    rank: int
    pid: int
    time: float
    facts: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.facts[name]


@dataclass(frozen=True)
class Seat:
    """What a rank knows of its job."""

    folder: Path
    port: int  # Of the store.
    rank: int
    size: int

    def join(self) -> None:
        store = dist.TCPStore(LOOPBACK, self.port, timeout=_PATIENCE)
        dist.init_process_group(
            "gloo", store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
        )

    def tell(self, kind: str, at: float | None = None, **facts: object) -> None:
        """One short write to a pipe, which neither a kill nor another rank can cut in two."""
        event = Event(kind, self.rank, os.getpid(), at or now(), facts)
        with (self.folder / "events").open("wb", buffering=0) as pipe:
            pipe.write(json.dumps(dataclasses.asdict(event)).encode() + b"\n")

    def wait_for_the_end(self) -> None:
        """The parent ends all ranks at once, so that none takes another's exit for a loss."""
        while True:
            signal.pause()

    def generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed(step * self.size + self.rank)


def host_store() -> dist.TCPStore:
    """On a socket of our own, since torch's would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _run_rank(
    function: Callable[..., None], seat: Seat, arguments: tuple[Any, ...], variables: dict[str, str]
) -> None:
    log = os.open(seat.folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(variables)
    torch.set_num_threads(1)
    function(seat, *arguments)


class Job(contextlib.ExitStack):
    """The parent's side. It hosts the store, to outlive any rank, and ends what it starts."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.store = size, host_store()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bucketred-")))
        self._log = self.folder / "log"
        self._log.touch()
        os.mkfifo(self.folder / "events")
        self._pipe = os.open(self.folder / "events", os.O_RDWR)
        self.callback(os.close, self._pipe)
        self._unread = b""
        self._ranks: dict[int, BaseProcess] = {}
        self._launchers: list[subprocess.Popen[bytes]] = []
        self.callback(self._end)

    def start(
        self, rank: int, function: Callable[..., None], *arguments: object, **variables: str
    ) -> int:
        """Forks `function(seat, *arguments)` with these environment variables. Returns its pid."""
        seat = Seat(self.folder, self.store.port, rank, self.size)
        process = _FORKS.Process(
            target=_run_rank, args=(function, seat, arguments, variables), daemon=True
        )
        process.start()
        self._ranks[rank] = process
        assert process.pid is not None
        return process.pid

    def start_all(self, function: Callable[..., None], *arguments: object) -> list[int]:
        return [self.start(rank, function, *arguments) for rank in range(self.size)]

    def launch(self, *arguments: object) -> None:
        """Runs a Python command that starts the ranks itself."""
        with self._log.open("ab") as log:
            command = [sys.executable, *map(str, arguments)]
            self._launchers.append(subprocess.Popen(command, stdout=log, stderr=log))

    def kill(self, rank: int, pid: int) -> float:
        """Returns the time just before the signal."""
        self._ranks.pop(rank, None)
        before = now()
        os.kill(pid, signal.SIGKILL)
        return before

    def poll(self, seconds: float) -> Event | None:
        if b"\n" not in self._unread and select.select([self._pipe], [], [], seconds)[0]:
            self._unread += os.read(self._pipe, 2**16)
        if b"\n" in self._unread:
            line, _, self._unread = self._unread.partition(b"\n")
            return Event(**json.loads(line))
        for rank, process in self._ranks.items():
            if process.exitcode:
                self.fail(f"Rank {rank} ended with code {process.exitcode}")
        if any(launcher.poll() is not None for launcher in self._launchers):
            self.fail("The launcher ended")
        return None

    def events(self, awaited: str, tick: Callable[[], None] | None = None) -> Iterator[Event]:
        """Leave the loop once `awaited` has come. `tick` is called whenever nothing has."""
        deadline = now() + _PATIENCE.total_seconds()
        while now() < deadline:
            if event := self.poll(0.005 if tick else 0.5):
                yield event
            elif tick:
                tick()
        self.fail(f"Waited {_PATIENCE.total_seconds():.0f} s for {awaited}")

    def fail(self, problem: str) -> NoReturn:
        output = self._log.read_text(errors="replace")[-8000:]
        sys.exit(f"{problem}, so the benchmark stops. The ranks' last output:\n{output}")

    def _end(self) -> None:
        for process in self._ranks.values():
            process.kill()
        for process in self._ranks.values():
            process.join()
        for launcher in self._launchers:
            launcher.terminate()  # It ends its own workers.
            launcher.wait()


def pss_mib(pid: int) -> float:
    """Resident memory, with each shared page divided among those that map it."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
