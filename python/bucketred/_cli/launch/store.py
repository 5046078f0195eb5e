"""The stores that the launcher opens, and its waits for those that others open."""

import argparse
import contextlib
import os
import signal
import socket
import time
import uuid

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from bucketred._comm.identity import split_address
from bucketred._comm.mesh import LOOPBACK_ADDRESS, LOOPBACK_INTERFACE
from bucketred._compat import launcher as compat
from bucketred._errors import Error

_PORT_FIX = "If another job has it, give this one its own --master-port or --rdzv-endpoint."
_START_SECONDS = 20.0  # One job script may start both the store and its agents.


def open_store(
    port: int, host: str | None = LOOPBACK_ADDRESS, address: str = "", fix: str = _PORT_FIX
) -> dist.TCPStore:
    """Torch's rendezvous takes it in place of opening its own on that port.

    Args:
        host: The one address to listen on, or None for all. Left to itself, torch listens on every
            interface, whichever host it is given.
        address: Where this process reaches it, if not at `host`.
    """
    if not 0 <= port < 65536:
        raise ValueError(f"The job's port is {port}. Give one from 0 to 65535.")
    try:
        is_dual = host is None and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in (host or "") else socket.AF_INET
        listener = socket.create_server((host or "", port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        raise Error(
            f"Cannot listen on port {port} of {host or 'this host'}: {error.strerror}. {fix}"
        ) from error
    address, port = address or host or "localhost", listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def serve(host: str | None, port: int) -> None:
    """`bucketred store`, which outlives any worker's host. Returns at SIGINT or SIGTERM."""
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        store = open_store(port, host, fix="Give another --port or --host.")
        print(f"The store listens at {host or socket.gethostname()}:{store.port}", flush=True)
        while True:
            time.sleep(1)  # Not pause(): the signal may go to one of torch's threads.


def wait_for(address: str, seconds: float = _START_SECONDS, fix: str = "") -> None:
    deadline = time.monotonic() + seconds
    fix = fix or f"Start `bucketred store --port {split_address(address)[1]}` on that host."
    while not is_listening(address):
        if time.monotonic() > deadline:
            raise Error(f"No store has answered at {address} for {seconds:.0f} s. {fix}")
        time.sleep(0.2)


def is_listening(address: str) -> bool:
    """torch's client would try again until its timeout."""
    try:
        socket.create_connection(split_address(address), timeout=5).close()
    except OSError:
        return False
    return True


def confine_to_loopback(arguments: argparse.Namespace) -> dist.Store | None:
    """Changes torchrun's arguments, to keep every port of a job on one host off the network.

    Returns the store that it has opened, for the caller to hold.
    """
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = os.environ.get(name) or LOOPBACK_INTERFACE
    arguments.local_addr = LOOPBACK_ADDRESS
    if arguments.rdzv_backend == "c10d" and not arguments.standalone:
        return _open_rendezvous(arguments)
    if arguments.rdzv_backend != "static" and not arguments.standalone:
        return None
    port = arguments.master_port
    if arguments.rdzv_endpoint and not arguments.standalone:
        if (port := parse_rendezvous_endpoint(arguments.rdzv_endpoint, -1)[1]) < 0:
            raise ValueError(f"--rdzv-endpoint is {arguments.rdzv_endpoint!r}. Give HOST:PORT.")
    elif arguments.standalone or port is None:
        port, arguments.rdzv_id = 0, str(uuid.uuid4())
    server = open_store(port)
    arguments.standalone, arguments.rdzv_backend, arguments.node_rank = False, "static", 0
    arguments.rdzv_endpoint = f"{LOOPBACK_ADDRESS}:{server.port}"
    return server


def _open_rendezvous(arguments: argparse.Namespace) -> dist.Store | None:
    """Several jobs may share it, so another process may have opened it, here or elsewhere."""
    if not compat.would_host_rendezvous(arguments):
        return None
    port = parse_rendezvous_endpoint(arguments.rdzv_endpoint, DEFAULT_PORT)[1]
    try:
        server = open_store(port)
    except Error:
        server = None
    arguments.rdzv_endpoint = f"{LOOPBACK_ADDRESS}:{server.port if server else port}"
    return server
