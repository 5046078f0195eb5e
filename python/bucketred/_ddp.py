"""The wrapper."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bucketred import _C, _arguments, _compat
from bucketred._errors import Error
from bucketred._handle import Handle
from bucketred._link import Link
from bucketred._outputs import add_sinks
from bucketred._owner import Owner
from bucketred._replicas import ShardReplicas

Device = int | str | torch.device


class DDP(DistributedDataParallel):
    """Data-parallel training in which the mean gradient is right, whatever backward does.

    When `backward()` returns, every rank holds, for every parameter, the mean over ranks of the
    gradient that plain PyTorch would have left there. A gradient may arrive any number of times or
    never, differently on each rank, and parameters may change between steps.

    It takes the arguments of `torch.nn.parallel.DistributedDataParallel`. Those that work around
    that reducer's limits, such as `find_unused_parameters` and `static_graph`, are accepted and not
    needed. Construction is collective. Forward is not.

    Args:
        overlap: If false, buckets leave only at the end of backward. On NCCL, pass this if backward
            uses a communicator in a way that cannot be seen: see "Launch order" in docs/gpu.md.
    """

    __module__ = "bucketred"

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        overlap: bool = True,
    ) -> None:
        _compat.init_without_reducer(self)
        self.process_group = _arguments.resolve_group(process_group, device_mesh)
        self.device = _arguments.first_device(module)
        self.parameters_to_ignore = _compat.ignored_names(module)
        buffers_at_start = forward_sync_buffers is not None or broadcast_buffers is not False
        self.forward_sync_buffers = bool(
            buffers_at_start if forward_sync_buffers is None else forward_sync_buffers
        )

        # A rank with a bad argument meets the others all the same, so that all of them raise.
        link = Link.of(self.process_group, self.device)
        try:
            devices = _arguments.check_module(module, self.parameters_to_ignore)
            _arguments.check_device_ids(device_ids, output_device, devices)
            self.device_ids = [_compat.device_index(device_ids[0])] if device_ids else None
            caps = _arguments.bucket_caps(bucket_cap_mb, bucket_cap_mb_list, self.device)
            if mixed_precision is not None:
                _refuse("mixed_precision", "Use torch.autocast.")
            if _compat.steps_in_backward(module):
                _refuse("optimizers that run in backward", "Step the optimizer after backward.")
        except (Error, TypeError, ValueError) as error:
            link.agree(error)
        link.agree(
            {
                "bucket_cap_mb": [cap / 2**20 for cap in caps],
                "init_sync": bool(init_sync),
                "broadcast_buffers": buffers_at_start,
                "forward_sync_buffers": self.forward_sync_buffers,
            }
        )

        self.module = module
        self.device_type = self.device.type
        self.is_multi_device_module = len(devices) > 1
        if self.device_ids and output_device is not None:
            self.output_device = _compat.device_index(output_device)
        else:
            self.output_device = self.device_ids[0] if self.device_ids else None
        if device_mesh is not None:
            self.device_mesh = device_mesh
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.bucket_bytes_cap = max(*caps, 2**20)  # For torch.compile, which needs a MiB.
        self.require_forward_param_sync = True

        def options(protect_kept_gradients: bool) -> _C.Options:
            return _C.Options(caps, bool(overlap), bool(init_sync), protect_kept_gradients)

        owner = Owner(
            module,
            self.parameters_to_ignore,
            buffers_at_start=buffers_at_start,
            buffers_in_rounds=self.forward_sync_buffers,
            shards=ShardReplicas(module, self.parameters_to_ignore, link, options(True)),
        )
        self._handle = Handle(link, owner, options(not gradient_as_bucket_view))
        self._syncs = True

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._before_forward()
        if self.device_ids:
            device = torch.device(self.device_type, self.device_ids[0])
            inputs, kwargs = _compat.move_inputs(inputs, kwargs, device)
        return self._after_forward(_compat.run_module(self, inputs, kwargs))

    @_compat.not_compiled
    def _before_forward(self) -> None:
        self._handle.begin_forward(needs_round=torch.is_grad_enabled())

    @_compat.not_compiled
    def _after_forward(self, output: Any) -> Any:
        if torch.is_grad_enabled():
            add_sinks(output, self._handle.sinks)
        return output

    @property
    def require_backward_grad_sync(self) -> bool:
        """False inside `no_sync()`, which torch's wrapper implements by setting this."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._syncs = bool(value)
        self._handle.sinks.set_no_sync(not value)

    @property
    def broadcast_buffers(self) -> bool:
        """The name of `forward_sync_buffers` up to torch 2.12."""
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def reduce(self) -> None:
        """Runs one round now, with whatever is in `.grad`.

        Call it in place of `backward()` on a rank that has no batch this step, or on all ranks
        after backwards that ran inside `no_sync()`.
        """
        self._handle.reduce()

    def abort_step(self) -> None:
        """Voids this step on all ranks, unless that has already happened.

        Call it in the `except` block around a step. The other ranks raise `StepAborted` from their
        `backward()`, and the gradients of all wrappers of this process group are cleared.
        """
        self._handle.abort_step()

    def stats(self) -> dict[str, Any]:
        """This rank's counters since construction, and under "recent" those of the last rounds."""
        return self._handle.stats()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._handle.await_abort()
        super().zero_grad(set_to_none)

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def register_comm_hook(self, state: object, hook: Any) -> None:
        _refuse("register_comm_hook", "Remove the hook to get the exact mean.")

    def join_hook(self, **kwargs: Any) -> Any:
        _refuse("join()", "Call reduce() in each step on a rank that has run out of inputs.")

    def __getstate__(self) -> Any:
        _refuse("pickling or copying the wrapper", "Save or copy its .module or state_dict().")


def _refuse(feature: str, advice: str) -> NoReturn:
    raise Error(f"bucketred.DDP does not support {feature}. {advice}")
