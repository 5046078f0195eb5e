"""`finalize_backward` and `lazy_bucket_allocation`, which torch's wrapper has from 2.15."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.models import (
    SMALL_BUCKETS,
    Boom,
    Chain,
    batch,
    bomb,
    in_backward,
    linear,
    loss_of,
    randn,
    train,
    unruly,
)
from support.oracle import Twins, assert_mean, chain, gradients

pytestmark = pytest.mark.ranks(2)

STOCK_HAS_THEM = "lazy_bucket_allocation" in inspect.signature(DistributedDataParallel).parameters
needs_stock = pytest.mark.skipif(not STOCK_HAS_THEM, reason="torch's wrapper has this from 2.15")

# A call that starts with ! is refused, with these words.
SESSIONS = {
    "a step": "on forward backward finalize forward backward finalize",
    "not asked for": "forward backward !finalize:not_required",
    "twice": "on forward backward finalize !finalize:no_gradient_reduction",
    "before any step": "on !finalize:no_gradient_reduction forward backward finalize",
    "before backward": "on forward !finalize backward finalize",
    "left out": "on forward backward !forward:finalized_the_prior_backward finalize",
    "accumulating": "on local !finalize:no_gradient_reduction forward backward finalize",
    "evaluating first": "on forward backward evaluate finalize",
    "set after forward": "forward !on:after_forward backward on forward backward finalize",
    "set as it is": "forward off backward on forward on backward on finalize",
    "unset too early": "on forward backward !off:after_forward finalize off forward backward",
}


def play(model, session):
    """Returns the module's gradients at the end."""
    losses = []

    def accumulate():
        with model.no_sync():
            train(model)

    def require(value):
        model.require_manual_backward_finalization = value
        assert model.require_manual_backward_finalization is value

    calls = {
        "on": lambda: require(True),
        "off": lambda: require(False),
        "forward": lambda: losses.append(loss_of(model(batch()))),
        "backward": lambda: losses.pop().backward(),
        "evaluate": torch.no_grad()(lambda: model(batch())),
        "local": accumulate,
        "finalize": lambda: model.finalize_backward(),
    }
    for step in session.split():
        torch.manual_seed(world.rank())
        name, _, words = step.removeprefix("!").partition(":")
        refusal = pytest.raises(RuntimeError, match=words.replace("_", " ") or None)
        with refusal if step.startswith("!") else contextlib.nullcontext():
            calls[name]()
    return gradients(model.module)


@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.parametrize("session", SESSIONS)
def test_manual_finalization_allows_and_refuses_the_calls_that_torchs_does(session):
    module = Chain()
    stock = DistributedDataParallel(copy.deepcopy(module))
    ours = play(bucketred.DDP(module), SESSIONS[session])
    steps = SESSIONS[session].split()
    if not STOCK_HAS_THEM:  # It finalizes by itself, with the same gradients.
        steps = [step for step in steps if step in ("forward", "backward", "local")]
    torch.testing.assert_close(ours, play(stock, " ".join(steps)))


def manual(**options):
    twins = chain(**options)
    twins.model.require_manual_backward_finalization = True
    return twins


def test_it_asks_to_be_finalized_after_backward_and_refuses_a_hook_that_does_not_listen():
    twins = chain()
    assert not twins.model.should_finalize_after_backward
    twins.model.require_manual_backward_finalization = True
    for _ in range(3):
        twins.step(unruly)
        assert twins.model.should_finalize_after_backward
        twins.model.finalize_backward()
    with pytest.raises(bucketred.Error, match="after backward\\(\\) has returned"):
        train(twins.model, [in_backward(twins.model.finalize_backward), 0, 1, 2, 3])
    twins.step()
    twins.model.finalize_backward()


def test_a_step_that_failed_needs_no_finalization():
    twins = manual()
    with pytest.raises(Boom if world.is_last() else bucketred.StepAborted):
        train(twins.model, [bomb, 0] if world.is_last() else [0])
    twins.step()


