"""`deepspeed.zero`: models that are sharded as they are made, and access to their parameters.

[Note: sharding at construction]
Constructors run on ordinary tensors, and the outermost `Init` shards what they have made when it
ends. `from_pretrained` initialises nothing in there, and memory that was never written takes no
room. It then loads a layer at a time, inside `GatheredParameters`.
"""

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred._ddp import sharding
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._reducer.reducer import Reducer, close_inside
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import sharded_param
from bucketred._shard.unshard.partitioner import Stage3Options
from bucketred.integrations.deepspeed import launch, marks, weights
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.gathered import gathered
from bucketred.integrations.deepspeed.package.load_memory import MemoryTrimmer

_LOAD = "from_pretrained"


class InitWrapper(DDP):
    """Shards a module for `Init`, and is dropped. The module keeps the reducer for an engine."""


class _Scope:
    """The modules that are being built, and how they are to be sharded. Each `from_pretrained` has
    its own. Models are built on one thread."""

    def __init__(self) -> None:
        self.depth = 0
        self.init: Init | None = None
        self.reducer: Reducer | None = None  # While the ranks are loading in step.
        self.trimmer = MemoryTrimmer()
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def roots(self) -> list[nn.Module]:
        modules = list(self.modules.values())
        children = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in children]


_scopes = [_Scope()]


@functools.cache
def _listen() -> None:
    def note(module: nn.Module, *_: Any) -> None:
        if _scopes[-1].init is not None:
            _scopes[-1].modules.setdefault(id(module), module)

    nn.modules.module.register_module_parameter_registration_hook(note)
    nn.modules.module.register_module_module_registration_hook(note)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """What an `Init` inside would shard waits for the end of this."""
    scope = _scopes[-1]
    scope.depth += 1
    try:
        yield
    except BaseException:
        if scope.depth == 1:
            _scopes[-1] = _Scope()
        raise
    finally:
        scope.depth -= 1
    if scope.depth == 0 and (init := scope.init) is not None:
        scope.init = None
        if len(scope.roots()) > 1:
            gc.collect()  # Or the ranks might differ in the discarded modules that they still see.
        roots = scope.roots()
        scope.modules.clear()
        for root in roots:
            if not isinstance(root, DDP):  # Or `initialize` was called inside.
                init.shard(root)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around `from_pretrained`. Its model is sharded before the load, also in a user's `Init`."""
    if sharded_param.is_loading():
        yield
        return
    _scopes.append(_Scope())
    try:
        with sharded_param.loading():
            yield
    except Exception as error:
        if (reducer := _scopes[-1].reducer) and not isinstance(error, Error):
            with contextlib.suppress(Error):
                reducer.agree(_LOAD, problem=f"{_LOAD} failed: {error!r:.500}")
        raise
    else:  # Only rank 0 sees a weight that does not fit.
        if reducer := _scopes[-1].reducer:
            reducer.agree(_LOAD)
    finally:
        _scopes.pop()


def track_checkpoint_tensors(loader: Any) -> None:
    """Tells the trimmer of each file that this module of transformers opens."""
    if (read := getattr(loader, "load_state_dict", None)) is None:
        return

    @functools.wraps(read)
    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        state = read(*args, **kwargs)
        if sharded_param.is_loading():
            _scopes[-1].trimmer.track(state)
        return state

    loader.load_state_dict = load_state_dict


class Init(contextlib.ContextDecorator):
    """Collective. See [Note: sharding at construction]."""

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **tuning: Any,
    ) -> None:
        self._is_enabled = enabled
        self._open: list[contextlib.ExitStack] = []
        if not enabled:
            return
        if remote_device == "nvme" or mpu is not None:
            raise Error(
                "bucketred lacks NVMe offload and model parallelism. Leave them out of Init."
            )
        source = config_dict_or_path if config_dict_or_path is not None else config
        self._config = Config({"zero_optimization": {"stage": 3}} if source is None else source)
        self._dtype = dtype or self._config.dtype or (None if source is None else torch.float32)
        self._offloads = self._config.offloads_parameters or remote_device == "cpu"
        self._group = data_parallel_group
        launch.init_distributed()
        if module is not None:
            self.shard(module)

    def __enter__(self) -> "Init":
        self._open.append(stack := contextlib.ExitStack())
        if self._is_enabled:
            _listen()
            stack.enter_context(building())
            _scopes[-1].init = _scopes[-1].init or self
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def shard(self, module: nn.Module) -> None:
        parameters = list(module.parameters())
        if not parameters or any(is_lazy(p) or p.is_meta for p in parameters):
            return
        weights.check(module)
        stage3 = Stage3Options(
            offload_parameters=self._offloads, device=launch.device_for(module), is_for_engine=True
        )
        asked = sharding.Request(3, weights.casts_for(module, self._config, self._dtype), stage3)
        options = {"process_group": self._group, "forward_sync_buffers": False}
        wrapper = InitWrapper.__new__(InitWrapper)
        sharding.shard_into(wrapper, module, None, asked, options)
        wrapper._reducer.listener(ShardState).awaits_engine = True
        marks.mark(wrapper._reducer, self._group)
        _scopes[-1].reducer = wrapper._reducer if sharded_param.is_loading() else None
        close_inside(module)


class GatheredParameters:
    """`model.gathered()` for parameters of any sharded module. Others are left as they are."""

    def __init__(
        self,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        are_many = isinstance(params, Iterable) and not isinstance(params, torch.Tensor)
        given = (params if are_many else [params]) if enabled else ()
        self._parameters = [each for each in given if isinstance(each, nn.Parameter)]
        self._source = modifier_rank
        self._open: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        if self._source and _scopes[-1].init is not None:
            raise Error(
                "Inside zero.Init, rank 0's values win. Pass modifier_rank=0, or edit after it."
            )
        stack = contextlib.ExitStack()
        stack.enter_context(gathered(self._parameters, self._source))
        self._open.append(stack)

    def __exit__(self, *error: Any) -> None:
        if error[0] and self._source is not None:
            _scopes[-1].reducer = None  # Leaving the block tells the other ranks.
        with contextlib.ExitStack() as stack:
            if self._source is not None:  # Its values are meant to win, as when embeddings grow.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "The new parameter .* had different values")
            self._open.pop().__exit__(*error)
        if sharded_param.is_loading():
            _scopes[-1].trimmer.count(sum(parameter.nbytes for parameter in self._parameters))
