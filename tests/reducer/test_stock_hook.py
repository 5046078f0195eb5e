"""`bucketred.allreduce_hook` on a stock DDP."""

import copy
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.models import (
    SMALL_BUCKETS,
    Bag,
    Chain,
    in_backward,
    loss_of,
    randn,
    train,
    weigh_all,
)
from support.oracle import Twins, assert_rounded_mean, assert_same_on_all_ranks
from support.uneven import assert_trained_like, in_one_process, ordinary, sgd, train_unevenly

pytestmark = [pytest.mark.ranks(2, 3, transports=("auto", "c10d")), pytest.mark.also_on_card]


def hooked(module, reduce_dtype=None, hook=bucketred.allreduce_hook, **options):
    stock = DistributedDataParallel(module, **{"bucket_cap_mb": SMALL_BUCKETS, **options})
    stock.register_comm_hook(bucketred.HookState(options.get("process_group"), reduce_dtype), hook)
    return stock


def check_steps(twins, count, program=train):
    for _ in range(count):
        twins.zero_grad()
        twins.run(program)
        twins.check()


@pytest.mark.parametrize("view", [False, True])
def test_it_gives_the_mean_before_and_after_stock_rebuilds_its_buckets(view):
    sizes = []

    def noting(state, bucket):
        sizes.append(bucket.buffer().numel())
        return bucketred.allreduce_hook(state, bucket)

    check_steps(Twins(Chain(), hooked, hook=noting, gradient_as_bucket_view=view), 4)
    assert sizes[0] > max(sizes[1:])


@pytest.mark.parametrize("numel", [1, 2, 7, 1_000_003])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str
)
def test_it_takes_buckets_of_any_type_and_size(dtype, numel):
    def program(model):
        gradient = randn(numel, dtype=dtype)
        model(lambda bag: bag.w * 1).backward(gradient)

    check_steps(Twins(Bag(w=randn(numel, dtype=dtype)), hooked), 2, program)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_it_can_reduce_in_another_type(dtype):
    twins = Twins(Chain(), hooked, reduce_dtype=dtype)
    for _ in range(3):
        twins.zero_grad()
        twins.run()
        assert_rounded_mean(twins, dtype)


def test_the_largest_fp16_gradient_stays_finite():
    stock = hooked(Bag(w=randn(3, dtype=torch.float16)))
    stock(lambda bag: bag.w * 1).backward(torch.full_like(stock.module.w, 65504))
    assert stock.module.w.grad.isfinite().all() and stock.module.w.grad.min() > 65400


def test_it_averages_sparse_buckets():
    def program(model):
        loss_of(model(torch.randint(9, (2 + world.rank(),), device=world.device()))).backward()

    module = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 2))
    check_steps(Twins(module, hooked), 3, program)
    assert module[0].weight.grad.is_sparse


@pytest.mark.ranks(2, device="cpu", backend="gloo", transports=("auto", "c10d"))
def test_backward_goes_on_while_a_bucket_waits_for_a_slow_rank():
    twins = Twins(Chain(), hooked)
    check_steps(twins, 2)
    # The last rank begins only when the others have handed over all but their last bucket.
    meet = in_backward(lambda: world.gather(None))
    route = [0, 1, 2, 3, meet] if world.is_last() else [0, meet, 1, 2, 3]
    check_steps(twins, 2, lambda model: train(model, route))


@pytest.mark.ranks(2, 3, device="cuda", backend="nccl")
def test_on_an_ordered_back_end_it_keeps_its_place_among_the_users_collectives():
    threads, launchers = set(), set()

    def noting(state, bucket):
        launchers.add(threading.get_ident())
        future = bucketred.allreduce_hook(state, bucket)
        return future.then(lambda done: threads.add(threading.get_ident()) or done.value())

    own = in_backward(lambda: dist.all_reduce(torch.ones(3, device=world.device())))
    twins = Twins(Chain(), hooked, hook=noting)
    check_steps(twins, 3, lambda model: train(model, [0, own, 1, own, 2, 3]))
    assert threads == launchers and len(threads) == 1


@pytest.mark.parametrize("divides_by_all", [True, False])
def test_it_follows_join(divides_by_all):
    stock = hooked(Chain())
    expected = in_one_process(stock.module, ordinary, divides_by_all)
    context = stock.join(divide_by_initial_world_size=divides_by_all)
    train_unevenly(stock, sgd(stock.parameters()), context, ordinary)
    assert_trained_like(stock.module, expected)


def odd_one_out(kind):
    odd = world.is_last()
    module, options = Bag(a=randn(4, 6), b=randn(40), c=randn(40)), {"bucket_cap_mb": 25}
    if odd and kind == "size":
        module.a.data = randn(5, 6)
    elif odd and kind == "shape":
        module.a.data = randn(6, 4)
    elif odd and kind == "strides":
        module.a.data = randn(6, 4).t()
    elif odd and kind == "dtype":
        module.double()
    elif odd and kind == "frozen":
        module.b.requires_grad_(False)
    elif odd and kind == "reduce_dtype":
        options["reduce_dtype"] = torch.float16
    elif kind == "cap":
        options = {"find_unused_parameters": True, "bucket_cap_mb": 1e-5 if odd else 25}
    return hooked(module, init_sync=False, **options)


