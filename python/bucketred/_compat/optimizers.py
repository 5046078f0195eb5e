"""Private torch names for optimizers and sharded gradients, each with its reason."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bucketred import _compat

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=torch.Tensor)

# Optimizers

_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_is_dict, _is_tensor, _is_int = (
    functools.partial(type.__instancecheck__, kind) for kind in (dict, torch.Tensor, int)
)


def unhooked_copy(optimizer: Optimizer) -> Optimizer:
    """A shallow copy. `copy.copy` would keep only the three attributes that torch pickles."""
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), **{name: collections.OrderedDict() for name in _STEP_HOOKS})
    vars(copy).pop("step", None)
    return copy


def unhooked_step(kind: type[Optimizer]) -> Callable[[Optimizer], object]:
    """Without the wrapper that calls the global hooks and opens a range in the profiler."""
    step: Any = kind.step
    while getattr(step, "__code__", None) is _compat.HOOKED_STEP:
        step = step.__wrapped__
    return cast(Any, step)


def share_step_hooks(original: Optimizer, successor: Optimizer) -> None:
    vars(successor).update({name: vars(original)[name] for name in _STEP_HOOKS})


def run_step_hooks(optimizer: Optimizer, are_pre_hooks: bool) -> None:
    """Its own, as a step without arguments would."""
    for hook in list(vars(optimizer)[_STEP_HOOKS[not are_pre_hooks]].values()):
        hook(optimizer, (optimizer,), {})


def before_loading(optimizer: Optimizer, state: Any) -> Any:
    """Runs the user's hooks. Torch's own loading would round the state to the weights' type."""
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state = dict(state)
        state = hook(optimizer, state) or state
    return state


def after_loading(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def is_schedulers_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def as_schedulers_wrapper(step: F) -> F:
    """Or a scheduler would warn that its own has been replaced."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Or they would warn of being stepped before their optimizer."""
    vars(optimizer)["_opt_called"] = True


def versions_in(optimizer: Optimizer) -> tuple[int, int, int] | None:
    """Moves when a parameter or a value of the state changes in place. None if it cannot be read.

    It may run at every step, so the loops over values are all in C.
    """
    try:
        parameters = (group["params"] for group in optimizer.param_groups)
        states = map(dict.values, filter(_is_dict, optimizer.state.values()))
        values = list(itertools.chain.from_iterable([*parameters, *states]))
        tensors = filter(_is_tensor, values)
        versions = sum(map(operator.attrgetter("_version"), tensors))
    except (RuntimeError, AttributeError):  # Tensors from inference mode, or state of another form.
        return None
    return len(values), versions, sum(filter(_is_int, values))


def has_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))


def is_in_post_hook(optimizer: Optimizer) -> bool:
    """An optimizer's own hooks run before the global ones, when its step has already returned."""
    frames = _compat.running_steps(optimizer)
    return len(frames) == 1 and "out" in frames[0].f_locals


def without_nesting(state: dict[Any, Any]) -> dict[Any, Any]:
    """The `state_dict` of bitsandbytes puts a parameter's tensors one level down, out of FSDP's
    sight. Its step expects them where they were."""
    flat = dict(state)
    return flat.pop("__bnb_optimizer_quant_state__", {}) | flat


class CollectiveCalled(BaseException):
    """It is to pass the handlers of an optimizer's own errors."""


class _WithoutCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise CollectiveCalled
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def eager_and_alone() -> Iterator[None]:
    """Nothing is compiled inside, and a collective raises before it starts. Only a dispatch mode
    sees those of every process group."""
    with torch.compiler.set_stance("force_eager"), _WithoutCollectives():
        yield


# GradScaler

UNSCALE_OPERATOR = "_amp_foreach_non_finite_check_and_unscale_"


class StepsForGradScaler:
    """GradScaler calls the `step` of such an optimizer also to skip, and leaves it its findings."""

    _step_supports_amp_scaling = True

    def _grad_scalers_findings(self) -> tuple[bool | None, float]:
        """Whether it has found an overflow, or None without one, and what is left to unscale."""
        found, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        return None if found is None else bool(found), 1.0 if scale is None else float(scale)


# Autograd

ACCUMULATOR: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def node_class_of(function: Any) -> Any:
    return function._backward_cls


def node_of(root: Any) -> Any:
    """Of a tensor or a gradient edge. None if autograd is going to refuse it."""
    if not isinstance(root, torch.Tensor):
        return root.node
    if root.grad_fn or not root.requires_grad:
        return root.grad_fn
    return torch.autograd.graph.get_gradient_edge(root).node


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(run, roots, seeds)` call `run(seeds)`, for each backward that fills `.grad`.

    Autograd has no hook for the start of a backward. This function is looked up at each call, so it
    is reached under whichever name a library has imported `torch.autograd.backward`.
    """
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    def run_backward(roots: Sequence[Any], seeds: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return original(roots, seeds, *args, **kwargs)
        return wrapper(lambda scaled: original(roots, scaled, *args, **kwargs), roots, seeds)

    autograd._engine_run_backward = _compat.not_compiled(run_backward)


# Tensors

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def as_subclass(tensor: torch.Tensor, kind: type[T]) -> T:
    """The method of this name does not turn on the class's `__torch_dispatch__`."""
    return torch.Tensor._make_subclass(kind, tensor)


def are_aliases(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they share memory. Addresses would not tell for empty tensors or for subclasses."""
    if first.layout != torch.strided or second.layout != torch.strided:
        return first is second
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def foreach_norm(tensors: list[torch.Tensor], order: float, dtype: torch.dtype) -> Any:
    """One launch for all."""
    return torch._foreach_norm(tensors, order, dtype=dtype)


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """One launch for all."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def named_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those of an optimizer's `state` that belong to no parameter, such as a count of steps."""
    return {key: value for key, value in state.items() if isinstance(key, str)}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Also inside lists, tuples and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Also inside lists, tuples and dicts."""
    return _pytree.tree_map_only(torch.Tensor, function, value)
