"""When ranks share memory, what they do when they cannot, and what becomes of it."""

import contextlib
import copy
import gc
import os
import pickle
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred._comm import shared_memory
from support import world
from support.models import Bag, Chain, randn, train, unruly, weigh_all
from support.oracle import Twins, chain, run_together
from support.pool import DEADLINE_SECONDS


def on_ranks(*sizes, **options):
    return pytest.mark.ranks(*sizes, **{"backend": "gloo", "transports": ("auto",), **options})


def is_shared(twins):
    return twins.model.stats()["shared_memory"]


def segments():
    found = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:bucketred" in os.readlink(descriptor):
                found.append(descriptor)
    return found


def committed_mib():
    """Of all ranks together."""
    world.gather(None)
    mib = sum(segment.stat().st_blocks for segment in segments()) / 2048
    world.gather(None)
    return mib


@contextlib.contextmanager
def fallback_warnings():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with mock.patch.object(shared_memory, "_warned", False):
            yield texts
    texts += [str(each.message) for each in caught if "shared memory" in str(each.message)]


# Choosing.


@on_ranks(2, 3)
@pytest.mark.parametrize("transport", ["auto", "shm", "c10d"])
def test_ranks_of_one_host_share_memory_unless_told_otherwise(transport):
    with fallback_warnings() as texts:
        twins = chain(transport=transport)
    twins.steps(3, unruly)
    assert is_shared(twins) == bool(segments()) == (transport != "c10d")
    assert not texts


@on_ranks(2, transports=("c10d",))
def test_the_environment_decides_only_what_the_program_leaves_open():
    assert not is_shared(chain())
    assert is_shared(chain(transport="shm"))


@on_ranks(2, 3)
def test_wrappers_on_both_transports_may_share_a_backward():
    def program(*models):
        outputs = [model(randn(4, 8)) for model in models[world.rank() % 2 :]]
        sum(output.square().mean() for output in outputs).backward()

    all_twins = [chain(transport=each) for each in ("c10d", "shm", "c10d")]
    for seed in range(4):
        for twins in all_twins:
            twins.zero_grad()
        run_together(all_twins, program, seed)
        for twins in all_twins:
            twins.check()


@on_ranks(2, 3, device="cuda", backend="nccl", transports=("c10d",))
def test_the_ledger_may_go_through_memory_while_buckets_keep_the_rules_of_nccl():
    """As for the GPU ranks of one host."""
    holder, twins = chain(transport="shm"), chain()
    twins.steps(3)
    twins.steps(3, unruly)
    assert twins.model.stats()["early_launches"] > 0
    assert is_shared(holder) and not is_shared(twins)


@on_ranks(2)
def test_copies_and_attached_wrappers_keep_their_transport():
    for transport in ("shm", "c10d"):
        model = pickle.loads(pickle.dumps(bucketred.DDP(Chain(), transport=transport)))
        model.reduce()
        assert model.stats()["shared_memory"] == (transport == "shm")
    assert bucketred.attach(DistributedDataParallel(Chain())).stats()["shared_memory"]
    hooked = DistributedDataParallel(Chain())
    hooked.register_comm_hook(bucketred.HookState(transport="c10d"), bucketred.allreduce_hook)
    assert not bucketred.attach(hooked).stats()["shared_memory"]


@on_ranks(2)
def test_a_wrapper_says_that_it_does_not_follow_the_transport_of_a_hook():
    state = bucketred.HookState(transport="c10d")
    with pytest.warns(UserWarning, match="Pass transport to bucketred.DDP"):
        bucketred.DDP(Chain()).register_comm_hook(state, bucketred.allreduce_hook)


@on_ranks(2)
def test_a_wrapper_that_was_pickled_without_these_options_gets_their_defaults():
    state = bucketred.DDP(Chain()).__getstate__()
    assert state.pop("_transport") and state.pop("_reduce_dtype") is None
    model = object.__new__(bucketred.DDP)
    model.__setstate__(state)
    train(model)
    assert model.stats()["shared_memory"]


