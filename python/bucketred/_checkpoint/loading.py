"""`bucketred.load`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred._checkpoint import folder, random_states
from bucketred._checkpoint.call import Call
from bucketred._checkpoint.items import EXTRA
from bucketred._checkpoint.ranks import until_done
from bucketred._checkpoint.reader import Reader
from bucketred._errors import Error


class _Staged(NamedTuple):
    """All that a load has read before it changes anything."""

    values: dict[str, Any]
    slices: dict[torch.Tensor, torch.Tensor]
    backup: dict[str, Any] | None  # Of the module, if it may refuse the values.
    extra: Any
    habits: list[int]
    trained: list[str]  # A save that omitted frozen parameters kept these, so the next one must.


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Loads a checkpoint in place, whatever number of ranks and stage it was saved under.

    Call it on every rank, between steps. A checkpoint that is damaged, foreign or newer is a
    `bucketred.Error` on all ranks, and leaves the model and the optimizer as they were.

    Returns:
        The `extra` that this rank saved, also on another number of ranks. A rank that saved none
        gets rank 0's, with new random states in place of those that were rank 0's alone.
    """
    return until_done(lambda: load_checked(path, model, optimizer, lambda _: None, strict=True))


@torch.inference_mode(False)
def load_checked(
    path: Any, model: nn.Module, optimizer: Any, check: Callable[[Any], object], *, strict: bool
) -> Any:
    """`check` may refuse the `extra`. Without `strict`, it skips weights that one side lacks."""
    call = Call("bucketred.load", path, model, optimizer)
    ranks, weights, state = call.ranks, call.weights, call.state
    if all(reasons := ranks.gather(lambda: folder.why_absent(call.root))):
        raise folder.Absent(f"bucketred.load failed: {reasons[0]}")
    streams = ranks.gather(random_states.global_digests)
    own_streams = [name for name, first in streams[0].items() if streams[-1].get(name) != first]

    def read(manifest: folder.Manifest) -> _Staged:
        reader = Reader(manifest, ranks.rank, ranks.labels, own_streams)
        check(extra := reader.own_value(EXTRA))
        weights.check(reader, strict)
        if state:
            state.check(reader)
            state.read(reader)
        values, slices = weights.read(reader)
        backup = weights.copy(keep_sharded=True) if weights.may_refuse(values) else None
        trained = list(reader.contents["weights"]) if reader.contents["omitted"] else []
        return _Staged(values, slices, backup, extra, reader.habits(), trained)

    attempts = (_try_to_read(call, read) for _ in folder.attempts_to_read(call.root))
    values, slices, backup, extra, habits, trained = next(filter(None, attempts))
    call.history.begin_loading()
    try:
        ranks.run(lambda: weights.replace(values))
    except Error as error:
        if backup is None:
            raise _left_half_done(error) from error
        weights.replace(backup)
        call.history.undo_loading()
        raise
    weights.write(slices, "bucketred.load")
    call.history.finish_loading("model")
    if state:
        try:
            ranks.run(state.replace)
        except Error as error:
            raise _left_half_done(error) from error
        call.history.finish_loading("optimizer")
    weights.note_trained(trained)
    weights.clear_gradients()
    ranks.reducer.resume(habits)
    return extra


def _left_half_done(error: Error) -> Error:
    return type(error)(f"{error} A part of the checkpoint has been loaded, so load one again.")


def _try_to_read(call: Call, read: Callable[[folder.Manifest], _Staged]) -> _Staged | None:
    """Collective. None on all ranks if another job's save has replaced the checkpoint meanwhile."""
    ranks, results = call.ranks, []
    manifest = ranks.run(lambda: folder.read_manifest(call.root))
    if len(set(ranks.gather(lambda: manifest.data.name))) > 1:
        if any(ranks.gather(manifest.is_replaced)):
            return None
        ranks.require_same(lambda: {"The checkpoint": manifest.data.name})

    def survives(stage: Callable[[], object]) -> bool:
        return all(ranks.gather(lambda: manifest.survives(stage)))

    is_whole = survives(lambda: manifest.verify(ranks.rank, ranks.size))
    return results[0] if is_whole and survives(lambda: results.append(read(manifest))) else None
