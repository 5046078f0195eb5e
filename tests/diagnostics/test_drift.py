"""Ranks whose weights drift apart all raise. Those that differ on purpose or by rounding don't."""

import contextlib
import copy
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import (
    PostLocalSGDOptimizer,
    ZeroRedundancyOptimizer,
    _apply_optimizer_in_backward,
)
from torch.nn.parallel import DistributedDataParallel

import bucketred
import simulated_card
from bucketred._diagnostics.sample import Sampler
from bucketred._reducer.reducer import Reducer
from support import crew, world
from support.models import WIDTH, Bag, Chain, linear, loss_of, randn, train, weigh_all
from support.oracle import assert_same_on_all_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*no round has seen")
two_ranks = pytest.mark.ranks(2, least=2)


def pair(depth=2, kind=optim.SGD, dtype=torch.float32, lr=0.05, **options):
    model = bucketred.DDP(Chain(depth).to(dtype), **options)
    torch.manual_seed(1 + world.rank())
    return model, kind(model.parameters(), lr=lr)


def steps(count, model, optimizer, program=train):
    for _ in range(count):
        optimizer.zero_grad()
        program(model)
        optimizer.step()


@contextlib.contextmanager
def drifts(*words):
    with pytest.raises(bucketred.MismatchError, match="drifted apart") as caught:
        yield
    (text,) = set(world.gather(str(caught.value)))
    assert all(word in text for word in ["check_drift=False", *words]), text


@contextlib.contextmanager
def counting(owner, name):
    """Yields a list with an item for each call of that method."""
    calls, method = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: (calls.append(None), method(*args))[1])
        yield calls


def differ(model):
    weights = torch.cat([p.detach().flatten().float().cpu() for p in model.parameters()]).tolist()
    first, *others = world.gather(weights)
    return any(each != first for each in others)


def assert_same_weights(model):
    assert_same_on_all_ranks(dict(model.named_parameters()))


# Each fault is a step of a loop. It is the last rank that goes its own way.


def another_rate(model, optimizer, step):
    optimizer.param_groups[0]["lr"] = 0.05 * (1 + 0.1 * world.is_last())
    steps(1, model, optimizer)


def clipping_of_its_own(model, optimizer, step):
    def program(model):
        train(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1 * (1 + world.is_last()))

    steps(1, model, optimizer, program)


def an_addition_to_the_mean(model, optimizer, step):
    def program(model):
        train(model)
        model.module.layers[0].bias.grad += 0.1 * world.is_last()

    steps(1, model, optimizer, program)


def one_step_left_out(model, optimizer, step):
    optimizer.zero_grad()
    train(model)
    if step or not world.is_last():
        optimizer.step()


def all_steps_left_out(model, optimizer, step):
    one_step_left_out(model, optimizer, 0)


def one_edit(model, optimizer, step):
    if step == 0 and world.is_last():
        model.module.layers[1].weight.data[3, 5] += 0.5
    steps(1, model, optimizer)


def one_load(model, optimizer, step):
    if step == 0 and world.is_last():
        model.module.load_state_dict(Chain(2).state_dict())
    steps(1, model, optimizer)


def one_nan(model, optimizer, step):
    if step == 0 and world.is_last():
        model.module.layers[1].bias.data[0] = torch.nan
    steps(1, model, optimizer, lambda model: train(model, [0]))


def one_local_step(model, optimizer, step):
    with model.no_sync() if step == 0 else contextlib.nullcontext():
        steps(1, model, optimizer)


def a_local_backward_after_each_round(model, optimizer, step):
    def program(model):
        train(model)
        with model.no_sync():
            train(model)

    steps(1, model, optimizer, program)


def two_steps_after_a_round_inside_no_sync(model, optimizer, step):
    def program(model):
        with model.no_sync():
            train(model)
            model.reduce()
        optimizer.step()

    optimizer.param_groups[0]["lr"] = 0.05 * (1 + 0.1 * world.is_last())
    steps(1, model, optimizer, program)


FAULTS = [
    *(another_rate, clipping_of_its_own, an_addition_to_the_mean, one_step_left_out),
    *(all_steps_left_out, one_edit, one_load, one_nan, one_local_step),
    *(a_local_backward_after_each_round, two_steps_after_a_round_inside_no_sync),
]


