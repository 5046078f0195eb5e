"""Keeps every port of a job on one host off the network."""

import argparse
import os
import uuid

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import DEFAULT_PORT
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from bucketred._cli.launch import store
from bucketred._comm.mesh import LOOPBACK_ADDRESS, LOOPBACK_INTERFACE
from bucketred._compat import launcher as compat
from bucketred._errors import Error


def confine(arguments: argparse.Namespace) -> dist.Store | None:
    """Changes torchrun's arguments. Returns the store that it has opened, for the caller to hold.

    Torch would listen on every interface, but takes a store that this process has on that port.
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
    server = store.open_for_job(LOOPBACK_ADDRESS, port, LOOPBACK_ADDRESS)
    arguments.standalone, arguments.rdzv_backend, arguments.node_rank = False, "static", 0
    arguments.rdzv_endpoint = f"{LOOPBACK_ADDRESS}:{server.port}"
    return server


def _open_rendezvous(arguments: argparse.Namespace) -> dist.Store | None:
    """Several jobs may share it, so another process may have opened it, here or elsewhere."""
    if not compat.would_host_rendezvous(arguments):
        return None
    port = parse_rendezvous_endpoint(arguments.rdzv_endpoint, DEFAULT_PORT)[1]
    try:
        server = store.open_for_job(LOOPBACK_ADDRESS, port, LOOPBACK_ADDRESS)
    except Error:
        server = None
    arguments.rdzv_endpoint = f"{LOOPBACK_ADDRESS}:{server.port if server else port}"
    return server
