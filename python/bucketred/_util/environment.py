"""Variables for what reads the environment and takes no argument."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_lock = threading.RLock()


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    with _lock:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                del os.environ[name]
            os.environ.update(before)
