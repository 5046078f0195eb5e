"""Processes that stay up between tests, and run one function on every rank."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import reprlib
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch

from support import card
from support.world import join

DEADLINE_SECONDS = 240
_GRACE_SECONDS = 2  # For the other ranks to report, once one has failed.
_PRELOADED = [
    *("torch", "torch._dynamo", "pytest", "bucketred"),
    # Each new rank would load these on first use. test_light_import.py is about that.
    *("bucketred._ddp.sharding", "bucketred._shard.unshard.partitioner"),
    *("bucketred._checkpoint.save_load", "bucketred._checkpoint.storage"),
    *("bucketred._elastic.membership", "bucketred._elastic.transfer.state"),
    "bucketred.integrations.deepspeed.entry",
]
_FRAMEWORKS = ["transformers.trainer", "peft"]  # Those that are not installed are passed over.


def forking_context(has_frameworks=True, has_simulated_card=False):
    """A fork server imports torch once for the whole suite. None of its imports may start CUDA,
    which would not survive the fork, so frameworks are among them only where there is no GPU."""
    plain = multiprocessing.get_context("forkserver")
    context = card.ForkingContext() if has_simulated_card else plain
    context.set_forkserver_preload(_PRELOADED + _FRAMEWORKS * has_frameworks)
    return context


def set_inherited_objects_aside():
    """For a rank that has just been forked. No collection then visits the server's million objects,
    and neither does the search for optimizers, which would take seconds each time.

    test_transfer.py and the launcher's tests search a whole heap.
    """
    gc.freeze()
    gc.get_freeze_count = lambda: 0
    gc.set_threshold(700)  # Python's own, which startup/sitecustomize.py has raised.


def write_output_to(log):
    """SIGUSR1 then adds the stacks."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)


class Pool:
    def __init__(self, world):
        context = forking_context(world.device_type != "cuda", world.device_type == "simulated")
        self._folder = tempfile.TemporaryDirectory(prefix="bucketred-ranks-")
        folder = Path(self._folder.name)
        self._logs = [folder / f"rank{rank}.log" for rank in range(world.size)]
        self._pipes, self._processes = [], []
        for rank, log in enumerate(self._logs):
            log.touch()
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(world, rank, str(folder / "store"), log, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self.is_open = True

    def run(self, function, arguments, transport, dying=(), seconds=DEADLINE_SECONDS):
        """Fails the test unless `function` returns on all ranks but the `dying`, which must die.

        After a failure the ranks may be anywhere, so the pool closes.
        """
        try:
            for pipe, log in zip(self._pipes, self._logs, strict=True):
                log.write_text("")
                pipe.send((function.__module__, function.__name__, arguments, transport, dying))
            outcomes = self._collect(dying, seconds)
            if not all(
                _is_fine(rank, outcomes.get(rank), dying) for rank in range(len(self._logs))
            ):
                pytest.fail(self._report(outcomes), pytrace=False)
        except BaseException:
            self.close()
            raise
        if dying:
            self.close()
        for status, reason in outcomes.values():
            if status == "skipped":
                pytest.skip(reason)

    def close(self):
        self.is_open = False
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        self._folder.cleanup()

    def _collect(self, dying, seconds):
        outcomes = {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    outcomes[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    self._processes[rank].join(_GRACE_SECONDS)
                    outcomes[rank] = ("died", f"Exit code {self._processes[rank].exitcode}.")
                if not _is_fine(rank, outcomes[rank], dying):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return outcomes

    def _report(self, outcomes):
        for rank, process in enumerate(self._processes):
            if rank not in outcomes and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.3)
        parts = []
        for rank, log in enumerate(self._logs):
            status, detail = outcomes.get(rank, ("did not finish", ""))
            parts += [f"--- rank {rank} {status} ---", detail, log.read_text(errors="replace")]
        return "\n".join(part.rstrip() for part in parts if part)


def _is_fine(rank, outcome, dying):
    return outcome is not None and outcome[0] in (
        ["died"] if rank in dying else ["passed", "skipped"]
    )


def _serve(world, rank, store_path, log, pipe):
    set_inherited_objects_aside()
    write_output_to(log)
    join(world, rank, store_path)
    modules = 0
    while True:
        if len(sys.modules) > modules:  # Keeps the collections between tests short.
            modules = len(sys.modules)
            gc.freeze()
        outcome = _call(*pipe.recv())
        if outcome[0] == "skipped":
            gc.collect()
        pipe.send(outcome)


def _call(module, name, arguments, transport, dying):
    os.environ["BUCKETRED_TRANSPORT"] = transport
    try:
        function = getattr(importlib.import_module(module), name)
        torch.manual_seed(0)
        function(**arguments)
        gc.collect()  # No wrapper of this test may live into the next.
        card.assert_no_reports(has_lost_ranks=bool(dying))
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except (Exception, pytest.fail.Exception) as error:
        return "failed", "".join(traceback.format_exception(error)) + _locals_of(error, name)
    return "passed", ""


def _locals_of(error, name):
    """Pytest does not rewrite the asserts of a rank, so this is what shows their values."""
    short = reprlib.Repr()
    short.maxstring, short.maxother, short.maxdict = 400, 120, 20
    lines = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == name:
            lines += [f"  {key} = {short.repr(value)}" for key, value in frame.f_locals.items()]
    return "\n".join(line for line in lines if "\n" not in line)
