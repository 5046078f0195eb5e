"""Two hosts, as namespaces with a name and a network each, and a slow cable between them.

The cable is a relay between two TUN devices, since not every kernel has netem. It is for a process
that `network.isolated` has started.
"""

import collections
import ctypes
import fcntl
import functools
import os
import select
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_NEW_NETWORK, _NEW_NAME = 0x40000000, 0x04000000
_SET_INTERFACE, _BARE_PACKETS = 0x400454CA, 0x1001
_PACKET_BYTES = 9000


def _found(number):
    """This thread moves to a new host. Returns its end of the cable, and its namespaces."""
    assert ctypes.CDLL(None).unshare(_NEW_NETWORK | _NEW_NAME) == 0, "Run under `unshare -Urn`."
    socket.sethostname(f"host{number}")
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, _SET_INTERFACE, struct.pack("16sH22x", b"eth0", _BARE_PACKETS))
    commands = [
        "link set lo up",
        f"address add 10.78.0.{number + 1}/24 dev eth0",
        f"link set eth0 mtu {_PACKET_BYTES} up",
    ]
    subprocess.run(
        ["ip", "-batch", "-"], input="\n".join(commands).encode(), check=True, timeout=60
    )
    return end, [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")]


def _move_to(namespaces):
    for path in namespaces:
        with open(path) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


class TwoHosts:
    """They last as long as this process. `delay` is in seconds, each way."""

    def __init__(self, delay):
        self.delay, self.bytes_carried = delay, 0
        founded = []
        for number in range(2):
            with ThreadPoolExecutor(1) as thread:
                founded.append(thread.submit(_found, number).result())
        ends, self._namespaces = zip(*founded, strict=True)
        threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def of_ranks(self, size):
        """For `job.run`: the first half of the ranks on one host, and the rest on the other."""
        paths = [[f"/proc/{os.getpid()}/fd/{each}" for each in host] for host in self._namespaces]
        return [functools.partial(_move_to, paths[2 * rank // size]) for rank in range(size)]

    def _relay(self, one, other):
        under_way = collections.deque()
        while True:
            patience = max(0, under_way[0][0] - time.monotonic()) if under_way else None
            for end in select.select([one, other], [], [], patience)[0]:
                packet = os.read(end, _PACKET_BYTES)
                under_way.append((time.monotonic() + self.delay, one + other - end, packet))
            while under_way and under_way[0][0] <= time.monotonic():
                self.bytes_carried += os.write(*under_way.popleft()[1:])
