"""A rank that waits too long logs who has not come, and ranks that drift apart are told so."""

import gc
import itertools
import os
import signal
import socket
import struct
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketred
from bucketred import _C
from bucketred._comm.membership import MembershipRule
from bucketred._monitor.peer_monitor import StallInspector
from bucketred._reducer.group import ReducerGroup
from support import commands, world
from support.losses import meet_without, pids
from support.models import SMALL_BUCKETS, Chain, batch, in_backward, loss_of, train
from support.oracle import chain
from support.stalls import PATIENCE, Gate, Job, Log, meanwhile

FIXES = ["model.reduce()", "model.abort_step()", "model.join()"]
BOTH = ("auto", "c10d")


def last():
    return f"rank {world.size() - 1}"


def opening_after(gate, *parts):
    """The gate opens once this rank has logged that the last has not come, and all the parts."""

    def action(log):
        try:
            return log.next_with(f"{last().capitalize()} has not come", *parts)
        finally:
            gate.open()

    return meanwhile(action)


@pytest.mark.ranks(3, least=2, transports=BOTH)
def test_the_waiting_ranks_say_where_each_rank_is_and_the_round_goes_on():
    twins = chain(stall_seconds=PATIENCE)
    twins.steps(3)

    def held_at(route):
        return lambda model: train(model, route if model is twins.model else range(4))

    waiting = "waiting at the end of backward, in round {}, with"
    gate = Gate()
    with opening_after(gate, f"{last()}: in forward, after round 3, for", waiting.format(4)):
        twins.step(held_at([0, 1, lambda _, x: gate.wait() or x, 2, 3]))
    gate = Gate()
    with opening_after(gate, f"{last()}: in backward, in round 5, with", waiting.format(5)) as said:
        twins.step(held_at([0, 1, in_backward(gate.wait), 2, 3]))
    if not world.is_last():
        launched = [int(part.split()[0]) for part in said.result().split(", with ")[1:]]
        assert 0 < launched[0] < launched[1] == twins.model.stats()["buckets"]
        assert "drifted" not in said.result()


@pytest.mark.ranks(3, least=2, backend="gloo", transports=BOTH)
@pytest.mark.parametrize("route", ["zero3", "min_ranks", "hook"])
def test_a_stall_is_reported_on_every_route(route):
    job, gate = Job(route), Gate()
    with opening_after(
        gate, f"{last()}: outside forward and backward, after round 2", "in round 3"
    ):
        gate.wait()
        job.step()


@pytest.mark.ranks(3, least=2, device="cuda", backend="nccl")
def test_on_an_ordered_back_end_a_wait_for_sharded_weights_is_reported():
    job, gate = Job("zero3", bucket_cap_mb=SMALL_BUCKETS), Gate()
    with opening_after(gate, "waiting in forward, after round 2"):
        gate.wait()
        job.step()


@pytest.mark.ranks(3, least=2)
def test_a_stall_in_a_sharded_step_is_reported():
    job, gate = Job("zero1"), Gate()
    train(job.model)
    with opening_after(gate, "waiting at a sharded step"):
        gate.wait()
        job.optimizer.step()


@pytest.mark.ranks(3, least=2, backend="gloo")
def test_a_rank_that_does_not_come_to_wrap_is_named():
    gate = Gate()
    with opening_after(gate, "wrap the same modules"):
        gate.wait()
        twins = chain(stall_seconds=PATIENCE)
    twins.step()


@pytest.mark.ranks(3, least=2, backend="gloo", transports=("c10d",))
def test_a_frozen_rank_that_holds_weights_is_said_not_to_answer():
    job = Job("zero3", bucket_cap_mb=SMALL_BUCKETS)
    (*_, sleeper), gate = pids(), Gate()
    if world.is_last():
        os.kill(sleeper, signal.SIGSTOP)
        gate.wait()
        return job.step()

    def wake(log):
        try:
            log.next_with(f"{last()}: no answer, so frozen", "waiting in forward", "peer_timeout")
        finally:
            gate.open()
            meet_without(world.size() - 1)
            os.kill(sleeper, signal.SIGCONT)

    while Path(f"/proc/{sleeper}/stat").read_text().rpartition(") ")[2][0] != "T":
        os.sched_yield()
    with meanwhile(wake):
        job.step()


@pytest.mark.ranks(3, least=2)
def test_each_report_of_one_wait_comes_twice_as_late_as_the_last():
    job, gate = Job("ddp"), Gate()

    def read_three(log):
        try:
            texts = [log.next_with("after round 2") for _ in range(3)]
        finally:
            gate.open()
        waits = [float(text.split("has waited ")[1].split()[0]) for text in texts]
        assert waits[0] >= PATIENCE
        assert all(b >= 2 * a - 0.3 for a, b in itertools.pairwise(waits))
        assert waits[2] >= 4 * PATIENCE

    with meanwhile(read_three):
        gate.wait()
        job.step()


def drop(model, how):
    output = model(batch())
    if how == "constant":
        torch.tensor(0.0, requires_grad=True).backward()
    return output


@pytest.mark.ranks(3, least=2, transports=BOTH)
@pytest.mark.parametrize("how", ["skip", "constant"])
def test_a_rank_that_drops_a_step_is_told_so_and_then_are_those_that_wait_for_it(how):
    job, gate = Job("ddp"), Gate()
    with Log() as log:
        if world.is_last():
            drop(job.model, how)
        job.step()
        if world.is_last():
            log.next_with(f"Before round 3, {last()} ran a training forward", "drifted", *FIXES)
    world.gather(None)
    with opening_after(gate, "has run more forwards than this rank", "drifted a step", *FIXES):
        gate.wait()
        job.model.reduce() if world.is_last() else job.step()


