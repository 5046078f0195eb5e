"""Optimizers that need whole tensors, and lists of optimizers, make the update of one process."""

import math
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn, optim

import bucketred
from bucketred._shard import homes
from bucketred._shard.home_layout import Exchange
from support import world
from support.checkpoints import assert_same, on_first, shared_path
from support.models import Bag, Boom, randn
from support.oracle import assert_same_on_all_ranks
from support.sharded import (
    ShardedTwins,
    adafactor,
    all_stages,
    assert_balanced,
    assert_unchanged,
    muon_and_adamw,
    owned_states,
    weights_of,
)

also_on_card = pytest.mark.also_on_card
both_optimizers = pytest.mark.parametrize("make_optimizer", [muon_and_adamw, adafactor])


def _bag(dtype=torch.float32):
    shapes = {"wide": (45, 67), "tall": (90, 11), "idle": (20, 60), "frozen": (70, 50)}
    shapes |= {"small": (3, 5), "cube": (4, 9, 30), "pair": (700,), "scalar": (), "empty": (0, 4)}
    bag = Bag(**{name: randn(*shape, dtype=dtype) for name, shape in shapes.items()})
    bag.turned = nn.Parameter(randn(40, 33, dtype=dtype).t())
    filters = randn(12, 10, 3, 3, dtype=dtype)
    bag.filters = nn.Parameter(filters.contiguous(memory_format=torch.channels_last))
    bag.frozen.requires_grad_(False)
    return bag


def _loss(bag, unused=("idle",)):
    """Its gradients, and their sums and means, are exact in 16 bits."""

    def term(p):
        gradient = world.size() * torch.randint(-4, 5, p.shape) / 64
        return (p.double() * gradient.to(p.device)).sum()

    return sum(term(p) for name, p in bag.named_parameters() if name not in unused)


def _backward(model):
    model(_loss).backward()


def _accumulate(model):
    with model.no_sync():
        model(lambda bag: _loss(bag, ("idle", "tall") if world.rank() else ("idle",))).backward()
    _backward(model)


def _stepped(twins):
    return [p for group in twins.oracle.optimizer.param_groups for p in group["params"]]


def _homes(twins):
    table = twins.optimizer._table.owned
    return {name: table[p].home for name, p in twins.module.named_parameters() if p in table}


@pytest.mark.ranks(3, 2)
@all_stages
@both_optimizers
@also_on_card
def test_the_update_is_that_of_one_process_while_the_model_changes(stage, make_optimizer):
    twins = ShardedTwins(_bag(torch.float64), stage, make_optimizer)
    for _ in range(2):
        twins.run(_accumulate)
        norm = twins.optimizer.clip_grad_norm_(0.5)
        twins.optimizer.step()
        twins.oracle.average()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(_stepped(twins), 0.5))
        twins.oracle.step()
        twins.check()
        twins.zero_grad()
    assert_balanced(twins)
    before = {name: home for name, home in _homes(twins).items() if home is not None}
    assert "wide" in before and not before.keys() & {"idle", "frozen"}
    assert not any(map(twins.optimizer.state.get, [twins.module.idle, twins.module.frozen]))

    def grow(module, optimizer):
        module.frozen.requires_grad_(True)
        module.added = nn.Parameter(randn(80, 40, dtype=torch.float64))
        options = {"ns_steps": 2} if make_optimizer is muon_and_adamw else {}
        optimizer.add_param_group({"params": module.added, "lr": 0.03, **options})

    twins.change(grow)
    twins.steps(2, lambda model: model(lambda bag: _loss(bag, ("wide",))).backward())
    twins.steps(1, _backward)
    assert_balanced(twins)
    assert before.items() < _homes(twins).items() and _homes(twins)["added"] is not None
    assert world.gather(_homes(twins)) == [_homes(twins)] * world.size()


