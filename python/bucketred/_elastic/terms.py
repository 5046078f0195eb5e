"""What a wrapper asks to happen when a rank is lost."""

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import nn

from bucketred._comm import shared_memory
from bucketred._comm.communicators import digest_of
from bucketred._compat import elastic as compat
from bucketred._elastic.directory import REPLACEMENT_VARIABLE, STORE_VARIABLE, split_address
from bucketred._errors import Error
from bucketred._reducer.inner_shards import find_shards

_DEFAULT_TIMEOUT = 30.0
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 0.05, 1e6


@dataclass(frozen=True)
class Terms:
    """The wrappers of a process group that have the same share a link."""

    min_ranks: int | None = None
    peer_timeout: float | None = None
    transport: str = ""  # With `min_ranks`, it is the link's and not each wrapper's.
    store: str = ""

    @staticmethod
    def of(min_ranks: Any, peer_timeout: Any, transport: str, size: int) -> "Terms":
        if peer_timeout is not None:
            is_number = isinstance(peer_timeout, Real) and not isinstance(peer_timeout, bool)
            if not (is_number and _SHORTEST_TIMEOUT <= float(peer_timeout) < math.inf):
                raise ValueError(
                    f"peer_timeout is {peer_timeout!r}. Give a number of seconds, at least "
                    f"{_SHORTEST_TIMEOUT}, or None."
                )
            peer_timeout = min(float(peer_timeout), _LONGEST_TIMEOUT)
        if min_ranks is None:
            return Terms(None, peer_timeout)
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
        return Terms(int(min_ranks), timeout, shared_memory.resolve(transport), store)

    def settings(self) -> dict[str, object]:
        return {
            "min_ranks": self.min_ranks,
            "peer_timeout": self.peer_timeout,
            f"Whether {STORE_VARIABLE} is set": bool(self.store),
        }

    def digest(self) -> int:
        """Hosts may know the store by different names."""
        return digest_of(repr((self.settings(), self.transport)))


def is_replacement() -> bool:
    return os.environ.get(REPLACEMENT_VARIABLE, "").strip() not in ("", "0")


def prepare_replacement() -> None:
    """Before its script makes the default group."""
    if is_replacement():
        compat.connect_nccl_lazily()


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


def check_can_lose_a_rank(module: nn.Module, ignored: set[str]) -> None:
    if shards := find_shards(module, ignored):
        raise refusal_of_shards(f"sharded parameters such as {shards[0].name}")
    for name, each in module.named_modules():
        if isinstance(each, nn.SyncBatchNorm):
            why = "unlike a BatchNorm it runs collectives of its own, which fail at the first loss"
            raise refusal(f"the SyncBatchNorm {name}".rstrip(), why)
