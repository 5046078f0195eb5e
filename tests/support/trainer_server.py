"""The process behind a `support.trainers.Launcher`: it imports once, and forks the ranks of jobs.

    python -m support.trainer_server DESCRIPTOR [module ...]

It does not import bucketred, so it also serves the real DeepSpeed and plain transformers.
"""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, wait

_GRACE_SECONDS = 2  # For the other ranks to report, once one has failed.


def _run_rank(call, variables, folder, log, pipe):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    os.environ.update(variables)
    os.chdir(folder)
    try:
        result = pickle.dumps(pickle.loads(call)())
    except BaseException:
        traceback.print_exc()
        result = None
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(result)
    while True:  # Its peers may still need its sockets.
        signal.pause()


def _run_job(call, environments, folder, logs, seconds):
    """The pickled result of each rank, or None where it has failed or not finished."""
    fork, processes, waiting = multiprocessing.get_context("fork"), [], {}
    for rank, (variables, log) in enumerate(zip(environments, logs, strict=True)):
        ours, theirs = fork.Pipe(duplex=False)
        processes.append(
            fork.Process(target=_run_rank, args=(call, variables, folder, log, theirs))
        )
        processes[-1].start()
        theirs.close()
        waiting[ours] = rank
    results, deadline = [None] * len(logs), time.monotonic() + seconds
    while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank] = pipe.recv()
            except EOFError:
                processes[rank].join(_GRACE_SECONDS)
                with open(logs[rank], "a") as log:
                    print(f"It has ended with exit code {processes[rank].exitcode}.", file=log)
            if results[rank] is None:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    for rank in waiting.values():
        os.kill(processes[rank].pid, signal.SIGUSR1)  # It prints its stacks.
        time.sleep(0.3)
    for process in processes:
        process.kill()
        process.join()
    return results


def main():
    connection = Connection(int(sys.argv[1]))
    gc.disable()  # Imports make many objects and little garbage.
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        connection.send(_run_job(*job))


if __name__ == "__main__":
    main()
