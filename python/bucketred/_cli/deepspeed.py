"""The `deepspeed` command that the patch puts on PATH. It starts this host's ranks.

It uses torch's launcher below the rendezvous. So, as under DeepSpeed's, rank 0 serves the store,
hosts may differ in their number of ranks, and OMP_NUM_THREADS is left alone.
"""

import argparse
import contextlib
import os
import re
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.elastic import multiprocessing as processes
from torch.distributed.elastic.multiprocessing.api import SignalException

from bucketred._errors import Error

Hosts = dict[str, list[str]]  # The devices of each, in the order of their ranks.

_HOSTFILE = "/job/hostfile"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LOCAL = "localhost"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed", description="bucketred's stand-in launcher")
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each host")
    add("--num_nodes", type=int, default=-1, help="hosts, the first of the hostfile")
    add("-H", "--hostfile", default=_HOSTFILE, help="with lines such as: worker-0 slots=8")
    add("-i", "--include", default="", help="such as localhost:0,2 or worker-0@worker-1:0")
    add("-e", "--exclude", default="", help="in the same form")
    add("--master_addr", default="", help="default: the first host")
    add("--master_port", type=int, default=29500)
    add("--no_ssh", action="store_true", help="this line is run on each host")
    add("--node_rank", type=int, default=-1, help="this host's place, with --no_ssh")
    add("--force_multi", action="store_true", help="even one host may be another one")
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--module", action="store_true", help="the script is a module, as after python -m")
    kind("--no_python", action="store_true", help="the script is any program")
    add("--no_local_rank", action="store_true", help="do not pass it --local_rank=")
    add("--enable_each_rank_log", metavar="FOLDER", default="None", help="for each rank's output")
    unused = parser.add_argument_group("accepted, and without effect").add_argument
    for name in ("launcher", "launcher_args", "ssh_port", "venv_script", "log_level"):
        unused(f"--{name}")
    unused("--bind_core_list")
    for names in (["--bind_cores_to_rank"], ["--no_ssh_check"], ["-q", "--quiet"]):
        unused(*names, action="store_true")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    return parser


def _read_hostfile(name: str) -> Hosts:
    """Scripts pass an empty name or /dev/null to do without the default one."""
    if not os.path.exists(name) or name == os.devnull:
        if name not in (_HOSTFILE, "", os.devnull):
            _say(f"there is no hostfile {os.path.abspath(name)}, so it names no other host.")
        return {}
    hosts: Hosts = {}
    for line in map(str.strip, Path(name).read_text().splitlines()):
        if line and not line.startswith("#"):
            if not (entry := re.match(r"(\S+)\s+slots=(\d+)", line)) or entry[1] in hosts:
                raise Error(f"{name} has {line!r}. Name each host once, as in: worker-0 slots=8")
            hosts[entry[1]] = _first(int(entry[2]))
    if not hosts:
        raise Error(f"{name} names no host. Write a line for each, as in: worker-0 slots=8")
    return hosts


def _first(count: int) -> list[str]:
    return list(map(str, range(count)))


def _read_filter(text: str, hosts: Hosts) -> Hosts:
    """A host that is named alone stands for all its devices."""
    chosen: dict[str, set[str]] = {}
    for part in text.split("@"):
        host, _, slots = part.partition(":")
        if host not in hosts or not re.fullmatch(r"(\d+(,\d+)*)?", slots := slots.replace(" ", "")):
            raise Error(
                f"{part!r} is no choice among the hosts {', '.join(hosts)}. Write it as in "
                f"{next(iter(hosts))}:0,1"
            )
        chosen.setdefault(host, set()).update(slots.split(",") if slots else hosts[host])
    return {host: sorted(chosen[host], key=lambda slot: (len(slot), slot)) for host in chosen}


def _choose(options: argparse.Namespace, visible: list[str], cards: int) -> Hosts:
    is_filtered = options.include or options.exclude
    has_counts = options.num_gpus > 0 or options.num_nodes > 0
    if (options.include and options.exclude) or (is_filtered and has_counts):
        raise Error("Give only one of --include, --exclude, and --num_gpus with --num_nodes.")
    if listed := _read_hostfile(options.hostfile):
        hosts = listed
    else:
        others = range(1, options.num_nodes if options.no_ssh else 0)
        hosts = dict.fromkeys([_LOCAL, *map(str, others)], visible or _first(cards or 1))
    if options.num_nodes > len(hosts):
        raise Error(
            f"--num_nodes is {options.num_nodes}, and no hostfile names so many. "
            + _advice_for_hosts(options.num_nodes, "FIRST_HOST")
        )
    if options.include:
        chosen = _read_filter(options.include, hosts)
        if listed and any(set(chosen[host]) - set(hosts[host]) for host in chosen):
            raise Error(f"--include has slots that {options.hostfile} lacks. Change one of them.")
        hosts = {host: chosen[host] for host in hosts if host in chosen}
    elif options.exclude:
        chosen = _read_filter(options.exclude, hosts)
        hosts = {h: [slot for slot in hosts[h] if slot not in chosen.get(h, ())] for h in hosts}
    elif (count := options.num_gpus) > 0:
        hosts = {h: hosts[h][:count] if count <= len(hosts[h]) else _first(count) for h in hosts}
    used = [(host, slots) for host, slots in hosts.items() if slots]
    if not used:
        raise Error("No device is left to run on. Exclude fewer.")
    return dict(used[: options.num_nodes] if options.num_nodes > 0 else used)


