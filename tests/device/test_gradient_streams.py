"""What may be done with a gradient on another stream under stock DDP may be done here."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import bucketred
import simulated_card
from support import world
from support.models import SMALL_BUCKETS, Chain, train
from support.sharded import all_stages, sharded_chain

pytestmark = pytest.mark.ranks(2, transports=("card",))

WRAPPERS = {
    "stock": lambda module: DistributedDataParallel(module, find_unused_parameters=True),
    "ours": lambda module: bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS),
    "min_ranks": lambda module: bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, min_ranks=1),
}
every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


def log_on(stream, model, records):
    """Reads each gradient on the stream, which nothing waits for, and frees it."""
    stream.wait_stream(torch.cuda.current_stream())
    for parameter in model.parameters():
        with torch.cuda.stream(stream):
            parameter.grad.norm()
        if records:
            parameter.grad.view(-1).record_stream(stream)
    model.zero_grad()


@every_wrapper
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_record_stream_keeps_the_next_backward_from_overwriting_a_gradient(micro_batches, kind):
    model, side = WRAPPERS[kind](Chain()), torch.cuda.Stream()
    for _ in range(5):
        for _ in range(micro_batches - 1):
            with model.no_sync():
                train(model)
        train(model)
        log_on(side, model, records=True)
    assert simulated_card.reports() == []


def test_without_record_stream_that_is_a_race():
    model, side = WRAPPERS["ours"](Chain()), torch.cuda.Stream()
    for _ in range(3):
        train(model)
        log_on(side, model, records=False)
    torch.cuda.synchronize()
    assert simulated_card.reports()


def test_record_stream_covers_a_gradient_that_outlives_its_wrapper():
    module, side = Chain(), torch.cuda.Stream()
    model = WRAPPERS["ours"](module)
    train(model)
    del model
    log_on(side, module, records=True)
    train(module)
    assert simulated_card.reports() == []


@every_wrapper
def test_a_gradient_may_be_read_without_it_on_the_stream_that_made_it(kind):
    def layer_on_side(chain, x):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        x.record_stream(side)
        with torch.cuda.stream(side):
            x = chain.layers[1](x)
        main.wait_stream(side)
        x.record_stream(main)
        return x

    side = torch.cuda.Stream()
    model = WRAPPERS[kind](Chain(3))
    for step in range(6):
        train(model, [0, layer_on_side, 2] if step % 2 == 0 else [0, 2])
        if step % 2 == 0:
            log_on(side, model.module.layers[1], records=kind == "stock")
        model.zero_grad()
    assert simulated_card.reports() == []


@all_stages
def test_record_stream_is_accepted_on_a_sharded_gradient_or_weight(stage):
    twins, side = sharded_chain(stage), torch.cuda.Stream(world.device())
    twins.run()
    for parameter in twins.module.parameters():
        parameter.grad.record_stream(side)
        parameter.record_stream(side)
    twins.update()
