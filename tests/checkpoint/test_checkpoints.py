"""What a checkpoint holds, and where it loads."""

import argparse
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.checkpoints import (
    Awkward,
    Run,
    adamw,
    assert_same,
    last_ranks,
    read_with_torch,
    shared_path,
)
from support.models import SMALL_BUCKETS, Chain, reentrant, train
from support.sharded import owned_states

pytestmark = pytest.mark.also_on_card

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


def assert_resumes(**options):
    """Returns the run that went on, and the one that was restarted."""
    with shared_path() as path:
        straight = Run(**options).train(range(3)).save(path).train(range(3, 6))
        resumed = Run(seed=1, **options)
        resumed.load(path)
    resumed.train(range(3, 6))
    assert_same(resumed.module.state_dict(), straight.module.state_dict())
    return straight, resumed


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_a_run_resumes_bit_for_bit(stage, dtype):
    if (stage, dtype) == (0, torch.float16):
        pytest.skip("Adam needs masters for fp16")
    assert_resumes(stage=stage, dtype=dtype)


@pytest.mark.ranks(3, transports=("auto", "c10d"))
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_run_whose_gradients_arrive_unruly_resumes_bit_for_bit(stage):
    """Its sums depend on all that an unsharded reducer has learned: plan, and arrival counts."""

    def start():
        return Run(stage, build=lambda: Chain(6), bucket_cap_mb=SMALL_BUCKETS)

    def go_through(run, steps):
        for step in steps:
            torch.manual_seed(100 * step + world.rank())
            repeats = 1 + (step // 3 + world.rank()) % 3
            train(run.model, [4, *[reentrant(1)] * repeats, 0, 5, *([2] if step % 4 else [])])
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run

    straight = go_through(start(), range(16))
    with shared_path() as path:
        saving = go_through(go_through(start(), range(10)).save(path), range(10, 16))
        resumed = start()
        resumed.load(path)
    for run in (saving, go_through(resumed, range(10, 16))):
        assert_same(run.module.state_dict(), straight.module.state_dict())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["SGD", "NAdam", "ASGD", "Adagrad", "Adafactor", "LBFGS", "Adam"])
def test_an_ordinary_optimizer_gets_back_all_of_its_state(name):
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 1}, "Adam": {"fused": True}}

    def optimizer(module):
        if name == "LBFGS":  # It takes no other layout.
            module.to(memory_format=torch.contiguous_format)
        kind = getattr(torch.optim, name)
        return kind(module.parameters(), lr=0.01, **options.get(name, {}))

    dtype = torch.bfloat16 if name in ("NAdam", "ASGD") else None  # Their scalars stay fp32.
    straight, resumed = assert_resumes(optimizer=optimizer, dtype=dtype)
    assert_same(resumed.state(), straight.state())


@pytest.mark.ranks(3, exact=True)
def test_state_passes_unchanged_through_other_stages_and_numbers_of_ranks():
    groups = {count: last_ranks(count) for count in (1, 2, 3)}
    with shared_path() as path:
        first = Run().train(range(2)).save(path)
        for stage, count in [(1, 2), (3, 3), (3, 2), (2, 3), (2, 1), (3, 1), (1, 3), (0, 2)]:
            if groups[count]:
                run = Run(stage, seed=count, process_group=groups[count])
                run.load(path)
                run.save(path)
            world.gather(None)
        last = Run(seed=9)
        last.load(path)
    assert_same(last.state(), first.state())
    assert last.module.idle.weight not in last.optimizer.state


@pytest.mark.ranks(3, exact=True)
@pytest.mark.parametrize("before, after", [(0, 2), (1, 0), (2, 3), (3, 1)])
def test_training_goes_on_as_in_plain_torch_on_fewer_ranks(before, after):
    with shared_path() as path:
        Run(before).train(range(3), same_batch=True).save(path)
        if group := last_ranks(2):
            run = Run(after, seed=1, process_group=group)
            run.load(path)
            run.train(range(3, 6), same_batch=True)
            plain = Run(None).train(range(6), same_batch=True)
            ours, theirs = run.module.state_dict(), plain.module.state_dict()
            torch.testing.assert_close(ours, theirs, check_device=after < 3)  # Or on the host.


