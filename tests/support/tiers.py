"""A pytest plugin that divides the suite: `--tier=quick` for `make test`, and `--tier=long`.

A test is quick unless this file says otherwise. An entry is a file's name, or the start of a test's
id, and may hold `*`. Files that the command line names are run in full, whatever the tier.
"""

import re

import pytest

LONG = [
    # Sanitizers, chaos, soak, installs, and other releases of frameworks.
    "test_core.py",
    "test_threads.py",
    "test_chaos.py",
    "test_soak.py",
    "test_install.py",
    "test_transformers4.py",
    "test_deepspeed_itself.py",
    "test_patch_deepspeed.py",
    "test_gpu_check_rehearsal.py",
    "test_tiers.py",
]

# Of the tests on the simulated card, only these are quick.
QUICK_ON_CARD = [
    "test_simulated_card.py",
    "test_cuda.py",
]

# These start first, so that neither worker is left alone with one of them at the end.
LONGEST_FIRST = [
    "test_gpu_check_rehearsal.py",
    "test_transformers4.py",
]


def matches(entry, test):
    return re.match(".*".join(map(re.escape, entry.split("*"))), test.removeprefix("tests/"))


def tier_of(test, is_on_card):
    is_long = any(matches(entry, test) for entry in LONG) or (
        is_on_card and not any(matches(entry, test) for entry in QUICK_ON_CARD)
    )
    return "long" if is_long else "quick"


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "long"], help="default: both")


def _chosen_tier(config):
    names_files = config.args_source == pytest.Config.ArgsSource.ARGS
    return None if names_files else config.getoption("tier")


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not import a long file, whose packages it may not have."""
    return (_chosen_tier(config) == "quick" and collection_path.name in LONG) or None


@pytest.hookimpl(trylast=True)  # After conftest.py has marked the card's tests.
def pytest_collection_modifyitems(config, items):
    if tier := _chosen_tier(config):
        kept, others = [], []
        for item in items:
            is_ours = tier_of(item.nodeid, bool(item.get_closest_marker("card"))) == tier
            (kept if is_ours else others).append(item)
        config.hook.pytest_deselected(items=others)
        items[:] = kept
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
