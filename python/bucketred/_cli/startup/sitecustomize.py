"""Python runs this at start-up in every process under `bucketred.patch`, by way of PYTHONPATH.

It imports nothing heavy: the patch is applied when the process itself imports torch. The process
may even be another Python, which is older or has no bucketred.

A run reports once, however many processes it has. The launcher leaves a token, an empty file, and
only the process that manages to delete it may report: the first to build a wrapper, or else the
script's own process when it exits. If the command asks for DeepSpeed, only an engine counts, and
the run fails without one. So does each rank that has trained with nothing to average its gradients.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_OWNER, _, _TOKEN = os.environ.get("_BUCKETRED_PATCH_TOKEN", "").partition(":")
_ASKS_FOR_DEEPSPEED = "_BUCKETRED_PATCH_DEEPSPEED" in os.environ
_NO_ENGINE = (
    "bucketred took over nothing of DeepSpeed's: the command asks for it, and no engine was made. "
    "Check that --deepspeed reaches the TrainingArguments or deepspeed.initialize, or leave it out."
)
_NOT_AVERAGED = (
    "this rank is one of several, and has stepped an optimizer while nothing averaged its "
    "gradients, so it has trained a model of its own. Wrap the model in DistributedDataParallel. "
    "With Accelerate or a Trainer on CPUs, pass cpu=True or use_cpu=True. If the ranks are meant "
    "to train apart, run the script without bucketred.patch."
)
# The patch changes these once they are imported, so it has to be there before they begin. Each of
# them would import torch anyway.
_ADAPTED = (
    *("accelerate.", "transformers.train", "transformers.modeling_utils"),
    "transformers.integrations.deepspeed",
)

_is_waiting_for_torch = "torch" not in sys.modules  # A .pth file may have imported it.
_has_wrapper = False
_traffic: Any = None


def _say(message: str) -> None:
    print(f"bucketred: {message}", file=sys.stderr, flush=True)


def _take_token() -> bool:
    try:
        os.unlink(_TOKEN)
    except OSError:
        return False
    return True


def _on_wrapper() -> None:
    global _has_wrapper
    _has_wrapper = True
    if not _ASKS_FOR_DEEPSPEED and _take_token():
        _say("this run uses bucketred.DDP in place of torch's DistributedDataParallel.")


def _on_first_step(is_one_of_several: bool) -> None:
    if _ASKS_FOR_DEEPSPEED and _has_wrapper:
        from bucketred import Error

        raise Error(f"Training has begun with DistributedDataParallel, and {_NO_ENGINE}")
    if os.path.exists(_TOKEN) and _ASKS_FOR_DEEPSPEED:
        _say(f"an optimizer has stepped, and so far {_NO_ENGINE}")
    elif os.path.exists(_TOKEN) and is_one_of_several:
        _say(
            "training has begun on several ranks with no DistributedDataParallel to replace. "
            "FSDP is not taken over. If the ranks exchange no gradients in some other way, the "
            "run will end as a failure."
        )


def _on_exit() -> None:
    may_report = str(os.getpid()) == _OWNER and _take_token()
    if hasattr(sys, "last_value"):  # A traceback has been printed, which says more.
        return
    if may_report and _ASKS_FOR_DEEPSPEED:
        _fail(f"the script has ended, and {_NO_ENGINE}")
    elif _traffic and _traffic.has_trained_alone:
        _fail(_NOT_AVERAGED)
    elif may_report:
        _say("the script built no DistributedDataParallel, so nothing was replaced.")


def _fail(message: str) -> None:
    _say(message)
    import ctypes

    # Python's handlers cannot change the status. C's run once Python has closed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _apply() -> None:
    global _traffic
    if importlib.util.find_spec("bucketred") is None:
        _say(f"{sys.executable} has no bucketred, so it keeps torch's DistributedDataParallel.")
        return
    from bucketred._cli import patching

    _traffic = patching.install(_ASKS_FOR_DEEPSPEED, _on_wrapper, _take_token, _on_first_step)


def _execute_and_apply(module: ModuleType, execute: Callable[[], None]) -> None:
    """Applies the patch once torch is imported, before the importer can take a name from it.

    If bucketred is what imports torch, that has to finish as well.
    """
    global _is_waiting_for_torch
    is_outermost, _is_waiting_for_torch = _is_waiting_for_torch, False
    execute()
    if is_outermost:
        _apply()


def _import_torch_first(name: str) -> None:
    if _is_waiting_for_torch and name.startswith(_ADAPTED):
        importlib.import_module("torch")


def _load(spec: ModuleSpec | None) -> Any:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _load_alone(name: str) -> Any:
    """One of bucketred's light modules, by its path: the package would import torch."""
    path = os.path.normpath(f"{_HERE}/../../{name.replace('.', '/')}.py")
    name = f"bucketred.{name}"
    return sys.modules.get(name) or _load(importlib.util.spec_from_file_location(name, path))


atexit.register(_on_exit)
_finder = _load_alone("_util.imports").finder()
_finder.resolvers.append(_import_torch_first)
if not (_presence := _load_alone("integrations.deepspeed.package.presence")).is_declined():
    _presence.install()
if _is_waiting_for_torch:
    _finder.around.update(torch=_execute_and_apply, bucketred=_execute_and_apply)
else:
    _apply()
# Leaves sys.path as it would have been, and runs the sitecustomize that this one hides.
sys.path[:] = [path for path in sys.path if path != _HERE]
_load(PathFinder.find_spec(__name__))
