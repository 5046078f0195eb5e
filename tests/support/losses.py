"""For tests on pooled ranks, some of which are lost."""

import os
import signal

import torch.distributed as dist

from support import world


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pids():
    return world.gather(os.getpid())


def meet_without(*absent):
    """A barrier through the store."""
    store, present = dist.group.WORLD.get_group_store(), world.size() - len(absent)
    name = f"without/{absent}"
    turn, place = divmod(store.add(name, 1) - 1, present)
    if place == present - 1:
        store.set(f"{name}/{turn}", "met")
    store.wait([f"{name}/{turn}"])