@pytest.mark.ranks(3)
@all_stages
@pytest.mark.parametrize(
    "make_optimizer, dtype, offloads",
    [
        (muon_and_adamw, torch.bfloat16, False),
        (muon_and_adamw, torch.float16, True),
        (adafactor, torch.float16, False),
        (adafactor, None, True),
    ],
)
@also_on_card
def test_masters_loss_scales_offload_and_edits(stage, make_optimizer, dtype, offloads):
    options = {"offload_parameters" if stage == 3 else "offload_optimizer": offloads}
    twins = ShardedTwins(
        _bag(), stage, make_optimizer, dtype=dtype, initial_loss_scale=2.0**6, **options
    )

    def scaled(model, factor=1):
        loss = model(_loss)
        (twins.optimizer.scale_loss(loss * factor) if model is twins.model else loss).backward()

    def check_masters():
        for name, parameter in twins.plain.module.named_parameters() if dtype else ():
            if parameter.requires_grad and parameter.numel():
                expected = twins.oracle.master_of(parameter).cpu()
                torch.testing.assert_close(twins.whole(name, "master"), expected)

    twins.steps(2, scaled)
    before = weights_of(twins.module)
    scaled(twins.model, math.inf if world.is_last() else 1)
    twins.optimizer.step()
    twins.optimizer.zero_grad()
    assert twins.optimizer.step_was_skipped
    assert_unchanged(twins.module, before)

    with twins.model.gathered(edit=True), torch.no_grad():
        for module in (twins.module, twins.plain.module):
            module.wide[3] = module.turned[:, 5] = 7.5
        twins.oracle.master_of(twins.plain.module.wide)[3] = 7.5
        twins.oracle.master_of(twins.plain.module.turned)[:, 5] = 7.5
    check_masters()
    twins.steps(1, scaled)
    check_masters()
    if offloads:
        assert all(v.is_cpu for state in twins.optimizer.state.values() for v in state.values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage, offloads", [(2, True), (3, False)])
@also_on_card
def test_masters_that_nobody_uses_leave_the_state_even_also_after_a_resume(stage, offloads):
    def start():
        bag = Bag(**{f"matrix{number}": randn(30, 40) for number in range(12)}, bias=randn(9))
        options = {"dtype": torch.bfloat16, "offload_optimizer": offloads}
        return ShardedTwins(bag, stage, muon_and_adamw, **options)

    def without(numbers):
        unused = [f"matrix{number}" for number in numbers]
        return lambda model: model(lambda bag: _loss(bag, unused)).backward()

    twins, resumed = start(), start()
    twins.steps(1, without(range(0, 12, 2)))
    assert_balanced(twins)
    masters = [each.master for each in owned_states(twins.optimizer).values()]
    sizes = world.gather(sum(each.numel() for each in masters if each is not None))
    assert max(sizes) - min(sizes) <= 30 * 40
    with shared_path() as path:
        bucketred.save(path, twins.model, twins.optimizer)
        bucketred.load(path, resumed.model, resumed.optimizer)
    resumed.oracle, resumed.plain = twins.oracle, twins.plain
    for unused in (range(0, 12, 2), range(0, 12, 4), ()):
        resumed.steps(1, without(unused))
        assert_balanced(resumed)
    for name, parameter in twins.plain.module.named_parameters():
        expected = twins.oracle.master_of(parameter).cpu()
        torch.testing.assert_close(resumed.whole(name, "master"), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_masters_from_safetensors_go_home(stage):
    twins = ShardedTwins(Bag(a=randn(67, 45).bfloat16(), b=randn(5).bfloat16()), stage, adafactor)
    values = {name: torch.randn(p.shape) for name, p in twins.module.named_parameters()}
    values = world.gather(values)[0]
    with shared_path() as path:
        on_first(lambda: save_file(values, path))
        bucketred.load_safetensors(path, twins.model, twins.optimizer)
    assert_same({name: twins.whole(name, "master") for name in values}, values)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [1, 3])
@also_on_card
def test_state_from_before_is_kept_and_a_rank_may_be_home_to_nothing(stage):
    def with_state(parameters):
        optimizers = muon_and_adamw(parameters)
        values = [each.detach().clone() for each in parameters]
        for parameter in parameters:
            parameter.grad = torch.arange(parameter.numel()).cos().view_as(parameter).to(parameter)
        for each in optimizers:
            each.step()
            each.zero_grad()
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data.copy_(value)
        return optimizers

    bag = Bag(wide=randn(45, 67, dtype=torch.float64), pair=randn(700, dtype=torch.float64))
    twins = ShardedTwins(bag, stage, with_state)
    assert sum(world.gather(bag.wide in twins.optimizer.state)) == 1
    twins.steps(2, _backward)


@pytest.mark.ranks(2)
def test_a_list_serves_the_schedulers_hooks_and_new_groups_of_its_members():
    calls, schedulers = [], []

    def scheduled(parameters):
        muon, adamw = muon_and_adamw(parameters)
        schedulers.append(optim.lr_scheduler.ExponentialLR(muon, 0.5))
        muon.register_step_pre_hook(lambda each, *_: calls.append(("before", each)))
        adamw.register_step_post_hook(lambda each, *_: calls.append(("after", each)))
        return [muon, adamw]

    twins = ShardedTwins(_bag(torch.float64), 2, scheduled)
    (muon, adamw), plain = twins.original, twins.oracle.optimizer.members
    twins.optimizer.register_step_post_hook(lambda each, *_: calls.append(("after", each)))
    schedulers += [optim.lr_scheduler.StepLR(each, 2) for each in (twins.optimizer, *plain)]
    for _ in range(3):
        calls.clear()
        twins.steps(1, _backward)
        assert calls[:3] == [("before", muon), ("after", adamw), ("after", twins.optimizer)]
        for each in schedulers:
            each.step()
    assert muon.param_groups[0]["lr"] == pytest.approx(0.01 / 80)

    def grow(module, _):
        module.first, module.second = (nn.Parameter(randn(30, 30).double()) for _ in range(2))

    twins.change(grow)
    muon.add_param_group({"params": [twins.module.first]})
    twins.optimizer.add_param_group({"params": [twins.module.second]})
    for each, parameter in zip(plain, list(twins.plain.module.parameters())[-2:], strict=True):
        each.add_param_group({"params": [parameter]})
    assert twins.optimizer.param_groups[2] is muon.param_groups[1]
    assert twins.optimizer.param_groups[3] is adamw.param_groups[1]
    with pytest.raises(ValueError, match="in a group already"):
        adamw.add_param_group({"params": [twins.module.first]})
    twins.steps(2, _backward)


class Trusting(optim.Optimizer):
    """It keeps counts wherever optimizers do, knows its parameters, and has a mode."""

    def __init__(self, parameters):
        groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
        super().__init__(groups, {"lr": 0.1, "calls": 0, "steps": 0})
        self.count, self.clock, self.more = 0, torch.zeros(()), {"count": 0}
        self.rates = {parameter: 1 + number / 4 for number, parameter in enumerate(parameters)}
        self.norms, self.is_training = {}, True
        parameters[0].is_slow = True

    def add_param_group(self, group):
        super().add_param_group(group)
        for parameter in group["params"]:
            self.state[parameter]["depth"] = len(self.param_groups)

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.clock += 1
        self.more["count"] += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for number, group in enumerate(self.param_groups):
            used = [each for each in group["params"] if each.grad is not None and each.numel()]
            assert group["params"][0].device.type == world.device().type
            group["calls"] += 1
            group["steps"] += bool(used)
            counts = self.count + self.more["count"] + self.state["count"] + float(self.clock)
            rate = group["lr"] * (1 + number) / (counts + group["calls"] + group["steps"])
            for p in used:
                norm = self.norms[id(p)] = self.norms.get(id(p), 0) + p.grad.norm() + 1
                factor = self.rates.get(p, 9) / (self.state[p]["depth"] + hasattr(p, "is_slow"))
                self.state[p]["last"] = rate * factor * p.norm() / norm * p.grad
                p.data = p.data - self.state[p]["last"] - self.state[p].get("kept", [0])[0] / 9
                self.state[p]["kept"] = [p.grad]

    def _switch(self, is_training):
        if self.is_training != is_training:
            for p in (p for group in self.param_groups for p in group["params"]):
                p.data.add_(self.state[p].get("last", 0), alpha=-1 if is_training else 1)
        self.is_training = is_training

    def train(self):
        self._switch(True)

    def eval(self):
        self._switch(False)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [2, 3])
