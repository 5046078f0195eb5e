"""`bucketred.load_safetensors`."""

import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from bucketred import _C
from bucketred._checkpoint import folder, limits
from bucketred._checkpoint.ranks import Ranks
from bucketred._checkpoint.weights import (
    Weights,
    check_form,
    offset_in,
    range_of,
    some,
    staged,
    wrapper_of,
)
from bucketred._compat import quantised
from bucketred._errors import Error
from bucketred._shard.optimizer import ShardedOptimizer
from bucketred._shard.owned_param import OwnedParam
from bucketred._shard.unshard.sharded_param import is_sharded

_CALL = "bucketred.load_safetensors"
_INDEX = "model.safetensors.index.json"


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@torch.inference_mode(False)
def load_safetensors(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
    key_of: Callable[[str], str] | None = None,
    build: Callable[[str, Callable[[str], torch.Tensor]], torch.Tensor | None] | None = None,
) -> Unmatched:
    """Fills the model's weights in place. Of a sharded parameter, each rank reads only its slice.

    Call it on every rank, between steps. A failure is a `bucketred.Error` on all ranks, and leaves
    the model as it was.

    Args:
        path: A file, an index of files, or a folder that `save_pretrained` has written.
        optimizer: The sharded one, whose masters then keep what a 16-bit model rounds off.
        strict: Whether a key that only one side has is an error.
        key_of: Gives the file's key for one of the module's `state_dict()`.
        build: Makes a tensor that the files lack from others, or returns None. It gets the name,
            and a function that reads a key.

    Returns:
        `missing_keys` and `unexpected_keys`, as `load_state_dict` does.
    """
    wrapper = wrapper_of(model)
    ranks = Ranks(wrapper, _CALL)
    weights = ranks.run(lambda: Weights(wrapper))
    files = ranks.run(lambda: _Files(folder.as_path(path)))
    tensors = ranks.run(lambda: _targets(weights, lambda n: (key_of or str)(n) in files.paths))
    keys = ranks.run(lambda: {name: (key_of or str)(name) for name in tensors})
    owned = optimizer._refresh() if isinstance(optimizer, ShardedOptimizer) else {}
    if isinstance(optimizer, ShardedOptimizer):
        narrow = (each for each in owned.values() if each.is_narrow)
        trained = (each for each in narrow if each.parameter.requires_grad)
        optimizer._give_homes(trained, _CALL, settles=False)
    values: dict[torch.Tensor, torch.Tensor] = {}
    masters: dict[OwnedParam, torch.Tensor] = {}

    def keep(target: Any, read_range: Callable[[int, int], torch.Tensor]) -> None:
        flat = read_range(*(held := range_of(target)))
        value = flat if _C.sharded_storage(target) else flat.view(target.shape)
        values[target] = staged(target, value)
        if (each := owned.get(target)) and each.rounds(flat.dtype):
            bounds = each.region.start, each.region.stop
            masters[each] = flat if bounds == held else read_range(*bounds)

    def read() -> Unmatched:
        """The files may have a tied weight under any of its names."""
        found = {tensors[name]: name for name in reversed(keys) if keys[name] in files.paths}
        for name, target in tensors.items():
            is_lacking = target not in found and target not in values
            if build and is_lacking and (built := build(name, files.whole)) is not None:
                check_form(name, target, built)
                keep(target, partial(_copy_range, built))
        missing = [name for name, t in tensors.items() if t not in found and t not in values]
        extra = sorted(files.paths.keys() - keys.values() - files.taken)
        lacks = [f"The model has {some(missing)}, which the files lack."] if missing else []
        lacks += [f"The files have {some(extra)}, which the model lacks."] if extra else []
        if strict and lacks:
            raise Error(
                f"{' '.join(lacks)} Pass key_of or build to match them, or strict=False to load "
                "the rest. If the model has lost a tie between weights, restore it before you "
                "shard."
            )
        for target, name in list(found.items()):
            if name in weights.quantised.parts and quantised.holds_offset(name):
                values[target] = offset_in(name, files.whole(keys[found.pop(target)]))
            else:
                check_form(name, target, files.form(keys[name]))
        for target, name in found.items():
            keep(target, partial(files.read, keys[name]))
        return Unmatched(missing, extra)

    unmatched = ranks.run(read)
    ranks.require_same(lambda: {"The number of tensors to load": len(values)})
    weights.write(values, _CALL)
    values.clear()
    while masters:
        OwnedParam.seed_master(*masters.popitem())
    return unmatched


