"""The native group that all wrappers of one process group share."""

import itertools
import sys
import time
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.agreement import agree
from bucketred._comm.communicators import Communicators, Meeting, Site, meet
from bucketred._elastic.membership import Membership, broken_groups
from bucketred._elastic.terms import Terms, is_replacement
from bucketred._errors import Error, MismatchError
from bucketred._monitor.stall_inspector import StallInspector, patience_of
from bucketred._reducer.join_sync import JoinSync
from bucketred._util import forks

_Key = tuple[dist.ProcessGroup, str | None, Terms]
_by_group: "weakref.WeakValueDictionary[_Key, Link]" = weakref.WeakValueDictionary()
_PLAIN = Terms()
_SECONDS_BETWEEN_LOOKS = 1.0


class Link:
    """Lives, with its communicators and their threads, for as long as one of its wrappers does."""

    def __init__(
        self, site: Site | None, token: int = 0, membership: Membership | None = None
    ) -> None:
        """Without a site, it is for this rank alone."""
        self.site, self.membership = site, membership
        self.abort_signal = _C.AbortSignal()
        self._stall_inspector: StallInspector | None = None
        if membership:
            self.native, self._stall_inspector = (
                _C.Group.elastic(membership),
                membership.watcher.stall_inspector,
            )
        elif site:
            communicators = Communicators(site)
            self.native, self.abort_signal = _C.Group(communicators), communicators.abort_signal
            self._stall_inspector = communicators.stall_inspector
        else:
            self.native = _C.Group.solo()
        if self._stall_inspector:
            self._stall_inspector.rank_status.follow(self.native)
        self.join_sync = JoinSync(self.native)
        self._token = token
        self._shares_memory = False
        self.latest_forward = object()  # Another for each.
        self._generations = itertools.count()
        forks.never_destroy_in_child(self)

    @property
    def is_inherited(self) -> bool:
        return forks.is_inherited(self)

    @staticmethod
    def of(
        group: dist.ProcessGroup,
        device: torch.device,
        terms: Terms = _PLAIN,
        stall_seconds: object = None,
    ) -> "Link":
        """Collective. The last wrapper may have been collected on some ranks only, so the ranks
        must agree on whether there is a link. If their terms differ, it is one to say so on."""
        link = Link.existing(group, terms)
        if link and (link.is_inherited or link.native.is_broken()):
            link = None
        if link and link.membership and (link.membership.settled.number > 0 or is_replacement()):
            return link  # The user's group has lost a rank, and they cannot meet on it.
        if is_replacement():
            return Link._of_replacement(group, terms)
        if group in broken_groups:
            raise Error(
                "This process group has lost a rank, and the wrappers that went on without it are "
                "gone, so the ranks cannot meet. Keep the old wrapper until the new one is made, "
                "and give both the same min_ranks, peer_timeout and transport."
            )
        patience = patience_of(stall_seconds)
        met = _meet(group, device, link._token if link else 0, terms, patience)
        if link and met.has_one_token and met.has_one_digest:
            return link
        if not met.has_one_digest:
            return Link(Site.beside(group, f"bucketred/{met.name:x}"))
        site = Site.beside(group, f"bucketred/{met.name:x}", terms.peer_timeout, patience)
        membership = Membership.found(group, device, site, terms) if terms.min_ranks else None
        link = _by_group[_key(group, terms)] = Link(site, met.name, membership)
        return link

    @staticmethod
    def existing(group: dist.ProcessGroup, terms: Terms) -> "Link | None":
        return _by_group.get(_key(group, terms))

    @staticmethod
    def _of_replacement(group: dist.ProcessGroup, terms: Terms) -> "Link":
        if not terms.min_ranks or any(link.membership for link in _by_group.values()):
            raise Error(
                "This process is a replacement, and only a bucketred.DDP with min_ranks can take "
                "one in. Give every wrapper the same min_ranks, peer_timeout and transport."
            )
        site = Site.beside(group, "", terms.peer_timeout)
        link = _by_group[_key(group, terms)] = Link(
            site, 0, Membership.of_replacement(group, site, terms)
        )
        return link

    def check_is_inside(self, what: str) -> None:
        if self.membership and self.membership.is_outside:
            raise Error(
                f"This process is a replacement that has no trained weights yet, so it cannot "
                f"{what}. It gets them when its loop `for step in model.steps(...)` begins."
            )

    def uses_shared_memory(self, transport: str) -> bool:
        """For a wrapper that asks for this transport. Collective: the first time, it connects."""
        if self.membership:
            return False  # Each generation's one transport is chosen for all wrappers.
        if self.site and transport != "c10d" and not self._shares_memory:
            site, native = self.site, self.native
            if memory := shared_memory.connect_as_asked(transport, native, site, self.abort_signal):
                self.native.share_memory(memory)
                self._shares_memory = True
        return self._shares_memory and transport != "c10d"

    def report_stalls_after(self, seconds: float) -> None:
        """The newest wrapper decides for all."""
        if self._stall_inspector:
            self._stall_inspector.set_patience(seconds)

    def is_awaited_in_a_round(self) -> bool:
        return bool(self._stall_inspector and self._stall_inspector.is_awaited_in_a_round())

    def is_awaited(self) -> bool:
        return bool(self._stall_inspector and self._stall_inspector.is_awaited())

    def next_generation(self) -> int:
        """A number for naming subgroups. All ranks must draw it together."""
        return next(self._generations)

    def begin_forward(self, wrapper: int, trains: bool = False) -> bool:
        self.latest_forward = object()
        return self.native.begin_forward(wrapper, trains)

    def end_forward(self, has_gradients: bool) -> None:
        if self._stall_inspector:
            self._stall_inspector.rank_status.end_forward(has_gradients)

    def abort_step(self, wrapper: int) -> None:
        """Voids the step, unless the error being handled has done so already.

        A step can fail before its forward, right after a voided one. Only the error tells the two
        apart, and it also tells a second handler of one error from a second error.
        """
        errors, step = list(_errors_being_handled()), self.latest_forward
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
    """Other ranks wait for this one on the link that is its argument."""


def _meet(
    group: dist.ProcessGroup, device: torch.device, token: int, terms: Terms, patience: float
) -> Meeting:
    """The user's group has no headers. So a rank that waits there looks whether the others wait for
    it on a link, and if so goes to tell them."""
    due = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def check() -> None:
        nonlocal due
        if time.monotonic() > due:
            for key, link in list(_by_group.items()):
                if key[0] is group and not link.is_inherited and link.is_awaited():
                    raise _Awaited(link)
            due = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    try:
        return meet(group, device, token, terms.digest(), patience, check)
    except _Awaited as awaited:
        link = awaited.args[0]
    agree(link.native, "bucketred.DDP(...) or shard(...) for another model")
    raise MismatchError("Only some ranks have wrapped this model. Wrap it on every rank.")


def _key(group: dist.ProcessGroup, terms: Terms) -> _Key:
    return group, _compat.configuration_of(group), terms


def _errors_being_handled() -> Iterator[BaseException]:
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
