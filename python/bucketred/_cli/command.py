"""The command line."""

import argparse
import gc
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

from bucketred._cli.doctor import command as doctor
from bucketred._cli.launch import crashes, store
from bucketred._cli.launch.admission import JobIdentity
from bucketred._cli.launch.agent import Agent
from bucketred._comm import identity
from bucketred._comm.identity import STORE_VARIABLE, split_address
from bucketred._compat import launcher as compat
from bucketred._errors import Error

_RUN = "Starts workers as torchrun does. If they use min_ranks, it replaces only one that dies."
_STORE = "Serves a store for `bucketred run --store`, to any number of jobs. Anyone can connect."


def main() -> None:
    commands = {"run": _run, "store": _store, "doctor": doctor.main}
    parser = argparse.ArgumentParser(
        prog="bucketred",
        usage="%(prog)s {run,store,doctor} ...",
        epilog=f"run: {_RUN}\nstore: {_STORE}\ndoctor: {doctor.SUMMARY}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands, help="each has its own --help")
    command = parser.parse_args(sys.argv[1:2]).command
    gc.freeze()  # Or Python spends half a second on torch's objects before it exits.
    try:
        commands[command](sys.argv[2:])
    except Error as error:
        sys.exit(f"bucketred {command}: {error}")


def _store(words: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="bucketred store", description=_STORE)
    parser.add_argument("--port", type=int, required=True, help="0 takes a free one")
    parser.add_argument("--host", help="the one address to listen on (default: all)")
    arguments = parser.parse_args(words)
    if not 0 <= arguments.port < 65536:
        parser.error(f"--port is {arguments.port}. Give one from 0 to 65535.")
    store.serve(arguments.host, arguments.port)


def _run(words: list[str]) -> None:
    parser = _parser_of_run()
    arguments = parser.parse_args(words)
    has_begun = False

    def make_agent(**given: Any) -> Agent:
        nonlocal has_begun
        has_begun = True
        return Agent(arguments, job_identity, is_alone, Path(folder), **given)

    try:
        _check(arguments)
        is_alone = _most_nodes(arguments) == 1
        _held_store = store.confine_to_loopback(arguments) if is_alone else None
        # After that, since it draws a rendezvous id for --standalone.
        job_identity = JobIdentity.of(arguments)
        os.environ[identity.JOB_VARIABLE] = job_identity.job_id
        if arguments.store:
            os.environ[STORE_VARIABLE] = arguments.store
        with tempfile.TemporaryDirectory(prefix="bucketred-run-") as folder:
            os.environ[crashes.FOLDER_VARIABLE] = f":{folder}"
            record(compat.run_with)(make_agent, arguments)
    except (ValueError, AssertionError) as error:  # How torch refuses a flag.
        if has_begun:
            raise
        parser.error(str(error))


def _parser_of_run() -> argparse.ArgumentParser:
    parser = torchrun.get_args_parser()
    parser.prog, parser.description = "bucketred run", _RUN
    parser.usage = "%(prog)s [options] script [arguments ...]"
    ours = parser.add_argument_group("beyond torchrun's")
    ours.add_argument(
        "--store",
        metavar="HOST:PORT",
        default=os.environ.get(STORE_VARIABLE, "").strip() or None,
        help=f"a `bucketred store`, so that the first host can be lost too (or {STORE_VARIABLE})",
    )
    ours.add_argument(
        "--max-replacements",
        "--max_replacements",
        metavar="N",
        type=int,
        default=10,
        help="how often each worker may be replaced (default: 10)",
    )
    ours.add_argument(
        "--job-id",
        "--job_id",
        metavar="ID",
        default=identity.given(),
        help=f"what a host must match to join this job (or {identity.JOB_VARIABLE}; by default it "
        "follows from the script, its arguments and the rendezvous id)",
    )
    return parser


def _most_nodes(arguments: argparse.Namespace) -> int:
    return int(arguments.nnodes.rpartition(":")[2])


def _check(arguments: argparse.Namespace) -> None:
    if arguments.run_path:
        raise ValueError("--run-path gives a worker no command to start again. Leave it out.")
    if arguments.max_replacements < 0:
        raise ValueError(f"--max-replacements is {arguments.max_replacements}. Give 0 or more.")
    if arguments.store is not None:
        split_address(arguments.store, "--store")
    if arguments.job_id is not None and not arguments.job_id.strip():
        raise ValueError("--job-id is empty. Give all hosts of a job one name, or leave it out.")
    if arguments.monitor_interval <= 0:
        raise ValueError(f"--monitor-interval is {arguments.monitor_interval}. Give more than 0.")
    if re.fullmatch(r"-\d+|0+", arguments.nproc_per_node):
        raise ValueError(f"--nproc-per-node is {arguments.nproc_per_node}. Give 1 or more.")
    if not re.fullmatch(r"(\d+:)?\d+", arguments.nnodes):
        raise ValueError(f"--nnodes is {arguments.nnodes!r}. Give a number, or MIN:MAX.")
    nodes = _most_nodes(arguments)
    is_static = arguments.rdzv_backend == "static" and not arguments.standalone
    if is_static and not 0 <= arguments.node_rank < max(nodes, 1):
        raise ValueError(f"--node-rank is {arguments.node_rank}. Give one from 0 to {nodes - 1}.")
