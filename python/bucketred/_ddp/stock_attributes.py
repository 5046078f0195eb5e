"""Substitutes for the `reducer` and `logger` of torch's wrapper, which frameworks reach for,
and for that reducer's manual finalization of a backward."""

import collections
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from bucketred import _compat
from bucketred._errors import Error
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer


def _no_op(*args: Any, **kwargs: Any) -> None:
    """Stock's reducer has to be told this, and ours does not."""


class ReducerShim:
    """The private methods of torch's reducer. The user's thread calls it."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def prepare_for_backward(self, outputs: object) -> None:
        """Makes the next backward a round, even if its forward ran inside `no_sync()`."""
        self._reducer.output_hooks.expect_round()
        self._reducer.end_forward(outputs)  # They need not depend on any parameter.

    def _rebuild_buckets(self) -> bool:
        return False

    def _get_local_used_map(self) -> torch.Tensor:
        """For each trainable parameter, on how many ranks it arrived for the last round.

        Unlike stock's this is collective, because a round only learns whether there was any.
        """
        reducer = self._reducer.connected()
        arrived = reducer.group.native.last_arrived(reducer.number)
        by_rank = reducer.agree("_get_local_used_map()", arrived)
        counts = collections.Counter(name for names in by_rank for name in names)
        trainable = {name: p for name, p in self._reducer.parameters().items() if p.requires_grad}
        device = next((p.device for p in trainable.values()), None)
        return torch.tensor([counts[name] for name in trainable], dtype=torch.int32, device=device)

    def _install_post_backward_futures(self, futures: Iterable[torch.futures.Future[Any]]) -> None:
        self._reducer.futures.extend(futures)

    def _remove_autograd_hooks(self) -> None:
        self._reducer.close()

    prepare_for_forward = _set_forward_pass_work_handle = _check_reducer_finalized = _no_op
    _delay_all_reduce = _push_all_rebuilt_params = _reset_state = _set_static_graph = _no_op
    _set_ddp_runtime_logging_sample_rate = _set_sparse_metadata = _no_op


class LoggerShim:
    """Has stock's construction-time fields. Times are in `stats()`. The user's thread calls it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._notes: dict[str, int | str] = {}

    def set_error_and_log(self, error: str) -> None:
        self._notes.update(has_error=1, error=error)

    def _set_comm_hook_name(self, name: str) -> None:
        self._notes["comm_hook"] = name

    def _set_uneven_input_join(self) -> None:
        self._notes["join_uneven_inputs"] = 1

    set_construction_data_and_log = set_runtime_stats_and_log = _set_static_graph = _no_op

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        wrapper = self._wrapper()
        data = self._notes if wrapper is None else _describe(wrapper) | self._notes
        return SimpleNamespace(
            strs_map={key: value for key, value in data.items() if isinstance(value, str)},
            ints_map={key: int(value) for key, value in data.items() if not isinstance(value, str)},
        )


def _describe(wrapper: Any) -> dict[str, int | str]:
    named = _compat.unignored(wrapper.module.named_parameters(), wrapper)
    trainable = [p for p in named.values() if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
    data = {
        "world_size": wrapper.process_group.size(),
        "rank": wrapper.process_group.rank(),
        "backend_name": str(dist.get_backend(wrapper.process_group)),
        "module_name": type(wrapper.module).__name__,
        "device_ids": ", ".join(map(str, wrapper.device_ids or [])),
        "output_device": -1 if wrapper.output_device is None else wrapper.output_device,
        "broadcast_buffers": wrapper.forward_sync_buffers,
        "bucket_cap_bytes": wrapper.bucket_bytes_cap,
        "find_unused_parameters": bool(wrapper.find_unused_parameters),
        "gradient_as_bucket_view": bool(wrapper.gradient_as_bucket_view),
        "static_graph": bool(wrapper.static_graph),
        "num_parameter_tensors": len(trainable),
        "total_parameter_size_bytes": sum(p.numel() * p.element_size() for p in trainable),
        "iteration": wrapper.stats()["rounds"],
    }
    for hook, _ in _compat.comm_hooks_of(wrapper):
        data["comm_hook"] = getattr(hook, "__qualname__", type(hook).__qualname__)
    return data


class ManualFinalization(Listener):
    """Keeps torch's rules for the calls, and lets the finalizing stream wait for the means.

    The round is over when backward returns. `on_round_end` may come on autograd's thread.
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
