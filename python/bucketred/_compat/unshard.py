"""Stage 3's uses of private torch names, each with its reason. Checked on 2.11 to 2.16."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

# Inside, operations go to torch's kernels whatever the class of their tensors.
without_dispatch = torch._C._DisableTorchDispatch


def without_memory(kind: Any, form: torch.Tensor, device: torch.device) -> Any:
    """A tensor like `form` on which only `kind.__torch_dispatch__` can work."""
    layout = form.shape, form.stride(), form.storage_offset()
    return torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=form.dtype, device=device)


def name_of(operation: Any) -> str:
    return str(operation._schema.name.rpartition("::")[2])


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """Their places and names. The schemas of c10d's collectives do not mark their outputs."""
    arguments = operation._schema.arguments
    if operation.namespace == "c10d":
        return [(0, arguments[0].name)] if name_of(operation).endswith("_") else []
    marked = enumerate(arguments)
    return [(at, each.name) for at, each in marked if each.alias_info and each.alias_info.is_write]


def wait_if_collective(operation: Any, result: Any) -> None:
    """On NCCL, one that is not asynchronous returns no work: it is on the current stream."""
    if operation.namespace == "c10d":
        boxed = result[-1] if isinstance(result, tuple) else result
        if work := torch.distributed.Work.unbox(boxed):
            work.wait()


def is_composite(operation: Any) -> bool:
    """Whether it is made of other operations. Only under inference mode do these reach a class."""
    return bool(operation.has_kernel_for_dispatch_key("CompositeImplicitAutograd"))


def call_composite(operation: Any, args: Any, kwargs: Any) -> Any:
    """Torch's own kernel. `decompose` would prefer one that is written for the compiler."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def before_setting_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """From now on, `a.data = b` calls `check(a, b)` if either has a `__torch_dispatch__`.

    It runs just this one operation, which as a composite never reaches the class of `b`.
    """
    operation = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        return call_composite(operation, (tensor, data), {})

    library = torch.library.Library("aten", "IMPL")
    library.impl(operation, kernel, "PythonTLSSnapshot")
    return library  # The kernel lasts as long as this does.


def add_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> Any:
    """The public method sets an attribute on the hook, which a pickled module's hook would lack."""
    return nn.Module._register_state_dict_hook(module, hook)  # TorchScript hides it.


def loads_by_assigning(local_metadata: dict[str, Any]) -> bool:
    """Only this key tells a hook of `load_state_dict(assign=True)`."""
    return bool(local_metadata.get("assign_to_params_buffers"))


def transformers_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """How a model of `transformers` fills the buffers that its checkpoints leave out."""
    return getattr(module, "_init_weights", None)


# A module's `__call__` runs this attribute if it has one, as `Module.compile` sets it. Unlike a
# hook, it is left out of pickles and of the compiler's traces, and sees a KeyboardInterrupt.
_CALL = "_compiled_call_impl"

PARAMETERS = "_parameters"  # The dict of a module's own, which `functional_call` edits directly.

# True while the compiler takes the frames that this thread begins. It has no Python frame itself.
compiler_is_watching = torch._C._dynamo.eval_frame.get_eval_frame_callback


def call_of(module: nn.Module) -> Any:
    return vars(module).get(_CALL)


def set_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)[_CALL] = call


def plain_call_of(module: nn.Module) -> Callable[..., Any]:
    """Its hooks and its forward."""
    return module._call_impl


def running_modules() -> Iterator[nn.Module]:
    """Those that this thread is calling. A hook that told of it would slow down every call."""
    code = nn.Module._call_impl.__code__
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame.f_locals["self"] for frame in frames if frame.f_code is code)


def if_compiled(function: Any) -> Any:
    """The function, if `torch.compile` has made it."""
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return function if is_wrapped and not getattr(function, "_torchdynamo_disable", False) else None


def after_compile(action: Callable[[nn.Module], None]) -> None:
    """From now on, calls `action` with each module that `torch.compile` makes or `Module.compile`
    changes. The first has no forward yet."""
    original = nn.Module.compile

    @functools.wraps(original)
    def compile_in_place(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        action(module)

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "_orig_mod" and child is not None and call_of(parent) is None:
            parent._modules[name] = child  # As torch is about to.
            action(parent)

    nn.Module.compile = compile_in_place  # type: ignore[method-assign, assignment]
    nn.modules.module.register_module_module_registration_hook(on_new_child)


def around_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, a checkpoint that is not reentrant passes what it will run again through `wrap`.
    It has no node of its own: whichever first needs a saved tensor runs that."""
    original = checkpoint._CheckpointFrame.__init__

    def init(frame: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(frame, wrap(recompute), *args, **kwargs)

    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign, assignment]