@two_ranks
@pytest.mark.parametrize("fault", FAULTS)
def test_an_early_fault_raises_on_every_rank_within_a_few_steps(fault):
    for healthy in (0, 3):
        model, optimizer = pair()
        steps(healthy, model, optimizer)
        with drifts("layers.", "rank 0"):
            for step in range(10 if world.is_on_card() else 4):
                fault(model, optimizer, step)
        assert all(p.grad is None for p in model.parameters())


@two_ranks
@pytest.mark.parametrize("fault", [another_rate, one_step_left_out, one_edit])
def test_a_fault_late_in_a_run_raises_within_forty_steps(fault):
    model, optimizer = pair()
    steps(520, model, optimizer)
    with drifts():
        for step in range(40):
            fault(model, optimizer, step)


@pytest.mark.ranks(3, least=2)
@pytest.mark.also_on_card
@pytest.mark.parametrize("options", [{}, {"min_ranks": 1}, {"transport": "c10d"}])
def test_ranks_that_skip_different_batches_under_a_schedule_raise_and_go_on_once_mended(options):
    model, optimizer = pair(**options)
    with drifts(f"rank {world.size() - 1}"):
        for step in range(16):
            if step != (2 if world.is_last() else 15):
                optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
                steps(1, model, optimizer)
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), 0)
    optimizer.param_groups[0]["lr"] = 0.01
    steps(10, model, optimizer)
    assert_same_weights(model)


@two_ranks
def test_drift_in_one_of_many_tensors_is_named():
    model = bucketred.DDP(Bag(**{f"p{number}": randn(40) for number in range(300)}))
    rare = {"params": [model.module.p217], "lr": 0.1 * (1 + world.rank())}
    others = [p for p in model.parameters() if p is not model.module.p217]
    with drifts("p217 is"):
        steps(10, model, optim.SGD([{"params": others}, rare], lr=0.1), weigh_all)


@two_ranks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_drift_shows_in_each_type(dtype):
    model = bucketred.DDP(Bag(weight=0.1 * randn(30, 30, dtype=dtype)))
    with drifts():
        steps(10, model, optim.SGD(model.parameters(), lr=20 * (1 + world.rank())), weigh_all)


