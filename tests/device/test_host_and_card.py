"""A model may keep some of its parameters on the host, and others on the card."""

import copy

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.models import WIDTH, loss_of
from support.oracle import Twins
from support.sharded import Oracle, all_stages, sgd

pytestmark = pytest.mark.ranks(2, 3, device="cuda", backend="nccl")

each_transport = pytest.mark.parametrize("transport", ["auto", "c10d"])


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        places = ["cpu", world.device()] * 2
        self.layers = nn.ModuleList(nn.Linear(5 * WIDTH, 5 * WIDTH, device=at) for at in places)

    def to(self, device):
        return self

    def forward(self, route):
        x = torch.randn(4, 5 * WIDTH)
        for layer in (self.layers[number] for number in route):
            x = layer(x.to(layer.weight.device)).tanh()
        return x


def step_of(model, step):
    route = [0, 1, 2, 3] if step < 3 else [[0, 3], [1, 2, 3], [2, 1]][(world.rank() + step) % 3]
    loss_of(model(route)).backward()


@each_transport
def test_the_mean_is_right(transport):
    twins = Twins(Split(), transport=transport, bucket_cap_mb=0.005)
    for step in range(6):
        twins.step(lambda model, step=step: step_of(model, step))


@all_stages
@each_transport
@pytest.mark.parametrize("offloads", [False, True], ids=["", "offloaded"])
def test_it_trains_sharded_as_in_one_process(offloads, transport, stage):
    module = Split()
    oracle = Oracle(copy.deepcopy(module), sgd)
    options = {"offload_parameters" if stage == 3 else "offload_optimizer": offloads}
    model, optimizer = bucketred.shard(
        module, sgd(module.parameters()), stage, transport=transport, bucket_cap_mb=0.005, **options
    )
    for step in range(6):
        for twin in (oracle.model, model):
            torch.manual_seed(100 * step + world.rank())
            twin.zero_grad()
            step_of(twin, step)
        optimizer.step()
        oracle.average()
        oracle.step()
    expected = {name: each.cpu() for name, each in oracle.model.module.state_dict().items()}
    torch.testing.assert_close(bucketred.full_state_dict(model), expected)
