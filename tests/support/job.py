"""One function on a new set of ranks, for the long checks that run outside pytest."""

import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from support import pool
from support.world import join

_RESERVE_BYTES = 2 << 30


def available_bytes():
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) << 10


def run(program, world, transport, deadline, hosts=None, room=math.inf):
    """Returns what `program()` has returned on each rank.

    `hosts` has a function for each rank, with which that rank first moves to its host. The ranks
    are killed at the deadline, once `room` bytes of memory have gone, and before all of it has.
    """
    context = pool.forking_context(has_frameworks="PYTEST_CURRENT_TEST" in os.environ)
    with tempfile.TemporaryDirectory(prefix="bucketred-job-") as folder:
        logs = [Path(folder) / f"rank{rank}.log" for rank in range(world.size)]
        pipes, processes, reserve = [], [], max(_RESERVE_BYTES, available_bytes() - room)
        try:
            for rank, log in enumerate(logs):
                log.touch()
                ours, theirs = context.Pipe(duplex=False)
                place = (world, rank, f"{folder}/store", transport, hosts and hosts[rank])
                process = context.Process(
                    target=_serve, args=(program, place, log, theirs), daemon=True
                )
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            return _collect(pipes, time.monotonic() + deadline, reserve)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{_stacks(processes, logs)}") from None
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes, deadline, reserve):
    results, waiting = {}, {pipe: rank for rank, pipe in enumerate(pipes)}
    while waiting:
        assert time.monotonic() < deadline, f"Ranks {list(waiting.values())} did not finish."
        assert available_bytes() > reserve, "This machine has too little free memory."
        for pipe in wait(waiting, 0.1):
            rank = waiting.pop(pipe)
            try:
                failure, results[rank] = pipe.recv()
            except EOFError:
                failure = "It died."
            assert not failure, f"Rank {rank} failed. {failure}"
    return [results[rank] for rank in sorted(results)]


def _stacks(processes, logs):
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.3)
    texts = (log.read_text(errors="replace")[-4000:] for log in logs)
    return "\n".join(f"--- rank {rank} ---\n{text}" for rank, text in enumerate(texts))


def _serve(program, place, log, pipe):
    world, rank, store_path, transport, move_to_host = place
    pool.set_inherited_objects_aside()
    pool.write_output_to(log)
    os.environ.update(BUCKETRED_TRANSPORT=transport, GLOO_SOCKET_IFNAME="lo")
    try:
        if move_to_host:
            move_to_host()
        join(world, rank, store_path)
        pipe.send((None, program()))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    multiprocessing.parent_process().join()  # The others may still need this rank's slices.
    os._exit(1)
