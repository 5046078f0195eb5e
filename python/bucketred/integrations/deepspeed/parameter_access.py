"""The whole gradient, master and optimizer state of an engine's parameter, whoever holds them."""

import weakref
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bucketred import _C, _compat
from bucketred._errors import Error, MismatchError
from bucketred._monitor.options import resolve_stall_seconds
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer, open_reducers
from bucketred._shard.layout import FlatLayout, Region
from bucketred._shard.masters import MasterOptimizer, is_narrow
from bucketred._shard.offloading import Offloader
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import sharded_param, writes
from bucketred.integrations.deepspeed import partitions

_LONGEST_WAIT = 1800.0  # In seconds.


class EngineParameters(Listener):
    """Finds an engine's parameters. It also keeps the gradients of the last step readable until the
    next forward, as DeepSpeed's stage 3 does: a `Trainer` calls back only after the step. That
    takes no memory, since a slice outlasts its mean."""

    def __init__(self, engine: Any, optimizer: Any) -> None:
        self.engine = weakref.ref(engine)
        self.optimizer = weakref.ref(optimizer) if optimizer else lambda: None
        self.used_up: dict[_C.Shard, tuple[torch.Tensor, int]] | None = None  # With its version.
        self._shards: dict[torch.Tensor, _C.Shard | None] = {}
        self._seen: object = None

    def shards(self, reducer: Reducer) -> dict[torch.Tensor, _C.Shard | None]:
        optimizer = self.optimizer()
        if self._seen != (now := (reducer.rosters, len(getattr(optimizer, "param_groups", ())))):
            self._seen, self._shards = now, dict.fromkeys(reducer.parameters().values())
            if reducer.settings.stage:
                self._shards = {shard.parameter: shard for shard in reducer.shards()}
            if isinstance(optimizer, ShardedOptimizer):
                optimizer._refresh()
        return self._shards

    def note_step(self, reducer: Reducer) -> None:
        slices = {shard: shard.gradient() for shard in reducer.shards() if shard.is_in_grad()}
        self.used_up = {shard: (each, _compat.version_of(each)) for shard, each in slices.items()}

    def on_forward_begin(self, reducer: Reducer) -> None:
        if torch.is_grad_enabled():
            self.used_up = None

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self.used_up = None

    def on_roster_change(self, reducer: Reducer) -> None:
        self._shards, self._seen = {}, None


def find(parameter: nn.Parameter, call: str) -> "ParameterAccess | None":
    for reducer in reversed(open_reducers()):
        listener = reducer.listeners.get(EngineParameters)
        if isinstance(listener, EngineParameters) and parameter in listener.shards(reducer):
            return ParameterAccess(reducer, parameter, call)
    return None


