"""A replacement joins between two steps, and the store's part in it all."""

import collections
import contextlib
import os
import pickle
import signal
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketred
from bucketred._elastic import directory
from bucketred._elastic.transfer import search
from support import crew as ranks
from support import faults, trainee
from support.crew import Crew


def has_trained(hand, among):
    return lambda: list(among) in hand.reported("ranks")[-1:]


def lose(crew, rank):
    crew.wait("training", has_trained(crew.hands[rank], range(crew.size)))
    crew.hands[rank].signal(signal.SIGKILL)
    others = [other for other in range(crew.size) if other != rank]
    crew.wait("the others", has_trained(crew.hands[others[0]], others))


def resources():
    with open("/proc/self/maps") as maps:
        segments = {line.split()[4] for line in maps if "memfd:bucketred" in line}
    return [*(len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")), len(segments)]


def counts_resources(transport):
    model = bucketred.DDP(nn.Linear(1500, 1500), min_ranks=1, transport=transport)
    for _ in model.steps():
        model.zero_grad()
        model(torch.ones(1500)).sum().backward()
        ranks.report(ranks=model.ranks, resources=resources())


@pytest.mark.parametrize("transport", ["shm", "c10d"])
def test_regroups_leave_no_thread_descriptor_segment_or_key(transport):
    def after_cycles(count):
        for _ in range(count):
            lose(crew, 2)
            crew.wait("the replacement", has_trained(crew.replace(2), range(3)))
        seen = len(crew.hands[0].reports)
        crew.wait("a few steps", lambda: len(crew.hands[0].reports) > seen + 3)
        return now()

    def now():
        return [*crew.hands[0].reported("resources")[-1], crew.store.num_keys()]

    with Crew(counts_resources, 3, transport=transport) as crew:
        before = after_cycles(1)
        after_cycles(4)
        crew.wait(f"no more than {before}", lambda: all(map(int.__le__, now(), before)))


def sums_on_a_kept_group():
    model = bucketred.DDP(nn.Linear(2, 2), min_ranks=1)
    group = model.member_group
    if os.environ.get("BUCKETRED_REPLACEMENT"):
        with pytest.raises((bucketred.Error, ValueError), match="in no group now"):
            dist.all_reduce(torch.ones(1), group=group)
    for _ in model.steps():
        model(torch.ones(2)).sum().backward()
        total = torch.tensor([2 ** dist.get_rank()])
        with contextlib.suppress(RuntimeError):  # At the loss.
            dist.all_reduce(total, group=group)
            ranks.report(ranks=model.ranks, total=[total.item(), dist.get_world_size(group)])


def test_a_member_group_that_is_kept_follows_a_loss_and_a_replacement():
    with Crew(sums_on_a_kept_group, 3) as crew:
        lose(crew, 1)
        assert crew.hands[0].reported("total")[-1] == [5, 2]
        replacement = crew.replace(1)
        crew.wait("the replacement", has_trained(replacement, range(3)))
        assert replacement.reported("total")[-1] == [7, 3]


class Counts(nn.Linear):
    """It has state of each kind, and all of it differs between ranks at first."""

    def __init__(self, width):
        super().__init__(width, 4)
        self.lazy, self.norm, self.calls = nn.LazyLinear(4), nn.BatchNorm1d(4), 0
        self.register_buffer("fixed", torch.randn(4), persistent=False)
        self.register_buffer("grown", torch.zeros(0))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.lazy(super().forward(x))) * self.fixed

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def refuse(*_, **__):
    raise AssertionError("A pickle was loaded that could run code.")


def has_much_state(width=4, bucket_cap_mb=1, moment=None):
    pickle.loads = pickle.load = pickle.Unpickler = refuse
    torch.manual_seed(os.getpid())
    module, other = Counts(width), nn.Linear(2, 2)
    model = bucketred.DDP(module, min_ranks=1, bucket_cap_mb=bucket_cap_mb)
    second = bucketred.DDP(other, min_ranks=1)
    model.register_ranks_callback(lambda *change: ranks.report(change=change))
    optimizer = torch.optim.AdamW([*module.parameters(), *other.parameters()], lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, list(range(0, 9999, 7)), 0.99)
    progress = {"seen": 0, "by": collections.defaultdict(lambda: collections.defaultdict(int))}
    if moment:
        faults.arm(moment, signal.SIGKILL)
    for step in model.steps(start=10, optimizer=optimizer, scheduler=scheduler, progress=progress):
        if step == 11:
            module.bias.requires_grad_(False)
            module.grown = torch.ones(3)
        optimizer.zero_grad()
        (model(torch.randn(8, width)).square().sum() + second(torch.randn(2)).sum()).backward()
        optimizer.step()
        scheduler.step()
        progress["seen"] += len(model.ranks)
        progress["by"][step % 3][step // 4] += 1
        values = [*module.parameters(), *module.buffers(), *other.parameters()]
        facts = [[v.tolist() for v in values], module.calls, module.bias.requires_grad, progress]
        ranks.report(step=step, ranks=model.ranks, all=[step, facts, scheduler.get_last_lr()])
        time.sleep(0.005)


def assert_joins(crew, rank):
    new, old = crew.replace(rank), crew.hands[1]
    crew.wait("the replacement to train", lambda: len(new.reported("step")) > 8 or not new.is_alive)
    first = new.reported("step")[0]
    crew.wait("its peer", lambda: old.reported("step")[-1] > first + 8)
    assert first > 11 and new.reported("all")[:8] == old.reported("all")[first - 10 :][:8]
    assert new.reported("change") == [[[], [rank]]]


def test_a_replacement_for_rank_0_takes_all_state_from_a_peer_and_runs_no_pickled_code():
    with Crew(has_much_state, 3) as crew:
        crew.wait("some steps", lambda: len(crew.hands[0].reports) > 3)
        lose(crew, 0)
        assert_joins(crew, 0)
        assert crew.hands[2].reported("change") == [[[0], []], [[], [0]]]


def test_a_replacement_that_does_not_fit_or_dies_costs_the_others_nothing():
    with Crew(has_much_state, 3) as crew:
        crew.wait("some steps", lambda: len(crew.hands[0].reports) > 3)
        lose(crew, 2)
        assert (
            "MismatchError: weight is torch.float32 [4, 5] on cpu on this replacement and "
            "torch.float32 [4, 4] on cpu in the job"
        ) in crew.error(crew.replace(2, width=5))
        assert "bucket_cap_mb of wrapper 0 is [2.0]" in crew.error(crew.replace(2, bucket_cap_mb=2))
        doomed = crew.replace(2, moment="connecting")
        crew.wait("its death", lambda: not doomed.is_alive)
        assert_joins(crew, 2)
        steps = crew.hands[0].reported("step")
        assert steps == list(range(10, 10 + len(steps)))


def accumulates(is_local):
    """Each iteration is one of five batches, and adds 1 to the gradient."""
    model = bucketred.DDP(nn.Linear(1, 1), min_ranks=1)
    for step in model.steps():
        with model.no_sync() if is_local and step % 5 < 4 else contextlib.nullcontext():
            model(torch.ones(1)).sum().backward()
        if step % 5 == 4:
            ranks.report(ranks=model.ranks, total=model.module.bias.grad.item())
            model.zero_grad()
        time.sleep(0.005)


@pytest.mark.parametrize("is_local", [False, True])
def test_a_replacement_does_not_thin_out_accumulated_gradients(is_local):
    with Crew(accumulates, 2, is_local=is_local) as crew:
        for _ in range(3):
            lose(crew, 1)
            crew.wait("the replacement", has_trained(crew.replace(1), range(2)))
        assert {total for hand in crew.all for total in hand.reported("total")} == {5}


def skips_the_loop(action):
    model = bucketred.DDP(nn.Linear(2, 2), min_ranks=1 if action != "wrap" else None)
    if action == "save":
        bucketred.save("/proc/nowhere", model)
    model(torch.ones(2)).sum().backward()


def test_a_replacement_that_cannot_join_says_why():
    with Crew(trainee.train, 2, min_ranks=1, peer_timeout=1) as crew:
        crew.wait("training", has_trained(crew.hands[1], range(2)))
        original = crew.hands[1]
        twin = crew.replace(1)
        for action, message in [
            ("train", "so it cannot train. It gets them when its loop"),
            ("save", "so it cannot save a checkpoint"),
            ("wrap", "only a bucketred.DDP with min_ranks can take one in"),
        ]:
            assert message in crew.error(crew.replace(1, skips_the_loop, action=action))
        assert "Rank 1 is alive and in the job" in crew.error(twin)
        for hand in (original, crew.hands[0]):
            assert not hand.reported("change")
            hand.signal(signal.SIGKILL)
        assert "nobody to take weights from: the job has ended" in crew.error(crew.replace(1))


def hangs_on_rank_1():
    model = bucketred.DDP(nn.Linear(2, 2), min_ranks=1, peer_timeout=1)
    while dist.get_rank() == 1 and not ranks.next_order():
        time.sleep(0.01)
    model(torch.ones(2)).sum().backward()
    return model.ranks


def test_a_rank_that_is_alive_and_never_comes_is_lost_at_the_process_groups_timeout():
    with Crew(hangs_on_rank_1, 3, timeout=timedelta(seconds=4)) as crew:
        assert crew.result(crew.hands[0]) == crew.result(crew.hands[2]) == [0, 2]
        crew.hands[1].orders.send("go on")
        assert "rank 1 did not reach the round before the process" in crew.error(crew.hands[1])


def test_a_job_that_is_suspended_as_a_whole_loses_nobody():
    with Crew(trainee.train, 3, min_ranks=3, peer_timeout=1) as crew:
        crew.wait("training", has_trained(crew.hands[0], range(3)))
        for number, seconds in [(signal.SIGSTOP, 1.5), (signal.SIGCONT, 0)]:
            for hand in crew.hands.values():
                hand.signal(number)
            time.sleep(seconds)
        seen = len(crew.hands[0].reports)
        crew.wait("more steps", lambda: len(crew.hands[0].reports) > seen + 5 or not hand.is_alive)
        assert all(hand.is_alive for hand in crew.hands.values())


def test_without_its_store_a_job_goes_on_until_a_rank_is_lost_and_then_says_so():
    with Crew(trainee.train, 3, min_ranks=1) as crew:
        crew.wait("training", has_trained(crew.hands[0], range(3)))
        del crew.store
        seen = len(crew.hands[0].reports)
        crew.wait("more steps", lambda: len(crew.hands[0].reports) > seen + 5)
        crew.hands[2].signal(signal.SIGKILL)
        for rank in (0, 1):
            error = crew.error(crew.hands[rank])
            assert error.startswith("PeerLost") and "the store went with its host" in error


def test_the_store_is_not_blamed_for_this_ranks_own_sleep_or_a_swept_key(monkeypatch, tmp_path):
    clock = [100.0]
    monkeypatch.setattr(directory, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    ours = directory.Directory(dist.FileStore(str(tmp_path / "store")), "job")
    with ours._calling():
        for seconds, unanswered in [(1, 1), (60, 0), (1, 1), (1, 2)]:
            clock[0] += seconds
            assert ours.seconds_unanswered() == unanswered
    ours.put(key := f"{ours.prefix(1)}/0", b"\0\xff")
    assert ours.get(key) == b"\0\xff"
    ours.sweep(2)
    assert ours.get(key) is None and not ours.store.check([key])


def tells_nothing(has_scheduler=True):
    torch.manual_seed(os.getpid())
    module, probe = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer, own = torch.optim.AdamW(module.parameters()), torch.optim.Adam(probe.parameters())
    model = bucketred.DDP(module, min_ranks=1)
    if has_scheduler:
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 17)
    average = torch.optim.swa_utils.AveragedModel(module)
    for step in model.steps():
        (model(torch.randn(4)) + probe(torch.randn(4))).square().sum().backward()
        for each in (optimizer, own):
            each.step()
            each.zero_grad()
        scheduler.step()
        count = own.state[probe.bias]["step"].item()
        average.update_parameters(module)
        weights = [each.weight.tolist() for each in (module, average.module)]
        ranks.report(ranks=model.ranks, all=[step, weights], own=count)
        time.sleep(0.005)


def test_a_replacement_takes_the_optimizer_and_scheduler_that_steps_was_not_given():
    with Crew(tells_nothing, 2) as crew:
        lose(crew, 1)
        error = crew.error(crew.replace(1, has_scheduler=False))
        assert (
            "MismatchError: The job has the scheduler CosineAnnealingLR of the optimizer" in error
        )
        new, old = crew.replace(1), crew.hands[0]
        crew.wait("the replacement", lambda: len(new.reports) > 8 or not new.is_alive)
        first = new.reported("all")[0][0]
        crew.wait("its peer", lambda: len(old.reports) > first + 8)
        assert new.reported("all")[:8] == old.reported("all")[first:][:8]
        assert new.reported("own")[0] == 1


def cannot_search():
    model = bucketred.DDP(nn.Linear(4, 4), min_ranks=1)
    for _ in model.steps():
        search._live_objects = refuse
        model(torch.randn(4)).sum().backward()
        ranks.report(ranks=model.ranks)
        time.sleep(0.005)


def test_a_member_that_cannot_find_its_state_trains_on_and_the_replacement_says_why():
    with Crew(cannot_search, 2) as crew:
        lose(crew, 1)
        assert "The job could not give this replacement its state" in crew.error(crew.replace(1))
        count = len(crew.hands[0].reports)
        crew.wait("more steps", lambda: len(crew.hands[0].reports) > count + 3)