@pytest.mark.ranks(3, least=2, backend="gloo", transports=BOTH)
@pytest.mark.parametrize("is_seen", [True, False], ids=["after_forward", "before_forward"])
def test_when_the_rank_that_ran_ahead_leaves_the_error_names_the_drift(is_seen):
    job = Job("ddp", stall_seconds=None)
    if world.is_last() and is_seen:
        drop(job.model, "skip")
    job.step()
    if world.is_last():
        del job
        gc.collect()
    else:
        with pytest.raises(bucketred.PeerLost, match="drifted a step apart") as caught:
            job.step()
        assert all(fix in str(caught.value) for fix in FIXES)
        assert (f"{last().capitalize()} has probably run ahead" in str(caught.value)) == is_seen
    world.gather(None)


def evaluates(model):
    if world.is_last():
        with torch.no_grad():
            model(batch())
        model.eval()(batch())
    train(model.train())


def accumulates(model):
    with model.no_sync():
        for _ in range(world.rank()):
            train(model)
    train(model)


def has_several_forwards(model):
    sum(loss_of(model(batch())) for _ in range(1 + world.rank())).backward()


def looks_after_its_forward(model):
    loss = loss_of(model(batch()))
    if world.is_last():
        model(batch())
    loss.backward()


def reduces(model):
    loss = loss_of(model(batch()))
    model.reduce() if world.is_last() else loss.backward()


def aborts(model):
    model(batch())
    model.abort_step() if world.is_last() else pytest.raises(bucketred.StepAborted, model.reduce)


def skips_on_all_ranks(model):
    model(batch())
    train(model)


@pytest.mark.ranks(3, least=2)
def test_ranks_that_keep_in_step_log_nothing():
    model = bucketred.DDP(Chain(), bucket_cap_mb=SMALL_BUCKETS)
    guard = model._reducer.group.stall_inspector
    programs = [evaluates, accumulates, has_several_forwards, looks_after_its_forward, reduces]
    with Log() as log:
        for program in [*programs, aborts, skips_on_all_ranks]:
            for each in (train, train, program, train):
                each(model)
            own = guard.rank_status.snapshot()
            assert own.dropped == (program is skips_on_all_ranks), program.__name__
        assert own.skipped_before and guard._describe_skip(own) is None
        world.gather(None)
        assert log.drain() == []


@pytest.mark.ranks(2, backend="gloo")
def test_a_step_that_all_ranks_skip_is_no_drift_though_one_has_evaluated_before():
    group = dist.new_group(backend="gloo")  # Its counts begin at zero.
    job = Job("ddp", process_group=group, stall_seconds=None)
    for _ in range(2 * world.is_last()):
        job.model(batch())
    for _ in range(3):
        job.step()
    with Log() as log:
        skips_on_all_ranks(job.model)
        world.gather(None)
        watch = ReducerGroup.existing(group, MembershipRule()).stall_inspector
        own = watch.rank_status.snapshot()
        assert own.skipped_before == 6
        assert watch._describe_skip(own) is None and not log.drain()
    world.gather(None)


def test_in_a_crowd_only_the_lowest_ranks_ask_all_others():
    waiter, idler = (_C.PeerMonitor(7, rank, None) for rank in range(2))
    addresses = dict.fromkeys(range(200), waiter.address) | {150: idler.address}
    with Log() as log, _C.Wait(_C.AbortSignal(waiter.rank_status)):
        guards = [StallInspector(waiter.rank_status, rank, 7, float("inf")) for rank in (3, 90)]
        for guard, parts in zip(
            guards,
            [("Rank 150 has not come", "ranks 0-149, 151-199: waiting"), ("So does rank 0",)],
            strict=True,
        ):
            guard.addresses = addresses
            guard.set_stall_seconds(PATIENCE)
            log.next_with(*parts)


def test_a_question_without_the_secret_and_an_answer_that_is_none_tell_nothing():
    peer_monitor = _C.PeerMonitor(7, 0, None)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def babble():
            with server.accept()[0] as caller:
                caller.recv(100)
                caller.sendall(struct.pack("=II16s", 0x101, 3, b"[1]"))

        thread = threading.Thread(target=babble)
        thread.start()
        addresses = {0: peer_monitor.address, 1: f"127.0.0.1 {server.getsockname()[1]}", 2: "none"}
        answers = _C.query_status(addresses, 8)
        thread.join()
    assert answers == {0: _C.NoReply.gone, 1: _C.NoReply.unreachable, 2: _C.NoReply.unreachable}
    assert _C.query_status({0: peer_monitor.address}, 7)[0].activity == _C.RankActivity.outside


def test_a_process_that_exits_while_a_daemon_thread_asks_a_frozen_rank_ends_cleanly():
    script = """
import socket, threading, time
from bucketred import _C

class OutlastsTheQuery:
    def __init__(self):
        self.frozen = socket.create_server(("127.0.0.1", 0))

    def __del__(self, sleep=time.sleep):  # The interpreter is finalizing by then.
        sleep(2.5)

slow = OutlastsTheQuery()
addresses = {0: f"127.0.0.1 {slow.frozen.getsockname()[1]}"}
threading.Thread(target=_C.query_status, args=(addresses, 7), daemon=True).start()
time.sleep(0.2)
"""
    done = commands.python("-c", script)
    assert done.returncode == 0, done.stderr
