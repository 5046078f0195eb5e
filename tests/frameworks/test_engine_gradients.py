"""`.grad` under an engine, DeepSpeed's `safe_*` functions, and offloading for a while.

tests/frameworks/test_deepspeed_itself.py compares the functions with DeepSpeed's own.
"""

import pytest
import torch
from torch import nn

import bucketred
from bucketred.integrations.deepspeed import hidden_gradients, parameter_access
from bucketred.integrations.deepspeed.offload_states import OffloadStateTypeEnum, get_state_devices
from bucketred.integrations.deepspeed.package import accessors as safe
from support import world
from support.checkpoints import shared_folder
from support.engines import STAGES, Net, batch, config, run_steps

on_two = pytest.mark.ranks(2, least=2)
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 8}}


def start(stage, module=None, offloads=False, **more):
    settings = config(stage, **more)
    if offloads:
        settings["zero_optimization"] |= dict.fromkeys(
            ("offload_optimizer", "offload_param"), {"device": "cpu"}
        )
    module = module or Net()
    return bucketred.initialize(model=module.to(world.device()), config=settings)[0]


def assert_same_weights(first, second):
    states = [bucketred.full_state_dict(each) for each in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


# Reading `.grad`.


@on_two
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_reduced_gradient_is_none_for_a_script_and_still_trains(stage):
    engine, quiet = start(stage), start(stage)
    hidden_gradients._warn_of_clipping.cache_clear()
    for number in range(4):
        loss = engine(batch(number))
        engine.backward(loss) if number < 2 else loss.backward()
        if stage == 1 and number == 0:
            assert all(type(each.grad) is torch.Tensor for each in engine.parameters())
        elif world.rank() == 0:
            assert all(each.grad is None for each in engine.parameters())
            for each in engine.parameters():  # As scripts do for unused ones.
                each.grad = torch.zeros(each.shape, device=each.device)
                assert not each.grad.any()
        engine.step()
    run_steps(quiet, 2)
    torch.testing.assert_close(*map(bucketred.full_state_dict, (engine, quiet)))
    engine(batch(0)).backward()
    with pytest.warns(UserWarning, match="clips nothing.*gradient_clipping"):
        nn.utils.clip_grad_norm_(engine.parameters(), 1.0)


@on_two
def test_torch_still_compiles_code_that_reads_and_clears_other_gradients():
    start(2)
    weight = nn.Parameter(torch.ones(3, device=world.device()))
    weight.grad = torch.full_like(weight, 2)

    @torch.compile(backend="eager", fullgraph=True)
    def step():
        weight.data.sub_(weight.grad)
        weight.grad = None

    step()
    assert weight.tolist() == [-1] * 3 and weight.grad is None


@on_two
def test_stage_0_has_the_whole_mean_in_16_bits_too():
    engine = start(0, gradient_accumulation_steps=1, **BF16)
    engine.backward(engine(batch(0)))
    norm = nn.utils.get_total_norm([each.grad.double() for each in engine.parameters()])
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(norm.item())


@on_two
def test_another_optimizer_raises_for_a_gradient_that_it_cannot_see():
    module = Net().to(world.device())
    settings = config(2, gradient_accumulation_steps=1)
    engine = bucketred.initialize(
        model=module, model_parameters=module.first.parameters(), config=settings
    )[0]
    engine.backward(engine(batch(0)))
    with pytest.raises(bucketred.Error, match="last.weight is in the engine's model.*as a list"):
        torch.optim.SGD(module.last.parameters()).step()


# The functions.


class Linear(nn.Module):
    """Its gradients are exact in any type, and do not depend on the weights."""

    def __init__(self):
        super().__init__()
        shapes = {
            "large": (129, 131),
            "small": (5,),
            "rare": (3, 7),
            "unused": (9,),
            "frozen": (2,),
        }
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(pattern(shape), name != "frozen"))

    def forward(self, factor):
        used = [self.large, self.small, *[self.rare] * (world.rank() == 0)]
        return sum((each.float() * pattern(each.shape)).sum() for each in used) * factor

    def trained(self):
        return {name: each for name, each in self.named_parameters() if each.requires_grad}


def pattern(shape):
    return (torch.arange(torch.Size(shape).numel()) % 7 - 3.0).view(shape).to(world.device())


