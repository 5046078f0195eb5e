"""Which ranks take part. Here all are required, and `_elastic` has the rule for `min_ranks`."""

import dataclasses
import functools
import weakref
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._comm.identity import digest_of
from bucketred._comm.mesh import Mesh
from bucketred._errors import Error
from bucketred._monitor.peer_monitor import StallInspector

# Process groups of the user's that have lost a rank, and have no wrapper that went on.
broken_groups: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Membership:
    """This rank's view of who is in the job. Under this rule that never changes, and the loss of a
    rank is a `PeerLost` on all others. The user's thread and autograd's call it, never at once."""

    survives_loss = False
    generation = 0  # Moves whenever the members have regrouped.
    is_replacement = False  # This process has taken the place of a lost one.
    is_outside = False  # It is a replacement that has yet to get its weights.

    def __init__(self, group: dist.ProcessGroup, mesh: Mesh) -> None:
        self.mesh, self._group = mesh, weakref.ref(group)
        self.abort_signal = _C.AbortSignal()
        self.stall_inspector: StallInspector | None = None
        self._shares_memory = False

    def open(self) -> _C.Group:
        """Collective. Connects the ranks, and gives the connections to a new native group."""
        communicators = Communicators(self.mesh)
        self.abort_signal = communicators.abort_signal
        self.stall_inspector = communicators.monitor.stall_inspector
        connect_axis = functools.partial(_connect_axis, self.mesh, self.abort_signal)
        return _C.Group(communicators, connect_axis)

    @property
    def ranks(self) -> list[int]:
        """The global ranks that are in."""
        return _compat.ranks_of(self.member_group)

    @property
    def member_group(self) -> dist.ProcessGroup:
        """A process group of `ranks` for the user, always the same object."""
        return cast(dist.ProcessGroup, self._group())

    def label_of(self, global_rank: int) -> int:
        """The number by which `agree` and the errors name that rank. It never changes."""
        return self.mesh.ranks.index(global_rank)

    def take_change(self) -> tuple[list[int], list[int]]:
        """The ranks that were lost, and those that have joined, since the last call."""
        return [], []

    def check_is_inside(self, what: str) -> None:
        if self.is_outside:
            raise Error(
                f"This process is a replacement that has no trained weights yet, so it cannot "
                f"{what}. It gets them when its loop `for step in model.steps(...)` begins."
            )

    def stats(self) -> dict[str, object]:
        return {}

    def uses_shared_memory(self, native: _C.Group, transport: str) -> bool:
        """For a wrapper that asks for this transport. Collective: the first time, it connects."""
        if transport == "c10d":
            return False
        if not self._shares_memory and (
            memory := shared_memory.connect(transport, native, self.mesh, self.abort_signal)
        ):
            native.share_memory(memory)
            self._shares_memory = True
        return self._shares_memory

    def connect_among(self, purpose: str, labels: list[int]) -> tuple[Communicators, list[int]]:
        """Collective over only these ranks. Returns what joins them, and their ranks in it."""
        axis = self.mesh.axis(purpose, labels)
        return Communicators(axis, abort_signal=self.abort_signal), list(range(len(labels)))


def _connect_axis(
    mesh: Mesh, abort_signal: _C.AbortSignal, members: list[int], shares_memory: bool
) -> tuple[Communicators, _C.SharedMemory | None]:
    """For the native mesh, under its group's lock. Collective over the members."""
    made = Communicators(mesh.axis("replicas", members), abort_signal=abort_signal)
    return made, shared_memory.connect_through(made, "auto") if shares_memory else None


class Solo(Membership):
    """Of a wrapper that is not connected to the other ranks of its process group yet."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group, Mesh(dist.HashStore(), "solo", [0], 0))

    def open(self) -> _C.Group:
        return _C.Group.solo()


@dataclasses.dataclass(frozen=True)
class MembershipRule:
    """What a wrapper asks to happen when a rank is lost. Here, that all others raise.

    The wrappers of a process group that have equal rules share one membership.
    """

    peer_timeout: float | None = None
    min_ranks: int | None = None
    transport: str = ""  # Set if the membership has one for all its wrappers.

    def settings(self) -> dict[str, object]:
        """What all ranks must have alike, by the name that an error gives it."""
        return {"min_ranks": self.min_ranks, "peer_timeout": self.peer_timeout}

    def digest(self) -> int:
        return digest_of(repr((self.settings(), self.transport)))

    def check_module(self, module: nn.Module, ignored: set[str]) -> None:
        """Raises if the module cannot be trained under this rule."""

    def start(self, group: dist.ProcessGroup, device: torch.device, mesh: Mesh) -> Membership:
        """Collective over the user's group."""
        return Membership(group, dataclasses.replace(mesh, peer_timeout=self.peer_timeout))

    def start_as_replacement(self, group: dist.ProcessGroup) -> Membership:
        raise Error(
            "This process is a replacement, and only a bucketred.DDP with min_ranks can take "
            "one in. Give every wrapper the same min_ranks, peer_timeout and transport."
        )
