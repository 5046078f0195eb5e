"""Replaces a checkpoint, whatever else saves to its path and whichever save is killed.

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
import secrets
from collections.abc import Iterator
from pathlib import Path

from bucketred._checkpoint import folder
from bucketred._errors import Error

_contested: set[Path] = set()  # Where this process's latest save was cancelled.


@contextlib.contextmanager
def new_generation(root: Path) -> Iterator[Path]:
    """An empty folder, which is removed at the end unless it has been committed. For one rank."""
    if root.exists() and not root.is_dir():
        raise Error(f"{root} is a file, and a checkpoint is a folder. Choose another path.")
    missing = [each for each in (root, *root.parents) if not each.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for each in missing:
        folder.sync(each.parent)
    _check_is_ours(root)
    if root not in _contested:
        for draft in folder.drafts_in(root):
            _cancel(draft)
    _contested.discard(root)
    _collect_garbage(root)
    data = root / f"generation-{secrets.token_hex(8)}"
    try:
        folder.draft_of(data).touch(exist_ok=False)
        data.mkdir()
        yield data
    except Exception:
        if not _has_draft(data):
            _contested.add(root)
        raise
    finally:
        _collect_garbage(root, data if _cancel(folder.draft_of(data)) else None)


@contextlib.contextmanager
def explaining_cancellation(data: Path) -> Iterator[None]:
    """A cancelled save fails in many ways, as its files are deleted."""
    try:
        yield
    except Exception as error:
        if _has_draft(data):
            raise
        raise Error(
            f"Another save began to write to {data.parent}, and so cancelled this one. Give each "
            "job and each process group a path of its own."
        ) from error


def _cancel(draft: Path) -> bool:
    """Returns whether the draft was still there, and so had not been committed."""
    try:
        draft.unlink()
    except OSError:
        return False
    return True


def _has_draft(data: Path) -> bool:
    return not _is_surely_absent(folder.draft_of(data))


def _is_surely_absent(file: Path) -> bool:
    """`exists` also says no when it cannot tell."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _check_is_ours(root: Path) -> None:
    """A damaged checkpoint may be replaced. A newer or foreign one may not."""
    others = folder.others_in(root)
    if (root / folder.MANIFEST).exists():
        with contextlib.suppress(folder.Damaged):
            folder.read_manifest(root)
    elif others:
        raise Error(
            f"{root} is not a bucketred checkpoint, and holds other files, such as {others[0]}. "
            "Save into a new or empty folder."
        )


def _collect_garbage(root: Path, abandoned: Path | None = None) -> None:
    """What cannot be removed now is left for the next save."""
    with contextlib.suppress(OSError):
        garbage = [data for data in folder.generations_in(root) if not _has_draft(data)]
        try:
            current = folder.read_manifest(root).data  # Only now: see [Note: atomic saves].
        except Error:
            # Without a manifest all is garbage. Under a damaged one, any older folder may matter.
            if not _is_surely_absent(root / folder.MANIFEST):
                garbage = [data for data in garbage if data == abandoned]
        else:
            garbage = [data for data in garbage if data != current]
            if any(data != abandoned for data in garbage):
                folder.sync(root)  # The old generation stays until the new manifest is on disk.
        for data in garbage:
            with contextlib.suppress(OSError):
                for file in list(data.iterdir()):
                    if folder.FILE.fullmatch(file.name):
                        file.unlink(missing_ok=True)
                data.rmdir()
