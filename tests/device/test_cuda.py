"""What needs a card: streams, host syncs, graphs and moves between devices."""

import contextlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import card, world
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Bag,
    Boom,
    Chain,
    along,
    batch,
    bomb,
    in_backward,
    loss_of,
    randn,
    reentrant,
    train,
    unruly,
    weigh_all,
)
from support.oracle import Twins, assert_same_on_all_ranks, chain
from support.sharded import adamw, all_stages, sharded_chain
from support.streams import BUSY_CYCLES, delayed, on, on_a_side_stream

pytestmark = pytest.mark.ranks(2, device="cuda")


@contextlib.contextmanager
def syncs_raise():
    if torch.distributed.get_backend() != "nccl":
        pytest.skip("Gloo copies to the host, and waits for that")
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capturing(graph, stream):
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed")


def test_a_whole_step_may_run_on_a_side_stream():
    twins = chain()
    with on_a_side_stream():
        twins.steps(4, along(0, 1, delayed, 2, 3, delayed))


def test_part_of_forward_may_run_on_a_side_stream():
    twins, side = chain(), torch.cuda.Stream()
    twins.steps(4, along(0, on(side, 1, 2, delayed), 3))
    twins.step(along(on(side, reentrant(3), delayed), 0, 1, 2, 3))


@all_stages
def test_a_sharded_step_may_run_on_side_streams(stage):
    twins, side = sharded_chain(stage), torch.cuda.Stream()
    twins.steps(3, along(0, on(side, 1, 2, delayed), 3))
    twins.steps(1, along(on(side, reentrant(3), delayed), 0, 1, 2, 3))
    with on_a_side_stream():
        twins.steps(3, along(0, 1, delayed, 2, 3, delayed))


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64], ids=str)
def test_the_comm_hook_follows_the_stream_of_its_bucket(reduce_dtype):
    def hooked(module):
        stock = DistributedDataParallel(module, bucket_cap_mb=SMALL_BUCKETS)
        stock.register_comm_hook(bucketred.HookState(None, reduce_dtype), bucketred.allreduce_hook)
        return stock

    with on_a_side_stream():
        twins = Twins(Chain(), hooked)
        for _ in range(4):
            twins.zero_grad()
            twins.run(along(0, 1, delayed, 2, 3, delayed))
            twins.check()


def test_attach_takes_over_a_stock_wrapper_with_device_ids():
    def attached(module):
        stock = DistributedDataParallel(module, device_ids=[world.device().index])
        train(stock)
        return bucketred.attach(stock)

    Twins(Chain(), attached).steps(3, unruly)


def test_a_steady_round_never_waits_for_the_device():
    twins = chain()
    route = [0, reentrant(1), reentrant(1), 2]
    twins.steps(4, along(*route))
    twins.zero_grad()
    with syncs_raise():
        twins.run(along(*route))
    twins.check()


@all_stages
def test_a_sharded_step_without_clipping_never_waits_for_the_device(stage):
    if stage == 3 and torch.distributed.get_backend() == "gloo":
        pytest.skip("over Gloo, weights travel through the host")
    twins = sharded_chain(stage, adamw)
    twins.steps(3)
    with syncs_raise():
        twins.run()
        twins.optimizer.step()
    twins.oracle.average()
    twins.oracle.step()
    twins.check()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_capturing_a_round_in_a_graph_is_a_clear_error(stage):
    card.needs_a_real_one("CUDA graphs")
    twins, x = sharded_chain(stage) if stage else chain(), batch()
    with on_a_side_stream() as side:
        twins.steps(3)
    twins.zero_grad()
    with (
        capturing(torch.cuda.CUDAGraph(), side),
        pytest.raises(bucketred.Error, match="CUDA graph"),
    ):
        loss_of(twins.model(x)).backward()
    twins.steps(2)


def test_a_backward_that_was_captured_inside_no_sync_is_reduced_after_each_replay():
    card.needs_a_real_one("CUDA graphs")
    twins, graph, x = chain(), torch.cuda.CUDAGraph(), batch().detach()
    with on_a_side_stream() as side:
        twins.steps(3)
    twins.zero_grad()
    with capturing(graph, side), twins.model.no_sync():
        loss_of(twins.model(x)).backward()
    for step in range(4):
        torch.manual_seed(10 * step + world.rank())
        twins.plain.zero_grad()
        loss_of(twins.plain(x.normal_())).backward()
        graph.replay()
        twins.model.reduce()
        twins.check()


@pytest.mark.parametrize("before_wrapping", [True, False])
def test_a_graphed_submodule_gets_the_mean(before_wrapping):
    card.needs_a_real_one("CUDA graphs")
    twins = chain()
    if before_wrapping:
        del twins.model
    torch.cuda.make_graphed_callables(twins.module.layers[1], (batch(),))
    if before_wrapping:
        twins.model = bucketred.DDP(twins.module, bucket_cap_mb=SMALL_BUCKETS)
    twins.steps(4)


def test_a_module_may_move_between_the_host_and_the_card():
    def program(model):
        x = torch.randn(4, WIDTH).to(model.module.layers[0].weight.device)
        loss_of(model(x)).backward()

    twins = chain()
    for device in ["cpu", world.device(), "cpu", world.device()]:
        twins.change(lambda module, device=device: module.to(device))
        twins.step(program, set_to_none=False)
        twins.steps(2, program)


def test_a_module_may_span_the_host_and_the_card():
    twins = chain()
    twins.change(lambda module: module.layers[1].cpu())
    twins.steps(4, along(0, lambda _, x: x.cpu(), 1, lambda _, x: x.to(world.device()), 2, 3))


def test_device_ids_move_the_inputs_to_the_card():
    model = bucketred.DDP(Chain(), device_ids=[world.device().index])
    assert model(torch.randn(4, WIDTH)).device == world.device()


@pytest.mark.ranks(3, exact=True, device="cuda")
def test_the_first_large_bucket_does_not_wait_for_a_rank_that_has_failed():
    """NCCL connects each of its algorithms when a size first calls for it."""
    model = bucketred.DDP(Bag(large=randn(1 << 24)), init_sync=False)
    if world.is_last():
        model.abort_step()
    else:
        with pytest.raises(bucketred.StepAborted):
            weigh_all(model)
    weigh_all(model)
    assert_same_on_all_ranks({"head": model.module.large.grad[:1024]})


@pytest.mark.ranks(2, least=2, device="cuda")
def test_a_void_sharded_round_keeps_its_buckets_until_they_have_landed():
    twins, side = sharded_chain(2), torch.cuda.Stream()
    twins.steps(3, along(on(side, 0), 1, 2, 3))
    if not world.is_last():
        slow = in_backward(lambda: torch.cuda._sleep(100 * BUSY_CYCLES))
        with pytest.raises(bucketred.StepAborted):
            train(twins.model, [on(side, 0), slow, 1, 2, 3])
        return torch.cuda.synchronize()
    with pytest.raises(Boom):
        train(twins.model, [bomb, on(side, 0), 1, 2, 3])
    twins.model.stats()
    with torch.cuda.stream(side):
        canaries = [torch.full((n,), 7.0, device=world.device()) for n in (128, 256) * 200]
    torch.cuda.synchronize()
    assert torch.cat(canaries).eq(7).all()
