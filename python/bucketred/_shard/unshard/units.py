"""Which parameters are sharded, and which of them are gathered together."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from bucketred import _compat
from bucketred._reducer.inner_shards import find_shards
from bucketred._shard.unshard import selection
from bucketred._shard.unshard.sharded_param import ShardedParameter
from bucketred._shard.unshard.unsharder import Unit

_SMALL = 1 << 14  # In elements. Gathering fewer costs more in latency than it saves in memory.


def choose(module: nn.Module, cap: int, given: Any, keep_whole: Any) -> list[Unit]:
    """A parameter is in one unit at most. `cap` is in bytes."""
    named = list(selection.select(module, given, "units").values())
    kept = set(selection.parameters_in(selection.select(module, keep_whole, "keep_whole")).values())
    candidates = _can_be_sharded(module) - kept
    free = candidates - _small(candidates, cap)

    # The innermost of two given modules takes what they share.
    order = {layer: -place for place, layer in enumerate(module.modules())}
    named.sort(key=lambda each: order[each] if isinstance(each, nn.Module) else -len(order))
    units: list[Unit] = []
    for group in itertools.chain(map(_parameters_in, named), _split(module, free, cap)):
        kinds: dict[object, Unit] = {}
        for parameter in filter(free.__contains__, group):
            kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
            free.remove(parameter)
        units += kinds.values()
    return units


def _parameters_in(part: selection.Selected) -> list[nn.Parameter]:
    return list(part.parameters()) if isinstance(part, nn.Module) else [part]


def _can_be_sharded(module: nn.Module) -> set[nn.Parameter]:
    """A parameter of another class, such as a quantised one, is read by native code."""
    ignored = _compat.ignored_names(_compat.marked_as_ignored(module))
    apart = {each.parameter for each in find_shards(module, ignored)}
    for layer in module.modules():
        renormalises = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm
        if renormalises or isinstance(layer, nn.RNNBase):  # cuDNN wants one block of memory.
            apart.update(layer.parameters(recurse=False))
    return {
        p
        for name, p in module.named_parameters()
        if name not in ignored and p not in apart and type(p) in (nn.Parameter, ShardedParameter)
        if p.layout == torch.strided and (p.is_floating_point() or p.is_complex()) and p.numel()
    }


def _small(parameters: set[nn.Parameter], cap: int) -> set[nn.Parameter]:
    """From the smallest up, while together they are within a cap or a hundredth of the model."""
    sizes: collections.Counter[int] = collections.Counter()
    for parameter in parameters:
        sizes[parameter.numel()] += parameter.nbytes
    room, most = max(cap, sizes.total() // 100), 0
    for numel in sorted(sizes):
        room -= sizes[numel]
        if room < 0 or numel >= min(_SMALL, cap // 16):
            break
        most = numel
    return {parameter for parameter in parameters if parameter.numel() <= most}


def _split(layer: nn.Module, free: set[nn.Parameter], cap: int) -> Iterator[Unit]:
    """The largest submodules that fit the cap. Those with a list are split whatever their size,
    since ranks choose among a list's members. `free` shrinks as units are taken."""
    parameters = [parameter for parameter in layer.parameters() if parameter in free]
    has_list = any(isinstance(each, selection.LISTS) for each in layer.modules())
    if sum(parameter.nbytes for parameter in parameters) <= cap and not has_list:
        yield parameters
        return
    own = [parameter for parameter in layer.parameters(recurse=False) if parameter in free]
    if isinstance(layer, selection.LISTS) or sum(parameter.nbytes for parameter in own) > cap:
        large = [parameter for parameter in own if parameter.nbytes > cap // 16]
        yield from ([parameter] for parameter in large)
    yield own
    for child in layer.children():
        yield from _split(child, free, cap)
