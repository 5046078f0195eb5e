"""DeepSpeed's layout of checkpoints: a folder for each tag, and a file that names the latest.

Each tag's folder is a checkpoint of `bucketred.save`, whose `extra` is the engine's record.
"""

import argparse
import types
import warnings
from pathlib import Path, PosixPath
from typing import Any

from torch.optim import Optimizer

from bucketred._checkpoint import folder, loading, objects, saving
from bucketred._checkpoint.ranks import Ranks
from bucketred._ddp import DDP
from bucketred._errors import Error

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
    with objects.allowing(_RECORDS):
        saving.save(root / tag, engine, optimizer, extra, omit_frozen=omit_frozen)
    if is_latest:
        file = root / folder.LATEST
        ranks.from_first(lambda: folder.write_atomically(file, lambda f: f.write_text(tag)))


def find(engine: DDP, root: Any, tag: str | None) -> Path | None:
    """As in DeepSpeed, a checkpoint that is not there is a warning, for a script's first start."""
    ranks = Ranks(engine, "load_checkpoint()")
    root = ranks.run(lambda: folder.as_path(root))
    if tag is None:
        tag = ranks.from_first(lambda: folder.latest_tag(root))
    if tag is not None and not all(ranks.gather(lambda: folder.why_absent(root / str(tag)))):
        return Path(root / tag)
    missing = root / (folder.LATEST if tag is None else tag)
    warnings.warn(f"{missing} does not exist, so no checkpoint is loaded.", stacklevel=3)
    return None


def check_record(extra: Any) -> None:
    if (found := record_in(extra).get(_FORMAT_KEY, _FORMAT)) != _FORMAT:
        raise Error(
            f"The engine's record has format {found}, and this release reads {_FORMAT}. Upgrade "
            "bucketred."
        )


def record_in(extra: Any) -> dict[str, Any]:
    """Empty for a checkpoint that `bucketred.save` wrote by itself."""
    return extra if isinstance(extra, dict) and _FORMAT_KEY in extra else {}


def load(engine: DDP, optimizer: Optimizer | None, path: Path, *, strict: bool) -> dict[str, Any]:
    with objects.allowing(_RECORDS):
        return record_in(loading.load_checked(path, engine, optimizer, check_record, strict=strict))
