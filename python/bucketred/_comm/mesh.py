"""A job's ranks and its axes, and the one factory of our communicators."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm.identity import digest_of
from bucketred._compat import environment
from bucketred._errors import Error

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
LOOPBACK_INTERFACE, LOOPBACK_ADDRESS = "lo", "127.0.0.1"


def backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """The name of the group's back end for each type of device."""
    return dict(item.split(":") for item in str(dist.get_backend_config(group)).split(","))


class Communicator(NamedTuple):
    group: dist.ProcessGroup  # Torch does not list it.
    is_ordered: bool  # All ranks must launch on it and on every other such in the same order.
    aborter: _C.Aborter | None  # On NCCL.


@dataclasses.dataclass(frozen=True)
class Mesh:
    """Some ranks, with all that it takes to connect them. It holds no connection itself.

    The mesh of a whole process group comes from `rendezvous.meet`. An axis is a mesh too, of the
    ranks that have something in common with this one, such as a slice of a parameter.
    """

    store: dist.Store
    name: str  # The prefix of its keys, never used before in this store.
    ranks: list[int]  # Global.
    global_rank: int  # Torch forgets it when the default group is destroyed.
    backends: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By type of device.
    card: torch.device | None = None  # The one that the user's group is bound to.
    timeout: timedelta = dist.default_pg_timeout
    high_priority: bool = False
    stall_seconds: float = float("inf")
    peer_timeout: float | None = None
    interface: str | None = None  # For Gloo and heartbeats, in place of the default.
    _axes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @staticmethod
    def of(group: dist.ProcessGroup, name: str, stall_seconds: float) -> "Mesh":
        """With the ranks, the back ends and the options of the user's group."""
        ranks = _compat.ranks_of(group)
        return Mesh(
            _compat.group_store(group),
            name,
            ranks,
            ranks[group.rank()],
            backends_of(group),
            group.bound_device_id,
            _compat.group_timeout(group),
            _compat.has_high_priority(group),
            stall_seconds,
        )

    @property
    def rank(self) -> int:
        return self.ranks.index(self.global_rank)

    def axis(self, purpose: str, members: Sequence[int] | None = None) -> "Mesh":
        """A new mesh of these ranks of this one, or of all. Each member must ask for it equally
        often, and no other rank has to."""
        ranks = self.ranks if members is None else [self.ranks[member] for member in members]
        name = f"{self.name}/{purpose}/{digest_of(repr(ranks)):x}"
        self._axes[name] += 1
        return dataclasses.replace(self, name=f"{name}/{self._axes[name]}", ranks=ranks)

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Around the opening of a port for heartbeats, which follows Gloo's variable."""
        return environment.variables({INTERFACE_VARIABLE: self.interface} if self.interface else {})

    def new_communicator(
        self,
        purpose: str,
        backends: Mapping[str, str],
        card: torch.device | None,
        abortable_store: Callable[[str, str], dist.Store] | None = None,
    ) -> Communicator:
        """Collective. Only Gloo waits for the other ranks here.

        Args:
            purpose: Tells it from the mesh's other communicators.
            backends: Their names, by type of device. The first is the default.
            abortable_store: For a communicator that must survive the loss of a rank. It gives the
                store in which a back end connects, from that back end and a prefix for its keys.
        """
        for backend in backends.values():
            if not _compat.can_construct(backend):
                raise Error(
                    f"bucketred cannot open a communicator of its own on the {backend} back end. "
                    "Use a process group on nccl or gloo."
                )
        name, kinds = f"{self.name}/{purpose}", set(backends.values())
        spec = _compat.GroupSpec(
            dist.PrefixStore(name, self.store),
            name,
            self.ranks,
            self.rank,
            self.timeout,
            self.high_priority,
            card,
            abortable_store is not None,
            self.interface,
        )
        stores = {
            kind: abortable_store(kind, f"{name}/{kind}") if abortable_store else spec.store
            for kind in kinds
        }
        group, aborter = _compat.construct_group(spec, backends, stores), None
        if any(kind.startswith("nccl") for kind in kinds):
            waits_block = spec.survives_loss or _compat.nccl_waits_block()
            aborter = _C.Aborter(group, self.timeout if waits_block else None)
        return Communicator(group, kinds != {"gloo"}, aborter)
