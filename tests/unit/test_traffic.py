"""Under the patch, ranks without a wrapper fail only if they exchange nothing but metrics."""

import pytest
import torch
import torch.distributed as dist

from bucketred._cli.patching import TrafficWatch


def logs(weight):
    dist.all_reduce(torch.ones(()))
    dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
    dist.barrier()


def gathers(weight):
    dist.all_gather([torch.ones(8), torch.ones(8)], weight)


def passes_on(weight):
    dist.recv(weight, 0) if dist.get_rank() else dist.send(weight, 1)


def exchanges(weight):
    dist.all_to_all_single(torch.ones(8), weight)


@pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo")
@pytest.mark.parametrize(
    ("between", "after", "is_alone"),
    [(len, len, True), (logs, gathers, True), (logs, dist.all_reduce, False)]
    + [(each, len, False) for each in (dist.all_reduce, gathers, passes_on, exchanges)],
)
def test_only_traffic_that_could_average_counts(between, after, is_alone):
    weight, watch, stock = torch.ones(8), TrafficWatch(), dist.ProcessGroup.allreduce
    optimizer = torch.optim.SGD([weight])
    try:
        for count in (1, 2, 3):
            between(weight)
            watch.after_step(optimizer, count)
        after(weight)
        assert watch.has_trained_alone == is_alone
    finally:
        watch.stop()
    assert dist.ProcessGroup.allreduce is stock
