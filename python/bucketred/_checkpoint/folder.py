"""A checkpoint's folder: a manifest, and the generation that it points at.

[Note: atomic saves]
A save writes a new generation beside the last, syncs it, and renames a new manifest over the old.
That rename is the only change to anything that a load reads. Other generations are garbage.
"""

import contextlib
import fcntl
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bucketred._checkpoint import limits
from bucketred._errors import Error

FORMAT_VERSION = 1
MANIFEST = "bucketred.json"
LATEST = "latest"  # In a folder of an engine's checkpoints, it names the last one.
INDEX = ".metadata"  # DCP's name for it.
_FORMAT = "bucketred checkpoint"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_FILE = re.compile(r"__\d{1,9}_\d{1,9}\.distcp|__\d{1,9}\.index|\.metadata(\.tmp)?|bucketred\.json")

Files = dict[str, dict[str, int]]  # By name, what `measure` says.


class Damaged(Error):
    def __init__(self, file: Path, flaw: str) -> None:
        super().__init__(
            f"{file} {flaw}, so the checkpoint is damaged. Copy it again, or use another one."
        )


class Absent(Error, FileNotFoundError):
    """So that a script can tell its first start from damage."""


@dataclass(frozen=True)
class Manifest:
    data: Path  # The generation's folder.
    files: Files

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """Checks the sizes of all files, and the contents of this rank's share of them."""
        _check_size(self.data / INDEX, self.files[INDEX]["bytes"], limits.INDEX_BYTES)
        for number, (name, expected) in enumerate(sorted(self.files.items())):
            file = self.data / name
            if not file.is_file():
                if read_manifest(self.data.parent) != self:
                    raise Error(f"A save replaced {self.data.parent} meanwhile. Try again.")
                raise Damaged(file, "is missing")
            if (found := file.stat().st_size) != expected["bytes"]:
                flaw = "is truncated" if found < expected["bytes"] else "has grown"
                raise Damaged(file, f"{flaw}: it has {found} bytes, not {expected['bytes']}")
            if number % size == rank and measure(file) != expected:
                raise Damaged(file, "is corrupt: its checksum is wrong")


def _check_size(file: Path, size: int, limit: int) -> None:
    if size > limit:
        raise Damaged(file, f"has {size} bytes, where the limit is {limit}")


def as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise Error(
            f"The path is {path!r:.60}. Pass the checkpoint's folder as the first argument."
        )
    if "://" in os.fsdecode(path):
        raise Error(f"{os.fsdecode(path)} is a URL. Pass a folder of a mounted file system.")
    return Path(os.fsdecode(path)).expanduser()