@on_ranks(2)
@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_the_comm_hook_chooses_in_the_same_way(transport):
    stock = DistributedDataParallel(Chain())
    state = copy.deepcopy(bucketred.HookState(transport=transport))
    stock.register_comm_hook(state, bucketred.allreduce_hook)
    train(stock)
    assert bool(segments()) == (transport == "auto")


@on_ranks(2, least=2)
@pytest.mark.parametrize(
    "options, variable, words",
    [
        ({"transport": "nccl"}, "auto", "transport is 'nccl'. Give"),
        ({}, "tcp", "BUCKETRED_TRANSPORT is 'tcp'. Give"),
        ({"transport": "c10d"}, "auto", "transport is auto on rank.* 0.* and c10d on rank"),
        ({"reduce_dtype": torch.int8}, "auto", "reduce_dtype is torch.int8"),
        ({"reduce_dtype": torch.float16}, "auto", "reduce_dtype is None on .* and torch.float16"),
    ],
)
def test_a_bad_choice_on_one_rank_raises_on_all(options, variable, words):
    mine, variable = (options, variable) if world.is_last() else ({}, "auto")
    environment = mock.patch.dict(os.environ, BUCKETRED_TRANSPORT=variable)
    with environment, pytest.raises((ValueError, bucketred.Error), match=words):
        bucketred.DDP(Chain(), **mine)
    chain().steps(2)


# Falling back.


def on_two_hosts():
    return mock.patch.object(socket, "gethostname", lambda: f"host{world.is_last()}")


@contextlib.contextmanager
def with_small_files():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def out_of_reach():
    """The last rank is in a container with the same host name."""
    refuse = mock.patch.object(socket.socket, "connect", side_effect=ConnectionRefusedError)
    return refuse if world.is_last() else contextlib.nullcontext()


def as_two_users():
    other = mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1)
    return other if world.is_last() else contextlib.nullcontext()


@on_ranks(3, least=2)
def test_a_group_that_spans_hosts_uses_c10d_without_a_word():
    with on_two_hosts(), fallback_warnings() as texts:
        twins = chain()
    twins.steps(2, unruly)
    assert not is_shared(twins) and not texts


@on_ranks(3, least=2)
@pytest.mark.parametrize(
    "obstacle, words",
    [(with_small_files, "ulimit -f"), (out_of_reach, "container"), (as_two_users, "another user")],
)
def test_ranks_that_cannot_share_memory_fall_back_with_one_warning(obstacle, words):
    with obstacle(), fallback_warnings() as texts:
        all_twins = [chain(), chain()]
    for twins in all_twins:
        twins.steps(2, unruly)
        assert not is_shared(twins)
    assert len(texts) == 1 and words in texts[0]
    assert not segments()


@on_ranks(2, least=2)
@pytest.mark.parametrize("obstacle", [on_two_hosts, out_of_reach])
def test_ranks_that_insist_on_it_all_raise(obstacle):
    with obstacle(), pytest.raises(bucketred.Error, match='needs ranks that share memory.*"auto"'):
        chain(transport="shm")
    chain(transport="shm").steps(2)


# Privacy, and the memory's life.


@on_ranks(2, least=2)
def test_a_caller_without_the_secret_is_not_given_the_segment():
    strangers, listen = [], socket.socket.listen

    def listen_and_be_called(line, backlog):
        listen(line, backlog)
        for guess in (b"", bytes(32)):
            strangers.append(socket.socket(socket.AF_UNIX))
            strangers[-1].connect(line.getsockname())
            strangers[-1].sendall(guess)

    with mock.patch.object(socket.socket, "listen", listen_and_be_called):
        twins = chain(transport="shm")
    twins.step()
    assert len(strangers) == (2 if world.rank() == 0 else 0)
    for stranger in strangers:
        with stranger:
            assert socket.recv_fds(stranger, 1, 1)[:2] == (b"", [])


@on_ranks(2)
def test_the_segment_has_no_name_and_no_other_user_or_program_gets_it():
    twins = chain()
    twins.step()
    [segment] = segments()
    assert segment.stat().st_nlink == 0 and segment.stat().st_mode & 0o777 == 0o600
    assert not os.get_inheritable(int(segment.name))


