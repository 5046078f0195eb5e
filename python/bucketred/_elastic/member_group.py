"""The process group that `DDP.member_group` lends to the user."""

import contextvars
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


class _Asynchronous:
    """A collective method that always returns a work, for which torch's functions then wait.

    On NCCL a synchronous call has none, so an abort would leave garbage in silence. The wait blocks
    the host, and raises.
    """

    # Torch's C++ looks for overrides in Python, and must find none while it serves one.
    _is_inside = contextvars.ContextVar("is_inside", default=False)

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, group: MemberGroup | None, owner: type | None = None) -> Any:
        bound = self._method.__get__(group, owner)
        if group is None or self._is_inside.get():
            return bound

        def collective(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                if hasattr(argument, "asyncOp"):
                    argument.asyncOp = True
            token = self._is_inside.set(True)
            try:
                return bound(*args, **kwargs)
            finally:
                self._is_inside.reset(token)

        return collective


for _name in filter(_COLLECTIVE.match, vars(dist.ProcessGroup)):
    setattr(MemberGroup, _name, _Asynchronous(vars(dist.ProcessGroup)[_name]))
