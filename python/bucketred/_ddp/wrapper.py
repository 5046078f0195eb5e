"""The wrapper: the surface of torch's, over a `Reducer` to which it attaches the listeners."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TextIO, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.agreement import agree
from bucketred._comm.identity import is_replacement
from bucketred._ddp import arguments, comm_hooks, copies, pipelining, precision, stock_hook
from bucketred._ddp.join import WrapperJoinHook
from bucketred._ddp.stock_attributes import LoggerShim, ManualFinalization, ReducerShim
from bucketred._diagnostics.drift import DriftCheck
from bucketred._diagnostics.explanation import explanation
from bucketred._diagnostics.replica_check import ReplicaCheck
from bucketred._diagnostics.unseen import UnseenGradients
from bucketred._elastic.catch_up import CatchUp
from bucketred._elastic.listener import MembershipListener
from bucketred._elastic.rule import rule_of
from bucketred._errors import Error
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.reducer import CALL, Reducer, Settings
from bucketred._reducer.tensors import first_device
from bucketred._reducer.trained import Trained
from bucketred._shard.state import ShardState

Device = int | str | torch.device
T = TypeVar("T")


class _Computed(Generic[T]):
    """A property that a subclass may still use as the name of an attribute of its own."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._function(instance)


class DDP(DistributedDataParallel):
    """Data-parallel training in which the mean gradient is right, whatever backward does.

    When `backward()` returns, every rank holds, for every parameter, the mean over ranks of the
    gradient that plain PyTorch would have left there. A gradient may arrive any number of times or
    never, differently on each rank, and parameters may change between steps.

    It takes the arguments of `torch.nn.parallel.DistributedDataParallel`. Those that work around
    that reducer's limits, such as `find_unused_parameters` and `static_graph`, are accepted and not
    needed. Construction is collective. Forward is not.

    Args:
        overlap: If false, buckets leave only at the end of backward. On NCCL, pass this if backward
            uses a communicator in a way that cannot be seen: see "Launch order" in docs/gpu.md.
        transport: "shm" for shared memory, which needs all ranks on one host, "c10d" for the
            process group's back end, or "auto" for the first where it can be had.
        reduce_dtype: The type in which dense, real gradients travel, if not their own.
        min_ranks: Goes on without lost ranks for as long as this many are left. See
            docs/lost-ranks.md.
        peer_timeout: The seconds without a heartbeat after which a frozen or cut-off rank is lost.
            With `min_ranks` the default is 30. Without, it is the process group's timeout.
        strict: Makes it an error if a parameter arrives twice in a backward, or if no rank has
            given it a gradient for many rounds. See docs/insight.md for this and the next four.
        stall_seconds: The wait after which this rank logs who has not come. The default is
            BUCKETRED_STALL_SECONDS, or 60.
        find_nonfinite: Names the rank and parameter where a NaN or infinity first appeared.
        check_replicas_every: Checks every so many steps that all ranks hold the same weights.
        check_drift: If false, ranks whose weights drift apart get no error. The default is
            BUCKETRED_CHECK_DRIFT, or true.
    """

    __module__ = "bucketred"

    # For a wrapper that was attached, or pickled without them.
    lazy_bucket_allocation = False
    _require_manual_backward_finalization = False
    _transport = "auto"
    _reduce_dtype: torch.dtype | None = None
    _min_ranks: int | None = None
    _peer_timeout: float | None = None
    _insight: dict[str, Any] = {}  # The options for diagnostics.

    _unpicklable_attrs = copies.LIVE  # The compiler leaves these out when it saves its guards.

    # Pickles name these, so they are part of the stored format.
    _new_combined = staticmethod(copies.new_combined)
    _widen_buffers = staticmethod(precision._widen_buffers)

    # `shard` sets this before construction. A copy of a sharded wrapper is not sharded.
    _stage = 0

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        overlap: bool = True,
        transport: str = "auto",
        reduce_dtype: torch.dtype | None = None,
        min_ranks: int | None = None,
        peer_timeout: float | None = None,
        strict: bool = False,
        stall_seconds: float | None = None,
        find_nonfinite: bool = False,
        check_replicas_every: int | None = None,
        check_drift: bool | None = None,
    ) -> None:
        _compat.init_without_reducer(self)
        self.process_group = arguments.resolve_group(process_group, device_mesh)
        self.device = first_device(module)

        # A rank with a bad argument meets the others all the same, so that all of them raise.
        try:
            asked = rule_of(min_ranks, peer_timeout, transport, self.process_group.size())
        except ValueError as error:
            if is_replacement():
                raise
            group = ReducerGroup.of(self.process_group, self.device)
            agree(group.native, CALL, problem=error)
        group = ReducerGroup.of(self.process_group, self.device, asked, stall_seconds)
        try:
            if not isinstance(module, nn.Module):
                kind = type(module).__name__
                raise TypeError(f"bucketred.DDP wraps a torch.nn.Module, not a {kind}.")
            delayed = arguments.check_delay(
                module, delay_all_reduce_named_params, param_to_hook_all_reduce
            )
            marked = _compat.marked_as_ignored(module)
            self.parameters_to_ignore = _compat.not_delayed(marked, module, delayed)
            devices = arguments.check_parameters(module, self.parameters_to_ignore, self._stage)
            arguments.check_device_ids(device_ids, output_device, devices)
            arguments.check_dtypes(reduce_dtype, mixed_precision)
            shared_memory.check_transport(transport)
            self._insight = arguments.check_diagnostics(
                strict, stall_seconds, find_nonfinite, check_replicas_every, check_drift
            )
            self.device_ids = [_compat.device_index(device_ids[0])] if device_ids else None
            self._caps = arguments.bucket_caps(bucket_cap_mb, bucket_cap_mb_list, self.device)
        except (Error, TypeError, ValueError) as error:
            agree(group.native, CALL, problem=error)

        self.module = module
        self.device_type = self.device.type
        self.is_multi_device_module = len(devices) > 1
        self.output_device = self.device_ids[0] if self.device_ids else None
        if self.device_ids and output_device is not None:
            self.output_device = _compat.device_index(output_device)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.mixed_precision = mixed_precision
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = lazy_bucket_allocation
        self.bucket_bytes_cap_list = list(self._caps) if bucket_cap_mb_list else []
        self.bucket_bytes_cap_default = bucket_cap_mb is None and not bucket_cap_mb_list
        self._overlap, self._transport, self._reduce_dtype = bool(overlap), transport, reduce_dtype
        self._min_ranks, self._peer_timeout = asked.min_ranks, asked.peer_timeout
        buffers_at_start = forward_sync_buffers is not None or broadcast_buffers is not False
        vars(self)["forward_sync_buffers"] = bool(
            buffers_at_start if forward_sync_buffers is None else forward_sync_buffers
        )

        reducer = self._make_reducer()
        reducer.connect(group, sync_values=bool(init_sync), sync_buffers=buffers_at_start)
        self._install(reducer)
        precision.cast_buffers(self)
        arguments.warn_of_deprecated(broadcast_buffers, check_reduction)

    def _make_reducer(self, is_from_stock: bool = False) -> Reducer:
        option = self._insight.get
        settings = Settings(
            self._caps,
            self._overlap,
            protect_kept_gradients=not self.gradient_as_bucket_view,
            ignored=self.parameters_to_ignore,
            mixed_precision=self.mixed_precision,
            transport=self._transport,
            reduce_dtype=self._reduce_dtype,
            stage=self._stage,
            min_ranks=self._min_ranks,
            rule_for=functools.partial(
                rule_of, self._min_ranks, self._peer_timeout, self._transport
            ),
            stall_seconds=option("stall_seconds"),
            strict=option("strict", False),
            find_nonfinite=option("find_nonfinite", False),
            lazy_buckets=bool(self.lazy_bucket_allocation),
        )
        self._caster = precision.Caster(self.module, settings.ignored, self.mixed_precision)
        reducer = Reducer(self.module, self.process_group, settings, self._caster.uncast)
        # The listeners that only record come first, then those that communicate and so may raise.
        reducer.subscribe(
            Trained(self.module),
            ManualFinalization(self._require_manual_backward_finalization),
            ShardState(reducer),
            UnseenGradients(),
            ReplicaCheck(option("check_replicas_every")),
            DriftCheck(option("check_drift")),
            MembershipListener(),
        )
        reducer.set_no_sync(not self.require_backward_grad_sync)
        reducer.set_buffer_sync(self.forward_sync_buffers and "buffer_hook" not in vars(self))
        reducer.set_route(_C.Route(self._reduce_dtype or self._caster.reduce_dtype, hooked=False))
        for hook, state in self._comm_hooks:
            comm_hooks.install(reducer, state, hook, is_from_stock)
        return reducer

    def _install(self, reducer: Reducer) -> None:
        self._reducer = reducer
        pipelining.install(DDP)
        self.bucket_bytes_cap = max(*self._caps, 2**20)  # For torch.compile, which needs a MiB.
        vars(self).update(reducer=ReducerShim(reducer), logger=LoggerShim(self))

    # The steps of torch's own `forward`.

    @_compat.not_compiled
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._reducer.begin_forward()
        if "buffer_hook" in vars(self) and self._check_sync_bufs_pre_fwd():
            self._sync_buffers()
        if self.device_ids:
            inputs, kwargs = _compat.move_inputs(self, inputs, kwargs)
        return self._caster.cast_inputs(inputs, kwargs)

    @_compat.own_frame_not_compiled
    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        casts = self._caster.cast_parameters()
        try:
            output = super()._run_ddp_forward(*inputs, **kwargs)
        finally:
            if casts:
                casts.swap_out()
        if casts:
            casts.return_in_backward(output)
        return output

    @_compat.not_compiled
    def _post_forward(self, output: Any) -> Any:
        if "buffer_hook" in vars(self):
            if self._check_sync_bufs_post_fwd():
                self._sync_buffers()
            syncs = torch.is_grad_enabled() and self.require_backward_grad_sync
            self.require_forward_param_sync = syncs
        self._reducer.end_forward(output)
        return output

    # What this wrapper adds.

    def reduce(self) -> None:
        """Runs one round now, with whatever is in `.grad`.

        Call it in place of `backward()` on a rank that has no batch this step, or on all ranks
        after backwards that ran inside `no_sync()`.
        """
        self._reducer.connected().reduce()

    def abort_step(self) -> None:
        """Voids this step on all ranks, unless that has already happened.

        Call it in the `except` block around a step. The other ranks raise `StepAborted` from their
        `backward()`, and the gradients of all wrappers of this process group are cleared. If this
        rank's backward had finished, the others have stepped: it then takes their weights and
        optimizer state, and the next step is void on all.
        """
        reducer = self._reducer.connected()
        CatchUp.of(reducer.group).abort_step(reducer)

    def stats(self, *, detail: bool = False) -> dict[str, Any]:
        """Counters and timings, each a number, and under "recent" those of the last rounds.

        Args:
            detail: Adds the rest of what `explain` says, as lists and dicts with names and ranks.
        """
        unsharder = self._reducer.listener(ShardState).unsharder
        stats = self._reducer.stats(bool(detail)) | (unsharder.stats() if unsharder else {})
        return stats | self._reducer.membership.stats()

    def explain(self, file: TextIO | None = None) -> None:
        """Prints how gradients have arrived on all ranks, each re-plan, and where the time went.

        It is not collective, so one rank may call it alone.
        """
        print(explanation(self._reducer.stats(True), self._stage), file=file, flush=True)

    @_Computed
    def ranks(self) -> list[int]:
        """The global ranks that are still in. After a backward, those whose mean it has left."""
        return self._reducer.membership.ranks

    @_Computed
    def member_group(self) -> dist.ProcessGroup:
        """A process group of `ranks`, for your own collectives. It follows each change of them."""
        return self._reducer.membership.member_group

    def register_ranks_callback(self, callback: Callable[[list[int], list[int]], object]) -> None:
        """Has `callback(lost, joined)` called with two lists of ranks, once `ranks` has changed."""
        if not callable(callback):
            raise TypeError(f"callback is {callback!r}. Give a function of (lost, joined).")
        self._reducer.listener(MembershipListener).callbacks.append(callback)

    def steps(self, stop: int | None = None, *, start: int = 0, **carried: Any) -> Iterator[int]:
        """Counts from `start` up to `stop`. With `min_ranks`, replacements join between two steps.

        Loop over it on every rank. On a replacement, the loop begins at the step that the others
        have reached, with their weights and buffers.

        Args:
            carried: What else a replacement takes from a peer, under names of your choice: objects
                with `state_dict` and `load_state_dict`, such as optimizer and scheduler, or dicts.
        """
        from bucketred._elastic import steps  # On first use: it brings all that a regroup needs.

        return steps.steps(self._reducer, start, stop, carried)

    def gathered(self, parts: Any = None, *, edit: bool = False) -> AbstractContextManager[None]:
        """Inside, sharded parameters are ordinary ones with their whole values.

        Args:
            parts: Submodules, their classes or parameters: one, or several. None means all.
            edit: Keeps changes. Then every rank must enter, and rank 0's values win on exit.
        """
        from bucketred._shard.unshard import gathering  # On first use.

        return gathering.gathered(self._reducer, self.module, parts, bool(edit))

    def serving(self) -> AbstractContextManager[None]:
        """Inside, ranks may read stage 3 weights as they like on NCCL too. Enter it on every rank.

        On exit a rank serves its slices until all have left. Elsewhere it does nothing.
        """
        return self._reducer.listener(ShardState).serving()

    # Torch's attributes. Their values stay in `__dict__`, where torch's wrapper has them.

    @property
    def require_backward_grad_sync(self) -> bool:
        """False inside `no_sync()`, which torch's wrapper implements by setting this."""
        return bool(vars(self)["require_backward_grad_sync"])

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        vars(self)["require_backward_grad_sync"] = value
        self._reducer.set_no_sync(not value)

    @property
    def forward_sync_buffers(self) -> bool:
        return bool(vars(self)["forward_sync_buffers"])

    @forward_sync_buffers.setter
    def forward_sync_buffers(self, value: bool) -> None:
        vars(self)["forward_sync_buffers"] = value
        self._reducer.set_buffer_sync(bool(value) and "buffer_hook" not in vars(self))

    broadcast_buffers = forward_sync_buffers  # Its name up to torch 2.12.

    @property
    def require_manual_backward_finalization(self) -> bool:
        """If true, call `finalize_backward` once after each backward outside `no_sync()`."""
        return self._require_manual_backward_finalization

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        self._reducer.listener(ManualFinalization).require(bool(required))
        self._require_manual_backward_finalization = bool(required)

    @property
    def should_finalize_after_backward(self) -> bool:
        """Always, in that mode: until backward is over, any gradient may arrive again."""
        return self._require_manual_backward_finalization

    # Torch's wrapper stores these lists. Here they would go stale, and pin replaced tensors.

    @property
    def _module_parameters(self) -> list[nn.Parameter]:  # type: ignore[override]
        return list(_compat.unignored(self.module.named_parameters(), self).values())

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        return _compat.unignored(self.module.named_buffers(), self)

    @property
    def modules_buffers(self) -> list[torch.Tensor]:  # type: ignore[override]
        return list(self.named_module_buffers.values())

    def _assign_modules_buffers(self) -> None:
        pass

    # Torch's methods.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._reducer.await_abort()
        super().zero_grad(set_to_none)

    def finalize_backward(self) -> None:
        """As in torch. The means are in `.grad` already, and the current stream waits for them."""
        self._reducer.listener(ManualFinalization).finalize()

    def register_comm_hook(self, state: object, hook: Any) -> None:
        """As in torch. Call it once, on every rank, between steps.

        Torch's all-reduce, fp16 and bf16 hooks, and `bucketred.allreduce_hook`, become part of the
        round. Any other runs when backward is over, once a bucket, on whole gradients.
        """
        _compat.check_comm_hook(self, hook)
        if hook is stock_hook.allreduce_hook:
            stock_hook.check_state(state)
        if self._comm_hooks:
            raise Error(
                "register_comm_hook can only be called once. Write one hook that calls the other, "
                "or wrap the module again."
            )
        comm_hooks.install(self._reducer, state, hook)
        theirs = stock_hook.transport_of(state)
        if hook is stock_hook.allreduce_hook and theirs not in ("auto", self._transport):
            warnings.warn(
                "The HookState's transport is not used: the wrapper does this hook's work, over "
                "its own. Pass transport to bucketred.DDP.",
                stacklevel=2,
            )
        self._comm_hooks.append((hook, state))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        self.register_comm_hook(*comm_hooks.builtin(str(comm_hook_type), self.process_group))
        _compat.logger_of(self)._set_comm_hook_name(str(comm_hook_type))

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        super()._register_buffer_comm_hook(*args, **kwargs)
        self._reducer.set_buffer_sync(False)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if self._stage:
            raise Error(
                "A sharded model cannot use join(), because every step needs every rank's slice. "
                "Let a rank that has no batch skip its forward and backward, and still call "
                "optimizer.step() and zero_grad()."
            )
        if self._min_ranks:
            raise Error(
                "join() counts the ranks on the process group, which min_ranks cannot mend. Let a "
                "rank that has no batch call model.reduce()."
            )
        if "buffer_hook" in vars(self):
            raise Error("join() cannot shadow a buffer comm hook. Use one or the other.")
        _compat.logger_of(self)._set_uneven_input_join()
        divides_by_all = bool(kwargs.get("divide_by_initial_world_size", True))
        return WrapperJoinHook(self, self._reducer, divides_by_all)

    def _set_static_graph(self) -> None:
        if self.static_graph:
            warnings.warn("static_graph is set already, and changes nothing here.", stacklevel=2)
        self.static_graph = True

    def _update_process_group(self, new_process_group: Any) -> None:
        if self._stage:
            raise Error(
                "A sharded model cannot change its ranks, because each holds a part of the "
                "optimizer's state. Save a checkpoint, shard again, and load it."
            )
        if isinstance(new_process_group, dist.ProcessGroup):  # Otherwise this rank is not in it.
            self.process_group = new_process_group
            self._reducer = self._make_reducer()
            self._reducer.wait_for_first_round()
            self._install(self._reducer)

    __getstate__ = copies.state_of
    __deepcopy__ = copies.deep_copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        copies.restore(self, state)
        reducer = self._make_reducer()
        reducer.wait_for_first_round()
        self._install(reducer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a combined class by its name."""
        default, bases = super().__reduce_ex__(protocol), vars(type(self)).get("_combines")
        return (copies.new_combined, bases, *default[2:]) if bases else default

    def __copy__(self) -> "DDP":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin
