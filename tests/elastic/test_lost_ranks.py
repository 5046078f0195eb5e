"""With `min_ranks`, the survivors finish the same backward, and go on."""

import contextlib
import copy
import ctypes
import gc
import os
import pickle
import shutil
import signal
import tempfile
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bucketred
from bucketred._checkpoint import folder as checkpoint_folder
from bucketred._elastic.membership import ElasticMembership
from support import faults, world
from support.losses import die, meet_without, pids
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Bag,
    Boom,
    Chain,
    batch,
    bomb,
    in_backward,
    linear,
    loss_of,
    randn,
    ranked,
    reentrant,
    train,
)
from support.oracle import Twins, assert_mean, assert_same_on_all_ranks, gradients, run_together

pytestmark = pytest.mark.also_on_card

BOTH = ("auto", "c10d")


class Survivors(Twins):
    """The mean is checked over the ranks that the wrapper says are in."""

    def __init__(self, module=None, min_ranks=1, **options):
        module = module or Chain()
        super().__init__(module, bucket_cap_mb=SMALL_BUCKETS, min_ranks=min_ranks, **options)

    def check(self):
        self._group = self.model.member_group
        super().check()


def strike(moment, number=signal.SIGKILL):
    """A step of a `Chain`, in which this rank sends itself the signal."""

    def program(model):
        if isinstance(model, bucketred.DDP):
            faults.arm(moment, number)
        faults.reach("forward")
        train(model, [0, in_backward(lambda: faults.reach("bucket")), 1, 2, 3])

    return program


def lose(victims, twins, moment="bucket", program=train, **options):
    world.gather(None)
    return twins.step(strike(moment) if world.rank() in victims else program, **options)


@pytest.mark.ranks(2, 3, least=2, transports=BOTH, dying=(0,))
@pytest.mark.parametrize("moment", ["forward", "bucket"])
def test_the_survivors_finish_the_backward_in_which_rank_0_dies(moment):
    twins, changes = Survivors(), []
    twins.model.register_ranks_callback(lambda *change: changes.append(change))
    twins.steps(3)
    counted = lose([0], twins, moment)
    assert twins.model.ranks == list(range(1, world.size()))
    assert (counted["rounds"], counted["aborted_rounds"], counted["generation"]) == (1, 0, 1)
    assert twins.steps(3)["late_gradients"] == 0
    assert changes == [([0], [])]


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(1,))
def test_a_round_that_has_committed_on_the_dead_rank_is_the_mean_over_all():
    twins = Survivors()
    twins.steps(2)
    twins.zero_grad()
    twins.run(lambda model: isinstance(model, bucketred.DDP) or train(model))
    locals_ = world.gather({n: g.cpu() for n, g in gradients(twins.plain.module).items()})
    if world.rank() == 1:
        faults.arm("commit", signal.SIGKILL)
    torch.manual_seed(3000 + world.rank())
    train(twins.model)
    assert twins.model.ranks == [0, 1, 2]
    for name, gradient in gradients(twins.module).items():
        torch.testing.assert_close(gradient.cpu(), sum(each[name] for each in locals_) / 3)
    twins.step()
    assert twins.model.ranks == [0, 2]


def lose_after_the_means_are_in():
    """In the next round, once all ranks have finished, rank 2 dies and rank 1 takes its result for
    lost. Only rank 0 holds the round, so it is undone as late as it can be."""
    hold = ElasticMembership.hold

    def instead(self):
        ElasticMembership.hold = hold
        if world.rank() == 0:
            hold(self)
        meet_without()
        if world.rank() == 2:
            die()
        if world.rank() == 1:
            raise bucketred.PeerLost("Its result has not arrived.")

    ElasticMembership.hold = instead


