"""`bucketred.load`."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred._checkpoint import folder
from bucketred._checkpoint.call import Call
from bucketred._checkpoint.items import EXTRA
from bucketred._checkpoint.ranks import until_done
from bucketred._checkpoint.reader import Reader
from bucketred._errors import Error


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Loads a checkpoint in place, whatever number of ranks and stage it was saved under.

    Call it on every rank, between steps. A checkpoint that is damaged, foreign or newer is a
    `bucketred.Error` on all ranks, and leaves the model and the optimizer as they were.

    Returns:
        The `extra` that this rank saved, or rank 0's if the number of ranks has changed.
    """
    return until_done(lambda: load_checked(path, model, optimizer, lambda _: None, strict=True))


@torch.inference_mode(False)
def load_checked(
    path: Any, model: nn.Module, optimizer: Any, check_extra: Callable[[Any], None], *, strict: bool
) -> Any:
    """Unless it is `strict`, weights that only one side has are passed over."""
    call = Call("bucketred.load", path, model, optimizer)
    ranks, weights, state = call.ranks, call.weights, call.state
    if all(reasons := ranks.gather(lambda: folder.why_absent(call.root))):
        raise folder.Absent(f"bucketred.load failed: {reasons[0]}")
    manifest = ranks.run(lambda: folder.read_manifest(call.root))
    ranks.require_same(lambda: {"The checkpoint": manifest.data.name})
    ranks.run(lambda: manifest.verify(ranks.rank, ranks.size))

    def read() -> tuple[Any, dict[str, Any] | None, Any, list[int]]:
        reader = Reader(manifest, ranks.rank, ranks.size)
        check_extra(extra := reader.value(EXTRA))
        weights.check(reader, strict)
        if state:
            state.check(reader)
            state.read(reader)
        values = weights.read(reader)
        backup = weights.copy(but_for_hollow=True) if weights.may_refuse(values[0]) else None
        return values, backup, extra, reader.habits()

    (values, slices), backup, extra, habits = ranks.run(read)
    try:
        ranks.run(lambda: weights.replace(values))
    except Error:
        if backup is not None:
            weights.replace(backup)
        raise
    weights.write(slices, "bucketred.load")
    if state:
        ranks.run(state.replace)
    weights.clear_gradients()
    ranks.handle.resume(habits)
    return extra
