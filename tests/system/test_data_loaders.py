"""A data loader's forked workers do no harm."""

import contextlib
import gc
import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import bucketred
from support import world
from support.losses import die
from support.models import WIDTH, loss_of
from support.oracle import assert_same_on_all_ranks
from support.pool import DEADLINE_SECONDS
from support.stalls import Job

BOTH = ("auto", "c10d")


class Rows(Dataset):
    """A worker drops the job that it has inherited, as its garbage collector may."""

    def __init__(self, jobs):
        self._jobs = jobs

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self._jobs.clear()
        gc.collect()
        return torch.full([WIDTH], float(index + world.rank()), device="cpu")


def loader_of(rows, **options):
    multiprocessing.current_process().daemon = False  # Or a pooled rank could have no children.
    return DataLoader(
        rows, num_workers=1, multiprocessing_context="fork", timeout=DEADLINE_SECONDS, **options
    )


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=BOTH)
@pytest.mark.parametrize("route", ["ddp", "zero3", "min_ranks"])
def test_workers_that_start_before_or_after_wrapping_end_by_themselves(route):
    jobs = []
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 60  # For a worker to end.
    early, late = (loader_of(Rows(jobs), persistent_workers=True) for _ in range(2))
    iter(early)
    jobs.append(Job(route, stall_seconds=None))
    workers, terminated = set(), []
    for loader in [early, late, loader_of(Rows(jobs))] * 2:
        batches = iter(loader)
        workers.update(batches._workers)
        for worker in batches._workers:  # One that torch terminates ends with 0 too.
            worker.terminate = lambda pid=worker.pid: terminated.append(
                os.kill(pid, signal.SIGKILL)
            )
        for rows in batches:
            jobs[0].optimizer.zero_grad()
            loss_of(jobs[0].model(rows)).backward()
            jobs[0].optimizer.step()
    del early, late, loader, batches
    gc.collect()
    assert not terminated
    assert [worker.exitcode for worker in workers] == [0] * 4
    job = jobs.pop()
    weights = bucketred.full_state_dict(job.model) if route == "zero3" else job.model.state_dict()
    assert_same_on_all_ranks(weights)


class Stuck(Rows):
    def __getitem__(self, index):
        signal.alarm(DEADLINE_SECONDS)
        signal.pause()


@pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo", transports=BOTH, dying=(1,))
def test_a_worker_that_outlives_its_rank_does_not_hide_the_death():
    jobs = [Job(route, stall_seconds=None) for route in ("ddp", "zero3")]
    survivor = Job("min_ranks", stall_seconds=None, peer_timeout=10 * DEADLINE_SECONDS)
    batches = iter(loader_of(Stuck([]))) if world.rank() == 1 else None
    worker = world.gather(batches and batches._workers[0].pid)[1]
    if world.rank() == 1:
        die()
    try:
        for job in jobs:
            with pytest.raises(bucketred.PeerLost, match="Rank 1 has died"):
                job.step()
        survivor.step()
        assert survivor.model.ranks == [0]
        os.kill(worker, 0)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)
