"""Rounds and buckets are named ranges in torch.profiler."""

import collections

import pytest
from torch import profiler

from support.models import along, reentrant
from support.oracle import chain
from support.sharded import sharded_chain

pytestmark = pytest.mark.ranks(2)


def ranges_of(action):
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as recording:
        action()
    names = (event.name for event in recording.events())
    return collections.Counter(name for name in names if name.startswith("bucketred::"))


def test_each_round_and_each_of_its_buckets_has_its_ranges():
    twins = chain()
    twins.steps(2)
    ranges, buckets = ranges_of(lambda: twins.steps(3)), twins.model.stats()["buckets"]
    assert buckets > 1
    assert ranges["bucketred::round"] == ranges["bucketred::ledger"] == 3
    for bucket in range(buckets):
        assert ranges[f"bucketred::pack bucket {bucket}"] >= 3
        assert ranges[f"bucketred::launch bucket {bucket}"] == 3
        assert ranges[f"bucketred::wait for bucket {bucket}"] == 3
    assert "bucketred::settle" not in ranges


def test_a_round_that_settles_shows_it():
    twins = chain()
    twins.steps(3, along(0, 1, 2, reentrant(3)))
    late = along(reentrant(3), 0, 1, 2, reentrant(3))
    assert ranges_of(lambda: twins.step(late))["bucketred::settle"] == 1


def test_a_sharded_step_shows_the_buckets_of_the_queues_thread_too():
    twins = sharded_chain(2)
    twins.steps(1)
    ranges = ranges_of(twins.run)
    assert twins.model.stats()["buckets"] > 1
    for bucket in range(twins.model.stats()["buckets"]):
        assert ranges[f"bucketred::launch bucket {bucket}"] == 1
    assert ranges_of(twins.update)["bucketred::step and gather"] == 1
