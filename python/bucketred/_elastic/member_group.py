"""The process group that `DDP.member_group` lends to the user."""

import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from bucketred import _C

_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier|send|recv)"
    r"|_(start|end)_coalescing"
)


class MemberGroup(dist.ProcessGroup):
    """Its communicators belong to their generation, which alone ends them.

    Torch ends every group that it lists, as in `destroy_process_group()`, while the watcher's
    thread may abort this one at any moment. NCCL survives only one of the two.
    """

    plain: dist.ProcessGroup  # It has the same back ends, and runs the collectives.
    abort_signal: _C.AbortSignal
    aborter: _C.Aborter | None = None

    def shutdown(self) -> None:
        """Torch only takes it off its lists."""

    def abort(self) -> None:
        """Ends the generation, so the next round or step makes a new group."""
        self.abort_signal.trip("The member_group was aborted.")
        _C.sever(self)
        if self.aborter:
            self.aborter.start()


def _passed_on(name: str) -> Callable[..., Any]:
    """Torch runs a subclass's inherited collectives with the GIL held. A launch that blocks would
    stop the watcher's thread, and Gloo's launch waits for a thread that may want the GIL.

    The call is always asynchronous, and torch's functions then wait for its work. On NCCL a
    synchronous call has none, so an abort would leave garbage in silence. The wait raises.
    """

    def collective(group: MemberGroup, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if hasattr(argument, "asyncOp"):
                argument.asyncOp = True
        return getattr(group.plain, name)(*args, **kwargs)

    return collective


for _name in filter(_COLLECTIVE.match, vars(dist.ProcessGroup)):
    setattr(MemberGroup, _name, _passed_on(_name))
