"""Whole processes: a script that uses the wrapper starts, and ends cleanly."""

import subprocess
import sys

import pytest
from torch import nn

import bucketred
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


def test_wrapping_without_a_process_group_says_what_to_call():
    with pytest.raises(bucketred.Error, match="init_process_group"):
        bucketred.DDP(nn.Linear(2, 2))
