"""`bucketred.save` and `bucketred.load`."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred import _C
from bucketred._checkpoint import folder, history, optimizers, random_states
from bucketred._checkpoint.deepspeed import files as deepspeed
from bucketred._checkpoint.deepspeed.reader import DeepSpeedReader
from bucketred._checkpoint.items import Items
from bucketred._checkpoint.ranks import Ranks, until_done
from bucketred._checkpoint.reader import Reader
from bucketred._checkpoint.schema import CONTENTS, EXTRA, HABITS, weight_key
from bucketred._checkpoint.source import Source
from bucketred._checkpoint.weights import Weights, wrapper_of
from bucketred._errors import Error
from bucketred._shard.optimizer import ShardedOptimizer

T = TypeVar("T")
Optimizers = Optimizer | Sequence[Optimizer] | None


class _Call:
    """The parts of one save or load. Making one is collective, and checks the arguments."""

    def __init__(self, name: str, path: Any, model: Any, optimizer: Any, **options: Any) -> None:
        wrapper = wrapper_of(model)
        self.ranks = ranks = Ranks(wrapper, name)
        self.root = ranks.run(lambda: folder.as_path(path))
        self.weights = ranks.run(lambda: Weights(wrapper))
        self.state = state = ranks.run(lambda: optimizers.state_of(optimizer, self.weights))
        ranks.require_same(lambda: {"The optimizer": state.label if state else "None", **options})
        self.history = history.History(wrapper._reducer, state.optimizer if state else None)
        if state:
            state.collect()


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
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
        optimizer: An ordinary one, a list of those, or the one that `bucketred.shard` returned.
        extra: What `load` is to return on this rank, such as a step number and a scheduler's state.
        omit_frozen: Leaves out frozen and quantised parameters, which `load` then leaves alone.
            One that was trained before it was frozen is kept.
    """
    wrapper_of(model)._reducer.group.membership.check_is_inside("save a checkpoint")
    until_done(lambda: _save(path, model, optimizer, extra, omit_frozen))


def _save(path: Any, model: nn.Module, optimizer: Any, extra: Any, omit_frozen: bool) -> None:
    from bucketred._checkpoint import storage  # It imports DCP, which is slow.

    call = _Call("bucketred.save", path, model, optimizer, omit_frozen=bool(omit_frozen))
    ranks, weights, state, items = call.ranks, call.weights, call.state, Items()
    ranks.run(call.history.check_is_whole)
    known = ranks.gather(lambda: weights.trained() + (state.stepped() if state else []))
    trained = set[str]().union(*known)  # The parameters that any rank knows to have been trained.

    def describe() -> dict[str, str]:
        """Fills `items`. Returns the keys of tied weights, each with the key of its data."""
        items.add_object(EXTRA, extra, "extra")
        items.add_object(HABITS, ranks.reducer.habits(), "The plan")
        contents = {
            "ranks": ranks.size,
            "members": list(ranks.labels),
            "generators": random_states.global_digests() if ranks.size == 1 else {},
            **weights.describe(items, omit_frozen, trained),
            "optimizer": state.describe(items) if state else None,
        }
        items.add_object(CONTENTS, contents, "The optimizer's options")
        names = contents["weights"].items()
        return {weight_key(name): weight_key(source) for name, source in names if name != source}

    aliases = ranks.run(describe)
    share = items.share_of(ranks)
    if weights.replicas_differ(items):
        _check_steps_are_equal(call)
    with contextlib.ExitStack() as draft:
        name = ranks.from_first(lambda: draft.enter_context(folder.new_generation(call.root)).name)
        data = call.root / name

        def write() -> folder.Files:
            if ranks.rank and not data.is_dir():
                raise Error(
                    f"Rank 0 has made {name}, and it is not in {call.root}. All ranks must pass "
                    "the same path, on a file system that they share, and no other job may save "
                    "there at the same time."
                )
            with folder.explaining_cancellation(data):
                return storage.write_share(data, share, ranks.rank)

        def finish() -> None:
            with draft:
                files = {name: file for files in written for name, file in files.items()}
                with folder.explaining_cancellation(data):
                    folder.commit(data, files | storage.write_index(data, ranks.size, aliases))
                folder.sync(call.root)
            deepspeed.set_aside(call.root, extra)

        written = ranks.gather(write)
        ranks.from_first(finish)


