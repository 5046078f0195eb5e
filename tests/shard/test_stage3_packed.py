"""Frozen integers and wrappers at stage 3, without the libraries that make them, and the warning
about what stays whole."""

import copy
import warnings

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.checkpoints import shared_folder
from support.stage3 import on_every_gather_backend, shard


class Scaled(torch.Tensor):
    """Eight bits for each element, and a scale for each eight."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, bits, scales, gain):
        self = torch.Tensor._make_wrapper_subclass(cls, bits.shape, device=bits.device)
        self.bits, self.scales, self.gain = bits, scales, gain
        return self

    def __tensor_flatten__(self):
        return ["bits", "scales", "gain"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func in (torch.ops.aten.detach.default, torch.ops.aten.clone.default), func
        return Scaled(*map(func, (args[0].bits, args[0].scales, args[0].gain)))

    def values(self):
        return (self.bits.reshape(-1, 8) * self.scales * self.gain).view(self.shape)


class Packed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        place = world.device()
        bits = torch.randint(-9, 9, (136, 128), dtype=torch.int8).T
        parts = bits, torch.rand(128 * 17, 1) / 99, torch.rand(())
        self.weight = nn.Parameter(Scaled(*(each.to(place) for each in parts)), False)
        self.order = nn.Parameter(torch.randint(136, (17001,)).to(place), False)
        self.mask = nn.Parameter((torch.rand(17001) > 0.5).to(place), False)
        self.head = nn.Linear(136, 136).to(place)

    def forward(self, x):
        y = self.head(self.head(x) @ self.weight.values().T @ self.weight.values())
        return (y[:, self.order] * self.mask).square().mean()


def batch():
    return torch.linspace(-1, 1, 2 * 136).view(2, 136).to(world.device())


@on_every_gather_backend
@pytest.mark.parametrize("offloads", [False, True])
def test_integers_and_wrappers_are_sharded_saved_and_edited(offloads):
    module, alone = Packed(world.rank()), Packed(0)
    kind = torch.optim.Adafactor if offloads else torch.optim.SGD
    optimizer = kind(module.parameters(), 0.1)
    model, optimizer = shard(module, optimizer, offload_parameters=offloads, check_replicas_every=1)
    for tensor in (module.order, module.mask, module.weight.bits, module.weight.scales):
        with pytest.raises(RuntimeError, match="is sharded"):
            tensor.data_ptr()
    for each, its_optimizer in (
        (model, optimizer),
        (alone, kind(alone.parameters(), 0.1)),
    ):
        each(batch()).backward()
        its_optimizer.step()
    expected = alone(batch())
    torch.testing.assert_close(model(batch()), expected)
    torch.testing.assert_close(copy.deepcopy(module)(batch()), expected)
    for state in (module.state_dict(), bucketred.full_state_dict(model)):
        assert torch.equal(state["weight"].values(), alone.weight.values().cpu())
        assert torch.equal(state["mask"], alone.mask.cpu())

    with shared_folder() as folder:
        bucketred.save(folder, model, optimizer)
        with model.gathered(edit=True):
            for tensor in (module.weight.bits, module.weight.gain, module.order):
                tensor.fill_(1 + world.rank())
        assert torch.equal(
            module.weight.values(), alone.weight.scales.expand(-1, 8).reshape(128, -1)
        )
        bucketred.load(folder, model, optimizer)
        torch.testing.assert_close(model(batch()), expected)
        bucketred.load(folder, whole := bucketred.DDP(Packed(7)))
        torch.testing.assert_close(whole(batch()), expected)
    with pytest.raises(bucketred.Error, match="weight is sharded at stage 3"):
        bucketred.DDP(module)


@pytest.mark.ranks(2, least=2)
def test_the_parts_of_a_whole_wrapper_take_the_values_of_rank_0():
    model = bucketred.DDP(module := Packed(world.rank()))
    assert torch.equal(module.weight.values(), Packed(0).weight.values())
    with model.gathered(edit=True):
        module.weight.gain.fill_(3 + world.rank())
    assert module.weight.gain == 3


@pytest.mark.ranks(2)
def test_a_large_parameter_that_stays_whole_is_named_once_with_its_bytes():
    class Unknown(nn.Parameter):
        pass

    def said(action):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        messages = [str(each.message) for each in caught if "whole" in str(each.message)]
        assert world.rank() == 0 or not messages
        return world.gather(messages)[0]

    def train():
        module.sharded(torch.ones(128, device=world.device())).sum().backward()

    module = nn.Module()
    module.rnn, module.table = nn.RNN(4, 128), nn.Embedding(300, 64, max_norm=1)
    module.kept, module.sharded = nn.Linear(128, 128), nn.Linear(128, 128)
    module.to(world.device())
    module.odd = Unknown(torch.zeros(20000, device=world.device()), requires_grad=False)
    (message,) = said(lambda: shard(module, keep_whole=module.kept))
    for named in ("rnn.weight_hh_l0 (65536 bytes)", "table.weight (76800 bytes)", "odd (80000 b"):
        assert named in message
    assert message.count(" bytes)") == 3
    assert not said(lambda: (shard(module, keep_whole=module.kept), train()))

    module.late = nn.Parameter(torch.zeros(30000, device=world.device()))
    (message,) = said(train)
    assert "late (120000 bytes)" in message and message.count(" bytes)") == 1
    assert not said(train)
    module.late = nn.Parameter(module.late.detach().clone())
    assert not said(train)
