"""Measures how bucketred survives a lost rank, on this host's CPUs.

    kills    From kill -9 to the end of that backward, beside torchft and a restart by torchrun
    notice   From kill -9 to PeerLost, without min_ranks
    price    A healthy step, without and with min_ranks
    memory   Its peak memory
    leaks    Threads, descriptors, segments and store keys over many regroups. Fails if any grew

With no part named, it runs all.
"""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Iterator

import torch

import recovery_job
import recovery_kills
import recovery_leaks
import recovery_notice
import recovery_price
from bucketred.bench._models import WORKLOADS
from bucketred.bench._report import Table, markdown

PARTS = ["kills", "notice", "price", "memory", "leaks"]
TRANSPORTS = ["shm", "c10d"]
PEERS = ["torchft", "torchrun"]
MODELS = [name for name, workload in WORKLOADS.items() if not workload.is_for_gpus]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    add("--short", action="store_true", help="few repetitions and one model, to see that it runs")
    add("--transports", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="in kills; default: both")
    add("--kills", type=int, help="of each contender; default: 6")
    add("--models", nargs="+", choices=MODELS, help="in price; default: all")
    add("--ranks", type=int, default=2, help="in price and memory; default: %(default)s")
    add("--repetitions", type=int, help="in price, in place of each model's own number")
    add("--replacements", type=int, help="in leaks, on each transport; default: 100")
    add("--seed", type=int, default=0, help="of the victims and the moments")
    args = parser.parse_args()

    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is none of {', '.join(PARTS)}")
    for name in ("kills", "ranks", "repetitions", "replacements"):
        if (value := getattr(args, name)) is not None and value < 2:
            parser.error(f"--{name} must be at least 2")
    args.parts = args.parts or PARTS
    args.kills = args.kills or (2 if args.short else 6)
    args.models = args.models or ([recovery_price.MAIN_MODEL] if args.short else MODELS)
    args.repetitions = args.repetitions or (3 if args.short else None)
    args.replacements = args.replacements or (5 if args.short else 100)
    return args


def _has_torchft() -> bool:
    os.environ["TORCHFT_USE_OTEL"] = "false"  # Its telemetry.
    os.environ.setdefault("RUST_LOG", "error")
    try:
        import torchft  # noqa: F401
    except ImportError as error:
        print(f"torchft is left out ({error}). `make bench-recovery` installs it.")
        return False
    print(f"torchft is {importlib.metadata.version('torchft')}.")
    return True


def _tables(args: argparse.Namespace) -> Iterator[Table]:
    if "kills" in args.parts:
        yield from recovery_kills.measure(args.transports, args.peers, args.kills, args.seed)
    if "notice" in args.parts:
        yield from recovery_notice.measure(args.transports)
    if "price" in args.parts:
        yield from recovery_price.measure_time(
            args.transports, args.models, args.ranks, args.repetitions
        )
    if "memory" in args.parts:
        yield from recovery_price.measure_memory(args.transports, args.ranks)
    if "leaks" in args.parts:
        yield from recovery_leaks.measure(args.transports, args.replacements, args.seed)


def main() -> None:
    args = _parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # So a job ends its ranks.
    cores = len(os.sched_getaffinity(0))
    print(f"torch {torch.__version__} on {cores} cores, with one thread a rank.")
    uses_torchft = "kills" in args.parts and "torchft" in args.peers and _has_torchft()
    args.peers = [peer for peer in args.peers if peer != "torchft" or uses_torchft]
    recovery_job.prepare(["torchft"] if uses_torchft else [])
    for table in _tables(args):
        print(f"\n{markdown(table)}", flush=True)


if __name__ == "__main__":
    main()
