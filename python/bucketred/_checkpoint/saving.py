"""`bucketred.save`."""

import contextlib
import os
from typing import Any

from torch import nn
from torch.optim import Optimizer

from bucketred._checkpoint import folder
from bucketred._checkpoint.call import Call
from bucketred._checkpoint.items import CONTENTS, EXTRA, HABITS, Items, weight_key
from bucketred._checkpoint.ranks import until_done
from bucketred._checkpoint.weights import wrapper_of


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
    checkpoint if it did before. An error on one rank is a `bucketred.Error` on all.

    Args:
        model: A `bucketred.DDP`, sharded or not.
        optimizer: An ordinary optimizer, or the one that `bucketred.shard` returned.
        extra: What `load` is to return on this rank, such as a step number and a scheduler's state.
        omit_frozen: Leaves out frozen and quantised parameters, which `load` then leaves alone.
            One for which the optimizer has state has been trained, and is kept.
    """
    wrapper_of(model)._runtime.handle.link.check_is_inside("save a checkpoint")
    until_done(lambda: _save(path, model, optimizer, extra, omit_frozen))


def _save(path: Any, model: nn.Module, optimizer: Any, extra: Any, omit_frozen: bool) -> None:
    from bucketred._checkpoint import storage

    call = Call("bucketred.save", path, model, optimizer, omit_frozen=bool(omit_frozen))
    ranks, items = call.ranks, Items()
    stepped = ranks.gather(lambda: call.state.stepped() if call.state and omit_frozen else [])
    trained = {name for names in stepped for name in names}
    aliases = ranks.run(lambda: _describe(call, items, extra, omit_frozen, trained))
    share = items.share_of(ranks)
    with contextlib.ExitStack() as draft:
        name = ranks.from_first(lambda: draft.enter_context(folder.new_generation(call.root)).name)
        data = call.root / name
        written = ranks.gather(lambda: storage.write_share(data, share, ranks.rank, ranks.size))

        def finish() -> None:
            with draft:
                files = {name: file for files in written for name, file in files.items()}
                folder.commit(data, files | storage.write_index(data, ranks.size, aliases))

        ranks.from_first(finish)


def _describe(
    call: Call, items: Items, extra: Any, omit_frozen: bool, trained: set[str]
) -> dict[str, str]:
    """Fills `items`. Returns the keys of tied weights, each with the key of its data."""
    items.add_object(EXTRA, extra, "extra")
    items.add_object(HABITS, call.ranks.handle.habits(), "The plan")
    contents = {
        "ranks": call.ranks.size,
        **call.weights.describe(items, omit_frozen, trained),
        "optimizer": call.state.describe(items) if call.state else None,
    }
    items.add_object(CONTENTS, contents, "The optimizer's options")
    names = contents["weights"].items()
    return {weight_key(name): weight_key(source) for name, source in names if name != source}