load_safetensors.__module__ = "bucketred"


def _targets(weights: Weights, is_in_files: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    """A wrapper is filled by its parts, unless it is whole and can take what the files have."""
    tensors = {name: v for name, v in weights.values.items() if isinstance(v, torch.Tensor)}
    for name, parts in weights.quantised.wrappers.items():
        if is_sharded(tensors[name]) or not is_in_files(name):
            del tensors[name]
            tensors |= {quantised.safetensors_key(name, key): part for key, part in parts.items()}
    return tensors | weights.quantised.parts


def _copy_range(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor.detach().reshape(-1)[start:stop].clone()


class _Files:
    """A file is opened anew for each read, so that its mapped pages do not add up."""

    def __init__(self, path: Path) -> None:
        self.paths: dict[str, Path] = {}
        self.taken: set[str] = set()  # By `whole`.
        for file in _list(path):
            with _open(file) as opened:
                for key in opened.keys():  # noqa: SIM118
                    if self.paths.setdefault(key, file) != file:
                        raise Error(
                            f"{key} is in both {self.paths[key].name} and {file.name}. Pass the "
                            "one file or index that you mean."
                        )

    def form(self, key: str) -> torch.Tensor:
        with _open(self.paths[key]) as opened:
            shape = (part := opened.get_slice(key)).get_shape()
            sample = part[:1] if math.prod(shape[:1]) > 1 else opened.get_tensor(key)
            return torch.empty(shape, dtype=sample.dtype, device="meta")

    def read(self, key: str, start: int, stop: int) -> torch.Tensor:
        """A row-major range, from only the rows that it touches."""
        with _open(self.paths[key]) as opened:
            shape = (part := opened.get_slice(key)).get_shape()
            if stop - start in (0, math.prod(shape)):
                return _copy_range(opened.get_tensor(key), start, stop)
            row = math.prod(shape[1:])
            rows = part[start // row : (stop - 1) // row + 1]
            return _copy_range(rows, start % row, start % row + stop - start)

    def whole(self, key: str) -> torch.Tensor:
        if key not in self.paths:
            raise Error(f"The files have no {key}. Have build read only the keys that they have.")
        self.taken.add(key)
        with _open(self.paths[key]) as opened:
            tensor: torch.Tensor = opened.get_tensor(key).clone()
        return tensor


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise Error(
            f"{file} is damaged, or is not a safetensors file ({error}). Get it again."
        ) from None


def _list(path: Path) -> list[Path]:
    if path.is_dir():
        if (path / _INDEX).exists() or (path / "model.safetensors").exists():
            return _list(path / (_INDEX if (path / _INDEX).exists() else "model.safetensors"))
        if files := sorted(path.glob("*.safetensors")):
            return files
        raise Error(f"{path} has no safetensors file. For a checkpoint, call bucketred.load().")
    if not path.exists():
        raise Error(f"{path} does not exist. Pass a path that every rank can read.")
    if path.suffix != ".json":
        return [path]
    if path.stat().st_size > limits.SAFETENSORS_INDEX_BYTES:
        raise Error(
            f"{path} has more than {limits.SAFETENSORS_INDEX_BYTES} bytes, which is the limit for "
            "an index. Get it again."
        )
    try:
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        files = [path.parent / name for name in names]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Error(f"{path} is not an index with a weight_map. Get it again.") from None
    if absent := [file.name for file in files if not file.is_file()]:
        raise Error(f"{path} lists {some(absent)}, which is not beside it. Get all its files.")
    return files
