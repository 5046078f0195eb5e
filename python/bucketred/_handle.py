"""One module's membership of a link."""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from bucketred import _C
from bucketred._errors import Error
from bucketred._link import Link
from bucketred._owner import Owner

_open: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """While it lives, the module's gradients are reduced. Making one is collective."""

    def __init__(self, link: Link, owner: Owner, options: _C.Options) -> None:
        for other in list(_open):
            if other._owner.module is owner.module:
                other.close()
        self._owner: Owner = owner
        self._link: Link | None = link
        self._id = link.native.add(owner, options)
        self.sinks = link.native.sinks(self._id)
        self._leave = weakref.finalize(self, _leave, link, self._id)
        _listen_for_registrations()
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self._leave()
        self._link = None

    @property
    def link(self) -> Link:
        if self._link is None:
            raise Error("This module has been wrapped again. Use the newer bucketred.DDP.")
        return self._link

    def begin_forward(self, needs_round: bool) -> None:
        if self._link and not self._link.begin_forward(self._id) and needs_round:
            raise Error(
                "Another rank has deleted this bucketred.DDP, so it no longer reduces. Keep the "
                "wrapper on every rank, or wrap the module again on all of them."
            )

    def await_abort(self) -> None:
        if self._link and not self._link.is_inherited:
            self._link.native.await_abort()

    def reduce(self) -> None:
        self.link.native.reduce(self._id)

    def abort_step(self) -> None:
        self.link.abort_step(self._id)

    def stats(self) -> dict[str, Any]:
        return self.link.native.stats(self._id)

    def on_registration(
        self, parent: nn.Module, name: str, child: nn.Module | nn.Parameter
    ) -> None:
        link = self._link
        if link and not link.is_inherited and (parameters := self._owner.adopt(parent, child)):
            link.native.anticipate(self._id, f"{id(parent)}.{name}", parameters)


def _leave(link: Link, wrapper: int) -> None:
    if not link.is_inherited:
        link.native.close(wrapper)


@functools.cache
def _listen_for_registrations() -> None:
    """A round finds new parameters by itself, but something has to start it. With adapters added to
    a frozen module that is then called around its wrapper, only they can.

    The hooks are never removed: the collector could do that while torch iterates over them.
    """

    def on_registration(parent: nn.Module, name: str, child: Any) -> None:
        if child is not None and not torch.compiler.is_compiling():
            for handle in list(_open):
                handle.on_registration(parent, name, child)

    nn.modules.module.register_module_parameter_registration_hook(on_registration)
    nn.modules.module.register_module_module_registration_hook(on_registration)
