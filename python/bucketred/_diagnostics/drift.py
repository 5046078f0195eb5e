"""`check_drift`: raises on every rank once the ranks' weights have drifted apart.

[Note: drift check]
1. A rank asks for a sample in its rider, the words that it adds to each ledger. All ranks then
   sample their weights just after the next optimizer's step. They ask for every step at first and
   after a gap, and otherwise ever more rarely.
2. The next ledger carries each sample's digest and its complement, so their OR shows whether all
   are equal. In a healthy job they are, and that is all.
3. Otherwise each rank samples again, as that round ends, and the ranks exchange the values. A gap
   counts only if it is there at both moments. Noise and SAM's ascent are taken back before the
   step, and ranks that average or broadcast their weights do so after it. See [Note: gaps].
4. A tensor whose gap is too wide in two samples running is the error.

Where no step shows, as with a compiled one or an update by hand, the first sample is taken as the
next forward begins. Noise may be in the weights by then, so such a gap must keep its direction.

A sample on a card is copied without a wait, and the ranks put off each stage until all have theirs.
Whether they exchange depends on the merged rider alone, so they cannot disagree on it.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred import _C, _compat
from bucketred._comm.foreign import is_capturing
from bucketred._diagnostics import gaps
from bucketred._diagnostics.options import DRIFT_SWITCH
from bucketred._diagnostics.sample import HostCopy, Sample, Sampler, spacing
from bucketred._errors import MismatchError
from bucketred._reducer import optimizer_steps
from bucketred._reducer.handle import Handle, handles_of

# The rider's flags. Each says that some rank...
_ASKS = 1  # wants the next step sampled,
_AWAITS_STEP = 2  # has been asked, and has not stepped since,
_HAS_DIGEST = 4
_IS_COPYING = 8  # has a sample on its way from a card,
_HAS_SECOND = 16  # has sampled again, because the digests differed,
_IS_ON_CARD = 32

# Each pair is for a model of few tensors and for one of many, whose sample costs more.
_FIRST_ROUNDS = 16, 4  # Each of their steps is sampled.
_LONGEST_PERIOD = 31, 61  # In rounds. It is prime, so that no habit falls between the samples.
_MANY_TENSORS = 512
_TOLERANCE, _NARROW_TOLERANCE = 0.01, 0.05  # The second is for optimizer state below 32 bits.
_LONGEST_WAIT = 8  # The rounds for which it waits for a step, once it has seen one.
_SHOWN = 3
_CALL = "the comparison of the ranks' weights"
_CAUSES = (
    "Likely causes: a step or a batch that only some ranks skipped; a learning rate, clipping, "
    "loss scale or optimizer state that differs between ranks; weights that were loaded or edited "
    "on some ranks only; a step in a hook during backward, or on gradients that were changed after "
    "it and need model.reduce(). This step's gradients are cleared. Remove the cause, and load a "
    "checkpoint on every rank. If the ranks are meant to differ, " + DRIFT_SWITCH
)


class DriftCheck:
    """One wrapper's. The user's thread and autograd's call it, never at once."""

    def __init__(self) -> None:
        self._handle: weakref.ref[Handle] | None = None  # None while it is off.
        self._sampler = Sampler({})
        self._ids: set[int] = set()  # Of the wrapper's parameters.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Seen to hold some.
        self._gaps = gaps.Gaps()
        self._rounds = self._due = 0
        self._flags = 0  # Those in this rank's rider.
        self._is_asked = False
        self._first: Sample | None = None  # After the step.
        self._is_at_forward = False  # That one was taken there, for want of a step.
        self._patience = 0  # The rounds for which it will still wait for a step.
        self._second: Sample | None = None  # At the end of a round.
        self._suspects: set[str] = set()  # Their gap on this rank was too wide in the last sample.
        self._is_alert = False  # Some rank has suspects.

        # What lets weights differ on purpose.
        self._stepped: set[int] = set()  # The optimizers that have, since the last round.
        self._has_used_no_sync = self._has_stepped_locally = False
        self._hook_sum: torch.Tensor | None = None  # Of some bytes of all that a comm hook gave.
        self._hook_copy: HostCopy | None = None
        self._versions: dict[str, int] = {}  # Of the parameters, as a forward began.
        self._written_in_forward: set[str] = set()
        self.has_left_ranks_behind = False  # In a `join()`.

    def start(self, handle: Handle) -> None:
        self._handle = weakref.ref(handle)
        _listen_for_steps()
        self._list_parameters(handle)
        self._ask_for_step(handle)

    @property
    def is_on(self) -> bool:
        """It ends by itself under a comm hook that leaves each rank other gradients."""
        return self._handle is not None

    def _open_handle(self) -> Handle | None:
        handle = self._handle() if self._handle else None
        return handle if handle and handle.is_open and not handle.group.is_inherited else None

    def _list_parameters(self, handle: Handle) -> None:
        """A table with `max_norm` rescales the rows that this rank has looked up."""
        tables = (nn.Embedding, nn.EmbeddingBag)
        modules = (each for each in handle.owner.module.modules() if isinstance(each, tables))
        rescaled = {id(p) for m in modules if m.max_norm is not None for p in m.parameters()}
        parameters = handle.owner.replicated
        self._ids = set(map(id, parameters.values()))
        kept = parameters.keys() - self._written_in_forward
        self._sampler = Sampler({n: p for n in kept if id(p := parameters[n]) not in rescaled})

    # What the wrapper reports.

    def note_no_sync(self, is_inside: bool) -> None:
        self._has_used_no_sync |= is_inside

    def note_hook_results(self, results: list[torch.Tensor]) -> None:
        """The sum shows a hook that leaves each rank other gradients, as post-local SGD's does."""
        dense = [each for each in results if not each.is_sparse and each.numel()]
        if self._handle and dense:
            device = (dense[0] if self._hook_sum is None else self._hook_sum).device
            parts = [r[:: spacing(r.numel(), 64)] for r in dense if r.device == device]
            if not parts:
                return
            with contextlib.suppress(torch.OutOfMemoryError):  # No ledger follows to report it.
                total = torch.cat(parts).view(torch.uint8).sum()
                self._hook_sum = total if self._hook_sum is None else self._hook_sum + total

    def begin_forward(self, is_in_no_sync: bool) -> None:
        self._has_used_no_sync |= is_in_no_sync
        is_due = self._is_asked and self._rounds and self._patience <= 0 and not self._first
        if is_due and torch.is_grad_enabled() and not _compat.is_backward_running():
            self._take_first(is_at_forward=True)
        if self._is_alert and (handle := self._open_handle()):
            named = handle.owner.replicated.items()
            self._versions = {name: _compat.version_of(p) for name, p in named}

    def end_forward(self) -> None:
        if (self._versions or self._flags & _IS_COPYING) and (handle := self._open_handle()):
            for name, p in handle.owner.replicated.items() if self._versions else ():
                if self._versions.get(name) not in (None, _compat.version_of(p)):
                    self._written_in_forward.add(name)
            self._versions = {}
            if self._flags & _IS_COPYING and not is_capturing():
                self._post(handle)

    def note_sync(self, roster_changed: bool) -> None:
        """At the end of `join()`, all ranks have been given the same weights."""
        if handle := self._open_handle():
            if roster_changed:
                self._list_parameters(handle)
            self._suspects, self._is_alert = set(), False
            self._ask_for_step(handle)

    def after_step(self, optimizer: Optimizer) -> None:
        is_repeated = id(optimizer) in self._stepped
        if (is_repeated and not self._has_used_no_sync) or _compat.is_in_nested_step():
            return
        self._stepped.add(id(optimizer))
        if any(id(p) in self._ids for p in optimizer_steps.parameters_of(optimizer)):
            self._optimizers.add(optimizer)
        elif self._optimizers:  # Otherwise it may hold the user's own copies, such as masters.
            return
        self._patience = _LONGEST_WAIT
        if is_repeated or (self._has_used_no_sync and not self._rounds):
            self._has_stepped_locally = True
            _listening.pop(id(self), None)
        elif self._is_at_forward or not self._first:
            self._take_first(is_at_forward=False)

    def after_round(self, handle: Handle, roster_changed: bool, is_void: bool) -> None:
        """Collective."""
        if self._handle is None:
            return
        if roster_changed:
            self._list_parameters(handle)
        if self._is_asked:
            self._stepped.clear()
            self._has_used_no_sync = False
        self._rounds += 1
        if is_void:  # Some ranks may have stepped without the others, who now catch up.
            return self._ask_for_step(handle)
        digests, complements, flags, _ = handle.rider()
        if not flags:
            if self._rounds >= self._due:
                self._post(handle)
        elif flags & _IS_COPYING:
            self._post(handle)
        elif flags & _HAS_SECOND:
            self._compare(handle, flags)
        elif not flags & _HAS_DIGEST:
            self._patience -= self._is_asked
            self._ask_for_step(handle)
        elif not (digests & complements or flags & _AWAITS_STEP):
            if self._first:
                self._gaps.note_equal(self._first, self._rounds)
            self._suspects, self._is_alert = set(), False
            self._end_sample(handle, flags)
        else:
            self._second = self._take() or Sample([], HostCopy([]))
            with contextlib.suppress(torch.OutOfMemoryError):
                self._hook_copy = None if self._hook_sum is None else HostCopy([self._hook_sum])
            self._post(handle) if flags & _IS_ON_CARD else self._compare(handle, flags)

    # The stages of a sample.

    def _take_first(self, is_at_forward: bool) -> None:
        if not (self._second or is_capturing()) and (handle := self._open_handle()):
            self._first, self._is_at_forward = self._take(), is_at_forward
            self._post(handle)

    def _take(self) -> Sample | None:
        """Without memory, or with weights that have been moved or freed, it goes without."""
        with contextlib.suppress(RuntimeError):
            return self._sampler.take()
        return None

    def _period(self) -> int:
        if self._is_early():
            return 1
        tensors = len(self._sampler)
        return min(max(self._rounds // 16, tensors // 6), _LONGEST_PERIOD[tensors > _MANY_TENSORS])

    def _is_early(self) -> bool:
        return self._rounds < _FIRST_ROUNDS[len(self._sampler) > _MANY_TENSORS]

    def _ask_for_step(self, handle: Handle) -> None:
        self._set_asked(not _has_joined(handle))
        self._post(handle)

    def _end_sample(self, handle: Handle, flags: int) -> None:
        self._due = self._rounds + self._period() - 2
        if flags & _ASKS or self._is_alert:
            return self._ask_for_step(handle)
        self._set_asked(False)
        self._post(handle)

    def _set_asked(self, is_asked: bool) -> None:
        self._is_asked, self._first, self._second, self._hook_copy = is_asked, None, None, None
        self._stepped.clear()
        self._has_used_no_sync = self._has_stepped_locally = self._is_at_forward = False
        if is_asked:
            _listening[id(self)] = weakref.ref(self)
        else:
            _listening.pop(id(self), None)

    def _post(self, handle: Handle) -> None:
        first, second, digest, complement = self._first, self._second, 0, 0
        copies = (first and first.copy, second and second.copy, self._hook_copy)
        if not all(copy.is_ready() for copy in copies if copy):
            flags = _IS_COPYING
        elif second:
            flags = _HAS_SECOND
        elif first:
            flags, digest = _HAS_DIGEST, first.copy.digest()
            complement = digest ^ 0xFFFFFFFF
        else:
            flags = _AWAITS_STEP * self._is_asked
        if self._is_early() or (not flags and self._rounds >= self._due):
            flags |= _ASKS
        self._flags = flags and flags | _IS_ON_CARD * self._sampler.is_on_card
        handle.set_rider((digest, complement, self._flags))

    def _compare(self, handle: Handle, flags: int) -> None:
        """The lowest rank shows its values, so the traffic does not grow with the ranks."""
        rank, first, second = handle.group.mesh.global_rank, self._first, self._second
        # A script's own count of steps lags on a rank that once joined. This join's end mends that.
        may_lag = self.has_left_ranks_behind and handle.group.join_sync.is_open
        is_ready = second and all(c.is_ready() for c in (second.copy, self._hook_copy) if c)
        mine = None
        if is_ready and not (may_lag or _has_joined(handle)):
            mine = {
                "rank": rank,
                "rounds": self._rounds - self._gaps.equal_at,
                "is_local": self._has_stepped_locally,
                "has_stepped": bool(first) and not self._is_at_forward,
                "hook": self._hook_copy and self._hook_copy.digest(),
                "written": sorted(self._written_in_forward),
            }
        present = [each for each in handle.agree(_CALL, mine) if each]
        if len({each["hook"] for each in present}) > 1:
            self._handle = None
            self._set_asked(False)
            return handle.set_rider((0, 0, 0))
        if written := {name for each in present for name in each["written"]}:
            self._written_in_forward |= written
            self._list_parameters(handle)
        if len(present) < 2 or any(each["is_local"] for each in present):
            self._suspects, self._is_alert = set(), False
            return self._end_sample(handle, flags)

        lowest = present[0]["rank"]
        shown = [gaps.pack(first), gaps.pack(second)] if rank == lowest else None
        theirs = next(filter(None, handle.agree(_CALL, shown)), None)  # It may just have been lost.
        wide: dict[str, tuple[float, float]] | None = {}
        if mine and theirs:
            rounds = max(each["rounds"] for each in present)
            may_be_noise = not any(each["has_stepped"] for each in present)
            tolerance = _NARROW_TOLERANCE if _has_narrow_state(self._optimizers) else _TOLERANCE
            moments = zip((first, second), theirs, strict=True)
            wide = self._gaps.too_wide(moments, rounds, tolerance, may_be_noise)
        again = []
        if wide is not None:
            again = [(name, *wide[name]) for name in (wide.keys() & self._suspects) - written]
            self._suspects = set(wide)
        verdict = [rank, len(again), sorted(again, key=lambda each: (-each[1], each))[:_SHOWN]]
        answers = handle.agree(_CALL, verdict if self._suspects else None)
        verdicts = list(filter(None, answers))
        self._is_alert = bool(verdicts)
        self._end_sample(handle, flags)
        if drifted := [each for each in verdicts if each[1]]:
            for each in handles_of(handle.group):
                each.owner.clear_gradients()
            raise _error_of(drifted, lowest)


def _error_of(verdicts: list[Any], lowest: int) -> MismatchError:
    rank, count, widest = verdicts[0]
    named = [f"{name} is {gap:.2g} apart and has moved by {way:.2g}" for name, gap, way in widest]
    if count > len(widest):
        named.append(f"and {count - len(widest)} more differ")
    return MismatchError(
        f"The weights on {_C.name_ranks([each[0] for each in verdicts])} have drifted apart from "
        f"those on rank {lowest}. On rank {rank}, {'; '.join(named)}. {_CAUSES}"
    )


def _has_joined(handle: Handle) -> bool:
    """Such a rank no longer steps."""
    return handle.group.join_sync.is_open and _compat.has_joined()


def _has_narrow_state(optimizers: Iterable[Optimizer]) -> bool:
    states = (state for each in optimizers for state in getattr(each, "state", {}).values())
    values = itertools.chain.from_iterable(s.values() for s in states if isinstance(s, dict))
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return any(each.itemsize < 4 or type(each) is not torch.Tensor for each in tensors)


_listening: dict[int, "weakref.ref[DriftCheck]"] = {}  # Those that have been asked for a sample.


@functools.cache
def _listen_for_steps() -> None:
    def after(optimizer: Optimizer, has_closure: bool) -> None:
        for key, reference in list(_listening.items()) if _listening else ():
            if check := reference():
                check.after_step(optimizer)
            else:
                _listening.pop(key, None)

    optimizer_steps.after_step.append(after)
