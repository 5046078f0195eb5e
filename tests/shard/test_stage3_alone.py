"""On NCCL, one rank may read sharded weights whatever the others are doing."""

import contextlib
import copy
import ctypes
import fcntl
import gc
import os
import socket
import struct
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred._shard.unshard import partitioner
from bucketred.integrations.deepspeed.package.zero import GatheredParameters
from simulated_card import build
from support import commands, world
from support.checkpoints import shared_folder
from support.models import batch
from support.sharded import ShardedTwins, sharded_chain
from support.stage3 import counted, llama, shard, sharded_names, tokens

on_nccl = pytest.mark.ranks(2, device="cuda", backend="nccl", least=2)
on_three = pytest.mark.ranks(3, device="cuda", backend="nccl", exact=True)


def patience(seconds, of_others=None):
    """For the models that are sharded inside."""
    first, others = timedelta(seconds=seconds), timedelta(seconds=of_others or seconds)
    return mock.patch.multiple(partitioner, _PATIENCE_OF_FIRST=first, _PATIENCE_OF_OTHERS=others)


def assert_same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), check_device=False)


def lone_gathers(model):
    return model.stats()["lone_gathers"]


def inside(context, module):
    with context:
        return {name: p.detach().clone() for name, p in module.named_parameters()}


READS = [
    lambda model: model.module.state_dict(),
    bucketred.full_state_dict,
    lambda model: copy.deepcopy(model.module).state_dict(),
    lambda model: inside(model.gathered(), model.module),
    lambda model: inside(GatheredParameters(list(model.parameters())), model.module),
    lambda model: {name: p.data.cpu() for name, p in model.module.named_parameters()},
]


@on_three
@pytest.mark.parametrize("offloads", [False, True], ids=["on_card", "offloaded"])
def test_any_rank_reads_each_steps_weights_while_the_others_are_in_a_barrier(offloads):
    with patience(0.01):
        twins = sharded_chain(3, offload_parameters=offloads)
    for turn, read in enumerate(READS):
        twins.steps(1)
        if world.rank() == turn % 3:
            before = lone_gathers(twins.model)
            assert_same(read(twins.model), twins.plain.module.state_dict())
            assert lone_gathers(twins.model) > before
        dist.barrier()


@on_nccl
def test_a_read_waits_for_a_queued_write_and_not_for_the_gil_and_takes_no_memory_there():
    module = nn.Linear(1500, 1500, bias=False)  # A slice is larger than the server's buffer.
    module.codes = nn.Parameter(torch.arange(50_000, dtype=torch.int32), requires_grad=False)
    with patience(0.01):
        model, _ = shard(module.to(world.device()))
    assert sharded_names(module) == ["weight", "codes"]
    new = torch.arange(1500 * 1500.0).view(1500, 1500)
    with shared_folder() as folder, open(folder / "lock", "w") as lock:
        if world.rank() == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        with torch.no_grad():
            module.weight.copy_(new.to(world.device()))  # Nothing syncs the stream afterwards.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        if world.rank() == 0:
            codes = torch.arange(50_000, dtype=torch.int32)
            assert_same(module.state_dict(), {"weight": new, "codes": codes})
            assert lone_gathers(model) == 2
        else:
            ctypes.PyDLL(None).flock(lock.fileno(), fcntl.LOCK_EX)  # It keeps the GIL.
            assert torch.cuda.max_memory_allocated() == before
        fcntl.flock(lock, fcntl.LOCK_UN)


