"""What a checkpoint's `extra` and a replacement's state come back as."""

import enum
import functools
import itertools
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch

import bucketred
from bucketred._util import serialize


def stored(value):
    return serialize.decode(serialize.encode(value, "extra"), "extra")


def sent(value, like=None):
    tensors = []
    data = serialize.pack(value, tensors, "state")
    return serialize.unpack(data, [each.clone() for each in tensors], "state", like)


both_ways = pytest.mark.parametrize("carry", [stored, sent])


@both_ways
def test_containers_keep_their_types(carry):
    values = [
        defaultdict(list, a=[defaultdict(int, b=2)]),
        defaultdict(None, a=1),
        defaultdict(Counter, a=Counter("aab")),
        OrderedDict(b=1, a=(2, {3}, frozenset([4]))),
        deque([1, 2], maxlen=3),
        {(1, 2): b"", 3: range(4), None: 1j, "t": torch.float16, "s": torch.Size([2])},
        [np.float64(1.5), np.arange(3, dtype=np.uint32), 2**100, float("inf")],
    ]
    assert repr(carry(values)) == repr(values)


@both_ways
@pytest.mark.parametrize(
    "factory",
    [
        lambda: defaultdict(list),
        lambda: defaultdict(lambda: []),
        functools.partial(defaultdict, list),
    ],
)
def test_a_nested_defaultdict_goes_on_making_its_entries(carry, factory):
    value = defaultdict(factory)
    value["old"]["a"].append(1)
    back = carry({"inner": value})["inner"]
    back["old"]["b"].append(2)
    back["new"]["a"].append(3)
    back["newer"]["a"].append(4)
    assert back == {"old": {"a": [1], "b": [2]}, "new": {"a": [3]}, "newer": {"a": [4]}}


def tree():
    return defaultdict(tree)


def test_any_other_factory_is_borrowed_from_the_receivers_own_value():
    value = {"tree": tree()}
    value["tree"]["a"]["b"]["c"] = 1
    back = sent(value, like={"tree": tree()})
    back["tree"]["a"]["b"]["d"]["e"] = 2
    assert back == {"tree": {"a": {"b": {"c": 1, "d": {"e": 2}}}}}
    with pytest.raises(TypeError, match=r"state\['tree'\] is a defaultdict whose factory"):
        sent(value, like={})


def test_a_factory_is_borrowed_for_a_defaultdict_that_refers_to_its_container():
    value = {"tree": tree()}
    value["tree"]["parent"] = value
    back = sent(value, like={"tree": tree()})
    assert back["tree"]["parent"] is back and back["tree"].default_factory is tree


def test_a_factory_with_state_is_never_called_and_cannot_be_stored():
    numbers = itertools.count()
    with pytest.raises(bucketred.Error, match="defaultdict whose factory"):
        stored(defaultdict(lambda: next(numbers)))
    assert next(numbers) == 0


def test_a_replacement_gets_subclasses_of_plain_types_as_they_were():
    class Options(dict):
        def __init__(self, rate):
            super().__init__(rate=rate)
            self.__dict__ = self

    class Tally(Counter):
        pass

    Point, Phase = namedtuple("Point", "x y"), enum.IntEnum("Phase", "WARM COLD")
    values = [Point(1, [2]), Phase.COLD, Options(0.5), Tally("aab"), torch.ones(2).max(0)]
    back = sent(values)
    assert back == values and list(map(type, back)) == list(map(type, values))
    assert back[2].rate == 0.5


def test_dense_tensors_are_sent_apart_without_a_copy():
    dense = torch.arange(1e4)
    sparse = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], [3], check_invariants=True)
    tensors = []
    assert len(serialize.pack([dense, dense], tensors, "state")) < dense.nbytes / 10
    assert [each.data_ptr() for each in tensors] == [dense.data_ptr()]
    back = sent([sparse, torch.nn.Parameter(dense)])
    assert not back[0].is_coalesced() and back[0].to_dense().tolist() == [0, 3, 0]
    assert type(back[1]) is torch.nn.Parameter and torch.equal(back[1], dense)


@pytest.mark.parametrize("odd", [object(), print, torch.empty(1, device="meta")])
def test_what_cannot_be_sent_is_named_by_its_place(odd):
    with pytest.raises(TypeError, match=rf"state\['a'\]\[1\] is a {type(odd).__name__}"):
        sent({"a": [0, odd]})
