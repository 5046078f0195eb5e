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
    # Left to itself, torch listens on every interface, whichever host it is given.
    listener = _listen(host, port)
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


def _listen(host: str | None, port: int) -> socket.socket:
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in (host or "") else socket.AF_INET
        return socket.create_server((host or "", port), family=family)
    except OSError as error:
        raise Error(
            f"Cannot listen on port {port} of {host or 'this host'}: {error.strerror}. "
            "Give another --port or --host."
        ) from error
