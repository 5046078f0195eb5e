"""A checkpoint's folder: a manifest, and the generation that it points at.

A generation never changes, but is deleted once a save has replaced it.

[Note: atomic saves]
No lock is used, since shared file systems may refuse one, or grant it on each host. A save

1. creates an empty *draft manifest* under a new name, and then the generation that belongs to it,
2. writes and syncs the generation, and fills the draft without ever creating it again,
3. commits, by renaming the draft over the manifest. Nothing else changes what a load reads.

Deleting a draft *cancels* its save: of the rename and the deletion, only one can succeed. So a
generation without a draft is either committed or cancelled, and if the manifest, read after that,
names another, it is garbage for good.

A killed save looks like a slow one, so a save cancels those that it finds, to get their room. It
looks before it creates its own draft, so no two cancel each other. A process that was cancelled
knows of a live rival, and spares it next time, or two that keep trying might never finish.
"""

import contextlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bucketred._checkpoint import limits
from bucketred._errors import Error

FORMAT_VERSION = 1
MANIFEST = "bucketred.json"
LATEST = "latest"  # In a folder of an engine's checkpoints, it names the last one.
INDEX = ".metadata"  # DCP's name for it.
_FORMAT = "bucketred checkpoint"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_DRAFT = re.compile(rf"\.{_GENERATION.pattern}\.json")
_READS = 20  # Attempts at reading a checkpoint that other jobs keep replacing.
_ABANDONED_SECONDS = 3600
_TAIL_BYTES = 1 << 16
_FILE = re.compile(r"__\d{1,9}_\d{1,9}\.distcp|__\d{1,9}\.index|\.metadata(\.tmp)?|bucketred\.json")
_DEEPSPEEDS = re.compile(r"[^.].*[_-](model|optim)_states\.pt")

Files = dict[str, dict[str, int]]  # By name, what `measure` says.

_contested: set[Path] = set()  # Where this process's latest save was cancelled.


class Damaged(Error):
    def __init__(self, file: Path, flaw: str) -> None:
        super().__init__(
            f"{file} {flaw}, so the checkpoint is damaged. Copy it again, or use another one."
        )


class Absent(Error, FileNotFoundError):
    """No save has finished at the path. A script can tell this from damage, and start afresh."""


class Manifest(NamedTuple):
    data: Path  # The generation's folder.
    files: Files
    supersedes: Any = None  # What `digests_of_deepspeeds` said as it was saved.

    def verify(self, rank: int = 0, size: int = 1) -> None:
        """Checks the sizes of all files, and the contents of this rank's share of them."""
        _check_size(self.data / INDEX, self.files[INDEX]["bytes"], limits.INDEX_BYTES)
        for number, (name, expected) in enumerate(sorted(self.files.items())):
            file = self.data / name
            if not file.is_file():
                raise Damaged(file, "is missing")
            if (found := file.stat().st_size) != expected["bytes"]:
                flaw = "is truncated" if found < expected["bytes"] else "has grown"
                raise Damaged(file, f"{flaw}: it has {found} bytes, not {expected['bytes']}")
            if number % size == rank and measure(file) != expected:
                raise Damaged(file, "is corrupt: its checksum is wrong")

    def is_replaced(self) -> bool:
        return read_manifest(self.data.parent).data != self.data

    def survives(self, read: Callable[[], object]) -> bool:
        """Runs `read`. False if that failed, and a save has replaced this generation."""
        try:
            read()
        except Exception:
            if self.is_replaced():
                return False
            raise
        return True