def _advice_for_hosts(count: int, first: str) -> str:
    address = [] if "--master_addr" in " ".join(sys.argv) else ["--master_addr", first]
    line = shlex.join(["--no_ssh", "--node_rank", "N", *address, *sys.argv[1:]])
    return (
        f"bucketred does not log in to other hosts. Run this on each, with N from 0 to {count - 1}:"
        f"\n  python -m bucketred.patch deepspeed {line}\n"
        "For accelerate launch, set deepspeed_multinode_launcher: standard, and run it on each."
    )


def _locate(options: argparse.Namespace, hosts: Hosts) -> tuple[int, str]:
    """Returns this host's place, and the first one's address."""
    first = next(iter(hosts))
    if not options.no_ssh:
        if len(hosts) > 1 or (options.force_multi and first != _LOCAL):
            raise Error(
                f"The job is for {', '.join(hosts)}. {_advice_for_hosts(len(hosts), first)}"
            )
        return 0, "127.0.0.1"
    if not 0 <= options.node_rank < len(hosts):
        raise Error(f"--no_ssh needs a --node_rank from 0 to {len(hosts) - 1}, one for each host.")
    if len(hosts) == 1:
        return 0, "127.0.0.1"
    if first == _LOCAL and not options.master_addr:
        raise Error("The first host's address is unknown. Give --master_addr.")
    return options.node_rank, options.master_addr or first


def _shared_variables() -> dict[str, str]:
    """What DeepSpeed's launcher sets in a job of several hosts."""
    name, variables = os.getenv("DS_ENV_FILE", ".deepspeed_env"), {}
    for file in filter(Path.is_file, (Path.home() / name, Path(name))):
        for line in file.read_text().splitlines():
            if entry := re.fullmatch(r"(\w+)=([\"']?)(.*)\2", line.strip()):
                variables[entry[1]] = entry[3]
    if "PYTHONPATH" in variables:
        paths = [os.environ["_BUCKETRED_PATCH_PATH"], variables["PYTHONPATH"]]
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    return {key: value for key, value in variables.items() if not key.startswith("_BUCKETRED_")}


def _environments(options: argparse.Namespace) -> list[dict[str, str]]:
    """One for each rank of this host."""
    visible = os.environ.pop(_VISIBLE, "").replace(",", " ").split()
    cards = torch.cuda.device_count()
    hosts = _choose(options, visible, cards)
    place, address = _locate(options, hosts)
    *earlier, own = list(hosts.values())[: place + 1]
    if cards and (absent := [slot for slot in own if slot.isdigit() and int(slot) >= cards]):
        raise Error(f"This host has {cards} GPUs, so none is number {absent[0]}. Ask for fewer.")
    common = {
        **(_shared_variables() if len(hosts) > 1 else {}),
        _VISIBLE: ",".join(own),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(options.master_port),
        "WORLD_SIZE": str(sum(map(len, hosts.values()))),
        "CROSS_SIZE": str(len(hosts)),
        "CROSS_RANK": str(place),
        **dict.fromkeys(("LOCAL_SIZE", "LOCAL_WORLD_SIZE"), str(len(own))),
    }
    first = sum(map(len, earlier))
    return [{**common, "RANK": str(first + i), "LOCAL_RANK": str(i)} for i in range(len(own))]


def _run(options: argparse.Namespace) -> int:
    environments = dict(enumerate(_environments(options)))
    python = [sys.executable, "-u", *["-m"] * options.module]
    program, *start = [*([] if options.no_python else python), options.script]
    arguments = {
        rank: (*start, *[f"--local_rank={rank}"] * (not options.no_local_rank), *options.arguments)
        for rank in environments
    }
    with tempfile.TemporaryDirectory(prefix="bucketred-deepspeed-") as folder:
        logs = processes.DefaultLogsSpecs(folder)
        if options.enable_each_rank_log != "None":
            logs = processes.DefaultLogsSpecs(options.enable_each_rank_log, processes.Std.ALL)
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        ranks = processes.start_processes("deepspeed", program, arguments, environments, logs)
        if is_under_nohup:  # Torch has put its handler there, which would end the job at logout.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        try:
            result = ranks.wait(period=0.1)
        except SignalException as stop:
            ranks.close(stop.sigval)
            return 128 + stop.sigval
    assert result is not None
    codes = [failure.exitcode for failure in result.failures.values()]
    code = min(codes, key=lambda code: code == -signal.SIGTERM, default=0)  # That ends the rest.
    return code if code >= 0 else 128 - code


def _say(message: object) -> None:
    print(f"bucketred's deepspeed: {message}", file=sys.stderr, flush=True)


def _main() -> None:
    status = 2
    try:
        status = _run(_parser().parse_args())
    except (Error, OSError) as error:
        _say(error)
    finally:
        if status:  # The failure says more than the patch's report would. See sitecustomize.py.
            with contextlib.suppress(OSError):
                os.unlink(os.environ.get("_BUCKETRED_PATCH_TOKEN", "").partition(":")[2])
    sys.exit(status)


if __name__ == "__main__":
    _main()
