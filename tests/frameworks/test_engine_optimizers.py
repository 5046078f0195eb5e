"""The engine with optimizers other than Adam, against plain torch in one process."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred.integrations.deepspeed.package import names, zero_to_fp32
from support import world
from support.checkpoints import assert_same, shared_folder
from support.engines import STAGES, config
from support.resuming import Tensors, listed, muon_and_adamw

pytestmark = pytest.mark.ranks(2, exact=True)
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}}
UNTESTED = {"zero_allow_untested_optimizer": True}


def start(stage, make=None, seed=0, build=Tensors, scheduler=None, **more):
    module = build(seed).to(world.device())
    given = {"optimizer": make and make(module), "lr_scheduler": scheduler}
    return bucketred.initialize(model=module, config=config(stage, **more), **given)[0]


def train(engine, steps, factor=1):
    for number in (2 * step + half for step in steps for half in (0, 1)):
        engine.backward(engine(number, world.rank(), world.size()) * factor)
        engine.step()


def one_process(make, steps, max_norm=0.5, build=Tensors):
    optimizers = listed(make(module := build(0).to(world.device())))
    for step in range(steps):
        ((module(2 * step) + module(2 * step + 1)) / 2).backward()
        dense = (p.grad.to_dense() for p in module.parameters() if p.grad is not None)
        factor = min(1, (max_norm or math.inf) / (nn.utils.get_total_norm(list(dense)) + 1e-6))
        for p in (p for p in module.parameters() if p.grad is not None):
            p.grad *= factor
        for each in optimizers:
            each.step()
            each.zero_grad()
    return {name: value.cpu() for name, value in module.state_dict().items()}


def assert_resumes(starts, expected, tolerance=2e-6):
    """Each engine takes a step from the last one's checkpoint, in fp16 after an overflow."""
    with shared_folder() as folder:
        for step, make_engine in enumerate(starts):
            engine = make_engine(step)
            if step:
                engine.load_checkpoint(folder)
            if engine.fp16_enabled():
                scale = engine.optimizer.cur_scale
                train(engine, [step], factor=1e9 if world.is_last() else 1)
                assert engine.optimizer.overflow and engine.optimizer.cur_scale == scale / 2
            train(engine, [step])
            engine.save_checkpoint(folder)
        found = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
        world.gather("read")
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    return engine


def at(stage, make=None, **more):
    return lambda seed: start(stage, make, seed, **more)


def adafactor(module):
    return torch.optim.Adafactor(module.parameters(), lr=0.1)


def test_adafactor_accumulates_clips_scales_and_resumes_at_every_stage():
    offloaded = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    legs = [(0, BF16), (3, FP16), (0, FP16), (1, {}), (2, BF16 | offloaded), (0, {})]
    starts = [at(stage, adafactor, **more) for stage, more in legs]
    assert_resumes(starts, one_process(adafactor, len(legs)))


def test_a_list_of_optimizers_has_one_schedule_and_resumes_at_every_stage():
    """Without clipping, Muon's 16-bit iteration gets the same bits."""
    more = {"gradient_clipping": 0}
    legs = [(0, {}), (1, BF16), (0, BF16), (2, {}), (3, {}), (0, {})]
    starts = [at(stage, muon_and_adamw, **more, **types) for stage, types in legs]
    assert_resumes(starts, one_process(muon_and_adamw, len(legs), max_norm=0))

    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    for stage in (0, 2):
        for scheduler in (halving, lambda both: list(map(halving, both.optimizers))):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                train(engine := start(stage, muon_and_adamw, scheduler=scheduler), range(2))
            assert engine.get_lr() == engine.lr_scheduler.get_last_lr() == [0.005, 0.0025]


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.1, **options):
        super().__init__(parameters, {"lr": lr, **options})

    def stepped(self):
        groups = self.param_groups
        return [(p, group) for group in groups for p in group["params"] if p.grad is not None]


class Normalised(Plain):
    """It is elementwise on small tensors, as a trial's are."""

    @torch.no_grad()
    def step(self, closure=None):
        for p, group in self.stepped():
            p -= group["lr"] * p.grad / (p.grad.norm() if p.numel() > 1000 else 1)


