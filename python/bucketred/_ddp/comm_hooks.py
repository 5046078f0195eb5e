"""A user's comm hook on `bucketred.DDP`. See [Note: comm hooks]."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from bucketred import _C
from bucketred._ddp import stock_hook
from bucketred._elastic.rule import refusal
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer

_NATIVE = [
    (default_hooks.allreduce_hook, None),
    (default_hooks.fp16_compress_hook, torch.float16),
    (default_hooks.bf16_compress_hook, torch.bfloat16),
]


def builtin(name: str, group: dist.ProcessGroup) -> tuple[object, Any]:
    """The state and hook that do what the `BuiltinCommHookType` of this name does."""
    hooks = {
        str(dist.BuiltinCommHookType.ALLREDUCE): default_hooks.allreduce_hook,
        str(dist.BuiltinCommHookType.FP16_COMPRESS): default_hooks.fp16_compress_hook,
    }
    if name not in hooks:
        raise TypeError(f"{name} is not a torch.distributed.BuiltinCommHookType.")
    return None if group is dist.group.WORLD else group, hooks[name]


def install(reducer: Reducer, state: Any, hook: Any, is_from_stock: bool = False) -> None:
    """A hook that only averages over the wrapper's ranks is replaced by the round itself.

    Its type overrides that of mixed precision, as in torch, but not `reduce_dtype`.
    """
    asked, group = reducer.settings.reduce_dtype, state
    dtypes = [dtype for known, dtype in _NATIVE if hook is known]
    if hook is stock_hook.allreduce_hook:
        group, dtypes = state.process_group, [state.reduce_dtype]
    if dtypes and _has_same_ranks(group, reducer.process_group):
        if asked and dtypes[0] not in (None, asked):
            raise ValueError(
                f"reduce_dtype is {asked}, and the comm hook sends {dtypes[0]}. Leave one out."
            )
        reducer.set_route(_C.Route(dtypes[0] or reducer.route.wire, hooked=False))
    elif asked:
        raise ValueError(
            f"reduce_dtype is {asked}, but this comm hook sends the gradients itself. Leave "
            "reduce_dtype out, and cast in the hook."
        )
    elif reducer.settings.stage:
        raise Error(
            "A comm hook works on whole buckets of an all-reduce, and a sharded model has "
            "none. To compress its gradients, pass reduce_dtype to bucketred.shard()."
        )
    elif reducer.settings.min_ranks:
        raise refusal("this comm hook", "its collectives would need the lost rank")
    else:
        reducer.set_route(_C.Route(None, hooked=True))
    reducer.comm_hook = _CommHook(state, hook, is_from_stock).run


def _has_same_ranks(state: object, group: dist.ProcessGroup) -> bool:
    theirs, ranks_of = dist.group.WORLD if state is None else state, dist.get_process_group_ranks
    return isinstance(theirs, dist.ProcessGroup) and set(ranks_of(theirs)) == set(ranks_of(group))


class _CommHook:
    """The thread that ends the round runs it."""

    def __init__(self, state: object, hook: Any, is_from_stock: bool) -> None:
        self._state, self._hook = state, hook
        self._is_from_stock = is_from_stock  # Its state was made for stock DDP's buckets.

    def run(self, buckets: list[dist.GradBucket], layout_changed: bool) -> list[torch.Tensor]:
        specs = [_BucketSpec(bucket) for bucket in buckets]
        if not isinstance(state := self._state, PowerSGDState):
            # As in stock DDP, a bucket's future may depend on later buckets.
            results = [future.wait() for future in [self._call(bucket) for bucket in buckets]]
        else:
            if layout_changed or self._is_from_stock or not _fits(state, specs):
                _reset(state)
            # It launches collectives from callbacks, which for two buckets at once have no order.
            results = [self._call(bucket).wait() for bucket in buckets]
        self._is_from_stock = False
        return [spec.fit(result) for spec, result in zip(specs, results, strict=True)]

    def _call(self, bucket: dist.GradBucket) -> Any:
        future = self._hook(self._state, bucket)
        if not isinstance(future, torch.Future):
            raise TypeError(
                f"The comm hook returned a {type(future).__name__}. Return a torch.futures.Future "
                "of the bucket's new value."
            )
        return future


class _BucketSpec:
    """What a bucket was before the hook, which may replace or resize its buffer."""

    def __init__(self, bucket: dist.GradBucket) -> None:
        buffer = bucket.buffer()
        self.index, self.shape, self.is_sparse = bucket.index(), buffer.shape, buffer.is_sparse
        self.dtype, self.device = buffer.dtype, buffer.device

    def fit(self, result: object) -> torch.Tensor:
        if isinstance(result, list) and len(result) == 1:  # As a collective's own future gives it.
            result = result[0]
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"The comm hook's future for bucket {self.index} holds a {type(result).__name__}. "
                "Set it to one tensor, the bucket's new value."
            )
        if result.numel() != self.shape.numel():
            raise ValueError(
                f"The comm hook's future for bucket {self.index} holds {result.numel()} elements. "
                f"Set it to a tensor of the bucket's size, {self.shape.numel()}."
            )
        result = result.detach().to(self.device, self.dtype)
        if self.is_sparse and result.is_sparse:
            return result.coalesce()
        return result.to_dense().reshape(-1).contiguous()


def _fits(state: PowerSGDState, specs: list[_BucketSpec]) -> bool:
    """A state from a checkpoint may be for other buckets."""
    sizes = [spec.shape.numel() for spec in specs]
    if any(index >= len(sizes) for index in (*state.error_dict, *state.p_memory_dict)):
        return False
    squares = [math.ceil(math.sqrt(size)) ** 2 for size in sizes]  # The batched hook pads.
    errors = state.error_dict.items()
    return all(error.numel() in (sizes[index], squares[index]) for index, error in errors)


def _reset(state: PowerSGDState) -> None:
    memories = (state.error_dict, state.p_memory_dict, state.q_memory_dict)
    if any(memories):
        for memory in memories:
            memory.clear()
        warnings.warn(
            "The gradient buckets have changed, so PowerSGD's error feedback and warm start begin "
            "anew. To avoid this, make all parameters trainable before the first step.",
            stacklevel=1,
        )