class Motley(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain, self.idle, self.own = Chain(), linear(), linear()
        self.table = nn.Embedding(9, WIDTH, sparse=True)
        self.narrow, self.complex = linear(dtype=torch.float16), linear(dtype=torch.complex64)
        self.turned = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, passes):
        x = self.norm(x @ self.turned) + self.table(torch.randint(9, (4,), device=x.device))
        x = self.chain(x, [0, *[reentrant(1)] * passes, 2, 3, *[reentrant(3)] * (passes > 2)])
        x = self.own(x) if world.rank() == 2 else x
        return x + self.narrow(x.half()) + self.complex(x.cfloat()).abs()


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(2,))
@pytest.mark.parametrize("start", ["none", "accumulated", "flat_buffer", "new_parameter"])
def test_a_round_is_undone_whatever_kind_its_gradients_are(start):
    twins = Survivors(Motley())
    twins.steps(3, lambda model: train(model, 1))
    twins.zero_grad()
    if start == "accumulated":
        with twins.model.no_sync():
            twins.run(lambda model: train(model, 1))
    elif start == "flat_buffer":
        flat = torch.zeros(2, WIDTH, WIDTH, device=world.device())
        twins.module.chain.layers[0].weight.grad = flat[1]
    elif start == "new_parameter":
        twins.change(lambda module: module.chain.layers.__setitem__(2, linear()))
    held = {name: g for name, g in gradients(twins.module).items() if g is not None}
    lose_after_the_means_are_in()
    twins.run(lambda model: train(model, 3 + world.rank()))
    assert twins.model.ranks == [0, 1]
    twins.check()
    assert twins.module.own.weight.grad is None
    assert all(twins.module.get_parameter(n).grad is g for n, g in held.items() if not g.is_sparse)
    if start == "flat_buffer":
        assert torch.equal(flat[1], twins.module.chain.layers[0].weight.grad) and flat[1].any()
    assert_same_on_all_ranks(twins.module.state_dict(), twins.model.member_group)
    twins.steps(2, lambda model: train(model, 1))


@pytest.mark.ranks(5, exact=True, transports=BOTH, dying=(0, 2, 3))
def test_two_ranks_die_at_once_and_a_third_during_the_regroup():
    twins = Survivors(min_ranks=2)
    twins.steps(2)
    if world.rank() == 3:
        faults.arm("connected_in_part", signal.SIGKILL)
    lose([0, 2], twins)
    assert twins.model.ranks == [1, 4]
    twins.step()


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(1,))
def test_a_frozen_rank_is_evicted_and_cannot_touch_the_others_when_it_wakes():
    twins, sleeper = Survivors(peer_timeout=1), pids()[1]
    twins.steps(3)
    if world.rank() == 1:
        with pytest.raises(bucketred.PeerLost, match="gone on without.*rank 1 was frozen"):
            twins.step(strike("bucket", signal.SIGSTOP))
        with pytest.raises(bucketred.PeerLost):
            train(twins.model)
        meet_without()
        die()
    twins.step()
    assert twins.model.ranks == [0, 2]
    meet_without(1)
    os.kill(sleeper, signal.SIGCONT)
    before = {name: each.clone() for name, each in gradients(twins.module).items()}
    meet_without()
    assert all(torch.equal(before[name], each) for name, each in gradients(twins.module).items())
    twins.steps(2)


@pytest.mark.ranks(3, least=2, transports=BOTH)
def test_a_slow_rank_stays_in_even_if_it_holds_the_gil():
    twins = Survivors(peer_timeout=1)
    twins.step()
    if world.is_last():
        ctypes.PyDLL(None).usleep(2_000_000)
    twins.step()
    assert twins.model.ranks == list(range(world.size()))
    assert twins.model.stats()["generation"] == 0


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(2,))
def test_too_few_ranks_raise_and_can_still_save():
    twins = Survivors(min_ranks=3)
    optimizer = torch.optim.Adam(twins.module.parameters())
    twins.step()
    optimizer.step()
    folder = world.gather(tempfile.mkdtemp(prefix="bucketred-") if world.rank() == 0 else None)[0]
    before = copy.deepcopy((twins.module.state_dict(), optimizer.state_dict()["state"]))
    message = "Rank 2 has died.*leaves ranks 0-1, and min_ranks is 3"
    with pytest.raises(bucketred.PeerLost, match=message):
        lose([2], twins)
    for again in (twins.step, twins.model.reduce):
        with pytest.raises(bucketred.PeerLost, match=message):
            again()
    assert twins.model.ranks == [0, 1]

    bucketred.save(folder, twins.model, optimizer)
    nn.init.zeros_(twins.module.layers[0].weight)
    optimizer.state.clear()
    bucketred.load(folder, twins.model, optimizer)
    after = twins.module.state_dict(), optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    if world.rank() == 0:
        shutil.rmtree(folder)


@pytest.mark.ranks(3, exact=True, transports=("auto",), dying=(0,))
def test_a_save_that_loses_its_first_rank_is_done_again_by_the_rest():
    twins = Survivors()
    folder = world.gather(tempfile.mkdtemp(prefix="bucketred-") if world.rank() == 0 else None)[0]
    if world.rank() == 0:
        checkpoint_folder.commit = lambda *_: die()
    bucketred.save(folder, twins.model, extra=world.rank())
    assert twins.model.ranks == [1, 2]
    assert bucketred.load(folder, twins.model) == world.rank()
    twins.step()
    if world.rank() == 1:
        shutil.rmtree(folder)


