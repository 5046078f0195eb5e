"""Chooses the home of each whole tensor: the rank that holds its master and state, and steps it.

A tensor is *settled* when it first needs state, and keeps its home from then on. So frozen and
unused ones take no rank's share. One that has a master before that has a provisional home.

Two things are to be even: the state, and the elements, which masters and the time of a step go
with. They differ for Adafactor. Each of two rules keeps all ranks' state within one tensor's of
each other, in whatever order tensors come. The one that evens the elements better is taken.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import optim

from bucketred import _C
from bucketred._compat import other_optimizers
from bucketred._shard.traits import Traits

Totals = list[list[float]]  # For each field of a `Load`, by rank.


class Load(NamedTuple):
    """What a tensor costs its home."""

    state: float  # In bytes.
    factored: float  # An unknown optimizer's state may go with the rows and columns instead.
    numel: float  # The master and the time of a step go with it.


Housed = list[tuple[int, Load]]  # Tensors with their homes.


def load_of(
    optimizer: optim.Optimizer,
    traits: Traits,
    group: Mapping[str, Any],
    shape: torch.Size,
    override: Mapping[str, Any],
) -> Load:
    """In fp32. `override` has bitsandbytes' options for this parameter."""
    numel = shape.numel()
    factored = math.prod(shape[:-2]) * sum(shape[-2:]) if len(shape) > 1 else numel
    state = other_optimizers.quantised_state_bytes(optimizer, group, numel, override)
    if isinstance(optimizer, optim.Adafactor) or other_optimizers.is_adafactor(optimizer):
        state = 4 * (factored + 1 + numel * (group.get("beta1") is not None))
    elif state is None:
        state = 4 * numel * _moments_of(optimizer, group)
    return Load(state, factored * traits.is_vouched, numel)


def _moments_of(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> int:
    if isinstance(optimizer, optim.SGD):
        return int(bool(group["momentum"]))
    if isinstance(optimizer, optim.RMSprop):
        return 1 + bool(group["momentum"]) + group["centered"]
    if isinstance(optimizer, optim.Muon | optim.Adagrad | optim.ASGD):
        return 1
    return 2 + bool(group.get("amsgrad"))


def slices_of(shard: _C.Shard, ranks: int) -> Iterator[tuple[int, int]]:
    """The rank and the length of each, in the order of their elements. See [Note: slices]."""
    numel, first, width = shard.parameter.numel(), shard.first, shard.width
    for number, start in enumerate(range(0, numel, width)):
        yield (first + number) % ranks, min(width, numel - start)


def totals_of(ranks: int, sliced: Iterable[tuple[_C.Shard, Load]]) -> Totals:
    """Of the tensors that elementwise optimizers step."""
    totals = [[0.0] * ranks for _ in Load._fields]
    for shard, load in sliced:
        for rank, length in slices_of(shard, ranks):
            _add(totals, rank, Load(load.state * length / load.numel, 0, length))
    return totals


def _with(base: Totals, housed: Housed) -> Totals:
    totals = copy.deepcopy(base)
    for rank, load in housed:
        _add(totals, rank, load)
    return totals


def is_even(base: Totals, housed: Housed) -> bool:
    states = _with(base, housed)[0]
    return max(states) - min(states) <= max(load.state for _, load in housed)


def choose(base: Totals, housed: Housed, new: list[Load]) -> list[int]:
    """The homes of `new`, beside the flat slices of `base` and the tensors that have one."""
    order = sorted(range(len(new)), key=lambda number: -new[number].numel)
    loads = [new[number] for number in order]
    largest = [max(amounts) for amounts in zip(*new, *(load for _, load in housed), strict=True)]
    filled, dealt = _with(base, housed), _with(base, housed)
    by_filling, by_dealing = list(_fill(filled, loads, largest)), list(_deal(dealt, loads))
    chosen = by_filling if max(filled[2]) <= max(dealt[2]) else by_dealing
    return [home for _, home in sorted(zip(order, chosen, strict=True))]


def _add(totals: Totals, rank: int, load: Load) -> None:
    for total, amount in zip(totals, load, strict=True):
        total[rank] += amount


def _fill(totals: Totals, loads: list[Load], largest: list[float]) -> Iterator[int]:
    """Each goes to the rank with the fewest elements, of those whose state then keeps the bound.
    The one with the least state always does."""
    for load in loads:
        eligible = list(range(len(totals[0])))
        for total, amount, most in zip(totals[:2], load, largest, strict=False):
            limit = min(total) + (most - amount) if amount else math.inf
            eligible = [rank for rank in eligible if total[rank] <= limit] or eligible
        _add(totals, home := min(eligible, key=totals[2].__getitem__), load)
        yield home


def _deal(totals: Totals, loads: list[Load]) -> Iterator[int]:
    """Every rank gets one of the largest that are left, so their elements too differ by one tensor
    at most. Of each such hand, the one with the most state goes to the rank with the least."""
    ranks = len(totals[0])
    for start in range(0, len(loads), ranks):
        hand = loads[start : start + ranks]
        heaviest = sorted(range(len(hand)), key=lambda number: -hand[number].state)
        lightest = sorted(range(ranks), key=totals[0].__getitem__)
        for number, home in sorted(zip(heaviest, lightest, strict=False)):
            _add(totals, home, hand[number])
            yield home