@pytest.mark.ranks(3)
def test_masters_become_fp32_weights_and_fp32_weights_become_masters():
    with shared_path() as path:
        first = Run().train(range(2)).save(path)
        halved = Run(2, torch.bfloat16, seed=1)
        halved.load(path)
        assert_same(halved.module.first.weight, first.module.first.weight.bfloat16())
        halved.save(path)
        last = Run(seed=2)
        last.load(path)
    assert_same(last.optimizer.state_dict(), first.optimizer.state_dict())
    for name, parameter in first.module.named_parameters():
        expected = parameter if parameter.requires_grad else parameter.bfloat16().float()
        assert_same(last.module.get_parameter(name), expected, name)


@pytest.mark.ranks(3)
def test_weights_loaded_without_the_optimizer_outlast_its_old_masters():
    def sgd(module):
        return torch.optim.SGD(module.parameters(), lr=0)

    with shared_path() as path:
        saved = Run(1, torch.bfloat16, optimizer=sgd).save(path)
        run = Run(1, torch.bfloat16, seed=1, optimizer=sgd).train([0])
        bucketred.load(path, run.model)
    run.train([1])
    assert_same(dict(run.module.named_parameters()), dict(saved.module.named_parameters()))


@pytest.mark.ranks(3)
def test_the_loss_scale_is_restored():
    with shared_path() as path:
        run, one = Run(1, torch.float16), torch.ones((), device=world.device())
        start = run.optimizer.scale_loss(one)
        run.optimizer.scale_loss(run.model(one.expand(4, 3, 2, 2)) * 1e30).backward()
        run.optimizer.step()
        run.save(path)
        resumed = Run(2, torch.float16)
        resumed.load(path)
    assert resumed.optimizer.scale_loss(one) == run.optimizer.scale_loss(one) < start


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 1])
def test_hyperparameters_are_restored_in_the_groups_that_a_scheduler_holds(stage):
    def scheduled(run):
        return torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: np.cos(step / 3))

    with shared_path() as path:
        run = Run(stage)
        run.optimizer.param_groups[1].update(lr=0.5, betas=(0.5, 0.6))
        scheduler = scheduled(run)
        run.train([0])
        scheduler.step()
        run.save(path, scheduler.state_dict())
        resumed = Run(stage)
        group, scheduler = resumed.optimizer.param_groups[1], scheduled(resumed)
        scheduler.load_state_dict(resumed.load(path))
    assert resumed.optimizer.param_groups[1] is group
    assert (group["lr"], group["betas"]) == (0.5 * np.cos(1 / 3), (0.5, 0.6))
    resumed.train([1])
    scheduler.step()
    assert group["lr"] == 0.5 * np.cos(2 / 3)


@pytest.mark.ranks(3, exact=True)
def test_each_rank_gets_its_own_extra_also_if_their_number_has_changed():
    torch.manual_seed(world.rank())
    random.seed(world.rank())
    mine = {"rank": world.rank(), "torch": torch.get_rng_state(), "python": random.getstate()}
    with shared_path() as path:
        run = Run().save(path, {**mine, "numpy": np.random.RandomState(7).get_state()})
        extra, generator = run.load(path), np.random.RandomState()
        generator.set_state(extra.pop("numpy"))
        assert generator.rand() == np.random.RandomState(7).rand()
        assert_same(extra, mine)
        if group := last_ranks(2):
            assert Run(process_group=group).load(path)["rank"] == group.rank()


@pytest.mark.ranks(3)
def test_extra_that_could_not_be_loaded_is_refused_on_every_rank():
    extra = argparse.Namespace(step=1) if world.is_last() else None
    with shared_path() as path:
        run = Run()
        with pytest.raises(bucketred.Error, match=r"extra .* argparse.Namespace.*add_safe_globals"):
            run.save(path, extra)
        assert not path.exists()
        with torch.serialization.safe_globals([argparse.Namespace]):
            assert run.save(path, extra).load(path) == extra
        with pytest.raises(bucketred.Error, match="argparse.Namespace"):
            run.load(path)


