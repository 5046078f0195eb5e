"""`deepspeed.utils.zero_to_fp32`: a checkpoint's whole weights. It needs no process group."""

import argparse
import dataclasses
import functools
import io
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from bucketred import export
from bucketred._checkpoint import folder
from bucketred._checkpoint.deepspeed.files import Files, is_checkpoint
from bucketred._checkpoint.reader import Reader
from bucketred._checkpoint.schema import master_key, weight_key
from bucketred._checkpoint.weights import check_ranks_are_alike
from bucketred._errors import Error
from bucketred._shard.unshard.sharded_param import is_sharded
from bucketred.integrations.deepspeed import client_state, schema
from bucketred.integrations.deepspeed.engine_checkpoints import stored_record

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_model_state_files",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
    "main",
]

_WEIGHTS_FILE = re.compile(
    r"(pytorch_model(-\d+-of-\d+)?\.bin|model(-\d+-of-\d+)?\.safetensors)(\.index\.json)?"
)


@dataclasses.dataclass(eq=False)
class LazyTensor:
    """As in DeepSpeed, `contiguous()` reads it. Tied names have the same one."""

    shape: torch.Size
    dtype: torch.dtype
    _read: Callable[[], torch.Tensor]

    def contiguous(self) -> torch.Tensor:
        return self._read().to(self.dtype)


def _weights(path: Path, dtype: torch.dtype, excludes_frozen: bool) -> dict[str, Any]:
    """Plain tensors are lazy. What else a state dict holds, such as extra state, is not."""
    check_ranks_are_alike(reader := export._source(path))

    @functools.cache
    def value(name: str) -> Any:
        key = master_key(name) if master_key(name) in reader else weight_key(name)
        if (form := reader.form(key)) is None:
            return reader.value(key)
        kind = dtype if form.is_floating_point() and form.dtype != torch.float64 else form.dtype
        return LazyTensor(form.shape, kind, functools.partial(reader.value, key))

    frozen = set(reader.contents.get("frozen", ()) if excludes_frozen else ())
    sources = reader.contents["weights"].items()
    return {name: value(source) for name, source in sources if name not in frozen}


def _tag_folder(checkpoint_dir: Any, tag: Any) -> Path:
    root = folder.as_path(checkpoint_dir)
    return root / (folder.latest_tag(root) or "" if tag is None else str(tag))


