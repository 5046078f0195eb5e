"""What an engine makes of backwards and `zero_grad` calls around its step.

Each loss is one element of a weight, and SGD has a rate of 1, so the weight shows what became of
each gradient. tests/frameworks/test_deepspeed_itself.py runs `CLEARS` and `PROGRAMS` on DeepSpeed.
"""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bucketred
from support import world
from support.engines import CLEARS, PROGRAMS, STAGES, Dials, dials_config

pytestmark = pytest.mark.ranks(2, least=2)


def start(stage, micro_batches=1, module=None, **more):
    module = module or Dials().to(world.device())
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    settings = dials_config(stage, micro_batches, **more)
    return bucketred.initialize(model=module, optimizer=optimizer, config=settings)[0]


def fp16(power):
    return {"fp16": {"enabled": True, "initial_scale_power": power, "hysteresis": 1}}


def moved(engine):
    return (-bucketred.full_state_dict(engine)["inner.weight"][0, :4]).tolist()


@pytest.mark.also_on_card
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_count_as_in_deepspeed(name, stage):
    program, expected = PROGRAMS[name]
    for who, clear in CLEARS.items():
        program(engine := start(stage, 2), clear)
        assert moved(engine) == expected(stage, who), who


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("is_plain", [False, True], ids=["engine.backward", "plain"])
def test_zero_grad_clears_what_another_engines_loss_has_left(stage, is_plain):
    def backward(engine, loss):
        loss.backward() if is_plain else engine.backward(loss)

    for who, clear in CLEARS.items():
        generator, critic = start(stage), start(stage)
        for _ in range(2):
            backward(generator, generator(0) + critic(1))
            generator.step()
            clear(critic)
            if world.rank() == 0:
                backward(critic, critic(2))
            critic.step()
        assert moved(generator) == [2, 0, 0, 0], who
        assert moved(critic) == [0, 0, 2 / world.size(), 0], who


@pytest.mark.parametrize("stage", STAGES)
def test_zero_grad_clears_a_backward_that_was_only_for_the_inputs(stage):
    engine = start(stage)
    for clear in CLEARS.values():
        engine(0).backward()
        clear(engine)
        engine.backward(engine(1))
        engine.step()
    assert moved(engine) == [0, len(CLEARS), 0, 0]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_voided_step_drops_the_gradients_that_zero_grad_would_not(stage):
    engine = start(stage, 2)
    engine.backward(engine(0))
    engine.step()
    engine.zero_grad()
    engine.abort_step()
    for number in (1, 2):
        engine.backward(engine(number))
        engine.step()
    assert moved(engine) == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize("stage", [0, 2])
def test_a_void_that_a_plain_backward_meets_restarts_every_engines_count(stage):
    engines = first, second = start(stage, 2), start(stage, 2)

    def micro_batch(number):
        (first(number) + second(number)).backward()
        first.step(), second.step()

    micro_batch(0)
    if world.rank() == 0:
        first.abort_step()
    else:
        with pytest.raises(bucketred.StepAborted):
            micro_batch(1)
    assert [engine.micro_steps for engine in engines] == [0, 0]
    micro_batch(2), micro_batch(3)
    assert moved(first) == moved(second) == [0, 0, 0.5, 0.5]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("more", [{}, fp16(6)], ids=["fp32", "fp16"])
def test_every_kind_of_plain_backward_is_divided_once(stage, more):
    engine, one = start(stage, 2, **more), torch.ones((), requires_grad=True, device=world.device())
    for _ in range(2):
        engine.module(0).backward()
        checkpoint(lambda x: engine(1) * x, one, use_reentrant=True).backward()
        if world.rank() == 0:
            engine.scale(engine(2)).backward()
            engine(3).backward()
        else:
            engine.backward(engine(2) + engine(3))
        engine.step()
    assert moved(engine) == [1, 1, 1, 1]
    assert torch.autograd.grad(engine(0) * one, one)[0] == -1


@pytest.mark.also_on_card
def test_a_plain_backward_in_fp16_keeps_gradients_that_only_the_scale_saves():
    engine, tiny = start(2, **fp16(15)), 2.0**-30
    engine.optimizer.param_groups[0]["lr"] = 1 / tiny
    x = torch.zeros((), device=world.device(), requires_grad=True)
    (engine(0) * tiny).backward()
    (engine(1, x) * tiny).backward()
    (checkpoint(lambda y: engine(2, y), x, use_reentrant=True) * tiny).backward()
    engine.step()
    assert moved(engine) == [1, 1, 1, 0] and x.grad == 2 * tiny


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "types", [({}, {}), (fp16(3), fp16(9)), (fp16(9), {}), ({}, fp16(9))], ids=str
)
def test_one_loss_serves_two_engines_and_is_divided_by_the_one_that_is_called(stage, types):
    first, second = start(stage, 4, **types[0]), start(stage, 2, **types[1])
    for number in range(4):
        second.backward(first(number) + second(number))
        first.step(), second.step()
    assert moved(first) == moved(second) == [0.5] * 4


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("is_plain", [False, True], ids=["engine.backward", "plain"])
def test_two_engines_keep_a_shared_loss_from_zero_grad_before_their_steps(stage, is_plain):
    engines = first, second = start(stage), start(stage)
    for number in range(2):
        loss = first(number) + second(number)
        loss.backward() if is_plain else second.backward(loss)
        for engine in engines:
            engine.zero_grad()
            engine.step()
    assert moved(first) == moved(second) == [1, 1, 0, 0]


