"""Gives a rank that a checkpoint does not know a random stream of its own.

Such a rank gets rank 0's values. A generator's state among them is seeded anew if the job had one
for each rank, as for dropout, and is kept if all ranks shared it, as for shuffling.
"""

import hashlib
import random
import sys
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import torch

_CUDA_STATE_BYTES = 16  # A seed and an offset.
_MUTABLE = (dict, list, deque)
_NUMPY_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
Reseed = Callable[[int], Any]


def global_digests() -> dict[str, str]:
    """Of this process's default generators, by library."""
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "random": random.getstate()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state()
    return {name: _digest(state) for name, state in states.items()}


def digests_in(value: Any) -> set[str]:
    digests = set()

    def note(state: Any, _: Reseed) -> Any:
        digests.add(_digest(state))
        return state

    _replace(value, note, set())
    return digests


def reseeded(value: Any, digests: Container[str], rank: int) -> Any:
    """Changes the value in place where it can. The same arguments give the same streams."""

    def reseed(state: Any, make: Reseed) -> Any:
        if (digest := _digest(state)) not in digests:
            return state
        return make(int(hashlib.sha256(f"{digest} {rank}".encode()).hexdigest()[:8], 16))

    return _replace(value, reseed, set())


def _replace(value: Any, action: Callable[[Any, Reseed], Any], seen: set[int]) -> Any:
    if make := _reseeder_of(value):
        return action(value, make)
    if type(value) is tuple:
        return tuple(_replace(each, action, seen) for each in value)
    inside: Any = value if isinstance(value, _MUTABLE) else getattr(value, "__dict__", None)
    if isinstance(inside, _MUTABLE) and not callable(value) and id(value) not in seen:
        seen.add(id(value))
        for key, each in list(inside.items() if isinstance(inside, dict) else enumerate(inside)):
            if (new := _replace(each, action, seen)) is not each:
                inside[key] = new
    return value


def _reseeder_of(value: Any) -> Reseed | None:
    """None unless the value has the form of a generator's state."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.dim() == 1:
        if len(value) == _CUDA_STATE_BYTES and torch.cuda.is_available():
            return lambda seed: torch.tensor([seed, 0], device="cpu").view(torch.uint8)
        if _is_taken(torch.Generator().set_state, value):
            return lambda seed: torch.Generator().manual_seed(seed).get_state()
    if type(value) is tuple and len(value) == 3 and _is_taken(random.Random(0).setstate, value):
        return lambda seed: random.Random(seed).getstate()
    is_legacy = type(value) is tuple and len(value) == 5
    name = value[0] if is_legacy else isinstance(value, dict) and value.get("bit_generator")
    if isinstance(name, str) and name in _NUMPY_GENERATORS:
        import numpy as np

        if is_legacy:
            return lambda seed: np.random.RandomState(seed).get_state()
        return lambda seed: {**value, **getattr(np.random, name)(seed).state}
    return None


def _is_taken(set_state: Callable[[Any], object], value: Any) -> bool:
    try:
        set_state(value)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return False
    return True


def _digest(state: Any) -> str:
    def plain(each: Any) -> Any:
        if isinstance(each, dict | tuple):
            return [plain(part) for part in (each.values() if isinstance(each, dict) else each)]
        return each.tolist() if hasattr(each, "tolist") else each

    return hashlib.sha256(repr(plain(state)).encode()).hexdigest()
