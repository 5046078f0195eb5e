"""The process group that `DDP.member_group` gives the user."""

import operator
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from bucketred import _C
from bucketred._comm.mesh import Communicator, Mesh
from bucketred._compat import elastic as compat
from bucketred._errors import Error


class MemberGroup(dist.ProcessGroup):
    """One process group over changing members. It has no back end of its own, and passes each call
    on to the communicator of the newest generation.

    That generation alone ends its communicator. Torch ends every group that it lists, as in
    `destroy_process_group()`, while the regrouper may abort the same one at any moment, and
    NCCL does not survive both.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg,arg-type]
        self._current: tuple[Communicator, Mesh, _C.AbortSignal] | None = None

    def __repr__(self) -> str:
        """Torch's errors for a group that it does not list show this."""
        about = _C.name_ranks(self._current[1].ranks) if self._current else in_no_group()
        return f"<member_group: {about}>"

    def follow(self, communicator: Communicator, mesh: Mesh, abort_signal: _C.AbortSignal) -> None:
        self._current = communicator, mesh, abort_signal
        if communicator.aborter:
            compat.keep_batches_whole(MemberGroup)
        self.register()

    def unfollow(self) -> None:
        compat.unregister(self)
        self._current = None

    def register(self) -> None:
        """Puts it on torch's lists, from which `destroy_process_group()` may have taken it."""
        if self._current:
            mesh = self._current[1]
            compat.register(self, mesh.ranks, mesh.store, mesh.backends.get("cuda", "gloo"))

    @property
    def plain(self) -> dist.ProcessGroup:
        """The group that runs the collectives of this generation."""
        if self._current is None:
            raise in_no_group()
        return self._current[0].group

    def shutdown(self) -> None:
        """Torch only takes it off its lists."""

    def abort(self) -> None:
        """Ends the generation, so the next round or step connects the members anew."""
        if self._current:
            communicator, _, abort_signal = self._current
            abort_signal.abort("The member_group was aborted.")
            _C.sever(communicator.group)
            if communicator.aborter:
                communicator.aborter.start()


def in_no_group() -> Error:
    return Error(
        "This rank is in no group now: it is a replacement whose loop over model.steps() "
        "has yet to begin, or it has raised PeerLost."
    )


def _passed_on(name: str) -> Callable[..., Any]:
    """The plain group also releases the GIL, which torch holds in a subclass's collectives. A
    launch that blocks with it would stop the regrouper, and Gloo's launch waits for a thread
    that may want the GIL.

    A collective is always asynchronous, and torch's functions then wait for its work. On NCCL a
    synchronous call has none, so an abort would leave garbage in silence. The wait raises.
    """

    def method(group: MemberGroup, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            if hasattr(argument, "asyncOp"):
                argument.asyncOp = True
        return getattr(group.plain, name)(*args, **kwargs)

    return method


for _name, _member in vars(dist.ProcessGroup).items():
    if _name in vars(MemberGroup) or _name.endswith("_"):  # Python's and pybind11's end in "_".
        continue
    if isinstance(_member, property):
        setattr(MemberGroup, _name, property(operator.attrgetter(f"plain.{_name}")))
    elif callable(_member) and not isinstance(_member, type | staticmethod):
        setattr(MemberGroup, _name, _passed_on(_name))
for _name, _method in compat.GETTERS_OF_A_GROUP.items():
    setattr(MemberGroup, _name, _method)
