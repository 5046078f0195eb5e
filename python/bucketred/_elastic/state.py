"""A state dict as JSON and a list of tensors. Reading it builds plain data, and runs no code."""

import collections
import sys
from typing import Any

import torch

_COLLECTIONS = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_MAPPINGS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict, "dict": dict}


def flatten(value: Any, tensors: list[torch.Tensor], place: str) -> Any:
    """Appends to `tensors`. Raises a TypeError that names the place of what cannot travel."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        array = flatten(torch.from_numpy(numpy.array(value)), tensors, place)
        return ["array" if isinstance(value, numpy.ndarray) else "scalar", array]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        return _flatten_tensor(value.detach(), tensors, place)
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [flatten(each, tensors, f"{place}[{i}]") for i, each in enumerate(value)]]
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [name, [_flatten_item(key, each, tensors, place) for key, each in value.items()]]
    raise TypeError(f"{place} is a {type(value).__name__}")


def _flatten_item(key: Any, value: Any, tensors: list[torch.Tensor], place: str) -> list[Any]:
    return [
        flatten(key, tensors, f"a key of {place}"),
        flatten(value, tensors, f"{place}[{key!r}]"),
    ]


def _flatten_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor], place: str) -> Any:
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        coo = tensor.to_sparse()
        # Coalescing would change the order of later sums, and so their bits.
        parts = [flatten(part, tensors, place) for part in (coo._indices(), coo._values())]
        return ["sparse", [*parts, list(tensor.shape), coo.is_coalesced(), str(tensor.layout)]]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError(f"{place} is a tensor without plain values")
    tensors.append(tensor)
    return ["tensor", [len(tensors) - 1, not tensor.is_cpu]]


def rebuild(flat: Any, tensors: list[torch.Tensor]) -> Any:
    """Tensors that were on an accelerator go to this rank's."""
    if not isinstance(flat, list):
        return flat
    name, inside = flat
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](rebuild(each, tensors) for each in inside)
    if name in _MAPPINGS:
        return _MAPPINGS[name]({rebuild(k, tensors): rebuild(v, tensors) for k, v in inside})
    if name == "tensor":
        number, is_on_device = inside
        return tensors[number].cuda() if is_on_device else tensors[number]
    if name == "sparse":
        indices, values, shape, is_coalesced, layout = inside
        parts = rebuild(indices, tensors), rebuild(values, tensors)
        coo = torch.sparse_coo_tensor(
            *parts, shape, is_coalesced=is_coalesced, check_invariants=True
        )
        return coo.to_sparse(layout=named(layout, torch.layout))
    if name in ("array", "scalar"):
        array = rebuild(inside, tensors).numpy()
        return array if name == "array" else array[()]
    return bytes.fromhex(inside) if name == "bytes" else named(inside, torch.dtype)


def named(name: str, kind: type) -> Any:
    """Such as torch.float32."""
    found = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(found, kind):
        raise TypeError(f"{name} is no {kind.__name__} of this torch")
    return found
