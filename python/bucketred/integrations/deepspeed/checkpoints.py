"""DeepSpeed's layout of checkpoints: a folder for each tag, and a file that names the latest.

Each tag's folder is a checkpoint of `bucketred.save`, whose `extra` is the engine's record.
"""

import argparse
import types
import warnings
from pathlib import Path, PosixPath
from typing import Any

from torch.optim import Optimizer

from bucketred._checkpoint import folder, loading, saving
from bucketred._checkpoint.ranks import Ranks
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._util import serialize

_FORMAT, _FORMAT_KEY = 1, "bucketred_engine"

# Scripts keep their parsed arguments in the client's state.
_RECORDS = [argparse.Namespace, types.SimpleNamespace, PosixPath]


def save(
    engine: DDP,
    optimizer: Optimizer | None,
    root: Any,
    tag: str,
    record: dict[str, Any],
    *,
    is_latest: bool,
    omit_frozen: bool,
) -> None:
    ranks = Ranks(engine, "save_checkpoint()")
    root = ranks.run(lambda: folder.as_path(root))
    ranks.require_same(lambda: {"The tag": tag})
    extra = {_FORMAT_KEY: _FORMAT, **record}
    with serialize.allowing(_RECORDS):
        saving.save(root / tag, engine, optimizer, extra, omit_frozen=omit_frozen)
    if is_latest:
        file, text = root / folder.LATEST, tag.encode()
        ranks.from_first(lambda: folder.write_atomically(file, lambda f: f.write_bytes(text)))


def find(engine: DDP, root: Any, tag: str | None) -> Path | None:
    """As in DeepSpeed, None and a warning if nothing names a tag, as at a script's first start."""
    ranks = Ranks(engine, "load_checkpoint()")
    root = ranks.run(lambda: folder.as_path(root))
    ranks.require_same(lambda: {"The tag": tag})
    fix = "Pass a tag that was saved, or none for the latest."
    if tag is None:
        tag = next(filter(None, ranks.gather(lambda: _latest_tag(root))), None)
        fix = f"{root / folder.LATEST} names it. Pass a tag that is there, or restore that one."
    if tag is None:
        message = f"{root / folder.LATEST} does not exist, so no checkpoint is loaded."
        warnings.warn(message, stacklevel=3)
        return None
    path: Path = root / tag
    if all(ranks.gather(lambda: folder.why_absent(path))):
        raise folder.Absent(f"load_checkpoint() failed: {root} has no checkpoint {tag!r}. {fix}")
    return path


def _latest_tag(root: Path) -> str | None:
    tag = folder.latest_tag(root)
    if tag is None and (root / folder.MANIFEST).exists():
        raise Error(
            f"{root} is one checkpoint, not a folder of them. Pass {root.parent} and the tag "
            f"{root.name!r}."
        )
    return tag


def _check_record(record: dict[str, Any], needs_schedule: bool) -> None:
    if (found := record.get(_FORMAT_KEY, _FORMAT)) != _FORMAT:
        raise Error(
            f"The engine's record has format {found}, and this release reads {_FORMAT}. Upgrade "
            "bucketred."
        )
    if needs_schedule and record and record["lr_scheduler"] is None:
        raise Error(
            "The checkpoint was saved without a scheduler, so the engine's cannot be resumed. Pass "
            "load_lr_scheduler_states=False to begin its schedule anew."
        )


def record_in(extra: Any) -> dict[str, Any]:
    """Empty for a checkpoint that `bucketred.save` wrote by itself."""
    return extra if isinstance(extra, dict) and _FORMAT_KEY in extra else {}


def load(
    engine: DDP, optimizer: Optimizer | None, path: Path, *, strict: bool, needs_schedule: bool
) -> dict[str, Any]:
    def check(extra: Any) -> None:
        _check_record(record_in(extra), needs_schedule)

    with serialize.allowing(_RECORDS):
        return record_in(loading.load_checked(path, engine, optimizer, check, strict=strict))