class _Personal(Awkward):
    """Its statistics, its expert and its extra state differ between ranks."""

    _ddp_params_and_buffers_to_ignore = ["expert"]

    def __init__(self):
        super().__init__()
        self.norm, self.expert, self.seen = nn.BatchNorm2d(3), nn.Parameter(torch.ones(2)), []

    def forward(self, x):
        self.seen.append(x.sum().item())
        return super().forward(self.norm(x) * self.expert)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


@pytest.mark.ranks(3, exact=True)
def test_what_differs_between_ranks_comes_back_to_each():
    straight, resumed = assert_resumes(build=_Personal, forward_sync_buffers=False)
    assert_same(resumed.state(), straight.state())
    assert len(set(world.gather(resumed.module.norm.running_mean.sum().item()))) == 3
    with shared_path() as path:
        straight.save(path)
        if group := last_ranks(2):
            with pytest.raises(bucketred.Error, match="its own expert.* 3 ranks"):
                Run(build=_Personal, process_group=group).load(path)


class _Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.wave = nn.Parameter(torch.randn(2, 7, dtype=torch.complex64))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("mask", torch.rand(5) > 0.5)
        self.register_buffer("edges", torch.randn(3, 3).to_sparse())

    def forward(self, x):
        return (self.wave * x.sum()).abs().sum() + self.nothing.sum()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_complex_empty_boolean_and_sparse_tensors_resume(stage):
    assert_resumes(stage=stage, build=_Unusual)


@pytest.mark.ranks(3)
def test_a_parameter_that_only_the_optimizer_holds_is_restored():
    def optimizer(module):
        return torch.optim.Adam([*module.parameters(), nn.Parameter(torch.randn(2))])

    runs = assert_resumes(optimizer=optimizer)
    assert_same(*(run.optimizer.param_groups[0]["params"][-1] for run in runs))


@pytest.mark.ranks(3)
def test_compiled_and_attached_wrappers_use_the_modules_own_names():
    with shared_path() as path:
        run = Run().train([0])
        bucketred.save(path, torch.compile(run.model, backend="eager"), run.optimizer)
        module = Awkward().to(world.device())
        first, optimizer = module.first, adamw(module)
        module.first = torch.compile(first, backend="eager")
        stock = DistributedDataParallel(torch.compile(module, backend="eager"))
        bucketred.load(path, bucketred.attach(stock), optimizer)
    module.first = first
    assert_same([module.state_dict(), optimizer.state_dict()], run.state())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_omitted_parameters_take_no_room_and_are_left_alone(stage):
    def build():
        module = Awkward()
        module.packed = nn.Parameter(torch.randint(9, (2**20,), dtype=torch.uint8), False)
        return module

    with shared_path() as path:
        saved = Run(stage, build=build).train([0]).save(path, omit_frozen=True)
        assert sum(file.stat().st_size for file in path.rglob("*")) < 2**19
        run = Run(stage, seed=1, build=build)
        before = bucketred.full_state_dict(run.model)
        run.load(path)
    kept = {name: before[name] for name in ("frozen.weight", "frozen.bias", "packed")}
    assert_same(run.module.state_dict(), {**saved.module.state_dict(), **kept})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_full_state_dict_is_a_copy_on_the_cpu_under_the_modules_names(stage):
    run = Run(stage).train(range(2), same_batch=True)
    state = bucketred.full_state_dict(run.model)
    run.train([2])
    plain = Run(None).train(range(2), same_batch=True)
    torch.testing.assert_close(state, plain.module.cpu().state_dict())
    assert state["tied.weight"] is state["first.weight"]
    assert not any(tensor.requires_grad for tensor in state.values())


@pytest.mark.ranks(3)
def test_torchs_own_tool_reads_whole_tensors_from_a_sharded_checkpoint():
    with shared_path() as path:
        Run(2).train(range(2), same_batch=True).save(path)
        found = read_with_torch(path)
    plain = Run(None).train(range(2), same_batch=True)
    torch.testing.assert_close(found["model"], plain.module.state_dict(), check_device=False)
    moment = plain.optimizer.state[plain.module.conv.weight]["exp_avg"]
    torch.testing.assert_close(found["optimizer"]["conv.weight.exp_avg"], moment.cpu())


