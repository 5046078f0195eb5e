"""The simulated card finds planted faults, passes their repairs, and computes what the CPU does."""

import contextlib
import copy
import gc
import io
import re
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
import simulated_card
from bucketred import _C
from simulated_card import build
from support import commands, world
from support.models import Chain, train

on_one_card = pytest.mark.ranks(1, exact=True, transports=("card",))
on_two_cards = pytest.mark.ranks(2, exact=True, transports=("card",))
on_three_cards = pytest.mark.ranks(3, exact=True, transports=("card",))
planted_and_repaired = pytest.mark.parametrize(
    "is_repaired", [False, True], ids=["planted", "repaired"]
)


@contextlib.contextmanager
def reported(pattern, unless=False):
    yield
    reports = simulated_card.reports()
    assert bool(reports) != unless, reports
    assert all(re.search(pattern, each) for each in reports), reports


def ones(size=4):
    return torch.ones(size, device="cuda")


def connected_group(**options):
    group = dist.new_group(**options)
    dist.all_reduce(ones(), group=group)
    return group


def host_barrier():
    world.gather(None)


# Streams and memory.


@on_one_card
@planted_and_repaired
@pytest.mark.parametrize("first", ["write", "read"])
def test_a_missing_event_is_a_race(first, is_repaired):
    x, side = ones(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with reported(f"race: nothing orders a {first} on stream 0 ", unless=is_repaired):
        x.mul_(2) if first == "write" else torch.cumsum(x, 0)
        done = torch.cuda.current_stream().record_event()
        if is_repaired:
            side.wait_event(done)
        with torch.cuda.stream(side):
            x.add_(1)


@on_one_card
def test_an_event_covers_only_what_came_before_it():
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    x.mul_(2)
    with reported("race"), torch.cuda.stream(side):
        x.add_(1)


@on_one_card
def test_two_streams_may_read_the_same_bytes_and_write_different_ones():
    x, y, side = ones(), ones(8), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    y[:4].add_(x)
    with torch.cuda.stream(side):
        y[4:].sub_(x)
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 4 + [0] * 4


@on_one_card
@planted_and_repaired
def test_a_missing_record_stream_is_a_reuse(is_repaired):
    x, y, side = ones(), ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y.add_(x)
    if is_repaired:
        x.record_stream(side)
    del x
    with reported("reuse: memory was freed after a read", unless=is_repaired):
        ones()
    torch.cuda.synchronize()


@on_one_card
@planted_and_repaired
def test_the_tile_kernel_is_checked_like_any_other(is_repaired):
    x, bucket, side = ones(), ones(), torch.cuda.Stream()
    if is_repaired:
        side.wait_stream(torch.cuda.current_stream())
    simulated_card.counts()
    with reported("by move_tiles", unless=is_repaired), torch.cuda.stream(side):
        _C.move(_C.Mode.pack, [(x, 0, 4, [0])], bucket, 0.5, _C.Launcher.automatic)
    assert simulated_card.counts() == {"launches": 1, "launches: move_tiles": 1}
    torch.cuda.synchronize()
    assert bucket.tolist() == [0.5] * 4


@on_one_card
@planted_and_repaired
def test_the_host_must_not_write_to_pinned_memory_that_is_being_copied(is_repaired):
    pinned = torch.ones(4).pin_memory()
    pinned.to("cuda", non_blocking=True)
    with reported("pinned memory: the host wrote", unless=is_repaired):
        if is_repaired:
            torch.cuda.current_stream().synchronize()
        pinned.zero_()
        torch.cuda.synchronize()


@on_one_card
def test_a_copy_to_pinned_memory_is_garbage_until_the_host_has_seen_it_end():
    pinned = ones().to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    assert pinned.is_pinned() and not done.query() and pinned.isnan().all()
    assert done.query() and pinned.tolist() == [1] * 4


@on_one_card
@planted_and_repaired
def test_a_threads_sync_counts_for_another_only_once_it_has_said_so(is_repaired):
    x, side = ones(), torch.cuda.Stream()
    has_synced, may_end = threading.Lock(), threading.Event()
    signal = threading.Event()

    def sync():
        torch.cuda.synchronize(x.device)
        if is_repaired:
            signal.set()
        has_synced.release()  # The card does not see this, so it stands for luck.
        may_end.wait()

    has_synced.acquire()
    thread = threading.Thread(target=sync)
    thread.start()
    with has_synced, reported("race", unless=is_repaired), torch.cuda.stream(side):
        x.add_(1)
    may_end.set()
    thread.join()


@on_one_card
def test_a_random_sync_hides_no_race():
    simulated_card.counts()
    with simulated_card.random_syncs(seed=1, probability=1), reported("race"):
        x = ones()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)
    assert simulated_card.counts()["stalls"] == 3


