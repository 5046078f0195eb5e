"""Statistics of a sharded gradient, such as `p.grad.float().pow(2).sum()` or `.isnan().any()`."""

from typing import Any, NoReturn

import torch

from bucketred import _C
from bucketred._compat import optimizers as compat
from bucketred._compat.unshard import name_of, without_memory
from bucketred._errors import Error

_COPIES = ("_to_copy", "clone", "detach", "alias")
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
REDUCTIONS = ("sum", "mean", "max", "min", "amax", "amin", "any", "all", "linalg_vector_norm")


class Sliced(torch.Tensor):
    """An elementwise function of a gradient, of which each rank has computed its own slice.
    Reducing it to one number is collective."""

    __torch_function__ = compat.NO_TORCH_FUNCTION

    _own: torch.Tensor
    _shard: _C.Shard
    _state: Any  # The ShardState's weak proxy.

    @staticmethod
    def of(own: torch.Tensor, like: Any, shape: Any = None) -> "Sliced":
        form = own.new_empty(like.shape, device="meta")
        made = without_memory(Sliced, form if shape is None else form.view(shape), own.device)
        made._own, made._shard, made._state = own, like._shard, like._state
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sliced(shape={list(self.shape)}, on this rank={self._own})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):
            return NotImplemented
        name, kwargs, first = name_of(func), kwargs or {}, args[0]
        if not isinstance(first, Sliced) or name.endswith("_") or "out" in kwargs:
            refuse(name)
        if func in _RESHAPES:
            return cls.of(first._own, first, args[1])
        if name in REDUCTIONS:
            return first._reduce(func, name, args[1:], kwargs)
        if name not in _COPIES and torch.Tag.pointwise not in func.tags:
            refuse(name)
        return cls.of(func(*(first._operand(name, each) for each in args), **kwargs), first)

    def _operand(self, name: str, value: Any) -> Any:
        if isinstance(value, Sliced) and (value._shard, value.shape) == (self._shard, self.shape):
            return value._own
        if isinstance(value, torch.Tensor) and (isinstance(value, Sliced) or value.dim()):
            refuse(name)
        return value

    def _reduce(self, func: Any, name: str, rest: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        order, own = rest[:1] if name == "linalg_vector_norm" else (), self._own
        if any(each is not None and each != [] for each in rest[len(order) :]):
            refuse(f"{name} along a dimension")
        dtype = func(own.new_zeros(1, device="cpu"), *rest, **kwargs).dtype
        if own.is_floating_point():
            own = own.to(torch.promote_types(own.dtype, torch.float32))
        part = (own.sum() if name == "mean" else func(own, *rest)).item() if len(own) else None
        reducer = self._state.reducer
        call = f"{name}{list(order) or ''} of the .grad of "
        call += f"{reducer.tensors.name_of(self._shard.parameter)} (all ranks take it)"
        found = [each for each in reducer.agree(call, part) if each is not None]
        parts = torch.tensor(found, dtype=torch.float64, device="cpu")
        if name == "mean":
            total = parts.sum() / self.numel()
        else:
            total = parts.sum() if list(order) == [0] else func(parts, *rest)
        return total.to(self.device, dtype)


def refuse(operation: str) -> NoReturn:
    raise Error(
        f"This gradient is sharded: each rank holds a slice of it, so {operation} has no whole "
        "tensor to work on. Every rank may take its norm(), or clip with torch's functions or "
        "optimizer.clip_grad_norm_(max_norm). Only the optimizer that bucketred.shard() returned "
        "can train the parameter: to use several, pass it a list of them. To move or cast the "
        "model, call zero_grad(), and then do it again."
    )
