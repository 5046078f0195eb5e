"""A checkpoint of DeepSpeed's, under the keys of one that an engine of ours has saved."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from bucketred._checkpoint import folder, schema
from bucketred._checkpoint.deepspeed import layout, pickles
from bucketred._checkpoint.deepspeed.files import Files
from bucketred._checkpoint.deepspeed.layout import Pieces
from bucketred._checkpoint.deepspeed.optimizer import Record, Translation
from bucketred._checkpoint.deepspeed.pickles import StoredTensor
from bucketred._checkpoint.schema import EXTRA, master_key, weight_key
from bucketred._checkpoint.source import Group, Source
from bucketred._checkpoint.weights import plain_name
from bucketred._compat import checkpoint as compat
from bucketred._errors import Error

# The client's state is in one dict with these.
_DEEPSPEEDS_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params "  # noqa: SIM905
    "frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names "
    "skipped_steps global_steps global_samples dp_world_size mp_world_size ds_config ds_version "
    "checkpoint_parallel_dimensions universal_checkpoint_info".split()
)


def _name(key: str) -> str:
    return plain_name(key).replace(f"{compat.CHECKPOINTED}.", "")


class DeepSpeedReader(Source):
    """`rank` is this one's place among `size`. Up to stage 2, all get rank 0's buffers and client
    state, as under DeepSpeed."""

    def __init__(
        self, root: Path, rank: int = 0, size: int = 1, own_streams: Collection[str] = ()
    ) -> None:
        self._files = files = Files(root)
        self._own_streams, self._is_first = own_streams, rank == 0
        self._items: dict[str, Any] = {}  # Those that are the same for all ranks.
        self._in_module: dict[str, str] = {}  # The others, each with its name in the state dict.
        with files.interpreting():
            first = files.model(0)
            groups = first.get("param_shapes") or []
            self._shapes = [{_name(n): torch.Size(s) for n, s in g.items()} for g in groups]
            # Up to stage 2, the weights can be had without the optimizer's files. Views share it.
            self._flats = functools.cache(lambda: layout.flat_groups(files, self._shapes))
            self._trained = {name: n for n, group in enumerate(self._shapes) for name in group}
            self._masters = {master_key(name): name for name in self._trained}
            ranks = files.partitions if files.is_stage_3 else first["dp_world_size"]
            self.contents = {"ranks": ranks, "unshared": [], **self._list_weights()}
            self.is_resized = ranks != size
            if files.is_stage_3:
                self._rank, self._new_member = (rank, None) if rank < ranks else (0, rank)
                for each in range(rank, ranks, size):
                    files.model(each), files.optimizer(each)

    def _list_weights(self) -> dict[str, Any]:
        """At stage 3, the state dict has an empty tensor in the place of each parameter."""
        first = self._files.model(0)
        buffers = set(map(_name, first.get("buffer_names", ())))
        frozen = {_name(key): key for key in first.get("frozen_param_shapes") or ()}
        ties = {_name(key): _name(to) for key, to in (first.get("shared_params") or {}).items()}
        weights: dict[str, str] = {}
        seen: dict[object, str] = {}
        omitted = []
        for key, value in first["module"].items():
            source = ties.get(name := _name(key), name)
            is_tensor = isinstance(value, StoredTensor)
            is_empty = is_tensor and not value.shape.numel()
            is_cut = self._files.is_stage_3 and is_tensor and name not in buffers
            if is_cut and source in self._trained:
                pieces = self._flats()[self._trained[source]].pieces(source)
                self._items[weight_key(source)] = dataclasses.replace(pieces, dtype=value.dtype)
            elif is_cut and is_empty and source in frozen:
                self._items[weight_key(source)] = self._frozen_pieces(frozen[source])
            elif is_cut and is_empty:
                omitted.append(name)
                continue
            else:
                source = (
                    seen.setdefault(value.identity, name) if is_tensor and not is_empty else name
                )
                self._in_module[weight_key(name)] = key
            weights[name] = source
        if omitted and (unplaced := self._trained.keys() - weights.values()):
            raise Error(
                f"DeepSpeed has saved {min(unplaced)} under another name than the module's "
                "state_dict() gave it. Resume it there, and save the weights with "
                "save_16bit_model()."
            )
        others = self._trained.keys() | buffers
        untrained = [name for name in weights if self._trained and weights[name] not in others]
        return {"weights": weights, "omitted": omitted, "frozen": untrained}

    def _frozen_pieces(self, key: str) -> Pieces:
        files = self._files
        shape, dtype = files.model(0)["frozen_param_shapes"][key], files.fragments(0)[key].dtype
        length = layout.partition_length(shape, files.partitions)
        return Pieces(shape, dtype, lambda rank: (files.fragments(rank)[key], 0), 0, length)

    def optimizer_for(self, kind: str, groups: Sequence[Group]) -> dict[str, Any] | None:
        files = self._files
        if not (files.is_partitioned or files.model(0).get("optimizer")):
            return None
        with files.interpreting():
            translation = Translation(files, self._flats(), kind, groups)
        self._items.update(translation.items)
        return translation.contents

    def __contains__(self, key: str) -> bool:
        is_master = key in self._masters and self._files.has_partitions
        return is_master or key in self._items or key in self._in_module or key == EXTRA

    def _item(self, key: str) -> Any:
        if key in self._items:
            return self._items[key]
        with self._files.interpreting():
            if name := self._masters.get(key):
                return self._flats()[self._trained[name]].pieces(name)
            value = self._files.model(self._rank)["module"][self._in_module[key]]
        return Pieces.of(value) if isinstance(value, StoredTensor) else value

    def form(self, key: str) -> torch.Tensor | None:
        if key == EXTRA or not isinstance(item := self._item(key), Pieces):
            return None
        return torch.empty(item.shape, dtype=item.dtype, device="meta")

    def value(self, key: str) -> Any:
        if key == EXTRA:
            with self._files.interpreting():
                return self._engines_record()
        if isinstance(item := self._item(key), Pieces):
            return self.whole(key, item.shape)
        return item.read() if isinstance(item, Record) else pickles.revive_all(item, key)

    def elements(self, key: str, shape: torch.Size, start: int, stop: int) -> torch.Tensor:
        if not isinstance(item := self._item(key), Pieces) or item.shape != shape:
            raise folder.Damaged(self._files.root, f"has no {key:.200} of shape {list(shape)}")
        with self._files.interpreting():
            return item.elements(start, stop)

    def _engines_record(self) -> dict[str, Any]:
        """A script may have no use for an object in its state, such as Lightning's for its
        hyper-parameters. A schedule is of no use in part, so one `Unread` takes its place."""
        state = self._files.model(self._rank)
        in_client: set[str] = set()
        in_schedule: set[str] = set()
        own = {key: value for key, value in state.items() if key not in _DEEPSPEEDS_KEYS}
        client = pickles.revive(own, in_client)
        if in_client and self._is_first:
            message = f"The checkpoint's client state {pickles.explain_unread(in_client)}"
            warnings.warn(f"{message} Until then, using such a value raises.", stacklevel=1)
        schedule = pickles.revive(state.get("lr_scheduler"), in_schedule)
        counters = {name: state.get(name, 0) for name in schema.ENGINE_COUNTERS}
        return schema.engine_record(
            pickles.revive_all(counters, "counters"),
            pickles.Unread(min(in_schedule)) if in_schedule else schedule,
            client,
        )
