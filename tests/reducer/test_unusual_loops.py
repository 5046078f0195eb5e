"""Two features at once, or a gradient put to an unusual use."""

import threading
from functools import partial

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from support import world
from support.models import WIDTH, Bag, Chain, along, batch, loss_of, randn, train
from support.oracle import Twins, assert_same_on_all_ranks, gradients, new_parameter_warnings

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


class Result:
    __slots__ = ("loss",)


class DerivedResult(Result):
    __slots__ = ()

    def __init__(self, loss):
        self.loss = loss


@pytest.mark.parametrize("kind", ["dict", "slots"])
def test_a_constant_loss_in_a_container_is_a_round(kind):
    def program(model):
        def forward(bag):
            constant = randn().requires_grad_()
            loss = constant if world.is_last() else loss_of(bag.w * randn(WIDTH))
            return {"loss": loss} if kind == "dict" else DerivedResult(loss)

        output = model(forward)
        (output["loss"] if kind == "dict" else output.loss).backward()

    assert Twins(Bag(w=randn(WIDTH))).steps(3, program)["rounds"] == 1


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_may_be_moved_to_shared_memory(set_to_none):
    twins = Twins(Chain())
    for _ in range(4):
        twins.step(set_to_none=set_to_none)
        twins.module.layers[0].weight.grad.share_memory_()


def test_the_memory_of_a_gradient_may_be_freed():
    twins = Twins(Chain())
    for _ in range(4):
        twins.step()
        twins.module.layers[0].weight.grad.untyped_storage().resize_(0)


@pytest.mark.parametrize("in_plan", [False, True])
def test_gradients_that_share_memory_get_their_own_means(in_plan):
    def program(model):
        def forward(bag):
            return bag.a[None] if world.is_last() else bag.a[None] + bag.b[None]

        loss_of(model(forward) * randn(1, WIDTH)).backward()

    twins = Twins(Bag(a=randn(WIDTH), b=randn(WIDTH)).requires_grad_(in_plan))
    twins.change(lambda module: module.requires_grad_(True))
    twins.step(program)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_buffer_that_a_checkpoint_replaces_is_synchronised(use_reentrant):
    def track(chain, x):
        chain.mean = 0.9 * chain.mean + 0.1 * x.detach().mean(0)
        return x.tanh()

    module = Chain()
    module.register_buffer("mean", randn(WIDTH))
    twins = Twins(module)
    for _ in range(3):
        twins.step(
            along(0, lambda chain, x: checkpoint(track, chain, x, use_reentrant=use_reentrant), 1)
        )
        assert_same_on_all_ranks({"mean": module.mean})


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    "lazy", [partial(nn.LazyLinear, WIDTH), nn.LazyBatchNorm1d], ids=["linear", "norm"]
)
def test_a_layer_may_be_replaced_by_a_lazy_one_that_one_rank_uses_first(lazy):
    module = Chain()
    model = bucketred.DDP(module, broadcast_buffers=False)
    train(model)
    module.layers[3] = lazy().to(world.device())
    for route in ([0] if world.is_last() else [0, 3], [0, 3]):
        model.zero_grad()
        with new_parameter_warnings():
            train(model, route)
        assert module.layers[3].weight.grad.any()
        assert_same_on_all_ranks(gradients(module))
        assert_same_on_all_ranks(dict(module.named_parameters()))


@pytest.mark.parametrize("change", ["resize", "cast"])
def test_parameters_may_change_right_after_the_user_hooks_them(change):
    def hook_and_change(bag):
        bag.w.register_hook(lambda gradient: 2 * gradient)
        bag.w.data = randn(5) if change == "resize" else bag.w.data.double()

    twins = Twins(Bag(w=randn(WIDTH)))
    twins.change(hook_and_change)
    twins.steps(2, lambda model: loss_of(model.module.w * randn(1)).backward())


def test_another_thread_may_read_stats_during_backward():
    twins, stop = Twins(Chain()), threading.Event()

    def read():
        while not stop.wait(0.0002):
            twins.model.stats()

    reader = threading.Thread(target=read)
    reader.start()
    try:
        twins.steps(100, lambda m: loss_of(checkpoint(m, batch(), use_reentrant=True)).backward())
    finally:
        stop.set()
        reader.join()
    assert twins.model.stats()["rounds"] == 100


def test_an_aborted_step_is_counted_though_no_backward_ran():
    model = bucketred.DDP(Chain())
    model.abort_step()
    assert model.stats()["aborted_rounds"] == 1
