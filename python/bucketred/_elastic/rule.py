"""The rule of a wrapper with `min_ranks`, and what cannot be combined with it."""

import dataclasses
import math
import os
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bucketred._comm import shared_memory
from bucketred._comm.identity import STORE_VARIABLE, split_address
from bucketred._comm.membership import Membership, MembershipRule
from bucketred._comm.mesh import Mesh
from bucketred._errors import Error
from bucketred._reducer.inner_shards import find_shards

_DEFAULT_TIMEOUT = 30.0
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 0.05, 1e6


@dataclasses.dataclass(frozen=True)
class MinRanksRule(MembershipRule):
    """The job goes on without lost ranks for as long as `min_ranks` are left."""

    peer_timeout: float = _DEFAULT_TIMEOUT
    min_ranks: int = 1
    store: str = ""  # Its address, which may differ between hosts.

    def settings(self) -> dict[str, object]:
        return super().settings() | {f"Whether {STORE_VARIABLE} is set": bool(self.store)}

    def check_module(self, module: nn.Module, ignored: set[str]) -> None:
        if shards := find_shards(module, ignored):
            raise refusal_of_shards(f"sharded parameters such as {shards[0].name}")
        for name, each in module.named_modules():
            if isinstance(each, nn.SyncBatchNorm):
                raise refusal(
                    f"the SyncBatchNorm {name}".rstrip(),
                    "unlike a BatchNorm it runs collectives of its own, which fail at the first "
                    "loss",
                )

    def start(self, group: dist.ProcessGroup, device: torch.device, mesh: Mesh) -> Membership:
        from bucketred._elastic import membership

        return membership.create(group, device, mesh, self)

    def start_as_replacement(self, group: dist.ProcessGroup) -> Membership:
        from bucketred._elastic import membership

        return membership.of_replacement(group, self)


def rule_of(min_ranks: Any, peer_timeout: Any, transport: str, size: int) -> MembershipRule:
    """From a wrapper's arguments, which it checks, and the size of its process group."""
    if peer_timeout is not None:
        is_number = isinstance(peer_timeout, Real) and not isinstance(peer_timeout, bool)
        if not (is_number and _SHORTEST_TIMEOUT <= float(peer_timeout) < math.inf):
            raise ValueError(
                f"peer_timeout is {peer_timeout!r}. Give a number of seconds, at least "
                f"{_SHORTEST_TIMEOUT}, or None."
            )
        peer_timeout = min(float(peer_timeout), _LONGEST_TIMEOUT)
    if min_ranks is None:
        return MembershipRule(peer_timeout)
    is_count = isinstance(min_ranks, Integral) and not isinstance(min_ranks, bool)
    if not (is_count and 1 <= int(min_ranks) <= size):
        raise ValueError(
            f"min_ranks is {min_ranks!r}. Give a whole number from 1 to {size}, the size of "
            "the process group, or None."
        )
    shared_memory.check_transport(transport)
    if store := os.environ.get(STORE_VARIABLE, "").strip():
        split_address(store)
    timeout = peer_timeout or _DEFAULT_TIMEOUT
    return MinRanksRule(timeout, int(min_ranks), shared_memory.resolve(transport), store)


def refusal(what: str, why: str) -> Error:
    return Error(
        f"min_ranks does not work with {what}, because {why}. Leave it out: a lost rank is then a "
        "prompt PeerLost, and the job can restart from its last checkpoint, at any size."
    )


def refusal_of_shards(what: str) -> Error:
    return refusal(what, "a lost rank takes its shard with it")


def check_suits_framework(framework: str, min_ranks: object) -> None:
    if min_ranks is not None:
        raise refusal(framework, "it runs collectives of its own on the default process group")