def attempts_to_read(root: Path) -> Iterator[int]:
    """For a loop that ends once it has read a generation that no save replaced meanwhile."""
    yield from range(_READS)
    raise Error(
        f"Saves replaced {root} {_READS} times while it was being read. Try again, or save less "
        "often."
    )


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
    """Each writer has a draft of its own, and the last to finish wins."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        write(draft)
        sync(draft)
        os.replace(draft, file)
        sync(file.parent)
    finally:
        draft.unlink(missing_ok=True)
    # Killed writers leave their drafts. A live writer whose draft is that old fails at its rename.
    pattern = re.compile(rf"\.{re.escape(file.name)}\.[0-9a-f]{{8}}")
    with contextlib.suppress(OSError):
        limit = file.stat().st_mtime - _ABANDONED_SECONDS  # By the file system's own clock.
        for draft in file.parent.iterdir():
            if pattern.fullmatch(draft.name) and draft.stat().st_mtime < limit:
                draft.unlink()


def latest_tag(root: Path) -> str | None:
    file = root / LATEST
    if not file.is_file():
        return None
    _check_size(file, file.stat().st_size, limits.TAG_BYTES)
    with contextlib.suppress(UnicodeError):
        if (tag := file.read_text(encoding="utf-8-sig").strip()) and "\0" not in tag:
            return tag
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
    is_named = isinstance(generation, str) and _GENERATION.fullmatch(generation)
    are_files = isinstance(files, dict) and all(_is_file_entry(*each) for each in files.items())
    if not (is_named and are_files and INDEX in fields["files"]):
        raise Damaged(file, "is corrupt")
    return Manifest(root / fields["generation"], fields["files"], fields.get("supersedes"))


def _is_file_entry(name: str, entry: Any) -> bool:
    has_keys = isinstance(entry, dict) and entry.keys() == {"bytes", "crc32"}
    return bool(_FILE.fullmatch(name)) and has_keys and set(map(type, entry.values())) == {int}


def why_absent(root: Path) -> str | None:
    """None unless nothing is there, or only what an unfinished first save leaves."""
    if root.exists() and (not root.is_dir() or _others_in(root) or (root / MANIFEST).exists()):
        return None
    return _why_not_a_checkpoint(root)


def _why_not_a_checkpoint(root: Path) -> str:
    if not root.exists():
        return f"{root} does not exist, so there is no checkpoint. Check the path."
    if not root.is_dir():
        fix = "Pass a folder that bucketred.save wrote, or read the file with torch.load."
    elif (root.parent / MANIFEST).is_file():
        fix = f"Pass {root.parent}, which is one."
    elif _generations_in(root) or _drafts_in(root):
        fix = f"It has no {MANIFEST}, so its first save or a copy of it never finished."
    elif (root / INDEX).exists():
        fix = "Read it with torch.distributed.checkpoint, which wrote it."
    else:
        fix = f"Pass a folder that bucketred.save wrote, which has a {MANIFEST}."
    return f"{root} is not a bucketred checkpoint. {fix}"


def _generations_in(root: Path) -> list[Path]:
    named = (entry for entry in root.iterdir() if _GENERATION.fullmatch(entry.name))
    return [entry for entry in named if entry.is_dir() and not entry.is_symlink()]


def _drafts_in(root: Path) -> list[Path]:
    return [entry for entry in root.iterdir() if _DRAFT.fullmatch(entry.name)]


def deepspeeds_in(root: Path) -> list[str]:
    """The names of the files that DeepSpeed has saved there."""
    entries = root.iterdir() if root.is_dir() else ()
    return sorted(entry.name for entry in entries if _DEEPSPEEDS.fullmatch(entry.name))


def digests_of_deepspeeds(root: Path) -> dict[str, int]:
    """They tell one save from another, also in a copy. Torch ends a file with its checksums."""
    digests = {}
    for name in deepspeeds_in(root):
        # A save may be moving it aside.
        with contextlib.suppress(FileNotFoundError), (root / name).open("rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            digests[name] = zlib.crc32(stream.read())
    return digests


def _others_in(root: Path) -> list[str]:
    """The names that neither an unfinished save nor the file system has put there."""
    names = (entry.name for entry in root.iterdir() if not _GENERATION.fullmatch(entry.name))
    return sorted(name for name in names if not name.startswith(".") and name != "lost+found")


# Saving. See [Note: atomic saves].


@contextlib.contextmanager
def new_generation(root: Path) -> Iterator[Path]:
    """An empty folder, which is removed at the end unless it has been committed. For one rank."""
    if root.exists() and not root.is_dir():
        raise Error(f"{root} is a file, and a checkpoint is a folder. Choose another path.")
    missing = [each for each in (root, *root.parents) if not each.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync(each.parent)
    others = _others_in(root)
    if (root / MANIFEST).exists():  # It may replace a damaged one, but no newer or foreign one.
        with contextlib.suppress(Damaged):
            read_manifest(root)
    elif others and not deepspeeds_in(root):
        raise Error(
            f"{root} is not a bucketred checkpoint, and holds other files, such as {others[0]}. "
            "Save into a new or empty folder."
        )
    if root not in _contested:
        for draft in _drafts_in(root):
            _cancel(draft)
    _contested.discard(root)
    _collect_garbage(root)
    data = root / f"generation-{secrets.token_hex(8)}"
    try:
        _draft_of(data).touch(exist_ok=False)
        data.mkdir()
        yield data
    except Exception:
        if _is_surely_absent(_draft_of(data)):
            _contested.add(root)
        raise
    finally:
        _collect_garbage(root, data if _cancel(_draft_of(data)) else None)


def commit(data: Path, files: Files) -> None:
    """Sync the files before, and the root after. It fails if the save has been cancelled."""
    fields = {"format": _FORMAT, "format_version": FORMAT_VERSION, "generation": data.name}
    if digests := digests_of_deepspeeds(data.parent):
        fields["supersedes"] = digests
    text = json.dumps({**fields, "files": files}, indent=1).encode()
    if len(text) > limits.MANIFEST_BYTES or files[INDEX]["bytes"] > limits.INDEX_BYTES:
        raise Error(
            f"The checkpoint has too many slices to be loaded again: the limits are "
            f"{limits.INDEX_BYTES} bytes of index and {limits.MANIFEST_BYTES} of manifest. Shard "
            "over fewer ranks, or save the model in parts."
        )
    draft = _draft_of(data)
    with draft.open("r+b") as stream:  # This mode creates no file.
        stream.write(text)
    for path in (draft, data, data.parent):
        sync(path)
    os.replace(draft, data.parent / MANIFEST)


@contextlib.contextmanager
def explaining_cancellation(data: Path) -> Iterator[None]:
    """A cancelled save fails in many ways, as its files are deleted."""
    try:
        yield
    except Exception as error:
        if not _is_surely_absent(_draft_of(data)):
            raise
        raise Error(
            f"Another save began to write to {data.parent}, and so cancelled this one. Give each "
            "job and each process group a path of its own."
        ) from error


def _draft_of(data: Path) -> Path:
    """The manifest of a generation that is being written."""
    return data.with_name(f".{data.name}.json")


def _cancel(draft: Path) -> bool:
    """Returns whether the draft was still there, and so had not been committed."""
    try:
        draft.unlink()
    except OSError:
        return False
    return True


def _is_surely_absent(file: Path) -> bool:
    """`exists` also says no when it cannot tell."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _collect_garbage(root: Path, abandoned: Path | None = None) -> None:
    """What cannot be removed now is left for the next save."""
    with contextlib.suppress(OSError):
        garbage = [data for data in _generations_in(root) if _is_surely_absent(_draft_of(data))]
        try:
            current = read_manifest(root).data  # Only now: see [Note: atomic saves].
        except Error:
            # Without a manifest all is garbage. Under a damaged one, any older folder may matter.
            if not _is_surely_absent(root / MANIFEST):
                garbage = [data for data in garbage if data == abandoned]
        else:
            garbage = [data for data in garbage if data != current]
            if any(data != abandoned for data in garbage):
                sync(root)  # The old generation stays until the new manifest is on disk.
        for data in garbage:
            with contextlib.suppress(OSError):
                for file in list(data.iterdir()):
                    if _FILE.fullmatch(file.name):
                        file.unlink(missing_ok=True)
                data.rmdir()
