"""Ranks that a test can signal and replace, around a store that outlives them."""

import contextlib
import json
import os
import signal
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from support import pool, world

DEADLINE_SECONDS = 120  # For each thing that a test waits for.

_reports = None
_orders = None


def report(**facts):
    """From a rank to its test. It is written before this returns."""
    os.write(_reports, json.dumps(facts).encode() + b"\n")


def next_order():
    return _orders.recv() if _orders.poll() else None


class Hand:
    """One process, as the test sees it."""

    def __init__(self, rank, process, orders, path):
        self.rank, self.process, self.orders, self._path = rank, process, orders, path
        self._reports, self._read = [], 0

    @property
    def reports(self):
        with open(self._path.with_suffix(".jsonl"), "rb") as file:
            file.seek(self._read)
            lines = file.read().rpartition(b"\n")[0]
        self._read += len(lines) + bool(lines)
        self._reports += map(json.loads, lines.splitlines())
        return self._reports

    def reported(self, key):
        return [facts[key] for facts in self.reports if key in facts]

    @property
    def is_alive(self):
        return self.process.is_alive()

    @property
    def is_frozen(self):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"
        return False

    def signal(self, number):
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def log(self):
        return self._path.with_suffix(".log").read_text(errors="replace")


class Crew:
    """Runs `program(**arguments)` on each rank. A rank reports what it "returned" or "raised"."""

    def __init__(self, program, size, network=None, timeout=world.TIMEOUT, **arguments):
        self._program, self.size, self._arguments = program, size, arguments
        self._network, self._timeout = network, timeout
        self._folder = tempfile.TemporaryDirectory(prefix="bucketred-crew-")
        self.host = network.address_of_store if network else "127.0.0.1"
        door = socket.create_server((self.host, 0))
        self.port = door.getsockname()[1]
        self.store = dist.TCPStore(
            self.host,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=door.detach(),
        )
        self.all = []
        self.hands = {}
        for rank in range(size):
            self._start(rank, {}, program, arguments)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        if kind:
            print(self._stacks())
        for hand in self.all:
            hand.signal(signal.SIGKILL)
            hand.process.join()
        self._folder.cleanup()

    def replace(self, rank, program=None, **changes):
        variables = {"BUCKETRED_REPLACEMENT": "1", "TORCH_GLOO_LAZY_INIT": "1"}
        arguments = changes if program else self._arguments | changes
        return self._start(rank, variables, program or self._program, arguments)

    def wait(self, what, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain for {what}."
            time.sleep(0.01)

    def result(self, hand):
        self.wait(f"rank {hand.rank} to end", lambda: not hand.is_alive)
        assert hand.reported("returned"), hand.log()
        return hand.reported("returned")[0]

    def error(self, hand):
        self.wait(f"rank {hand.rank} to end", lambda: not hand.is_alive)
        assert hand.reported("raised"), hand.log()
        return hand.reported("raised")[0]

    def _start(self, rank, variables, program, arguments):
        context = pool.forking_context(has_frameworks="PYTEST_CURRENT_TEST" in os.environ)
        path = Path(self._folder.name) / f"hand{len(self.all)}"
        for suffix in (".jsonl", ".log"):
            path.with_suffix(suffix).touch()
        theirs, ours = context.Pipe(duplex=False)
        place = (self.host, self.port, rank, self.size, self._timeout)
        process = context.Process(
            target=_serve,
            args=(program, arguments, place, variables, self._network, path, theirs),
            daemon=True,
        )
        process.start()
        theirs.close()
        self.hands[rank] = hand = Hand(rank, process, ours, path)
        self.all.append(hand)
        if self._network:
            self._network.plug_in(rank, process.pid)
            ours.send("plugged in")
        return hand

    def _stacks(self):
        for hand in self.hands.values():
            hand.signal(signal.SIGUSR1)
        time.sleep(0.3)
        shown = [hand for hand in self.all if hand in self.all[-8:] or hand.is_alive]
        return "\n".join(
            f"--- rank {h.rank} {h.reports[-2:]} ---\n{h.log()[-6000:]}" for h in shown
        )


def _serve(program, arguments, place, variables, network, path, orders):
    global _reports, _orders
    _reports, _orders = os.open(path.with_suffix(".jsonl"), os.O_WRONLY | os.O_APPEND), orders
    pool.set_inherited_objects_aside()
    pool.write_output_to(path.with_suffix(".log"))
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    if network:
        network.move_in(orders.recv)
    torch.set_num_threads(1)
    host, port, rank, size, timeout = place
    try:
        store = dist.TCPStore(host, port, timeout=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
        report(returned=program(**arguments))
    except Exception as error:
        traceback.print_exc()
        report(raised=f"{type(error).__name__}: {error}")