@pytest.mark.ranks(4, exact=True, transports=("auto",), dying=(0,))
def test_errors_keep_their_meaning_and_the_original_ranks_through_a_loss():
    twins = Survivors()
    twins.steps(2)
    explodes = world.rank() == 3
    with pytest.raises(Boom if explodes else bucketred.StepAborted, match="boom|raised on rank 3"):
        lose(
            [0],
            twins,
            program=lambda model: train(
                model, [0, *[bomb] * (explodes and model is twins.model), 1]
            ),
        )
    assert all(each is None for each in gradients(twins.module).values())
    twins.step()
    if world.rank() == 2:
        twins.module.double()
    with pytest.raises(
        bucketred.MismatchError, match="float32 on ranks 1, 3 and float64 on rank 2"
    ):
        train(twins.model)
    twins.module.float()
    twins.step()


@pytest.mark.ranks(3, exact=True, transports=("auto",), dying=(2,))
def test_a_step_stays_void_if_the_rank_that_voided_it_then_dies():
    twins = Survivors()
    twins.steps(2)
    lose_after_the_means_are_in()
    with pytest.raises(bucketred.StepAborted, match="had been voided"):
        twins.model.abort_step() if world.rank() == 2 else train(twins.model)
    twins.step()


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(1,))
def test_wrappers_go_on_together_and_new_ones_and_copies_join_them():
    first, second, dropped = Survivors(), Survivors(), Survivors()

    def through_both(one, other):
        stops = [in_backward(die)] * (world.rank() == 1 and one is first.model)
        loss_of(other(one(batch(), [0, *stops, 1]))).backward()

    if world.rank() == 0:
        del dropped
    run_together([first, second], through_both)
    first.check(), second.check()
    assert first.model.ranks == second.model.ranks == [0, 2]
    third = Survivors()
    third.step()
    twin, plain = copy.deepcopy(first.model), copy.deepcopy(first.module)
    for each in (twin, plain):
        torch.manual_seed(world.rank())
        train(each)
    assert_mean(gradients(twin.module), gradients(plain), twin.member_group)


@pytest.mark.ranks(3, exact=True, transports=("c10d",), dying=(0,))
def test_the_members_group_takes_a_new_wrapper_after_one_on_it_has_lost_a_rank():
    twins = Survivors()
    group = twins.model.member_group
    second = Survivors(process_group=group)
    lose([0], twins)
    second.step()
    del second
    gc.collect()
    Survivors(process_group=group).step()


@pytest.mark.ranks(4, exact=True, transports=("c10d",), dying=(0,))
def test_the_members_group_serves_the_users_collectives_and_raises_at_a_loss():
    twins = Survivors()
    model, value = twins.model, torch.tensor([float(world.rank())], device=world.device())
    group = model.member_group
    assert dist.get_process_group_ranks(group) == [0, 1, 2, 3]
    world.gather(None)
    if world.rank() == 0:
        die()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.zeros(1, device=world.device()), group=model.member_group)
    meet_without(0)  # So none was released by another's next round.
    twins.step()
    assert dist.get_process_group_ranks(group) == [1, 2, 3]  # It was kept from before the loss.
    assert (dist.get_rank(group), dist.get_world_size(group)) == (world.rank() - 1, 3)
    assert group.rank() == world.rank() - 1 and model.member_group is group
    dist.all_reduce(value, group=group)
    assert value.item() == 6
    dist.broadcast(value.fill_(world.rank()), src=2, group=group)
    assert value.item() == 2
    ranks = [None] * 3
    dist.all_gather_object(ranks, world.rank(), group)
    assert ranks == [1, 2, 3]
    dist.barrier(group)


@pytest.mark.ranks(3, exact=True, transports=("c10d",), dying=(0,))
@pytest.mark.parametrize("wrap", [bucketred.DDP, nn.parallel.DistributedDataParallel])
def test_a_new_wrapper_on_the_member_group_averages_over_the_ranks_that_are_left(wrap):
    twins = Survivors()
    group = twins.model.member_group
    earlier = wrap(Chain(), process_group=group)
    lose([0], twins)
    model = wrap(Chain(), process_group=group)
    plain = copy.deepcopy(model.module)
    for each in (model, plain):
        torch.manual_seed(world.rank())
        train(each)
    assert_mean(gradients(model.module), gradients(plain), group)
    del earlier