@pytest.mark.ranks(2, 3, least=2, backend="gloo")
@pytest.mark.parametrize(
    "kind, words",
    [
        ("size", "104 float32 elements.*110 float32 elements"),
        ("shape", r"shape \[4, 6\].*shape \[6, 4\]"),
        ("strides", r"strides \[1, 4\]"),
        ("dtype", "float32.*float64"),
        ("frozen", "3 tensors.*2 tensors"),
        ("reduce_dtype", "reduced in float16"),
        ("cap", "the last, with 104.*bucket 0 with 40"),
    ],
)
def test_buckets_that_differ_are_one_mismatch_error_on_every_rank(kind, words):
    with pytest.raises(bucketred.MismatchError, match=words) as caught:
        weigh_all(odd_one_out(kind))
    assert f"on rank {world.size() - 1}" in str(caught.value)
    assert len(set(world.gather(str(caught.value)))) == 1


@pytest.mark.ranks(2, backend="gloo")
def test_a_difference_that_appears_in_a_later_step_is_caught_too():
    state = bucketred.HookState()
    models = [DistributedDataParallel(Bag(w=randn(size))) for size in (3, 4, 5)]
    for model in models:
        model.register_comm_hook(state, bucketred.allreduce_hook)
        for _ in range(2):
            weigh_all(model)
    with pytest.raises(bucketred.MismatchError):
        weigh_all(models[world.rank()])
    weigh_all(models[2])
    assert_same_on_all_ranks({"w": models[2].module.w.grad})


@pytest.mark.ranks(2, backend="gloo", transports=("auto", "c10d"), dying=(1,))
def test_a_dead_rank_is_peer_lost():
    stock = hooked(Chain())
    for _ in range(2):
        train(stock)
    with pytest.raises(bucketred.PeerLost):
        train(stock, [0, 1, 2, 3, in_backward(lambda: world.is_last() and os._exit(0))])


@pytest.mark.ranks(3, exact=True, backend="gloo")
def test_on_a_subgroup_the_other_ranks_do_nothing():
    group = dist.new_group([0, 2])
    if world.rank() != 1:
        check_steps(Twins(Chain(), hooked, process_group=group), 2)


def test_torchs_wrappers_can_go_around_it():
    twins = Twins(
        Chain(), hooked, hook=default_hooks.fp16_compress_wrapper(bucketred.allreduce_hook)
    )
    twins.run()
    assert_rounded_mean(twins, torch.float16)


@pytest.mark.ranks(2)
def test_a_state_can_be_copied_and_says_what_is_wrong_with_it():
    state = hooked(Chain(), torch.bfloat16)._comm_hooks[0][1]
    assert copy.deepcopy(state).reduce_dtype == torch.bfloat16
    with pytest.raises(ValueError, match="reduce_dtype is torch.int8"):
        bucketred.HookState(None, torch.int8)
    with pytest.raises(TypeError, match="python_reducer"):
        bucketred.allreduce_hook(state, (randn(3), randn(3)))
    with pytest.raises(TypeError, match="process group"):
        bucketred.HookState(torch.float16)
    stock = DistributedDataParallel(Chain(), init_sync=False)
    stock.register_comm_hook(None, bucketred.allreduce_hook)
    with pytest.raises(TypeError, match=r"HookState\(group\)"):
        train(stock)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64], ids=str)
def test_long_stretches_of_zeros_on_some_ranks_or_on_all_give_the_mean(reduce_dtype):
    def program(model):
        gradient = torch.zeros(3_000_001, device=world.device())
        for start in [*torch.randint(len(gradient), (2,)).tolist(), 1_500_000]:
            gradient[start : start + 70_000 * world.rank() + 1].normal_()
        gradient[-1] = world.is_last()
        model(lambda bag: bag.w * 1).backward(gradient)

    twins = Twins(Bag(w=randn(3_000_001)), hooked, reduce_dtype=reduce_dtype)
    check_steps(twins, 3, program)
    check_steps(twins, 1, lambda model: model(lambda bag: bag.w.sum() * 0).backward())


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_a_failed_future_may_be_read_more_than_once():
    seen = []

    def note(future):
        with pytest.raises(bucketred.MismatchError):
            future.value()
        seen.append(future)

    def logging(state, bucket):
        future = bucketred.allreduce_hook(state, bucket)
        future.add_done_callback(note)
        return future

    with pytest.raises(bucketred.MismatchError):
        weigh_all(hooked(Bag(w=randn(3 + world.rank())), hook=logging, init_sync=False))
    assert len(seen) == 1


@pytest.mark.ranks(2, backend="gloo", dying=(1,))
def test_a_rank_that_dies_before_the_first_bucket_is_peer_lost_too():
    stock = hooked(Chain())
    with pytest.raises(bucketred.PeerLost):
        train(stock, [0, 1, 2, 3, in_backward(lambda: world.is_last() and os._exit(0))])
