"""One module's part in a `ReducerGroup`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from bucketred import _C, _compat
from bucketred._comm.agreement import Problem, agree
from bucketred._errors import Error, StepAborted
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.owner import Owner

_open: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_AS_IS = _C.Route(None, hooked=False)
_LONGEST_LACK = 400


class Handle:
    """While it lives, the module's gradients are reduced. Making one is collective."""

    def __init__(
        self, group: ReducerGroup, owner: Owner, options: _C.Options, route: _C.Route = _AS_IS
    ) -> None:
        if other := handle_of(owner.module):
            other.give_way()
        self.owner: Owner = owner
        self.is_replaced: bool = False
        self.settings: dict[str, object] = {}  # Those that all ranks must share.
        self._group: ReducerGroup | None = group
        self._rider = [0, 0, 0, 0]
        self._kept_rider: dict[int, list[int]] = {}  # See `keeping_riders`.
        try:
            self.number = group.native.add(owner, options, route)
        except Error:
            if other:
                other.owner.start_over()
            raise
        self._output_hooks = group.native.output_hooks(self.number)
        self._leave = weakref.finalize(self, _leave, group, self.number)
        _listen_for_registrations()
        optimizer_steps.listen()
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)
        self._leave()
        self._group = None

    def give_way(self) -> None:
        """To a newer handle."""
        self.close()
        self.is_replaced = True

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def check_open(self) -> ReducerGroup:
        if self._group is None:
            raise Error(
                "This module has been wrapped again, or the wrapper's hooks were removed. Use a "
                "newer bucketred.DDP."
            )
        return self._group

    @property
    def group(self) -> ReducerGroup:
        return self.check_open()

    @property
    def output_hooks(self) -> _C.OutputHooks:
        return (self._successor() or self)._output_hooks

    def _successor(self) -> "Handle | None":
        """A replaced wrapper may still be called. Its forwards then count for the newer one."""
        return handle_of(self.owner.module) if self.is_replaced else None

    def begin_forward(self, needs_round: bool, is_local: bool) -> None:
        group = self._group
        if group is None:
            if successor := self._successor():
                successor.begin_forward(needs_round, is_local)
            elif self.is_replaced and needs_round and not is_local:
                raise Error(
                    "This module has been wrapped again, and the newer wrapper deleted, so nothing "
                    "would reduce its gradients. Keep the newer wrapper, or wrap the module again."
                )
            return
        if not group.begin_forward(self.number, self.owner.module.training) and needs_round:
            raise Error(
                "Another rank has deleted this bucketred.DDP, so it no longer reduces. Keep the "
                "wrapper on every rank, or wrap the module again on all of them."
            )
        trains = needs_round or self.owner.module.training
        if group.join_sync.is_open and trains and not _compat.is_backward_running():
            group.join_sync.before_forward(self.number, is_local and needs_round)

    def end_forward(self, has_gradients: bool) -> None:
        if self._group:
            self._group.end_forward(has_gradients)

    def await_abort(self) -> None:
        if self._group and not self._group.is_inherited:
            self._group.native.await_abort()

    def reduce(self) -> None:
        self.group.native.reduce(self.number)

    def abort_step(self) -> None:
        self.group.abort_step(self.number)

    def fail_round(self) -> None:
        """Runs the round of a backward that has raised on this rank."""
        self.group.native.abort_step(self.number, _C.Cause.backward)

    def assemble(self) -> None:
        """Returns once all ranks are here, and every gradient to be sharded has been."""
        self.group.native.assemble(self.number)

    def agree(self, call: str, mine: Any = None, problem: Problem = None) -> list[Any]:
        """As the function, for a call on this wrapper. A lack of memory voids the step."""
        if isinstance(problem, torch.OutOfMemoryError):
            problem = StepAborted(str(problem).partition("\n")[0][:_LONGEST_LACK])
        same = {"The wrapper's number": self.number}
        advice = f"The ranks have called {call} for different models. Keep one order on every rank."
        try:
            by_rank = agree(
                self.group.native, call, mine, same=same, problem=problem, advice=advice
            )
        except StepAborted:
            for handle in handles_of(self.group):
                handle.owner.clear_gradients()
            raise
        return list(by_rank.values())

    def set_rider(self, words: Sequence[int]) -> None:
        """Three unsigned 64-bit words that this rank puts in every ledger from now on."""
        self._rider[:3] = words
        self.group.native.set_rider(self.number, self._rider)

    def rider(self) -> list[int]:
        """The OR of all ranks' words in the latest ledger. The fourth is the mark."""
        native = self.group.native
        kept = self._kept_rider and self._kept_rider.get(native.rounds_run())
        return kept or native.merged_rider(self.number)

    @contextlib.contextmanager
    def marking_rider(self) -> Iterator[None]:
        native, self._rider[3] = self.group.native, 1
        native.set_rider(self.number, self._rider)
        try:
            yield
        finally:
            self._rider[3] = 0
            native.set_rider(self.number, self._rider)

    def is_rider_marked(self) -> bool:
        """Whether any rank's was, in the latest ledger."""
        return bool(self.rider()[3])

    def habits(self) -> list[int]:
        """What this rank has learned from earlier rounds, for `resume`, which is collective."""
        return self.group.native.habits(self.number)

    def resume(self, habits: list[int]) -> None:
        self.group.native.resume(self.number, habits)

    def shards(self) -> list[_C.Shard]:
        return self.group.native.shards(self.number)

    def update(self, shards: list[_C.Shard], step: Callable[[int, int], None]) -> None:
        """Calls `step` for a range of the shards at a time, and gathers the weights."""
        self.group.native.update(self.number, shards, step)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """In place, for a sharded model."""
        values = tensor.data.contiguous()
        self.group.native.broadcast(self.number, values.view(-1), source)
        if not tensor.is_contiguous():
            tensor.data.copy_(values)

    def set_route(self, route: _C.Route) -> None:
        self.group.native.set_route(self.number, route)

    def sync_values(self, source: int) -> None:
        self.group.native.sync_values(self.number, source)

    def last_arrived(self) -> list[str]:
        return self.group.native.last_arrived(self.number)

    def stats(self, detail: bool = False) -> dict[str, Any]:
        return self.group.native.stats(self.number, detail)

    def on_registration(
        self, parent: nn.Module, name: str, child: nn.Module | nn.Parameter
    ) -> None:
        group = self._group
        if group and not group.is_inherited and (parameters := self.owner.adopt(parent, child)):
            group.native.anticipate(self.number, f"{id(parent)}.{name}", parameters)