def test_an_engine_that_is_only_ever_cleared_as_a_critic_raises_on_all():
    first, second = start(2), start(2)
    with pytest.raises(bucketred.Error, match="nothing is being trained.*no zero_grad"):
        for _ in range(10):
            second.backward(first(0) + second(0))
            second.step()
            first.zero_grad()
            first.step()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("more", [{}, fp16(6)], ids=["fp32", "fp16"])
def test_a_backward_that_goes_on_from_a_detached_output_is_not_divided_again(stage, more):
    engine = start(stage, 2, **more)
    for number in range(2):
        cut = (output := engine(number).expand(2)).detach().requires_grad_()
        engine.backward(cut.mean())
        output.backward(cut.grad)
        engine.step()
    assert moved(engine) == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize("more", [{}, fp16(6)], ids=["fp32", "fp16"])
def test_a_backward_that_goes_on_is_divided_once_whatever_came_before_it(more):
    engine = start(2, 2, **more)
    for _ in range(2):
        outputs = [engine(number).expand(2) for number in range(3)]
        cuts = [output.detach().requires_grad_() for output in outputs]
        engine.backward(cuts[0].mean())
        engine.backward(engine(3))
        engine.scale(cuts[1].mean()).backward()
        cuts[2].mean().backward()
        cuts[0].mean().backward()
        for output, cut in zip(outputs, cuts, strict=True):
            output.backward(cut.grad)
        engine.step()
    assert moved(engine) == [2, 1, 1, 1]


@pytest.mark.parametrize("stage", [0, 2])
def test_a_plain_backward_through_two_engines_is_divided_for_each(stage):
    first, second = start(stage, 4), start(stage, 2)
    for number in range(4):
        second(number, first(number)).backward()
        first.step(), second.step()
    assert (moved(first), moved(second)) == ([0.25] * 4, [0.5] * 4)


@pytest.mark.also_on_card
@pytest.mark.parametrize("stage", STAGES)
def test_ranks_may_have_different_numbers_of_losses_in_a_micro_batch(stage):
    engine = start(stage)
    for _ in range(2):
        for number in range(3 if world.rank() == 0 else 0):
            engine.backward(engine(number))
        engine.step()
    assert moved(engine) == [2 / world.size()] * 3 + [0]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("more", [{}, fp16(6)], ids=["fp32", "fp16"])
def test_a_step_whose_losses_have_no_graph_on_any_rank_raises_on_all(stage, more):
    def constant():
        return torch.zeros(())

    def leaf():
        return torch.zeros((), requires_grad=True)

    def step(loss):
        for _ in range(2):
            if world.rank() == 0:
                engine.backward(loss())
            engine.step()

    for loss, skips in ((constant, 0), (leaf, 2)):
        engine = start(stage, 2, **more)
        for _ in range(skips):
            step(loss)
        with pytest.raises(bucketred.Error, match="rank 0 has no graph.*use_reentrant=False"):
            step(loss)
    engine = start(stage, 2, **more)
    step(lambda: engine(0))
    step(leaf)  # A script's way to skip a bad batch.
    with pytest.raises(bucketred.Error, match="has no graph"):
        step(constant)


@pytest.mark.parametrize("stage", STAGES)
def test_a_job_that_never_calls_backward_raises_on_all(stage):
    engine = start(stage)
    with pytest.raises(bucketred.Error, match="nothing is being trained"):
        for _ in range(10):
            if world.rank() == 0 or stage == 3:
                engine(0)
            engine.step()


@pytest.mark.filterwarnings("ignore:The gradients are not finite")
@pytest.mark.parametrize(
    "more", [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 8}}], ids=str
)
def test_a_job_whose_every_step_is_skipped_raises_on_all(more):
    engine = start(2, **more)
    with pytest.raises(bucketred.Error, match="not been finite for 10 steps"):
        for _ in range(10):
            engine.backward(engine(0) * (math.nan if world.is_last() else 1))
            engine.step()
