"""The transports' collectives, without a reducer. Each rank can work out every rank's values."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from bucketred import _C, MismatchError
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._comm.rendezvous import meet
from support import world
from support.sums import REAL, ordered_sum, values

CPU = torch.device("cpu")
NUMELS = [0, 1, 1000, 100_003]  # Up to several chunks, whose ends are not those of the shares.


def on_ranks(*sizes, **options):
    return pytest.mark.ranks(*sizes, device="cpu", backend="gloo", **options)


def connect(transport="shm", has_spare_cores=False):
    group = dist.group.WORLD
    communicators = Communicators(meet(group, CPU).mesh)
    if memory := shared_memory.connect_through(communicators, transport):
        memory.has_spare_cores = has_spare_cores
    return _C.Transport(communicators, memory)


def everyones(numel, dtype=torch.float32, seed=0):
    return [values(100 * seed + rank, numel, dtype) for rank in range(world.size())]


def mine_of(transport, tensors):
    mine = tensors[world.rank()]
    return transport.allocate(mine.numel(), mine.dtype, CPU).copy_(mine)


@on_ranks(1, 2, 3, 5)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_a_sum_takes_the_ranks_in_order(dtype):
    transport = connect()
    for numel in NUMELS:
        terms = everyones(numel, dtype)
        tensor = mine_of(transport, terms)
        transport.all_reduce(tensor, 1 / world.size(), []).wait()
        assert torch.equal(tensor, ordered_sum(terms, 1 / world.size()))


@on_ranks(1, 2, 3, 5)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_reduce_scatter_leaves_each_rank_the_sum_of_its_share(in_place):
    transport = connect()
    for dtype in (torch.float32, torch.bfloat16):
        for numel in NUMELS:
            terms = everyones(numel * world.size(), dtype)
            whole = mine_of(transport, terms)
            share = whole.view(world.size(), numel)[world.rank()]
            share = share if in_place else transport.allocate(numel, dtype, CPU)
            transport.reduce_scatter(whole, share).wait()
            assert torch.equal(share, ordered_sum(terms).view(world.size(), numel)[world.rank()])


@on_ranks(3)
def test_c10d_has_a_reduce_scatter_too():
    transport = connect("c10d")
    terms = [each.round() for each in everyones(1000 * world.size())]
    share = transport.allocate(1000, torch.float32, CPU)
    transport.reduce_scatter(mine_of(transport, terms), share).wait()
    assert torch.equal(share, sum(terms).chunk(world.size())[world.rank()])


@on_ranks(1, 2, 3, 5)
@pytest.mark.parametrize("in_place", [False, True])
def test_an_all_gather_lines_up_the_ranks_shares(in_place):
    transport = connect()
    for dtype in (torch.int8, torch.float64):
        for numel in NUMELS:
            shares = everyones(numel, dtype)
            whole = transport.allocate(numel * world.size(), dtype, CPU)
            place = whole.view(world.size(), numel)[world.rank()]
            mine = place.copy_(shares[world.rank()]) if in_place else mine_of(transport, shares)
            transport.all_gather(mine, whole).wait()
            assert torch.equal(whole, torch.cat(shares))


@on_ranks(1, 2, 3, 5)
def test_a_broadcast_may_come_from_any_rank():
    transport = connect()
    for source in range(world.size()):
        for numel in NUMELS:
            tensors = everyones(numel, torch.int16)
            tensor = mine_of(transport, tensors)
            transport.broadcast(tensor, source).wait()
            assert torch.equal(tensor, tensors[source])


@on_ranks(2, 3)
def test_blanks_count_as_zeros_whatever_they_hold():
    transport, numel = connect(), 200_000
    for seed in range(12):
        draw, terms = random.Random(seed), everyones(numel, seed=seed)
        tensor, is_blank_on_all = mine_of(transport, terms), torch.ones(numel, dtype=torch.bool)
        for rank, term in enumerate(terms):
            edges = sorted(draw.sample([0, numel, 16_384, *draw.sample(range(numel), 3)], 4))
            is_blank = torch.zeros(numel, dtype=torch.bool)
            is_blank[edges[0] : edges[1]] = is_blank[edges[2] : edges[3]] = True
            term[is_blank] = 0
            is_blank_on_all &= is_blank
            if rank == world.rank():
                tensor[is_blank] = float("nan")
                blanks = [(edges[0], edges[1] - edges[0]), (edges[2], edges[3] - edges[2])]
        transport.all_reduce(tensor, 1, blanks).wait()
        assert torch.equal(tensor[~is_blank_on_all], ordered_sum(terms)[~is_blank_on_all])


@on_ranks(2, 3)
@pytest.mark.parametrize("threads, has_spare_cores", [(1, False), (1, True), (3, True)])
def test_any_threads_in_any_order_of_waiting_give_the_same_bits(threads, has_spare_cores):
    transport, draw = connect(has_spare_cores=has_spare_cores), random.Random(world.rank())
    sums = [everyones(numel, seed=numel) for numel in (300_000, 7, 600_001, 20_000)]
    torch.set_num_threads(threads)
    try:
        for _ in range(25):
            launched = []
            for terms in sums:
                time.sleep(draw.choice([0, 0, 0.001]))
                tensor = mine_of(transport, terms)
                launched.append((transport.all_reduce(tensor, 1, []), tensor, terms))
            for work, tensor, terms in draw.sample(launched, len(launched)):
                work.wait()
                assert torch.equal(tensor, ordered_sum(terms))
    finally:
        torch.set_num_threads(1)


@on_ranks(2, least=2)
def test_with_a_core_to_spare_a_sum_goes_on_while_no_rank_waits():
    transport, terms = connect(has_spare_cores=True), everyones(300_000)
    tensor = mine_of(transport, terms)
    work = transport.all_reduce(tensor, 1, [])
    while not torch.equal(tensor, ordered_sum(terms)):
        time.sleep(0.001)
    work.wait()


@on_ranks(3)
def test_a_rank_may_launch_far_ahead_and_then_block_elsewhere():
    transport, total = connect(), sum(range(world.size()))

    def launch_all():
        tensors = [transport.allocate(3, torch.float32, CPU) for _ in range(1000)]
        for number, tensor in enumerate(tensors):
            yield transport.all_reduce(tensor.fill_(number * world.rank()), 1, []), tensor

    def check(launched):
        for number, (work, tensor) in enumerate(launched):
            work.wait()
            assert tensor.tolist() == [number * total] * 3

    ahead = list(launch_all()) if world.rank() == 0 else []
    world.gather(None)
    if not ahead:
        check(launch_all())
    world.gather(None)
    check(ahead)


@on_ranks(1, 2, 3, 5)
@pytest.mark.parametrize("way", ["shm", "c10d"])
def test_the_channel_merges_words_of_any_number_by_or(way):
    transport = connect(way)
    for turn, count in enumerate([1, 1, 2043, 2044, 4090, 4091, 10_000, *[3] * 300]):
        words = torch.arange(count) + turn << 8 | 1 << world.rank()
        transport.all_reduce_or(words)
        assert torch.equal(words, torch.arange(count) + turn << 8 | 2 ** world.size() - 1)


@on_ranks(2, 3, 5, least=2)
@pytest.mark.parametrize("way", ["shm", "c10d"])
@pytest.mark.parametrize(("first", "others"), [(1, 2), (3000, 1), (5, 9000), (3000, 9000)])
def test_exchanges_of_different_lengths_raise_on_all_and_change_nothing(way, first, others):
    transport = connect(way)
    words = torch.full((others if world.rank() else first,), 1 << world.rank())
    message = f"of {first} words. on rank 0, and .* of {others} words"
    with pytest.raises(MismatchError, match=message):
        transport.all_reduce_or(words)
    assert (words == 1 << world.rank()).all()


@on_ranks(2)
def test_a_tensor_larger_than_the_first_mapping_is_summed():
    transport = connect()
    tensor = transport.allocate(17 << 20, torch.float32, CPU).fill_(1 + world.rank())
    transport.all_reduce(tensor, 1, []).wait()
    assert tensor.min() == tensor.max() == sum(range(1 + world.size()))


@on_ranks(2, least=2)
def test_ranks_that_launch_different_collectives_raise_and_write_nothing():
    transport = connect()
    tensor = transport.allocate(5 + world.rank(), torch.float32, CPU).fill_(1)
    with pytest.raises(RuntimeError, match="out of step|has left"):
        transport.all_reduce(tensor, 1, []).wait()
    del transport
    world.gather(None)
    assert (tensor == 1).all()
