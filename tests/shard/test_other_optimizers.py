"""The optimizers of transformers, bitsandbytes, torchao and schedulefree, against themselves in one
process."""

import functools
import importlib
import sys

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.engines import LOW_BIT
from support.models import Bag, randn
from support.sharded import ShardedTwins, all_stages, assert_balanced, assert_unchanged, weights_of

pytestmark = pytest.mark.skipif(not LOW_BIT.exists(), reason="`make test-long` installs them")
on_two_ranks = pytest.mark.ranks(2, exact=True, device="cpu")


def _import(name):
    if str(LOW_BIT) not in sys.path:
        sys.path.append(str(LOW_BIT))
    return importlib.import_module(name)


def _bag():
    shapes = {"table": (96, 64), "wide": (64, 128), "odd": (67, 71), "tall": (256, 16)}
    shapes |= {"idle": (64, 64), "small": (3, 5), "bias": (700,)}
    return Bag(**{name: randn(*shape) for name, shape in shapes.items()})


def _backward(model):
    """The mean on two ranks is exact in bf16, so both twins quantise the same bits."""

    def loss(bag):
        used = (p for name, p in bag.named_parameters() if name != "idle")
        return sum((p * torch.randint(-8, 8, p.shape).to(p.dtype) / 16).sum() for p in used)

    model(loss).backward()


def _in_two_groups(kind, **options):
    return lambda ps: kind([{"params": ps[:3]}, {"params": ps[3:], "lr": 0.02}], lr=0.01, **options)


@on_two_ranks
@all_stages
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_bitsandbytes_steps_with_its_overrides(stage):
    library = _import("bitsandbytes.optim")
    manager = library.GlobalOptimManager.get_instance()
    cases = [("AdamW8bit", None), ("PagedAdamW8bit", torch.bfloat16), ("Lion8bit", None)]
    for name, dtype in cases:

        def make(parameters, name=name):
            holder = nn.Module()
            holder.table = parameters[0]
            manager.register_module_override(holder, "table", {"optim_bits": 32})
            manager.override_config(parameters[1], "lr", 0.05)
            return _in_two_groups(getattr(library, name))(parameters)

        manager.initialize()
        twins = ShardedTwins(_bag(), stage, make, dtype=dtype)
        twins.steps(3, _backward)
        assert_balanced(twins)
        states = [twins.optimizer.state.get(p) for p in (twins.module.table, twins.module.wide)]
        types = world.gather([state and state["state1"].dtype for state in states])
        assert [a or b for a, b in zip(*types, strict=True)] == [torch.float32, torch.uint8]


@on_two_ranks
@all_stages
def test_torchao_steps_with_its_quantised_state_and_tensor_rates(stage):
    library = _import("torchao.optim")
    for name, dtype in [("AdamW8bit", torch.bfloat16), ("AdamW4bit", None), ("AdamWFp8", None)]:
        twins = ShardedTwins(_bag(), stage, _in_two_groups(getattr(library, name)), dtype=dtype)

        def grow(module, optimizer):
            module.added = nn.Parameter(randn(32, 128))
            optimizer.add_param_group({"params": module.added, "lr": 0.03})

        twins.change(grow)
        optimizers = twins.optimizer, twins.oracle.optimizer
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        with torch.compiler.set_stance("force_eager"):  # To compile its step takes a minute.
            for _ in range(3):
                twins.steps(1, _backward)
                for each in schedulers:
                    each.step()
        assert_balanced(twins)


@on_two_ranks
@all_stages
def test_the_adafactor_of_transformers_steps_with_its_schedule(stage):
    library = _import("transformers.optimization")
    schedules = []

    def make(parameters):
        optimizer = library.Adafactor([{"params": parameters[:2]}, {"params": parameters[2:]}])
        schedules.append(library.AdafactorSchedule(optimizer))
        return optimizer

    twins = ShardedTwins(_bag(), stage, make)
    schedules.append(library.AdafactorSchedule(twins.optimizer))
    for _ in range(2):
        twins.run(_backward)
        twins.update()
        for each in schedules:
            each.step()
        rates = [list(map(float, each.get_last_lr())) for each in schedules]
        assert rates[1] == rates[2] == pytest.approx(rates[0]) and min(rates[0]) > 0
        twins.zero_grad()
    assert_balanced(twins)


@on_two_ranks
@all_stages
def test_schedule_free_optimizers_train_and_evaluate(stage):
    library = _import("schedulefree")
    cases = [
        (functools.partial(library.AdamWScheduleFree, warmup_steps=3), torch.bfloat16),
        (functools.partial(library.RAdamScheduleFree, silent_sgd_phase=False), None),
        (library.SGDScheduleFree, None),
    ]
    for kind, dtype in cases:

        def make(parameters, kind=kind):
            optimizer = _in_two_groups(kind, weight_decay=0.1)(parameters)
            optimizer.train()
            return optimizer

        bag = _bag()
        bag.large = nn.Parameter(randn(400, 400))  # The step takes several calls.
        twins = ShardedTwins(bag, stage, make, dtype=dtype)

        def switch(optimizer, mode, twins=twins):
            getattr(optimizer, mode)()
            getattr(twins.oracle.optimizer, mode)()
            for parameter in twins.plain.parameters():
                parameter.data.copy_(twins.oracle.master_of(parameter))
            return twins.check()

        twins.steps(3, _backward)
        if world.is_last():
            twins.optimizer.train()  # It is in that mode, so it needs no other rank.
        trained = weights_of(bag)
        with torch.inference_mode():
            twins.optimizer.eval()
        averaged = switch(twins.optimizer, "eval")
        assert not torch.equal(averaged["wide"], trained["wide"])

        _backward(twins.model)
        with pytest.raises(Exception, match="not in train mode"):
            twins.optimizer.step()
        twins.optimizer.zero_grad()
        assert_unchanged(bag, averaged)
        switch(twins.original, "train")
        twins.steps(1, _backward)

        def grow(module, optimizer):  # The new group is not in the mode of the others.
            module.added = nn.Parameter(randn(400, 400))
            optimizer.add_param_group({"params": module.added})

        twins.change(grow)
        twins.steps(1, _backward)
        groups = zip(twins.optimizer.param_groups, twins.oracle.optimizer.param_groups, strict=True)
        for ours, plain in groups:
            assert {**ours, "params": None} == {**plain, "params": None}

    closure = library.AdamWScheduleFreeClosure((bag := _bag()).parameters())
    with pytest.raises(bucketred.Error, match="Use AdamWScheduleFree, with its train"):
        bucketred.shard(bag, closure, stage, per_tensor=True)