@on_one_card
def test_a_kernel_cannot_reach_memory_that_has_been_given_back():
    x = ones()
    x.untyped_storage().resize_(0)
    with reported("illegal memory access"), pytest.raises(RuntimeError, match="illegal memory"):
        x.add_(1)


@on_one_card
def test_tensors_of_two_devices_do_not_mix():
    for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
        with pytest.raises(RuntimeError, match="at least two devices"):
            ones() + other
    assert (ones() + torch.tensor(1.0)).tolist() == [2] * 4


@on_one_card
def test_any_one_allocation_can_fail():
    assert simulated_card.fail_allocation(3) == 0
    ones(), ones()
    with pytest.raises(torch.OutOfMemoryError):
        ones()
    ones()
    with simulated_card.out_of_memory():
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                ones()
    simulated_card.fail_allocation(5)
    ones()
    assert simulated_card.fail_allocation(0) == 4


@on_one_card
def test_launches_syncs_memory_and_time_are_counted():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    simulated_card.counts()
    start.record()
    x = ones(1000)
    assert (x * 2)[0].item() == 2
    time.sleep(0.01)
    end.record()
    end.synchronize()
    counts = simulated_card.counts()
    assert (counts["launches"], counts["allocations"], counts["syncs"]) == (2, 2, 2)
    assert torch.cuda.memory_allocated() - before == 4096
    assert torch.cuda.max_memory_allocated() - before == 8192
    assert start.elapsed_time(end) >= 10


@on_one_card
def test_a_card_has_a_random_state_of_its_own():
    on_host, on_card = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = nn.functional.dropout(torch.randn(100, device="cuda"))
    assert torch.equal(torch.get_rng_state(), on_host)
    torch.cuda.set_rng_state(on_card)
    assert torch.equal(nn.functional.dropout(torch.randn(100, device="cuda")), first)
    assert not torch.equal(nn.functional.dropout(torch.randn(100, device="cuda")), first)
    own = [torch.Generator("cuda").manual_seed(1) for _ in range(2)]
    assert torch.equal(*(torch.rand(3, device="cuda", generator=each) for each in own))


