"""A step on gradients that no round has seen raises if they were assigned by hand and differ, and
otherwise gets one warning. No other step gets either."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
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
from bucketred._diagnostics import assigned
from support import world
from support.models import Chain, batch, linear, loss_of, randn, train
from support.oracle import assert_same_on_all_ranks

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


@contextlib.contextmanager
def raises(*words):
    """The same error on every rank."""
    torch.manual_seed(world.rank())
    with pytest.raises(bucketred.Error, match=r"model\.reduce\(\)") as caught:
        yield
    (text,) = set(world.gather(str(caught.value)))
    assert all(word in text for word in words), text


@contextlib.contextmanager
def patience(seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assigned, "_TIMEOUT_SECONDS", seconds)
        yield


def assert_same_weights(model):
    assert_same_on_all_ranks(dict(model.named_parameters()))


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


def by_hand_inside_no_sync(model):
    with model.no_sync():
        by_hand(model)


def added_by_hand(model):
    """As a pipeline adds up its micro-batches."""
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad += randn(*parameter.shape)


def scaled_by_rank(model):
    train(model)
    replacing(lambda gradient: gradient * (1 + world.rank()))(model)


def reduced_by_hand(model):
    by_hand(model)
    for parameter in model.parameters():
        parameter.grad = parameter.grad.contiguous()
        dist.all_reduce(parameter.grad)


def by_hand_after_a_round(model):
    train(model)
    by_hand(model)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    ("program", "cause"),
    [
        *((each, LOCAL) for each in (local, local_last, local_forward, local_backward)),
        (local_after_a_dropped_round, LOCAL),
        (by_hand_inside_no_sync, BY_HAND),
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
            steps(1, program, model, optimizer, set_to_none)


@pytest.mark.ranks(2, 3, least=2)
@pytest.mark.also_on_card
@pytest.mark.parametrize("program", [by_hand, by_hand_after_a_round, added_by_hand, scaled_by_rank])
def test_the_first_step_on_assigned_gradients_raises_before_it_changes_a_weight(program):
    for healthy, set_to_none in [(0, True), (3, False), (35, True)]:
        model, optimizer = pair(2)
        steps(healthy, train, model, optimizer, set_to_none)
        before = copy.deepcopy(model.module.state_dict())
        with raises("SGD steps", BY_HAND, "layers.0.bias differs between rank 0 and rank 1"):
            steps(1, program, model, optimizer, set_to_none)
        torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)
        with raises():
            optimizer.step()
        model.reduce()
        optimizer.step()
        assert_same_weights(model)


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("options", [{}, {"min_ranks": 1}])
def test_gradients_that_the_user_has_reduced_pass_until_a_step_forgets_to(options):
    model, optimizer = pair(1, **options)
    with warns():
        steps(20, reduced_by_hand, model, optimizer)
    with raises():
        steps(1, by_hand, model, optimizer)
    assert_same_weights(model)


@pytest.mark.ranks(2, 3, least=2)
@pytest.mark.parametrize("has_round", [True, False])
def test_a_rank_that_assigns_while_the_others_run_backward_makes_all_raise(has_round):
    model, optimizer = pair()
    steps(2, train, model, optimizer)
    mine = by_hand_after_a_round if has_round else by_hand
    with patience(60), raises("different calls", BY_HAND):
        steps(2, mine if world.is_last() else train, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_a_rank_that_assigns_while_the_others_wait_in_their_own_collective_hangs_nobody():
    model, optimizer = pair()
    with patience(0.05), warnings.catch_warnings(), raises("drifted apart"):
        warnings.simplefilter("ignore")
        for _ in range(4):
            steps(1, by_hand_after_a_round if world.is_last() else train, model, optimizer)
            dist.barrier()


@pytest.mark.ranks(2, least=2)
def test_ranks_that_assign_at_very_different_times_raise_all_the_same():
    model, optimizer = pair()
    with patience(0.01), warnings.catch_warnings(), raises("layers.0.bias differs"):
        warnings.simplefilter("ignore")
        if world.rank() == 0:
            steps(12, by_hand, model, optimizer)
            dist.barrier()
            dist.barrier()
            steps(1, by_hand, model, optimizer)
        else:
            dist.barrier()
            try:
                steps(1, by_hand, model, optimizer)
            finally:
                dist.barrier()


@pytest.mark.ranks(2, least=2)
def test_inside_join_assigned_gradients_raise_while_all_ranks_have_inputs():
    model, optimizer = pair()
    with raises("layers.0.bias differs"), model.join():
        steps(1, by_hand, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_one_rank_alone_may_assign_and_step_and_then_broadcast_its_weights():
    model, optimizer = pair()
    with patience(0.05), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(12):
            optimizer.zero_grad()
            train(model)
            if world.rank() == 0:
                replacing(lambda gradient: gradient * 0.5)(model)
                optimizer.step()
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), 0)
    assert_same_weights(model)


@pytest.mark.ranks(2, least=2)
def test_one_rank_alone_may_replace_the_mean_with_a_copy():
    model, optimizer = pair()
    with warns():
        for _ in range(2):
            train(model)
            if world.is_last():
                replacing(torch.clone)(model)
            optimizer.step()
        train(model)
    assert_same_weights(model)


@pytest.mark.ranks(2, least=2)
def test_without_the_drift_check_assigned_gradients_get_the_warning():
    with warns(BY_HAND):
        steps(2, by_hand, *pair(check_drift=False))


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("has_round", [True, False])
def test_a_habit_on_one_of_many_parameters_is_found_and_named(has_round):
    def program(model):
        if has_round:
            train(model)
        model.module.layers[17].weight.grad = randn(8, 8)

    model, optimizer = pair(20)
    steps(3, train, model, optimizer)
    with raises("layers.17.weight"):
        steps(10, program, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_a_step_in_a_hook_warns():
    def step(parameter):
        optimizers[parameter].step()
        parameter.grad = None

    model = bucketred.DDP(linear(bias=False), check_drift=False)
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
def test_a_subclass_that_passes_its_closure_on_takes_one_step():
    class Derived(optim.SGD):
        def step(self, closure):
            return super().step(closure)

    model, _ = pair()  # Torch hooks the base class's step too, now that it has an instance.
    optimizer = Derived(model.parameters(), lr=0.01)
    with warns():
        for _ in range(3):
            optimizer.step(lambda: train(model))
    with raises("Derived steps", BY_HAND):
        optimizer.step(lambda: added_by_hand(model))


@pytest.mark.ranks(2, least=2)
def test_a_step_that_has_raised_on_one_rank_may_be_repeated_and_hides_no_later_fault():
    model, optimizer = pair()
    with warns():
        train(model)
        if world.is_last():
            with optimizer.register_step_pre_hook(lambda *_: 1 / 0):
                pytest.raises(ZeroDivisionError, optimizer.step)
        optimizer.step()
    assert_same_weights(model)
    with raises(BY_HAND):
        steps(1, added_by_hand, model, optimizer, set_to_none=False)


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
    with raises("of extra", BY_HAND):
        model.module.extra.grad = randn(3)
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
        return compare(*arguments)

    model, optimizer = pair(1)
    looks, compare = [], assigned.StoreBarrier.find_difference
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assigned.StoreBarrier, "find_difference", look)
        steps(5, lambda model: (local(model), train(model)), model, optimizer)
        assert not looks
        steps(100, lambda model: (train(model), EDITS[2](model)), model, optimizer)
    assert 0 < len(looks) < 20
    with raises(BY_HAND):
        steps(1, by_hand, model, optimizer)


@pytest.mark.ranks(2, least=2)
def test_harmless_suspects_of_one_kind_do_not_hide_a_single_step_of_another():
    model, optimizer = pair(1)
    with warns():
        steps(60, lambda model: (train(model), EDITS[2](model)), model, optimizer)
    with warns(LOCAL):
        steps(1, local, model, optimizer)


class RunsItsOwnBackward(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model = model

    def step(self):
        self.zero_grad()
        train(self.model)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)


@pytest.mark.ranks(2)
def test_a_step_that_runs_its_own_round_is_not_taken_for_a_second_step():
    model = bucketred.DDP(Chain(), check_drift=False)
    optimizer = RunsItsOwnBackward(model)
    with warns():
        for _ in range(4):
            optimizer.step()
