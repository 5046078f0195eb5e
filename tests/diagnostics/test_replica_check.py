"""With `check_replicas_every`, all ranks find out together that their weights differ."""

import contextlib
import itertools
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred._diagnostics import digests, replica_check
from support import crew, world
from support.models import Chain, linear, randn, ranked, train, unruly


def digest(tensor):
    return digests.digests_of({"it": tensor})["it"]


def flip(tensor, byte=0, bit=0):
    tensor.detach().view(-1).view(torch.uint8)[byte] ^= 1 << bit


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.float64,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.complex64,
        torch.int8,
    ],
)
def test_every_bit_and_every_exchange_changes_a_digest(dtype):
    tensor = torch.tensor([1, -2, 0]).to(dtype)
    seen = {digest(tensor)}
    for byte, bit in itertools.product(range(tensor.nbytes), range(8)):
        flip(changed := tensor.clone(), byte, bit)
        seen.add(digest(changed))
    seen |= {digest(torch.tensor(each).to(dtype)) for each in itertools.permutations([1, -2, 0])}
    assert len(seen) == 8 * tensor.nbytes + 6


def test_a_digest_sees_exchanges_between_runs_and_changes_that_sum_to_nothing():
    long = torch.zeros(digests._RUN + 8, dtype=torch.int32)
    seen = {digest(long)}
    for place, change in [(3, [1]), (digests._RUN + 3, [1]), (0, [1, -2, 1]), (0, [-(2**31)] * 2)]:
        changed = long.clone()
        changed[place : place + len(change)] = torch.tensor(change)
        seen.add(digest(changed))
    assert len(seen) == 5


def test_a_digest_is_of_bits_whatever_the_strides_and_the_company():
    tensor = torch.arange(120.0).view(2, 3, 4, 5)
    tensor[0, 0, 0, 0] = torch.nan
    with_gaps = torch.zeros(2, 3, 4, 11)[..., 1::2].copy_(tensor)
    state = torch.get_rng_state()
    for twin in (tensor.contiguous(memory_format=torch.channels_last), with_gaps):
        assert digest(twin) == digest(tensor)
    company = {"long": torch.ones(5000), "none": torch.ones(0), "it": nn.Parameter(tensor)}
    assert digests.digests_of(company)["it"] == digest(tensor)
    assert digest(torch.ones(4, dtype=torch.float64)[1::4]) == digest(torch.tensor(1.0).double())
    assert torch.equal(state, torch.get_rng_state())
    flip(other_nan := tensor.clone())
    assert other_nan[0, 0, 0, 0].isnan() and digest(other_nan) != digest(tensor)
    sparse = torch.eye(3).to_sparse()
    assert digest(sparse) == digest(sparse.clone()) != digest(sparse.to_dense().flip(0).to_sparse())


def sgd(module):
    return optim.SGD(module.parameters(), lr=0.01)


def steps(count, model, optimizer, program=train):
    torch.manual_seed(world.rank())
    for _ in range(count):
        optimizer.zero_grad()
        program(model)
        optimizer.step()


def mismatch(action, *arguments):
    with pytest.raises(bucketred.MismatchError) as caught:
        action(*arguments)
    assert set(world.gather(str(caught.value))) == {str(caught.value)}
    return str(caught.value)


@pytest.mark.ranks(3, exact=True, transports=("auto", "c10d", "card"))
@pytest.mark.parametrize("options", [{}, {"min_ranks": 2}], ids=["plain", "min_ranks"])
def test_one_bit_on_one_rank_is_named_on_all_at_the_next_check(options):
    model = bucketred.DDP(Chain(), check_replicas_every=3, **options)
    optimizer, idle = sgd(model), model.module.layers[3].bias
    steps(3, model, optimizer, unruly)
    if world.rank() == 1:
        flip(idle)
    steps(2, model, optimizer, unruly)
    text = mismatch(unruly, model)
    assert "differ: layers.3.bias differs between ranks 0, 2 and rank 1. Likely causes" in text
    assert all(p.grad is None for p in model.parameters())
    if world.rank() == 1:
        flip(idle)
    steps(3, model, optimizer, unruly)


