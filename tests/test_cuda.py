"""What only a GPU can check: streams, host syncs, graphs and moves between devices."""

import pytest
import torch

import bucketred
from support import world
from support.models import SMALL_BUCKETS, WIDTH, Chain, along, batch, loss_of, reentrant
from support.oracle import chain

pytestmark = pytest.mark.ranks(2, device="cuda")

_BUSY_CYCLES = 20_000_000


def delayed(_, x):
    """Holds up the stream in backward, so that a missing wait reads unfinished gradients."""
    x = x.clone()
    x.register_hook(lambda gradient: torch.cuda._sleep(_BUSY_CYCLES))
    return x


def on(stream, *route):
    def stop(module, x):
        outer = torch.cuda.current_stream()
        stream.wait_stream(outer)
        with torch.cuda.stream(stream):
            y = module(x, route)
        outer.wait_stream(stream)
        x.record_stream(stream)
        y.record_stream(outer)
        return y

    return stop


def test_a_whole_step_may_run_on_a_side_stream():
    twins, side = chain(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        twins.steps(4, along(0, 1, delayed, 2, 3, delayed))


def test_part_of_forward_may_run_on_a_side_stream():
    twins, side = chain(), torch.cuda.Stream()
    twins.steps(4, along(0, on(side, 1, 2, delayed), 3))
    twins.step(along(on(side, reentrant(3), delayed), 0, 1, 2, 3))


def test_a_steady_round_never_waits_for_the_device():
    if torch.distributed.get_backend() != "nccl":
        pytest.skip("Gloo copies to the host, and waits for that")
    twins = chain()
    route = [0, reentrant(1), reentrant(1), 2]
    twins.steps(4, along(*route))
    twins.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        twins.run(along(*route))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    twins.check()


def test_capturing_a_round_in_a_graph_is_a_clear_error():
    twins, side, x = chain(), torch.cuda.Stream(), batch()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        twins.steps(3)
    torch.cuda.synchronize()
    twins.zero_grad()
    graph = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side, capture_error_mode="relaxed")
    with graph, pytest.raises(bucketred.Error, match="CUDA graph"):
        loss_of(twins.model(x)).backward()
    twins.steps(2)


@pytest.mark.parametrize("before_wrapping", [True, False])
def test_a_graphed_submodule_gets_the_mean(before_wrapping):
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
