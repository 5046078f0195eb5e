"""Which rank holds which elements of a parameter's master weights and optimizer state.

[Note: state layouts]
How gradients are cut is the reducer's business (see [Note: slices]), and norms, clipping and loss
scales work on those slices. Who steps an element is a `StateLayout`'s. The step, offloading, state
dicts and checkpoints know only its regions, and reach gradients and weights only through it. An
elementwise optimizer has the `FlatLayout`, and any other the `HomeLayout`: see [Note: homes].
"""

import abc
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from bucketred import _C
from bucketred._compat import optimizers as compat

# Torch's optimizers keep one of each for a whole parameter, which may itself be one number.
COUNTERS = frozenset({"step", "mu_product", "mu", "eta"})
# The keys and lengths of vectors, such as tables, that are as long in a slice of any length.
Constants = Container[tuple[str, int]]


class Region(NamedTuple):
    """The elements [start, stop) of a parameter, in row-major order."""

    start: int = 0
    stop: int = 0
    # The parameter's, if one rank steps all of it in that shape. Otherwise regions are flat.
    shape: torch.Size | None = None

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """Its elements, in the shape in which the optimizer gets them."""
        return flat if self.shape is None or not self.numel else flat.view(self.shape)

    def elementwise(self, state: dict[Any, Any], constants: Constants) -> list[str]:
        """The keys of the tensors in its state that have one element for each of its own."""
        shape = (self.numel,) if self.shape is None else self.shape
        return [
            key
            for key, value in state.items()
            if isinstance(key, str) and type(value) in (torch.Tensor, torch.nn.Parameter)
            if value.layout == torch.strided and not value.is_quantized and value.shape == shape
            if (shape or key not in COUNTERS)
            if self.shape is not None or (key, self.numel) not in constants
        ]

    def cut(self, key: str, value: Any, shape: torch.Size) -> Any:
        """Its part of an entry of an ordinary optimizer's state, for a parameter of this shape."""
        if self.shape is not None:
            return value
        if (
            isinstance(value, torch.Tensor)
            and value.shape == shape
            and (shape or key not in COUNTERS)
        ):
            return value.detach().to_dense().reshape(-1)[self.start : self.stop].clone()
        for tensor in (each for each in compat.tensors_in(value) if each.numel() > 1):
            if tensor is not value:
                raise ValueError(f"its {key} is a {type(value).__name__} of tensors")
            raise ValueError(f"its {key} has shape {list(value.shape)}, not {list(shape)}")
        return compat.map_tensors(lambda each: each.detach().clone(), value)


class StateLayout(abc.ABC):
    """A parameter is given as this rank's shard of its gradient. Tensors have the shape of
    `Region.view`. The thread that steps the optimizer calls it."""

    @abc.abstractmethod
    def region_of(self, shard: _C.Shard) -> Region:
        """This rank's, which may be empty. Those of all ranks hold each element once."""

    def can_read_weights(self, shard: _C.Shard) -> bool:
        """Inside `step` it always can."""
        return True

    @abc.abstractmethod
    def read_gradient(
        self, shard: _C.Shard, buffer: torch.Tensor, offset: int, scale: float
    ) -> torch.Tensor:
        """Inside `step`: the region's mean gradient times `scale`, in the type and on the device of
        `buffer`, which has room for it at `offset`."""

    @abc.abstractmethod
    def read_weights(self, shard: _C.Shard) -> torch.Tensor:
        """The region's weights, or a copy. Without a master, this is the tensor that is stepped."""

    @abc.abstractmethod
    def write_weights(self, shard: _C.Shard, stepped: torch.Tensor, is_master: bool) -> None:
        """Inside `step`: takes the stepped master, or else the result of `read_weights`."""


class FlatLayout(StateLayout):
    """Each rank owns the elements whose gradient it has, so only the new weights travel."""

    def region_of(self, shard: _C.Shard) -> Region:
        return Region(shard.start, shard.stop)

    def read_gradient(
        self, shard: _C.Shard, buffer: torch.Tensor, offset: int, scale: float
    ) -> torch.Tensor:
        if not buffer.is_cpu or shard.parameter.is_cpu:
            return shard.gradient_in(buffer, offset, scale)
        sent = shard.gradient()  # It goes to the host while it is narrow.
        gradient = buffer.narrow(0, offset, len(sent)).copy_(pinned_copy(sent, sent.dtype))
        return gradient.mul_(shard.factor * scale)

    def read_weights(self, shard: _C.Shard) -> torch.Tensor:
        return shard.weights()

    def write_weights(self, shard: _C.Shard, stepped: torch.Tensor, is_master: bool) -> None:
        if not has_live_slice(shard):
            rows = (parameter := shard.parameter).data.contiguous()
            rows.view(-1)[shard.start : shard.stop] = stepped
            parameter.data.copy_(rows)
        elif is_master:
            shard.weights().copy_(stepped, non_blocking=True)


def has_live_slice(shard: _C.Shard) -> bool:
    """Whether `shard.weights()` is the parameter's own memory, and no copy."""
    parameter = shard.parameter
    return parameter.is_contiguous() or _C.sharded_storage(parameter) is not None


def pinned_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor)