@pytest.mark.ranks(2, exact=True)
def test_ranks_that_step_a_different_number_of_times_raise_and_do_not_hang():
    model = bucketred.DDP(Chain(), check_replicas_every=2)
    optimizer = sgd(model)
    train(model)
    for _ in range(3 * world.rank()):
        optimizer.step()
    text = mismatch(model.reduce if world.rank() else lambda: train(model))
    assert "layers.0.weight differs between rank 0 and rank 1; " in text
    assert "and 4 more of 8 parameters differ" in text and "only some ranks took" in text


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_an_error_in_one_ranks_comm_hook_does_not_shift_its_count():
    def hook(failures, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        future.wait()
        if failures:
            raise failures.pop()
        return future.then(lambda done: done.value()[0])

    for every in (1, 2):
        model = bucketred.DDP(linear(), check_replicas_every=every)
        model.register_comm_hook([KeyError("mine")] if world.is_last() else [], hook)
        if world.is_last():
            with pytest.raises(KeyError):
                train(model)
            flip(model.module.bias)
        else:
            train(model)
        assert "bias differs" in mismatch(train, model)


@pytest.mark.ranks(2, least=2)
def test_an_error_after_another_wrappers_round_keeps_no_rank_from_a_check():
    def both():
        train(lambda x: other(checked(x)))

    other = bucketred.DDP(linear())
    checked = bucketred.DDP(linear(), check_replicas_every=1)
    for wrapper in (other, checked) if world.is_last() else ():
        failed = torch.futures.Future()
        failed.set_exception(KeyError("mine"))
        wrapper.reducer._install_post_backward_futures([failed])
    for _ in range(2):
        with pytest.raises(KeyError) if world.is_last() else contextlib.nullcontext():
            both()
    if world.is_last():
        flip(checked.module.bias)
    assert "bias differs" in mismatch(both)
    assert other.module.bias.grad is None


@pytest.mark.ranks(2, least=2)
def test_void_rounds_and_local_backwards_are_no_steps():
    model = bucketred.DDP(Chain(), check_replicas_every=2, init_sync=False)
    if world.is_last():
        flip(model.module.layers[0].weight)
    model.abort_step()
    for _ in range(world.rank() + 1):
        with model.no_sync():
            train(model)
    train(model)
    assert "init_sync=False" in mismatch(train, model)


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_what_is_not_replicated_is_left_out():
    module = Chain(2)
    module.own, module.lazy = nn.Parameter(ranked()), nn.LazyLinear(3, device=world.device())
    module.frozen = nn.Parameter(randn(3), requires_grad=False)
    module.register_buffer("cache", ranked(), persistent=False)
    fully_shard(module.layers[0], mesh=init_device_mesh(world.device().type, (world.size(),)))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["own"])
    model = bucketred.DDP(module, check_replicas_every=1, broadcast_buffers=False)
    steps(2, model, optim.SGD(module.layers.parameters(), lr=0.1, foreach=False))
    if world.is_last():
        flip(module.frozen)
    assert "differ: frozen differs" in mismatch(train, model)


@pytest.mark.ranks(2, least=2, transports=("auto", "card"))
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_sharded_optimizer_checks_its_whole_weights_before_it_steps(stage):
    def micro_batches(model):
        for _ in range(world.rank()):
            with model.no_sync():
                train(model)
        train(model)

    module = Chain(2)
    module.wide = linear(64, 64)
    whole = {"keep_whole": module.layers} if stage == 3 else {}
    model, optimizer = bucketred.shard(module, sgd(module), stage, check_replicas_every=2, **whole)
    steps(3, model, optimizer, micro_batches)
    if world.is_last():
        flip(module.layers[1].weight)
    micro_batches(model)
    assert "differ: layers.1.weight differs" in mismatch(optimizer.step)
    steps(3, model, optimizer, micro_batches)  # The first of them gives all the same weights.


@pytest.mark.ranks(3, exact=True)
def test_inside_join_only_the_ranks_that_have_inputs_are_compared():
    def uneven(drifts):
        with model.join():
            steps(3 if world.rank() else 1, model, optimizer)
            if drifts and world.rank() == 2:
                flip(model.module.layers[0].bias)
            steps(min(world.rank(), 1), model, optimizer)

    model = bucketred.DDP(Chain(), check_replicas_every=1)
    optimizer = sgd(model)
    uneven(False)
    steps(1, model, optimizer)
    assert "layers.0.bias differs between rank 1 and rank 2." in mismatch(uneven, True)


@pytest.mark.ranks(2, exact=True)
def test_a_rank_that_cannot_read_its_weights_tells_all():
    def fail(tensors):
        raise MemoryError("no room")

    model = bucketred.DDP(Chain(), check_replicas_every=1)
    with pytest.MonkeyPatch.context() as patch:
        if world.rank() == 1:
            patch.setattr(replica_check, "digests_of", fail)
        with pytest.raises(bucketred.Error, match=r"on rank 1 \(MemoryError: no room\)"):
            train(model)
    train(model)


def drifts_when_told():
    model = bucketred.DDP(nn.Linear(4, 4), min_ranks=1, check_replicas_every=7, check_drift=False)
    optimizer = sgd(model)
    for _ in model.steps(optimizer=optimizer):
        if crew.next_order():
            model.module.bias.data += 1
        optimizer.zero_grad()
        model(torch.randn(4)).square().sum().backward()
        optimizer.step()
        crew.report(ranks=model.ranks)


def test_a_replacement_is_checked_in_step_with_the_others():
    def wait_for(hand, among, steps=1):
        ranks.wait(f"{among}", lambda: hand.reported("ranks")[-steps:] == [among] * steps)

    with crew.Crew(drifts_when_told, 2) as ranks:
        wait_for(ranks.hands[0], [0, 1])
        ranks.hands[0].signal(signal.SIGKILL)
        wait_for(ranks.hands[1], [1], steps=8)
        wait_for(ranks.replace(0), [0, 1], steps=15)
        ranks.hands[0].orders.send("drift")
        (text,) = {ranks.error(hand) for hand in ranks.hands.values()}
    assert text.startswith("MismatchError") and "differs between rank 0 and rank 1" in text
