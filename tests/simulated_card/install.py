"""Gives this process the cards. It runs once, as the last step of `import torch`."""

import ctypes
import importlib.util
import os
import sys
import threading
from datetime import timedelta
from types import ModuleType

import torch.distributed as dist

from simulated_card import batch_norm, cuda


def install() -> None:
    cards = _visible_cards()
    if cards == 0:
        return
    native = _load(os.environ["SIMULATED_CARD"])
    native.install(cards)
    cuda.install(native, cards)
    batch_norm.install()
    _install_nccl(native)
    _share_waits_at_signals(native)


def _visible_cards() -> int:
    cards = int(os.environ.get("SIMULATED_CARDS", 4))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    return sum(each.isdigit() and int(each) < cards for each in visible.split(","))


def _load(path: str) -> ModuleType:
    ctypes.CDLL(path, os.RTLD_GLOBAL)  # So that bucketred's extension finds `run_on_cuda`.
    spec = importlib.util.spec_from_file_location("_simulated_card", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _install_nccl(native: ModuleType) -> None:
    c10d = dist.distributed_c10d
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = native.ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = timedelta(minutes=10)


def _share_waits_at_signals(native: ModuleType) -> None:
    """A thread tells the others what it has waited for when it ends, or signals a condition, as
    futures, events and queues do."""
    notify, run = threading.Condition.notify, threading.Thread.run

    def share_and_notify(self: threading.Condition, n: int = 1) -> None:
        native.share_waits()
        notify(self, n)

    def run_and_share(self: threading.Thread) -> None:
        try:
            run(self)
        finally:
            native.share_waits()

    threading.Condition.notify = share_and_notify
    threading.Thread.run = run_and_share
