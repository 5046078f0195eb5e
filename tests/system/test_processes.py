"""Whole processes: a script that uses the wrapper starts, and ends cleanly."""

import contextlib
import contextvars
import copy
import gc
import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

import bucketred
from support import world
from support.models import Chain, train
from support.pool import DEADLINE_SECONDS
from support.scripts import two_ranks

SCRIPT = """
import copy
import sys
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
import bucketred

rank, store, backend, device, ending = int(sys.argv[1]), *sys.argv[2:]
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
model = bucketred.DDP(torch.nn.Linear(4, 4).to(device))
unused_copy = copy.deepcopy(model)
attached, hooked = (DistributedDataParallel(torch.nn.Linear(4, 4).to(device)) for _ in range(2))
bucketred.attach(attached)
hooked.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
for _ in range(3):
    for each in (model, attached, hooked):
        loss = each(torch.randn(2, 4, device=device)).sum()
        loss.backward()
pending = model(torch.randn(2, 4, device=device))
if ending == "destroy":
    dist.destroy_process_group()
print("done")
"""


# Rank 1 never comes to the last step, and stays until the test ends it.
CRASH = """
import sys, time
import torch
import torch.distributed as dist
import bucketred

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
module = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(module, bucket_cap_mb=1)
model.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
for _ in range(3):
    model(torch.ones(1, 600)).sum().backward()
time.sleep(3600 * rank)
module[0].weight.register_hook(lambda _: 1 / 0)
model(torch.ones(1, 600)).sum().backward()
"""


@pytest.mark.parametrize("ending", ["destroy", "return"])
def test_a_script_ends_cleanly_with_its_wrapper_and_graphs_alive(ending, tmp_path, pytestconfig):
    device = pytestconfig.getoption("device")
    with two_ranks(SCRIPT, tmp_path / "store", "gloo", device, ending) as ranks:
        outputs = [rank.communicate(timeout=DEADLINE_SECONDS)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert all("done" in output and "Traceback" not in output for output in outputs), outputs


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_a_rank_whose_backward_raised_exits_while_the_hook_waits_for_another(
    transport, tmp_path, monkeypatch
):
    monkeypatch.setenv("BUCKETRED_TRANSPORT", transport)
    with two_ranks(CRASH, tmp_path / "store") as ranks:
        output = ranks[0].communicate(timeout=DEADLINE_SECONDS)[0]
        assert ranks[1].poll() is None
    assert ranks[0].returncode == 1 and "ZeroDivisionError" in output, output


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("c10d",))
def test_no_python_object_of_backward_is_left_for_a_gloo_thread_to_free():
    """Such a thread takes the GIL, and aborts a process that is exiting."""
    freed_by, variable = set(), contextvars.ContextVar("witness")

    class Witness:
        def __del__(self):
            freed_by.add(threading.get_ident())

    model = bucketred.DDP(Chain())
    for _ in range(300):
        variable.set(Witness())
        train(model)
    assert freed_by == {threading.get_ident()}


def resources():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]


def wrapped_by(route):
    if route in ("attach", "hook"):
        model = DistributedDataParallel(Chain())
    else:
        model = bucketred.DDP(Chain(), mixed_precision=_MixedPrecision(torch.bfloat16))
    if route == "hook":
        model.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
    return {"attach": bucketred.attach, "copy": copy.deepcopy}.get(route, lambda same: same)(model)


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("auto", "c10d"))
@pytest.mark.parametrize("route", ["wrapper", "attach", "copy", "hook"])
def test_a_deleted_wrapper_leaves_no_hook_thread_or_communicator(route):
    def use_and_delete():
        model = wrapped_by(route)
        with model.join():
            for _ in range(2 + world.rank()):
                train(model)
        assert resources() > before
        return model.module

    before = [0, 0]
    use_and_delete()  # Torch starts threads of its own at first use.
    gc.collect()
    before = resources()
    gc.disable()  # Frameworks count on the last reference, not on the collector.
    try:
        module = use_and_delete()
        module.zero_grad()  # Gradients in shared memory hold its descriptor.
        if route == "hook":
            gc.collect()  # Torch's own context is a cycle.
        deadline = time.monotonic() + 10  # A thread is listed for a moment after its join.
        while resources() > before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finally:
        gc.enable()
    if world.is_last():
        train(module)  # It would wait for ever if it were a round.
    world.gather(None)


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("c10d",))
@pytest.mark.parametrize("route", ["wrapper", "hook"])
def test_only_the_reducers_own_threads_are_batch_threads(route):
    before = {int(thread) for thread in os.listdir("/proc/self/task")}
    model = wrapped_by(route)
    train(model)
    batch = set()
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                batch.add(thread)
    assert batch - before
    assert threading.get_native_id() not in batch


def test_wrapping_without_a_process_group_says_what_to_call():
    with pytest.raises(bucketred.Error, match="init_process_group"):
        bucketred.DDP(nn.Linear(2, 2))
