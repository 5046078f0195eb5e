"""Runs the round of a wrapped stage of torch's pipelining whose weight gradients come apart.

A schedule that splits backward in two assigns those to `.grad` by hand, as a stage's `dw_builder`
may, so autograd shows no arrival. Such a last backward stays local here, and `reduce()` follows it,
before the schedule scales the gradients.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from bucketred import _compat
from bucketred._util import imports


@functools.cache
def install(wrapper_type: type) -> None:
    def change(module: Any) -> None:
        stage = _compat.pipeline_stage_base(module)
        for name, assigns in _ASSIGNS.items():
            setattr(stage, name, _reducing(getattr(stage, name), assigns, wrapper_type))

    imports.after_import("torch.distributed.pipelining.stage", change)


# For each of a stage's methods, whether a call may assign. The first stage has no use for the
# gradients of its inputs, so its weights get an ordinary backward, with an overlapped round.
_ASSIGNS: dict[str, Callable[[Any, dict[str, Any]], bool]] = {
    "backward_one_chunk": lambda stage, given: stage.dw_builder and given["full_backward"],
    "backward_weight_one_chunk": lambda stage, given: stage.dw_builder or stage.stage_index != 0,
}


def _reducing(method: Any, assigns: Callable[..., bool], wrapper_type: Any) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def backward(stage: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(stage, *args, **kwargs)
        call.apply_defaults()
        given, wrappers = call.arguments, []
        if given["last_backward"] and stage.has_backward and assigns(stage, given):
            wrappers = [m for m in stage.submod.modules() if isinstance(m, wrapper_type)]
            given["last_backward"] = not wrappers
        result = method(*call.args, **call.kwargs)
        for wrapper in wrappers:
            wrapper.reduce()
        return result

    return backward
