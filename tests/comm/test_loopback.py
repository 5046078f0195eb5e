"""A job on one host listens on loopback only, though its host's name leads to the network."""

import re
import socket

import pytest

from support import commands, network

# In a network of its own, every socket is the job's. A name that is an address resolves to it.
HOST = "10.77.0.9"
LOOPBACK = f"{socket.htonl(socket.INADDR_LOOPBACK):08X}"  # As /proc/net/tcp shows it.
SET_UP = (
    "ip link set lo up && ip link add eth0 type bridge && ip link set eth0 up && "
    f'ip address add {HOST}/24 dev eth0 && hostname {HOST} && exec "$@"'
)

SCRIPT = """
import os, signal, sys, time
import torch, torch.distributed as dist
import bucketred

def listening():
    tables = filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"])
    rows = [line.split() for table in tables for line in open(table)]
    return {address for _, address, _, state, *_ in rows if state == "0A"}

def work(has_launcher):
    dist.init_process_group("gloo")
    if not os.environ.get("BUCKETRED_REPLACEMENT") and not has_launcher:
        dist.barrier()
        theirs = listening()
        dist.barrier()
        plain = bucketred.DDP(torch.nn.Linear(2, 2), transport="c10d")
        plain(torch.ones(2)).sum().backward()
    else:
        theirs = set()
    model = bucketred.DDP(torch.nn.Linear(2, 2), min_ranks=1, transport="c10d")
    for step in model.steps():
        if step == 1 and dist.get_rank() == 1 and "--lose" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(2)).sum().backward()
        if step > 1 and model.ranks == [0, 1]:
            break
        time.sleep(0.05)
    sys.stdout.write("".join(f"listens at {each}\\n" for each in listening() - theirs))
    dist.barrier(model.member_group)

work("BUCKETRED_JOB_ID" in os.environ)
"""

OURS = "-m bucketred run --nproc-per-node=2"


@pytest.mark.parametrize(
    "command",
    [
        f"{OURS} --standalone train.py --lose",
        f"{OURS} --master-addr={HOST} --master-port=29511 train.py",
        f"{OURS} --rdzv-backend=c10d --rdzv-endpoint={HOST}:29411 train.py",
        "-m torch.distributed.run --nproc-per-node=2 --master-port=29511 train.py",
    ],
)
def test_every_port_that_we_open_is_on_loopback(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    prefix = [*network.isolated(), "--uts", "sh", "-c", SET_UP, "sh"]
    unset = ["env", "-u", "GLOO_SOCKET_IFNAME"]
    done = commands.python(*command.split(), cwd=tmp_path, prefix=[*prefix, *unset])
    assert done.returncode == 0, done.stderr
    hosts = re.findall(r"listens at (\w+):", done.stdout)
    assert len(hosts) >= 6 and set(hosts) == {LOOPBACK}, done.stdout