def handle_of(module: nn.Module) -> Handle | None:
    return next((handle for handle in _open if handle.owner.module is module), None)


def close_inside(module: nn.Module) -> None:
    """Those of its submodules would reduce too, such as that of a base which PEFT has wrapped."""
    parts = {id(part) for part in module.modules() if part is not module}
    for handle in [handle for handle in _open if id(handle.owner.module) in parts]:
        handle.give_way()


def handles_of(group: ReducerGroup) -> list[Handle]:
    return [handle for handle in _open if handle._group is group]


@contextlib.contextmanager
def keeping_riders(group: ReducerGroup) -> Iterator[None]:
    """Around a checkpoint's empty round. A signal handler may save between a round's end and this
    rank's look at its rider, and all ranks must go by the same."""
    riders = {handle: handle.rider() for handle in handles_of(group)}
    yield
    for handle, rider in riders.items():
        handle._kept_rider = {group.native.rounds_run(): rider}


def announce_ranks(group: ReducerGroup) -> None:
    """Tells the group's wrappers if its ranks have changed."""
    lost, joined = group.membership.take_change()
    if lost or joined:
        for handle in sorted(handles_of(group), key=lambda handle: handle.number):
            handle.owner.note_ranks(lost, joined)


def _leave(group: ReducerGroup, wrapper: int) -> None:
    if not group.is_inherited:
        group.native.close(wrapper)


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