def _read(weights: dict[str, Any], *, ties: bool = True) -> dict[str, Any]:
    read = functools.cache(LazyTensor.contiguous) if ties else LazyTensor.contiguous
    return {name: read(w) if isinstance(w, LazyTensor) else w for name, w in weights.items()}


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Any,
    tag: Any = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    weights = _weights(_tag_folder(checkpoint_dir, tag), torch.float32, exclude_frozen_parameters)
    return weights if lazy_mode else _read(weights)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Any, tag: Any = None
) -> nn.Module:
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not any(map(is_sharded, model.parameters())):
        model.cpu()
    model.load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: Any,
    output_dir: Any,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: Any = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes the files that `from_pretrained` reads, and holds one of them in memory at a time."""
    if (kind := schema.DTYPES.get(str(dtype).lower().removeprefix("torch."))) is None:
        raise Error(f"dtype is {dtype!r}. Pass float32, float16 or bfloat16.")
    weights = _weights(_tag_folder(checkpoint_dir, tag), kind, exclude_frozen_parameters)
    weights = {name: each for name, each in weights.items() if isinstance(each, LazyTensor)}
    stem, suffix = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    save: Any = torch.save
    if safe_serialization:
        save = functools.partial(save_file, metadata={"format": "pt"})
    output, shards = folder.as_path(output_dir), _split(weights, max_shard_size)
    numbers = [f"-{n + 1:05}-of-{len(shards):05}" * (len(shards) > 1) for n in range(len(shards))]
    files = {f"{stem}{n}.{suffix}": shard for n, shard in zip(numbers, shards, strict=True)}
    for file, shard in files.items():
        write = functools.partial(save, _read(shard, ties=not safe_serialization))
        folder.write_atomically(output / file, write)
        del write
    written = set(files)
    if len(files) > 1:
        places = {name: file for file, shard in files.items() for name in shard}
        index = {
            "metadata": {"total_size": sum(map(_size, weights.values()))},
            "weight_map": places,
        }
        written.add(file := f"{stem}.{suffix}.index.json")
        folder.write_atomically(output / file, lambda f: f.write_text(json.dumps(index, indent=2)))
    for old in output.iterdir():  # A loader might prefer the weights of an earlier conversion.
        if _WEIGHTS_FILE.fullmatch(old.name) and old.name not in written and old.is_file():
            old.unlink()


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Any, output_dir: Any, *args: Any, **kwargs: Any
) -> None:
    convert_zero_checkpoint_to_state_dict(checkpoint_dir, output_dir, "fp32", *args, **kwargs)


def _size(tensor: LazyTensor) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


def _split(weights: dict[str, LazyTensor], limit: int | str | None) -> list[dict[str, LazyTensor]]:
    """In order. A tied name goes with its first."""
    if not (size := re.fullmatch(r"(\d+\.?\d*) *([KMGT]?)B?", str(limit or "1000000TB").upper())):
        raise Error(f'max_shard_size is {limit!r}. Pass a number of bytes, or such as "5GB".')
    most, used = float(size[1]) * 1000 ** " KMGT".index(size[2] or " "), 0
    shards: list[dict[str, LazyTensor]] = [{}]
    homes: dict[LazyTensor, dict[str, LazyTensor]] = {}
    for name, tensor in weights.items():
        if tensor not in homes:
            if shards[-1] and used + _size(tensor) > most:
                shards.append({})
                used = 0
            homes[tensor], used = shards[-1], used + _size(tensor)
        homes[tensor][name] = tensor
    return shards


# [Note: DeepSpeed's state files]
# Lightning's conversion opens two of DeepSpeed's files with `torch.load`, for the stage and for the
# client state. A checkpoint of ours has neither, so they are made in a temporary folder. They have
# no weights, as at stage 3. The caller runs the client state's pickles, as it would DeepSpeed's.
# DeepSpeed's own optimizer file would need its classes, so that one is always made.


class _Pickle:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return functools.partial(torch.load, weights_only=False), (io.BytesIO(self._data), "cpu")


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="bucketred-")


def _as_file(state: dict[str, Any], kind: str) -> str:
    file = Path(tempfile.mkdtemp(dir=_scratch().name)) / f"zero_pp_rank_0_mp_rank_00_{kind}.pt"
    torch.save(state, file)
    return str(file)


def get_optim_files(checkpoint_dir: Any) -> list[str]:
    """See [Note: DeepSpeed's state files]."""
    if not is_checkpoint(path := folder.as_path(checkpoint_dir)):
        folder.read_manifest(path)
    return [_as_file({"optimizer_state_dict": {"zero_stage": 3}}, "optim_states")]


def get_model_state_file(checkpoint_dir: Any, zero_stage: int = 3) -> str:
    """See [Note: DeepSpeed's state files]."""
    if is_checkpoint(path := folder.as_path(checkpoint_dir)):
        return str(Files(path).first_model)
    record = stored_record(reader := Reader(folder.read_manifest(path)))
    state = {
        **record.get("counters", {}),
        "lr_scheduler": record.get("lr_scheduler"),
        "dp_world_size": reader.contents["ranks"],
        **client_state.unpack(record.get("client_state", {}), _Pickle),
    }
    return _as_file(state, "model_states")


def get_model_state_files(checkpoint_dir: Any) -> list[str]:
    return [get_model_state_file(checkpoint_dir)]


def main() -> None:
    """For the script that `save_checkpoint` leaves in its folder."""
    parser = argparse.ArgumentParser(description="Writes a checkpoint's weights in fp32.")
    parser.add_argument("checkpoint_dir", help="the folder that has the tags")
    parser.add_argument("output_dir", help="the folder to write the weights into")
    parser.add_argument("-t", "--tag", help="default: the latest")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="show an error's traceback")
    options = vars(parser.parse_args())
    shows_traceback = options.pop("debug")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**options)
    except (Error, OSError) as error:
        if shows_traceback:
            raise
        parser.exit(1, f"{error}\n")
