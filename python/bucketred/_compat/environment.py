"""Settings that other packages read only from the environment."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets them for the length of the block. Other threads' blocks wait meanwhile."""
    with _lock:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                os.environ.pop(name, None)
            os.environ.update(before)
