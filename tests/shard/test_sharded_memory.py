"""Sharding takes the memory of ZeRO's formulas, and gives it back."""

import gc
import weakref

import pytest
import torch

from bucketred.bench import _zero
from support import world
from support.models import along, in_backward, train
from support.sharded import adamw, all_stages, both_stages, sharded_chain

WIDTH, CAP_MB = 384, 1
BUCKETS = {1: 6, 2: 6, 3: 6 + 3}  # Here a unit is smaller than a bucket.


@pytest.mark.ranks(2, 4, transports=("auto", "c10d"))
@all_stages
def test_the_peak_is_that_of_the_formula_and_a_few_buckets(stage):
    formula = _zero.formula(stage, world.size())
    allowed = formula + BUCKETS[stage] * CAP_MB * 2**20 / (64 * WIDTH**2)
    peaks = _zero.peaks(world.device(), stage, WIDTH, CAP_MB)
    assert formula * 0.98 < max(peaks.values()) < allowed, peaks


@pytest.mark.ranks(2)
def test_stage_2_has_no_whole_gradient_in_grad_even_during_backward():
    twins, seen = sharded_chain(2), []
    look = in_backward(lambda: seen.append(twins.module.layers[3].weight.grad))
    with twins.model.no_sync():
        along(0, look, 1, 2, 3)(twins.model)
    assert seen == [None]


@pytest.mark.ranks(2)
@both_stages
def test_a_model_and_its_optimizer_that_are_deleted_leave_an_ordinary_module(stage):
    twins = sharded_chain(stage, adamw, dtype=torch.bfloat16)
    twins.run(lambda model: model(torch.ones(1, 8, device=world.device())).sum().backward())
    twins.optimizer.step()
    module, gone = twins.module, [weakref.ref(twins.optimizer), weakref.ref(twins.model._reducer)]
    gone.append(weakref.ref(module.layers[0].weight.grad))
    del twins
    gc.collect()
    assert [each() for each in gone] == [None] * 3
    train(module)
    assert all(type(each.grad) is torch.Tensor for each in module.parameters())
