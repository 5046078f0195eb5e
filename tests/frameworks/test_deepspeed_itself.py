"""One config on `bucketred.initialize` and on DeepSpeed itself, compared after every step."""

import copy
import functools
import itertools
import math
import os
import sys
import types
from unittest import mock

import pytest
import torch

import bucketred
from bucketred.integrations.deepspeed.engine_settings import EngineSettings
from bucketred.integrations.deepspeed.package import accessors, names
from support import world
from support.engines import CLEARS, PEERS, PROGRAMS, STAGES, Dials, Net, batch, config, dials_config
from support.frameworks import on_two_ranks

pytestmark = pytest.mark.skipif(not PEERS.exists(), reason="make test-long installs DeepSpeed")


@functools.cache
def deepspeed():
    sys.path.append(str(PEERS))
    rank, size = str(world.rank()), str(world.size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    # It would compile an all-reduce of its own. And fp16 works, slowly, on any CPU.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        deepspeed.init_distributed("gloo")
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    return deepspeed


def both(settings):
    """Its default buckets would take gigabytes, and its own Adam a compiler.

    In 16 bits its stage 0 begins with a step on zeros, and in fp16 it divides by a scale that it
    has not applied. So there ours is compared with its stage 1.
    """
    settings = copy.deepcopy(settings)
    settings["zero_optimization"]["reduce_bucket_size"] = 1e5
    settings["optimizer"]["params"]["torch_adam"] = True
    ours = bucketred.initialize(model=Net(), config=settings)[0]
    if ours.fp16_enabled() or ours.bfloat16_enabled():
        settings["zero_optimization"]["stage"] = ours.zero_optimization_stage() or 1
    return ours, deepspeed().initialize(model=Net(), config=settings)[0]


def weights_of(theirs):
    with deepspeed().zero.GatheredParameters(list(theirs.parameters())):
        return {name: p.detach().clone() for name, p in theirs.module.named_parameters()}


def scale_of(engine):
    return engine.optimizer.cur_scale if engine.fp16_enabled() else 1


def compare(
    settings,
    steps,
    tolerance,
    overflows=(),
    before_backward=lambda engine: None,
    compares_norms=True,
):
    """The tolerance is relative: to the norm, and to how far the weights have moved."""
    ours, theirs = engines = both(settings)
    start, scales = weights_of(theirs), []
    for step in range(steps):
        for engine in engines:
            for _ in range(engine.gradient_accumulation_steps()):
                loss = engine(batch(engine.micro_steps))
                before_backward(engine)
                engine.backward(loss * (1e9 if step in overflows and world.rank() == 1 else 1))
                engine.step()
        assert ours.get_lr() == pytest.approx(theirs.get_lr(), rel=1e-12, abs=1e-18), step
        assert scale_of(ours) == scale_of(theirs), step
        for name in ("global_steps", "skipped_steps", "micro_steps", "global_samples"):
            assert getattr(ours, name) == getattr(theirs, name), name
        # It has none at stage 0 in fp32.
        if compares_norms and theirs.get_global_grad_norm() is not None:
            norm = float(theirs.get_global_grad_norm())
            # When its stage 3 doubles the scale, it divides that step's gradients by the new one.
            if ours.zero_optimization_stage() == 3 and scales and scale_of(ours) > scales[-1]:
                norm *= 2
            assert ours.get_global_grad_norm() == pytest.approx(norm, rel=tolerance), step
        expected, found = weights_of(theirs), bucketred.full_state_dict(ours)
        for name, value in expected.items():
            assert found[name].dtype == value.dtype
            moved, off = ((value.double() - x.double()).norm() for x in (start[name], found[name]))
            assert off <= tolerance * moved, (step, name, float(off / moved))
        scales.append(scale_of(ours))
    assert moved > 0
    theirs.destroy()
    return ours, scales


WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}}


@on_two_ranks
@pytest.mark.parametrize("stage", [0, 1])
def test_muon_with_its_defaults(stage):
    """It clips what it has orthogonalised, so there is no clipping. It iterates in fp16."""
    muon = {"type": "Muon", "params": {"weight_decay": 0.1, "adam_lr": 0.002}}
    with torch.compiler.set_stance("force_eager"):
        compare(config(stage, optimizer=muon, gradient_clipping=0), 2, 5e-2, compares_norms=False)


@on_two_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_fp32_with_accumulation_clipping_and_warm_up(stage):
    ours, _ = compare(config(stage, scheduler=WARMUP), 7, 1e-4)
    assert ours.get_global_grad_norm() > ours.gradient_clipping()


@on_two_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_bf16_casts_the_model_and_steps_masters(stage):
    compare(config(stage, bf16={"enabled": True}), 4, 0.005)


