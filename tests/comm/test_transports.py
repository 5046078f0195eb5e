"""What every transport offers alike: an all-to-all of uneven parts, and chained work."""

import random

import pytest
import torch
import torch.distributed as dist

from bucketred import _C, PeerLost
from bucketred._comm import shared_memory
from bucketred._comm.communicators import Communicators
from bucketred._comm.rendezvous import meet
from support import world
from support.sums import values

everywhere = pytest.mark.ranks(2, 3, transports=("auto", "c10d", "card"))


def parts_of_a_transport(way="auto"):
    communicators = Communicators(meet(dist.group.WORLD, world.device()).mesh)
    return communicators, shared_memory.connect_through(communicators, shared_memory.resolve(way))


def connect(is_elastic=False):
    if not is_elastic:
        return _C.Transport(*parts_of_a_transport())
    transport = _C.Transport.elastic()
    transport.follow(*parts_of_a_transport())
    return transport


def held_by(transport, tensor):
    return transport.allocate(tensor.numel(), tensor.dtype, world.device()).copy_(tensor)


def launch_all_to_all(transport, sizes, dtype):
    """`sizes[a][b]` elements go from rank a to rank b. Returns work, output and truth."""
    me, ranks = world.rank(), range(world.size())
    parts = [[values(100 * a + b, sizes[a][b], dtype) for b in ranks] for a in ranks]
    expected = torch.cat([parts[a][me] for a in ranks])
    sent = held_by(transport, torch.cat(parts[me]))
    received = held_by(transport, torch.zeros_like(expected))
    work = transport.all_to_all(sent, sizes[me], received, [row[me] for row in sizes])
    return work, received, expected


@everywhere
@pytest.mark.parametrize("is_elastic", [False, True], ids=["fixed", "elastic"])
def test_an_all_to_all_moves_parts_of_any_size(is_elastic):
    transport, ranks, draw = connect(is_elastic), range(world.size()), random.Random(0)
    cases = [
        [[0 for _ in ranks] for _ in ranks],
        [[300_001 * (b == 0) for b in ranks] for _ in ranks],  # All to one rank.
        [[7 * (a == b == 0) for b in ranks] for a in ranks],  # The others have empty tensors.
        *([[draw.choice([0, 1, 33, 5000]) for _ in ranks] for _ in ranks] for _ in range(3)),
    ]
    for dtype in (torch.int8, torch.bfloat16, torch.float64):
        for work, received, expected in [launch_all_to_all(transport, c, dtype) for c in cases]:
            work.wait()
            assert torch.equal(received.cpu(), expected)


def test_a_rank_alone_sends_to_itself():
    transport, sent, received = _C.Transport.elastic(), torch.arange(5), torch.zeros(5).long()
    transport.all_to_all(sent, [5], received, [5]).wait()
    assert received.tolist() == [0, 1, 2, 3, 4]


@everywhere
def test_sizes_that_do_not_fit_the_tensors_raise_before_anything_is_sent():
    transport, ones = connect(), [1] * world.size()
    sent, received = (held_by(transport, torch.zeros(world.size())) for _ in range(2))
    with pytest.raises(RuntimeError, match="one size for each rank"):
        transport.all_to_all(sent, [*ones, 0], received, ones)
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        transport.all_to_all(sent, ones, received, [2, *ones[1:]])
    work, received, expected = launch_all_to_all(transport, [ones] * world.size(), torch.float32)
    work.wait()
    assert torch.equal(received.cpu(), expected)


@pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo")
def test_ranks_that_disagree_on_a_part_in_shared_memory_raise_and_write_no_further():
    transport, numel = _C.Transport(*parts_of_a_transport("shm")), 1 + world.rank()
    sent, room = held_by(transport, torch.ones(2 * numel)), held_by(transport, torch.zeros(9))
    with pytest.raises(PeerLost, match="out of step|has left"):
        transport.all_to_all(sent, [numel] * 2, room[: 2 * numel], [numel] * 2).wait()
    del transport
    world.gather(None)
    assert not room[2 * numel :].any()


@everywhere
def test_chained_steps_run_once_in_order_and_see_the_result():
    transport, seen = connect(), []
    tensor = held_by(transport, torch.full((1000,), 1.0 + world.rank()))
    work = transport.all_reduce(tensor, 1, [])
    work = work.then(lambda: seen.append(tensor.clone())).then(lambda: seen.append(tensor * 2))
    assert not seen
    work.wait()
    work.wait()
    total = sum(range(1 + world.size()))
    assert [each.unique().tolist() for each in seen] == [[total], [2 * total]]


def test_a_step_that_raises_ends_its_chain():
    seen = []
    work = _C.Transport.elastic().broadcast(torch.ones(1), 0)
    work = work.then(lambda: 1 / 0).then(lambda: seen.append(1))
    with pytest.raises(ZeroDivisionError):
        work.wait()
    work.wait()
    assert not seen


def mixed_layouts(rank):
    numbers = (torch.arange(24.0) + 6 * rank).to(world.device())
    return [numbers.view(4, 6).clone().t(), (2 * numbers)[::2], numbers[:0], numbers[5].clone()]


@everywhere
def test_tensors_of_any_layout_are_averaged_in_place():
    tensors, transport = mixed_layouts(world.rank()), connect()
    transport.all_reduce_mean(tensors, 4).wait()
    everyones = zip(*map(mixed_layouts, range(world.size())), strict=True)
    for tensor, terms in zip(tensors, everyones, strict=True):
        assert torch.equal(tensor, sum(terms) / 4)


@pytest.mark.ranks(2, transports=("card",))
def test_a_chained_unpack_does_not_make_the_host_wait_for_the_card():
    tensors, transport = mixed_layouts(world.rank()), connect()
    transport.all_reduce_mean(tensors, 4).wait()  # NCCL connects in its first collective.
    torch.cuda.set_sync_debug_mode("error")
    try:
        transport.all_reduce_mean(tensors, 4).wait()
    finally:
        torch.cuda.set_sync_debug_mode("default")
