"""Ways to spread a job over cards and groups, which need more cards than ranks."""

import pytest
import torch
import torch.distributed as dist

import bucketred
import simulated_card
from support import world
from support.checkpoints import shared_path
from support.models import SMALL_BUCKETS, Chain, along
from support.oracle import Twins
from support.sharded import ShardedTwins

pytestmark = pytest.mark.ranks(2, exact=True, transports=("card",))

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def twins_of(module, stage, **options):
    options["bucket_cap_mb"] = SMALL_BUCKETS
    return ShardedTwins(module, stage, **options) if stage else Twins(module, **options)


class OnTwoCards(Chain):
    def to(self, device):
        super().to(device)
        self.layers[1].to(torch.device("cuda", device.index + 2))
        return self


@every_stage
def test_a_module_may_span_two_cards(stage):
    def across(_, x):
        return x.to(torch.device("cuda", (x.device.index + 2) % 4))

    twins = twins_of(OnTwoCards().to(world.device()), stage)
    twins.steps(4, along(0, across, 1, across, 2, 3))
    assert len({each.device for each in twins.module.parameters()}) == 2


@every_stage
def test_a_script_that_never_sets_its_device_stays_on_its_modules_card(stage):
    simulated_card.counts()
    with torch.cuda.device(3):
        twins = twins_of(Chain(), stage)
        twins.steps(3)
        with shared_path() as path:
            bucketred.save(path, twins.model)
            bucketred.load(path, twins.model)
    counts = simulated_card.counts()
    assert counts["allocations"] == counts[f"allocations: card {world.rank()}"] > 0


@every_stage
@pytest.mark.parametrize("kind", ["gloo", "both_back_ends", "bound_to_its_card"])
def test_any_group_that_torch_offers_for_cards_will_do(kind, stage):
    options = {
        "gloo": {"backend": "gloo"},
        "both_back_ends": {"backend": "cpu:gloo,cuda:nccl"},
        "bound_to_its_card": {"device_id": world.device()},
    }
    twins_of(Chain(), stage, process_group=dist.new_group(**options[kind])).steps(4)
