"""A short run of each kind that `make chaos` runs at length."""

import os

import pytest

from support import chaos, commands, network, trainee
from support.crew import Crew


@pytest.mark.parametrize(("seed", "size", "transport"), [(1, 3, "shm"), (2, 5, "c10d")])
def test_seeded_faults_lose_no_step_and_leave_plain_autograds_weights(seed, size, transport):
    tally = chaos.run(seed, 10, size, transport)
    assert tally["(steps checked)"] > 10 and tally["(sleepers that woke and raised)"] > 0


def test_of_two_sides_of_a_partition_one_goes_on():
    result = commands.python(
        *("-m", "support.partitions"),
        cwd=os.path.dirname(os.path.dirname(__file__)),
        prefix=network.isolated(),
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_check_notices_a_wrong_membership():
    with Crew(trainee.train, 2, steps=3, min_ranks=1) as crew:
        assert [crew.result(hand) for hand in crew.all] == [[0, 1]] * 2
        assert trainee.check(crew.all) == 3
        crew.all[0].reports[1]["ranks"] = [0]
        with pytest.raises(AssertionError, match="Step 1 is not plain autograd's"):
            trainee.check(crew.all[:1])