@also_on_card
def test_per_tensor_vouches_for_an_optimizer_with_counters_tables_and_modes(stage):
    bag = _bag(torch.float64)
    bag.large, bag.larger = (nn.Parameter(randn(n, 250).double()) for n in (270, 280))
    twins = ShardedTwins(bag, stage, Trusting, per_tensor=True)
    plain, ours = twins.oracle.optimizer, twins.original
    twins.steps(2, _backward)
    twins.steps(1, lambda model: model(lambda bag: _loss(bag, ("wide",))).backward())
    twins.steps(1, lambda model: None)
    for each in (plain, ours, twins.optimizer):
        each.eval()
    twins.check()
    twins.change(lambda _, optimizer: optimizer.train())
    twins.steps(1, _backward)
    assert [ours.count, ours.clock, ours.more, ours.state["count"]] == [5, 5, {"count": 5}, 5]
    assert [(group["calls"], group["steps"]) for group in ours.param_groups] == [(5, 3), (5, 4)]

    def grow(module, optimizer):
        module.added = nn.Parameter(randn(30, 30).double())
        optimizer.add_param_group({"params": module.added})

    twins.change(grow)
    twins.steps(2, _backward)


class Scattered(optim.SGD):
    """It counts inside an object and a list, and on its parameters, and keeps their old memory."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.clock, self.busy, self.log = SimpleNamespace(now=0), [torch.zeros(())], []

    @torch.no_grad()
    def step(self):
        used = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        self.clock.now += 1
        self.busy[0] += bool(used)
        self.log += [p.numel() for p in used]
        for p in used:
            p.count, old = getattr(p, "count", 0) + 1, p.data
            rate = 1 / (self.clock.now + p.count + float(self.busy[0]))
            p.data = old - rate * p.grad + (old - self.state[p].get("old", old)) / 2
            self.state[p]["old"] = old


@pytest.mark.ranks(3, 1)
@pytest.mark.parametrize("stage", [1, 3])
def test_per_tensor_follows_counts_in_objects_and_weights_that_are_kept(stage):
    bag = Bag(**{f"matrix{n}": randn(260 + n, 256).double() for n in range(4)})
    twins = ShardedTwins(bag, stage, Scattered, per_tensor=True)
    for program in (_backward, lambda model: None, _backward, _backward):
        twins.steps(1, program)
    assert (twins.original.clock.now, twins.original.busy) == (4, [3])
    assert sum(world.gather(len(twins.original.log))) == 12


@pytest.mark.ranks(2, least=2)
def test_an_optimizer_that_divides_its_work_among_the_ranks_is_refused_and_does_not_hang():
    class Distributed(optim.SGD):
        def step(self):
            parameters = self.param_groups[0]["params"]
            padded = [*parameters, *[torch.empty_like(parameters[-1])] * world.size()]
            for first in range(0, len(parameters), world.size()):
                if (own := first + world.rank()) < len(parameters):
                    parameters[own].data -= parameters[own].grad
                dist.all_gather([p.data for p in padded[first:][: world.size()]], padded[own].data)

    module = Bag(a=randn(9, 9), b=randn(9, 9), c=randn(9, 9))
    model, optimizer = bucketred.shard(module, Distributed(module.parameters()), per_tensor=True)
    before = weights_of(module)
    _backward(model)
    for _ in range(2):
        with pytest.raises(bucketred.Error, match="Distributed exchanges data between the ranks"):
            optimizer.step()
    assert_unchanged(module, before)


@pytest.mark.ranks(2)
def test_the_modes_of_an_elementwise_optimizer_reach_every_slice():
    class Mirrored(optim.Adam):
        sign = 1

        def eval(self):
            for p in (p for group in self.param_groups for p in group["params"] if self.state[p]):
                p.data.mul_(-self.sign)
            self.sign = -1

    twins = ShardedTwins(Bag(a=randn(400, 400), b=randn(400, 400)), 2, Mirrored)
    twins.steps(1, _backward)
    twins.change(lambda _, optimizer: [optimizer.eval(), optimizer.eval()])
    twins.steps(1, _backward)


@pytest.mark.ranks(2, least=2)
def test_an_optimizer_that_couples_tensors_in_spite_of_per_tensor_raises_on_all():
    class Adapting(optim.SGD):
        def step(self):
            for group in self.param_groups:
                group["d"] = sum(float(p.grad.norm()) for p in group["params"])

    module = Bag(a=randn(9, 9), b=randn(9, 9))
    model, optimizer = bucketred.shard(module, Adapting(module.parameters()), per_tensor=True)
    _backward(model)
    with pytest.raises(bucketred.Error, match="Adapting couples tensors: it computes 'd'"):
        optimizer.step()


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_failure_on_one_rank_raises_on_all(stage):
    twins = ShardedTwins(_bag(torch.float64), stage, muon_and_adamw)
    twins.steps(1, _backward)
    before = weights_of(twins.module)

    def fail(target, name, error, expected, words):
        effect = error if world.is_last() else getattr(target, name)
        _backward(twins.model)
        patch = mock.patch.object(target, name, side_effect=effect, autospec=True)
        with patch, pytest.raises(expected, match=words):
            twins.optimizer.step()

    fail(Exchange, "own_parts", torch.OutOfMemoryError("full"), bucketred.StepAborted, "No weight")
    assert_unchanged(twins.module, before)
    twins.steps(1, _backward)

    expected = Boom if world.is_last() else bucketred.Error
    fail(optim.Muon, "_init_group", Boom("boom"), expected, "boom")
    assert_same_on_all_ranks(weights := weights_of(twins.module))
    assert all(each.isfinite().all() and each.abs().sum() < 1e4 for each in weights.values())


@pytest.mark.ranks(3, device="cpu")
def test_every_batch_keeps_all_ranks_busy_in_bounded_memory():
    shapes = [(300, 256), (256, 128), (128, 128), (128, 128)] * 2 * world.size()
    bag = Bag(**{f"matrix{number}": randn(*shape) for number, shape in enumerate(shapes)})
    twins, batches = ShardedTwins(bag, 2, adafactor), []
    step = twins.optimizer._local.step

    def record(owned, *arguments):
        batches.append(sum(each.region.numel for each in owned))
        step(owned, *arguments)

    with mock.patch.object(twins.optimizer._local, "step", record):
        twins.steps(1, _backward)
    assert world.gather(batches) == [batches] * world.size()
    assert len(batches) > 2 and max(batches) == 300 * 256
    assert sum(each.region.numel for each in owned_states(twins.optimizer).values()) == sum(batches)


def test_homes_keep_the_state_within_one_tensor_whatever_its_relation_to_the_size():
    rng = random.Random(0)
    for ranks in (2, 3, 8, 64):
        housed = []
        for count in (200, 1, 1, 30):
            shapes = [(2 ** rng.randrange(11), 2 ** rng.randrange(11)) for _ in range(count)]
            new = [homes.Load(rows + columns, 0, rows * columns) for rows, columns in shapes]
            housed += zip(homes.choose(homes.totals_of(ranks, []), housed, new), new, strict=True)
            for field in (0, 2) if len(housed) == count else (0,):
                totals = [sum(load[field] for r, load in housed if r == n) for n in range(ranks)]
                assert max(totals) <= sum(totals) / ranks + max(load[field] for _, load in housed)
