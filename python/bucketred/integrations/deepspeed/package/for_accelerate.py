"""What Accelerate's code for DeepSpeed needs beyond the package. Checked on 1.10 and 1.16."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from bucketred._util.imports import after_import
from bucketred.integrations.deepspeed import launch
from bucketred.integrations.deepspeed.keys import AUTO, Checked
from bucketred.integrations.deepspeed.schema import TUNES, ZERO

_ASKS = "ACCELERATE_USE_DEEPSPEED"


def adapt() -> None:
    for name in ("accelerate.utils", "accelerate.accelerator"):
        after_import(name, gather_backend_names)
    after_import("accelerate.utils.deepspeed", _read_as_deepspeed_does)
    after_import("accelerate.state", _start_on_any_device)


def is_asked() -> bool:
    return os.environ.get(_ASKS, "").lower() == "true"


def asking() -> contextlib.AbstractContextManager[None]:
    """Training arguments do not tell Accelerate of DeepSpeed if they are for CPUs."""
    return _variable(_ASKS, "true")


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        os.environ.update({} if before is None else {name: before})


def gather_backend_names(module: Any) -> None:
    """Those that a module has left out, if it was imported while there was no DeepSpeed."""
    source = importlib.import_module("accelerate.utils.deepspeed")
    for name, value in vars(source).items():
        if getattr(value, "__module__", None) == source.__name__:
            vars(module).setdefault(name, value)


def _read_as_deepspeed_does(module: Any) -> None:
    """Accelerate reads strict JSON. This also refuses a config before the model is loaded."""
    construct = module.HfDeepSpeedConfig.__init__

    @functools.wraps(construct)
    def __init__(self: Any, config_file_or_dict: Any) -> None:
        settings = Checked(config_file_or_dict).config
        # Or a model without a hidden_size would be refused for the sake of sizes that go unused.
        zero = settings["zero_optimization"]
        zero.update({key: 0 for key in zero if ZERO.get(key) is TUNES and zero[key] == AUTO})
        construct(self, settings)

    module.HfDeepSpeedConfig.__init__ = __init__


def _start_on_any_device(module: Any) -> None:
    """Accelerate starts DeepSpeed only on accelerators, and only under a launcher. Otherwise it
    runs each process alone, or without the config."""
    partial, whole = module.PartialState, module.AcceleratorState
    start_partial, start_whole = partial.__init__, whole.__init__

    @functools.wraps(start_partial)
    def start_ranks(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not is_asked() or self._shared_state:
            return start_partial(self, cpu, **kwargs)  # type: ignore[no-any-return]
        cpu = cpu or not torch.accelerator.is_available()
        launch.init_distributed("gloo" if cpu else None, timeout=kwargs.get("timeout"))
        with _variable("LOCAL_RANK", os.environ.get("LOCAL_RANK", "0")):
            start_partial(self, cpu, **kwargs)
        self.distributed_type = module.DistributedType.DEEPSPEED

    @functools.wraps(start_whole)
    def start_run(
        self: Any, mixed_precision: Any = None, cpu: bool = False, *a: Any, **k: Any
    ) -> None:
        if not is_asked() or self._shared_state:
            return start_whole(self, mixed_precision, cpu, *a, **k)  # type: ignore[no-any-return]
        if cpu or module.parse_flag_from_env("ACCELERATE_USE_CPU"):
            partial(cpu=True)
        with _variable("ACCELERATE_USE_CPU", "false"):
            start_whole(self, mixed_precision, False, *a, **k)
        launch.init_distributed("gloo" if self.device.type == "cpu" else None)

    partial.__init__, whole.__init__ = start_ranks, start_run