class Coupled(Plain):
    """It knows its parameters by views that it took when it was made, and counts in itself."""

    steps = 0

    def __init__(self, parameters):
        super().__init__(parameters)
        self.views = {p: p.detach().view(-1) for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        total = sum(p.grad.abs().sum() for p, _ in self.stepped()) * self.steps
        for p, group in self.stepped():
            moment = self.state[p].setdefault("moment", torch.zeros_like(p)).add_(p.grad)
            self.views[p] -= 100 * group["lr"] * moment.view(-1) / total


class SharedNorm(Plain):
    @torch.no_grad()
    def step(self, closure=None):
        total = sum(p.grad.square().sum() for p, _ in self.stepped()) ** 0.5
        for p, group in self.stepped():
            p -= group["lr"] * p.grad / total.clamp(min=1)


class Broadcasting(Normalised):
    def step(self, closure=None):
        super().step()
        for p, _ in self.stepped():
            dist.broadcast(p.data, 0)


class Fussy(Normalised):
    def step(self, closure=None):
        assert all(hasattr(p, "mark") for p, _ in self.stepped())
        super().step()


def of(kind):
    return lambda module: kind(module.parameters())


def test_an_unknown_optimizer_gets_whole_tensors_or_an_error():
    with pytest.warns(UserWarning, match="Normalised will step each tensor on one rank"):
        starts = [at(stage, of(Normalised), **UNTESTED) for stage in (2, 3)]
        assert_resumes(starts, one_process(of(Normalised), 2))
    for kind, more, words in [
        (Normalised, {}, "zero_allow_untested_optimizer"),
        (SharedNorm, UNTESTED, "SharedNorm couples tensors.*stage 0"),
        (Broadcasting, UNTESTED, "exchanges data between the ranks"),
        (Fussy, UNTESTED, "a trial failed.*Fussy.per_tensor = True"),
    ]:
        with pytest.raises(bucketred.Error, match=words):
            start(2, of(kind), **more)
    start(2, of(type("Vouched", (Fussy,), {"per_tensor": True})))


class Sparse(nn.Embedding):
    def __init__(self, seed):
        random = torch.Generator().manual_seed(seed)
        weight = torch.randn(9, 4, generator=random).bfloat16().float()
        super().__init__(9, 4, sparse=True, _weight=weight)

    def forward(self, step, *place):
        return super().forward(torch.tensor([step, 8], device=self.weight.device)).float().sum()


@pytest.mark.also_on_card
def test_stage_0_in_16_bits_takes_any_optimizer():
    in_fp32 = {"data_types": {"grad_accum_dtype": "fp32"}}
    starts = [at(0, of(Coupled), **more) for more in (BF16, FP16, BF16 | in_fp32)]
    engine = assert_resumes(starts, one_process(of(Coupled), 3))
    assert engine.wide.dtype == torch.bfloat16 and engine.unused not in engine.optimizer.state

    twin = start(0, of(Coupled), seed=1, **BF16)
    twin.module.load_state_dict(engine.module.state_dict())
    twin.basic_optimizer.steps = engine.basic_optimizer.steps
    twin.optimizer.load_state_dict(copy.deepcopy(engine.optimizer.state_dict()))
    for each in (engine, twin):
        each.one.data.fill_(5)
        train(each, [3])
    assert_same(twin.optimizer.state_dict(), engine.optimizer.state_dict())
    assert engine.one.item() == pytest.approx(5, abs=0.1)

    if not world.is_on_card():
        make = of(torch.optim.SparseAdam)
        assert_resumes([at(0, make, build=Sparse, **BF16)] * 2, one_process(make, 2, build=Sparse))


@pytest.mark.parametrize("more", [{}, FP16], ids=["fp32", "fp16"])
def test_a_step_that_one_rank_aborts_after_its_backward_is_void_at_stage_0(more):
    engine = start(0, muon_and_adamw, gradient_clipping=0, **more)
    train(engine, [0])
    engine.backward(engine(8))
    engine.step()
    engine.backward(engine(9))
    with contextlib.nullcontext() if world.is_last() else pytest.raises(bucketred.StepAborted):
        engine.abort_step() if world.is_last() else engine.step()
    train(engine, [1])
    found, expected = bucketred.full_state_dict(engine), one_process(muon_and_adamw, 2, max_norm=0)
    torch.testing.assert_close(found, {name: expected[name].to(found[name]) for name in found})


class Unsavable(Normalised):
    def step(self, closure=None):
        super().step()
        for p, _ in self.stepped():
            self.state[p]["context"] = contextlib.nullcontext()


@pytest.mark.filterwarnings("ignore:Unsavable will step each tensor")
def test_state_that_cannot_be_saved_is_refused_at_the_first_step():
    for stage in (0, 2):
        engine = start(stage, of(Unsavable), **BF16, **UNTESTED)
        before = bucketred.full_state_dict(engine)
        with pytest.raises(bucketred.Error, match="No checkpoint can hold.*nullcontext"):
            train(engine, [0])
        assert_same(bucketred.full_state_dict(engine), before)


class Layers(Tensors):
    def __init__(self, seed):
        super().__init__(seed)
        for name, shape in {"embed": (7, 4), "filters": (20, 2, 2, 3), "stack": (2, 5, 3)}.items():
            self.register_parameter(name, nn.Parameter(torch.ones(shape)))


class BySingularValues(Plain):
    """Muon as its definition has it, in fp64."""

    @torch.no_grad()
    def step(self, closure=None):
        for p, group in self.stepped():
            moment = self.state[p]["moment"] = 0.9 * self.state[p].get("moment", 0) + 0.1 * p.grad
            ahead = (0.1 * p.grad + 0.9 * moment).double().cpu()
            ahead = ahead.flatten(1) if p.dim() == 4 else ahead
            left, values, right = torch.linalg.svd(ahead, full_matrices=False)
            values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            update = left * values.unsqueeze(-2) @ right
            update *= max(1, ahead.size(-2) / ahead.size(-1)) ** 0.5
            p -= group["lr"] * (update.reshape(p.shape).to(p) + 0.1 * p)


@pytest.mark.also_on_card
def test_a_configs_muon_is_one_process_s_at_every_stage():
    def make(module):
        named = dict(module.named_parameters())
        others = [named.pop(name) for name in ("embed", "vector", "one")]
        adamw = torch.optim.AdamW(others, 0.01, (0.9, 0.95), 1e-10, weight_decay=0.1)
        return [BySingularValues(named.values(), lr=0.03), adamw]

    def muon(method):
        params = {"lr": 0.01, "muon_lr": 0.03, "momentum": 0.9, "weight_decay": 0.1}
        return {"type": "Muon", "params": {**params, "ns_method": method}}

    last = "gram" if world.is_on_card() else "standard"  # A card has 16 bits for it.
    legs = [(0, FP16, "gram"), (1, {}, "gram"), (2, BF16, "gram"), (3, FP16, last), (0, {}, last)]
    starts = [at(stage, build=Layers, optimizer=muon(way), **more) for stage, more, way in legs]
    expected = one_process(make, len(legs), build=Layers)
    engine = assert_resumes(starts, expected, 2e-3 if world.is_on_card() else 1e-5)
    groups = [(group["name"], group["use_muon"]) for group in engine.optimizer.param_groups]
    assert groups == [("muon-params", True), ("adam-params", False)]


def test_a_configs_muon_takes_new_groups_alike_at_stages_0_and_2():
    found = []
    for stage, more in [(0, {}), (0, BF16), (2, {})]:
        engine = start(stage, optimizer={"type": "Muon", "params": {"lr": 0.01}}, **more)
        module = engine.module
        module.scales, module.matrix = (
            nn.Parameter(module.tall.new_ones(*s)) for s in ([3], [3, 3])
        )
        engine.optimizer.add_param_group({"params": module.scales, "momentum": 0.5})
        engine.optimizer.add_param_group({"params": module.matrix, "momentum": 0.5})
        with pytest.raises(ValueError, match="in a group already"):
            engine.optimizer.add_param_group({"params": module.wide})
        train(engine, [0])
        groups = engine.optimizer.param_groups
        found.append({g["params"][0].dim(): "ns_method" in g for g in groups if "name" not in g})
    assert found == [{1: False, 2: True}] * 3


class PaperLion(Plain):
    @torch.no_grad()
    def step(self, closure=None):
        for p, group in self.stepped():
            moment = self.state[p].get("moment", 0)
            p -= group["lr"] * ((0.5 * moment + 0.5 * p.grad).sign() + 0.1 * p)
            self.state[p]["moment"] = 0.75 * moment + 0.25 * p.grad


def test_a_configs_lion_and_deepspeeds_classes_are_one_optimizer():
    params = {"lr": 0.1, "betas": [0.5, 0.75], "weight_decay": 0.1}
    lion = {"optimizer": {"type": "Lion", "params": params}, "gradient_clipping": 0}
    makes = [
        None,
        lambda module: names.FusedLion(module.parameters(), 0.1, (0.5, 0.75), 0.1),
        lambda module: names.DeepSpeedCPULion(module.parameters(), **params),
        None,
    ]
    starts = [at(stage, make, **lion, **BF16) for stage, make in zip(STAGES, makes, strict=True)]
    assert_resumes(starts, one_process(of(PaperLion), 4, max_norm=0))
