"""The native group that all wrappers of one process group share."""

import ctypes
import itertools
import json
import os
import secrets
import sys
import weakref
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist

from bucketred import _C, _compat
from bucketred._communicators import Communicators, Site, backends_of
from bucketred._errors import Error, MismatchError

_by_group: "weakref.WeakValueDictionary[dist.ProcessGroup, Link]" = weakref.WeakValueDictionary()
_alive: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    """Lives, with its communicators and their threads, for as long as one of its wrappers does."""

    def __init__(self, site: Site, token: int = 0) -> None:
        self.site = site
        self.native = _C.Group(Communicators(site))
        self.is_inherited = False  # By a forked child, which has none of the threads.
        self._token = token
        self._step = object()
        self._generations = itertools.count()
        _alive.add(self)

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device) -> "Link":
        """Collective, and the only use that is ever made of the user's group.

        The last wrapper may have been collected on some ranks only, so the ranks must agree on
        whether there is a link. A new one gets a random name, since a store may still hold the
        keys of a run that was restarted.
        """
        link = _by_group.get(group)
        if link and link.native.is_broken():
            link = None
        backends = backends_of(group)
        if "cpu" in backends:
            device = torch.device("cpu")
        elif device.type not in backends:
            device = torch.device(next(iter(backends)))
        mine = torch.tensor([link._token if link else 0, secrets.randbits(62) + 1], device=device)
        gathered = [torch.empty_like(mine) for _ in range(group.size())]
        dist.all_gather(gathered, mine, group=group)
        tokens, proposals = torch.stack(gathered).t().tolist()
        if link is None or len(set(tokens)) > 1:
            link = Link(Site.beside(group, f"bucketred/{proposals[0]:x}"), proposals[0])
            _by_group[group] = link
        return link

    def agree(self, settings: Mapping[str, object] | Exception) -> None:
        """Raises on every rank unless all have the same settings, and none has an error instead."""
        failed = isinstance(settings, Exception)
        polled = self.native.poll(json.dumps(str(settings) if failed else settings))
        if isinstance(settings, Exception):
            raise settings
        answers = [(json.loads(text), _C.name_ranks(ranks)) for text, ranks in polled]
        for answer, ranks in answers:
            if isinstance(answer, str):
                raise Error(f"bucketred.DDP(...) failed on {ranks}: {answer}")
        for name in settings:
            if any(answer[name] != answers[0][0][name] for answer, _ in answers):
                values = " and ".join(f"{answer[name]} on {ranks}" for answer, ranks in answers)
                raise MismatchError(f"{name} is {values}. Pass the same value on every rank.")

    def next_generation(self) -> int:
        """A number for naming subgroups. All ranks must draw it together."""
        return next(self._generations)

    def begin_forward(self, wrapper: int) -> bool:
        self._step = object()
        return self.native.begin_forward(wrapper)

    def abort_step(self, wrapper: int) -> None:
        """Voids the step, unless the error being handled has done so already.

        A step can fail before its forward, right after a voided one. Only the error tells the two
        apart, and it also tells a second handler of one error from a second error.
        """
        errors = list(_errors_being_handled())
        if any(id(self._step) in vars(error).get("_bucketred_steps", {}) for error in errors):
            return
        voided = self.native.take_voided()
        causes = (
            _compat.is_in_backward(error) if voided == _C.Voided.here else isinstance(error, Error)
            for error in errors
        )
        if voided == _C.Voided.no or (errors and not any(causes)):
            self.native.abort_step(wrapper)
        if errors:
            vars(errors[0]).setdefault("_bucketred_steps", {})[id(self._step)] = self._step


def _errors_being_handled() -> Iterator[BaseException]:
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _disown_after_fork() -> None:
    """Destroying a link in a child would wait for threads that were not forked, so none ever is."""
    for link in _alive:
        link.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(link))
    _by_group.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
