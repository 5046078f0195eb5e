"""One module's registration in the native group, and the target of the group's callbacks."""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from bucketred import _C, _compat
from bucketred._comm import shared_memory
from bucketred._comm.agreement import Problem, agree
from bucketred._comm.membership import Membership, MembershipRule, Solo
from bucketred._errors import Error, StepAborted
from bucketred._monitor.options import resolve_stall_seconds
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.inner_shards import InnerShard, find_shards
from bucketred._reducer.listener import EVENTS, Listener
from bucketred._reducer.tensors import Listing, ModuleTensors, NamedTensor, first_device, tensors_in

L = TypeVar("L", bound=Listener)
P = ParamSpec("P")
RunHook = Callable[[list[dist.GradBucket], bool], list[torch.Tensor]]
_Identity = tuple[WeakIdRef, torch.Size | None]  # Which tensor, and its shape unless it is lazy.

CALL = "bucketred.DDP(...)"
_PLAIN_ROUTE = _C.Route(None, hooked=False)
_LONGEST_OOM_MESSAGE = 400

# The open reducers by their ids, in the order of their registration.
_open: dict[int, "weakref.ref[Reducer]"] = {}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The wrapper's arguments that the reducer needs."""

    caps: list[int]
    overlap: bool
    protect_kept_gradients: bool
    ignored: set[str]
    mixed_precision: Any
    transport: str
    reduce_dtype: torch.dtype | None
    stage: int
    min_ranks: int | None
    rule_for: Callable[[int], MembershipRule]  # From the number of ranks. It may raise.
    stall_seconds: float | None
    strict: bool
    find_nonfinite: bool
    lazy_buckets: bool


