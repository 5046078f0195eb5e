"""Each NCCL communicator is ended once, however a script or its `member_group` ends."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import bucketred
from bucketred import _compat
from support import commands, world
from support.losses import die
from support.models import Chain, ranked
from support.oracle import chain

SCRIPT = """
import gc, os, sys, time
import torch, torch.distributed as dist
import bucketred

def start(name):
    store = dist.FileStore(f"{sys.argv[1]}/{name}", 2)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    return [bucketred.DDP(torch.nn.Linear(4, 4).cuda(), min_ranks=k) for k in (None, 1)]

def step():
    for model in models:
        model.zero_grad()
        model(torch.full((1, 4), float(rank), device="cuda")).sum().backward()
        assert model.module.weight.grad.eq(0.5).all()
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total, group=models[1].member_group)
    assert total.item() == 2

children = []
for rank in range(2):  # They share the imports, and end as whole processes do.
    if (child := os.fork()) == 0:
        break
    children.append(child)
else:
    sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
torch.cuda.set_device(rank)
models = start("first")
step()
"""

ENDINGS = {
    "return": "",
    "destroy": "dist.destroy_process_group()",
    # The other's regrouper then aborts, half a second after this rank has gone.
    "destroy, and one stays": "dist.destroy_process_group(); time.sleep(2 * rank)",
    "destroy, then delete": "dist.destroy_process_group(); del models; gc.collect()",
    "destroy the members": "dist.destroy_process_group(models[1].member_group); step()",
    "start again": (
        "dist.destroy_process_group(); old, models = models, start('second'); step()\n"
        "del old; gc.collect(); step(); dist.destroy_process_group()"
    ),
    "fork": "child = os.fork() or sys.exit(); assert os.waitpid(child, 0)[1] == 0; step()",
    "aborts block": "sys.modules['_simulated_card'].hold_aborts(True)",
}


@pytest.mark.card
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_script_ends_cleanly(ending, tmp_path):
    """The card fails a process that has used a communicator after its end."""
    script = f"{SCRIPT}{ENDINGS[ending]}\nprint('done')"
    done = commands.python_on_card("-c", script, tmp_path, deadline=120)
    assert (done.returncode, done.stdout.count("done")) == (0, 2), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.ranks(2, transports=("c10d", "card"))
@pytest.mark.parametrize("end", ["destroy", "abort"])
def test_a_member_group_that_one_rank_has_ended_is_there_again_after_the_next_round(end):
    twins = chain(min_ranks=2)
    twins.step()
    if world.is_last():
        group = twins.model.member_group
        dist.destroy_process_group(group) if end == "destroy" else group.abort()
    twins.steps(2)
    total = ranked()
    dist.all_reduce(total, group=twins.model.member_group)
    assert total.tolist() == [sum(range(world.size()))] * 3
    assert twins.model.stats()["generation"] == (end == "abort")


def collective(name, group):
    """A call for two ranks, the tensor that it writes, and what rank 1 must then hold there."""
    mine, pair = ranked(2) + 1, torch.zeros(4, device=world.device())
    halves, (scatter_flat, gather_flat) = list(pair.split(2)), _compat.flat_collectives()
    both, is_root = torch.cat([mine, mine]), world.rank() == 1
    return {
        "all_reduce": (lambda: dist.all_reduce(mine, group=group), mine, [3, 3]),
        "broadcast": (lambda: dist.broadcast(mine, 0, group), mine, [1, 1]),
        "reduce": (lambda: dist.reduce(mine, 1, group=group), mine, [3, 3]),
        "all_gather": (lambda: dist.all_gather(halves, mine, group), pair, [1, 1, 2, 2]),
        "flat gather": (lambda: gather_flat(pair, mine, group), pair, [1, 1, 2, 2]),
        "flat scatter": (lambda: scatter_flat(mine, both, group=group), mine, [3, 3]),
        "gather": (
            lambda: dist.gather(mine, halves if is_root else None, 1, group),
            pair,
            [1, 1, 2, 2],
        ),
        "scatter": (
            lambda: dist.scatter(mine, None if is_root else halves, 0, group),
            mine,
            [0, 0],
        ),
        "all_to_all": (lambda: dist.all_to_all_single(pair, both, group=group), pair, [1, 1, 2, 2]),
        "barrier": (lambda: dist.barrier(group), mine, [2, 2]),
    }[name]


COLLECTIVES = [
    *("all_reduce", "broadcast", "reduce", "all_gather", "flat gather", "flat scatter"),
    *("gather", "scatter", "all_to_all", "barrier"),
]


@pytest.mark.ranks(2, exact=True, transports=("c10d",))
def test_the_member_group_launches_on_a_plain_group_for_which_torch_releases_the_gil():
    class Probe(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                launchers.append(type(dist.ProcessGroup.unbox(args[1])))
            return operation(*args, **(kwargs or {}))

    model, launchers, total = bucketred.DDP(Chain(), min_ranks=1), [], ranked()
    with Probe():
        dist.all_reduce(total, group=model.member_group)
    assert launchers == [dist.ProcessGroup] and total.tolist() == [1] * 3


@pytest.mark.ranks(2, exact=True, transports=("c10d", "card"))
def test_the_member_group_takes_a_batch_of_sends_and_receives():
    model = bucketred.DDP(Chain(), min_ranks=1)
    other, group, received = 1 - world.rank(), model.member_group, ranked()
    batch = [dist.P2POp(dist.isend, ranked(), other, group)]
    batch.append(dist.P2POp(dist.irecv, received, other, group))
    for _ in range(2):
        received.fill_(-1)
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert received.tolist() == [other] * 3


@pytest.mark.ranks(2, exact=True, transports=("c10d", "card"))
def test_the_member_group_serves_every_collective():
    model = bucketred.DDP(Chain(), min_ranks=1)
    for name in COLLECTIVES:
        call, result, expected = collective(name, model.member_group)
        call()
        assert world.rank() == 0 or result.tolist() == expected, name


@pytest.mark.ranks(2, exact=True, device="cuda", backend="nccl", dying=(0,))
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_on_the_member_group_raises_at_a_loss(name):
    model = bucketred.DDP(Chain(), min_ranks=1)
    call, _, _ = collective(name, model.member_group)
    call()  # NCCL connects.
    world.gather(None)
    if world.rank() == 0:
        die()
    with pytest.raises(RuntimeError):
        call()
