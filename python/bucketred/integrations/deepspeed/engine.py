"""What `initialize` returns in place of DeepSpeed's engine."""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from bucketred._errors import Error, StepAborted
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._shard import norms, offloading, progress
from bucketred._shard.masters import MasterOptimizer
from bucketred._shard.progress import Activity, Progress
from bucketred._shard.savable import WholeSaveCheck
from bucketred._shard.scaled_backward import ScaleGroup, called_by
from bucketred._shard.scaler import Scaler
from bucketred._shard.state import ShardState
from bucketred.integrations.deepspeed import hidden_gradients, offload_states
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.engine_checkpoints import EngineCheckpoints
from bucketred.integrations.deepspeed.engine_settings import EngineSettings
from bucketred.integrations.deepspeed.parameter_access import EngineParameters
from bucketred.integrations.deepspeed.parameter_offload import ParameterOffload


class _EpochCounter:
    """What scripts call of DeepSpeed's throughput timer. The rest of it is for its own log."""

    epoch_count = 0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1


class _Monitor:
    """No log is written, and a config that enables one gets a warning that says so."""

    enabled = False

    def write_events(self, event_list: Any) -> None:
        pass


class DeepSpeedEngine(EngineCheckpoints, EngineSettings):
    """A wrapper that also accumulates, scales, clips, steps and schedules.

    Attributes that it lacks are the module's.
    """

    training_dataloader: DataLoader[Any] | None
    offload_states, reload_states = offload_states.offload_states, offload_states.reload_states
    enable_backward_allreduce = True

    def __init__(
        self,
        args: Any,
        model: torch.nn.Module,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        dist_init_required: bool | None = None,
        collate_fn: Any = None,
        config: Any = None,
        config_class: Any = None,
        mesh_device: Any = None,
    ) -> None:
        """For a script's subclass. It does what `initialize` does."""
        from bucketred.integrations.deepspeed.entry import set_up  # That module imports this one.

        if config_class is not None:
            args, config = None, config_class._param_dict
        given = args, model, optimizer, model_parameters, training_data, lr_scheduler
        set_up(self, *given, collate_fn, config, None, mpu is not None or mesh_device is not None)

    def _start(
        self, config: Config, sizes: tuple[int, int, int], optimizer: Any, basic: Any
    ) -> None:
        self._config, self.config = config, config.settings
        self._batch, self._micro_batch, self._accumulation = sizes
        self._max_norm = config.max_norm() if optimizer else 0.0
        self.optimizer, self.lr_scheduler, self.training_dataloader = optimizer, None, None
        self.basic_optimizer = basic
        self.collate_fn: Any = None
        self.tput_timer, self.monitor = _EpochCounter(), _Monitor()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.dp_world_size, self.is_compiled = self.world_size, False
        self.data_parallel_group = self.seq_data_parallel_group = self.process_group
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._first_micro_step = 0  # Of a step, modulo the number of micro-batches.
        self._boundary: bool | None = None  # Set by a framework that counts micro-batches itself.
        self._has_reduced = self._has_applied = False
        self._is_mid_step = False  # It has had a micro-batch of this step, and not the last.
        self._norm: float | None = None
        state = self._reducer.listener(ShardState)
        state.has_engine = True
        self._reducer.subscribe(EngineParameters(self, optimizer))
        if config.stage == 3 and optimizer is None:
            self.optimizer = ParameterOffload(self.module)
        elif config.stage == 3:
            optimizer.parameter_offload = ParameterOffload(self.module)
        if optimizer is None:
            return
        if optimizer is not basic:
            optimizer.module = self.module
        if self._stage:
            self._scale_group, self._progress = optimizer._scale_group, optimizer._progress
            hidden_gradients.hide(optimizer)
        else:
            scaler = optimizer._scaler if isinstance(optimizer, MasterOptimizer) else Scaler(1.0)
            self._scale_group = ScaleGroup(self._reducer, scaler)
            self._progress = Progress(self._reducer)
            self._save_check = WholeSaveCheck(basic, self._reducer)
        self._scale_group.serve_engine(self._accumulation)
        state.after_void.append(weakref.WeakMethod(self._restart_count))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if name.startswith("__") or module is None or not hasattr(module, name):
                raise
            return getattr(module, name)

    def __getstate__(self) -> NoReturn:
        raise Error("An engine cannot be pickled or copied. Use its .module, or save_checkpoint().")

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._config.get("fp16.auto_cast"):
            inputs, kwargs = _halved((inputs, kwargs))
        return super().forward(*inputs, **kwargs)

    # A step.

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        allreduce_gradients: bool = True,
    ) -> torch.Tensor:
        """Returns the loss as divided by the number of micro-batches."""
        self._check_trains("backward")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise Error("engine.backward() takes the loss as a tensor of one element.")
        divided = loss / self._accumulation if scale_wrt_gas else loss
        if not self._is_mid_step:  # A zero_grad() counts before a step, and in place of its end.
            self._release_gradients()
        self._scale_group.other_backward = None
        # A loss without a graph is fine if another rank's batch has reached a parameter.
        without_graph = Activity.LEAF_LOSS if loss.requires_grad else Activity.CONSTANT_LOSS
        self._progress.note(without_graph if loss.grad_fn is None else Activity.SOME)
        if loss.requires_grad:
            scaled = self.scale(divided)
            reduces = self._is_round_due() and self.require_backward_grad_sync
            reduces = reduces and allreduce_gradients and self.enable_backward_allreduce
            with self._restarting(), contextlib.nullcontext() if reduces else self.no_sync():
                if reduces:
                    self.reducer.prepare_for_backward([scaled])
                with called_by(self._scale_group):
                    scaled.backward(retain_graph=retain_graph)
            self._has_reduced = reduces
        self._claim_gradients()
        return divided

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Collective. After the last micro-batch, it reduces what backward has not."""
        self._check_trains("allreduce_gradients")
        if self.is_gradient_accumulation_boundary():
            with self._restarting():
                self._reduce_rest()
            self._claim_gradients()

    def _reduce_rest(self) -> None:
        has_synced = self._has_reduced or self._scale_group.other_backward is not None
        if not has_synced or self._reducer.connected().group.native.is_accumulating():
            self.reduce()
        self._has_reduced = True

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """Around all the backwards of a step."""
        with self.no_sync():
            yield
        self.allreduce_gradients()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times fp16's scale, for a `backward()` of its own."""
        self._check_trains("scale")
        return self._scale_group.scale_loss(loss) if self.fp16_enabled() else loss

    def _is_round_due(self) -> bool:
        """Stage 1 has fp32 only in its slices, so for that it has to reduce every time."""
        sums_in_slices = self._stage == 1 and self._config.accumulates_in_fp32
        return sums_in_slices or self.is_gradient_accumulation_boundary()

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call it after every backward. After the last micro-batch it steps, and is collective."""
        self._check_trains("step")
        self._has_applied = False
        if not self.is_gradient_accumulation_boundary():
            self._claim_gradients()
            self.micro_steps += 1
            return
        if self.optimizer is not self.basic_optimizer:
            self.optimizer.step()
            self._has_applied = not self.optimizer.overflow
        else:
            with self._restarting():
                self._step_whole()
            self._has_applied = True
            self._clear()
        self.global_steps += 1
        self.global_samples += self._batch
        if not self._has_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step(**(lr_kwargs or {}))
        self.micro_steps += 1
        if self.fp16_enabled() and self._config.stage and self.optimizer.loss_scaler.is_exhausted:
            raise Error(
                "Current loss scale already at minimum: the gradients overflow even at "
                f"{self.optimizer.cur_scale:g}. Look for a loss that is not finite, or use bf16."
            )

    def _step_whole(self) -> None:
        gradients = self._reduce_whole()
        self._note_whole_step(bool(gradients))
        self._norm = float(torch.nn.utils.get_total_norm(_values_of(gradients)))
        if (factor := self._clip_factor(self._norm)) < 1:
            for gradient in gradients:
                gradient.mul_(factor)
        self.optimizer.step()
        self._save_check.after_step()

    def _step_masters(self, step: Callable[..., None]) -> bool:
        """Stage 0 in 16 bits. Returns whether the gradients have overflowed."""
        gradients, scale_group = self._reduce_whole(), self._scale_group
        norm = norms.norm_of_whole(_values_of(gradients)) * scale_group.scaler.unscale
        is_finite = math.isfinite(norm) and not scale_group.has_overflowed_elsewhere()
        has_overflowed = not all(self._reducer.agree("engine.step()", is_finite))
        self._norm = math.inf if has_overflowed else norm
        if not has_overflowed:
            self._note_whole_step(bool(gradients))
        if gradients and not has_overflowed:
            del gradients  # Each goes as its copy in fp32 is made.
            factor = self._clip_factor(norm) * scale_group.scaler.unscale
            step(factor=factor, check=self._save_check.after_step)
        scale_group.scaler.end_step(has_overflowed)
        return has_overflowed

    def _reduce_whole(self) -> list[torch.Tensor]:
        offloading.reload(reducer := self._reducer.connected())
        self._reduce_rest()
        reducer.group.native.meet_for_step()  # Other ranks may have had more backwards.
        self._save_check.before_step()
        return [p.grad for p in parameters_of(self.optimizer) if p.grad is not None]

    def _note_whole_step(self, has_gradients: bool) -> None:
        if has_gradients:
            self._progress.end_update()
        else:
            activities = self._reducer.agree("engine.step()", self._progress.activity())
            self._progress.end_empty_step(activities)

    def _clip_factor(self, norm: float) -> float:
        return min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0

    # [Note: what zero_grad drops]
    # DeepSpeed moves gradients out of `.grad` as it reduces them: from stage 2 on in each backward,
    # and at stage 1 in a step's last. Scripts clear `.grad` afterwards, and lose nothing by it. So
    # an engine has its shards kept from then on. Until its own `backward` or `step`, they are not:
    # what is there may be from another model's loss, as in a GAN. A shard finds out only in the
    # next round that it has been cleared, so until then `step` can still claim that gradient.

    def _claim_gradients(self) -> None:
        if not self._stage:
            return
        keeps = self._stage > 1 or self._is_round_due()
        other, self._scale_group.other_backward = self._scale_group.other_backward, None
        if keeps and other and not all(shard.is_in_grad() for shard in other.own):
            if other.updates != progress.updates:  # It was meant for the one that has stepped.
                self._progress.note(Activity.CLEARED)
            else:
                for shard in other.shared:  # This step's round would drop the other engines'.
                    shard.is_kept = True
        for shard in self._reducer.shards():
            shard.is_kept = keeps and shard.is_in_grad()
        self._is_mid_step = not self.is_gradient_accumulation_boundary()

    def _release_gradients(self) -> None:
        self._scale_group.other_backward = None
        for shard in self._reducer.shards() if self._stage else ():
            shard.is_kept = False

    def _forget_step(self) -> None:
        self._has_reduced = self._is_mid_step = False
        self._release_gradients()
        self._scale_group.end_step()

    def _clear(self) -> None:
        self._forget_step()
        self.zero_grad()
        self.optimizer.zero_grad()

    def _check_trains(self, call: str) -> None:
        if self.basic_optimizer is None:
            raise Error(
                f"engine.{call}() needs an optimizer. Pass one to initialize(), or put one in the "
                "config."
            )

    @contextlib.contextmanager
    def _restarting(self) -> Iterator[None]:
        try:
            yield
        except StepAborted:
            self._restart_step()
            raise

    def _restart_step(self) -> None:
        if self.basic_optimizer is not None:
            self._restart_count()
            self._forget_step()

    def _restart_count(self) -> None:
        """The step's gradients are gone, so the count of its micro-batches starts again."""
        self.micro_steps -= self._count_micro_batches()
        self._has_reduced = self._is_mid_step = False
        self._scale_group.other_backward = None

    def abort_step(self) -> None:
        super().abort_step()
        self._restart_step()

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return self._count_micro_batches() + 1 == self._accumulation

    def _count_micro_batches(self) -> int:
        """Those of this step so far."""
        return (self.micro_steps - self._first_micro_step) % self._accumulation

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._has_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last step, before clipping and without the loss scale."""
        return self._norm

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Between two steps. It changes the number of micro-batches."""
        count, rest = divmod(train_batch_size, per_turn := self._micro_batch * self.dp_world_size)
        if rest or count < 1:
            raise ValueError(
                f"The batch size is {train_batch_size}. Pass a multiple of {per_turn}, which is "
                "the micro-batch's size times the number of ranks."
            )
        if count == self._accumulation:
            return
        if self._is_mid_step if self._boundary is not None else self._count_micro_batches():
            raise Error(
                f"This step's gradients so far are divided by {self._accumulation} micro-batches. "
                "Call set_train_batch_size() after the step() that ends it."
            )
        self._batch, self._accumulation = int(train_batch_size), int(count)
        self._first_micro_step = self.micro_steps
        if self.basic_optimizer is not None:
            self._scale_group.serve_engine(self._accumulation)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._micro_batch = micro_batch_size
        self._batch = micro_batch_size * self._accumulation * self.dp_world_size

    def compile(  # type: ignore[override]
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compiles the module, once. The last two arguments only tune DeepSpeed."""
        if not self.is_compiled:
            self.module.compile(**{**(compile_kwargs or {}), "backend": backend})
            self.is_compiled = True

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """Each rank's share of the dataset, in micro-batches. For training it is shuffled."""
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            data_sampler = DistributedSampler(dataset, shuffle=route not in ("eval", "predict"))
        loader = DataLoader(
            dataset,
            batch_size or self._micro_batch,
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers or 0,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self.dataloader_drop_last(),
        )
        vars(loader)["data_sampler"] = data_sampler
        return loader

    def destroy(self) -> None:
        """Accelerate calls it. All goes with the last reference, and the module stays usable."""

    def empty_partition_cache(self) -> None:
        """Stage 3 keeps no more than a few units anyway."""


def _values_of(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.coalesce().values() if each.is_sparse else each for each in gradients]


def _halved(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_halved, value))
    if isinstance(value, dict):
        return {key: _halved(each) for key, each in value.items()}
    return value.half() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
