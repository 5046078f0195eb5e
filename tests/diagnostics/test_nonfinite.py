"""`find_nonfinite` names the rank and the parameter, on every way that a gradient can travel."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import bucketred
from support import world
from support.models import SMALL_BUCKETS, Chain, along, reentrant, train, unruly
from support.oracle import chain, warnings_with
from support.sharded import all_stages, sharded_chain

pytestmark = [pytest.mark.ranks(2, least=2, transports=("auto", "c10d")), pytest.mark.also_on_card]


findings = functools.partial(warnings_with, "NaN or infinity")


def poison(value=math.nan, on=1):
    """A stop from which on, in backward, all gradients of that rank have the value in them."""

    def stop(_, x):
        x = x.clone()
        if world.rank() == on:
            x.register_hook(lambda gradient: gradient + value)
        return x

    return stop


def found_in(model, program):
    model.zero_grad()
    with findings() as texts:
        program(model)
    return texts


def wrapped(module=None, **options):
    module = module or Chain()
    return bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, find_nonfinite=True, **options)


def test_it_names_the_rank_the_round_and_the_first_parameter_on_every_rank():
    model = wrapped()
    assert found_in(model, train) == []
    (text,) = found_in(model, along(0, 1, poison(), 2, 3))
    assert "in round 2, before the sum: on rank 1 in the gradient of layers.1." in text
    assert "and then of 3 more" in text and "rank 0" not in text
    assert model.module.layers[1].weight.grad.isnan().all()


def test_ranks_that_differ_are_each_named():
    (text,) = found_in(wrapped(), along(0, poison(on=0), 1, 2, poison(math.inf), 3))
    assert "on rank 0 in the gradient of layers.0." in text
    assert "on rank 1 in the gradient of layers.2." in text


def test_a_run_of_bad_rounds_is_reported_once():
    model, bad = wrapped(), along(0, poison(), 1, 2, 3)
    counts = [len(found_in(model, program)) for program in (bad, bad, train, bad)]
    assert counts == [1, 0, 0, 1]


def test_finite_gradients_get_their_mean_and_no_warning():
    with findings() as texts:
        chain(find_nonfinite=True).steps(4, unruly)
        sharded_chain(2, find_nonfinite=True).steps(3, unruly)
    assert texts == []


def test_it_is_off_by_default():
    assert found_in(bucketred.DDP(Chain()), along(0, poison(), 1, 2, 3)) == []


def test_it_finds_what_has_accumulated_in_the_bucket():
    def program(model):
        with model.no_sync():
            train(model, [0, poison(), 1, 2, 3])
        train(model)

    (text,) = found_in(wrapped(), program)
    assert "on rank 1 in the gradient of layers.0." in text


def test_it_finds_what_arrives_late():
    model = wrapped()
    for _ in range(3):
        found_in(model, along(0, 1, 2, reentrant(3)))
    (text,) = found_in(model, along(reentrant(3), poison(), 0, 1, 2, reentrant(3)))
    assert model.stats()["recent"][-1]["late_gradients"] > 0
    assert "on rank 1 in the gradient of layers.3." in text and "then of 1 more" in text


def test_it_finds_what_a_cast_makes_infinite():
    def program(model):
        model.module.layers[2].bias.grad = torch.full_like(
            model.module.layers[2].bias, 1e6 * world.rank()
        )
        model.reduce()

    assert found_in(wrapped(), program) == []
    (text,) = found_in(wrapped(reduce_dtype=torch.float16), program)
    assert "on rank 1 in the gradient of layers.2.bias. " in text


def test_it_finds_one_in_a_sparse_gradient():
    model = wrapped(nn.Embedding(9, 3, sparse=True).to(world.device()))
    rows = torch.tensor([1, 4], device=world.device())
    (text,) = found_in(model, lambda model: poison()(None, model(rows)).sum().backward())
    assert "on rank 1 in the gradient of weight. " in text


def test_it_looks_before_a_comm_hook_does():
    model = wrapped()
    model.register_comm_hook(None, noop_hook)
    (text,) = found_in(model, along(0, poison(), 1, 2, 3))
    assert "on rank 1 in the gradient of layers.0." in text


def test_it_works_with_min_ranks():
    (text,) = found_in(wrapped(min_ranks=1), along(0, poison(), 1, 2, 3))
    assert "on rank 1 in the gradient of layers.0." in text


@all_stages
def test_it_looks_before_gradients_are_sharded(stage):
    model = sharded_chain(stage, find_nonfinite=True).model
    assert found_in(model, train) == []
    (text,) = found_in(model, along(0, 1, poison(on=0), 2, 3))
    assert "on rank 0 in the gradient of layers.1." in text and "rank 1" not in text