class ParameterAccess:
    """For one call of the user's. From stage 1 on its methods are collective, but where they work
    on a local gradient. Values have the parameter's shape."""

    def __init__(self, reducer: Reducer, parameter: nn.Parameter, call: str) -> None:
        Offloader.of(reducer).reload_whole_weights()
        self.reducer, self._parameter = reducer, parameter
        self._listener = listener = reducer.listener(EngineParameters)
        self._shard = listener.shards(reducer)[parameter]
        self._optimizer: Any = listener.optimizer()
        self._owned = None
        if isinstance(self._optimizer, ShardedOptimizer):
            self._owned = self._optimizer._table.owned.get(parameter)
        self._call = f"{call}() for {reducer.tensors.name_of(parameter)}"
        if "_local_" in call:  # For the messages of a rank that is alone in it.
            self._call += " (every rank has to call it)"
        self._dtype = torch.promote_types(parameter.dtype, torch.float32)

    # The gradient.

    def _has_local_gradient(self) -> bool:
        """Whether `.grad` is all that there is so far. The ranks find the same."""
        shard, engine = self._shard, self._listener.engine()
        if shard is None or engine is None or _compat.is_backward_running():
            return True
        is_waiting = self.reducer.settings.stage == 1 and not engine._is_round_due()
        return is_waiting and not shard.is_in_grad()

    def _local_gradient(self) -> torch.Tensor | None:
        shard = self._shard
        return shard.whole if shard and shard.is_in_grad() else self._parameter.grad

    def _reduce(self) -> _C.Shard:
        assert self._shard is not None
        if self._meet(self._local_gradient() is not None)[0]:
            self.reducer.assemble()
        return self._shard

    def gradient(self) -> torch.Tensor | None:
        if self._has_local_gradient():
            local, engine = self._local_gradient(), self._listener.engine()
            is_unused = local is None and not self._shard and engine and engine._has_reduced
            return self._place(0, None) if is_unused else local
        if (shard := self._reduce()).is_in_grad():
            return self._join(shard.start, shard.gradient().to(self._dtype) * shard.factor)
        last, version = (self._listener.used_up or {}).get(shard, (None, 0))
        is_intact = last is not None and _compat.version_of(last) == version
        has_had_one, is_gone = self._meet(last is not None, not is_intact)
        if has_had_one and is_gone:  # The optimizer has written to it.
            return None
        return self._join(shard.start, last)

    def set_gradient(self, whole: torch.Tensor) -> None:
        if self._has_local_gradient():
            if (gradient := self._local_gradient()) is not None and not gradient.is_sparse:
                gradient.copy_(whole)
            elif self._shard and _compat.is_backward_running():
                raise Error(
                    f"{self._call} came while that gradient is being computed or reduced. Return "
                    "the new one from the tensor's hook, or set it after backward."
                )
            else:
                dtype = self._parameter.grad_dtype or self._parameter.dtype
                self._parameter.grad = whole.to(dtype, copy=True)
            return
        shard = self._reduce()
        if self._meet(self._listener.used_up is not None)[0]:
            raise Error(
                f"{self._call} came after the step, which has used the gradients up. Call it "
                "between engine.backward() and engine.step(). A Trainer calls both before any "
                "callback: there, change the gradient in a hook of the parameter."
            )
        shard.ensure_mean(self.reducer.make_sharded_grad)
        shard.edit()[0].copy_(whole.reshape(-1)[shard.start : shard.stop])

    # The weights, with the bits that only their master has.

    def weights(self) -> torch.Tensor:
        parameter, shard, owned = self._parameter, self._shard, self._owned
        if shard is None:
            has_masters = isinstance(self._optimizer, MasterOptimizer)
            master = self._optimizer.master_with_edits(parameter) if has_masters else None
            values = parameter.detach() if master is None else master
            return values.to(parameter.device, self._dtype, copy=True)
        if not ((owned and owned.is_narrow) or _compat.is_backward_running()):
            return sharded_param.copy_of(parameter).to(self._dtype)  # A rank may do that alone.
        has_master = self._meet(bool(owned and owned.is_narrow and owned.master is not None))[0]
        weights = self._join(shard.start, shard.weights())
        if not (owned and has_master):
            return weights
        master = self._join(owned.region.start, owned.master)
        return torch.where(master.to(parameter.dtype) == weights, master, weights, out=weights)

    def set_weights(self, whole: torch.Tensor) -> None:
        parameter, shard, owned = self._parameter, self._shard, self._owned
        whole = whole.to(self._dtype)
        if shard is None:
            parameter.data.copy_(whole)
            if isinstance(self._optimizer, MasterOptimizer) and is_narrow(parameter):
                self._optimizer._master_of(parameter).copy_(whole)
            return
        reducer, flat, storage = self.reducer, whole.reshape(-1), _C.sharded_storage(parameter)
        own = flat[shard.start : shard.stop].to(shard.weights().device)
        problem = self._optimizer._problem_with_writing(self._call) if owned else None
        caches, only = writes.unshard_caches_of([parameter]), [storage] if storage else []
        with writes.writing(reducer, caches, self._call, problem=problem, only=only):
            reducer.update([shard], lambda *_: FlatLayout().write_weights(shard, own, True))
        if not (owned and owned.is_narrow):
            return
        if owned.is_whole and owned.home is None:  # One exchange serves the calls that follow.
            every = self._optimizer._table.owned.values()
            trained = [each for each in every if each.parameter.requires_grad]
            self._optimizer._give_homes(trained, self._call, settles=False)
        owned.seed_master(flat[owned.region.start : owned.region.stop])

    # The optimizer's state.

    def _own_state(self, key: str) -> tuple[Region, torch.Tensor | None, bool]:
        """This rank's region, its part of the entry, and whether any rank has a part."""
        parameter, owned = self._parameter, self._owned
        region = owned.region if owned else Region(0, parameter.numel(), parameter.shape)
        state = self._optimizer.state.get(parameter, {}) if self._optimizer else {}
        is_there = key in region.elementwise(state, ()) and state[key].is_floating_point()
        flags = [is_there, bool(state)]
        exists, has_state = self._meet(*flags) if self._shard else flags
        if has_state and not exists:
            raise ValueError(
                f"{self._call} failed: the optimizer has no {key!r} with a number for each "
                "element. Pass the key of such an entry, as Adam's 'exp_avg' is."
            )
        return region, state[key] if is_there else None, exists

    def state(self, key: str) -> torch.Tensor | None:
        """Zeros for a parameter that the steps so far have skipped, and None before the first."""
        region, own, exists = self._own_state(key)
        if not exists:
            states = self._optimizer.state.values() if self._optimizer else ()
            is_known = any(isinstance(each, dict) and key in each for each in states)
            if not (self._meet(is_known)[0] if self._shard else is_known):
                return None
        return self._join(region.start, own)

    def set_state(self, whole: torch.Tensor, key: str) -> None:
        region, own, exists = self._own_state(key)
        if not exists:
            raise Error(
                f"{self._call} failed: the optimizer has no state for it yet. Call it after the "
                "first step in which that parameter has a gradient."
            )
        if own is not None:
            own.copy_(region.view(whole.reshape(-1)[region.start : region.stop]))

    # Exchanges.

    def join_partitions(self, part: torch.Tensor) -> torch.Tensor:
        """Collective at every stage."""
        self._meet()
        return partitions.join_partitions(part.to(self._dtype), self._parameter, self.reducer)

    def _join(self, start: int, own: torch.Tensor | None) -> torch.Tensor:
        whole = self._place(start, own)
        if self._shard:
            dist.all_reduce(whole, group=self.reducer.process_group)
        return whole

    def _place(self, start: int, own: torch.Tensor | None) -> torch.Tensor:
        whole = torch.zeros(self._parameter.shape, dtype=self._dtype, device=self._parameter.device)
        if own is not None:
            whole.view(-1)[start : start + own.numel()] = own.reshape(-1)
        return whole

    def _meet(self, *flags: bool) -> list[bool]:
        """Raises unless all ranks are in this call. Returns whether any has set each flag."""
        if _compat.is_backward_running():
            return self._meet_in_backward(flags)
        if self._shard:
            self.reducer.listener(ShardState).assemble_once()
        return [any(each) for each in zip(*self.reducer.agree(self._call, flags), strict=True)]

    def _meet_in_backward(self, flags: tuple[bool, ...]) -> list[bool]:
        """The round has the control channel, so only time tells that a rank will not come."""
        digest = zlib.crc32(self._call.encode())
        words = torch.tensor([digest, -digest, 0, 0], device=self._parameter.device)
        words[2 : 2 + len(flags)] = torch.tensor(flags)
        seconds = min(resolve_stall_seconds(self.reducer.settings.stall_seconds), _LONGEST_WAIT)
        work = dist.all_reduce(words, dist.ReduceOp.MAX, self.reducer.process_group, async_op=True)
        advice = "In a hook, make the same calls in the same order on every rank, or call it later."
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError as error:
            message = f"The other ranks have not come to {self._call} in {seconds:g} s. {advice}"
            raise MismatchError(message) from error
        most, least, *merged = words.tolist()
        if most != -least:
            raise MismatchError(f"Not all ranks are in {self._call}. {advice}")
        return [bool(each) for each in merged[: len(flags)]]
