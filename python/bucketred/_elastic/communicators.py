"""The communicators of one generation, made so that a loss meanwhile holds nobody up."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from bucketred import _C
from bucketred._comm.communicators import Communicators, let_nccl_flush
from bucketred._comm.mesh import Communicator, Mesh
from bucketred._elastic.directory import Directory
from bucketred._elastic.records import LATE
from bucketred._elastic.regrouper import Current, Regrouper, pause_after
from bucketred._errors import Error, PeerLost
from bucketred._monitor import threads

T = TypeVar("T")

_SECONDS_TO_ABORT = 2.0


class ElasticCommunicators(Communicators):
    """Making one is collective. A member that has not come within `timeout` is suspected.

    The regrouper calls `sever`, and the thread that holds the native group's lock the rest.
    """

    are_for_transactions = True

    def __init__(self, mesh: Mesh, current: Current, regrouper: Regrouper, timeout: float) -> None:
        self._current, self._directory, self._regrouper = current, regrouper.directory, regrouper
        self._timeout = timeout
        self._presence = f"{mesh.name}/here"  # Each member that has come has a key under it.
        self._aborters: list[_C.Aborter] = []
        self._severing = threading.Lock()
        self._is_severed = False
        super().__init__(mesh, abort_signal=current.abort_signal)
        self._timeout = mesh.timeout.total_seconds()
        self.for_user = self._in_thread(self._construct_for_user)
        self._adopt(self.for_user.aborter)
        if mesh.rank == 0 and current.generation.number > 0:
            self._in_thread(lambda: self._directory.sweep(current.generation.number))

    def flush(self) -> None:
        """Lets the user's last collective finish. Ours have, since a vote has followed each."""
        if self.for_user.aborter:
            let_nccl_flush(self.for_user.group, self.abort_signal)

    def sever(self) -> None:
        """Ends the user's collectives, and NCCL's kernels. The abort signal must have fired.

        It does not wait: a bucket that a kernel can still write to stays with its aborter.
        """
        with self._severing:
            if not self._is_severed:
                self._is_severed = True
                _C.sever(self.for_user.group)
            for aborter in self._aborters:
                aborter.start()

    def await_aborts(self) -> None:
        """Waits briefly for NCCL's aborts, so that their memory is free for the next generation."""
        deadline = time.monotonic() + _SECONDS_TO_ABORT
        for aborter in self._aborters:
            aborter.wait(max(0.0, deadline - time.monotonic()))

    def _adopt(self, aborter: _C.Aborter | None) -> None:
        if aborter:
            with self._severing:
                self._aborters.append(aborter)
                if self._is_severed:
                    aborter.start()

    def _construct(self, backend: str, device: torch.device, purpose: str) -> Communicator:
        card = device if device.type == "cuda" else None
        made = self._in_thread(
            lambda: self.mesh.new_communicator(purpose, {device.type: backend}, card, self._store)
        )
        self._adopt(made.aborter)
        if made.aborter:
            self._in_thread(partial(made.aborter.connect, device, self.abort_signal))
            if theirs := self.for_user.aborter:  # Or no abort would reach it while it connects.
                device = self.for_user.group.bound_device_id or device
                self._in_thread(partial(theirs.connect, device, self.abort_signal))
        return made

    def _construct_for_user(self) -> Communicator:
        backends = {"cpu": "gloo", "cuda": self.mesh.backends.get("cuda", "gloo")}
        made = self.mesh.new_communicator("members", backends, self.mesh.card, self._store)
        if made.aborter:
            made.aborter.share_with_user()
        return made

    def _store(self, backend: str, name: str) -> dist.Store:
        if backend == "gloo":
            self._directory.put(f"{self._presence}/{self.mesh.global_rank}", b"here")
            return _PollingStore(self._directory, name, self.abort_signal.check)
        own = cast(Any, self._directory.store).clone()  # NCCL waits in it.
        own.set_timeout(self.mesh.timeout)
        return dist.PrefixStore(name, own)

    def _in_thread(self, action: Callable[[], T]) -> T:
        """Runs the action on a thread, which is abandoned if the generation ends first."""
        deadline = time.monotonic() + self._timeout

        def check() -> None:
            nonlocal deadline
            self.abort_signal.check()
            self._regrouper.check_store()
            if time.monotonic() > deadline:
                deadline = float("inf")
                threads.start(self._suspect_absent)

        try:
            return threads.run_interruptibly(action, self.abort_signal, check)
        except Error:
            raise
        except RuntimeError as error:
            self.abort_signal.check()
            raise PeerLost(
                "bucketred could not connect the ranks. If they are on several hosts, set "
                "GLOO_SOCKET_IFNAME to the network interface that joins them. The back end said: "
                f"{error}"
            ) from None

    def _suspect_absent(self) -> None:
        try:
            for member in self._current.generation.members:
                if self._directory.get(f"{self._presence}/{member.rank}") is None:
                    self._regrouper.voter.suspect(member.token, LATE)
        finally:
            self.abort_signal.abort("The ranks did not meet before the process group's timeout.")


class _PollingStore(dist.Store):
    """Gloo's constructor would otherwise wait for a dead rank's address until its timeout."""

    def __init__(self, directory: Directory, prefix: str, check: Callable[[], None]) -> None:
        super().__init__()
        self._directory, self._prefix, self._check = directory, prefix, check

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._directory.put(f"{self._prefix}/{key}", value)

    def get(self, key: str) -> bytes:
        began = time.monotonic()
        while (value := self._directory.get(f"{self._prefix}/{key}")) is None:
            self._check()
            time.sleep(pause_after(time.monotonic() - began))
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
