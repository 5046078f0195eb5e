"""The communicators of one generation, made so that a loss meanwhile holds nobody up."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from bucketred import _C, _threads
from bucketred._communicators import Communicators, Site
from bucketred._elastic import compat
from bucketred._elastic.directory import Directory
from bucketred._elastic.records import LATE
from bucketred._elastic.watcher import Era, Watcher, pause_after
from bucketred._errors import Error, PeerLost

T = TypeVar("T")

_SECONDS_TO_ABORT = 60.0


class Connections(Communicators):
    """Making one is collective. A member that has not come within `patience` is suspected."""

    are_for_transactions = True

    def __init__(
        self, site: Site, era: Era, directory: Directory, watcher: Watcher, patience: float
    ) -> None:
        self._era, self._directory, self._watcher = era, directory, watcher
        self._patience = patience
        self._on_nccl: list[dist.ProcessGroup] = []
        self._with_buckets: list[dist.ProcessGroup] = []
        self._aborts: list[Future[None]] = []  # Of those.
        self._severing = threading.Lock()
        self._is_severed = False
        super().__init__(site, tripwire=era.tripwire)
        self._patience = site.timeout.total_seconds()
        self.members = self._beside(self._construct_for_user)
        if site.rank == 0 and era.generation.number > 0:
            self._beside(lambda: directory.sweep(era.generation.number))
        compat.register(self.members, site)

    def sever(self) -> None:
        """Ends the user's collectives, and NCCL's kernels. The tripwire must have tripped.

        An abort waits for a communicator that is still connecting, so each has a thread.
        """
        with self._severing:
            if not self._is_severed:
                self._is_severed = True
                _C.sever(self.members)
            while self._on_nccl:
                _, abort = _threads.start((group := self._on_nccl.pop()).abort)
                self._aborts += [abort] * (group in self._with_buckets)

    def stop(self) -> None:
        """Returns once no kernel can write to a bucket any more."""
        self.sever()
        wait(self._aborts, _SECONDS_TO_ABORT)

    def retire(self) -> None:
        self.stop()
        compat.unregister(self.members)

    def _construct(self, backend: str, device: torch.device, purpose: str) -> dist.ProcessGroup:
        site, name = self.site, f"{self.site.name}/{purpose}"
        if backend == "gloo":
            return self._beside(lambda: compat.group_of(site, name, self._gloo(name)))
        group = compat.group_of(site, name, nccl=self._beside(lambda: self._nccl(name)))
        with self._severing:
            self._on_nccl.append(group)
        self._beside(lambda: compat.warm_up(group, device))
        self._with_buckets.append(group)
        self._beside(lambda: compat.warm_up(self.members, device))  # Or no abort would reach it.
        return group

    def _construct_for_user(self) -> dist.ProcessGroup:
        name = f"{self.site.name}/members"
        nccl = self._nccl(f"{name}/nccl") if self.site.backends.get("cuda") == "nccl" else None
        group = compat.group_of(self.site, name, self._gloo(name), nccl)
        self._on_nccl += [group] if nccl else []
        return group

    def _gloo(self, name: str) -> object:
        self._directory.put(self._mark_of(self.site.ranks[self.site.rank]), b"here")
        return compat.gloo(_PollingStore(self._directory, name, self.tripwire.check), self.site)

    def _nccl(self, name: str) -> object:
        return compat.nccl(self._directory.store, name, self.site)

    def _mark_of(self, rank: int) -> str:
        return f"{self.site.name}/here/{rank}"

    def _beside(self, action: Callable[[], T]) -> T:
        """Runs it on a thread, which is left to itself if the generation ends first."""
        deadline = time.monotonic() + self._patience

        def check() -> None:
            nonlocal deadline
            self.tripwire.check()
            self._watcher.check_store()
            if time.monotonic() > deadline:
                deadline = float("inf")
                _threads.start(self._suspect_absent)

        try:
            return _threads.run_beside(action, self.tripwire, check)
        except Error:
            raise
        except RuntimeError as error:
            self.tripwire.check()
            raise PeerLost(
                "bucketred could not connect the ranks. If they are on several hosts, set "
                "GLOO_SOCKET_IFNAME to the network interface that joins them. The back end said: "
                f"{error}"
            ) from None

    def _suspect_absent(self) -> None:
        try:
            for member in self._era.generation.members:
                if self._directory.get(self._mark_of(member.rank)) is None:
                    self._watcher.voter.suspect(member.token, LATE)
        finally:
            self.tripwire.trip("The ranks did not meet before the process group's timeout.")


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