def partition(whole):
    size = -(-whole.numel() // world.size())
    padded = torch.cat([whole.flatten(), whole.new_zeros(size * world.size())])
    return padded[size * world.rank() :][:size]


def assert_reads(what, parameter, expected, *key):
    full, local = (getattr(safe, f"safe_get_{kind}_{what}") for kind in ("full", "local"))
    torch.testing.assert_close(full(parameter, *key).float(), expected, rtol=1e-6, atol=1e-6)
    found = local(parameter, *key).float()
    torch.testing.assert_close(found, partition(expected), rtol=1e-6, atol=1e-6)


def write(what, parameter, value, is_local, *key):
    function = getattr(safe, f"safe_set_{'local' if is_local else 'full'}_{what}")
    function(parameter, partition(value) if is_local else value, *key)


MOMENTUM = {"type": "SGD", "params": {"lr": 0.001, "momentum": 0.5}}
KINDS = {"fp32": {}, "bf16": BF16, "fp16": FP16, "offloaded": {**BF16, "offloads": True}}


@on_two
@pytest.mark.also_on_card
@pytest.mark.parametrize("stage", STAGES)
def test_what_is_read_and_written_is_what_the_step_uses(stage):
    for number, (kind, more) in enumerate(KINDS.items()):
        engine = start(stage, Linear(), optimizer=MOMENTUM, gradient_clipping=0, **more)
        module, scale, key = engine.module, 8 if kind == "fp16" else 1, "momentum_buffer"
        assert safe.safe_get_full_optimizer_state(module.large, key) is None
        assert safe.safe_get_full_fp32_param(module.frozen) is None
        weights = {name: pattern(p.shape) + 1e-4 for name, p in module.trained().items()}
        for name, p in module.trained().items():
            for _ in range(1 + (world.rank() == 0 and kind == "fp32")):
                assert_reads("fp32_param", p, pattern(p.shape))
            write("fp32_param", p, weights[name], number % 2)
            assert torch.equal(p.detach().clone(), weights[name].to(p.dtype))
        moments = dict.fromkeys(weights, 0)
        for step in range(2):
            engine.backward(engine(4.0 * world.rank() + 2))
            so_far = 2 if stage > 1 else 2 * world.rank() + 1
            found = safe.safe_get_full_grad(module.large).float()
            assert torch.equal(found, pattern(found.shape) * so_far * scale)
            engine.step()
            engine.backward(engine(2.0))
            shares = {"large": 3, "small": 3, "rare": 1, "unused": 0}
            for name, p in module.trained().items():
                assert_reads("grad", p, pattern(p.shape) * shares[name] * scale)
                write("grad", p, (pattern(p.shape) + step) * scale, (number + step) % 2)
            safe.safe_update_full_grad_vectorized(list(module.parameters()), lambda g, p: g * 2)
            engine.step()
            for name, p in module.trained().items():
                moments[name] = moments[name] / 2 + (gradient := (pattern(p.shape) + step) * 2)
                weights[name] -= moments[name] * 0.001
                assert_reads("fp32_param", p, weights[name])
                assert_reads("optimizer_state", p, moments[name], key)
                moments[name] += 1
                write("optimizer_state", p, moments[name], (number + step) % 2, key)
                if stage > 1:
                    assert_reads("grad", p, gradient * scale)
        with pytest.raises(ValueError, match="has no 'exp_avg'"):
            safe.safe_get_full_optimizer_state(module.large, "exp_avg")
        if stage > 1:
            with pytest.raises(bucketred.Error, match="came after the step"):
                safe.safe_set_full_grad(module.small, pattern([5]))


@on_two
@pytest.mark.also_on_card
def test_a_steps_gradient_stays_readable_unless_the_optimizer_has_written_to_it():
    nesterov = {"lr": 0.1, "momentum": 0.5, "nesterov": True, "foreach": True}
    for kind, options in [("AdamW", {}), ("SGD", nesterov)]:
        optimizer = {"type": kind, "params": options}
        engine = start(3, Linear(), optimizer=optimizer, gradient_clipping=0)
        for _ in range(2):
            engine.backward(engine(1.0))
            engine.step()
        expected = None if options else pattern(engine.module.large.shape)
        torch.testing.assert_close(safe.safe_get_full_grad(engine.module.large), expected)


@on_two
@pytest.mark.parametrize("stage", [1, 3])
def test_the_home_of_a_whole_tensor_gives_and_takes_its_master_and_state(stage):
    muon = {"type": "Muon", "params": {"lr": 0.0, "momentum": 0.0}}
    engine = start(stage, Linear(), optimizer=muon, gradient_clipping=0, **BF16)
    large, value = engine.module.large, pattern((129, 131)) + 1e-4
    write("fp32_param", large, value, True)
    for _ in range(2):
        engine.backward(engine(1.0))
        engine.step()
    assert_reads("fp32_param", large, value)
    assert_reads("optimizer_state", large, pattern(large.shape), "momentum_buffer")
    write("optimizer_state", large, value, True, "momentum_buffer")
    assert_reads("optimizer_state", large, value, "momentum_buffer")
    assert_reads("optimizer_state", engine.module.unused, 0 * pattern([9]), "exp_avg")


@on_two
@pytest.mark.also_on_card
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_ranks_without_a_batch_and_hooks_may_call_them_and_one_rank_alone_raises(stage):
    engine = start(stage, Linear(), gradient_accumulation_steps=1, **BF16)
    large, seen = engine.module.large, []
    if world.rank() == 0:
        engine.backward(engine(2.0))
    assert_reads("grad", large, pattern(large.shape))
    with pytest.raises(
        bucketred.MismatchError, match=r"safe_get_full_grad\(\) for large on rank 0"
    ):
        safe.safe_get_full_grad(large) if world.rank() == 0 else engine.step()
    engine.step()

    def read():
        moment = safe.safe_get_full_optimizer_state(large, "exp_avg")
        return safe.safe_get_full_fp32_param(large), moment

    expected = read()
    large.register_hook(lambda _: seen.append((safe.safe_get_full_grad(large), read())))
    large.register_post_accumulate_grad_hook(lambda p: seen.append(+safe.safe_get_full_grad(p)))
    engine.backward(engine(1.0))
    engine.step()
    torch.testing.assert_close(seen, [(None, expected), pattern(large.shape).bfloat16()])


@on_two
def test_a_hook_may_make_the_first_call_and_raises_in_time_if_it_is_alone():
    engine = start(2, Linear(), gradient_accumulation_steps=1)
    large, seen = engine.module.large, []
    large.register_hook(lambda _: seen.append(safe.safe_get_full_fp32_param(large)))
    engine.backward(engine(1.0))
    torch.testing.assert_close(seen, [pattern(large.shape)])
    engine.step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parameter_access, "_LONGEST_WAIT", 0.2)
        with pytest.raises(bucketred.Error, match="have not come to|raised on rank 0"):
            engine.backward(engine(1.0) if world.rank() == 0 else engine.module.small.sum())
    if world.rank() != 0:  # It ends the exchange that rank 0 has given up.
        torch.distributed.all_reduce(torch.zeros(4, dtype=torch.long, device=world.device()))


