"""A wrapped stage of torch's pipelining has the mean gradient when its schedule's step returns."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.models import WIDTH, linear, loss_of, randn
from support.oracle import assert_mean, gradients

pytestmark = pytest.mark.ranks(2, least=2, device="cpu", backend="gloo")

CHUNKS = 4


def attached(module):
    return bucketred.attach(DistributedDataParallel(module))


def stages_of(parts, wrap):
    """Each rank has a whole pipeline."""
    own = [dist.new_group([rank]) for rank in range(world.size())][world.rank()]
    piece = torch.zeros(2, WIDTH)
    return [
        pipelining.PipelineStage(
            wrap(part),
            number,
            len(parts),
            world.device(),
            input_args=piece.clone().requires_grad_(number > 0),
            output_args=piece.clone().requires_grad_(),
            group=own,
        )
        for number, part in enumerate(parts)
    ]


def two_parts():
    torch.manual_seed(0)
    parts = nn.Sequential(*(nn.Sequential(linear(), nn.Tanh(), linear()) for _ in range(2)))
    torch.manual_seed(1 + world.rank())
    return parts, copy.deepcopy(parts)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("ScheduleInterleavedZeroBubble", bucketred.DDP),
        ("ScheduleInterleavedZeroBubble", attached),
        ("ScheduleZBVZeroBubble", bucketred.DDP),
        ("ScheduleDualPipeV", bucketred.DDP),
        ("ScheduleInterleaved1F1B", bucketred.DDP),
    ],
)
def test_each_stage_has_one_round_a_step_and_the_mean_before_any_clipping(name, wrap):
    parts, plain = two_parts()
    stages = stages_of(parts, wrap)
    schedule = getattr(pipelining, name)(stages, CHUNKS, loss_fn=lambda output, _: loss_of(output))
    optimizer = torch.optim.SGD(parts.parameters(), lr=0.1)
    for step in range(3):
        rows = randn(2 * CHUNKS, WIDTH)
        optimizer.zero_grad(set_to_none=step != 2)
        schedule.step(rows, target=torch.zeros(2 * CHUNKS))
        plain.load_state_dict(parts.state_dict())
        plain.zero_grad()
        loss_of(plain(rows)).backward()
        assert_mean(gradients(parts), gradients(plain))
        assert [stage.submod.stats()["rounds"] for stage in stages] == [step + 1] * 2
        optimizer.step()


@pytest.mark.parametrize("name", ["ScheduleInterleavedZeroBubble", "ScheduleInterleaved1F1B"])
def test_what_a_stages_own_weight_backward_adds_is_averaged(name):
    parts, plain = two_parts()
    stages = stages_of(parts, bucketred.DDP)
    for stage, part in zip(stages, parts, strict=True):
        stage.dw_builder = lambda bias=part[0].bias: lambda: bias.grad.add_(world.rank())
    schedule = getattr(pipelining, name)(stages, CHUNKS, loss_fn=lambda output, _: loss_of(output))
    rows = randn(2 * CHUNKS, WIDTH)
    schedule.step(rows, target=torch.zeros(2 * CHUNKS))
    loss_of(plain(rows)).backward()
    for part in plain:
        part[0].bias.grad += world.rank()
    assert_mean(gradients(parts), gradients(plain))
