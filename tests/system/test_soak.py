"""Short forms of `make soak` and `make huge`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import footprint, huge, network
from support.tally import Tally


@pytest.mark.ranks(8, device="cpu", transports=("auto", "c10d"))
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_eight_ranks_get_the_known_values(stage):
    tally = Tally(0, stage)
    while tally.rounds < 15:
        tally.play_era()


def test_two_hosts_with_a_slow_cable_get_the_known_values():
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/net/tun")
    arguments = "-m support.soak --delay 1 --ranks 2 --rounds 20 --samples 1 --kinds plain"
    done = subprocess.run(
        [*network.isolated(), sys.executable, *arguments.split()],
        cwd=Path(__file__).parents[1],
        env={key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.ranks(2, least=2, exact=True)
@pytest.mark.parametrize("case", huge.CASES)
def test_the_checks_of_a_huge_parameter_hold_for_a_small_one(case):
    getattr(huge, case)((1031, 1019), torch.bfloat16)


@pytest.mark.ranks(2, device="cpu")
def test_a_leak_is_not_taken_for_flat():
    descriptors, blocks, samples = [], [], []
    for _ in range(4):
        descriptors.append(os.dup(1))
        blocks.append(bytes(200 << 10))
        samples.append(footprint.of_this_process())
    for descriptor in descriptors:
        os.close(descriptor)
    with pytest.raises(AssertionError, match="descriptors.*allocated KiB"):
        footprint.assert_flat(samples)
