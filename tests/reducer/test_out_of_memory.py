"""Whichever allocation of a step fails on one rank, the manual's loop goes on with the next."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import bucketred
import simulated_card
from support import world
from support.models import SMALL_BUCKETS, WIDTH, Chain, batch, loss_of, randn, reentrant
from support.oracle import assert_mean, assert_same_on_all_ranks, chain, exact, gradients
from support.sharded import assert_unchanged, weights_of

pytestmark = pytest.mark.ranks(2, least=2, transports=("card",))

ERRORS = (torch.OutOfMemoryError, bucketred.StepAborted)
RATE = 0.1


class Mixed(Chain):
    """It has a buffer, a weight that is not contiguous, and may have a sparse gradient."""

    def __init__(self, sparse=False):
        super().__init__(3)
        self.register_buffer("seen", torch.zeros(WIDTH, device=world.device()))
        self.turned = nn.Parameter(randn(WIDTH, 80).t())
        self.table = nn.Embedding(5, WIDTH, sparse=sparse).to(world.device())
        self.register_buffer("rows", torch.tensor([1, 3], device=world.device()))

    def forward(self, x, route):
        x = x + self.turned.mean(0) + self.table(self.rows).sum(0)
        return super().forward(x, route)


def unruly_route(n):
    """Rank 0 has a late gradient, and the last rank lacks one."""
    return [0, 1] if world.is_last() else [reentrant(2), 0, 1, 2][n % 2 :]


def each_allocation():
    """Yields n with the last rank's n-th allocation from now set to fail, until none is left."""
    for n in itertools.count(1):
        simulated_card.fail_allocation(n * world.is_last())
        yield n
        if world.gather(simulated_card.fail_allocation(0) > 0)[-1]:
            assert n > 10
            return


def spare_the_rest():
    """Keeps the test's own allocations from failing, and `each_allocation` from seeing that."""
    left = simulated_card.fail_allocation(0)
    simulated_card.fail_allocation(1 << 40 if left > 0 else 0)


def python_hook(state, bucket):
    """It allocates nothing: a failure inside a hook is the hook's own."""
    return default_hooks.allreduce_hook(state, bucket)


OPTIONS = {"min_ranks": {"min_ranks": 1}, "find_nonfinite": {"find_nonfinite": True}}


@pytest.mark.parametrize(
    "kind", ["plain", "cast", "sparse", "comm hook", "new parameter", *OPTIONS]
)
def test_a_round_is_void_on_all_ranks_and_the_next_is_right(kind):
    module = Mixed(sparse=kind == "sparse")
    options = OPTIONS.get(kind, {})
    if kind == "cast":
        module, options = module.bfloat16(), {"reduce_dtype": torch.float32}
    model = bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, **options)
    if kind == "comm hook":
        model.register_comm_hook(None, python_hook)
    torch.manual_seed(world.rank())
    x = batch(module.turned.dtype)

    def prepare():
        model.zero_grad()
        x.grad = None
        module.seen += 1 + world.rank()
        if kind == "new parameter":
            module.turned = nn.Parameter(randn(80, WIDTH))

    prepare()
    for n in each_allocation():
        has_failed = False
        try:
            loss_of(model(x, unruly_route(1))).backward()
        except ERRORS:
            model.abort_step()
            has_failed = True
        spare_the_rest()
        assert len(set(world.gather(has_failed))) == 1, n
        assert not has_failed or all(each is None for each in gradients(module).values())

        model.zero_grad()
        plain = copy.deepcopy(module)
        for each in (plain, model):
            loss_of(each(x, unruly_route(n))).backward()
        assert_mean(gradients(module), gradients(plain))
        assert_same_on_all_ranks(module.state_dict())
        prepare()


@pytest.mark.parametrize("stage", [1, 2, 3], ids="stage{}".format)
@pytest.mark.parametrize("is_first", [False, True], ids=["a later step", "the first step"])
def test_a_sharded_step_changes_no_weight_and_the_next_is_right(is_first, stage):
    def wrap():
        module = Mixed()
        optimizer = torch.optim.SGD(module.parameters(), lr=RATE)
        return bucketred.shard(module, optimizer, stage, bucket_cap_mb=SMALL_BUCKETS)

    def step():
        loss_of(model(x, route)).backward()
        optimizer.clip_grad_norm_(1e9)
        optimizer.step()

    model, optimizer = wrap()
    plain, route = Mixed(), [0, 1] if world.is_last() else [2, 0, 1]
    torch.manual_seed(world.rank())
    x = batch().detach()
    before = weights_of(model.module)
    causes = set()
    for _ in each_allocation():
        cause = None
        try:
            step()
        except (*ERRORS, bucketred.Error) as error:
            model.abort_step()
            cause = str(error).partition(" on ")[0]
            assert isinstance(error, ERRORS) or cause == "The optimizer raised"
        spare_the_rest()
        causes.update(said := world.gather(cause))
        assert all(said) or not any(said)
        assert_same_on_all_ranks(weights_of(model.module))
        if cause and "The optimizer raised" not in said:  # That one says that some have changed.
            assert_unchanged(model.module, before)

        optimizer.zero_grad()
        before = weights_of(model.module)
        plain.load_state_dict(before, strict=False)
        plain.zero_grad()
        loss_of(plain(x, route)).backward()
        step()
        optimizer.zero_grad()
        by_rank = world.gather({name: exact(each) for name, each in gradients(plain).items()})
        for name, weight in weights_of(model.module).items():
            mean = sum(each[name] for each in by_rank if each[name] is not None) / world.size()
            assert abs(exact(weight) - exact(before[name]) + RATE * mean).max() < 1e-6, name
        if is_first:
            model, optimizer = wrap()
        before = weights_of(model.module)
    assert "bucketred ran out of memory" in causes


def test_a_wrapper_with_no_room_for_rank_0s_weights_leaves_the_first_one_working():
    twins, second, third = chain(), Chain(), Chain()
    twins.steps(2)
    simulated_card.counts()
    bucketred.DDP(second)
    simulated_card.fail_allocation(simulated_card.counts()["allocations"] * world.is_last())
    with pytest.raises(bucketred.StepAborted, match="out of memory on rank 1 .* wrap the module"):
        bucketred.DDP(third)
    twins.steps(2)
