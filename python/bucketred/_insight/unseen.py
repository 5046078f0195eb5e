"""Warns once of an optimizer's step on gradients that no round has seen.

[Note: witnesses]
A pass over all parameters would be a large part of the step of a model of tiny tensors. So a round
notes the gradients of a few, its witnesses, and the next round moves on to others. A step compares
those, and reads two flags. Only a step that is suspect gets a look at the optimizer's parameters
and at their values. An optimizer that keeps passing such looks gets them ever more rarely, for as
long as the flags are the same: a harmless habit must not hide one step after `no_sync()`.

Witnesses refer weakly to their gradients, because a gradient that is kept loses its bucket.
"""

import functools
import os
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch.optim import Optimizer

from bucketred import _compat, _optimizer_steps
from bucketred._foreign import is_capturing
from bucketred._handle import Handle

_LONGEST_PAUSE = 250  # So that the period is prime, and no habit falls between the looks.
_COMPARED = 1 << 16  # Elements of a gradient.

_LOCAL = (
    "It is left from a backward that stayed local: one inside no_sync(), or of a forward inside "
    "it. Run the last forward and backward of a step outside no_sync(), or call model.reduce() on "
    "every rank before the step."
)
_BY_HAND = (
    "It was assigned to .grad by hand. Unless it is the same on all ranks already, call "
    "model.reduce() on every rank between the assignment and the step."
)
_IN_A_HOOK = (
    "The step runs in a hook during backward, before the mean exists. Step after backward() has "
    "returned, or use torch's _apply_optimizer_in_backward, whose steps bucketred runs on the mean."
)

_Witness = tuple[torch.Tensor, "weakref.ref[torch.Tensor] | None"]  # A parameter, and its gradient.


@dataclass
class _Looks:
    """At one optimizer's steps, under one state of the two flags."""

    clean: int = 0
    pause: int = 0


@dataclass
class _Record:
    """Of one optimizer."""

    alive: "weakref.ref[Optimizer]"
    groups: int = -1
    ids: frozenset[int] = frozenset()  # Of its parameters.
    round: int = 0  # The last one before its last step.
    looks: dict[tuple[bool, bool], _Looks] = field(default_factory=lambda: defaultdict(_Looks))