@on_three
def test_reads_stay_on_nccl_if_each_other_rank_reads_too_or_goes_on_training():
    with patience(100):
        twins = sharded_chain(3)
    began = time.monotonic()
    for readers in ({0, 1, 2}, {0}, {2}, {0, 1}, {1, 2}):
        twins.steps(1)
        if world.rank() in readers:
            assert_same(twins.module.state_dict(), twins.plain.module.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(twins.model(x := batch()), twins.plain(x))
    assert lone_gathers(twins.model) == 0 and time.monotonic() < began + 100


@on_nccl
def test_a_reader_waits_only_once_and_is_back_on_nccl_when_the_others_come():
    with patience(0.5, of_others=100):
        twins = sharded_chain(3, depth=16)
    twins.steps(1)
    ours, theirs = twins.module.layers, twins.plain.module.layers
    if world.rank() == 0:
        began = time.monotonic()
        assert_same(ours[:12].state_dict(), theirs[:12].state_dict())
        assert 0.5 <= time.monotonic() - began < 12 * 0.5 and lone_gathers(twins.model) >= 10
    world.gather(None)
    time.sleep(0.5 * (world.rank() == 0))
    counts = counted(twins.model, lambda: assert_same(ours.state_dict(), theirs.state_dict()))
    assert counts["lone_gathers"] < 8 < counts["gathers"]
    twins.steps(1)


@on_nccl
def test_a_caller_without_the_models_number_gets_nothing_and_holds_nobody_up():
    spy = mock.patch.object(bucketred._C, "ShareClient", wraps=bucketred._C.ShareClient)
    with patience(0.01), spy as made:
        twins = sharded_chain(3)
    address, token = made.call_args.args[0].address
    host, port = address.split()
    with contextlib.ExitStack() as stack:
        _silent, halting, stranger = (
            stack.enter_context(socket.create_connection((host, int(port)), 20)) for _ in range(3)
        )
        halting.sendall(b"GET")
        stranger.sendall(struct.pack("4Q", 0, token ^ 1, 0, 0))  # For the first unit.
        assert stranger.recv(1) == b""
        world.gather(None)
        if world.rank() == 0:
            assert_same(twins.module.state_dict(), twins.plain.module.state_dict())
            assert lone_gathers(twins.model) > 0
        world.gather(None)


@on_nccl
def test_slices_outlive_a_dropped_model_until_all_ranks_have_dropped_it():
    def has_soon(is_so):
        deadline = time.monotonic() + 20
        while not is_so() and time.monotonic() < deadline:
            time.sleep(0.01)
        return is_so()

    gc.collect()
    torch.manual_seed(0)
    plain, before = nn.Linear(1000, 1000, bias=False), torch.cuda.memory_allocated()
    with patience(100):  # It need not wait for ranks that have left.
        model, _ = shard(copy.deepcopy(plain).to(world.device()))
    if world.rank() != 0:
        del model
        gc.collect()
    world.gather(None)
    if world.rank() == 0:
        assert_same(model.module.state_dict(), plain.state_dict())
        del model
        gc.collect()
    assert has_soon(lambda: torch.cuda.memory_allocated() < before + 100_000)


@on_nccl
def test_rank_0_alone_saves_a_pretrained_model_and_adapters():
    peft, files = pytest.importorskip("peft"), pytest.importorskip("safetensors.torch")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with patience(0.01):
        twins = ShardedTwins(peft.get_peft_model(llama(), config), 3)
    twins.steps(1, lambda model: model(text := tokens(), labels=text).loss.backward())

    def saved(module, folder):
        module.save_pretrained(folder / "adapters")
        module.save_pretrained(folder / "given", state_dict=module.state_dict())
        module.get_base_model().save_pretrained(folder / "base")
        return {str(f.relative_to(folder)): files.load_file(f) for f in folder.glob("*/*tensors")}

    with shared_folder() as folder:
        if world.rank() == 0:
            ours = saved(twins.module, folder / "ours")
            assert len(ours) == 3
            assert_same(ours, saved(twins.plain.module, folder / "theirs"))
        dist.barrier()


@on_nccl
def test_an_engines_other_ranks_stop_reading_for_a_rank_0_that_is_late():
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.ModuleList([nn.Linear(200, 200)]) for _ in range(4)))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with patience(0.01), mock.patch.dict(os.environ, LOCAL_RANK=str(world.device().index)):
        engine, *_ = bucketred.initialize(model=copy.deepcopy(plain), config=config)
    if world.rank() != 0:
        assert engine._zero3_consolidated_16bit_state_dict() is None
    world.gather(None)
    if world.rank() == 0:
        assert_same(engine._zero3_consolidated_16bit_state_dict(), plain.state_dict())
    assert world.gather(lone_gathers(engine)) == [4] + [1] * (world.size() - 1)


@pytest.mark.card
def test_a_job_ends_well_with_a_save_on_rank_0_and_soon_after_a_failure(tmp_path):
    pytest.importorskip("transformers")
    script = build.TESTS / "gpu_check" / "scripts" / "endings.py"
    done = commands.python_on_card("-m", "bucketred.patch", script, tmp_path)
    assert done.returncode == 0 and "All 11 endings are right" in done.stdout, done.stderr
