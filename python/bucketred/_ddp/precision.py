"""Torch's `mixed_precision` argument.

The parameters stay as they are. For the length of a forward, and again of its backward, where a
checkpoint may repeat it, the module holds differentiable casts in their place. So gradients
accumulate in full precision, and nothing is left in low precision after an evaluation or an error.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from bucketred import _compat
from bucketred._compat import quantised
from bucketred._ddp.copies import named_in_pickles
from bucketred._reducer.inner_shards import walk
from bucketred._reducer.tensors import tensors_in
from bucketred._shard.unshard.sharded_param import ShardedTensor, cast_lazily


def cast_buffers(wrapper: DistributedDataParallel) -> None:
    if (dtype := getattr(wrapper.mixed_precision, "buffer_dtype", None)) is None:
        return
    buffers = _compat.unignored(wrapper.module.named_buffers(), wrapper)
    originals = {name: each.dtype for name, each in buffers.items() if each.is_floating_point()}
    for name in originals:
        buffers[name].data = buffers[name].to(dtype)
    vars(wrapper)["_buffer_dtypes"] = originals
    wrapper.register_state_dict_post_hook(_widen_buffers)


@named_in_pickles("_precision")
def _widen_buffers(wrapper: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, dtype in vars(wrapper)["_buffer_dtypes"].items():
        if (key := f"{prefix}module.{name}") in state:
            state[key] = state[key].to(dtype)


class Caster:
    """One wrapper's. With no config it does nothing. The user's thread and autograd's call it,
    never at once."""

    def __init__(self, module: nn.Module, ignored: set[str], config: Any) -> None:
        self._module, self._ignored = module, _compat.ignored_names(ignored)
        self._dtype: torch.dtype | None = config and config.param_dtype
        self.reduce_dtype: torch.dtype | None = config and (config.reduce_dtype or self._dtype)
        self.swapped_in: list[ForwardCasts] = []

    def cast_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return _compat.cast_inputs(self._dtype, args, kwargs) if self._dtype else (args, kwargs)

    @_compat.not_compiled
    def cast_parameters(self) -> "ForwardCasts | None":
        """Returns the casts, swapped in, unless there is nothing to cast."""
        if self._dtype is None:
            return None
        nodes = list(walk(self._module))
        sparse = {id(node.module.weight) for node in nodes if node.is_sparse_table}
        entries = [
            (slots, key, tensor)
            for node in nodes
            for slots in [_compat.own_parameters(node.module)]
            for key, tensor in slots.items()
            if tensor is not None and not is_lazy(tensor) and not node.manages(tensor)
            if tensor.is_floating_point() and tensor.dtype != self._dtype
            if not quantised.is_4bit(tensor)
            if node.prefix + key not in self._ignored
        ]
        return ForwardCasts(self, entries, self._dtype, sparse).swap_in() if entries else None

    def uncast(self) -> contextlib.AbstractContextManager[object]:
        """The module holds its own parameters from this call to the end of the context."""
        if not self.swapped_in:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        for casts in self.swapped_in[::-1]:
            stack.callback(casts.swap_out().swap_in)
        return stack


class _Cast(torch.autograd.Function):
    """`Tensor.to` would keep a sharded parameter whole, and refuses a sparse gradient."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        context.dtype = tensor.dtype
        return cast_lazily(tensor, dtype)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0].to(context.dtype), None


@dataclass(eq=False)
class ForwardCasts:
    """The casts of one forward."""

    _caster: Caster
    _entries: list[tuple[dict[str, Any], str, torch.Tensor]]  # Each with its module's dict and key.
    _dtype: torch.dtype
    _sparse: set[int]  # The ids of the parameters that get sparse gradients.
    _casts: dict[int, torch.Tensor] = field(default_factory=dict)

    def swap_in(self) -> "ForwardCasts":
        self._caster.swapped_in.append(self)
        for slots, key, tensor in self._entries:
            if key in slots and slots[key] is tensor:
                if id(tensor) not in self._casts:
                    self._casts[id(tensor)] = _compat.differentiate_at_once(self._cast(tensor))
                slots[key] = self._casts[id(tensor)]
        return self

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._sparse or isinstance(tensor, ShardedTensor):
            return _Cast.apply(tensor, self._dtype)
        return tensor.to(self._dtype)

    @_compat.not_compiled
    def swap_out(self) -> "ForwardCasts":
        self._caster.swapped_in.remove(self)
        for slots, key, tensor in self._entries:
            if id(tensor) in self._casts and key in slots and slots[key] is self._casts[id(tensor)]:
                slots[key] = tensor
        return self

    @_compat.not_compiled
    def return_in_backward(self, output: Any) -> None:
        for tensor in tensors_in(output):
            for node in _compat.nodes_of(tensor):
                node.register_prehook(self._begin_backward)

    def _begin_backward(self, _: Any) -> None:
        if self not in self._caster.swapped_in:
            with torch.enable_grad():
                _compat.at_end_of_backward(self.swap_in()._end_backward)

    def _end_backward(self) -> None:
        self.swap_out()
        self._casts.clear()  # The user may keep the loss, and with it this object.
