"""CUDA cards and NCCL inside a CPU build of torch, for tests. README.md says how they behave.

These functions are for a process that has the cards: a rank of a card test, or one under run.py.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType


def is_active() -> bool:
    import torch  # noqa: F401  The cards come with it.

    return "_simulated_card" in sys.modules


def _native() -> ModuleType:
    if not is_active():
        raise RuntimeError(
            "This process has no simulated card. See tests/simulated_card/README.md."
        )
    return sys.modules["_simulated_card"]


def reports() -> list[str]:
    """The faults found since the last call. Any that nobody takes fail the test or the process."""
    return _native().take_reports()


def counts() -> collections.Counter[str]:
    """What has happened since the last call.

    The totals are "launches", "collectives", "copies", "syncs" and "allocations", with details such
    as "launches: move_tiles" and "syncs: device". There are also "pinned allocations", "events",
    "polls", "recorded streams", "stalls", "communicators" and "aborts".
    """
    return collections.Counter(_native().take_counts())


def fail_allocation(n: int) -> int:
    """The n-th allocation on a card from now runs out of memory, once, and 0 cancels that.

    Returns how far the previous call's failure still was, or 0 if it has happened.
    """
    return _native().fail_allocation(n)


@contextlib.contextmanager
def out_of_memory() -> Iterator[None]:
    """Inside, every allocation on a card fails."""
    _native().fail_all_allocations(True)
    try:
        yield
    finally:
        _native().fail_all_allocations(False)


@contextlib.contextmanager
def random_syncs(seed: int, probability: float = 0.05) -> Iterator[None]:
    """Inside, each launch and allocation may first wait for the whole card, as real ones may.

    Such a wait can deadlock, but hides no race. They are counted as "stalls".
    """
    _native().stall_at_random(seed, probability)
    try:
        yield
    finally:
        _native().stall_at_random(0, 0)


@contextlib.contextmanager
def aborts_block() -> Iterator[None]:
    """Inside, an abort ends its communicator's kernels, and then does not return."""
    _native().hold_aborts(True)
    try:
        yield
    finally:
        _native().hold_aborts(False)


@contextlib.contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Inside, a collective that has waited this long for a rank is a hang. Otherwise it is 60."""
    before = _native().patience()
    _native().set_patience(seconds)
    try:
        yield
    finally:
        _native().set_patience(before)


def await_collectives() -> None:
    """Waits for all that can still end. It raises if one of them is a deadlock or a hang."""
    _native().await_collectives()
