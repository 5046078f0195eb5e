"""`make test` and `make test-long` are the whole suite between them."""

import pytest

from support import commands, tiers
from support.manual import ROOT


def collected(*arguments):
    command = ["-m", "pytest", "-p", "support.tiers", "-p", "no:cacheprovider", "--collect-only"]
    done = commands.python(*command, "-q", *arguments, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("tests/") and "::" in line]


@pytest.fixture(scope="module")
def suite():
    return collected()


def test_each_test_is_in_exactly_one_tier(suite):
    quick, long = collected("--tier=quick"), collected("--tier=long")
    assert sorted(quick + long) == sorted(suite)
    assert any(test.endswith("-card]") for test in quick)
    assert long[0].startswith(f"tests/{tiers.LONGEST_FIRST[0]}")


def test_each_entry_matches_a_test(suite):
    entries = [*tiers.LONG, *tiers.LONGEST_FIRST]
    assert not [entry for entry in entries if not any(tiers.matches(entry, t) for t in suite)]


def test_a_file_that_is_named_runs_whatever_its_tier():
    assert collected("--tier=quick", "tests/unit/test_core.py")
