"""Whole processes: a script that uses the wrapper starts, and ends cleanly."""

import contextvars
import subprocess
import sys
import threading

import pytest
from torch import nn

import bucketred
from support.models import Chain, train
from support.pool import DEADLINE_SECONDS

SCRIPT = """
import sys
import torch
import torch.distributed as dist
import bucketred

rank, store, backend, device, ending = int(sys.argv[1]), *sys.argv[2:]
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
model = bucketred.DDP(torch.nn.Linear(4, 4).to(device))
for _ in range(3):
    loss = model(torch.randn(2, 4, device=device)).sum()
    loss.backward()
pending = model(torch.randn(2, 4, device=device))
if ending == "destroy":
    dist.destroy_process_group()
print("done")
"""


@pytest.mark.parametrize("ending", ["destroy", "return"])
def test_a_script_ends_cleanly_with_its_wrapper_and_graphs_alive(ending, tmp_path, pytestconfig):
    command = [str(tmp_path / "store"), "gloo", pytestconfig.getoption("device"), ending]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", SCRIPT, str(rank), *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=DEADLINE_SECONDS)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    assert all("done" in output and "Traceback" not in output for output in outputs), outputs


@pytest.mark.ranks(2, device="cpu", backend="gloo")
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


def test_wrapping_without_a_process_group_says_what_to_call():
    with pytest.raises(bucketred.Error, match="init_process_group"):
        bucketred.DDP(nn.Linear(2, 2))
