"""`bucketred.initialize` against plain torch in one process. DeepSpeed is not on the path."""

import argparse
import contextlib
import copy
import json
import math
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import bucketred
from bucketred import export
from support import world
from support.commands import python
from support.engines import STAGES, Net, batch, config, run_steps

on_ranks = pytest.mark.ranks(2, least=2, transports=("auto", "card"))
on_two = pytest.mark.ranks(2, least=2)
FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}
DECAY = {"type": "WarmupDecayLR", "params": {"total_num_steps": 9, "warmup_num_steps": 2}}


def start(settings, seed=0, **arguments):
    return bucketred.initialize(model=Net(seed).to(world.device()), config=settings, **arguments)[0]


def plain(steps, is_idle=lambda number, rank: False):
    module = Net().to(world.device())
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
    for step in range(steps):
        for number in (2 * step, 2 * step + 1):
            for rank in (rank for rank in range(world.size()) if not is_idle(number, rank)):
                (module(batch(number, rank)) / 2 / world.size()).backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return module, float(norm)


def assert_trained_as(engine, module, norm):
    expected = {name: value.cpu() for name, value in module.state_dict().items()}
    torch.testing.assert_close(bucketred.full_state_dict(engine), expected, rtol=0, atol=2e-6)
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(world.gather(folder)[0])
        world.gather("done with the folder")


@on_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_it_accumulates_clips_and_steps_as_one_process(stage):
    settings = config(stage)
    engine, optimizer, loader, scheduler = bucketred.initialize(
        model=(module := Net().to(world.device())), config=settings
    )
    assert engine.module is module and engine.first is module.first and settings == config(stage)
    assert optimizer is engine.optimizer and loader is scheduler is None
    assert engine.train_batch_size() == 6 * world.size()
    run_steps(engine, 3)
    assert_trained_as(engine, *plain(3))
    assert engine.global_steps == 3 and "deepspeed" not in sys.modules
    assert (type(module.first.weight) is nn.Parameter) == (stage < 3)
    assert stage > 1 or engine.stats()["rounds"] == 3


@on_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_may_skip_micro_batches_or_have_a_constant_loss(stage):
    engine = start(config(stage))
    for number in range(6):
        if world.rank() == 0 or number in (0, 5):
            engine.backward(engine.module(batch(number)))
        elif number in (1, 4):
            engine.backward(torch.zeros((), requires_grad=number == 1, device=world.device()))
        engine.step()
    assert_trained_as(engine, *plain(3, lambda number, rank: rank and number not in (0, 5)))


@on_two
@pytest.mark.parametrize("stage", STAGES)
def test_a_voided_step_starts_its_count_again(stage):
    engine = start(config(stage))
    try:
        engine.backward(engine(batch(0)))
        engine.step()
        if world.rank() == 1:
            raise KeyError
        engine.backward(engine(batch(1)))
        engine.step()
    except (KeyError, bucketred.StepAborted):
        engine.abort_step()
    assert (engine.micro_steps, engine.global_steps) == (0, 0)
    run_steps(engine, 2)
    assert_trained_as(engine, *plain(2))


@on_two
@pytest.mark.parametrize("stage", STAGES)
def test_zero_grad_in_place_of_step_drops_a_bad_step(stage):
    engine = start(config(stage))
    engine.backward(engine(batch(8)))
    engine.step()
    engine.backward(engine(batch(9)))
    engine.zero_grad()
    engine.micro_steps = 0
    run_steps(engine, 1)
    assert_trained_as(engine, *plain(1))


@on_two
@pytest.mark.parametrize("as_functions", [False, True])
def test_a_scripts_own_optimizer_and_scheduler_win(as_functions):
    def make_optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    def make_scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    module, given = Net().to(world.device()), (make_optimizer, make_scheduler)
    if not as_functions:
        given = (made := make_optimizer(module.parameters())), make_scheduler(made)
    settings = config(2, scheduler=DECAY)
    engine, optimizer, _, scheduler = bucketred.initialize(
        None, module, given[0], module.parameters(), lr_scheduler=given[1], config_params=settings
    )
    run_steps(engine, 2)
    assert engine.get_lr() == scheduler.get_last_lr() == [0.025]
    assert type(optimizer.optimizer) is torch.optim.SGD


@on_two
def test_adam_has_no_weight_decay_unless_the_config_gives_it():
    engine = start(config(1, optimizer={"type": "AdamW"}))
    assert engine.optimizer.param_groups[0]["weight_decay"] == 0
    assert engine.get_lr() == [0.001]


