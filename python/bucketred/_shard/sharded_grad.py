"""What `.grad` holds while the gradient is sharded. See [Note: sharded gradients]."""

import functools
import math
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _C, _compat
from bucketred._comm.agreement import Problem
from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import norms
from bucketred._shard.gradient_slices import REDUCTIONS, Sliced, refuse

if TYPE_CHECKING:
    from bucketred._shard.state import ShardState

_SCALINGS = ("mul_", "div_")
_CLAMPS = ("clamp_", "clamp_min_", "clamp_max_", "nan_to_num_")
_TESTS = ("isnan", "isinf", "eq", "ne", "gt", "ge", "lt", "le")
_READS = ("_to_copy", "view", "pow", "abs", *_TESTS, *REDUCTIONS)


def nan_for(parameter: torch.Tensor) -> torch.Tensor:
    """The memory beneath a `ShardedGradient`. Call it before a round, whose end must not fail."""
    return _nan(parameter.grad_dtype or parameter.dtype, parameter.device)


@functools.cache
@torch.inference_mode(False)
def _nan(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.full((), math.nan, dtype=dtype, device=device)


class ShardedGradient(torch.Tensor):
    """Beneath it is one NaN, for native code that reads a tensor's memory without asking."""

    _shard: _C.Shard
    _state: "ShardState"  # A weak proxy: a gradient must not keep its wrapper alive.
    is_hidden: bool  # See [Note: hidden gradients].

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(parameter: torch.Tensor, shard: _C.Shard, state: "ShardState") -> "ShardedGradient":
        made = compat.as_subclass(nan_for(parameter).expand(parameter.shape), ShardedGradient)
        made._shard, made._state, made.is_hidden = shard, state, state.has_engine
        return made

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """GradScaler refuses fp16 gradients, which would underflow. These are unscaled in fp32."""
        stored = super().dtype
        return torch.float32 if stored == torch.float16 else stored

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, ShardedGradient) or value._shard is not self._shard:
            refuse("assigning its .data")

    def __repr__(self) -> str:  # type: ignore[override]
        held = f"{self._shard.start}:{self._shard.stop}"
        return f"ShardedGradient(shape={list(self.shape)}, elements on this rank={held})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == compat.UNSCALE_OPERATOR:
            return _check_and_unscale(*args)
        if name == "record_stream":  # No stream can read it.
            return None
        target, *operands = args
        if name in ("detach", "alias") and target._shard.is_current():
            return cls.of(target._shard.parameter, target._shard, target._state)
        if name == "linalg_vector_norm" and "out" not in kwargs:
            return _norm(*args, **kwargs)
        if name == "_foreach_norm":
            return _foreach_norm(*args, **kwargs)
        if _is_statistic(name, operands) and "out" not in kwargs:
            return func(*map(_sliced, args), **kwargs)
        if not name.startswith("_foreach_"):
            _edit(name, target, operands, kwargs)
            return target
        for number, each in enumerate(target):
            own = [x[number] if isinstance(x, list | tuple) else x for x in operands]
            _edit(name.removeprefix("_foreach_"), each, own, kwargs)
        return None


def _norm(
    gradient: ShardedGradient,
    ord: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Collective."""
    if gradient.is_hidden or (dim and len(dim) < gradient.dim()):
        refuse("a norm of its rows or columns" if dim else "a norm")
    state = gradient._state
    norm = state.norms.of(state.reducer, gradient._shard, float(ord))
    return norm.to((dtype or gradient.dtype).to_real()).view([1] * gradient.dim() * keepdim)


def _foreach_norm(gradients: list[torch.Tensor], ord: float = 2, dtype: Any = None) -> list[Any]:
    return [
        _norm(each, ord, dtype=dtype)
        if isinstance(each, ShardedGradient)
        else torch.linalg.vector_norm(each, ord, dtype=dtype)
        for each in gradients
    ]


def _is_statistic(name: str, operands: list[Any]) -> bool:
    """Or the start of one. What a script might assign to `.grad`, as `.grad / 2`, is not."""
    is_product = name == "mul" and isinstance(operands[0], ShardedGradient | Sliced)
    return is_product or name in _READS


def _sliced(value: Any) -> Any:
    if not isinstance(value, ShardedGradient):
        return value
    if value.is_hidden:
        refuse("reading it")
    state = value._state
    return Sliced.of(state.norms.slice_of(state.reducer, value._shard).to(value.dtype), value)


def _is_number(value: object) -> bool:
    is_scalar = type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex()
    return is_scalar or isinstance(value, Real)


_read: Any = WeakIdKeyDictionary()  # The version and the value of each factor that is a tensor.


def _value_of(factor: Any) -> float:
    """Torch's clipping multiplies all gradients by one tensor, which must cost one sync."""
    if not isinstance(factor, torch.Tensor) or factor.is_cpu or factor.is_inference():
        return float(factor)
    if _read.get(factor, [None])[0] != (version := _compat.version_of(factor)):
        _read[factor] = version, float(factor)
    return float(_read[factor][1])


def _edit(name: str, target: Any, operands: list[Any], options: dict[str, Any]) -> None:
    """Does in place to this rank's slice what every rank asks for the whole."""
    values = [value for value in (*operands, *options.values()) if value is not None]
    if name not in ("zero_", *_SCALINGS, *_CLAMPS) or not all(map(_is_number, values)):
        refuse(name)
    if not isinstance(target, ShardedGradient):
        getattr(target, name)(*operands, **options)
    elif name == "zero_" and target._state.has_engine:  # It decides what `zero_grad` drops.
        target._shard.parameter.grad = None
    elif name in _SCALINGS:
        factor = torch.tensor(_value_of(operands[0]), dtype=torch.float64)
        by = float(factor if name == "mul_" else 1 / factor)
        target._shard.scale(by)
        target._state.gradient_factors += by - 1 if math.isfinite(by) else 0
    elif name in _CLAMPS and target._state.may_overflow:
        raise Error(
            f"{name} would work on gradients that may be multiplied by a loss scale, "
            "and hide an overflow. Clip with optimizer.clip_grad_norm_(max_norm)."
        )
    else:
        target._state.norms.forget(target._shard)
        for tensor in target._shard.edit():
            if tensor is not None:
                getattr(tensor, name)(*operands, **options)


def _check_and_unscale(gradients: list[Any], found: torch.Tensor, unscale: torch.Tensor) -> None:
    """GradScaler's one operation. It is collective, so that all ranks find an overflow or none."""
    sharded = [each for each in gradients if isinstance(each, ShardedGradient)]
    shards, reducer = [each._shard for each in sharded], sharded[0]._state.reducer.connected()
    reducer.assemble()
    problem: Problem = None
    if len(sharded) < len(gradients):
        problem = "some gradients are not reduced yet. Call model.reduce() before the GradScaler."
    try:
        term = norms.term_of(shards)
    except torch.OutOfMemoryError as error:
        term, problem = math.nan, error
    call = "GradScaler's check (a rank without a batch calls model.reduce() first)"
    terms = reducer.agree(call, term, problem)
    if not math.isfinite(sum(terms)):
        found.fill_(1)
    factor = float(unscale)
    for shard in shards:
        shard.scale(factor)
