"""The step, state dicts and checkpoints follow any layout. See [Note: state layouts]."""

import pytest
import torch
from safetensors.torch import save_file

import bucketred
from bucketred._shard import local_optimizer
from bucketred._shard import optimizer as sharded_optimizer
from bucketred._shard.layout import FlatLayout, Region, StateLayout
from support import world
from support.checkpoints import assert_same, on_first, shared_path
from support.models import Bag, randn
from support.sharded import ShardedTwins, adamw, weights_of


class _WholeTensors(StateLayout):
    """The ranks own whole parameters in turn, whichever slices of their gradients they have."""

    def __init__(self, reducer):
        self._flat = FlatLayout(reducer)

    def region_of(self, shard):
        is_mine = shard.index % world.size() == world.rank()
        return Region(0, shard.parameter.numel() * is_mine, shard.parameter.shape)

    def update(self, shards, step):
        self._gradients, self._weights = {}, {}
        for number, shard in enumerate(shards):
            slices = sorted(world.gather((shard.start, world.rank(), shard.gradient())))
            whole = torch.cat([each for _, _, each in slices]).float() * shard.factor
            self._gradients[shard.index] = whole.view(shard.parameter.shape)
            step(number, number + 1)
        weights = {k: v for each in world.gather(self._weights) for k, v in each.items()}

        def write(begin, end):
            for shard in shards[begin:end]:
                own = weights[shard.index].reshape(-1)[shard.start : shard.stop]
                self._flat.write_weights(shard, own, is_master=True)

        self._flat.update(shards, write)

    def read_gradient(self, shard, buffer, offset, scale):
        return self._gradients[shard.index] * scale

    def read_weights(self, shard):
        region = self.region_of(shard)
        return region.view(shard.parameter.detach().flatten()[: region.stop].clone())

    def write_weights(self, shard, stepped, is_master):
        self._weights[shard.index] = stepped.detach()


def _adafactor(parameters):
    return torch.optim.Adafactor(parameters, lr=0.1)


def _twins(make_optimizer, layout=_WholeTensors, **options):
    module = Bag(wide=randn(67, 45), tall=randn(90, 11), small=randn(5), scalar=randn())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded_optimizer, "FlatLayout", layout)
        patch.setattr(local_optimizer, "_NEEDS_WHOLE_TENSORS", ())
        return ShardedTwins(module, 2, make_optimizer, elementwise=True, **options)


def _backward(model):
    """Its gradients and their mean on two ranks are exact in bf16."""

    def loss(module):
        return sum((p * torch.randint_like(p, -8, 8)).sum() for p in module.parameters())

    model(loss).backward()


def _take_over(twins, source):
    """The oracle of `source` goes on beside `twins`, which has loaded its state."""
    twins.oracle, twins.plain = source.oracle, source.plain
    twins.steps(2, _backward)


@pytest.mark.ranks(2, exact=True, device="cpu")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", ["checkpoint", "state_dict"])
@pytest.mark.filterwarnings("ignore:A sharded optimizer's state_dict")
def test_an_optimizer_that_needs_whole_tensors_steps_and_resumes_on_such_a_layout(dtype, how):
    first, second = _twins(_adafactor, dtype=dtype), _twins(_adafactor, dtype=dtype)
    first.steps(2, _backward)
    if how == "checkpoint":
        with shared_path() as path:
            bucketred.save(path, first.model, first.optimizer)
            bucketred.load(path, second.model, second.optimizer)
    else:
        second.module.load_state_dict(first.module.state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    _take_over(second, first)


@pytest.mark.ranks(2, exact=True, device="cpu")
@pytest.mark.parametrize("order", [1, -1], ids=["to whole tensors", "to slices"])
def test_a_checkpoint_moves_between_layouts(order):
    layouts = [FlatLayout, _WholeTensors][::order]
    first, second = (_twins(adamw, each, dtype=torch.bfloat16) for each in layouts)
    first.steps(2, _backward)
    with shared_path() as path:
        bucketred.save(path, first.model, first.optimizer)
        bucketred.load(path, second.model, second.optimizer)
    for name in weights_of(first.module):
        for key in ("master", "exp_avg"):
            assert_same(second.whole(name, key), first.whole(name, key))
    _take_over(second, first)


@pytest.mark.ranks(2, exact=True, device="cpu")
def test_masters_from_safetensors_follow_the_layout():
    twins = _twins(adamw, dtype=torch.bfloat16)
    values = {name: torch.randn(p.shape) for name, p in twins.module.named_parameters()}
    with shared_path() as path:
        on_first(lambda: save_file(values, path))
        bucketred.load_safetensors(path, twins.model, twins.optimizer)
    assert_same({name: twins.whole(name, "master") for name in values}, values)
