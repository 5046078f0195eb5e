"""Gives whole tensors their homes, alike on all ranks. See [Note: homes]."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from bucketred._shard import homes
from bucketred._shard.homes import Load
from bucketred._shard.members import Members
from bucketred._shard.owned_param import Groups, OwnedParam, ParamTable


@torch.inference_mode(False)
def give_homes(
    table: ParamTable,
    members: Members,
    groups: Groups,
    states: dict[Any, Any],
    wanted: Iterable[OwnedParam],
    call: str,
    settles: bool,
) -> None:
    """Collective. Rank 0's `wanted` are about to get state if it `settles`, and masters if not."""
    reducer, whole = table.reducer, {e.index: e for e in table.owned.values() if e.is_whole}
    own = [each for each in whole.values() if each.region.numel and not each.is_settled]
    by_rank = reducer.agree(
        call, [(e.index, bool(states.get(e.parameter)), e.master is not None) for e in own]
    )
    with_master = set()
    for index, has_state, has_master in itertools.chain(*by_rank):
        if has_state and index in whole:  # It was loaded.
            whole[index].is_settled = True
        elif has_master:
            with_master.add(index)

    chosen = []
    new = [e for e in wanted if e.is_whole and not e.is_settled and (settles or e.home is None)]
    if new and table.home_layout.rank == 0:
        every = list(table.owned.values())
        loads = dict(zip(every, members.loads_of(every, groups), strict=True))
        ranks, settled = _choose(table.home_layout.ranks, loads, new, settles), {*new}
        chosen = [(each.index, ranks[each], settles and each in settled) for each in ranks]
    for index, rank, is_settled in reducer.agree(call, chosen)[0]:
        if each := whole.get(index):  # If the groups differ, the step says so.
            if rank != each.home:
                master = _share_master(table, each, call) if index in with_master else None
                each.move_home(rank)
                each.load_master(master if each.region.numel else None)
            each.is_settled = is_settled


def _choose(
    ranks: int, loads: dict[OwnedParam, Load], new: list[OwnedParam], settles: bool
) -> dict[OwnedParam, int]:
    def choose(tensors: list[OwnedParam], beside: dict[OwnedParam, int]) -> dict[OwnedParam, int]:
        housed = [(home, loads[each]) for each, home in beside.items()]
        chosen = homes.choose(base, housed, [loads[each] for each in tensors])
        return dict(zip(tensors, chosen, strict=True))

    trained = (each for each in loads if each.has_state or each.parameter.requires_grad)
    base = homes.totals_of(ranks, ((e.shard, loads[e]) for e in trained if not e.is_whole))
    others = {each: each.home for each in loads if each.home is not None}
    present = {each: others.pop(each) for each in new if each in others}
    if not settles:
        return choose(new, others)

    # A provisional home was chosen in the belief that every tensor would get state.
    idle = [each for each in others if not each.is_settled]
    loads = loads | {each: Load(0, 0, loads[each].numel) for each in idle}
    housed = [(home, loads[each]) for each, home in (others | present).items()]
    if len(present) == len(new) and homes.is_even(base, housed):
        return present
    if len(idle) < len(others):
        return choose(new, others)
    chosen = choose(new, {})  # They are the first, and the idle ones' masters then fill the gaps.
    return chosen | (choose(idle, chosen) if idle else {})


def _share_master(table: ParamTable, each: OwnedParam, call: str) -> torch.Tensor:
    """Collective. Every rank gets it from its home."""
    master, problem = each.master if each.region.numel else None, None
    if master is None:
        try:
            master = torch.empty(each.parameter.shape, dtype=each.dtype, device=each.device)
        except RuntimeError as error:
            problem = f"there is no room to move a master to its home: {error}"
    table.reducer.agree(call, problem=problem)
    assert master is not None and each.home is not None
    master = master.to(each.device)  # It may have been offloaded for a while.
    table.reducer.broadcast(master, each.home)
    return master
