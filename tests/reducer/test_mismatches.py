"""Where no mean exists, or a call makes no sense, every rank gets a clear error."""

import pytest
from torch import nn

import bucketred
from support import world
from support.models import Bag, Chain, linear, randn, train, weigh_all
from support.oracle import Twins

pytestmark = [pytest.mark.ranks(2, 3, least=2), pytest.mark.also_on_card]


def same_mismatch_everywhere(action):
    # `pytest.raises` would keep the graph alive, and autograd holds a live graph to the old shapes.
    try:
        action()
    except bucketred.MismatchError as error:
        message = str(error)
    else:
        pytest.fail("There was no MismatchError.")
    assert set(world.gather(message)) == {message}
    return message


def trained_bag():
    twins = Twins(Bag(first=randn(3), odd=randn(4, 2), last=randn(5)), bucket_cap_mb=0)
    twins.steps(3, weigh_all)
    twins.zero_grad()
    return twins


CHANGES = {
    "shape": (lambda bag: setattr(bag.odd, "data", randn(6, 2)), ["odd", "[4, 2]", "[6, 2]"]),
    "same_size": (lambda bag: setattr(bag.odd, "data", randn(2, 4)), ["odd", "[4, 2]", "[2, 4]"]),
    "dtype": (lambda bag: setattr(bag.odd, "data", bag.odd.data.double()), ["odd", "float64"]),
    "added": (lambda bag: setattr(bag, "extra", nn.Parameter(randn(2))), ["extra", "but not on"]),
    "removed": (lambda bag: delattr(bag, "odd"), ["odd", "but not on"]),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_on_one_rank_is_named_on_all_and_training_goes_on_after_the_fix(kind):
    change, words = CHANGES[kind]
    twins = trained_bag()
    if world.is_last():
        twins.change(change)
    for _ in range(2):
        message = same_mismatch_everywhere(lambda: weigh_all(twins.model))
        assert all(word in message for word in words)
        assert f"rank {world.size() - 1}" in message
        assert all(parameter.grad is None for parameter in twins.model.parameters())
    if not world.is_last():
        twins.change(change)
    twins.steps(3, weigh_all)


def test_undoing_the_change_is_a_fix_too():
    twins = trained_bag()
    if world.is_last():
        twins.module.double()
    same_mismatch_everywhere(lambda: weigh_all(twins.model))
    twins.module.float()
    twins.steps(2, weigh_all)


def test_a_rank_that_calls_reduce_gets_the_same_error():
    twins = trained_bag()
    if world.is_last():
        twins.module.double()
    same_mismatch_everywhere(
        twins.model.reduce if world.is_last() else lambda: weigh_all(twins.model)
    )


def test_a_gradient_left_over_from_before_a_resize_is_named():
    twins = trained_bag()
    twins.step(weigh_all)
    if not world.is_last():
        twins.zero_grad()
    twins.change(CHANGES["shape"][0])
    assert "odd" in same_mismatch_everywhere(twins.model.reduce)
    twins.step(weigh_all)


@pytest.mark.ranks(3, exact=True)
def test_construction_names_the_parameter_the_ranks_and_what_differs():
    module = nn.Sequential(linear(2, 4 if world.is_last() else 3, bias=False))
    message = same_mismatch_everywhere(lambda: bucketred.DDP(module))
    assert "0.weight has shape [3, 2] on ranks 0-1 and [4, 2] on rank 2" in message
    Twins(Chain()).step()


def test_a_failed_construction_does_not_disturb_another_wrapper():
    twins = Twins(Chain())
    same_mismatch_everywhere(lambda: bucketred.DDP(Chain(1 + world.is_last())))
    twins.steps(2)
    Twins(Chain()).step()


def test_parameters_are_matched_by_name_and_not_by_order():
    tensors = {"a": randn(4), "b": randn(4), "c": randn(2)}
    order = sorted(tensors, reverse=world.is_last())
    Twins(Bag(**{name: tensors[name] for name in order})).steps(3, weigh_all)


@pytest.mark.parametrize("name", ["bucket_cap_mb", "init_sync", "broadcast_buffers"])
def test_a_setting_that_differs_between_ranks_is_named(name):
    options = {name: not world.is_last() if name != "bucket_cap_mb" else 1 + world.is_last()}
    assert name in same_mismatch_everywhere(lambda: bucketred.DDP(Chain(), **options))


BAD_ARGUMENTS = {
    "negative_cap": ({"bucket_cap_mb": -1}, ValueError, "bucket_cap_mb"),
    "text_cap": ({"bucket_cap_mb": "25"}, ValueError, "bucket_cap_mb"),
    "two_devices": ({"device_ids": [0, 1]}, ValueError, "device_ids"),
    "no_module": ({"module": print}, TypeError, "torch.nn.Module"),
    "no_parameters": ({"module": nn.ReLU()}, bucketred.Error, "no parameters"),
    "meta": ({"module": nn.Linear(2, 2, device="meta")}, bucketred.Error, "meta device"),
}


@pytest.mark.parametrize("kind", BAD_ARGUMENTS)
def test_a_bad_argument_on_one_rank_raises_on_all(kind):
    bad, error, words = BAD_ARGUMENTS[kind]
    arguments = {"module": Chain(), **(bad if world.is_last() else {})}
    with pytest.raises(error if world.is_last() else bucketred.Error, match=words):
        bucketred.DDP(**arguments)
    Twins(Chain()).step()


def test_a_wrapper_that_one_rank_has_deleted_is_a_clear_error():
    staying, leaving = Twins(Chain()), Twins(Chain())
    if world.is_last():
        del leaving
    staying.step()
    if not world.is_last():
        with pytest.raises(bucketred.Error, match="deleted"):
            train(leaving.model)
    staying.step()


@pytest.mark.ranks(2)
def test_all_of_its_errors_are_runtime_errors():
    errors = [bucketred.MismatchError, bucketred.StepAborted, bucketred.PeerLost]
    assert all(issubclass(error, bucketred.Error) for error in errors)
    assert issubclass(bucketred.Error, RuntimeError)