@on_one_card
def test_a_model_trains_as_on_the_cpu_and_survives_saving():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(2)]
    on_cpu = nn.Sequential(*layers, nn.TransformerEncoderLayer(16, 2, 8, 0, batch_first=True))
    on_card, x = copy.deepcopy(on_cpu).cuda(), torch.randn(3, 2, 6, 6)
    for model, device in [(on_cpu, "cpu"), (on_card, "cuda")]:
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=device == "cuda")
        for _ in range(2):
            model(x.to(device)).sin().sum().backward()
            optimizer.step()
    torch.save(on_card.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert all(each.is_cuda for each in loaded.values())
    torch.testing.assert_close(loaded, on_cpu.state_dict(), check_device=False)


# NCCL.


@on_two_cards
@planted_and_repaired
@pytest.mark.parametrize("use", ["read", "write"])
def test_a_missing_wait_for_a_collective_is_a_race(use, is_repaired):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    with reported("race: .* by all_reduce before", unless=is_repaired):
        if is_repaired:
            work.wait()
        x.cpu() if use == "read" else x.zero_()
    work.wait()


@on_two_cards
def test_a_launch_does_not_wait_for_the_peers():
    x, group = ones(), connected_group()
    if world.rank() == 1:
        host_barrier()
    work = dist.all_reduce(x, group=group, async_op=True)
    work.wait()
    if world.rank() == 0:
        assert not work.is_completed() and not work.is_completed()
        host_barrier()
    assert x.tolist() == [2] * 4 and work.is_completed()


@on_two_cards
@planted_and_repaired
def test_crossed_launch_orders_are_a_deadlock(is_repaired):
    groups = [connected_group(), connected_group()]
    with reported("deadlock: .* different orders. all_reduce", unless=is_repaired):
        with contextlib.nullcontext() if is_repaired else pytest.raises(dist.DistBackendError):
            for group in groups if is_repaired or world.rank() == 0 else groups[::-1]:
                dist.all_reduce(ones(), group=group, async_op=True)
            torch.cuda.synchronize()
        host_barrier()


@on_three_cards
def test_a_circle_of_subgroups_hangs_though_no_two_ranks_disagree():
    pairs = [[0, 1], [1, 2], [0, 2]]
    groups = [dist.new_group(pair) for pair in pairs]
    for pair, group in zip(pairs, groups, strict=True):
        if world.rank() in pair:
            dist.all_reduce(ones(), group=group)
    host_barrier()
    with simulated_card.patience(1):
        for group in (groups[world.rank()], groups[world.rank() - 1]):
            dist.all_reduce(ones(), group=group, async_op=True)
        for _ in range(2):
            with contextlib.suppress(dist.DistBackendError):
                torch.cuda.synchronize()
    host_barrier()
    found = world.gather(simulated_card.reports())
    assert any("hang: all_reduce" in text for each in found for text in each)


@on_two_cards
@pytest.mark.parametrize("sync", ["none", "asked", "empty_cache", "random"])
def test_a_sync_deadlocks_with_a_peer_that_holds_its_launch_back(sync):
    x, group = ones(), connected_group()
    host_barrier()
    hangs = contextlib.nullcontext() if sync == "none" else pytest.raises(dist.DistBackendError)
    with reported("hang: all_reduce.* for rank 1, which has not begun it", unless=sync == "none"):
        if world.rank() == 0:
            with simulated_card.patience(60 if sync == "none" else 0.3), hangs:
                dist.all_reduce(x, group=group, async_op=True)
                with simulated_card.random_syncs(0, probability=sync == "random"):
                    {"asked": torch.cuda.synchronize, "empty_cache": torch.cuda.empty_cache}.get(
                        sync, ones
                    )()
        host_barrier()
        if world.rank() == 1:
            with hangs:
                dist.all_reduce(x, group=group)
                torch.cuda.synchronize()


@on_two_cards
def test_collectives_of_different_sizes_are_a_mismatch():
    group = connected_group()
    with reported("mismatch: all_reduce"), pytest.raises(dist.DistBackendError, match="mismatch"):
        dist.all_reduce(ones(4 + world.rank()), group=group)
        torch.cuda.synchronize()


@on_two_cards
def test_the_first_collective_waits_on_the_host_for_all_ranks():
    group = dist.new_group()
    host_barrier()
    time.sleep(0.3 * world.rank())
    began = time.monotonic()
    dist.all_reduce(ones(), group=group, async_op=True)
    times = world.gather((began, time.monotonic()))
    assert times[0][1] > times[1][0]


@on_two_cards
def test_two_ranks_of_one_host_cannot_share_a_card():
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"), group=dist.new_group())


@on_two_cards
def test_an_abort_ends_a_kernel_that_waits_and_leaves_garbage():
    x, group = ones(), connected_group()
    host_barrier()
    if world.rank() == 0:
        work = dist.all_reduce(x, group=group, async_op=True)
        work.wait()
        group.abort()
        assert x.isnan().all() and work.is_completed()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(x, group=group)


@on_two_cards
@pytest.mark.parametrize("cause", ["told", "another_kernel"])
def test_an_abort_can_block(cause):
    group, other = connected_group(), connected_group()
    host_barrier()
    aborting = threading.Thread(target=group.abort)
    if world.rank() == 0:
        with simulated_card.aborts_block() if cause == "told" else contextlib.nullcontext():
            if cause == "another_kernel":
                dist.all_reduce(ones(), group=other, async_op=True)
            aborting.start()
            aborting.join(0.3)
            assert aborting.is_alive()
    host_barrier()
    if world.rank() == 0:
        aborting.join()
    elif cause == "another_kernel":
        dist.all_reduce(ones(), group=other)


@on_two_cards
def test_a_blocking_wait_times_out_and_aborts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
        group = connected_group()
    host_barrier()
    if world.rank() == 0:
        group._get_backend(world.device())._set_default_timeout(timedelta(seconds=0.1))
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.all_reduce(ones(), group=group, async_op=True).wait()
        torch.cuda.synchronize()


@on_two_cards
@planted_and_repaired
@pytest.mark.parametrize("use", ["abort", "all_reduce"])
def test_a_use_after_destroy_is_reported(use, is_repaired):
    group = connected_group()
    with reported(f"use after destroy: {use}", unless=is_repaired):
        if not is_repaired:
            dist.destroy_process_group(group)
        with contextlib.suppress(dist.DistBackendError):
            group.abort() if use == "abort" else group.allreduce([ones()]).wait()


def _everything(group, device):
    """Each collective that Gloo has too."""
    rank, size = group.rank(), group.size()
    results = []

    def numbers(count, dtype=torch.float32):
        return (torch.arange(count) * (rank + 2) % 7 + 1).to(device, dtype)

    def kept(tensor):
        results.append(tensor)
        return tensor

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.PRODUCT):
        dist.all_reduce(kept(numbers(5, torch.int64)), op, group)
    dist.all_reduce(kept(numbers(300_000)), group=group)
    dist.all_reduce(kept(numbers(5, torch.complex64)), group=group)
    dist.broadcast(kept(numbers(5)), group_src=1, group=group)
    dist.reduce(kept(numbers(5)) if rank == 1 else numbers(5), group_dst=1, group=group)
    dist.all_gather([kept(numbers(2)) for _ in range(size)], numbers(2), group)
    dist.all_gather_single(kept(numbers(2 * size)), numbers(2), group)
    dist.reduce_scatter(kept(numbers(2)), list(numbers(2 * size).chunk(size)), group=group)
    dist.reduce_scatter_single(kept(numbers(2)), numbers(2 * size), group=group)
    at_root = [kept(numbers(2)) for _ in range(size)] if rank == 0 else None
    dist.gather(numbers(2), at_root, group_dst=0, group=group)
    at_root = list(numbers(2 * size).chunk(size)) if rank == 0 else None
    dist.scatter(kept(numbers(2)), at_root, group_src=0, group=group)
    sent, received = list(range(size)), [rank] * size
    dist.all_to_all_single(kept(numbers(sum(received))), numbers(sum(sent)), received, sent, group)
    ring = [
        dist.P2POp(dist.isend, numbers(3), group=group, group_peer=(rank + 1) % size),
        dist.P2POp(dist.irecv, kept(numbers(3)), group=group, group_peer=(rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank == 0:
        dist.recv(kept(numbers(3)), group_src=size - 1, group=group)
    elif rank == size - 1:
        dist.send(numbers(3), group_dst=0, group=group)
    dist.barrier(group, device_ids=[device.index] if device.type == "cuda" else None)
    return [each.cpu() for each in results]


@on_three_cards
@pytest.mark.parametrize("ranks", [[0, 1, 2], [0, 2]], ids=["all", "subgroup"])
def test_nccl_computes_what_gloo_does(ranks):
    nccl, gloo = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
    if world.rank() in ranks:
        expected = _everything(gloo, torch.device("cpu"))
        torch.testing.assert_close(_everything(nccl, world.device()), expected, rtol=0, atol=0)


@on_two_cards
def test_sends_and_receives_do_not_move_the_sequence_number():
    group = connected_group()
    (dist.recv if world.rank() else dist.send)(ones(), 1 - world.rank(), group)
    assert group._get_sequence_number_for_group() == 1


@on_two_cards
def test_a_wrapper_packs_with_the_tile_kernel_and_leaves_no_memory_behind():
    before = torch.cuda.memory_allocated()
    model = bucketred.DDP(Chain())
    for _ in range(3):
        model.zero_grad()
        simulated_card.counts()
        train(model)
    counts = simulated_card.counts()
    assert (counts["launches: move_tiles"], counts["collectives"], counts["syncs"]) == (1, 1, 0)
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() == before


# Whole processes.

_RACE = """
import torch
x = torch.ones(4, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x.add_(1)
print(torch.cuda.device_count(), torch.cuda.get_device_name())
"""


@pytest.mark.card
def test_a_process_with_a_report_fails():
    result = commands.python_on_card("-c", _RACE, SIMULATED_CARDS="2")
    assert result.stdout == "2 Simulated card\n"
    assert result.returncode != 0 and "race: nothing orders a write" in result.stderr


@pytest.mark.card
def test_the_kernels_tests_for_cuda_pass():
    tests = f"{build.TESTS}/unit/test_kernels.py"
    result = commands.python_on_card(
        "-m", "pytest", "-p", "no:cacheprovider", tests, "-k", "cuda or gpu"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed", result.stdout) and "skipped" not in result.stdout
