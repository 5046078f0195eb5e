"""Ctrl-C ends a rank that waits. The last rank stays away, and rank 0 is sent the signal."""

import contextlib
import os
import signal
import tempfile
import threading

import pytest
import torch.distributed as dist

import bucketred
from support import world
from support.checkpoints import shared_path
from support.models import Chain, train
from support.pool import DEADLINE_SECONDS
from support.scripts import two_ranks
from support.stalls import PATIENCE, Gate, Job, meanwhile

BOTH = ("auto", "c10d")


def press_ctrl_c(log):
    """Twice the patience, so that this is no wait that is about to end."""
    for _ in range(2):
        log.next_with("Rank 1 has not come")
    os.kill(os.getpid(), signal.SIGINT)


def leave(*_):
    raise SystemExit(3)


def interrupt(
    call,
    handler=signal.default_int_handler,
    raised=KeyboardInterrupt,
    press=press_ctrl_c,
    in_engine=False,
):
    """Rank 0 makes the call. Rank 1 returns once that has ended.

    If the main thread sits in autograd's engine, a PeerLost may come first. Python runs the
    handler at its next call, which from 3.12 on is past the last of torch's frames.
    """
    gate = Gate()
    may_come_first = bucketred.PeerLost if in_engine or world.device().type == "cuda" else ()
    signal.signal(signal.SIGINT, handler)
    world.gather(None)
    if world.rank() == 0:
        try:
            with meanwhile(press), pytest.raises(raised):
                try:
                    call()
                except may_come_first as error:
                    assert "Ctrl-C" in str(error)
        finally:
            gate.open()
    gate.wait()


def assert_rank_0_is_lost(job):
    match = "Rank 0 has left" if world.rank() else "Ctrl-C"
    with pytest.raises(bucketred.PeerLost, match=match):
        for _ in range(2):  # Rank 0 may have left all that one round needs.
            job.step()
    world.gather(None)


@pytest.mark.ranks(2, exact=True, backend="gloo", transports=BOTH)
@pytest.mark.parametrize("route", ["ddp", "zero3", "hook"])
def test_ctrl_c_ends_a_backward_that_waits_and_the_others_lose_that_rank(route):
    job = Job(route)
    interrupt(job.step, in_engine=route != "ddp")
    if route == "hook":  # Stock's reducer does not survive an error.
        world.rank() and pytest.raises(bucketred.PeerLost, lambda: [job.step(), job.step()])
        return world.gather(None)
    assert_rank_0_is_lost(job)


@pytest.mark.ranks(2, exact=True, backend="gloo")
@pytest.mark.parametrize("call", ["step", "save"])
def test_ctrl_c_ends_a_collective_call(call):
    job = Job("zero1")
    train(job.model)
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "step": job.optimizer.step,
            "save": lambda: bucketred.save(f"{folder}/new", job.model, job.optimizer),
        }
        interrupt(calls[call])
    assert_rank_0_is_lost(job)


@pytest.mark.ranks(2, exact=True, backend="gloo", transports=BOTH)
def test_with_min_ranks_the_others_go_on_after_ctrl_c():
    group = dist.new_group(backend="gloo")  # It will have lost a rank.
    job = Job("min_ranks", process_group=group)
    interrupt(job.step)
    if world.rank() == 1:
        job.step()
        assert job.model.ranks == [1]
    world.gather(None)


@pytest.mark.ranks(2, exact=True, backend="gloo")
def test_ctrl_c_ends_the_wait_for_a_rank_to_wrap():
    group = dist.new_group(backend="gloo")

    def wrap():
        bucketred.DDP(Chain(), process_group=group, stall_seconds=PATIENCE)

    interrupt(wrap)
    if world.rank() == 1:
        with pytest.raises(bucketred.PeerLost):
            wrap()
    world.gather(None)


@pytest.mark.ranks(2, exact=True, backend="gloo", transports=BOTH)
def test_a_handler_of_the_users_runs_after_the_wait_and_may_save_a_checkpoint():
    job, gate = Job("ddp"), Gate()

    def press_and_open(log):
        try:
            press_ctrl_c(log)
            log.next_with("press Ctrl-C 2 more times")
        finally:
            gate.open()

    with shared_path() as path, meanwhile(press_and_open):
        signal.signal(signal.SIGINT, lambda *_: bucketred.save(path, job.model))
        gate.wait()
        train(job.model)
        if world.rank() == 1:
            signal.raise_signal(signal.SIGINT)
        bucketred.load(path, job.model)


@pytest.mark.ranks(2, exact=True, backend="gloo")
def test_a_handler_that_runs_while_wrapping_is_not_said_to_be_held_up():
    group, gate, heard = dist.new_group(backend="gloo"), Gate(), []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))

    def press_and_open_late(log):
        press_ctrl_c(log)
        try:
            while "waited 0." in (text := log.next_with("bucketred")):
                pass
            assert "handler" not in text and heard
        finally:
            gate.open()

    with meanwhile(press_and_open_late):
        gate.wait()
        bucketred.DDP(Chain(), process_group=group, stall_seconds=0.13)


@pytest.mark.ranks(2, exact=True, backend="gloo")
@pytest.mark.parametrize("route", ["ddp", "zero2"])
def test_a_handler_that_cannot_run_has_the_wait_ended_by_the_third_ctrl_c(route):
    def insist(log):
        press_ctrl_c(log)
        for advice in ("press Ctrl-C 2 more times", "press Ctrl-C once more"):
            log.next_with(advice)
            os.kill(os.getpid(), signal.SIGINT)

    interrupt(Job(route).step, leave, SystemExit, insist, in_engine=route != "ddp")


@pytest.mark.ranks(2, exact=True, backend="gloo")
def test_a_ctrl_c_that_was_caught_ends_no_later_wait():
    job, gate = Job("zero2"), Gate()
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def open_late(log):
        while float(log.next_with("Rank 1 has not").split("waited ")[1].split()[0]) < 0.7:
            pass
        gate.open()

    with meanwhile(open_late):
        if world.rank() == 0:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        gate.wait()
        job.step()


# Rank 1 stays until the test ends it. Rank 0's report shows without any set-up of logging.
SCRIPT = """
import signal, sys, time
import torch
import torch.distributed as dist
import bucketred

signal.signal(signal.SIGINT, signal.default_int_handler)
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
module = torch.nn.Linear(4, 4)
model = bucketred.DDP(module, transport="c10d", stall_seconds=0.2)
model(torch.ones(4)).sum().backward()
time.sleep(3600 * rank)
model(torch.ones(4)).sum().backward()
"""


def test_a_script_that_waits_says_so_and_exits_at_ctrl_c(tmp_path):
    with two_ranks(SCRIPT, tmp_path / "store") as (waiter, sleeper):
        timer = threading.Timer(DEADLINE_SECONDS, waiter.kill)
        timer.start()
        assert any("rank 1: outside forward and backward, after" in line for line in waiter.stdout)
        waiter.send_signal(signal.SIGINT)
        output = waiter.stdout.read()
        timer.cancel()
        assert waiter.wait() == -signal.SIGINT and sleeper.poll() is None, output
    assert output.rstrip().endswith("KeyboardInterrupt") and "PeerLost" not in output, output