def measure(file: Path) -> dict[str, int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(file: Path, write: Callable[[Path], object]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        write(draft)
        sync(draft)
        os.replace(draft, file)
        sync(file.parent)
    finally:
        draft.unlink(missing_ok=True)


def latest_tag(root: Path) -> str | None:
    file = root / LATEST
    if not file.is_file():
        return None
    _check_size(file, file.stat().st_size, limits.TAG_BYTES)
    with contextlib.suppress(UnicodeError):
        if "\0" not in (tag := file.read_text(encoding="utf-8-sig").strip()):
            return tag or None
    raise Damaged(file, "is not the name of a folder")


def read_manifest(root: Path) -> Manifest:
    file = root / MANIFEST
    if not file.is_file():
        raise Error(_why_not_a_checkpoint(root))
    _check_size(file, file.stat().st_size, limits.MANIFEST_BYTES)
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        raise Damaged(file, "is truncated or corrupt") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise Error(f"{file} is not the manifest of a bucketred checkpoint. Choose another path.")
    version, generation, files = map(fields.get, ("format_version", "generation", "files"))
    if type(version) is not int or version < 1:
        raise Damaged(file, "has no valid format version")
    if version > FORMAT_VERSION:
        raise Error(
            f"{root} has format version {version}, which is newer than the {FORMAT_VERSION} that "
            "this release reads. Upgrade bucketred."
        )
    if not (
        isinstance(generation, str) and _GENERATION.fullmatch(generation) and _are_files(files)
    ):
        raise Damaged(file, "is corrupt")
    return Manifest(root / fields["generation"], fields["files"])


def _are_files(files: Any) -> bool:
    return (
        isinstance(files, dict)
        and INDEX in files
        and all(_FILE.fullmatch(name) for name in files)
        and all(isinstance(f, dict) and f.keys() == {"bytes", "crc32"} for f in files.values())
        and all(type(number) is int for f in files.values() for number in f.values())
    )


def why_absent(root: Path) -> str | None:
    """None unless nothing is there, or only what an unfinished first save leaves."""
    if root.exists() and not (root.is_dir() and set(root.iterdir()) <= set(_generations(root))):
        return None
    return _why_not_a_checkpoint(root)


def _why_not_a_checkpoint(root: Path) -> str:
    if not root.exists():
        return f"{root} does not exist, so there is no checkpoint. Check the path."
    if not root.is_dir():
        fix = "Pass a folder that bucketred.save wrote, or read the file with torch.load."
    elif (root.parent / MANIFEST).is_file():
        fix = f"Pass {root.parent}, which is one."
    elif _generations(root):
        fix = f"It has no {MANIFEST}, so its first save or a copy of it never finished."
    elif any(root.glob("*_model_states.pt")):
        fix = (
            "DeepSpeed wrote it. Get its weights with the zero_to_fp32.py beside it, and start "
            "from those."
        )
    elif (root / INDEX).exists():
        fix = "Read it with torch.distributed.checkpoint, which wrote it."
    else:
        fix = f"Pass a folder that bucketred.save wrote, which has a {MANIFEST}."
    return f"{root} is not a bucketred checkpoint. {fix}"


def _generations(root: Path) -> list[Path]:
    named = (entry for entry in root.iterdir() if _GENERATION.fullmatch(entry.name))
    return [entry for entry in named if entry.is_dir() and not entry.is_symlink()]


@contextlib.contextmanager
def new_generation(root: Path) -> Iterator[Path]:
    """An empty folder, which is removed at the end unless it has been committed. For one rank."""
    if root.exists() and not root.is_dir():
        raise Error(f"{root} is a file, and a checkpoint is a folder. Choose another path.")
    missing = [folder for folder in (root, *root.parents) if not folder.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)
    with _locked(root):
        _check_is_ours(root)
        _collect_garbage(root)
        data = root / f"generation-{secrets.token_hex(8)}"
        data.mkdir()
        try:
            yield data
        finally:
            _collect_garbage(root, data)


def commit(data: Path, files: Files) -> None:
    """The files must be synced already. See [Note: atomic saves]."""
    fields = {"format": _FORMAT, "format_version": FORMAT_VERSION, "generation": data.name}
    draft = data / MANIFEST
    draft.write_text(json.dumps({**fields, "files": files}, indent=1))
    if draft.stat().st_size > limits.MANIFEST_BYTES or files[INDEX]["bytes"] > limits.INDEX_BYTES:
        raise Error(
            f"The checkpoint has too many slices to be loaded again: the limits are "
            f"{limits.INDEX_BYTES} bytes of index and {limits.MANIFEST_BYTES} of manifest. Shard "
            "over fewer ranks, or save the model in parts."
        )
    for path in (draft, data, data.parent):
        sync(path)
    os.replace(draft, data.parent / MANIFEST)
    sync(data.parent)


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    """Two saves at once would take each other's generation for garbage."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"Another save is writing to {root}. Give each job and each process group a path "
                "of its own."
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold the descriptor too.
        os.close(descriptor)


def _check_is_ours(root: Path) -> None:
    """A damaged checkpoint may be replaced. A newer or foreign one may not."""
    if (root / MANIFEST).exists():
        with contextlib.suppress(Damaged):
            read_manifest(root)
        return
    others = {entry.name for entry in set(root.iterdir()) - set(_generations(root))}
    if foreign := sorted(name for name in others - {"lost+found"} if not name.startswith(".")):
        raise Error(
            f"{root} is not a bucketred checkpoint, and holds other files, such as {foreign[0]}. "
            "Save into a new or empty folder."
        )


def _collect_garbage(root: Path, draft: Path | None = None) -> None:
    """What cannot be removed now is left for the next save."""
    with contextlib.suppress(OSError):
        try:
            current = read_manifest(root).data
        except Error:
            # Without a manifest all is garbage. Under a damaged one, any older folder may matter.
            garbage = [draft] if (root / MANIFEST).exists() else [*_generations(root)]
        else:
            garbage = [data for data in _generations(root) if data != current]
            if garbage and draft not in garbage:
                sync(root)  # The old generation stays until the new manifest is surely on disk.
        for data in filter(None, garbage):
            with contextlib.suppress(OSError):
                for file in list(data.iterdir()):
                    if _FILE.fullmatch(file.name):
                        file.unlink()
                data.rmdir()
