"""The process group that `DDP.member_group` lends to the user."""

import torch.distributed as dist

from bucketred import _C


class MemberGroup(dist.ProcessGroup):
    """Its communicators belong to their generation, which alone ends them.

    Torch ends every group that it lists, as in `destroy_process_group()`, while the watcher's
    thread may abort this one at any moment. NCCL survives only one of the two.
    """

    tripwire: _C.Tripwire
    aborter: _C.Aborter | None = None

    def shutdown(self) -> None:
        """Torch only takes it off its lists."""

    def abort(self) -> None:
        """Ends the generation, so the next round or step makes a new group."""
        self.tripwire.trip("The member_group was aborted.")
        _C.sever(self)
        if self.aborter:
            self.aborter.start()
