"""The simulated card for tests: when they may skip, and ranks that have it."""

import contextlib
import multiprocessing.context
import os
from multiprocessing import forkserver, popen_forkserver
from unittest import mock

import pytest
import torch

import simulated_card
from simulated_card import build


def require():
    """Builds the card, or skips the test. CI on the card's torch release may not skip it."""
    if (reason := build.why_unavailable()) is None:
        build.library()
    elif os.environ.get("SIMULATED_CARD_REQUIRED") or (
        os.environ.get("CI") == "true" and build.has_torch_release()
    ):
        pytest.fail(f"This run must not skip the card's tests, but {reason}.", pytrace=False)
    else:
        pytest.skip(reason)


def assert_no_reports(has_lost_ranks=False):
    """For the end of a test on a rank. A launch that its peers never make shows here as a hang.

    Unless a kernel may be waiting for the dead, it syncs, so that the next test starts afresh.
    """
    if simulated_card.is_active():
        with contextlib.suppress(torch.distributed.DistBackendError):  # It comes with a report.
            simulated_card.await_collectives()
            for card in range(0 if has_lost_ranks else torch.cuda.device_count()):
                torch.cuda.synchronize(card)
        if reports := simulated_card.reports():
            raise AssertionError("\n".join(["The simulated card reports:", *reports]))


def needs_a_real_one(feature):
    if simulated_card.is_active():
        pytest.skip(f"the simulated card has no {feature}")


# The card has to be there before bucketred is imported, so its ranks need a fork server of their
# own. multiprocessing has only one, which it reaches through a global.
_server = forkserver.ForkServer()


class _Process(multiprocessing.context.ForkServerProcess):
    @staticmethod
    def _Popen(process):
        with (
            mock.patch.dict(os.environ, build.environment()),
            mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
        ):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # That is about the real cards.
            return popen_forkserver.Popen(process)


class ForkingContext(multiprocessing.context.ForkServerContext):
    Process = _Process

    def set_forkserver_preload(self, modules):
        _server.set_forkserver_preload(modules)
