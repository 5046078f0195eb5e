"""Python runs this at start-up in every process under `bucketred.patch`, by way of PYTHONPATH.

It imports nothing heavy: the patch is applied when the process itself imports torch. The process
may even be another Python, which is older or has no bucketred.

A run reports once, however many processes it has. The launcher leaves a token, an empty file, and
only the process that manages to delete it may report: the first to build a wrapper, or else the
script's own process when it exits.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OWNER, _, _TOKEN = os.environ.get("_BUCKETRED_PATCH_TOKEN", "").partition(":")


def _say(message: str) -> None:
    print(f"bucketred: {message}", file=sys.stderr, flush=True)


def _take_token() -> bool:
    try:
        os.unlink(_TOKEN)
    except OSError:
        return False
    return True


def _on_wrapper() -> None:
    if _take_token():
        _say("this run uses bucketred.DDP in place of torch's DistributedDataParallel.")


def _on_step_without_wrapper() -> None:
    if os.path.exists(_TOKEN):
        _say(
            "training has begun on several ranks with no DistributedDataParallel to replace. "
            "DeepSpeed and FSDP are not taken over. Without those, gradients may not be averaged "
            "at all, as with a Trainer that evaluates before it trains."
        )


def _on_exit() -> None:
    # After a traceback, that is the news.
    if str(os.getpid()) == _OWNER and _take_token() and not hasattr(sys, "last_value"):
        _say("the script built no DistributedDataParallel, so nothing was replaced.")


def _apply() -> None:
    if importlib.util.find_spec("bucketred") is None:
        _say(f"{sys.executable} has no bucketred, so it keeps torch's DistributedDataParallel.")
        return
    from bucketred import _rebinding

    _rebinding.install(_on_wrapper, _on_step_without_wrapper)


class _AfterImport:
    """Applies the patch once torch is imported, before the importer can take a name from it.

    If bucketred is what imports torch, that has to finish as well.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "bucketred"):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        # Finding is not importing: packages look for torch just to see whether it is there.
        def execute_and_apply(module: ModuleType) -> None:
            loader.exec_module = execute
            is_first = self in sys.meta_path
            if is_first:
                sys.meta_path.remove(self)
            execute(module)
            if is_first:
                _apply()

        loader.exec_module = execute_and_apply
        return spec


def _step_aside() -> None:
    """Leaves sys.path as it would have been, and runs the sitecustomize that this one hides."""
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


atexit.register(_on_exit)
if "torch" in sys.modules:  # A .pth file has imported it.
    _apply()
else:
    sys.meta_path.insert(0, _AfterImport())
_step_aside()
