"""Python runs this at start-up in every process under `bucketred.patch`, by way of PYTHONPATH.

It imports nothing heavy: the patch is applied when the process itself imports torch. The process
may even be another Python, which is older or has no bucketred.

A run reports once, however many processes it has. Its first Python process leaves a token, an empty
file, and only the process that manages to delete it may report: the first to build a wrapper, or
else, when it exits, that first process or the first with a flag for DeepSpeed. A shell script may
start several runs. An engine deletes the token, and speaks for itself.

A run fails if its command asks for DeepSpeed and it makes no engine. So does each rank that has
trained with a DeepSpeed config and no engine, or with nothing to average its gradients.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
# How torchrun, Slurm, Open MPI and MPICH number their processes.
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_NO_ENGINE = (
    "bucketred took over nothing of DeepSpeed's: the run asks for it, and no engine was made. "
    "Check that its config reaches the TrainingArguments, accelerator.prepare or "
    "deepspeed.initialize, or launch without it."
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
    *("transformers.integrations.deepspeed", "peft."),
)

_is_waiting_for_torch = "torch" not in sys.modules  # A .pth file may have imported it.
_has_wrapper = _has_engine = _has_stepped = False
_patching: Any = None
_traffic: Any = None


def _say(message: str) -> None:
    print(f"bucketred: {message}", file=sys.stderr, flush=True)


def _has_deepspeed_flag() -> bool:
    """Launch scripts turn it off with an empty value, or with None."""
    arguments = getattr(sys, "argv", [""])[1:]
    if {"-h", "--help"} & set(arguments):
        return False
    for index, argument in enumerate(arguments):
        name, has_value, value = argument.partition("=")
        value = value if has_value else [*arguments, "on"][index + 1]
        is_off = value.lower() in ("", "none", "null", "false", "0")
        if name in ("--deepspeed", "--use_deepspeed") and not is_off:
            return True
    return False


def _leave_token() -> str:
    """Returns its owner and path. `tempfile` would settle its folder before the script can."""
    if next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0":
        for folder in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "."):
            path = os.path.abspath(f"{folder}/bucketred-patch-{os.urandom(8).hex()}")
            with contextlib.suppress(OSError), open(path, "xb"):
                return f"{os.getpid()}:{path}"
    return ":"


def _take_token() -> bool:
    try:
        os.unlink(_TOKEN)
    except OSError:
        return False
    return True


def _on_wrapper() -> None:
    global _has_wrapper
    _has_wrapper = True
    if not (_HAS_FLAG or _patching.has_deepspeed_config()) and _take_token():
        _say("this run uses bucketred.DDP in place of torch's DistributedDataParallel.")


def _on_engine() -> None:
    global _has_engine
    _has_engine = True
    _take_token()


def _on_first_step(is_one_of_several: bool) -> None:
    global _has_stepped
    _has_stepped = True
    if _has_wrapper and (_HAS_FLAG or _HAS_YAML):
        from bucketred import Error

        raise Error(f"Training has begun with DistributedDataParallel, and {_NO_ENGINE}")
    if _has_wrapper or not os.path.exists(_TOKEN):
        return
    if _HAS_FLAG:
        _say(f"an optimizer has stepped, and so far {_NO_ENGINE}")
    elif is_one_of_several:
        _say(
            "training has begun on several ranks with no DistributedDataParallel to replace. "
            "FSDP is not taken over. If the ranks exchange no gradients in some other way, the "
            "run will end as a failure."
        )


def _on_exit() -> None:
    may_report = str(os.getpid()) in (_OWNER, _ASKER) and _take_token()
    if hasattr(sys, "last_value") or _has_engine:  # A traceback says more.
        return
    if (may_report and _HAS_FLAG) or (_has_stepped and _patching.has_deepspeed_config()):
        _take_token()
        _fail(f"the script has ended, and {_NO_ENGINE}")
    elif _traffic and _traffic.has_trained_alone:
        _fail(_NOT_AVERAGED)
    # A shell script's Pythons say nothing, since many only prepare data or merge weights.
    elif may_report and os.environ.get("_BUCKETRED_PATCH_PID") == _OWNER:
        _say("the script built no DistributedDataParallel and no engine, so nothing was replaced.")


def _fail(message: str) -> None:
    _say(message)
    import ctypes

    # Python's handlers cannot change the status. C's run once Python has closed the script's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _apply() -> None:
    global _patching, _traffic
    if importlib.util.find_spec("bucketred") is None:
        _say(f"{sys.executable} has no bucketred, so it keeps torch's DistributedDataParallel.")
        return
    from bucketred._cli import patching

    _patching, _traffic = patching, patching.install(_on_wrapper, _on_engine, _on_first_step)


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
    if _is_waiting_for_torch and name.startswith(_ADAPTED) and importlib.util.find_spec("torch"):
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


_finder = _load_alone("_util.imports").finder()
_finder.resolvers.append(_import_torch_first)
if not (_presence := _load_alone("integrations.deepspeed.package.presence")).is_declined():
    _presence.install()
    if _has_deepspeed_flag():
        os.environ.setdefault("_BUCKETRED_PATCH_DEEPSPEED", str(os.getpid()))
if "_BUCKETRED_PATCH_TOKEN" not in os.environ:
    os.environ["_BUCKETRED_PATCH_TOKEN"] = _leave_token()
_OWNER, _, _TOKEN = os.environ["_BUCKETRED_PATCH_TOKEN"].partition(":")
_ASKER = os.environ.get("_BUCKETRED_PATCH_DEEPSPEED")  # The first process with the flag.
_HAS_FLAG = _ASKER is not None
# `accelerate launch` sets it for a DeepSpeed YAML, with which scripts that train nothing run too.
_HAS_YAML = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not _presence.is_declined()
atexit.register(_on_exit)
if _is_waiting_for_torch:
    _finder.around.update(torch=_execute_and_apply, bucketred=_execute_and_apply)
else:
    _apply()
# Leaves sys.path as it would have been, and runs the sitecustomize that this one hides.
sys.path[:] = [path for path in sys.path if path != _HERE]
_load(PathFinder.find_spec(__name__))