def _check_steps_are_equal(call: _Call) -> None:
    """Collective. The counts mean nothing after `join()`, on a replacement, or under local SGD,
    where one rank's gradient scaler may skip a step."""
    reducer, group = call.ranks.reducer, call.ranks.reducer.group
    may_differ = reducer.ranks_may_differ or group.join_sync._last_active
    is_comparable = not (may_differ or group.membership.is_replacement)
    counts = call.ranks.gather(lambda: call.history.steps_since_load() if is_comparable else None)
    if len(known := sorted(set(counts) - {None})) > 1:
        behind = [r for r, n in zip(call.ranks.labels, counts, strict=True) if n == known[0]]
        raise Error(
            f"bucketred.save failed: The ranks' weights differ, and {_C.name_ranks(behind)} took "
            f"{known[0]} optimizer steps where another took {known[-1]}. {history.FIX}"
        )


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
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
    path: Any,
    model: nn.Module,
    optimizer: Any,
    check: Callable[[Any], object],
    *,
    strict: bool,
    masters_of: Any = None,
) -> Any:
    """`check` may refuse the `extra`. Without `strict`, it skips weights that one side lacks.
    Without `optimizer`, a sharded one may still get its masters."""
    call = _Call("bucketred.load", path, model, optimizer)
    ranks, weights, state = call.ranks, call.weights, call.state
    if all(reasons := ranks.gather(lambda: folder.why_absent(call.root))):
        raise folder.Absent(f"bucketred.load failed: {reasons[0]}")
    streams = ranks.gather(random_states.global_digests)
    own_streams = [name for name, first in streams[0].items() if streams[-1].get(name) != first]

    part: optimizers.OptimizerState | optimizers.MastersAlone | None = state
    if not state and isinstance(masters_of, ShardedOptimizer):
        part = ranks.run(lambda: optimizers.MastersAlone(masters_of, weights))

    def look(manifest: folder.Manifest | None) -> tuple[Source, Any]:
        """Without a manifest, it reads DeepSpeed's files."""
        reader = (
            Reader(manifest, ranks.rank, ranks.labels, own_streams)
            if manifest
            else DeepSpeedReader(call.root, ranks.rank, ranks.size, own_streams)
        )
        check(extra := reader.own_value(EXTRA))
        weights.check(reader, strict)
        if part:
            part.check(reader)
        return reader, extra

    def make_room() -> None:
        if part:
            part.make_room()

    def read(reader: Source, extra: Any) -> tuple[Any, list[int]]:
        """Reads all, and changes nothing."""
        if part:
            part.read(reader)
        weights.read(reader)
        return extra, reader.habits()

    if any(ranks.gather(lambda: deepspeed.is_checkpoint(call.root))):
        seen = ranks.run(lambda: look(None))
        make_room()
        extra, habits = ranks.run(lambda: read(*seen))
    else:
        tries = folder.attempts_to_read(call.root)
        extra, habits = next(
            filter(None, (_try_to_read(call, look, make_room, read) for _ in tries))
        )
    call.history.begin_loading()
    try:
        ranks.run(lambda: weights.replace(weights.loaded))
    except Error as error:
        if weights.backup is None:
            raise _left_half_done(error) from error
        weights.replace(weights.backup)
        call.history.undo_loading()
        raise
    weights.write(weights.slices, "bucketred.load")
    call.history.finish_loading("model")
    if part:
        try:
            ranks.run(part.replace)
        except Error as error:
            raise _left_half_done(error) from error
    if state:
        call.history.finish_loading("optimizer")
    weights.finish_loading()
    ranks.reducer.resume(habits)
    return extra


def _left_half_done(error: Error) -> Error:
    return type(error)(f"{error} A part of the checkpoint has been loaded, so load one again.")


def _try_to_read(
    call: _Call,
    look: Callable[[folder.Manifest], Any],
    make_room: Callable[[], None],
    read: Callable[..., T],
) -> T | None:
    """Collective. None on all ranks if another job's save has replaced the checkpoint meanwhile."""
    ranks, seen, results = call.ranks, [], []
    manifest = ranks.run(lambda: folder.read_manifest(call.root))
    if len(set(ranks.gather(lambda: manifest.data.name))) > 1:
        if any(ranks.gather(manifest.is_replaced)):
            return None
        ranks.require_same(lambda: {"The checkpoint": manifest.data.name})

    def survives(stage: Callable[[], object]) -> bool:
        return all(ranks.gather(lambda: manifest.survives(stage)))

    is_whole = survives(lambda: manifest.verify(ranks.rank, ranks.size))
    if not (is_whole and survives(lambda: seen.extend(look(manifest)))):
        return None
    make_room()
    return results[0] if survives(lambda: results.append(read(*seen))) else None
