"""The monitor of peers, with its stall inspector. See [Note: heartbeats]."""

from bucketred import _C
from bucketred._monitor.stall_inspector import StallInspector


class PeerMonitor(_C.PeerMonitor):
    """It opens a port, and watches nobody until a membership rule says whom. The rule also gives
    the stall inspector the addresses of all ranks. Any thread may use it."""

    def __init__(
        self, secret: int, rank: int, token: int, peer_timeout: float | None, stall_seconds: float
    ) -> None:
        super().__init__(secret, token, peer_timeout)
        self.stall_inspector = StallInspector(self.rank_status, rank, secret, stall_seconds)
