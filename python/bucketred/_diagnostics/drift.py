"""`check_drift`: raises on every rank once the ranks' weights have drifted apart.

[Note: drift check]
1. A rank asks for a sample in its payload, the words that it adds to each ledger. All ranks then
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

A sample on a GPU is copied without a wait, and the ranks put off each stage until all have theirs.
Whether they exchange depends on the merged payload alone, so they cannot disagree on it.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred import _C, _compat
from bucketred._comm.foreign import is_capturing
from bucketred._diagnostics.sample import Gaps, Sample, Sampler, spacing
from bucketred._errors import MismatchError
from bucketred._reducer.listener import Listener
from bucketred._reducer.optimizer_steps import clock, parameters_of, steps_of
from bucketred._reducer.reducer import Reducer, clear_all_gradients

# The payload's flags. Each says that some rank...
_ASKS = 1  # wants the next step sampled,
_AWAITS_STEP = 2  # has been asked, and has not stepped since,
_HAS_DIGEST = 4  # has put its sample's digest in the payload,
_IS_COPYING = 8  # has a sample on its way from a GPU,
_HAS_ROUND_SAMPLE = 16  # has sampled again, because the digests differed,
_IS_ON_GPU = 32  # has weights on a GPU.

# Each pair is for a model of few tensors and for one of many, whose sample costs more.
_FIRST_ROUNDS = 16, 4  # Each of their steps is sampled.
_LONGEST_PERIOD = 31, 61  # In rounds. It is prime, so that no periodic fault always escapes.
_MANY_TENSORS = 512
_TOLERANCE = 0.01
_NARROW_TOLERANCE = 0.05  # For optimizer state below 32 bits.
_LONGEST_WAIT = 8  # The rounds for which it waits for a step, once it has seen one.
_SHOWN = 3
_CALL = "the comparison of the ranks' weights"
_VARIABLE = "BUCKETRED_CHECK_DRIFT"
DRIFT_SWITCH = f"pass check_drift=False to the wrapper, or set {_VARIABLE}=0."
_CAUSES = (
    "Likely causes: a step or a batch that only some ranks skipped; a learning rate, clipping, "
    "loss scale or optimizer state that differs between ranks; weights that were loaded or edited "
    "on some ranks only; a step in a hook during backward, or on gradients that were changed after "
    "it and need model.reduce(). This step's gradients are cleared. Remove the cause, and load a "
    "checkpoint on every rank. If the ranks are meant to differ, " + DRIFT_SWITCH
)


class DriftCheck(Listener):
    """One wrapper's. It stops under a comm hook that leaves each rank other gradients."""

    def __init__(self, check_drift: bool | None) -> None:
        self._check_drift, self._is_on = check_drift, False
        self._sampler = Sampler({})
        self._ids: set[int] = set()  # Of the wrapper's parameters.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Seen to hold some.
        self._gaps = Gaps()
        self._rounds = self._due = 0  # The count so far, and that at which to ask for a sample.
        self._flags = 0  # Those in this rank's payload.
        self._is_asked = False  # Whether the next step is to be sampled.
        self._step_sample: Sample | None = None
        self._is_at_forward = False  # No step showed, so `_step_sample` was taken at a forward.
        self._rounds_to_wait = 0  # For a step, before it samples at a forward.
        self._round_sample: Sample | None = None  # Only if the digests have differed.
        self._suspects: set[str] = set()  # Their gap on this rank was too wide in the last sample.
        self._has_suspect_rank = False

        # What lets weights differ on purpose.
        self._round_at = 0  # The last round or sync of values, by the clock of optimizer steps.
        self._has_used_no_sync = False  # Since then. One that was only left open does not count.
        self._has_stepped_locally = False  # Since it was asked for a sample.
        self._hook_sum: torch.Tensor | None = None  # Of some bytes of all that a comm hook gave.
        self._hook_copy: Sample | None = None
        self._versions: dict[str, int] = {}  # Of the parameters, as a forward began.
        self._written_in_forward: set[str] = set()
        self.has_left_ranks_behind = False  # In a `join()`.

    def shared_settings(self) -> dict[str, object]:
        if self._check_drift is not None:
            return {"check_drift": self._check_drift}
        if (text := os.environ.get(_VARIABLE, "").strip()) not in ("", "0", "1"):
            raise ValueError(f"{_VARIABLE} is {text!r}. Set it to 0 or 1.")
        return {"check_drift": text != "0"}

    def on_connect(self, reducer: Reducer) -> None:
        is_replicated = reducer.process_group.size() > 1 and not reducer.settings.stage
        self._is_on = is_replicated and bool(reducer.shared_settings["check_drift"])
        reducer.ranks_may_differ |= not self._is_on
        self.on_roster_change(reducer)
        self.on_values_synced(reducer)

    def _can_sample(self, reducer: Reducer) -> bool:
        is_open = reducer.is_connected and reducer.is_open
        return self._is_on and is_open and not reducer.group.is_inherited

    def on_roster_change(self, reducer: Reducer) -> None:
        """Leaves out embeddings with `max_norm`, which rescale the rows that this rank reads."""
        if not self._is_on:
            return
        tables = (nn.Embedding, nn.EmbeddingBag)
        modules = (each for each in reducer.module.modules() if isinstance(each, tables))
        rescaled = {id(p) for m in modules if m.max_norm is not None for p in m.parameters()}
        parameters = reducer.tensors.replicated
        self._ids = set(map(id, parameters.values()))
        kept = parameters.keys() - self._written_in_forward
        self._sampler = Sampler({n: p for n in kept if id(p := parameters[n]) not in rescaled})

    def on_comm_hook_end(self, reducer: Reducer, results: list[torch.Tensor]) -> None:
        """The sum shows a hook that leaves each rank other gradients, as post-local SGD's does."""
        dense = [each for each in results if not each.is_sparse and each.numel()]
        if not (self._is_on and dense):
            return
        device = (dense[0] if self._hook_sum is None else self._hook_sum).device
        if parts := [r[:: spacing(r.numel(), 64)] for r in dense if r.device == device]:
            with contextlib.suppress(torch.OutOfMemoryError):  # No ledger follows to report it.
                total = torch.cat(parts).view(torch.uint8).sum()
                self._hook_sum = total if self._hook_sum is None else self._hook_sum + total

    def on_no_sync_change(self, reducer: Reducer) -> None:
        self._has_used_no_sync |= reducer.no_sync

    def on_forward_begin(self, reducer: Reducer) -> None:
        self._has_used_no_sync |= reducer.no_sync
        is_wanted = self._is_asked and self._rounds and not self._step_sample
        is_due = is_wanted and self._rounds_to_wait <= 0
        if is_due and torch.is_grad_enabled() and not _compat.is_backward_running():
            self._take_step_sample(reducer, is_at_forward=True)
        if self._has_suspect_rank and self._can_sample(reducer):
            named = reducer.tensors.replicated.items()
            self._versions = {name: _compat.version_of(p) for name, p in named}

    def on_forward_end(self, reducer: Reducer) -> None:
        if (self._versions or self._flags & _IS_COPYING) and self._can_sample(reducer):
            for name, p in reducer.tensors.replicated.items() if self._versions else ():
                if self._versions.get(name) not in (None, _compat.version_of(p)):
                    self._written_in_forward.add(name)
            self._versions = {}
            if self._flags & _IS_COPYING and not is_capturing():
                self._update_payload(reducer)

    def on_values_synced(self, reducer: Reducer) -> None:
        if self._can_sample(reducer):
            self._round_at, self._has_used_no_sync = next(clock), False
            self._suspects, self._has_suspect_rank = set(), False
            self._restart(reducer)

    def on_step_end(self, reducer: Reducer, optimizer: Optimizer, has_closure: bool) -> None:
        if not self._is_asked or self._has_stepped_locally:
            return
        is_repeated = steps_of(optimizer).previous_at > self._round_at
        if (is_repeated and not self._has_used_no_sync) or _compat.is_in_nested_step():
            return
        if any(id(p) in self._ids for p in parameters_of(optimizer)):
            self._optimizers.add(optimizer)
        elif self._optimizers:  # Until one is known, it may hold copies of them, such as masters.
            return
        self._rounds_to_wait = _LONGEST_WAIT
        if is_repeated or (self._has_used_no_sync and not self._rounds):
            self._has_stepped_locally = True
        elif self._is_at_forward or not self._step_sample:
            self._take_step_sample(reducer, is_at_forward=False)

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        if not self._is_on:
            return
        self._rounds += 1
        self._round_at, self._has_used_no_sync = next(clock), False
        if is_void:  # Some ranks may have stepped without the others, who now catch up.
            return self._restart(reducer)
        digests, complements, flags, _ = reducer.payload()
        if not flags:
            if self._rounds >= self._due:
                self._update_payload(reducer)
        elif flags & _IS_COPYING:
            self._update_payload(reducer)
        elif flags & _HAS_ROUND_SAMPLE:
            self._compare(reducer, flags)
        elif not flags & _HAS_DIGEST:
            self._rounds_to_wait -= self._is_asked
            self._restart(reducer)
        elif not (digests & complements or flags & _AWAITS_STEP):
            if self._step_sample:
                self._gaps.note_equal(self._step_sample, self._rounds)
            self._suspects, self._has_suspect_rank = set(), False
            self._end_sample(reducer, flags)
        else:
            self._round_sample = self._take() or Sample([])
            with contextlib.suppress(torch.OutOfMemoryError):
                self._hook_copy = None if self._hook_sum is None else Sample([self._hook_sum])
            self._update_payload(reducer) if flags & _IS_ON_GPU else self._compare(reducer, flags)

    # The stages of a sample.

    def _take_step_sample(self, reducer: Reducer, is_at_forward: bool) -> None:
        if not (self._round_sample or is_capturing()) and self._can_sample(reducer):
            self._step_sample, self._is_at_forward = self._take(), is_at_forward
            self._update_payload(reducer)

    def _take(self) -> Sample | None:
        """None if memory is short, or if the weights have been moved or freed."""
        with contextlib.suppress(RuntimeError):
            return self._sampler.take()
        return None

    def _is_early(self) -> bool:
        return self._rounds < _FIRST_ROUNDS[len(self._sampler.layout) > _MANY_TENSORS]

    def _end_sample(self, reducer: Reducer, flags: int) -> None:
        tensors = len(self._sampler.layout)
        longest = 1 if self._is_early() else _LONGEST_PERIOD[tensors > _MANY_TENSORS]
        period = min(max(self._rounds // 16, tensors // 6, 1), longest)
        self._due = self._rounds + period - 2
        self._restart(reducer, asks=bool(flags & _ASKS) or self._has_suspect_rank)

    def _restart(self, reducer: Reducer, asks: bool = True) -> None:
        """Drops the samples. If it `asks`, the next step is sampled."""
        self._is_asked = asks and not _has_joined(reducer)
        self._step_sample = self._round_sample = self._hook_copy = None
        self._has_stepped_locally = self._is_at_forward = False
        self._update_payload(reducer)

    def _update_payload(self, reducer: Reducer) -> None:
        at_step, at_round, digest, complement = self._step_sample, self._round_sample, 0, 0
        if not all(each.is_ready() for each in (at_step, at_round, self._hook_copy) if each):
            flags = _IS_COPYING
        elif at_round:
            flags = _HAS_ROUND_SAMPLE
        elif at_step:
            flags, digest = _HAS_DIGEST, at_step.digest()
            complement = digest ^ 0xFFFFFFFF
        else:
            flags = _AWAITS_STEP * self._is_asked
        if self._is_early() or (not flags and self._rounds >= self._due):
            flags |= _ASKS
        self._flags = flags and flags | _IS_ON_GPU * self._sampler.is_on_gpu
        reducer.set_payload((digest, complement, self._flags))

    def _compare(self, reducer: Reducer, flags: int) -> None:
        """Only the lowest rank sends its values, so the traffic does not grow with the ranks."""
        rank = reducer.group.mesh.global_rank
        at_step, at_round = self._step_sample, self._round_sample
        # A script's step count lags on a rank that joined before. The end of this join resyncs it.
        may_lag = self.has_left_ranks_behind and reducer.group.join_sync.is_open
        is_ready = at_round and all(c.is_ready() for c in (at_round, self._hook_copy) if c)
        mine = None
        if is_ready and not (may_lag or _has_joined(reducer)):
            mine = {
                "rank": rank,
                "rounds": self._rounds - self._gaps.equal_at,
                "is_local": self._has_stepped_locally,
                "has_stepped": bool(at_step) and not self._is_at_forward,
                "hook": self._hook_copy and self._hook_copy.digest(),
                "written": sorted(self._written_in_forward),
            }
        present = [each for each in reducer.agree(_CALL, mine) if each]
        if len({each["hook"] for each in present}) > 1:
            self._is_on, reducer.ranks_may_differ = False, True
            self._restart(reducer, asks=False)
            return reducer.set_payload((0, 0, 0))
        if written := {name for each in present for name in each["written"]}:
            self._written_in_forward |= written
            self.on_roster_change(reducer)
        if len(present) < 2 or any(each["is_local"] for each in present):
            self._suspects, self._has_suspect_rank = set(), False
            return self._end_sample(reducer, flags)

        lowest = present[0]["rank"]
        shown = [each and each.pack() for each in (at_step, at_round)] if rank == lowest else None
        theirs = next(filter(None, reducer.agree(_CALL, shown)), None)  # It may have been lost.
        wide: dict[str, tuple[float, float]] | None = {}
        if mine and theirs:
            rounds = max(each["rounds"] for each in present)
            may_be_noise = not any(each["has_stepped"] for each in present)
            tolerance = _NARROW_TOLERANCE if _has_narrow_state(self._optimizers) else _TOLERANCE
            moments = zip((at_step, at_round), theirs, strict=True)
            wide = self._gaps.too_wide(moments, rounds, tolerance, may_be_noise)
        again = []
        if wide is not None:
            again = [(name, *wide[name]) for name in (wide.keys() & self._suspects) - written]
            self._suspects = set(wide)
        verdict = [rank, len(again), sorted(again, key=lambda each: (-each[1], each))[:_SHOWN]]
        answers = reducer.agree(_CALL, verdict if self._suspects else None)
        verdicts = list(filter(None, answers))
        self._has_suspect_rank = bool(verdicts)
        self._end_sample(reducer, flags)
        if drifted := [each for each in verdicts if each[1]]:
            clear_all_gradients(reducer.group)
            raise _error_of(drifted, lowest)


def _error_of(verdicts: list[Any], lowest: int) -> MismatchError:
    rank, count, widest = verdicts[0]
    named = [f"{name} is {gap:.2g} apart and has moved by {by:.2g}" for name, gap, by in widest]
    if count > len(widest):
        named.append(f"and {count - len(widest)} more differ")
    return MismatchError(
        f"The weights on {_C.name_ranks([each[0] for each in verdicts])} have drifted apart from "
        f"those on rank {lowest}. On rank {rank}, {'; '.join(named)}. {_CAUSES}"
    )


def _has_joined(reducer: Reducer) -> bool:
    """Such a rank takes no more steps."""
    return reducer.group.join_sync.is_open and _compat.has_joined()


def _has_narrow_state(optimizers: Iterable[Optimizer]) -> bool:
    states = (state for each in optimizers for state in getattr(each, "state", {}).values())
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return any(each.itemsize < 4 or type(each) is not torch.Tensor for each in tensors)
