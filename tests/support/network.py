"""A host for each rank, as a network namespace on a bridge that a test can cut.

It is for a process that `isolated` has started, which has a network of its own to change.
"""

import ctypes
import itertools
import os
import shutil
import subprocess
import time

import pytest

_UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
_NEW_NETWORK = 0x40000000
_NOBODY = "02:00:00:00:00:ff"
STORE = -1  # In the place of a rank.


def isolated():
    """The start of a command. It skips the test where there can be no namespaces."""
    if not all(map(shutil.which, ["ip", "nsenter", "unshare"])):
        pytest.skip("needs iproute2 and util-linux")
    trial = [*_UNSHARE, "ip", "link", "add", "trial", "type", "bridge"]
    if subprocess.run(trial, capture_output=True, timeout=60).returncode:
        pytest.skip("needs user and network namespaces")
    return _UNSHARE


def _ip(*commands, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    lines = "\n".join(commands)
    command = [*enter, "ip", "-batch", "-"]
    subprocess.run(command, input=lines, text=True, check=True, capture_output=True, timeout=60)


def _address(rank):
    return f"10.77.0.{rank + 2}"


def _hardware(rank):
    return f"02:00:00:00:00:{rank + 2:02x}"


class Network:
    address_of_store = _address(STORE)

    def __init__(self):
        links = subprocess.check_output(["ip", "link", "show", "up"], timeout=60)
        assert not links, "This network is in use. Run the command under `unshare -Urn`."
        _ip(
            "link set lo up",
            f"link add hub address {_hardware(STORE)} type bridge",
            f"address add {self.address_of_store}/24 dev hub",
            "link set hub up",
        )
        self._processes, self._cables = {}, {}

    def plug_in(self, rank, process):
        """In the place of that rank's last host."""
        while os.readlink(f"/proc/{process}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.005)
        if old := self._cables.get(rank):  # It may have gone with its host.
            subprocess.run(["ip", "link", "delete", old], capture_output=True, timeout=60)
        self._processes[rank], self._cables[rank] = process, f"to{process}"
        _ip(
            f"link add to{process} type veth peer eth0 address {_hardware(rank)} netns {process}",
            f"link set to{process} master hub up",
        )
        _ip(
            "link set lo up",
            f"address add {_address(rank)}/24 dev eth0",
            "link set eth0 up",
            inside=process,
        )
        self._point([(other, rank) for other in (STORE, *self._processes) if other != rank], True)

    @staticmethod
    def move_in(await_cable):
        """On the rank."""
        assert ctypes.CDLL(None).unshare(_NEW_NETWORK) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        await_cable()

    def cut(self, side, others):
        """Packets between the two vanish, and no socket is told."""
        self._point(self._both_ways(side, others), False)

    def mend(self, side, others):
        self._point(self._both_ways(side, others), True)

    @staticmethod
    def _both_ways(side, others):
        return [*itertools.product(side, others), *itertools.product(others, side)]

    def _point(self, pairs, arrives):
        for source, group in itertools.groupby(sorted(pairs), key=lambda pair: pair[0]):
            commands = [
                f"neighbour replace {_address(target)} lladdr "
                f"{_hardware(target) if arrives else _NOBODY} nud permanent "
                f"dev {'hub' if source == STORE else 'eth0'}"
                for _, target in group
            ]
            try:
                _ip(*commands, inside=self._processes.get(source))
            except subprocess.CalledProcessError:
                if source == STORE or os.path.exists(f"/proc/{self._processes[source]}/ns/net"):
                    raise
