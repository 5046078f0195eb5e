"""The process group that `DDP.member_group` lends to the user."""

import re
from typing import Any

import torch.distributed as dist

from bucketred import _C

_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier)"
)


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


def _make_asynchronous(name: str) -> None:
    """NCCL has no work for a synchronous call to wait for, so an abort would leave garbage in
    silence. Given a work, torch's functions wait for it, which blocks here, and raises."""

    def collective(self: MemberGroup, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if hasattr(argument, "asyncOp"):
                argument.asyncOp = True
        return getattr(dist.ProcessGroup, name)(self, *args, **kwargs)

    # By this name pybind11 knows that the override is calling its base, and must not run again.
    collective.__code__ = collective.__code__.replace(co_name=name)
    setattr(MemberGroup, name, collective)


for _name in filter(_COLLECTIVE.match, vars(dist.ProcessGroup)):
    _make_asynchronous(_name)
