"""Sees to it that a model which Accelerate or a Trainer trains on several ranks has a wrapper.

Accelerate marks a model that it has prepared, also for evaluation or while it was frozen, and never
wraps a marked one. So a Trainer that evaluates before it trains would average nothing.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bucketred import _compat
from bucketred._compat import frameworks
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._reducer import optimizer_steps
from bucketred._reducer.reducer import open_reducers
from bucketred._util.imports import wrap_method

# By accelerator, the models that it has left unwrapped, each with whether that was for evaluation.
_unwrapped: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
# By accelerator, the wrappers that those have been given since. This keeps them alive.
_late: "weakref.WeakKeyDictionary[Any, list[DDP]]" = weakref.WeakKeyDictionary()


def replicates(accelerator: Any) -> bool:
    """Whether it is set up for DDP, on several ranks."""
    layout = getattr(accelerator, "parallelism_config", None)
    is_split = layout and layout.total_size != layout.dp_replicate_size
    return accelerator.distributed_type.value.startswith("MULTI_") and not is_split


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _has_wrapper(model: nn.Module) -> bool:
    """Inside it, or around one of its parameters."""
    if any(isinstance(part, DistributedDataParallel) for part in model.modules()):
        return True
    return _trains_any(model, (p for each in open_reducers() for p in each.module.parameters()))


def _trains_any(model: nn.Module, parameters: Iterable[nn.Parameter]) -> bool:
    own = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    return bool(own) and not own.isdisjoint(map(id, parameters))


def _is_split(model: nn.Module) -> bool:
    """Over the ranks, by DTensors. FSDP's flat slices may lie inside a wrapper."""
    return any(map(_compat.is_dtensor, model.parameters()))


def note_prepared(
    accelerator: Any, model: nn.Module, evaluation_mode: bool, device_placement: bool | None
) -> None:
    """If it is left unwrapped and trains after all, `wrap_late` will know."""
    if evaluation_mode and device_placement is False:
        return  # So a Trainer prepares a model that reduces its own gradients.
    module = frameworks.uncompiled(model)
    if replicates(accelerator) and (evaluation_mode or not is_trainable(module)):
        unwrapped = _unwrapped.setdefault(accelerator, weakref.WeakKeyDictionary())
        unwrapped[module] = unwrapped.get(module, True) and evaluation_mode
        if _refuse_unwrapped not in optimizer_steps.before_step:
            optimizer_steps.listen()
            optimizer_steps.before_step.append(_refuse_unwrapped)
            optimizer_steps.after_step.append(_refuse_unwrapped_after_closure)


def wrap_late(accelerator: Any) -> None:
    """After a backward. A wrapper reduces a module that is called around it, so the script need
    not know of it. One that was prepared for evaluation may get gradients that nobody uses."""
    unwrapped = _unwrapped.get(accelerator, {})
    for module, is_for_evaluation in list(unwrapped.items()):
        optimizers = frameworks.prepared_optimizers(accelerator)
        optimized = (p for each in optimizers for g in each.param_groups for p in g["params"])
        if _trains_any(module, optimized) if is_for_evaluation else is_trainable(module):
            del unwrapped[module]
            if not _has_wrapper(module) and not _is_split(module):
                handler = accelerator.ddp_handler
                wrapper = DDP(module, **(handler.to_kwargs() if handler else {}))
                _late.setdefault(accelerator, []).append(wrapper)
                wrapper.reduce()


def _refuse_unwrapped(optimizer: Optimizer, has_closure: bool) -> None:
    """For a step that `wrap_late` could not foresee. By now the gradients may have been clipped."""
    modules = [module for unwrapped in _unwrapped.values() for module in unwrapped]
    if not modules or has_closure:
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    stepped = {id(p) for p in parameters if p.grad is not None}
    for module in modules:
        if stepped.isdisjoint(map(id, module.parameters())):
            continue
        is_sliced = _is_split(module) or any(map(_compat.is_flattened, module.parameters()))
        if not (is_sliced or _has_wrapper(module)):
            raise Error(
                f"An optimizer steps {type(module).__name__} on gradients that nothing "
                "has averaged: Accelerate prepared it for evaluation, or while it was frozen, and "
                "so gave it no wrapper. Call accelerator.prepare() on it before it trains."
            )
        for unwrapped in _unwrapped.values():
            unwrapped.pop(module, None)


def _refuse_unwrapped_after_closure(optimizer: Optimizer, has_closure: bool) -> None:
    if has_closure:
        _refuse_unwrapped(optimizer, False)


def forget_stale_wrapper(trainer: Any) -> None:
    """An earlier evaluate() may have left the compiled model as `model_wrapped`, or another Trainer
    may have wrapped the model since. The Trainer takes either for a wrapper that works."""
    outermost = frameworks.uncompiled(trainer.model_wrapped)
    is_replaced = isinstance(outermost, DDP) and outermost._reducer.is_replaced
    if trainer.accelerator.num_processes > 1 and (outermost is trainer.model or is_replaced):
        trainer.model_wrapped = trainer.model


def patch_stock_classes() -> None:
    wrap_method("accelerate.accelerator:Accelerator.prepare_model", _prepare_model)
    wrap_method("accelerate.accelerator:Accelerator.backward", _backward)
    wrap_method("transformers.trainer:Trainer.train", _train)


def _prepare_model(
    accelerator: Any,
    stock: Callable[..., Any],
    model: Any,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if replicates(accelerator) and not evaluation_mode and frameworks.is_prepared(model):
        inner = frameworks.uncompiled(model)
        is_wrapped = any(isinstance(part, DistributedDataParallel) for part in inner.modules())
        if is_trainable(inner) and not is_wrapped and not _is_split(inner):
            model = model if accelerator.state.dynamo_plugin.backend.value == "NO" else inner
            frameworks.forget_prepared(accelerator, model)
    note_prepared(accelerator, model, evaluation_mode, device_placement)
    return stock(model, device_placement, *[True] * bool(evaluation_mode))  # Old ones lack it.


def _backward(accelerator: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    wrap_late(accelerator)


def _train(trainer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if hasattr(trainer, "accelerator") and replicates(trainer.accelerator):  # From 4.30 on.
        forget_stale_wrapper(trainer)
    return stock(*args, **kwargs)
