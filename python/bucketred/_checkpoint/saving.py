"""`bucketred.save`."""

import contextlib
import os
from typing import Any

from torch import nn
from torch.optim import Optimizer

from bucketred import _C
from bucketred._checkpoint import atomic_save, folder, history, random_states
from bucketred._checkpoint.call import Call
from bucketred._checkpoint.items import CONTENTS, EXTRA, HABITS, Items, weight_key
from bucketred._checkpoint.ranks import until_done
from bucketred._checkpoint.weights import wrapper_of
from bucketred._errors import Error


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    omit_frozen: bool = False,
) -> None:
    """Writes a checkpoint into the folder `path`, in place of the one that is there.

    Call it on every rank, between steps. Whenever it fails or is killed, the folder holds a whole
    checkpoint if it did before. An error on one rank is a `bucketred.Error` on all, and so is a
    save after a step or a load that stopped halfway.

    Args:
        model: A `bucketred.DDP`, sharded or not.
        optimizer: An ordinary optimizer, or the one that `bucketred.shard` returned.
        extra: What `load` is to return on this rank, such as a step number and a scheduler's state.
        omit_frozen: Leaves out frozen and quantised parameters, which `load` then leaves alone.
            One that was trained before it was frozen is kept.
    """
    wrapper_of(model)._reducer.group.membership.check_is_inside("save a checkpoint")
    until_done(lambda: _save(path, model, optimizer, extra, omit_frozen))


def _save(path: Any, model: nn.Module, optimizer: Any, extra: Any, omit_frozen: bool) -> None:
    from bucketred._checkpoint import storage  # It imports DCP, which is slow.

    call = Call("bucketred.save", path, model, optimizer, omit_frozen=bool(omit_frozen))
    ranks, items = call.ranks, Items()
    ranks.run(call.history.check_is_whole)
    trained = _trained(call) if omit_frozen else set()
    aliases = ranks.run(lambda: _describe(call, items, extra, omit_frozen, trained))
    share = items.share_of(ranks)
    if call.weights.replicas_differ(items):
        _check_steps_are_equal(call, call.ranks.reducer.ranks_may_differ)
    with contextlib.ExitStack() as draft:
        name = ranks.from_first(
            lambda: draft.enter_context(atomic_save.new_generation(call.root)).name
        )
        data = call.root / name

        def write() -> folder.Files:
            if ranks.rank and not data.is_dir():
                raise Error(
                    f"Rank 0 has made {name}, and it is not in {call.root}. All ranks must pass "
                    "the same path, on a file system that they share, and no other job may save "
                    "there at the same time."
                )
            with atomic_save.explaining_cancellation(data):
                return storage.write_share(data, share, ranks.rank)

        def finish() -> None:
            with draft:
                files = {name: file for files in written for name, file in files.items()}
                with atomic_save.explaining_cancellation(data):
                    folder.commit(data, files | storage.write_index(data, ranks.size, aliases))
                folder.sync(call.root)

        written = ranks.gather(write)
        ranks.from_first(finish)


def _trained(call: Call) -> set[str]:
    """Collective. The names of parameters that any rank knows to have been trained."""
    state = call.state
    found = call.ranks.gather(lambda: call.weights.trained() + (state.stepped() if state else []))
    return {name for names in found for name in names}


def _check_steps_are_equal(call: Call, steps_apart: bool) -> None:
    """Collective. The counts mean nothing after `join()`, on a replacement, or under local SGD,
    where one rank's gradient scaler may skip a step."""
    group = call.ranks.reducer.group
    is_comparable = not (
        steps_apart or group.join_sync._last_active or group.membership.is_replacement
    )
    counts = call.ranks.gather(lambda: call.history.steps_since_load() if is_comparable else None)
    if len(known := sorted(set(counts) - {None})) > 1:
        behind = [r for r, n in zip(call.ranks.labels, counts, strict=True) if n == known[0]]
        raise Error(
            f"bucketred.save failed: The ranks' weights differ, and {_C.name_ranks(behind)} took "
            f"{known[0]} optimizer steps where another took {known[-1]}. {history.FIX}"
        )


def _describe(
    call: Call, items: Items, extra: Any, omit_frozen: bool, trained: set[str]
) -> dict[str, str]:
    """Fills `items`. Returns the keys of tied weights, each with the key of its data."""
    items.add_object(EXTRA, extra, "extra")
    items.add_object(HABITS, call.ranks.reducer.habits(), "The plan")
    contents = {
        "ranks": call.ranks.size,
        "members": list(call.ranks.labels),
        "generators": random_states.global_digests() if call.ranks.size == 1 else {},
        **call.weights.describe(items, omit_frozen, trained),
        "optimizer": call.state.describe(items) if call.state else None,
    }
    items.add_object(CONTENTS, contents, "The optimizer's options")
    names = contents["weights"].items()
    return {weight_key(name): weight_key(source) for name, source in names if name != source}
