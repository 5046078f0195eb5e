"""Ranks that are in different calls all get an error that says so, and none waits."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred._comm.agreement import agree
from support import world
from support.checkpoints import shared_path
from support.models import Chain, train

pytestmark = pytest.mark.ranks(2, 3, least=2, transports=("auto", "c10d"))


def message_on_all(action, kind=bucketred.MismatchError):
    with pytest.raises(kind) as caught:
        action()
    assert set(world.gather(str(caught.value))) == {str(caught.value)}
    return str(caught.value)


@pytest.mark.parametrize("call", [bucketred.save, bucketred.load])
def test_a_checkpoint_on_one_rank_inside_steps_is_a_mismatch_and_training_goes_on(call):
    model = bucketred.DDP(Chain(2), min_ranks=1)

    def loop():
        for step in model.steps(5):
            train(model)
            if step == 2 and world.rank() == 0:
                call(path, model)

    with shared_path() as path:
        assert "while the others went on training" in message_on_all(loop)
        for _ in model.steps(2):
            train(model)
        bucketred.save(path, model)
    assert len(model.ranks) == world.size()


@pytest.mark.also_on_card
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_call_that_meets_a_round_is_a_mismatch_that_names_both(stage):
    module = Chain(2)
    optimizer = torch.optim.SGD(module.parameters())
    model = bucketred.shard(module, optimizer, stage=stage)[0] if stage else bucketred.DDP(module)
    train(model)
    world.gather(None)
    lone = model.reducer._get_local_used_map
    message = message_on_all(lone if world.rank() == 0 else lambda: train(model))
    assert "different calls: _get_local_used_map() on rank 0, and a round of" in message


@pytest.mark.ranks(2, exact=True, transports=("auto",))
@pytest.mark.parametrize("options", [{}, {"min_ranks": 1}], ids=["plain", "min_ranks"])
@pytest.mark.parametrize("call", ["train", "save"])
def test_wrapping_on_one_rank_while_the_others_use_a_wrapper_is_a_mismatch(call, options, tmp_path):
    group = dist.new_group(backend="gloo")
    model = bucketred.DDP(Chain(2), process_group=group, **options)
    train(model)

    def diverge():
        if world.is_last():
            bucketred.DDP(Chain(1), process_group=group)
        train(model) if call == "train" else bucketred.save(tmp_path / "saved", model)

    assert "for another model on rank 1" in message_on_all(diverge)


def test_a_ledger_longer_than_the_first_frame_does_not_abort_the_process():
    many = nn.ParameterList(torch.ones(1, device=world.device()) for _ in range(19_000))
    model = bucketred.DDP(many)
    lone = model.reducer._get_local_used_map
    assert "different calls" in message_on_all(lone if world.is_last() else model.reduce)


def test_after_different_calls_that_launch_nothing_the_ranks_are_in_step():
    model = bucketred.DDP(Chain(2))
    channel = model._reducer.group.native
    message = message_on_all(lambda: agree(channel, "this()" if world.rank() else "that()"))
    assert "that() on rank 0, and this() on rank" in message
    assert agree(channel, "this()", 2 * world.rank()) == {r: 2 * r for r in range(world.size())}
    train(model)


@pytest.mark.parametrize(
    ("problem", "kind", "words"),
    [
        ("it is odd.", bucketred.MismatchError, "On rank 1, it is odd."),
        (bucketred.Error("It is odd."), bucketred.Error, "this() failed on rank 1: It is odd."),
        (bucketred.StepAborted("2 GiB"), bucketred.StepAborted, "memory on rank 1 (2 GiB)"),
    ],
    ids=["text", "error", "memory"],
)
def test_a_problem_on_one_rank_is_one_error_on_all(problem, kind, words):
    model = bucketred.DDP(Chain(1))
    channel, mine = model._reducer.group.native, problem if world.rank() == 1 else None
    assert words in message_on_all(lambda: agree(channel, "this()", problem=mine), kind)
