"""A store in a process of its own, so that the loss of no worker's host takes it away."""

import signal
import socket
import time

import torch.distributed as dist

from bucketred._errors import Error


def serve(host: str | None, port: int) -> None:
    """Returns at SIGINT or SIGTERM."""
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.default_int_handler)
    listener = _listen(host, port, "Give another --port or --host.")
    port = listener.getsockname()[1]
    try:
        store = dist.TCPStore(
            host or "localhost", port, is_master=True, master_listen_fd=listener.detach()
        )
        print(f"The store listens at {host or socket.gethostname()}:{store.port}", flush=True)
        while True:
            time.sleep(1)  # Not pause(): the signal may go to one of torch's threads.
    except KeyboardInterrupt:
        pass


def open_for_job(host: str | None, port: int, address: str) -> dist.TCPStore:
    """A store that torch's rendezvous takes in place of opening its own on that port.

    Args:
        host: The one address to listen on, or None for all.
        address: Where this process reaches it.
    """
    if not 0 <= port < 65536:
        raise ValueError(f"The job's port is {port}. Give one from 0 to 65535.")
    listener = _listen(
        host, port, "If another job has it, give this one its own --master-port or --rdzv-endpoint."
    )
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _listen(host: str | None, port: int, fix: str) -> socket.socket:
    """Left to itself, torch listens on every interface, whichever host it is given."""
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in (host or "") else socket.AF_INET
        return socket.create_server((host or "", port), family=family)
    except OSError as error:
        raise Error(
            f"Cannot listen on port {port} of {host or 'this host'}: {error.strerror}. {fix}"
        ) from error
