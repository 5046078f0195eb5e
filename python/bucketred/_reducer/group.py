"""The native group that all wrappers of one process group share."""

import sys
import time
import weakref

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm.agreement import agree
from bucketred._comm.identity import digest_of, is_replacement
from bucketred._comm.membership import Membership, MembershipRule, Solo, broken_groups
from bucketred._comm.rendezvous import Meeting, meet
from bucketred._errors import Error, MismatchError
from bucketred._reducer.join_sync import JoinSync
from bucketred._util import forks

_Key = tuple[dist.ProcessGroup, int, str | None, MembershipRule]
_shared: "weakref.WeakValueDictionary[_Key, ReducerGroup]" = weakref.WeakValueDictionary()
_ALL_RANKS = MembershipRule()
_SECONDS_BETWEEN_LOOKS = 1.0


class ReducerGroup:
    """The wrappers of one process group and one membership rule, whose rounds run together.

    It lives, with its communicators and their threads, for as long as one of its wrappers does. The
    user's thread and autograd's call it, never at once. Making one is collective.
    """

    def __init__(self, membership: Membership) -> None:
        self.native = membership.open()
        self.membership, self.mesh = membership, membership.mesh
        self.abort_signal = membership.abort_signal
        self.stall_inspector = membership.stall_inspector  # None only if it is solo.
        if self.stall_inspector:
            self.stall_inspector.rank_status.follow(self.native)
        self.join_sync = JoinSync(self.native)
        self.latest_forward = object()  # A new object at each forward.
        forks.never_destroy_in_child(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that made it."""
        return forks.is_inherited(self)

    @property
    def is_solo(self) -> bool:
        return isinstance(self.membership, Solo)

    @staticmethod
    def of(
        process_group: dist.ProcessGroup,
        device: torch.device,
        rule: MembershipRule = _ALL_RANKS,
        stall_seconds: object = None,
    ) -> "ReducerGroup":
        """Collective. The last wrapper may have been collected on some ranks only, so the ranks
        must agree on whether there is a group already. If their rules differ, they get one that
        nothing else shares, on which the caller's `agree` says how they differ."""
        old, key = ReducerGroup.existing(process_group, rule), _key(process_group, rule)
        if old and (old.is_inherited or old.native.is_broken()):
            old = None
        if old and old.membership.survives_loss and (old.membership.generation or is_replacement()):
            return old  # The user's group has lost a rank, so the ranks cannot meet on it.
        if is_replacement():
            # It can join only one membership. The rule of all ranks refuses it.
            has_one = any(each.membership.survives_loss for each in _shared.values())
            membership = (_ALL_RANKS if has_one else rule).start_as_replacement(process_group)
        elif process_group in broken_groups:
            raise Error(
                "This process group has lost a rank, and the wrappers that went on without it are "
                "gone, so the ranks cannot meet. Keep the old wrapper until the new one is made, "
                "and give both the same min_ranks, peer_timeout and transport."
            )
        else:
            token = digest_of(old.mesh.name) if old else 0
            met = _meet(process_group, device, token, rule.digest(), stall_seconds)
            if not met.has_one_digest:
                return ReducerGroup(Membership(process_group, met.mesh))
            if old and met.has_one_token:
                return old
            membership = rule.start(process_group, device, met.mesh)
        new = _shared[key] = ReducerGroup(membership)
        return new

    @staticmethod
    def existing(process_group: dist.ProcessGroup, rule: MembershipRule) -> "ReducerGroup | None":
        return _shared.get(_key(process_group, rule))

    def uses_shared_memory(self, transport: str) -> bool:
        return self.membership.uses_shared_memory(self.native, transport)

    def begin_forward(self, wrapper: int, trains: bool = False) -> bool:
        self.latest_forward = object()
        return self.native.begin_forward(wrapper, trains)

    def abort_step(self, wrapper: int) -> None:
        """Voids the step, unless the error being handled has done so already.

        A step can fail before its forward, right after a voided one. Only the error tells the two
        apart, and it also tells a second handler of one error from a second error.
        """
        errors: list[BaseException] = []  # The one being handled, and those behind it.
        step, error = self.latest_forward, sys.exc_info()[1]
        while error is not None and id(error) not in map(id, errors):
            errors.append(error)
            error = error.__cause__ or error.__context__
        if any(id(step) in vars(error).get("_bucketred_steps", {}) for error in errors):
            return
        voided = self.native.take_voided()
        causes = (
            _compat.is_in_backward(error) if voided == _C.Voided.here else isinstance(error, Error)
            for error in errors
        )
        if voided == _C.Voided.no or (errors and not any(causes)):
            self.native.abort_step(wrapper, _C.Cause.user)
        if errors:
            vars(errors[0]).setdefault("_bucketred_steps", {})[id(step)] = step


class _Awaited(Exception):
    """Other ranks wait for this one in the `ReducerGroup` that is its argument."""


def _meet(
    group: dist.ProcessGroup, device: torch.device, token: int, digest: int, stall_seconds: object
) -> Meeting:
    """A collective on the user's group cannot tell that the other ranks are in another call. So a
    rank that waits there asks whether they wait for it on our channel, and if so goes there."""
    due = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def check() -> None:
        nonlocal due
        if time.monotonic() > due:
            for key, each in list(_shared.items()):
                is_ours = key[0] is group and not each.is_inherited
                if is_ours and each.stall_inspector and each.stall_inspector.is_awaited():
                    raise _Awaited(each)
            due = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    try:
        return meet(group, device, token, digest, stall_seconds, check)
    except _Awaited as awaited:
        other = awaited.args[0]
    agree(other.native, "bucketred.DDP(...) or shard(...) for another model")
    raise MismatchError("Only some ranks have wrapped this model. Wrap it on every rank.")


def _key(process_group: dist.ProcessGroup, rule: MembershipRule) -> _Key:
    """A process group may change its ranks: a `member_group` does, and one that is reconfigured."""
    return process_group, process_group.size(), _compat.configuration_of(process_group), rule
