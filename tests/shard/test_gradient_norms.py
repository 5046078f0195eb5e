"""`p.grad.norm()` and torch's own clipping on sharded gradients."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from support import world
from support.models import Bag, randn, weigh_all
from support.sharded import ShardedTwins, all_stages, assorted, sharded_chain

on_two = pytest.mark.ranks(2, least=2)

STATISTICS = [
    lambda g: g.detach().double().norm(),
    lambda g: g.flatten().norm(0),
    lambda g: g.cpu().abs().norm(math.inf),
    lambda g: (g.data**2).sum().sqrt(),
    lambda g: torch.sum(g * g),
    lambda g: (g.abs() * g / 2).mean(),
    lambda g: g.abs().max(),
    lambda g: g.min(),
    lambda g: (g > 0).sum(),
    lambda g: (g.isnan() | g.isinf()).any(),
    lambda g: g.isfinite().all(),
]


def nonempty(model):
    return [each for each in model.parameters() if each.numel()]


@pytest.mark.ranks(3)
@all_stages
def test_norms_and_torchs_clipping_are_those_of_the_whole_mean(stage):
    twins = ShardedTwins(assorted(), stage)
    for order, foreach in [(2, None), (1, True), (3.5, False), (math.inf, True), (math.inf, None)]:
        twins.run(weigh_all)
        twins.oracle.average()
        found = []
        for model in (twins.model, twins.plain):
            outside = nn.Parameter(torch.zeros(3, device=world.device()))
            outside.grad = torch.ones_like(outside)
            first, *rest = parameters = nonempty(model)
            gradients = [each.grad for each in parameters]
            read = [each.data.norm(order) for each in gradients]
            read += [first.grad.norm(), first.grad.norm(0), first.grad.norm(-math.inf)]
            read += [torch.linalg.vector_norm(first.grad, keepdim=True, dtype=torch.float64)]
            read += [nn.utils.get_total_norm(gradients, order, foreach=foreach)]
            read += [nn.utils.clip_grad_norm_([outside, *rest], 0.1, order, foreach=foreach)]
            read += [take(each) for each in gradients for take in STATISTICS if order == 2]
            first.grad.clamp_(-0.01, 0.01)
            read += [nn.utils.clip_grad_norm_(parameters, 0.01, order, foreach=foreach)]
            found.append([*read, outside.grad])
        torch.testing.assert_close(*found)
        twins.update()
        twins.zero_grad()


@on_two
@pytest.mark.also_on_card
def test_the_norm_is_without_the_loss_scale_and_an_overflow_still_skips_the_step():
    twins = ShardedTwins(Bag(wide=randn(67, 45)), 2, dtype=torch.float16, initial_loss_scale=64)
    optimizer, weight = twins.optimizer, twins.module.wide
    for order, bad in [(2, math.inf), (math.inf, math.nan), (2, 3.0)]:
        (slopes := torch.full_like(weight, 3.0))[-1, -1] = bad
        optimizer.scale_loss((weight.float() * slopes).sum()).backward()
        assert weight.grad.isfinite().all() == (bad == 3)
        norms = [weight.grad.float().norm(order), nn.utils.clip_grad_norm_([weight], 1.0, order)]
        expected = [bad * math.sqrt(67 * 45)] * 2
        assert list(map(float, norms)) == pytest.approx(expected, nan_ok=True)
        clipped = optimizer.clip_grad_norm_(math.inf)
        optimizer.step()
        assert optimizer.step_was_skipped == (bad != 3)
        optimizer.zero_grad()
    assert clipped.item() == pytest.approx(1)


@on_two
def test_clipping_many_parameters_takes_one_exchange():
    twins, calls = ShardedTwins(Bag(**{f"p{n}": randn(2) for n in range(40)}), 2), []
    twins.run(weigh_all)
    with pytest.MonkeyPatch.context() as patch:
        real = dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *args: calls.append(real(*args)))
        nn.utils.clip_grad_norm_(twins.model.parameters(), 0.01, foreach=False)
        for parameter in twins.model.parameters():
            nn.utils.clip_grad_norm_(parameter, 1e-4)
    assert len(calls) == 1


@on_two
def test_the_norm_has_what_a_local_backward_has_added():
    def locally(model):
        with model.no_sync():
            weigh_all(model)

    twins = ShardedTwins(assorted(), 1)
    twins.run(weigh_all)
    twins.module.wide.grad.norm()
    twins.run(locally)
    twins.oracle.average()
    torch.testing.assert_close(twins.module.wide.grad.norm(), twins.plain.module.wide.grad.norm())
    twins.update()


@on_two
@all_stages
def test_a_norm_on_one_rank_raises_on_all_with_the_fix(stage):
    twins = sharded_chain(stage)
    twins.run()
    gradient = twins.module.layers[0].weight.grad
    with pytest.raises(bucketred.MismatchError, match="norm of .grad .all ranks take it"):
        gradient.norm() if world.rank() == 0 else twins.optimizer.step()
    twins.update()
    twins.zero_grad()
    with pytest.raises(bucketred.Error, match="has been cleared"):
        gradient.norm()
    twins.run()
    weight = twins.module.layers[0].weight
    weight.grad = weight.grad.abs()
    with pytest.raises(bucketred.Error, match="assigning a function of it"):
        twins.optimizer.step()
