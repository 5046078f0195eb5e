"""What the reducer absorbs is told: by a warning, by `strict=True`, and by `explain()`."""

import copy
import functools
import io
import json
import time
import uuid

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import bucketred
from support import uneven, world
from support.losses import die
from support.models import (
    SMALL_BUCKETS,
    Chain,
    along,
    batch,
    in_backward,
    loss_of,
    randn,
    reentrant,
    train,
    unruly,
)
from support.oracle import chain, warnings_with
from support.sharded import sgd

pytestmark = pytest.mark.ranks(3, exact=True)
on_every_transport = pytest.mark.ranks(3, exact=True, transports=("auto", "c10d", "card"))
every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])

PATIENCE = 32
ALL = [0, 1, 2]


def layer(*numbers):
    return [f"layers.{number}.{kind}" for number in numbers for kind in ("weight", "bias")]


def wrapped(stage=0, depth=4, **options):
    """A model, and a function that takes steps of it."""
    module = Chain(depth)
    optimizer = sgd(module.parameters())
    options.setdefault("bucket_cap_mb", SMALL_BUCKETS)
    if stage:
        model, optimizer = bucketred.shard(module, optimizer, stage, **options)
    else:
        model = bucketred.DDP(module, **options)

    def steps(count, program=train, set_to_none=True):
        for _ in range(count):
            program(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    return model, steps


idle_warnings = functools.partial(warnings_with, "no rank has had")


def habits(model, habit):
    found = (each for each in model.stats(detail=True)["habits"] if each["habit"] == habit)
    return {name: each["ranks"] for each in found for name in each["parameters"]}


def causes(model):
    return [
        (replan["round"], each["cause"], each["parameters"])
        for replan in model.stats(detail=True)["replans"]
        for each in replan["causes"]
    ]


def explained(model):
    model.explain(text := io.StringIO())
    return " ".join(text.getvalue().split())


def same_error_on_all_ranks(action):
    with pytest.raises(bucketred.Error) as caught:
        action()
    assert type(caught.value) is bucketred.Error
    assert len(set(world.gather(str(caught.value)))) == 1
    return str(caught.value)


# The warning.


@every_stage
def test_layers_that_no_rank_uses_get_one_warning_and_frozen_ones_none(stage):
    model, steps = wrapped(stage, depth=5)
    model.module.layers[4].requires_grad_(False)
    program = along(0, 1) if world.is_last() else along(0)
    with idle_warnings() as early:
        steps(PATIENCE - 1, program)
    with idle_warnings() as due:
        steps(1, program)
    with idle_warnings() as later:
        steps(0 if stage else 2 * PATIENCE, program)
    assert not early and not later and len(due) == 1
    assert [name for name in layer(*range(5)) if name in due[0]] == layer(2, 3)
    assert "requires_grad_(False)" in due[0]


def test_a_layer_that_is_cut_off_later_is_found_though_its_gradient_is_only_zeroed():
    model, steps = wrapped()
    steps(3, set_to_none=False)
    with idle_warnings() as texts:
        steps(PATIENCE + 2, along(0, 1, 3), set_to_none=False)
    assert len(texts) == 1 and "layers.2.weight and layers.2.bias." in texts[0]
    assert "layers.2.bias: none in the last" in explained(model)


def test_a_layer_that_is_cut_off_later_is_found_though_its_old_gradient_spans_rounds():
    model, steps = wrapped()
    steps(3, set_to_none=False)
    with idle_warnings() as texts:
        count = PATIENCE // 2 + 1
        steps(count, lambda model: [train(model, [0, 1, 3]) for _ in range(2)], set_to_none=False)
    assert len(texts) == 1 and "layers.2.weight and layers.2.bias." in texts[0]


def test_gradients_from_no_sync_or_assigned_by_hand_count_as_given():
    def program(model):
        with model.no_sync():
            train(model, [1])
        for parameter in model.module.layers[2].parameters():
            parameter.grad = randn(*parameter.shape).mul_(2)
        train(model, [0])

    model, steps = wrapped(depth=3, strict=True)
    steps(PATIENCE + 3, program)
    assert model.stats(detail=True)["habits"] == []


# strict=True.


@on_every_transport
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_strict_refuses_a_repeated_arrival_on_every_rank_and_goes_on(stage):
    model, steps = wrapped(stage, strict=True)
    steps(2, along(0, reentrant(1), 2, 3))
    program = along(0, *[reentrant(1)] * (2 if world.rank() == 1 else 1), 2, 3)
    text = same_error_on_all_ranks(lambda: steps(1, program))
    assert "layers.1.weight on rank 1; layers.1.bias on rank 1." in text
    assert "use_reentrant=False" in text
    assert all(each.grad is None for each in model.parameters())
    steps(2)
    assert (model.stats()["rounds"], model.stats()["aborted_rounds"]) == (5, 1)


@pytest.mark.parametrize("options", [{}, {"min_ranks": 2}], ids=["plain", "min_ranks"])
def test_strict_refuses_a_layer_that_is_cut_off_and_the_next_step_is_right(options):
    twins = chain(strict=True, **options)
    for _ in range(PATIENCE - 1):
        train(twins.model, [0, 1, 2])
    with pytest.raises(bucketred.Error, match="layers.3.weight and layers.3.bias"):
        try:
            train(twins.model, [0, 1, 2])
        except bucketred.Error:
            twins.model.abort_step()
            raise
    assert twins.steps(2, along(0, 1, 2))["aborted_rounds"] == 0


def test_a_copy_is_strict_once_it_has_met_the_other_ranks():
    model = copy.deepcopy(wrapped(strict=True)[0])
    unruly(model)
    assert "layers.1.weight on ranks 1-2" in same_error_on_all_ranks(lambda: unruly(model))


# explain() and stats().


@every_stage
def test_one_rank_alone_explains_five_steps_of_all(stage):
    model, steps = wrapped(stage)
    assert "No round has run" in explained(model)
    steps(1, unruly)
    assert "Time exposed" in explained(model) and "median" not in explained(model)
    steps(4, unruly)
    if world.rank() == 0:
        assert habits(model, "repeated") == dict.fromkeys(layer(1), [1, 2])
        assert habits(model, "never") == dict.fromkeys(layer(2), [0, 1])
        assert habits(model, "unused") == dict.fromkeys(layer(3), ALL)
        assert habits(model, "sometimes") == {}
        text = explained(model)
        assert "layers.1.bias: up to 3 times on ranks 1-2, in 5 of 5 rounds" in text
        assert "layers.2.bias: never on ranks 0-1" in text
        assert "layers.3.bias: never, in 5 rounds" in text
        assert "The median of the last 5 rounds" in text and "The slowest is rank" in text
    stats = model.stats(detail=True)
    assert json.loads(json.dumps(stats)) == stats
    exposed = sum(each["exposed_seconds"] for each in stats["recent"])
    assert stats["exposed_seconds"] == pytest.approx(exposed)
    shared = [stats[key] for key in ("habits", "replans", "waits", "slowest_rank")]
    assert all(theirs == shared for theirs in world.gather(shared))


@on_every_transport
def test_a_late_arrival_on_another_rank_is_told_at_once_with_its_bytes():
    twins = chain(6)
    twins.steps(10)
    assert twins.model.stats(detail=True)["habits"] == []
    assert "Bytes sent again for late gradients: none" in explained(twins.model)
    resent = twins.step(along(reentrant(5), *range(6)) if world.is_last() else train)[
        "bytes_resent"
    ]
    assert habits(twins.model, "late") == dict.fromkeys(layer(5), [2])
    text = explained(twins.model)
    assert "late on rank 2, in 1 of 11 rounds" in text and f"gradients: {resent} bytes" in text


def test_a_branch_that_one_rank_takes_now_and_then_is_told_from_one_that_it_never_takes():
    model, steps = wrapped()
    steps(4, along(0, 1, 2))
    assert habits(model, "unused") == dict.fromkeys(layer(3), ALL)
    steps(1, train if world.is_last() else along(0, 1, 2))
    assert habits(model, "unused") == {}
    assert habits(model, "never") == dict.fromkeys(layer(3), [0, 1])
    assert "sometimes none on rank 2. Some rank had one in 1 of 5 rounds" in explained(model)


def test_each_replan_has_its_round_its_cause_and_its_parameters():
    model, steps = wrapped()
    steps(8, along(2, 1, 0))
    assert causes(model) == [(1, "order", []), (8, "idle", layer(3))]
    steps(4, along(3, 2, 1, 0))
    model.module.extra = nn.Parameter(torch.ones(3, device=world.device()))
    del model.module.layers[3]
    model.module.layers[0].double()
    steps(1, along(0, 1, 2))
    assert causes(model)[2:] == [
        (12, "used", layer(3)),
        (13, "added", ["extra"]),
        (13, "changed", layer(0)),
        (13, "removed", layer(3)),
    ]
    assert len(model.stats(detail=True)["replans"]) == model.stats()["plans"] - 1
    assert "After round 8, layers.3.weight and layers.3.bias left the plan" in explained(model)


def test_under_a_comm_hook_habits_are_told_and_outlive_the_new_plan():
    model, steps = wrapped()
    steps(2, unruly)
    model.register_comm_hook(None, lambda _, bucket: default_hooks.allreduce_hook(None, bucket))
    steps(3, unruly)
    assert causes(model)[-1][:2] == (3, "route")
    assert "up to 3 times on ranks 1-2, in 4 of 4 rounds" in explained(model)  # But for the third.
    assert habits(model, "never") == dict.fromkeys(layer(2), [0, 1])


@pytest.mark.parametrize(("stage", "slow"), [(0, 1), (0, 2), (2, 1)])
def test_the_slowest_rank_is_found_though_it_loses_its_time_before_forward(stage, slow):
    store, key = dist.group.WORLD.get_group_store(), world.gather(uuid.uuid4().hex)[0]

    def program(model):
        step = f"{key}/{model.stats()['rounds']}"
        if world.rank() == slow:
            store.wait([f"{step}/{rank}" for rank in ALL if rank != slow])
            time.sleep(0.1)
        tell = in_backward(lambda: store.set(f"{step}/{world.rank()}", ""))
        loss_of(model(batch(), [tell, 0, 1, 2, 3])).backward()

    model, steps = wrapped(stage)
    steps(4, program)
    assert model.stats()["slowest_rank"] == slow
    assert f"The slowest is rank {slow}. On average over rounds 2-4" in explained(model)


def test_a_rank_that_has_joined_is_not_said_to_lack_gradients():
    model = bucketred.DDP(Chain(), strict=True)
    uneven.train_unevenly(model, uneven.sgd(model.parameters()), model.join(), uneven.ordinary)
    stats = model.stats(detail=True)
    assert stats["habits"] == [] and stats["waits"]["empty_rounds"] == [3, 0, 5]
    assert "ranks 0, 2 had no backward in 3 to 5 rounds" in explained(model)


@pytest.mark.ranks(3, exact=True, dying=(0,))
def test_after_a_loss_the_ranks_keep_their_numbers_and_the_regroup_is_a_cause():
    model, steps = wrapped(min_ranks=2)
    steps(3, unruly)
    world.gather(None)
    if world.rank() == 0:
        die()
    steps(3, unruly)
    assert (4, "regroup", []) in causes(model)
    assert habits(model, "repeated") == dict.fromkeys(layer(1), [1, 2])
    assert habits(model, "never") == dict.fromkeys(layer(2), [1])
    assert model.stats(detail=True)["waits"]["ranks"] == [1, 2]


def test_without_detail_all_but_the_recent_rounds_is_a_number():
    model = wrapped()[0]
    unruly(model)
    stats = model.stats()
    numbers = [*stats.pop("recent")[0].values(), *stats.values()]
    assert all(isinstance(each, int | float) for each in numbers)
    assert stats["slowest_rank"] in range(-1, world.size()) and stats["exposed_seconds"] > 0