@on_ranks(2, device="cpu")
def test_memory_that_is_no_longer_used_goes_back_to_the_system():
    small = chain()
    large = Twins(Bag(w=randn(4 << 20)))
    large.steps(2, weigh_all)
    assert committed_mib() >= 16 * world.size()
    del large
    gc.collect()
    small.steps(40)
    assert committed_mib() < 2
    del small
    gc.collect()
    assert not segments() and "memfd:bucketred" not in Path("/proc/self/maps").read_text()


@on_ranks(2, device="cpu", transports=("auto", "c10d"))
def test_a_forked_child_cannot_change_the_ranks_gradients_or_join_its_rounds():
    twins = chain()
    twins.steps(2)
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            twins.model.zero_grad(set_to_none=False)
            with pytest.raises(bucketred.Error, match="fork"):
                train(twins.model)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    twins.check()
    twins.steps(2)


@on_ranks(2, device="cpu")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_nor_can_it_once_the_wrapper_has_gone(set_to_none):
    twins = chain()
    twins.steps(2)
    del twins.model
    gc.collect()
    if (child := os.fork()) == 0:
        try:
            twins.module.zero_grad(set_to_none)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    twins.check_local()


# Waiting, and lost ranks.


@on_ranks(2, least=2, device="cpu")
def test_a_rank_that_has_to_wait_sleeps():
    twins = chain()
    twins.steps(2)
    time.sleep(1.5 * world.is_last())
    before = time.thread_time()
    twins.model.reduce()
    assert time.thread_time() - before < 0.5


@on_ranks(4, exact=True, dying=(2,))
def test_every_survivor_names_a_killed_rank_though_its_worker_lives_on():
    twins = chain()
    twins.steps(2)
    if world.rank() == 2:
        if os.fork() == 0:
            # As a data loader's worker, it keeps every descriptor, but for the test's own.
            for descriptor in Path("/proc/self/fd").iterdir():
                with contextlib.suppress(OSError):
                    if not os.readlink(descriptor).startswith("/memfd"):
                        os.close(int(descriptor.name))
            time.sleep(10)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    began = time.monotonic()
    with pytest.raises(bucketred.PeerLost, match="Rank 2 has died"):
        train(twins.model)
    assert time.monotonic() - began < 9, "It has waited for the worker"


@on_ranks(3, exact=True)
def test_a_rank_that_comes_after_the_timeout_is_named_and_gets_no_result():
    twins = chain(process_group=dist.new_group(timeout=timedelta(seconds=3)))
    train(twins.model)
    if world.rank() == 1:
        world.gather(None)
    with pytest.raises(bucketred.PeerLost, match="Rank 1 did not reach this round"):
        train(twins.model)
    if world.rank() != 1:
        world.gather(None)
    assert all(parameter.grad is None for parameter in twins.model.parameters())


# Whole processes, in namespaces of their own.

SCRIPT = """
import os, signal, sys
import torch
import torch.distributed as dist
import bucketred

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
model = bucketred.DDP(torch.nn.Linear(5000, 5000, bias=False))
for _ in range(2):
    model.zero_grad()
    model(torch.full((1, 5000), 1.0 + 2 * rank)).sum().backward()
is_right = bool((model.module.weight.grad == 2).all())
print(is_right, model.stats()["shared_memory"], os.listdir("/dev/shm"), os.listdir(), flush=True)
dist.barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_it_needs_no_dev_shm_and_leaves_no_file_when_killed(tmp_path):
    """Each rank has a /dev/shm of its own, of Docker's 64 MB. Its bucket has 100 MB."""
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    contained = ["unshare", "--map-root-user", "--mount", "--ipc", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    folder = tmp_path / "empty"
    folder.mkdir()
    ranks = [
        subprocess.Popen(
            [*contained, sys.executable, "-c", SCRIPT, str(rank), tmp_path / "store"],
            cwd=folder,
            env={**os.environ, "BUCKETRED_TRANSPORT": "auto", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=DEADLINE_SECONDS)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == ["True True [] []\n"] * 2