# Offloading.


@pytest.mark.ranks(2, device="cuda")
@pytest.mark.parametrize("stage", STAGES)
def test_offloaded_states_leave_the_card_and_steps_saves_and_loads_stay_right(stage):
    def freed_by(*kinds):
        before = torch.cuda.memory_allocated()
        engine.optimizer.offload_states(include=kinds, non_blocking=True)
        for kind in kinds:
            assert get_state_devices(engine, kind) == {torch.device("cpu")}
        return (before - torch.cuda.memory_allocated()) / share

    engine, steady = start(stage, **BF16), start(stage, **BF16)
    share = sum(each.numel() for each in engine.parameters()) / (world.size() if stage else 1)
    engine.offload_states()
    run_steps(engine, 1)
    engine.backward(engine(batch(engine.micro_steps)))
    assert freed_by("optim_states") == pytest.approx(8, rel=0.15)
    assert freed_by("hp_params") == pytest.approx(4, rel=0.15)
    assert stage < 2 or freed_by("lp_grads") == pytest.approx(2, rel=0.15)
    engine.step()
    engine.backward(engine(batch(engine.micro_steps)))
    assert freed_by("lp_params") > 1.7
    engine.offload_states(pin_memory=False)
    engine.step()
    run_steps(steady, 2)
    assert_same_weights(engine, steady)

    before = torch.cuda.memory_allocated()
    engine.offload_states(["lp_grads"])
    assert not stage or before - torch.cuda.memory_allocated() > 1.7 * share
    engine.offload_states()
    with shared_folder() as folder:
        engine.save_checkpoint(folder)
        assert get_state_devices(engine, "optim_states") == {torch.device("cpu")}
        engine.reload_states()
        assert all(get_state_devices(engine, x) == {world.device()} for x in OffloadStateTypeEnum)
        run_steps(engine, 1)
        engine.offload_states()
        engine.load_checkpoint(folder)
    run_steps(engine, 1), run_steps(steady, 1)
    assert_same_weights(engine, steady)


@pytest.mark.ranks(2, device="cuda")
@pytest.mark.parametrize("stage", [0, 3])
def test_fp32_weights_that_are_their_own_masters_step_after_offloading(stage):
    engine, steady = start(stage), start(stage)
    for _ in range(2):
        engine.offload_states()
        run_steps(engine, 1), run_steps(steady, 1)
    assert_same_weights(engine, steady)
    with pytest.raises(ValueError, match="OffloadDeviceEnum.cpu"):
        engine.offload_states(device="nvme")