@two_ranks
def test_steps_in_a_hook_raise():
    def step(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    model, _ = pair()
    optimizers = {p: optim.SGD([p], lr=0.1) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    with drifts():
        for _ in range(10):
            train(model)


@two_ranks
def test_an_optimizer_of_the_users_own_masters_is_followed():
    model, _ = pair()
    masters = [p.detach().clone() for p in model.parameters()]
    optimizer = optim.SGD(masters, lr=0.05 * (1 + world.rank()))
    with drifts():
        for _ in range(10):
            train(model)
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad, None
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)


class ByHand:
    """An update that torch's hooks do not see."""

    def __init__(self, parameters, lr):
        self.param_groups = [{"params": list(parameters), "lr": lr}]

    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            parameter.data -= group["lr"] * parameter.grad


@two_ranks
@pytest.mark.parametrize("fault", [another_rate, one_step_left_out])
def test_an_update_without_an_optimizer_is_followed(fault):
    model, optimizer = pair(kind=ByHand)
    steps(3, model, optimizer)
    with drifts():
        for step in range(16):
            fault(model, optimizer, step)


@two_ranks
def test_a_compiled_step_is_followed_also_after_plain_ones():
    model, optimizer = pair(1)
    steps(3, model, optimizer)
    optimizer.param_groups[0]["lr"] *= 1 + world.rank()
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with drifts():
        for _ in range(30):
            optimizer.zero_grad()
            train(model)
            step()


def attached():
    return bucketred.attach(DistributedDataParallel(Chain(2)))


def copied():
    return copy.deepcopy(bucketred.DDP(Chain(2)))


def pickled_before_the_option():
    model = bucketred.DDP(Chain(2))
    del model._insight["check_drift"]
    return pickle.loads(pickle.dumps(model))


def hooked():
    model = bucketred.DDP(Chain(2))
    model.register_comm_hook(None, lambda state, b: default_hooks.allreduce_hook(state, b))
    return model


@two_ranks
@pytest.mark.parametrize("make", [attached, copied, pickled_before_the_option, hooked])
def test_every_kind_of_wrapper_has_the_check(make):
    model = make()
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    steps(3, model, optimizer)
    with drifts():
        for step in range(10):
            another_rate(model, optimizer, step)


@two_ranks
def test_the_argument_or_the_variable_turns_it_off_and_both_are_checked():
    def drift(**options):
        model, optimizer = pair(**options)
        for step in range(10):
            another_rate(model, optimizer, step)

    drift(check_drift=False)
    with pytest.raises(ValueError, match="check_drift is 'no'"):
        drift(check_drift="no")
    with pytest.raises(bucketred.MismatchError, match="check_drift is True on rank 0"):
        drift(check_drift=world.rank() == 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUCKETRED_CHECK_DRIFT", "0")
        drift()
        with drifts("BUCKETRED_CHECK_DRIFT=0"):
            drift(check_drift=True)
        patch.setenv("BUCKETRED_CHECK_DRIFT", "never")
        with pytest.raises(ValueError, match="Set it to 0 or 1"):
            drift()


# No false alarm.


@torch.no_grad()
def shift(model, offsets, sign):
    for parameter, offset in zip(model.parameters(), offsets, strict=True):
        parameter.add_(offset, alpha=sign)


def sam(model):
    """Each rank ascends along its own gradient."""
    with model.no_sync():
        train(model)
    ascent = [0.05 * p.grad / p.grad.norm() for p in model.parameters()]
    model.zero_grad()
    shift(model, ascent, 1)
    train(model)
    shift(model, ascent, -1)


def weight_noise(model):
    noise = [0.1 * torch.randn_like(p) for p in model.parameters()]
    shift(model, noise, 1)
    train(model)
    shift(model, noise, -1)


@two_ranks
@pytest.mark.parametrize("program", [sam, weight_noise])
@pytest.mark.parametrize(
    ("dtype", "lr"), [(torch.float32, 0.01), (torch.float32, 0.0), (torch.bfloat16, 0.01)]
)
def test_a_perturbation_that_is_taken_back_is_no_alarm_and_hides_no_drift(program, dtype, lr):
    model, optimizer = pair(1, optim.Adam, dtype, lr)
    steps(40, model, optimizer, program)
    assert differ(model)
    optimizer.param_groups[0]["lr"] = 0.1 * world.rank()
    with drifts():
        steps(20, model, optimizer, program)


@two_ranks
def test_rounding_that_adam_blows_up_in_a_useless_bias_is_no_alarm():
    torch.manual_seed(0)
    model = bucketred.DDP(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.ReLU(), linear()))
    optimizer = optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.95), weight_decay=1e-4)
    torch.manual_seed(world.rank())
    steps(600, model, optimizer, weight_noise)
    first, *others = world.gather(model.module[0].bias.tolist())
    assert max(abs(a - b) for a, b in zip(first, others[0], strict=True)) > 1e-4


def noise_over_three_rounds(model):
    noise = [0.1 * torch.randn_like(p) for p in model.parameters()]
    shift(model, noise, 1)
    for _ in range(3):
        train(model)
    shift(model, noise, -1)


@two_ranks
@pytest.mark.parametrize("kind", [ByHand, optim.SGD])
@pytest.mark.parametrize("program", [sam, weight_noise, noise_over_three_rounds])
def test_a_perturbation_is_no_alarm_where_no_step_follows_a_round(program, kind):
    model, optimizer = pair(1, kind)
    steps(20, model, optimizer, program)
    assert differ(model)


@two_ranks
def test_sam_whose_ascent_is_an_optimizers_step_is_no_alarm():
    def program(model):
        saved = copy.deepcopy(model.module.state_dict())
        with model.no_sync():
            train(model)
        ascent.step()
        model.zero_grad()
        train(model)
        model.module.load_state_dict(saved)

    model, optimizer = pair()
    ascent = optim.SGD(model.parameters(), lr=0.5, maximize=True)
    steps(20, model, optimizer, program)
    assert_same_weights(model)


class Table(nn.Module):
    def __init__(self, is_functional):
        super().__init__()
        self.table = nn.Embedding(50, WIDTH, max_norm=None if is_functional else 1.0)
        self.head, self.is_functional = linear(), is_functional

    def forward(self, rows):
        if self.is_functional:
            return self.head(nn.functional.embedding(rows, self.table.weight, max_norm=1.0))
        return self.head(self.table(rows))


@two_ranks
@pytest.mark.parametrize("is_functional", [False, True])
def test_max_norm_is_no_alarm_and_hides_no_drift_of_other_weights(is_functional):
    def program(model):
        loss_of(model(torch.randint(50, [2], device=world.device()))).backward()

    model = bucketred.DDP(Table(is_functional).to(world.device()))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(world.rank())
    steps(15, model, optimizer, program)
    assert differ(model)
    optimizer.param_groups[0]["lr"] = 0.1 * (1 + world.rank())
    with drifts("head."):
        steps(20, model, optimizer, program)