@pytest.mark.ranks(4, exact=True, backend="gloo", transports=("auto",), dying=(3,))
def test_a_subgroup_goes_on_under_global_ranks():
    group = dist.new_group([1, 2, 3])
    if world.rank() > 0:
        twins = Survivors(process_group=group)
        twins.step(strike("bucket") if world.rank() == 3 else train)
        assert twins.model.ranks == [1, 2]


@pytest.mark.ranks(3, transports=BOTH)
def test_a_healthy_group_has_the_whole_contract():
    twins = Survivors(Motley(), gradient_as_bucket_view=True)
    for step in twins.model.steps(12):
        twins.step(lambda model, step=step: train(model, (step + world.rank()) % 4), step % 3 > 0)
    assert twins.model.stats()["rounds"] == 12
    twins.model.register_comm_hook(None, default_hooks.allreduce_hook)
    twins.step(lambda model: train(model, 1))
    loaded = pickle.loads(pickle.dumps(twins.model))
    train(loaded, 1)
    assert loaded.member_group is twins.model.member_group


@pytest.mark.ranks(2, least=2)
def test_a_rank_that_skips_its_round_in_a_loop_over_steps_is_told_so():
    twins = Survivors()
    with pytest.raises(bucketred.MismatchError, match=r"steps\(\) has gone on.*model.reduce"):
        for _ in twins.model.steps(2):
            world.is_last() or train(twins.model)
    twins.step()


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_ranks": 0}, "min_ranks is 0. Give a whole number from 1 to"),
        ({"min_ranks": 99}, "min_ranks is 99"),
        ({"min_ranks": 1.0}, "min_ranks is 1.0"),
        ({"min_ranks": True}, "min_ranks is True"),
        ({"min_ranks": 1, "peer_timeout": 0}, "peer_timeout is 0. Give a number of seconds"),
        ({"min_ranks": 1, "peer_timeout": float("nan")}, "peer_timeout is nan"),
        ({"min_ranks": 1, "peer_timeout": "5"}, "peer_timeout is '5'"),
        ({"min_ranks": 2}, "min_ranks is 1 on rank.* and 2 on rank"),
        ({"min_ranks": None}, "min_ranks is 1 on rank.* and None on rank"),
        ({"min_ranks": 1, "peer_timeout": 5}, "peer_timeout is 30.0 on rank.* and 5.0 on rank"),
    ],
)
def test_a_bad_argument_on_one_rank_is_an_error_on_all(options, message):
    with pytest.raises((ValueError, bucketred.Error), match=message):
        bucketred.DDP(Chain(), **options if world.is_last() else {"min_ranks": 1})
    Survivors().step()


@pytest.mark.ranks(2)
def test_what_cannot_outlive_a_rank_is_refused():
    module = Chain()
    with pytest.raises(
        bucketred.Error, match="bucketred.shard, because a lost rank takes its shard"
    ):
        bucketred.shard(module, torch.optim.SGD(module.parameters(), 0.1), min_ranks=1)
    model = bucketred.DDP(module, min_ranks=1)
    with pytest.raises(bucketred.Error, match="does not work with this comm hook"):
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    with pytest.raises(bucketred.Error, match="join.*model.reduce"):
        model.join()
    inner = Chain()
    fully_shard(inner.layers[0], mesh=init_device_mesh(world.device().type, (world.size(),)))
    with pytest.raises(bucketred.Error, match="sharded parameters such as layers.0"):
        bucketred.DDP(inner, min_ranks=1)
    normed = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.SyncBatchNorm(2))
    with pytest.raises(bucketred.Error, match="does not work with the SyncBatchNorm 1, because"):
        bucketred.DDP(normed, min_ranks=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stop": 2.5}, "stop is 2.5"),
        ({"loader": [1]}, "loader is a list"),
        ({"mine": {"f": print}}, r"mine\['f'\] is a builtin_function_or_method, which cannot be"),
    ],
)
def test_steps_refuses_at_once_what_a_replacement_could_not_be_given(arguments, message):
    twins = Survivors()
    with pytest.raises((TypeError, bucketred.Error), match=message):
        twins.model.steps(**arguments if world.is_last() else {})
    twins.step()


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(2,))
def test_a_round_that_all_survivors_hold_stands_without_its_vote_even_if_they_are_too_few():
    """So a rank may end as soon as it has finished the job's last round."""
    model, hold = Survivors(min_ranks=3).model, ElasticMembership.hold

    def instead(self):
        hold(self)
        meet_without()
        if world.rank() == 2:
            die()

    ElasticMembership.hold = instead
    model(None, [lambda chain, _: chain.layers[0].bias.sum() * world.rank()]).backward()
    assert model.ranks == [0, 1, 2] and model.module.layers[0].bias.grad.tolist() == [1] * WIDTH
    with pytest.raises(bucketred.PeerLost, match="min_ranks is 3"):
        train(model)


