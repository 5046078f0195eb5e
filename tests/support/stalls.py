"""For tests in which the last rank stays away until the others have logged a stall."""

import contextlib
import itertools
import logging
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred import _compat
from bucketred._compat import environment
from bucketred._monitor.options import STALL_VARIABLE
from support import world
from support.models import Chain, train
from support.pool import DEADLINE_SECONDS

PATIENCE = 0.1

_scenes = itertools.count()


class Job:
    """A small model on one route, which has done two steps."""

    def __init__(self, route, module=None, **options):
        module, options = (
            (module or Chain()).to(world.device()),
            {"stall_seconds": PATIENCE, **options},
        )
        self.optimizer = torch.optim.SGD(module.parameters(), 0.1)
        if route == "hook":
            self.model = DistributedDataParallel(module)
            self.model.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
        elif route.startswith("zero"):
            stage = int(route[-1])
            self.model, self.optimizer = bucketred.shard(module, self.optimizer, stage, **options)
        else:
            options |= {"min_ranks": 1} if route == "min_ranks" else {}
            self.model = bucketred.DDP(module, **options)
        with environment.variables({STALL_VARIABLE: str(PATIENCE)} if route == "hook" else {}):
            self.step()
        self.step()

    def step(self, *arguments):
        self.optimizer.zero_grad()
        train(self.model, *arguments)
        self.optimizer.step()


class Log(logging.Handler):
    """Collects what bucketred logs on this rank."""

    def __init__(self):
        super().__init__()
        self._texts = queue.SimpleQueue()

    def __enter__(self):
        logging.getLogger("bucketred").addHandler(self)
        return self

    def __exit__(self, *error):
        logging.getLogger("bucketred").removeHandler(self)

    def emit(self, record):
        assert record.levelno == logging.WARNING
        self._texts.put(record.getMessage())

    def next_with(self, *parts):
        """On a busy machine, other waits are stalls too."""
        deadline = time.monotonic() + DEADLINE_SECONDS / 4
        while True:
            text = self._texts.get(timeout=max(deadline - time.monotonic(), 0))
            print(text, flush=True)
            if all(part in text for part in parts):
                return text

    def drain(self):
        return [self._texts.get() for _ in range(self._texts.qsize())]


class Gate:
    """The last rank waits at it until all others have opened it."""

    def __init__(self):
        self._store, self._name = _compat.group_store(dist.group.WORLD), f"gate/{next(_scenes)}"

    def open(self):
        self._store.set(f"{self._name}/{world.rank()}", "open")

    def wait(self):
        if world.is_last():
            self._store.wait([f"{self._name}/{rank}" for rank in range(world.size() - 1)])


@contextlib.contextmanager
def meanwhile(action):
    """On all ranks but the last, a thread calls the action with the log. Yields its future."""
    with Log() as log, ThreadPoolExecutor(1) as threads:
        future = threads.submit(lambda: None if world.is_last() else action(log))
        yield future
        future.result()
