"""Shared memory, the peer monitor and the worker under ThreadSanitizer: see tests/sanitizers."""

import pytest

from support import sanitizers


@pytest.fixture(scope="module")
def command():
    return [*sanitizers.at_fixed_addresses(), sanitizers.build("threads", "threads")]


def test_every_test_in_the_binary_is_collected(command):
    assert sanitizers.succeed(*command, "--list").split() == sanitizers.THREAD_TESTS


@pytest.mark.parametrize("name", sanitizers.THREAD_TESTS)
def test_only_a_racy_test_is_reported(command, name):
    done, is_racy = sanitizers.run(*command, name, deadline=200), name.startswith("racy_")
    assert (bool(done.returncode), sanitizers.RACE in done.stdout) == (is_racy, is_racy), (
        done.stdout
    )
