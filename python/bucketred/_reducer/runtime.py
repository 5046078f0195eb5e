"""All that a wrapper holds beyond plain attributes: hooks, communicators, what follows a round."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdRef

from bucketred import _C, _compat
from bucketred._checkpoint.trained import Trained
from bucketred._comm import shared_memory
from bucketred._comm.agreement import agree
from bucketred._comm.membership import Membership, MembershipRule, Solo
from bucketred._ddp import arguments
from bucketred._diagnostics.drift import DriftCheck
from bucketred._diagnostics.options import Insight
from bucketred._diagnostics.replica_check import ReplicaChecks
from bucketred._diagnostics.unseen import UnseenGradients
from bucketred._elastic.catch_up import CatchUp
from bucketred._elastic.rule import refusal, rule_of
from bucketred._errors import Error
from bucketred._reducer.comm_hooks import CommHook, route_of
from bucketred._reducer.finalization import ManualFinalization
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.handle import Handle, announce_ranks
from bucketred._reducer.outputs import tensors_in
from bucketred._reducer.owner import Owner
from bucketred._reducer.precision import Precision
from bucketred._reducer.replicas import MakeOptions, ShardReplicas
from bucketred._shard.sharded_grad import ShardedGradient, blank_for
from bucketred._shard.unshard import blanks
from bucketred._shard.unshard.store import Store

CALL = "bucketred.DDP(...)"
_Form = tuple[WeakIdRef, torch.Size | None]  # Which tensor, and its shape unless it is lazy.


@dataclass(frozen=True)
class Settings:
    caps: list[int]
    overlap: bool
    protect_kept_gradients: bool
    ignored: set[str]
    mixed_precision: Any
    transport: str
    reduce_dtype: torch.dtype | None
    stage: int = 0
    min_ranks: int | None = None
    peer_timeout: float | None = None
    insight: Insight = Insight()
    lazy_buckets: bool = False


class Runtime:
    """It is started by `connect` or by `wait_for_first_round`, and ends with its last reference.

    [Note: copies]
    One rank alone may copy or load a wrapper, for an average of the weights or to evaluate. So a
    copy begins on a group of its own with no other rank. That tells it when a backward has been a
    round for it. Only then does it connect, and run that round again with the others.
    """

    handle: Handle

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, settings: Settings) -> None:
        self._module, self.process_group, self._settings = module, group, settings
        self._ignored = _compat.ignored_names(settings.ignored)
        self.precision = Precision(module, self._ignored, settings.mixed_precision)
        self.comm_hook: CommHook | None = None
        self.may_overflow = False  # A sharded optimizer has met fp16, or scaled a loss.
        self.has_engine = False  # It is the wrapper that `initialize` returns.
        self.gradient_factors = 0.0  # Of what the user has multiplied sharded gradients by.
        # For what counts within a step. They run inside a round, so must not call the reducer.
        self.after_void: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.training_forwards = 0  # Those with gradients enabled.
        self.rosters = 0  # Moves whenever the ranks have agreed on other parameters.
        self.futures: list[torch.futures.Future[Any]] = []  # The next round waits for these.
        self.stage = settings.stage
        self.store: Store | None = None  # At stage 3.
        self.blanks: dict[str, blanks.Blank] = {}  # From the meta device, and not seen filled.
        self.awaits_engine = False  # It was sharded as it was made, and will be again.
        self.gatherings: list[bool] = []  # For each open `gathered()`, whether it edits.
        self.ranks_callbacks: list[Callable[[list[int], list[int]], object]] = []
        self.replica_checks = ReplicaChecks()  # Its group's, once it is connected.
        self.finalization = ManualFinalization()
        self.drift = DriftCheck()
        self.trained = Trained(module)
        self.catch_up = CatchUp()  # Its group's, once it is connected.
        self._unseen = UnseenGradients()
        self._route = _C.Route(settings.reduce_dtype or self.precision.reduce_dtype, hooked=False)
        self._no_sync = self._syncs_buffers = False
        self._is_connected = self._has_run = False
        self._configuration: str | None = None  # That of the group when it connected.
        self._shards: ShardReplicas | None = None
        self._stepped_in_backward: list[nn.Parameter] = []
        self._copied: dict[str, _Form] | None = None  # The parameters when it began to wait.

    def connect(
        self,
        group: ReducerGroup,
        *,
        sync_values: bool = False,
        sync_buffers: bool = False,
        sync_shards: bool = False,
    ) -> None:
        """Collective. The options say what takes rank 0's value: `sync_values` covers shards."""
        try:
            transport, asked = shared_memory.resolve(self._settings.transport), self._rule()
            patience = self._settings.insight.patience()
            checks_drift = self._settings.insight.checks_drift()
            asked.check_module(self._module, self._ignored)
        except (Error, ValueError) as error:
            agree(group.native, CALL, problem=error)
        settings = {
            "bucket_cap_mb": [cap / 2**20 for cap in self._settings.caps],
            "init_sync": sync_values,
            "broadcast_buffers": sync_buffers,
            "forward_sync_buffers": self._syncs_buffers,
            "mixed_precision": str(self._settings.mixed_precision),
            "transport": transport,
            "reduce_dtype": str(self._settings.reduce_dtype),
            **asked.settings(),
            **self._settings.insight.settings(),
        }
        group.report_stalls_after(patience)
        agree(group.native, CALL, same=settings)
        if not asked.min_ranks:
            options = self._options(sync_values or sync_shards, protect_kept_gradients=True)
            self._shards = ShardReplicas(self._module, self._ignored, group, transport, options)
        self._open(group, transport, sync_values, sync_buffers, self._route)
        self.handle.settings = settings | {"The comm hook's type": str(self._route.wire)}
        self._is_connected, self._copied = True, None
        self._configuration = (
            None if asked.min_ranks else _compat.configuration_of(self.process_group)
        )
        for parameter in self.parameters().values() if self.stage else ():
            if parameter.is_floating_point() and not parameter.is_cpu:
                blank_for(parameter)
        self.catch_up = CatchUp.of(group)
        if not self.stage:
            self.catch_up.add(self.handle)
        self.replica_checks = ReplicaChecks.of(group)
        if every := self._settings.insight.check_replicas_every:
            self.replica_checks.add(self.handle, every, is_sharded=bool(self.stage))
        if (
            self.process_group.size() > 1 and not self.stage
        ):  # A sharded step reduces what is left itself.
            self._unseen.watch(self.handle, raises=checks_drift)
            if checks_drift:
                self.drift.start(self.handle)

    def _rule(self) -> MembershipRule:
        asked, size = self._settings, self.process_group.size()
        return rule_of(asked.min_ranks, asked.peer_timeout, asked.transport, size)

    def wait_for_first_round(self) -> None:
        """See [Note: copies]."""
        self._is_connected, self._shards = False, None
        self._copied = self._copied or self._forms()
        self._open(
            ReducerGroup(Solo(self.process_group)),
            "c10d",
            False,
            False,
            _C.Route(None, hooked=False),
        )

    def connected(self) -> Handle:
        """Collective if it is not connected yet."""
        if not self._is_connected:
            self.handle.check_open()
            try:
                device = arguments.first_device(self._module)
                self.connect(ReducerGroup.of(self.process_group, device, self._rule()))
            except (Error, ValueError):
                self.wait_for_first_round()
                self.handle.owner.clear_gradients()
                raise
        return self.handle

    @property
    def steps_apart(self) -> bool:
        """Whether the ranks' weights may differ on purpose, as under local SGD."""
        return not self.drift.is_on or self._unseen.has_seen_a_local_step

    def abort_step(self) -> None:
        handle = self.connected()
        self.catch_up.abort_step(handle)

    def _forms(self) -> dict[str, _Form]:
        named = self.parameters().items()
        return {name: (WeakIdRef(p), None if is_lazy(p) else p.shape) for name, p in named}

    def _options(
        self, sync_values: bool, protect_kept_gradients: bool, stage: int = 0, reports: bool = False
    ) -> MakeOptions:
        """What has changed while it waited is new, and takes rank 0's value as in any round."""
        caps, overlap, copied = self._settings.caps, self._settings.overlap, self._copied
        fresh = {name for name, _ in self._forms().items() - copied.items()} if copied else set()
        return functools.partial(
            _C.Options,
            caps,
            overlap,
            sync_at_start=sync_values,
            protect_kept_gradients=protect_kept_gradients,
            fresh=fresh,
            stage=stage,
            strict=reports and self._settings.insight.strict,
            find_nonfinite=reports and self._settings.insight.find_nonfinite,
            lazy_buckets=self._settings.lazy_buckets,
        )

    def _open(
        self,
        group: ReducerGroup,
        transport: str,
        sync_values: bool,
        sync_buffers: bool,
        route: _C.Route,
    ) -> None:
        owner = Owner(
            self._module,
            self._ignored,
            buffers_at_start=sync_buffers,
            buffers_in_rounds=self._syncs_buffers,
            listener=weakref.ref(self),
        )
        stage = 0 if group.is_solo else self._settings.stage  # Alone, it only waits for a round.
        protects = self._settings.protect_kept_gradients
        options = self._options(sync_values, protects, stage, reports=not group.is_solo)
        self.handle = Handle(group, owner, options(group.uses_shared_memory(transport)), route)
        self.handle.output_hooks.set_no_sync(self._no_sync)
        self._take_over_optimizers()

    @property
    def membership(self) -> Membership:
        is_live = self._is_connected and self.handle.is_open
        group = (
            self.handle.group
            if is_live
            else ReducerGroup.existing(self.process_group, self._rule())
        )
        return group.membership if group else Solo(self.process_group)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._module.named_parameters() if name not in self._ignored}

    def is_training(self) -> bool:
        return self._module.training

    def has_fp16(self) -> bool:
        """A frozen fp16 layer computes fp16 gradients for the layers before it."""
        computed = getattr(self._settings.mixed_precision, "param_dtype", None)
        return torch.float16 in {
            self._route.wire,
            computed,
            *(p.dtype for p in self._module.parameters()),
        }

    def serving(self) -> AbstractContextManager[None]:
        return self.store.serving() if self.store else nullcontext()

    def _check_not_reconfigured(self) -> None:
        if self._configuration and self._configuration != _compat.configuration_of(
            self.process_group
        ):
            raise Error(
                "The process group has been reconfigured, and this wrapper still connects the old "
                "ranks. Wrap the module again after each reconfigure()."
            )

    def check_filled(self) -> None:
        if self.blanks:
            blanks.check_filled(self._module, self.blanks)

    def _take_over_optimizers(self) -> None:
        ours = self.parameters().values()
        self._stepped_in_backward = _compat.take_over_optimizers_in_backward(ours)

    # Settings that may change. Before the start they are only noted.

    def set_no_sync(self, value: bool) -> None:
        self._no_sync = value
        self._unseen.note_no_sync(value)
        self.drift.note_no_sync(value)
        if "handle" in vars(self):
            self.handle.output_hooks.set_no_sync(value)

    def set_buffer_sync(self, value: bool) -> None:
        self._syncs_buffers = value
        if "handle" in vars(self):
            self.handle.owner.set_buffers_in_rounds(value)

    def set_comm_hook(self, state: object, hook: Any) -> None:
        asked, default = self._settings.reduce_dtype, self.precision.reduce_dtype
        route = route_of(state, hook, self.process_group, asked, default)
        if route.hooked and self._settings.stage:
            raise Error(
                "A comm hook works on whole buckets of an all-reduce, and a sharded model has "
                "none. To compress its gradients, pass reduce_dtype to bucketred.shard()."
            )
        if route.hooked and self._settings.min_ranks:
            raise refusal("this comm hook", "its collectives would need the lost rank")
        if self._is_connected:
            self.handle.set_route(route)
            self.handle.settings["The comm hook's type"] = str(route.wire)
        self._route, self.comm_hook = route, CommHook(state, hook)

    # Around the module's forward.

    def begin_forward(self) -> None:
        self.finalization.begin_forward()
        if torch.is_grad_enabled():
            self._check_not_reconfigured()
            self.training_forwards += 1
        if not self._has_run:
            self._has_run = True
            self._take_over_optimizers()  # They may be applied to a module that is wrapped already.
        self._unseen.note_no_sync(self._no_sync)
        self.drift.begin_forward(self._no_sync)
        self.handle.begin_forward(needs_round=torch.is_grad_enabled(), is_local=self._no_sync)

    def end_forward(self, output: Any) -> None:
        self.handle.end_forward(torch.is_grad_enabled())
        self.drift.end_forward()
        if torch.is_grad_enabled():
            if not self._no_sync:
                self.finalization.expect_backward()
            for tensor in tensors_in(output):
                self.handle.output_hooks.add(tensor)

    # For the owner.

    def uncast(self) -> AbstractContextManager[None]:
        return self.precision.uncast()

    def run_hook(self, buckets: list[dist.GradBucket], layout_changed: bool) -> list[torch.Tensor]:
        assert self.comm_hook is not None
        self._unseen.note_comm_hook()
        with self.replica_checks.holding_errors():
            results = self.comm_hook.run(buckets, layout_changed)
            self.drift.note_hook_results(results)
            return results
        return []

    def make_stand_in(self, parameter: torch.Tensor, shard: _C.Shard) -> torch.Tensor:
        return ShardedGradient.of(parameter, shard, weakref.proxy(self))

    def note_void(self) -> None:
        """The gradients have been cleared, through whichever wrapper and call of the group."""
        self.gradient_factors = 0.0
        for reference in self.after_void:
            if forget := reference():
                forget()

    def note_ranks(self, lost: list[int], joined: list[int]) -> None:
        for callback in list(self.ranks_callbacks):
            callback(list(lost), list(joined))

    def notify(self, event: _C.Event, roster_changed: bool) -> None:
        self.rosters += roster_changed
        if self._shards and roster_changed:
            self._shards.regroup()
        if event == _C.Event.values_synced:
            self._unseen.note_sync(roster_changed)
            self.drift.note_sync(roster_changed)
            return
        is_void = event == _C.Event.round_voided
        if not self._is_connected:
            self.connected().fail_round() if is_void else self.connected().reduce()
            return
        self._check_not_reconfigured()  # The module may have been called around its wrapper.
        self.trained.note_round(roster_changed)
        self.finalization.note_round(is_void, self._module.parameters())
        self._unseen.note_round(roster_changed, self._no_sync)
        self.replica_checks.after_round(is_void)
        self.drift.after_round(self.handle, roster_changed, is_void)
        self.handle.group.membership.check_is_inside("train")
        announce_ranks(self.handle.group)
        self.catch_up.after_round(self.handle, is_void)
        if not is_void:
            self._finish_round()

    def _finish_round(self) -> None:
        if self._shards:
            self._shards.reduce()
        while self.futures:
            self.futures.pop().wait()
        for parameter in self._stepped_in_backward:
            if parameter.grad is not None:
                _compat.step_in_backward(parameter)
                parameter.grad = None