@pytest.mark.parametrize("finalizes", [False, True])
def test_a_rank_without_a_batch_may_finalize_or_not(finalizes):
    twins = manual()
    for _ in range(2):
        twins.step(lambda model: model.reduce() if world.is_last() else train(model))
        if finalizes or not world.is_last():
            twins.model.finalize_backward()


@pytest.mark.ranks(2, device="cuda")
def test_the_stream_that_finalizes_may_read_the_means():
    twins, side = manual(), torch.cuda.Stream()
    for _ in range(3):
        twins.zero_grad()
        twins.run()
        with torch.cuda.stream(side):
            twins.model.finalize_backward()
            seen = {name: each.clone() for name, each in gradients(twins.module).items()}
        torch.cuda.current_stream().wait_stream(side)
        assert_mean(seen, gradients(twins.plain.module))


def test_a_copy_and_a_pickle_keep_both_settings():
    model = manual(lazy_bucket_allocation=True).model
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.lazy_bucket_allocation and twin.require_manual_backward_finalization
        Twins(twin.module, lambda _, twin=twin: twin).step()
        with pytest.raises(bucketred.Error, match="finalize_backward"):
            twin(batch())


def test_a_wrapper_that_was_pickled_without_them_has_torchs_defaults():
    state = bucketred.DDP(Chain()).__getstate__()
    for name in ("lazy_bucket_allocation", "_require_manual_backward_finalization"):
        state.pop(name, None)
    model = object.__new__(bucketred.DDP)
    model.__setstate__(pickle.loads(pickle.dumps(state)))
    assert not (model.lazy_bucket_allocation or model.require_manual_backward_finalization)
    Twins(model.module, lambda _: model).steps(2)


@needs_stock
@pytest.mark.ranks(2, backend="gloo")
def test_attach_keeps_both_settings_and_waits_for_the_end_of_a_step():
    stock = DistributedDataParallel(Chain(), lazy_bucket_allocation=True)
    stock.require_manual_backward_finalization = True
    train(stock)
    with pytest.raises(bucketred.Error, match="finalize_backward"):
        bucketred.attach(stock)
    stock.finalize_backward()
    twins = Twins(stock.module, lambda _: bucketred.attach(stock))
    assert stock.lazy_bucket_allocation
    twins.step(unruly)
    stock.finalize_backward()


@needs_stock
def test_the_compiler_can_pickle_what_it_keeps_of_a_wrapper():
    state = pickle.loads(pickle.dumps(bucketred.DDP(Chain())._picklable_state()))
    assert "module" in state["_modules"]


@pytest.mark.ranks(2, transports=("auto", "c10d", "card"))
@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"min_ranks": 1}])
def test_lazy_buckets_give_the_mean(options):
    twins = chain(lazy_bucket_allocation=True, **options)

    def accumulating(model):
        with model.no_sync():
            train(model)
        train(model)

    assert twins.steps(3)["early_launches"] > 0
    for program in (train, accumulating, unruly):
        twins.step(program, set_to_none=False)
        twins.run(program)  # On top of the mean.
        twins.check()


@pytest.mark.ranks(2, device="cuda")
@pytest.mark.parametrize("lazy", [False, True])
def test_lazy_buckets_take_no_memory_between_zero_grad_and_the_next_backward(lazy):
    module = nn.Sequential(*(linear(256, 256) for _ in range(4)))
    weights = sum(parameter.nbytes for parameter in module.parameters())
    model = bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, lazy_bucket_allocation=lazy)
    x = randn(2, 256)
    train(Chain(1))  # cuBLAS keeps a workspace.
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        loss_of(model(x)).backward()
        assert torch.cuda.memory_allocated() - before > 0.9 * weights
        model.zero_grad()
    held = torch.cuda.memory_allocated() - before
    assert held < 0.1 * weights if lazy else held > 0.9 * weights