class StochasticSGD(optim.Optimizer):
    """Rounds to bf16 with each rank's own random bits."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            bits = (parameter.float() - group["lr"] * parameter.grad.float()).view(torch.int32)
            bits = (bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)
            parameter.copy_(bits.view(torch.float32))


@two_ranks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stochastic_rounding_is_no_alarm(dtype):
    def program(model):
        model(lambda bag: sum((p * torch.randn_like(p)).sum() for p in bag.parameters())).backward()

    tensors = {"weight": randn(16, 16), "bias": 0 * randn(4), "scale": 1 + 0 * randn(1)}
    model = bucketred.DDP(Bag(**tensors).to(dtype))
    torch.manual_seed(world.rank())
    steps(500, model, StochasticSGD(model.parameters(), 0.003), program)
    assert differ(model)


@pytest.mark.ranks(2, 3, least=2)
@pytest.mark.also_on_card
def test_after_an_uneven_join_all_ranks_have_the_last_ones_momentum_and_schedule():
    model, optimizer = pair(kind=optim.Adam)
    schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    for _ in range(2):
        with model.join():
            for _ in range(3 * world.rank()):
                steps(1, model, optimizer)
                schedule.step()
    assert schedule.last_epoch == 6 * (world.size() - 1)
    steps(8, model, optimizer)
    assert_same_weights(model)


@two_ranks
def test_after_an_uneven_join_all_ranks_have_the_momentum_of_a_compiled_step():
    model = bucketred.DDP(Chain(1))
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for count in (2 + 2 * world.rank(), 4):
        with model.join():
            for _ in range(count):
                optimizer.zero_grad()
                train(model)
                step()
    assert_same_on_all_ranks({"momentum": next(iter(optimizer.state.values()))["momentum_buffer"]})


@pytest.mark.ranks(3, least=3)
def test_inside_join_the_ranks_that_have_inputs_are_compared():
    model, optimizer = pair()
    with drifts("rank 1"), model.join():
        for step in range(10 * bool(world.rank())):
            another_rate(model, optimizer, step)


def has_habits_and_drifts_when_told():
    model = bucketred.DDP(nn.Linear(8, 8), min_ranks=1)
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    torch.manual_seed(os.getpid())
    for _ in model.steps():
        if crew.next_order():
            model.module.bias.data += 1
        optimizer.zero_grad()
        noise = [0.1 * torch.randn_like(p) for p in model.parameters()]
        shift(model, noise, 1)
        model(torch.randn(8)).square().sum().backward()
        shift(model, noise, -1)
        model.module.bias.grad = model.module.bias.grad / 2
        optimizer.step()
        crew.report(ranks=model.ranks)


def test_a_loss_and_a_replacement_are_no_alarm_and_the_check_goes_on():
    def wait_for(hand, among, steps):
        ranks.wait(f"{among}", lambda: hand.reported("ranks")[-steps:] == [among] * steps)

    with crew.Crew(has_habits_and_drifts_when_told, 3) as ranks:
        wait_for(ranks.hands[0], [0, 1, 2], steps=40)
        ranks.hands[0].signal(signal.SIGKILL)
        wait_for(ranks.hands[1], [1, 2], steps=10)
        wait_for(ranks.replace(0), [0, 1, 2], steps=40)
        ranks.hands[2].orders.send("drift")
        (text,) = {ranks.error(hand) for hand in ranks.hands.values()}
    assert text.startswith("MismatchError: The weights on rank 2 have drifted apart")


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_post_local_sgd_is_no_alarm():
    model, inner = pair()
    state = post_localSGD_hook.PostLocalSGDState(None, None, 3, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    steps(22, model, PostLocalSGDOptimizer(inner, PeriodicModelAverager(8, 3)))
    assert differ(model)


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.detach().div_(world.size()))


@two_ranks
@pytest.mark.parametrize("rounds", [[], [0], [3], [0, 2]], ids=str)
def test_local_sgd_is_no_alarm_though_some_of_its_steps_have_a_round(rounds):
    model, optimizer = pair()
    for step in range(32):
        with contextlib.nullcontext() if step % 4 in rounds else model.no_sync():
            steps(1, model, optimizer)
        if step % 16 == 15:
            average(model)
    assert_same_weights(model)


@two_ranks
def test_ranks_that_average_their_weights_after_each_step_are_no_alarm():
    model, optimizer = pair()
    for step in range(10):
        another_rate(model, optimizer, step)
        average(model)


@two_ranks
def test_changes_that_all_ranks_make_are_no_alarm():
    model, optimizer = pair()
    module, start = model.module, copy.deepcopy(model.module.state_dict())
    weight = module.layers[1].weight

    def resize():
        module.extra.data = randn(5 + len(module.extra))

    changes = [
        lambda: module.load_state_dict(start),
        lambda: module.layers[0].requires_grad_(False),
        lambda: setattr(module, "extra", nn.Parameter(randn(3))),
        resize,
        lambda: module.layers[0].requires_grad_(True),
        lambda: world.rank() and setattr(weight, "data", weight.data.T.contiguous().T),
        lambda: module.double(),
        lambda: weight.data.fill_(torch.nan),
    ]
    for change in changes:
        optimizer.zero_grad()
        change()
        steps(4, model, optimizer)


@two_ranks
def test_one_rank_may_evaluate_an_average_of_its_own_between_steps():
    model, optimizer = pair()
    average = optim.swa_utils.AveragedModel(model.module)
    for _ in range(12):
        steps(1, model, optimizer)
        if world.rank() == 0:
            average.update_parameters(model.module)
            kept = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(average.module.state_dict())
            with torch.no_grad():
                model(randn(4, WIDTH))
            model.module.load_state_dict(kept)
    assert_same_weights(model)


@two_ranks
def test_what_the_wrapper_does_not_replicate_may_differ():
    module = Chain(2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["layers.0.bias"])
    model = bucketred.DDP(module)
    torch.manual_seed(world.rank())
    steps(10, model, optim.SGD(model.parameters(), lr=0.1))
    assert differ(model)


# What it costs.


def plain():
    model, optimizer = pair(1)
    return lambda: steps(1, model, optimizer)


def with_skips_of_a_scaler():
    def step():
        optimizer.zero_grad()
        factor = torch.inf if torch.rand(1) < 0.2 else 1
        scaler.scale(loss_of(model(randn(4, WIDTH))) * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    (model, optimizer), scaler = pair(1), torch.amp.GradScaler(world.device().type)
    return step


def with_torchs_sharded_optimizer():
    model, _ = pair(1)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.01)
    return lambda: steps(1, model, optimizer)


def with_optimizers_in_backward():
    module = Chain(1)
    _apply_optimizer_in_backward(optim.SGD, module.parameters(), {"lr": 0.1})
    model = bucketred.DDP(module)
    return lambda: train(model)


def with_two_wrappers():
    def step():
        steps(1, critic, for_critic, lambda _: train(lambda x: critic(generator(x).detach())))
        steps(1, generator, for_generator, lambda _: train(lambda x: critic(generator(x))))

    (generator, for_generator), (critic, for_critic) = pair(1), pair(1)
    return step


@pytest.mark.ranks(2, least=2, backend="gloo")
@pytest.mark.parametrize(
    "make",
    [
        *(plain, with_skips_of_a_scaler, with_torchs_sharded_optimizer),
        *(with_optimizers_in_backward, with_two_wrappers),
    ],
)
def test_a_healthy_job_has_no_exchange_for_it(make):
    step = make()
    with counting(Reducer, "agree") as exchanges, counting(Sampler, "take") as samples:
        for _ in range(24):
            step()
    assert samples and not exchanges


@two_ranks
def test_samples_thin_out_to_one_in_31_steps():
    model, optimizer = pair(1)
    steps(540, model, optimizer)
    with counting(Sampler, "take") as samples:
        steps(62, model, optimizer)
    assert len(samples) == 2


@pytest.mark.ranks(2, least=2, device="cuda", backend="nccl")
@pytest.mark.parametrize("program", [train, weight_noise])
def test_it_never_waits_for_a_card_even_to_find_drift(program):
    if not simulated_card.is_active():
        return
    model, optimizer = pair()
    steps(3, model, optimizer)
    simulated_card.counts()
    steps(12, model, optimizer, program)
    optimizer.param_groups[0]["lr"] *= 1 + world.rank()
    with pytest.raises(bucketred.MismatchError, match="drifted apart"):
        steps(20, model, optimizer, program)
    assert simulated_card.counts()["syncs"] == 0