@pytest.mark.ranks(3, exact=True, transports=("auto",), dying=(2,))
@pytest.mark.parametrize("shared", ["parameter", "gradient"])
def test_what_two_hold_in_common_is_undone_for_both(shared):
    one, other = Bag(a=torch.zeros(3), b=torch.zeros(3)), Bag(c=torch.zeros(3))
    if shared == "parameter":
        other.a = one.a
    models = [bucketred.DDP(each.to(world.device()), min_ranks=1) for each in (one, other)]
    for is_fatal in (False, True):
        one.zero_grad()
        if is_fatal:
            lose_after_the_means_are_in()
        if shared == "gradient":
            one.a.grad = one.b.grad = ranked()
            models[0].reduce()
        else:
            loss = models[0](lambda bag: (bag.a + bag.b) @ ranked())
            (loss + models[1](lambda bag: bag.c.sum())).backward()
    assert one.a.grad.tolist() == one.b.grad.tolist() == [0.5] * 3


@pytest.mark.ranks(3, exact=True, transports=BOTH, dying=(2,))
def test_large_buckets_with_gaps_are_summed_and_undone():
    sizes = [700_001, 1_500_003, 5, 600_000, 900_001]
    twins = Twins(Bag(**{f"p{i}": torch.zeros(n) for i, n in enumerate(sizes)}), min_ranks=1)

    def uses(*names):
        return lambda model: model(
            lambda bag: sum(getattr(bag, f"p{i}") @ randn(sizes[i]) for i in names)
        ).backward()

    twins.step(uses(0, 1, 2, 3, 4))
    twins.step(uses(*[[0, 2], [2, 4], [2, 3]][world.rank()]))
    lose_after_the_means_are_in()
    twins.zero_grad()
    twins.run(uses(*[[0, 2], [0, 4], [1]][world.rank()]))
    assert_mean(gradients(twins.module), gradients(twins.plain.module), twins.model.member_group)


@pytest.mark.ranks(2, least=2, device="cpu")
def test_ctrl_c_while_a_rank_waits_in_its_round_does_not_cost_it_its_place():
    twins, (first, *_) = Survivors(), pids()
    twins.step()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if world.rank() == 0:
        with pytest.raises(KeyboardInterrupt):
            train(twins.model, [in_backward(meet_without), 0])
            time.sleep(60)
    else:
        meet_without()
        time.sleep(0.3)
        world.is_last() and os.kill(first, signal.SIGINT)
        with contextlib.suppress(bucketred.StepAborted):  # If it has cut that backward short.
            train(twins.model)
    twins.step()
    assert twins.model.ranks == list(range(world.size()))


@pytest.mark.ranks(2, exact=True, transports=("auto",), dying=(1,))
def test_wrapping_anew_after_a_loss_says_what_it_needs():
    twins = Survivors()
    twin = copy.deepcopy(twins.model)
    lose([1], twins)
    assert twin.ranks == [0]
    del twins
    gc.collect()
    with pytest.raises(bucketred.Error, match="Keep the old wrapper until the new one is made"):
        Survivors()


@pytest.mark.ranks(3, exact=True, device="cuda", transports=("c10d",), dying=(0,))
def test_buckets_still_overlap_after_a_loss():
    twins = Survivors()
    twins.steps(3)
    dist.all_reduce(torch.zeros(1, device=world.device()), group=twins.model.member_group)
    lose([0], twins)
    assert twins.steps(5)["early_launches"] > 0


@pytest.mark.ranks(2, exact=True)
def test_a_loop_of_steps_does_not_keep_a_deleted_wrappers_module_alive():
    model, other = (bucketred.DDP(Chain(), min_ranks=1) for _ in range(2))
    module, loop = weakref.ref(other.module), model.steps(2)
    assert next(loop) == 0
    del other
    train(model)
    gc.collect()
    assert module() is None and list(loop) == [1]