class Reducer:
    """Reduces a module's gradients from `connect` or `wait_for_first_round` until it is closed or
    loses its last reference. The user's thread and autograd's call it, never at once.

    [Note: copies]
    One rank alone may copy or load a wrapper, for an average of the weights or to evaluate. So a
    copy begins on a group of its own with no other rank. The first round of that group shows that
    the copy is being trained. Only then does it connect, and run that round again with the others.

    Args:
        uncast: Gives a context in which the module holds its own parameters, and not their casts.
    """

    number: int  # Its id in the native group, which is the same on all ranks.
    tensors: ModuleTensors
    make_sharded_grad: Callable[[torch.Tensor, _C.Shard], torch.Tensor]  # Set by sharding.

    def __init__(
        self,
        module: nn.Module,
        process_group: dist.ProcessGroup,
        settings: Settings,
        uncast: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.module, self.process_group, self.settings = module, process_group, settings
        self.ignored, self.uncast = _compat.ignored_names(settings.ignored), uncast
        self.listeners: dict[type[Listener], Listener] = {}
        self.is_connected = False  # See [Note: copies].
        self.is_replaced = False  # A newer reducer has taken the module over.
        self.no_sync = False
        self.ranks_may_differ = False  # On purpose, as under local SGD, or with no drift check.
        self.route = _PLAIN_ROUTE
        self.comm_hook: RunHook | None = None
        self.shared_settings: dict[str, object] = {}  # Those that all ranks must have.
        self.rosters = 0  # Grows whenever the ranks have agreed on other parameters.
        self.futures: list[torch.futures.Future[Any]] = []  # The next round waits for these.
        self._handlers: dict[Any, list[Any]] = {event: [] for event in EVENTS}
        self._group: ReducerGroup | None = None  # While it is open.
        self._syncs_buffers = self._has_run = False
        self._configuration: str | None = None  # That of the process group when it connected.
        self._slices: dict[str, InnerShard] = {}  # By label, as of `list_slices`.
        self._stepped_in_backward: list[nn.Parameter] = []
        self._copied: dict[str, _Identity] | None = None  # The parameters when it began to wait.

    def subscribe(self, *listeners: Listener) -> None:
        for listener in listeners:
            self.listeners[type(listener)] = listener
            for event, handlers in self._handlers.items():
                if getattr(type(listener), event.__name__) is not event:
                    handlers.append(getattr(listener, event.__name__))

    def emit(
        self,
        event: Callable[Concatenate[Listener, "Reducer", P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Calls the listeners that override this method of `Listener`."""
        for handler in self._handlers[event]:
            handler(self, *args, **kwargs)

    def listener(self, kind: type[L]) -> L:
        return cast(L, self.listeners[kind])

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if name not in self.ignored}

    # Opening and closing.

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
            transport, rule = shared_memory.resolve(self.settings.transport), self._rule()
            stall_seconds = resolve_stall_seconds(self.settings.stall_seconds)
            shared = {
                "bucket_cap_mb": [cap / 2**20 for cap in self.settings.caps],
                "init_sync": sync_values,
                "broadcast_buffers": sync_buffers,
                "forward_sync_buffers": self._syncs_buffers,
                "mixed_precision": str(self.settings.mixed_precision),
                "transport": transport,
                "reduce_dtype": str(self.settings.reduce_dtype),
                **rule.settings(),
                "strict": self.settings.strict,
                "find_nonfinite": self.settings.find_nonfinite,
            }
            for listener in self.listeners.values():
                shared |= listener.shared_settings()
            rule.check_module(self.module, self.ignored)
        except (Error, ValueError) as error:
            agree(group.native, CALL, problem=error)
        if group.stall_inspector:  # The newest wrapper decides for all.
            group.stall_inspector.set_stall_seconds(stall_seconds)
        agree(group.native, CALL, same=shared)
        options = self._options(group, transport, sync_values, sync_values or sync_shards)
        self._register(group, options, self.route, sync_buffers)
        self.shared_settings = shared | {"The comm hook's type": str(self.route.wire)}
        self.is_connected, self._copied = True, None
        if not rule.min_ranks:
            self._configuration = _compat.configuration_of(self.process_group)
        self.emit(Listener.on_connect)

    def wait_for_first_round(self) -> None:
        """See [Note: copies]."""
        self.is_connected = False
        self._copied = self._copied or self._identities()
        group = ReducerGroup(Solo(self.process_group))
        self._register(group, self._options(group))

    def connected(self) -> "Reducer":
        """Collective if it is not connected yet."""
        if not self.is_connected:
            self.check_open()
            try:
                self.connect(
                    ReducerGroup.of(self.process_group, first_device(self.module), self._rule())
                )
            except (Error, ValueError):
                self.wait_for_first_round()
                self.clear_gradients()
                raise
        return self

    def _rule(self) -> MembershipRule:
        return self.settings.rule_for(self.process_group.size())

    def _identities(self) -> dict[str, _Identity]:
        named = self.parameters().items()
        return {name: (WeakIdRef(p), None if is_lazy(p) else p.shape) for name, p in named}

    def _options(
        self,
        group: ReducerGroup,
        transport: str = "c10d",
        sync_values: bool = False,
        sync_shards: bool = False,
    ) -> _C.Options:
        """Collective. A parameter replaced while a copy waited takes rank 0's value, as new ones
        do. In a group of its own a copy only waits for a round: it neither shards nor reports."""
        settings, copied = self.settings, self._copied
        changed = self._identities().items() - copied.items() if copied else ()
        fresh = {name for name, _ in changed}
        shards = find_shards(self.module, self.ignored) if sync_shards or fresh else []
        return _C.Options(
            settings.caps,
            settings.overlap,
            group.uses_shared_memory(transport),
            sync_at_start=sync_values,
            protect_kept_gradients=settings.protect_kept_gradients,
            fresh=fresh | {each.label for each in shards if sync_shards or each.name in fresh},
            stage=0 if group.is_solo else settings.stage,
            strict=settings.strict and not group.is_solo,
            find_nonfinite=settings.find_nonfinite and not group.is_solo,
            lazy_buckets=settings.lazy_buckets,
        )

    def _register(
        self,
        group: ReducerGroup,
        options: _C.Options,
        route: _C.Route = _PLAIN_ROUTE,
        sync_buffers: bool = False,
    ) -> None:
        """Collective. It takes over from the module's open reducer, which may be this one."""
        if previous := reducer_of(self.module):
            previous.give_way()
        self.tensors = ModuleTensors(self.module, self.ignored, sync_buffers, self._syncs_buffers)
        self._payload = [0, 0, 0, 0]
        self._saved_payload: tuple[int, list[int]] | None = None  # See `keeping_payloads`.
        try:
            self.number = group.native.add(self, options, route)
        except Error:  # All ranks have raised it.
            if previous:
                previous.wait_for_first_round()
            raise
        self._group, self.is_replaced = group, False
        self._output_hooks = group.native.output_hooks(self.number)
        self._unregister = weakref.finalize(self, _unregister, id(self), group, self.number)
        _open[id(self)] = weakref.ref(self)
        _install_global_hooks()
        self._output_hooks.set_no_sync(self.no_sync)
        self._take_over_optimizers()

    def _take_over_optimizers(self) -> None:
        ours = self.parameters().values()
        self._stepped_in_backward = _compat.take_over_optimizers_in_backward(ours)

    def close(self) -> None:
        self._unregister()
        self._group = None

    def give_way(self) -> None:
        """Closes it in favour of a newer reducer."""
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
    def membership(self) -> Membership:
        group = self._group if self.is_connected else None
        group = group or ReducerGroup.existing(self.process_group, self._rule())
        return group.membership if group else Solo(self.process_group)

    def _check_not_reconfigured(self) -> None:
        before = self._configuration
        if before and before != _compat.configuration_of(self.process_group):
            raise Error(
                "The process group has been reconfigured, and this wrapper still connects the old "
                "ranks. Wrap the module again after each reconfigure()."
            )

    # Settings that may change, also before it is open.

    def set_no_sync(self, value: bool) -> None:
        if self._group or self.is_replaced:
            self.output_hooks.set_no_sync(value)
        if value != self.no_sync:
            self.no_sync = value
            self.emit(Listener.on_no_sync_change)

    def set_buffer_sync(self, value: bool) -> None:
        self._syncs_buffers = value
        if self._group:
            self.tensors.set_buffers_in_rounds(value)

    def set_route(self, route: _C.Route) -> None:
        if self.is_connected:
            self.group.native.set_route(self.number, route)
            self.shared_settings["The comm hook's type"] = str(route.wire)
        self.route = route

    # Around the module's forward. That of a replaced wrapper counts for the newer one.

    def _current(self) -> "Reducer":
        return (reducer_of(self.module) or self) if self.is_replaced else self

    @property
    def output_hooks(self) -> _C.OutputHooks:
        return self._current()._output_hooks

    def begin_forward(self) -> None:
        needs_round = torch.is_grad_enabled()
        if needs_round:
            self._check_not_reconfigured()
        if not self._has_run:
            self._has_run = True
            self._take_over_optimizers()  # They may be applied to a module that is wrapped already.
        self.emit(Listener.on_forward_begin)
        current, is_training = self._current(), self.module.training
        if (group := current._group) is None:
            if self.is_replaced and needs_round and not self.no_sync:
                raise Error(
                    "This module has been wrapped again, and the newer wrapper deleted, so nothing "
                    "would reduce its gradients. Keep the newer wrapper, or wrap the module again."
                )
            return
        if not group.begin_forward(current.number, is_training) and needs_round:
            raise Error(
                "Another rank has deleted this bucketred.DDP, so it no longer reduces. Keep the "
                "wrapper on every rank, or wrap the module again on all of them."
            )
        trains = needs_round or is_training
        if group.join_sync.is_open and trains and not _compat.is_backward_running():
            group.join_sync.before_forward(current.number, self.no_sync and needs_round)

    def end_forward(self, output: Any) -> None:
        has_gradients = torch.is_grad_enabled()
        if self._group and self._group.stall_inspector:
            self._group.stall_inspector.rank_status.end_forward(has_gradients)
        self.emit(Listener.on_forward_end)
        for tensor in tensors_in(output) if has_gradients else ():
            self.output_hooks.add(tensor)

    # Calls into the native group.

    def await_abort(self) -> None:
        """Waits until autograd's thread has torn down a backward that has raised."""
        if self._group and not self._group.is_inherited:
            self._group.native.await_abort()

    def reduce(self) -> None:
        self.group.native.reduce(self.number)

    def assemble(self) -> None:
        """Returns once all ranks are here, and every gradient to be sharded has been."""
        self.group.native.assemble(self.number)

    def agree(self, call: str, mine: Any = None, problem: Problem = None) -> list[Any]:
        return list(self.agree_by_rank(call, mine, problem).values())

    def agree_by_rank(self, call: str, mine: Any = None, problem: Problem = None) -> dict[int, Any]:
        """`agreement.agree` for this wrapper, by global rank. A lack of memory voids the step."""
        if isinstance(problem, torch.OutOfMemoryError):
            problem = StepAborted(str(problem).partition("\n")[0][:_LONGEST_OOM_MESSAGE])
        same = {"The wrapper's number": self.number}
        advice = f"The ranks have called {call} for different models. Keep one order on every rank."
        group = self.group
        try:
            answers = agree(group.native, call, mine, same=same, problem=problem, advice=advice)
        except StepAborted:
            clear_all_gradients(group)
            raise
        if group.membership.survives_loss:  # Its labels are global ranks.
            return answers
        return {group.mesh.ranks[label]: answer for label, answer in answers.items()}

    def set_payload(self, words: Sequence[int], start: int = 0) -> None:
        """Sets some of the four unsigned 64-bit words that this rank puts in every ledger. The
        drift check has the first three, and the last says that it is in `abort_step()`."""
        self._payload[start : start + len(words)] = words
        self.group.native.set_payload(self.number, self._payload)

    def payload(self) -> list[int]:
        """The OR of all ranks' words in the latest ledger."""
        native, saved = self.group.native, self._saved_payload
        if saved and saved[0] == native.rounds_run():
            return saved[1]
        return native.merged_payload(self.number)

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

    def transport(self) -> _C.Transport:
        """A sharded model's. Launch on it only inside `update` or `run_collective`."""
        return self.group.native.transport(self.number)

    def run_collective(self, call: str, action: Callable[[], None]) -> None:
        """If `action` raises, this rank leaves its group."""
        self.group.native.run_collective(call, action)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """In place, for a sharded model."""
        values = tensor.data.contiguous()
        flat = values.view(-1)
        if flat.is_floating_point() and len(flat) > 1:  # It may be packed bits that look like NaNs.
            flat = flat.view(torch.uint8)
        self.group.native.broadcast(self.number, flat, source)
        if not tensor.is_contiguous():
            tensor.data.copy_(values)

    def sync_values(self, source: int, slice_sources: Sequence[int] = ()) -> None:
        """An inner FSDP's slice takes the value of its first replica in `slice_sources`."""
        self.tensors.list_parts_again()
        self.group.native.sync_values(self.number, source, list(slice_sources))

    def stats(self, detail: bool = False) -> dict[str, Any]:
        return self.group.native.stats(self.number, detail)

    # Callbacks of the native group, which holds this object weakly.

    def scan(self) -> Listing | None:
        self.emit(Listener.on_scan)
        with self.uncast():
            return self.tensors.scan()

    def list_slices(self) -> list[NamedTensor]:
        with self.uncast():
            self._slices = {each.label: each for each in find_shards(self.module, self.ignored)}
            return [NamedTensor(k, _C.Role.parameter, v.local()) for k, v in self._slices.items()]

    def slice_gradients(self, labels: list[str]) -> list[torch.Tensor | None]:
        with self.uncast():
            return [self._slices[label].local_gradient() for label in labels]

    def set_slice_gradients(self, by_label: dict[str, torch.Tensor]) -> None:
        with self.uncast():
            for label, gradient in by_label.items():
                self._slices[label].set_gradient(gradient)

    def materialize(self, name: str, shape: list[int]) -> None:
        """Gives a lazy tensor the shape that another rank has found for it."""
        lazy: Any = self.tensors.by_name[name]
        if not isinstance(lazy, nn.UninitializedParameter | nn.UninitializedBuffer):
            return
        lazy.materialize(tuple(shape))
        # A lazy norm makes all its tensors or none, and its statistics may not be synchronised.
        layer: Any = self.module.get_submodule(name.rpartition(".")[0])
        statistic = getattr(layer, "running_mean", None)
        if isinstance(lazy, nn.Parameter) and isinstance(statistic, nn.UninitializedBuffer):
            layer.running_mean.materialize(shape)
            layer.running_var.materialize(shape)
            layer.reset_running_stats()

    def clear_gradients(self) -> None:
        with self.uncast():
            for tensor in self.tensors.leaves():
                tensor.grad = None
        self.emit(Listener.on_gradients_cleared)

    def run_hook(self, buckets: list[dist.GradBucket], layout_changed: bool) -> list[torch.Tensor]:
        assert self.comm_hook is not None
        self.emit(Listener.on_comm_hook_begin)
        try:
            with self.uncast():
                results = self.comm_hook(buckets, layout_changed)
            self.emit(Listener.on_comm_hook_end, results)
        except Exception as error:
            if not any(each.defer_comm_hook_error(self, error) for each in self.listeners.values()):
                raise
            return []
        return results

    def notify(self, event: _C.Event, roster_changed: bool, messages: list[str]) -> None:
        with self.uncast():
            if roster_changed:
                self.rosters += 1
            if self.is_connected:
                self._emit_outcome(event, roster_changed)
            elif event == _C.Event.round_completed:  # See [Note: copies].
                self.connected().reduce()
            elif event == _C.Event.round_voided:
                self.connected().group.native.abort_step(self.number, _C.Cause.backward)
        for message in messages:
            warnings.warn(message, stacklevel=1)

    def _emit_outcome(self, event: _C.Event, roster_changed: bool) -> None:
        if roster_changed:
            self.emit(Listener.on_roster_change)
        if event == _C.Event.values_synced:
            return self.emit(Listener.on_values_synced)
        is_void = event == _C.Event.round_voided
        self._check_not_reconfigured()  # The module may have been called without its wrapper.
        self.emit(Listener.on_round_end, is_void)
        if is_void:
            return
        while self.futures:
            self.futures.pop().wait()
        for parameter in self._stepped_in_backward:
            if parameter.grad is not None:
                _compat.step_in_backward(parameter)
                parameter.grad = None


def open_reducers() -> list[Reducer]:
    """The oldest first."""
    return [reducer for reference in list(_open.values()) if (reducer := reference())]


def reducer_of(module: nn.Module) -> Reducer | None:
    return next((reducer for reducer in open_reducers() if reducer.module is module), None)


def reducers_of(group: ReducerGroup) -> list[Reducer]:
    """In the order of their numbers."""
    return [reducer for reducer in open_reducers() if reducer._group is group]


def clear_all_gradients(group: ReducerGroup) -> None:
    for reducer in reducers_of(group):
        reducer.clear_gradients()


def close_inside(module: nn.Module) -> None:
    """Closes the reducers of its submodules, such as a PEFT base's, which would reduce too."""
    parts = {id(part) for part in module.modules() if part is not module}
    for reducer in open_reducers():
        if id(reducer.module) in parts:
            reducer.give_way()


@contextlib.contextmanager
def keeping_payloads(group: ReducerGroup) -> Iterator[None]:
    """Around a checkpoint's empty round, which overwrites the merged payloads. A signal handler may
    save after a round has ended and before this rank has read them."""
    payloads = {reducer: reducer.payload() for reducer in reducers_of(group)}
    yield
    for reducer, payload in payloads.items():
        reducer._saved_payload = group.native.rounds_run(), payload


def _unregister(key: int, group: ReducerGroup, number: int) -> None:
    del _open[key]
    if not group.is_inherited:
        group.native.close(number)


@functools.cache
def _install_global_hooks() -> None:
    """They are never removed: the collector could do that while torch iterates over them."""
    nn.modules.module.register_module_parameter_registration_hook(_on_registration)
    nn.modules.module.register_module_module_registration_hook(_on_registration)
    optimizer_steps.listen()
    optimizer_steps.before_step.append(functools.partial(_emit_to_all, Listener.on_step_begin))
    optimizer_steps.after_step.append(functools.partial(_emit_to_all, Listener.on_step_end))


def _on_registration(parent: nn.Module, name: str, child: Any) -> None:
    """Hooks new parameters at once. A round would find them, but a frozen module that is called
    without its wrapper starts no round unless its new adapters have gradient hooks."""
    if child is None or torch.compiler.is_compiling():
        return
    for reducer in open_reducers():
        group = reducer._group
        if group and not group.is_inherited and (added := reducer.tensors.adopt(parent, child)):
            group.native.anticipate(reducer.number, f"{id(parent)}.{name}", added)


def _emit_to_all(event: Any, optimizer: Optimizer, has_closure: bool) -> None:
    for reducer in open_reducers():
        reducer.emit(event, optimizer, has_closure)