@on_two
def test_the_loader_gives_each_rank_its_share_in_micro_batches():
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config(0), file)
        file.flush()
        args = argparse.Namespace(deepspeed_config=file.name)
        data = range(6 * world.size())
        loader = bucketred.initialize(args, Net(), training_data=data, collate_fn=list)[2]
    assert [len(each) for each in loader] == [3, 3]
    assert sorted(sum(world.gather(sum(loader, [])), [])) == list(data)


@on_two
@pytest.mark.parametrize("stage", STAGES)
def test_without_an_optimizer_it_casts_and_evaluates(stage):
    settings = {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    engine, *rest = bucketred.initialize(model=Net().to(world.device()), config=settings)
    assert rest == [None] * 3
    with torch.no_grad():
        assert engine(batch(0)) == Net().to(world.device(), torch.bfloat16)(batch(0))
    with pytest.raises(bucketred.Error, match=r"backward\(\) needs an optimizer"):
        engine.backward(engine(batch(0)))


@on_ranks
@pytest.mark.parametrize(("first", "second"), [(2, 2), (3, 3), (3, 1), (0, 3)])
def test_it_can_be_called_again_on_the_same_model_or_another(first, second):
    teacher = start({"zero_optimization": {"stage": first}}, seed=1)
    engine = start(config(first))
    engine = bucketred.initialize(model=engine, config=config(second))[0]
    for _ in range(2):
        with torch.no_grad():
            assert teacher(batch(0)) == Net(seed=1).to(world.device())(batch(0))
        run_steps(engine, 1)
    assert_trained_as(engine, *plain(2))


@on_two
def test_fp16_casts_inputs_if_asked_and_ends_at_the_lowest_scale():
    fp16 = {"enabled": True, "auto_cast": True, "initial_scale_power": 1, "hysteresis": 1}
    module = nn.Linear(8, 1, device=world.device())
    engine, optimizer, *_ = bucketred.initialize(model=module, config=config(1, fp16=fp16))
    before = module.weight.clone()
    with pytest.raises(bucketred.Error, match="loss scale already at minimum"):
        for number in range(4):
            engine.backward(engine(input=batch(number)).sum() * (math.nan if world.rank() else 1))
            engine.step()
    assert (engine.skipped_steps, optimizer.cur_scale, optimizer.overflow) == (2, 1, True)
    assert torch.equal(module.weight, before) and before.dtype == torch.float16
    optimizer.loss_scaler.cur_scale = 4
    assert engine.scale(torch.ones((), device=world.device())) == 4


@on_two
def test_gradients_that_are_not_finite_skip_a_bf16_step():
    engine = start(config(2, bf16={"enabled": True}, gradient_accumulation_steps=1))
    before = bucketred.full_state_dict(engine)
    engine.backward(engine(batch(0)) * (math.nan if world.rank() else 1))
    with pytest.warns(UserWarning, match="not finite"):
        engine.step()
    torch.testing.assert_close(bucketred.full_state_dict(engine), before, rtol=0, atol=0)
    run_steps(engine, 1)
    assert engine.skipped_steps == 1 and engine.was_step_applied()


@on_two
@pytest.mark.parametrize("stage", [1, 2])
def test_grad_accum_dtype_keeps_what_bf16_would_round_away(stage):
    settings = config(stage, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    module = nn.Linear(1, 1, bias=False, device=world.device())
    engine = bucketred.initialize(model=module, config=settings)[0]
    for size in (1024, 1):
        engine.backward(module.weight.sum() * size, scale_wrt_gas=False)
        engine.step()
    assert engine.get_global_grad_norm() == 1025


@on_two
def test_stage_3_leaves_in_fp32_what_the_model_asks_for():
    module = Net().to(world.device())
    module._keep_in_fp32_modules = ["last"]
    for stage, last in [(3, torch.float32), (2, torch.float16)]:
        twin = bucketred.initialize(model=copy.deepcopy(module), config=config(stage, fp16=FP16))[0]
        assert (twin.first.weight.dtype, twin.last.weight.dtype) == (torch.float16, last)


class Signs(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


@on_two
def test_an_untested_optimizer_needs_the_configs_word():
    allowed = config(2, zero_allow_untested_optimizer=True)
    with pytest.raises(bucketred.Error, match="zero_allow_untested_optimizer"):
        start(config(2), optimizer=Signs)
    with pytest.warns(UserWarning, match="Signs will step each tensor"):
        run_steps(engine := start(allowed, optimizer=Signs), 1)
    moved = (engine.last.bias.cpu() - Net().last.bias).abs()
    torch.testing.assert_close(moved, torch.full_like(moved, 1e-3))


@on_two
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"optimizer": {"type": "Lamb"}}, 'optimizer.type = "Lamb"'),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}, 'params.lr = "auto"'),
        ({"scheduler": {"type": "OneCycle"}}, 'scheduler.type = "OneCycle"'),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps"),
        ({"gradient_clipping": 2}, "gradient_clipping is 0.5 on rank.* 0.* and 2.0 on rank 1"),
    ],
)
def test_a_bad_config_on_one_rank_raises_on_all_and_leaves_the_model(change, words):
    module = Net().to(world.device())
    settings = config(3, bf16={"enabled": True}, **change if world.rank() == 1 else {})
    with pytest.raises(bucketred.Error, match=words):
        bucketred.initialize(model=module, config=settings)
    run_steps(engine := bucketred.initialize(model=module, config=config(3))[0], 1)
    assert_trained_as(engine, *plain(1))


