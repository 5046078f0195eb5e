"""From what a user passes as the config to a dict."""

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bucketred._errors import Error


class BadConfig(Error, ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The DeepSpeed config {problem}")

    def __reduce__(self) -> Any:
        return Error, self.args


def read(source: Any) -> Mapping[str, Any]:
    """A mapping, a path, or the text itself, which DeepSpeed's launcher may pass in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise BadConfig(f"is {source!r:.60}. Pass the path of a file, or a dict.")
    name = os.fspath(source)
    if not os.path.exists(path := os.path.expanduser(name)):
        for text in (name, _from_base64(name)):
            if text.lstrip().startswith("{"):
                return _parse(text, "text")
        raise BadConfig(f"{os.path.abspath(path)} does not exist. Check the path on every host.")
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise BadConfig(f"{name} cannot be read: {error.strerror}. Check the path.") from None
    # Only comments have more than ASCII, so what cannot be decoded does no harm.
    return _parse(data.decode(json.detect_encoding(data), errors="replace"), name)


def _from_base64(text: str) -> str:
    try:
        return base64.urlsafe_b64decode(text).decode()
    except ValueError:
        return ""


def _parse(text: str, name: str) -> Mapping[str, Any]:
    import hjson

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if duplicate := next((key for key in keys if keys.count(key) > 1), None):
            raise BadConfig(f'{name} has "{duplicate}" twice in one section. Keep one of them.')
        return dict(pairs)

    try:
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        reason = error.msg.splitlines()[0]
        raise BadConfig(
            f"{name} is not JSON or Hjson at line {error.lineno}, column {error.colno}: {reason}."
        ) from None
    except (IndexError, OverflowError):  # A comment that never ends, or a number such as 1e999.
        config = None
    if not isinstance(config, dict) or not config:
        raise BadConfig(f'{name} has no readable settings. Write them as {{"key": value, ...}}.')
    return config
