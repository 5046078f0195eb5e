"""An optimizer's step on gradients that no round has seen gets one warning, and no other does."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import (
    PostLocalSGDOptimizer,
    ZeroRedundancyOptimizer,
    _apply_optimizer_in_backward,
)
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred._insight import unseen
from support import world
from support.models import Chain, batch, linear, loss_of, randn, train

LOCAL, BY_HAND, IN_A_HOOK = "outside no_sync()", "by hand", "in a hook"


@contextlib.contextmanager
def warns(*words):
    """One warning that has all these words, or none if there are no words."""
    torch.manual_seed(world.rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [each for each in caught if "no round has seen" in str(each.message)]
    texts = [str(each.message) for each in ours]
    assert len(ours) == bool(words), texts
    assert all(word in texts[0] and ours[0].filename == __file__ for word in words), texts


def pair(depth=4, **options):
    model = bucketred.DDP(Chain(depth), **options)
    return model, sgd(model)


def sgd(module):
    return optim.SGD(module.parameters(), lr=0.01)


def steps(count, program, model, optimizer, set_to_none=True):
    for _ in range(count):
        optimizer.zero_grad(set_to_none)
        program(model)
        optimizer.step()


def local(model):
    with model.no_sync():
        train(model)


def local_last(model):
    train(model)
    local(model)


def local_forward(model):
    with model.no_sync():
        loss = loss_of(model(batch()))
    loss.backward()


def local_backward(model):
    loss = loss_of(model(batch()))
    with model.no_sync():
        loss.backward()


def local_after_a_dropped_round(model):
    train(model)
    model.zero_grad()
    local(model)


def by_hand(model):
    parameters = list(model.parameters())
    found = torch.autograd.grad(loss_of(model(batch())), parameters)
    for parameter, gradient in zip(parameters, found, strict=True):
        parameter.grad = gradient


def by_hand_after_a_round(model):
    train(model)
    by_hand(model)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    ("program", "cause"),
    [
        *((each, LOCAL) for each in (local, local_last, local_forward, local_backward)),
        (local_after_a_dropped_round, LOCAL),
        (by_hand, BY_HAND),
        (by_hand_after_a_round, BY_HAND),
    ],
)
def test_the_first_such_step_warns_with_its_cause_and_the_fix(program, cause):
    for healthy, set_to_none, depth in [(0, True, 4), (5, True, 4), (5, False, 4), (35, True, 5)]:
        model, optimizer = pair(depth)
        with warns():
            steps(healthy, train, model, optimizer, set_to_none)
        with warns("SGD steps layers.", cause, "model.reduce()"):
            steps(1, program, model, optimizer, set_to_none)
        with warns():
            steps(2, program, model, optimizer, set_to_none)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("has_round", [True, False])
def test_a_habit_on_one_of_many_parameters_is_found_and_named(has_round):
    def program(model):
        if has_round:
            train(model)
        model.module.layers[17].weight.grad = randn(8, 8)

    model, optimizer = pair(20)
    steps(3, train, model, optimizer)
    with warns("layers.17.weight", BY_HAND):
        steps(10, program, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_a_step_in_a_hook_warns():
    def step(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    model = bucketred.DDP(linear(bias=False))
    optimizers = {p: optim.Adam([p]) for p in model.parameters()}
    model.module.weight.register_post_accumulate_grad_hook(step)
    with warns("Adam steps weight", IN_A_HOOK, "_apply_optimizer_in_backward"):
        train(model)
        train(model)


@pytest.mark.ranks(2, least=2)
def test_a_closure_is_judged_by_the_gradients_that_it_makes():
    def closure():
        optimizer.zero_grad()
        program(model)
        return 1.0

    model, program = bucketred.DDP(Chain()), train
    optimizer = optim.LBFGS(model.parameters(), max_iter=2)
    with warns():
        local(model)
        optimizer.step(closure)
        optimizer.step(closure=closure)
    program = local
    with warns("LBFGS", LOCAL):
        optimizer.step(closure)


@pytest.mark.ranks(2, least=2)
def test_an_attached_wrapper_trusts_the_gradients_that_it_keeps_and_then_watches():
    model = DistributedDataParallel(Chain())
    optimizer = sgd(model)
    train(model)
    bucketred.attach(model)
    with warns():
        optimizer.step()
    with warns(LOCAL):
        steps(1, local, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_a_parameter_that_was_added_later_is_watched_too():
    model, optimizer = pair()
    steps(3, train, model, optimizer)
    model.module.extra = nn.Parameter(torch.zeros(3, device=world.device()))
    optimizer.add_param_group({"params": [model.module.extra]})
    train(model)
    model.module.extra.grad = randn(3)
    with warns("steps extra", BY_HAND):
        optimizer.step()


def replacing(function):
    def edit(model):
        for parameter in model.parameters():
            parameter.grad = function(parameter.grad)

    return edit


def leaving_no_sync_unused(model):
    with model.no_sync():
        model(batch())


EDITS = [
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    lambda model: [p.grad.add_(p.detach()) for p in model.parameters()],
    replacing(lambda gradient: gradient * 0.3),
    replacing(lambda gradient: -gradient),
    replacing(lambda gradient: gradient.clamp(-0.01, 0.01)),
    replacing(lambda gradient: gradient * (gradient > 0)),
    replacing(torch.zeros_like),
    leaving_no_sync_unused,
    lambda model: (local(model), model.reduce()),
    lambda model: (by_hand(model), model.reduce()),
    lambda model: (local(model), model.zero_grad(set_to_none=False)),
    lambda model: (local(model), train(model)),
]


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("options", [{}, {"reduce_dtype": torch.bfloat16}, {"min_ranks": 1}])
def test_edits_to_the_mean_and_second_steps_on_it_are_no_alarm(options):
    for number, edit in enumerate(EDITS):
        model, optimizer = pair(10 if number % 2 else 2, **options)
        with warns():
            for step in range(4):
                optimizer.zero_grad(set_to_none=step != 2)
                train(model)
                edit(model)
                optimizer.step()
                optimizer.step()


@pytest.mark.ranks(2, least=2)
def test_a_loss_scaler_and_its_skipped_steps_are_no_alarm():
    model, optimizer = pair()
    scaler = torch.amp.GradScaler(world.device().type, init_scale=4.0)
    with warns():
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model(batch())) * factor).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2


@pytest.mark.ranks(2, least=2)
def test_what_the_wrapper_does_not_reduce_is_no_alarm():
    module = Chain()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["layers.0.bias"])
    model = bucketred.DDP(module)
    with warns():
        train(model)
        module.layers[0].bias.grad = randn(8)
        sgd(model).step()
        for other in (Chain(), copy.deepcopy(model)):
            steps(2, by_hand, other, sgd(other))


@pytest.mark.ranks(1, exact=True)
def test_one_rank_has_nobody_to_drift_from():
    model, optimizer = pair()
    with warns():
        steps(2, local, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_another_models_local_gradients_are_no_alarm():
    (generator, for_generator), (critic, for_critic) = pair(), pair()
    with warns():
        for _ in range(3):
            for_critic.zero_grad()
            with generator.no_sync():
                fake = generator(batch())
            loss_of(critic(fake.detach())).backward()
            for_critic.step()
            for_generator.zero_grad()
            with critic.no_sync():
                score = critic(generator(batch()))
            loss_of(score).backward()
            for_generator.step()


@pytest.mark.ranks(2, least=2)
def test_of_two_optimizers_only_that_with_local_gradients_warns():
    model = bucketred.DDP(Chain(2))
    train(model)
    with model.no_sync():
        train(model, [1])
    with warns():
        sgd(model.module.layers[0]).step()
    with warns("layers.1.weight", LOCAL):
        sgd(model.module.layers[1]).step()


@pytest.mark.ranks(2, least=2)
def test_optimizers_in_backward_that_the_wrapper_has_taken_over_are_no_alarm():
    module = Chain()
    _apply_optimizer_in_backward(optim.SGD, module.parameters(), {"lr": 0.1})
    model, before = bucketred.DDP(module), module.layers[0].weight.clone()
    with warns():
        local(model)
        train(model)
        train(model)
    assert not torch.equal(module.layers[0].weight, before)


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_torchs_distributed_optimizers_and_join_are_no_alarm():
    model = bucketred.DDP(Chain())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.01)
    with warns():
        with Join([model, optimizer]):
            steps(1 + 2 * world.rank(), train, model, optimizer)
        optimizer.step()

    model, inner = pair()
    state = post_localSGD_hook.PostLocalSGDState(None, torch.distributed.group.WORLD, 1)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    with warns():
        steps(4, train, model, PostLocalSGDOptimizer(inner, PeriodicModelAverager(2, 1)))


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_sharded_optimizer_runs_the_round_itself(stage):
    module = Chain()
    with warns():
        steps(2, local, *bucketred.shard(module, sgd(module), stage))


@pytest.mark.ranks(2, least=2)
def test_a_compiled_step_has_no_more_graphs_for_it():
    def count(graph, inputs):
        graphs.append(graph)
        return graph

    model, optimizer = pair(1)
    graphs, step = [], torch.compile(lambda: optimizer.step(), backend=count)
    with warns():
        for _ in range(3):
            optimizer.zero_grad()
            train(model)
            step()
    assert len(graphs) == 1


@pytest.mark.ranks(2, least=2)
def test_healthy_steps_get_no_look_and_harmless_suspects_ever_fewer():
    def look(*arguments):
        looks.append(None)
        return unseen.UnseenGradients._look(watcher, *arguments)

    model, optimizer = pair(1)
    looks, watcher = [], model._runtime._unseen
    watcher._look = look
    steps(5, lambda model: (local(model), train(model)), model, optimizer)
    assert not looks
    steps(100, lambda model: (train(model), EDITS[2](model)), model, optimizer)
    assert 0 < len(looks) < 20
    with warns(BY_HAND):
        steps(30, by_hand, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_harmless_suspects_of_one_kind_do_not_hide_a_single_step_of_another():
    model, optimizer = pair(1)
    with warns():
        steps(60, lambda model: (train(model), EDITS[2](model)), model, optimizer)
    with warns(LOCAL):
        steps(1, local, model, optimizer)