@on_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_resumes_bit_for_bit_with_its_scale_and_schedule(stage):
    def overflow(engine):
        for _ in range(2):
            engine.backward(engine(batch(0)) * 1e9)
            engine.step()

    settings = config(stage, fp16=FP16, scheduler=DECAY)
    first, second = start(settings), start(settings, seed=1)
    mine = {"epoch": world.rank(), "args": argparse.Namespace(output=Path("run"))}
    with shared_folder() as folder:
        with pytest.warns(UserWarning, match="latest does not exist"):
            assert second.load_checkpoint(folder) == (None, None)
        run_steps(first, 3)
        overflow(first)
        first.save_checkpoint(folder, client_state=mine)
        first.save_checkpoint(folder, "best", save_latest=False)
        path, state = second.load_checkpoint(folder)
    assert (path, state) == (str(folder / "global_step4"), mine)
    for engine in (first, second):
        overflow(engine)  # The second since the scale grew, which halves it.
        run_steps(engine, 2)
        assert (engine.optimizer.cur_scale, engine.global_steps, engine.skipped_steps) == (
            256,
            7,
            2,
        )
    assert first.get_lr() == second.get_lr()
    torch.testing.assert_close(*map(bucketred.full_state_dict, (first, second)), rtol=0, atol=0)


@on_two
def test_weights_load_alone_leniently_and_export():
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    run_steps(trained := start(config(3, zero_optimization=zero)), 1)
    expected = bucketred.full_state_dict(trained)
    module = Net(seed=1).to(world.device())
    module.more = nn.Linear(1, 1, device=world.device())
    engine = bucketred.initialize(model=module, config=config(1))[0]
    with shared_folder() as folder:
        trained.save_checkpoint(folder, 7)
        assert trained.save_16bit_model(folder)
        with pytest.warns(UserWarning, match="saved in slices.*bucketred.export"):
            assert not start(config(3)).save_16bit_model(folder)
        torch.testing.assert_close(torch.load(folder / "pytorch_model.bin"), expected)
        bucketred.load(folder / "pytorch_model.bin.sharded", other := start(config(1), seed=1))
        torch.testing.assert_close(bucketred.full_state_dict(other), Net().state_dict())
        assert export.main([str(folder), str(file := folder / f"{world.rank()}.safetensors")]) == 0
        torch.testing.assert_close(load_file(file), dict(expected))

        with pytest.raises(bucketred.Error, match="more.weight and 1 more, which the checkpoint"):
            engine.load_checkpoint(folder, 7, load_module_only=True)
        engine.load_checkpoint(folder, 7, load_module_strict=False, load_module_only=True)
        assert torch.equal(module.last.weight.cpu(), expected["last.weight"])
        assert engine.global_steps == 0

        (folder / "theirs").mkdir(exist_ok=True)
        (folder / "theirs/mp_rank_00_model_states.pt").touch()
        with pytest.raises(bucketred.Error, match="model_states.pt is truncated or corrupt"):
            engine.load_checkpoint(folder, "theirs")


def test_a_process_without_a_launcher_is_a_group_of_one():
    script = """
import bucketred, torch
config = {"train_batch_size": 1, "gradient_clipping": 0, "zero_optimization": {"stage": 2}}
module = torch.nn.Linear(1, 1)
torch.nn.init.zeros_(module.bias)
optimizer = torch.optim.SGD(module.parameters(), lr=2)
engine = bucketred.initialize(model=module, optimizer=optimizer, config=config)[0]
engine.backward(engine(torch.ones(1)))
engine.step()
print(module.bias.item(), engine.world_size)
"""
    result = python("-c", script)
    assert result.stdout == "-2.0 1\n", result.stderr