@on_two_ranks
@pytest.mark.parametrize(
    ("stage", "more", "expected"),
    [
        *((stage, {}, [64, 64, 64, 32, 16, 16, 16, 32, 32, 32]) for stage in STAGES),
        (2, {"consecutive_hysteresis": True}, [64, 64, 64, 64, 32, 32, 32, 64, 64, 64]),
        (1, {"hysteresis": 1, "min_loss_scale": 8}, [64, 32, 32, 16, 8, 8, 8, 16, 8, 8]),
        (3, {"loss_scale": 128}, [128] * 10),
    ],
)
def test_the_fp16_scale_falls_with_hysteresis_and_grows(stage, more, expected):
    fp16 = {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2, **more}
    settings = config(stage, fp16=fp16, scheduler=WARMUP)
    ours, scales = compare(settings, 10, 0.005, overflows=(1, 3, 4, 8))
    assert scales == expected and ours.skipped_steps == 4


@on_two_ranks
def test_adam_is_adamw_unless_the_config_says_otherwise():
    results = []
    for kind, more in [("Adam", {}), ("adamw", {}), ("Adam", {"adam_w_mode": False})]:
        settings = config(2)
        settings["optimizer"] = {
            "type": kind,
            "params": {**settings["optimizer"]["params"], **more},
        }
        results.append(compare(settings, 2, 1e-4)[0].module.last.weight)
    assert torch.equal(results[0], results[1]) and not torch.allclose(results[0], results[2])


@on_two_ranks
def test_a_config_without_clipping_clips_at_one():
    settings = {key: value for key, value in config(1).items() if key != "gradient_clipping"}
    assert compare(settings, 2, 1e-4)[0].get_global_grad_norm() > 1


@on_two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_grad_between_micro_batches_clears_nothing_from_stage_2_on(stage):
    compare(config(stage), 2, 1e-4, before_backward=lambda engine: engine.zero_grad())


@on_two_ranks
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_the_tests_of_an_engines_step_expect(name, stage):
    if stage == 0 and name.startswith("plain"):
        pytest.skip("DeepSpeed refuses a plain backward at stage 0")
    program, expected = PROGRAMS[name]
    settings = dials_config(stage, 2, zero_allow_untested_optimizer=True)
    settings["zero_optimization"]["reduce_bucket_size"] = 1e5
    for who, clear in CLEARS.items():
        optimizer = torch.optim.SGD((module := Dials()).parameters(), lr=1)
        theirs = deepspeed().initialize(model=module, optimizer=optimizer, config=settings)[0]
        program(theirs, clear)
        assert (-weights_of(theirs)["inner.weight"][0, :4]).tolist() == expected(stage, who), who
        theirs.destroy()


@on_two_ranks
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_optimizers_own_step_clips_and_uses_the_gradients_up(stage):
    ours, theirs = both(config(stage, gradient_accumulation_steps=1))
    for engine in (ours, theirs):
        for number in range(3):
            engine.optimizer.zero_grad()
            engine.backward(engine(batch(number)))
            engine.optimizer.step()
    found = dict(bucketred.full_state_dict(ours))
    torch.testing.assert_close(found, weights_of(theirs), rtol=0, atol=1e-6)


@on_two_ranks
@pytest.mark.parametrize("shape", ["log", "linear"])
def test_every_schedule_gives_the_same_rates(shape):
    rates = {"warmup_min_lr": [0.001, 0], "warmup_max_lr": [0.1, 0.02]}
    cosine = {"total_num_steps": 9, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}
    for name, params in [
        ("WarmupLR", {}),
        ("WarmupLR", rates),
        ("WarmupDecayLR", {"total_num_steps": 9}),
        ("WarmupDecayLR", {"total_num_steps": 3, **rates}),
        ("WarmupCosineLR", {"total_num_steps": 9}),
        ("WarmupCosineLR", cosine),
    ]:
        for length in (1, 5):
            params = {**params, "warmup_type": shape, "warmup_num_steps": length}
            module = Net()
            mine, other = (
                torch.optim.SGD(
                    [{"params": layer.parameters()} for layer in module.children()], 0.3
                )
                for _ in range(2)
            )
            settings = config(0, scheduler={"type": name, "params": params})
            ours = bucketred.initialize(model=module, optimizer=mine, config=settings)[3]
            theirs = getattr(deepspeed().runtime.lr_schedules, name)(other, **params)
            for _ in range(12):
                found = [group["lr"] for group in mine.param_groups]
                assert found == ours.get_last_lr() == pytest.approx(theirs.get_last_lr(), abs=1e-15)
                ours.step(), theirs.step()