@pytest.mark.ranks(3)
def test_a_checkpoint_of_format_1_loads_whole():
    """Two ranks saved it at stage 1 in bf16, after one step in which every gradient was 2."""
    module = nn.ModuleDict({name: nn.Linear(3, 3, bias=False) for name in ("a", "tied", "frozen")})
    module.tied.weight = module.a.weight
    module.frozen.requires_grad_(False)
    module.register_buffer("count", torch.tensor(0))
    frozen = module.to(world.device()).frozen.weight.clone()
    optimizer = torch.optim.SGD([module.a.weight], lr=1)
    extra = bucketred.load(FORMAT_1, bucketred.DDP(module), optimizer)

    weight = torch.arange(9.0).view(3, 3) - 2 * 2**-12  # Only the masters have these bits.
    expected = {"a.weight": weight, "tied.weight": weight, "frozen.weight": frozen}
    assert_same(module.state_dict(), {**expected, "count": torch.tensor(7)})
    assert_same(optimizer.state[module.a.weight], {"momentum_buffer": torch.full((3, 3), 2.0)})
    assert [optimizer.param_groups[0][key] for key in ("lr", "momentum")] == [2**-12, 0.5]
    assert extra == {"step": 1, "rank": world.rank() if world.rank() < 2 else 0}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_parameter_that_was_trained_and_then_frozen_is_not_omitted(stage):
    with shared_path() as path:
        first = Run(stage).train(range(2))
        first.module.conv.requires_grad_(False)
        first.module.idle.requires_grad_(False)
        first.save(path, omit_frozen=True)
        second = Run(stage, seed=1)
        with pytest.warns(UserWarning, match="omits idle.weight and 1 more"):
            second.load(path)
    assert_same(second.module.conv.state_dict(), first.module.conv.state_dict())


@pytest.mark.ranks(3)
def test_parameters_that_an_override_of_state_dict_renames_are_loaded():
    class Renaming(Awkward):
        def state_dict(self, **options):
            return {f"old.{key}": value for key, value in super().state_dict(**options).items()}

    with shared_path() as path:
        first = Run(build=Renaming).train(range(2)).save(path)
        second = Run(seed=1, build=Renaming)
        second.load(path)
    assert_same(list(second.module.parameters()), list(first.module.parameters()))


@pytest.mark.ranks(3)
def test_saving_weights_that_are_swapped_in_for_a_while_leaves_the_run_as_it_was():
    straight, saving = (Run(2, torch.bfloat16).train(range(2)) for _ in range(2))
    own = bucketred.full_state_dict(saving.model)
    saving.module.load_state_dict({name: value * 2 for name, value in own.items()})
    with shared_path() as path:
        saving.save(path)
    saving.module.load_state_dict(own)
    masters = [
        [part.master for part in owned_states(run.train(range(2, 4)).optimizer).values()]
        for run in (saving, straight)
    ]
    assert_same(*masters)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_rolling_back_drops_the_gradients_and_may_run_in_inference_mode(stage):
    straight, run = Run(stage).train(range(3)), Run(stage).train(range(2))
    with shared_path() as path:
        with pytest.raises(FileNotFoundError, match="does not exist"):
            run.load(path)
        run.save(path)
        run.model(torch.full((4, 3, 2, 2), torch.nan, device=world.device())).backward()
        with torch.inference_mode():
            run.load(path)
    assert all(parameter.grad is None for parameter in run.module.parameters())
    assert_same(run.train([2]).module.state_dict(), straight.module.state_dict())


@pytest.mark.ranks(3)
def test_the_loss_scale_is_restored_also_if_no_trained_parameter_is_in_fp16():
    with shared_path() as path:
        Run(2, initial_loss_scale=64).train(range(2)).save(path)
        resumed = Run(2, seed=1)
        resumed.load(path)
    assert resumed.optimizer.loss_scale == 64
