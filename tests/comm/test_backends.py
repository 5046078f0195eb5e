"""Our communicators come from torch's registered creators, which from 2.15 bind NCCL to a card."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d

import bucketred
from bucketred import _compat
from support import commands, world
from support.models import WIDTH, Chain, linear, train
from support.oracle import Twins
from support.pool import DEADLINE_SECONDS
from support.scripts import two_ranks

needs_new_nccl = pytest.mark.skipif(
    not hasattr(c10d, "_nccl2_device") or not dist.is_nccl_available(),
    reason="needs a CUDA build of torch 2.15 or later",
)

# Torch's own creator runs, up to the constructor, which needs a driver. Gloo stands in for that.
WITHOUT_A_DRIVER = """
import torch, torch.distributed as dist

def construct(store, rank, size, options, device):
    print("lazy", options.lazy_init)
    return dist.ProcessGroupGloo(store, rank, size)

dist.distributed_c10d.ProcessGroupNCCL2, torch.cuda.device_count = construct, lambda: 1
import bucketred
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
"""


@needs_new_nccl
@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
@pytest.mark.parametrize("survives_loss", [False, True])
def test_the_new_nccl_gets_our_card_and_connects_at_its_first_collective(
    backend, survives_loss, monkeypatch
):
    seen = {}

    def construct(store, rank, size, options, device):
        seen.update(options=options, device=device, environment=dict(os.environ))
        return dist.ProcessGroupGloo(store, rank, size)

    monkeypatch.setattr(c10d, "ProcessGroupNCCL2", construct)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # As torchrun has it.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, card, timeout = dist.HashStore(), torch.device("cuda", 3), timedelta(seconds=7)
    spec = _compat.GroupSpec(store, "ours", [5], 0, timeout, True, card, survives_loss)
    group = _compat.construct_group(spec, {"cuda": backend}, {backend: store})

    options = seen["options"]
    assert seen["device"] == group._get_backend(card).bound_device_id == card
    assert options.lazy_init and options.is_high_priority_stream
    assert (options._timeout, options.global_ranks_in_group) == (timeout, [5])
    assert not options.enable_reconfigure
    assert (options.config.blocking == 0) == survives_loss
    waits = [
        seen["environment"].get(f"TORCH_NCCL_{name}")
        for name in ("BLOCKING_WAIT", "ASYNC_ERROR_HANDLING")
    ]
    assert waits == (["1", "0"] if survives_loss else [None, "1"])
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


@needs_new_nccl
@pytest.mark.parametrize("is_replacement", [False, True])
def test_a_replacements_default_group_does_not_wait_for_the_others(is_replacement):
    done = commands.python("-c", WITHOUT_A_DRIVER, BUCKETRED_REPLACEMENT=str(int(is_replacement)))
    assert (done.returncode, done.stdout.split()) == (0, ["lazy", str(is_replacement)]), done.stderr


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("c10d",))
def test_gloo_comes_from_its_registered_creator():
    names = []

    def create(common, options):
        names.append(common.group_id)
        assert common.global_ranks_in_group == list(range(world.size()))
        return dist.ProcessGroupGloo(common.store, common.group_rank, common.group_size)

    with mock.patch.dict(dist.Backend._plugins, GLOO=dist.Backend._BackendPlugin(create, True)):
        Twins(Chain()).steps(2)
    assert len(set(names)) == len(names) == 2  # The ledger's, and the gradients'.


RECONFIGURED = """
import sys, torch, torch.distributed as dist, bucketred

rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2, enable_reconfigure=True)

def reconfigure(number, members):
    store.set(f"{number}/{rank}", dist._get_reconfigure_handle())
    members = members if rank in members else [rank]
    handles = [store.get(f"{number}/{member}").decode() for member in members]
    dist._reconfigure(10 * number + members[0], handles).wait()

def mean(model):
    model.zero_grad()
    model(torch.full((1, 1), float(rank))).sum().backward()
    return module.weight.grad.item()

module = torch.nn.Linear(1, 1)
reconfigure(1, [1])
model = bucketred.DDP(module)
assert mean(model) == rank and model.ranks == [0]
reconfigure(2, [1, 0])
for called in (model, module):
    try:
        sys.exit(f"It has gone on alone, to {mean(called)}.")
    except bucketred.Error as error:
        assert "Wrap the module again" in str(error)
assert mean(bucketred.DDP(module)) == 0.5
"""


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch's reconfigure()")
def test_a_wrapper_refuses_a_reconfigured_group_and_a_new_one_takes_it(tmp_path):
    with two_ranks(RECONFIGURED, tmp_path / "store") as ranks:
        outputs = [rank.communicate(timeout=DEADLINE_SECONDS)[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs


class TwoCards(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = linear(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.second(self.first(x).to(self.second.weight.device))


@pytest.mark.ranks(2, exact=True, device="cuda", backend="nccl")
@pytest.mark.parametrize("options", [{}, {"min_ranks": 1}], ids=["plain", "min_ranks"])
def test_a_module_on_two_cards_trains_over_an_nccl_that_serves_one(options):
    if torch.cuda.device_count() < 4:
        pytest.skip("needs four cards")
    other, bound = torch.device("cuda", 2 + world.rank()), []

    def create(common, nccl_options):
        return dist.ProcessGroupNCCL(
            common.store, common.group_rank, common.group_size, nccl_options
        )

    def construct_and_note(*arguments):
        group = construct(*arguments)
        bound.append(group.bound_device_id)
        return group

    def wrap(module, **options):
        module.second.to(other)
        return bucketred.DDP(module, **options)

    construct = _compat.construct_group
    plugin = _compat.backend_plugin("nccl") or dist.Backend._BackendPlugin(create, True)
    with (
        mock.patch.dict(dist.Backend._plugins, NCCL=plugin),
        mock.patch.object(_compat, "construct_group", construct_and_note),
    ):
        Twins(TwoCards(), wrap, **options).steps(3, train)
    assert bound[-2:] == [world.device(), other]