@on_two_ranks
def test_a_model_that_deepspeeds_own_init_has_partitioned_is_taken_over():
    with deepspeed().zero.Init(config_dict_or_path=config(3)):
        module = Net()
    assert module.first.weight.numel() == 0
    with deepspeed().zero.GatheredParameters(list(module.parameters())):
        plain = Net(seed=1)
        plain.load_state_dict(module.state_dict())
    engines = [bucketred.initialize(model=each, config=config(3))[0] for each in (module, plain)]
    for engine in engines:
        for number in range(4):
            engine.backward(engine(batch(number)))
            engine.step()
    assert "ds_id" not in vars(module.first.weight) and math.isfinite(engine.get_global_grad_norm())
    torch.testing.assert_close(*map(bucketred.full_state_dict, engines), rtol=0, atol=0)


@on_two_ranks
def test_parameters_and_the_engine_answer_as_its_own_do():
    ours, theirs = both(config(3, scheduler=WARMUP, bf16={"enabled": True}))
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        for name in ("ds_shape", "ds_numel", "ds_status", "ds_param_type"):
            assert getattr(mine, name) == getattr(other, name), name
        for name in ("partition_numel", "aligned_size", "padding_size"):
            assert getattr(mine, name)() == getattr(other, name)(), name
        assert mine.ds_summary().keys() == other.ds_summary().keys()
        assert torch.equal(mine.ds_tensor, other.ds_tensor)
    for engine in (ours, theirs):
        engine.set_train_batch_size(18)
        engine.set_train_micro_batch_size(2)
    for name, method in vars(EngineSettings).items():
        if callable(method) and not name.startswith("_") and name != "get_batch_info":
            assert getattr(ours, name)() == getattr(theirs, name)(), name
    theirs.destroy()


@on_two_ranks
def test_the_small_parts_that_are_supplied_without_it_act_as_its_own():
    root, utils = names.SUPPLIED[""], names.SUPPLIED["utils"]
    ours, theirs = types.SimpleNamespace(**root | utils), deepspeed()
    for part in ("major", "minor", "patch"):
        assert getattr(ours, f"__version_{part}__") == getattr(theirs, f"__version_{part}__")
    repeated = (kind([1, 2]) for kind in (ours.RepeatingLoader, theirs.utils.RepeatingLoader))
    assert [list(itertools.islice(each, 5)) for each in repeated] == [[1, 2, 1, 2, 1]] * 2
    for package in (ours, theirs):
        with package.OnDevice(torch.bfloat16, device="meta"):
            weight = torch.nn.Linear(2, 2).weight
        assert weight.is_meta and weight.dtype == torch.bfloat16 != torch.empty(1).dtype
        accelerator = package.get_accelerator()
        assert accelerator.on_accelerator(torch.empty(1)) and accelerator.is_bf16_supported()
        assert accelerator.device_name(0) == "cpu" and accelerator.max_memory_allocated() >= 0


@on_two_ranks
def test_its_expert_parallel_layers_are_refused():
    deepspeed()
    from deepspeed.moe.experts import Experts

    module = torch.nn.Sequential(Experts(torch.nn.Linear(2, 2), 2))
    with pytest.raises(bucketred.Error, match="0 is DeepSpeed's Experts.*expert parallelism"):
        bucketred.initialize(model=module, config=config(2))


@on_two_ranks
def test_every_key_of_its_zero_section_is_known():
    from bucketred.integrations.deepspeed import schema

    fields = deepspeed().runtime.zero.config.DeepSpeedZeroConfig.model_fields
    spellings = {*fields, *(field.alias for field in fields.values() if field.alias)}
    assert not spellings - schema.ZERO.keys() - schema.RENAMED.keys()


@on_two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_the_safe_functions_give_its_values(stage):
    """Its stage 2 has no local values, and no gradients but between the last backward and step."""

    def read(engine, functions, names):
        arguments = {name: ["exp_avg"] * name.endswith("state") for name in names}
        return [
            getattr(functions, f"safe_get_{kind}_{name}")(parameter, *arguments[name]).clone()
            for kind in ["full", "local"][: stage - 1]
            for name in names
            for parameter in engine.parameters()
        ]

    engines, found = both(config(stage, fp16={"enabled": True, "loss_scale": 64})), [[], []]
    for engine, functions, values in zip(
        engines, [accessors, deepspeed().utils], found, strict=True
    ):
        for number in range(2):
            engine.backward(engine(batch(number)))
            values += read(engine, functions, ["grad"] * (stage == 3 or number))
            if number:
                functions.safe_set_full_grad(bias := engine.module.last.bias, torch.ones(8) * 4)
            engine.step()
        values += read(
            engine, functions, ["fp32_param", "optimizer_state"] + ["grad"] * (stage - 2)
        )
        values.append(functions.safe_get_full_optimizer_state(bias, "exp_avg_sq"))
    for number, (ours, theirs) in enumerate(zip(*found, strict=True)):
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype, number
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm(), number
    engines[1].destroy()
