"""Torch's manual finalization of a backward, whose round here is over when backward returns."""

import torch

from bucketred import _compat
from bucketred._errors import Error
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer


class ManualFinalization(Listener):
    """Keeps torch's rules for the calls, and lets the finalizing stream wait for the means.

    `on_round_end` may come on autograd's thread, while the user's waits for that backward.
    """

    def __init__(self, is_required: bool) -> None:
        self.is_required = is_required
        self._awaits_backward = False  # A forward outside `no_sync()` has had no round yet.
        self._is_due = False  # After `reduce()`, or on a joined rank, the call is optional.
        self._ready: list[tuple[torch.device, torch.cuda.Event]] | None = None

    def require(self, required: bool) -> None:
        if required == self.is_required:
            return
        if self._awaits_backward or self._is_due:
            raise Error(
                "require_manual_backward_finalization cannot be set after forward, while a "
                "backward is expected or has yet to be finalized. Set it between steps."
            )
        self.is_required, self._ready = required, None

    def on_forward_begin(self, reducer: Reducer) -> None:
        if self._is_due and torch.is_grad_enabled() and not _compat.is_backward_running():
            raise Error(
                "This forward comes before you have finalized the prior backward. Call "
                "finalize_backward() after each backward outside no_sync(), for as long as "
                "require_manual_backward_finalization is True."
            )

    def on_forward_end(self, reducer: Reducer) -> None:
        # During backward, a checkpoint is running the forward again.
        if torch.is_grad_enabled() and not (reducer.no_sync or _compat.is_backward_running()):
            self._awaits_backward, self._ready = True, None

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self._awaits_backward = self._is_due = False
        self._ready = None
        if self.is_required and not is_void:
            gpus = {p.device for p in reducer.module.parameters() if p.is_cuda}
            self._ready = [(gpu, torch.cuda.current_stream(gpu).record_event()) for gpu in gpus]
            self._is_due = _compat.is_backward_running()

    def finalize(self) -> None:
        if not self.is_required:
            raise Error(
                "finalize_backward() was called, but manual backward finalization is not required. "
                "Set require_manual_backward_finalization to True before the forward."
            )
        if self._ready is None and self._awaits_backward:
            raise Error(
                "finalize_backward() was called before all DDP buckets were ready. Call it after "
                "backward() has returned, as should_finalize_after_backward says."
            )
        if self._ready is None:
            raise Error(
                "finalize_backward() was called, but no gradient reduction requires finalization. "
                "Call it once after each backward outside no_sync() that has not raised."
            )
        for gpu, event in self._ready:
            torch.cuda.current_stream(gpu).wait_event(event)
        self._is_due, self._ready = False, None
