"""Writes the weights of a checkpoint as one safetensors file. It needs no process group."""

import argparse
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from bucketred._checkpoint import folder
from bucketred._checkpoint.deepspeed import files as deepspeed
from bucketred._checkpoint.deepspeed.reader import DeepSpeedReader
from bucketred._checkpoint.items import is_dense
from bucketred._checkpoint.ranks import explain
from bucketred._checkpoint.reader import Reader
from bucketred._checkpoint.schema import master_key, weight_key
from bucketred._checkpoint.source import Source
from bucketred._checkpoint.weights import check_ranks_are_alike, some
from bucketred._errors import Error


def _tensors(reader: Source, masters: bool) -> dict[str, torch.Tensor]:
    """A tied weight is read once for each name, since the format has no shared tensors."""
    check_ranks_are_alike(reader)
    tensors, skipped = {}, []
    for name, source in reader.contents["weights"].items():
        takes_master = masters and master_key(source) in reader
        value = reader.value(master_key(source) if takes_master else weight_key(source))
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            value = value.to_dense()
        if is_dense(value):
            tensors[name] = value
        else:
            skipped.append(name)
    if skipped:
        _say(f"leaving out {some(skipped)}: the format holds only plain tensors.")
    if omitted := reader.contents["omitted"]:
        _say(f"the checkpoint was saved with omit_frozen, and so lacks {some(omitted)}.")
    if masters and not any(master_key(name) in reader for name in tensors):
        _say("the checkpoint has no masters, so these are its weights.")
    return tensors


def _source(checkpoint: Path) -> Source:
    """Ours or DeepSpeed's, as rank 0 sees it."""
    if deepspeed.is_checkpoint(checkpoint):
        return DeepSpeedReader(checkpoint)
    (manifest := folder.read_manifest(checkpoint)).verify()
    return Reader(manifest)


def _read(checkpoint: Path, masters: bool) -> dict[str, torch.Tensor]:
    """Starts again if a save replaces the checkpoint meanwhile."""
    if deepspeed.is_checkpoint(checkpoint):
        return _tensors(DeepSpeedReader(checkpoint), masters)
    tensors: dict[str, torch.Tensor] = {}

    def read() -> None:
        manifest.verify()
        tensors.update(_tensors(Reader(manifest), masters))

    for _ in folder.attempts_to_read(checkpoint):
        manifest = folder.read_manifest(checkpoint)
        if manifest.survives(read):
            break
    return tensors


def _export(checkpoint: Path, output: Path, masters: bool) -> None:
    checkpoint /= folder.latest_tag(checkpoint) or ""
    own = [checkpoint / name for name in (folder.MANIFEST, *folder.deepspeeds_in(checkpoint))]
    data = None if deepspeed.is_checkpoint(checkpoint) else folder.read_manifest(checkpoint).data
    target = output.resolve()
    if target in map(Path.resolve, own) or (data and target.parent == data.resolve()):
        raise Error(f"{output} is a part of the checkpoint. Choose another output.")
    if output.exists() and not output.is_file():
        raise Error(f"{output} is not a file. Name one, such as model.safetensors.")
    tensors = _read(checkpoint, masters)

    def write(draft: Path) -> None:
        draft.touch()
        mode = draft.stat().st_mode  # Some versions of the library make a private file.
        save_file(tensors, draft, metadata={"format": "pt"})
        draft.chmod(mode)

    folder.write_atomically(output, write)
    print(f"Wrote {len(tensors)} tensors to {output}")


def _say(message: str) -> None:
    print(f"bucketred.export: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bucketred.export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder that save or save_checkpoint wrote")
    parser.add_argument("output", type=Path, help="the file to write, or to replace atomically")
    parser.add_argument(
        "--masters", action="store_true", help="take the fp32 masters in place of 16-bit weights"
    )
    options = parser.parse_args(arguments)
    try:
        _export(options.checkpoint, options.output, options.masters)
    except Exception as error:
        _say(explain(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