class UnseenGradients:
    """One wrapper's. The user's thread and autograd's call it, never at once."""

    def __init__(self) -> None:
        self._handle: weakref.ref[Handle] | None = None  # None while it does not watch.
        self._has_warned = False
        self._parameters: list[torch.Tensor] = []
        self._witnesses: dict[int, _Witness] = {}
        self._versions: dict[int, int] = {}  # Of their gradients, before any local backward.
        self._records: dict[int, _Record] = {}
        self._rounds = self._rounds_of_roster = 0
        self._finished_backward: int | None = None
        self._may_be_local = self._is_in_comm_hook = False

    def watch(self, handle: Handle) -> None:
        """The gradients that are there count as seen: `attach` keeps those of a stock wrapper."""
        if self._has_warned:
            return
        self._handle = weakref.ref(handle)
        self._list_parameters(handle)
        self._witnesses = _witness(self._parameters)
        _listen_for_steps()
        others = (each for each in _watching if each() not in (None, self))
        _watching[:] = [*others, weakref.ref(self)]

    def _list_parameters(self, handle: Handle) -> None:
        self._parameters = list(handle.owner.replicated.values())
        self._rounds_of_roster = 0

    def note_no_sync(self, is_inside: bool) -> None:
        """Where it begins, and at each forward."""
        if is_inside and self._handle and not self._may_be_local:
            self._versions = {key: _version_of(each) for key, each in self._witnesses.items()}
        self._may_be_local |= is_inside

    def note_comm_hook(self) -> None:
        """It may step an optimizer itself. The round ends right after it."""
        self._is_in_comm_hook = True

    def note_sync(self, roster_changed: bool) -> None:
        """At the end of `join()`, which is about to put older gradients back."""
        self._witnesses = {}
        if roster_changed and (handle := self._handle and self._handle()):
            self._list_parameters(handle)

    def note_round(self, roster_changed: bool, is_in_no_sync: bool) -> None:
        if self._handle is None:
            return
        if roster_changed and (handle := self._handle()):
            self._list_parameters(handle)
        self._witnesses = _witness(_window(self._parameters, self._rounds_of_roster))
        self._rounds += 1
        self._rounds_of_roster += 1
        self._finished_backward = _compat.running_backward()
        self._may_be_local = self._is_in_comm_hook = False
        if is_in_no_sync:
            self.note_no_sync(True)

    def check(self, optimizer: Optimizer) -> None:
        handle = self._handle() if self._handle else None
        if handle is None or self._is_in_comm_hook:
            return
        record, witnesses = self._record_of(optimizer), self._witnesses
        follows_round, record.round = record.round != self._rounds, self._rounds
        replaced = []
        for key in witnesses if len(witnesses) < len(record.ids) else record.ids:
            if key not in witnesses or key not in record.ids:
                continue
            parameter, noted = witnesses[key]
            gradient = parameter.grad
            if gradient is not None and (noted is None or noted() is not gradient):
                replaced.append(parameter)
        is_early = _compat.running_backward() not in (None, self._finished_backward)
        if follows_round and not (replaced or is_early or self._may_be_local):
            return
        if not handle.is_open or handle.link.is_inherited or is_capturing():
            return

        looks = record.looks[is_early, self._may_be_local]
        if looks.pause:
            looks.pause -= 1
        elif found := self._look(handle, optimizer, replaced, follows_round, is_early):
            return self._warn(handle, optimizer, *found)
        else:
            looks.clean += 1
            looks.pause = min(looks.clean**2 // 16, _LONGEST_PAUSE)
        witnesses.update(_witness(replaced))

    def _record_of(self, optimizer: Optimizer) -> _Record:
        key, records = id(optimizer), self._records
        record = records.get(key)
        if record is None:
            record = records[key] = _Record(weakref.ref(optimizer, lambda _: records.pop(key)))
        if record.groups != len(groups := getattr(optimizer, "param_groups", ())):
            record.groups = len(groups)
            record.ids = frozenset(id(p) for group in groups for p in group["params"])
        return record

    def _look(
        self,
        handle: Handle,
        optimizer: Optimizer,
        replaced: list[torch.Tensor],
        follows_round: bool,
        is_early: bool,
    ) -> tuple[torch.Tensor, str] | None:
        """Returns a parameter whose gradient is unseen, and the cause."""
        ids, witnesses = self._record_of(optimizer).ids, self._witnesses
        stepped = [p for p in self._parameters if id(p) in ids]
        if is_early:
            early = (p for p in stepped if not _compat.has_optimizer_in_backward(p))
            return _first_with_gradient(early, _IN_A_HOOK)
        if stepped and self._may_be_local and handle.link.native.is_accumulating():
            # The local backward may have reached only another optimizer's parameters.
            is_shared = any(p.grad is not None for p in self._parameters if id(p) not in ids)
            if follows_round and is_shared:
                versions = self._versions.items() - (
                    (key, _version_of(each)) for key, each in witnesses.items()
                )
                moved = {key for key, _ in versions} | set(map(id, replaced))
                stepped = [p for p in stepped if id(p) in moved]
            return _first_with_gradient(stepped, _LOCAL)
        if follows_round:
            replaced = [p for p in replaced if not _may_come_from(witnesses[id(p)])]
        else:  # No round will name other witnesses, so the next look has all.
            witnesses.update(_witness(p for p in stepped if id(p) not in witnesses))
        suspects = set(map(id, replaced))
        return _first_with_gradient((p for p in stepped if id(p) in suspects), _BY_HAND)

    def _warn(self, handle: Handle, optimizer: Optimizer, tensor: torch.Tensor, cause: str) -> None:
        self._has_warned, self._handle = True, None
        self._parameters, self._witnesses = [], {}
        warnings.warn(
            f"{type(optimizer).__name__} steps {handle.owner.name_of(tensor)} on a gradient that "
            f"no round has seen, so the ranks' weights may drift apart. {cause}",
            stacklevel=_level_of_user(),
        )


def _window(parameters: list[torch.Tensor], rounds: int) -> list[torch.Tensor]:
    """The witnesses after so many rounds of one roster. Most mistakes are there from the start."""
    size = 8 if rounds < 32 else 2
    if rounds < 2 or len(parameters) <= size:
        return parameters
    # Each lap begins one further on, as only every other round may be followed by a step.
    windows = -(-len(parameters) // size)
    first = (rounds + rounds // windows) % windows * size
    return parameters[first : first + size]


def _witness(parameters: Iterable[torch.Tensor]) -> dict[int, _Witness]:
    return {id(p): (p, None if (it := p.grad) is None else weakref.ref(it)) for p in parameters}


def _version_of(witness: _Witness) -> int:
    gradient = witness[0].grad
    return -1 if gradient is None else _compat.version_of(gradient)


def _first_with_gradient(
    parameters: Iterable[torch.Tensor], cause: str
) -> tuple[torch.Tensor, str] | None:
    """Zeros are the same on all ranks."""
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.detach().coalesce().values()
        if gradient is not None and (not _is_plain(gradient) or gradient.any()):
            return parameter, cause
    return None


def _may_come_from(witness: _Witness) -> bool:
    """Whether the gradient may be the mean: scaled, clamped, masked or cast. Those keep the signs,
    or turn them all. A mean outlives its replacement only in a bucket, or nothing can be told."""
    parameter, noted = witness
    if noted is None:
        return False
    pair = [each for each in (noted(), parameter.grad) if each is not None and _is_plain(each)]
    if len(pair) < 2 or pair[0].shape != pair[1].shape or pair[0].device != pair[1].device:
        return True
    old, new = (each.detach().flatten()[:_COMPARED].real for each in pair)
    counted = (new != 0) & old.isfinite() & new.isfinite()
    agreement = (old.sign().float() * new.sign().float())[counted]
    return bool((agreement > 0).all() | (agreement < 0).all())


def _is_plain(gradient: torch.Tensor) -> bool:
    is_dense = type(gradient) is torch.Tensor and gradient.layout == torch.strided
    return is_dense and gradient.itemsize > 1 and not gradient.is_meta


def _level_of_user() -> int:
    """For the caller's `stacklevel`: the first frame that is neither torch's nor ours."""
    homes = (torch.__file__, _compat.__file__)
    folders = tuple(os.path.dirname(home) + os.sep for home in homes)
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(folders):
        frame, level = frame.f_back, level + 1
    return level


_watching: list["weakref.ref[UnseenGradients]"] = []


@functools.cache
def _listen_for_steps() -> None:
    """A closure makes its gradients inside the step, so such a step is checked afterwards."""

    def before(optimizer: Optimizer, has_closure: bool) -> None:
        if not has_closure:
            _check(optimizer)

    def after(optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure:
            _check(optimizer)

    _optimizer_steps.before_step.append(before)
    _optimizer_steps.after_step.append(after)


def _check(optimizer: Optimizer) -> None:
    for each in _watching:
        if watcher := each():
            watcher.check(optimizer)
