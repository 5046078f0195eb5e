"""The moments at which a rank can be told to send itself a signal."""

import os
import threading

from bucketred._elastic.communicators import ElasticCommunicators, _PollingStore
from bucketred._elastic.directory import Directory
from bucketred._elastic.membership import ElasticMembership
from bucketred._elastic.transfer.state import HostChannel

# A model reaches these by calling `reach`.
IN_MODEL = ["forward", "bucket", "ledger"]

_BEFORE = {
    "vote": (ElasticMembership, "hold"),
    "commit": (ElasticMembership, "commit"),
    "note": (Directory, "swap_note"),
    "proposal": (Directory, "swap_generation"),
    "connecting": (_PollingStore, "set"),
    "connected_in_part": (_PollingStore, "get"),
    "user_group": (ElasticCommunicators, "_construct_for_user"),
    "hand_over": (HostChannel, "send"),
}
IN_ROUND = [*IN_MODEL, "vote", "commit"]
IN_REGROUP = ["note", "proposal", "connecting", "connected_in_part", "user_group"]

_armed = {}


def arm(moment, number, tell=lambda: None):
    """The next time only. The ledger's signal is sent from a timer, while the rank waits there."""

    def fire():
        tell()
        os.kill(os.getpid(), number)

    _armed[moment] = threading.Timer(0.002, fire).start if moment == "ledger" else fire
    if moment in _BEFORE:
        kind, name = _BEFORE[moment]
        original = getattr(kind, name)

        def once(*args):
            setattr(kind, name, original)
            reach(moment)
            return original(*args)

        setattr(kind, name, once)


def disarm():
    _armed.clear()


def reach(moment):
    if fire := _armed.pop(moment, None):
        fire()
