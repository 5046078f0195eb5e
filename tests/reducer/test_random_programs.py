"""The contract holds for random programs. BUCKETRED_TEST_SEEDS=n runs a longer search."""

import collections
import os

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.programs import Run
from support.sharded_programs import ShardedRun

SEEDS = range(0, int(os.environ.get("BUCKETRED_TEST_SEEDS", 4)), 4)
STEPS = 60


def sizes(usual):
    """The longer search takes both."""
    return (2, 3) if len(SEEDS) > 1 else (usual,)


def play(first_seed):
    totals = collections.Counter()
    for seed in range(first_seed, first_seed + 4):
        print(f"seed {seed}", flush=True)
        torch.manual_seed(seed)
        totals.update(Run(seed).play(STEPS))
    totals = sum(world.gather(totals), collections.Counter())

    # A run that never guessed, or never guessed wrong, would prove little.
    for counter in ["early_launches", "repeated_arrivals", "unused_gradients", "aborted_rounds"]:
        assert totals[counter] > 0, counter
    assert totals["late_gradients"] > 0 and totals["bytes_resent"] > 0
    assert totals["plans"] > 3 * totals["wrappers"]
    assert totals["missing_gradients"] > 0 or world.size() == 1


@pytest.mark.ranks(*sizes(3), transports=("auto", "c10d"))
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_get_the_mean_of_plain_autograd(first_seed):
    play(first_seed + 1000 * world.size())


def hooked(module, **options):
    model = bucketred.DDP(module, **options)
    model.register_comm_hook(None, lambda _, bucket: default_hooks.allreduce_hook(None, bucket))
    return model


def attached(module, overlap, **options):
    options["bucket_cap_mb"] += 1e-6  # Stock refuses zero.
    return bucketred.attach(DistributedDataParallel(module, **options))


def copied(module, **options):
    model = object.__new__(bucketred.DDP)
    model.__setstate__(bucketred.DDP(module, **options).__getstate__())
    model.reduce()  # A wrapper that only some ranks reach must have met the others.
    return model


@pytest.mark.ranks(2, device="cpu", backend="gloo")
@pytest.mark.parametrize("wrap", [hooked, attached, copied])
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_get_the_mean_by_every_route(first_seed, wrap):
    for seed in range(first_seed + 7000, first_seed + 7002):
        print(f"seed {seed}", flush=True)
        torch.manual_seed(seed)
        assert Run(seed, wrap).play(STEPS)["rounds"] >= STEPS


@pytest.mark.ranks(*sizes(2), device="cuda", backend="nccl", transports=("auto", "c10d"))
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_keep_the_rules_of_nccl(first_seed):
    play(first_seed + 1000 * world.size() + 500)


def play_sharded(first_seed, choices=([1], [2], [2], [1, 2]), steps=STEPS // 3):
    totals = collections.Counter()
    for seed, stages in enumerate(choices, first_seed):
        print(f"seed {seed}", flush=True)
        torch.manual_seed(seed)
        totals.update(ShardedRun(seed, stages).play(steps))
    totals = sum(world.gather(totals), collections.Counter())
    for counter in ["early_launches", "repeated_arrivals", "unused_gradients", "aborted_rounds"]:
        assert totals[counter] > 0 or len(SEEDS) > 1, counter  # Some further seeds are tame.
    return totals


def play_stage_3(first_seed):
    totals = play_sharded(first_seed, ([3], [1, 2, 3, 3]), STEPS // 5)
    assert totals["gathers"] >= totals["unforeseen_gathers"] > 0 or len(SEEDS) > 1


@pytest.mark.ranks(*sizes(3))
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_train_sharded_as_they_do_plainly(first_seed):
    play_sharded(first_seed + 1000 * world.size())


@pytest.mark.ranks(2, transports=("c10d",))
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_train_sharded_over_the_back_end_too(first_seed):
    play_sharded(first_seed + 1000 * world.size() + 250)


@pytest.mark.ranks(2, device="cuda", backend="nccl")
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_sharded_programs_keep_the_rules_of_nccl(first_seed):
    play_sharded(first_seed + 1000 * world.size() + 500)


@pytest.mark.ranks(*sizes(3), transports=("auto", "c10d"))
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_train_at_stage_3_as_they_do_plainly(first_seed):
    play_stage_3(first_seed + 1000 * world.size() + 750)


@pytest.mark.ranks(2, device="cuda", backend="nccl")
@pytest.mark.parametrize("first_seed", SEEDS)
def test_random_programs_at_stage_3_keep_the_rules_of_nccl(first_seed):
    play_stage_3(first_seed + 1000 * world.size() + 875)
