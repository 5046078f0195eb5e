"""What scripts use to take DeepSpeed's hooks off a model at stage 3, as they do to generate."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from bucketred.integrations.deepspeed.gathered import gathered


class ParameterOffload:
    """An optimizer's `parameter_offload`, and the `optimizer` of an engine that has no other.

    There is nothing to take off or to put back: a module whose parameters are gathered runs without
    the other ranks as it is.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        for layer in module.modules():  # A builtin, so that a pickled module needs no bucketred.
            vars(layer)["ds_external_parameters"] = tuple

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

    _register_hooks_recursively = _register_deepspeed_module  # Its name before DeepSpeed 0.16.4.


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    with gathered(model.parameters(), None):
        yield model
