"""`bucketred.initialize`."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from bucketred import _C
from bucketred._comm.agreement import agree
from bucketred._ddp import sharding
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._reducer.reducer import close_inside
from bucketred._shard.masters import MasterOptimizer
from bucketred._shard.optimizer import kind_of
from bucketred._shard.optimizer_list import members_of
from bucketred._shard.scaler import Scaler
from bucketred._shard.unshard.partitioner import Stage3Options
from bucketred.integrations.deepspeed import launch, marks, optimizers, schedules, trial, weights
from bucketred.integrations.deepspeed.config import Config
from bucketred.integrations.deepspeed.engine import DeepSpeedEngine
from bucketred.integrations.deepspeed.engine_optimizer import (
    EngineOptimizer,
    HysteresisScaler,
    WholeEngineOptimizer,
)

_CALL = "bucketred.initialize(...)"


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, DataLoader[Any] | None, Any]:
    """Takes and returns what `deepspeed.initialize` does, and needs no DeepSpeed.

    It is collective, and starts the process group if there is none. See docs/deepspeed.md.

    Args:
        args: Its `deepspeed_config` may name the config.
        optimizer: A `torch.optim.Optimizer`, a list of them, or a function from the parameters to
            either. Without it, the config's is made from `model_parameters`, if it has one.
        lr_scheduler: In place of the config's: a scheduler, a list of them, or a function of the
            optimizer.
        config: A DeepSpeed config: a dict, or the path of a JSON or Hjson file.

    Returns:
        The engine, its optimizer, a loader of `training_data` and the scheduler. Each of the last
        three may be None.
    """
    launch.init_distributed(distributed_port=distributed_port)
    engine = DeepSpeedEngine.__new__(DeepSpeedEngine)
    given = args, model, optimizer, model_parameters, training_data, lr_scheduler, collate_fn
    splits_model = mpu is not None or mesh_param is not None
    optimizer = set_up(engine, *given, config, config_params, splits_model)
    return engine, optimizer, engine.training_dataloader, engine.lr_scheduler


initialize.__module__ = "bucketred"


def set_up(
    engine: DeepSpeedEngine,
    args: Any,
    model: nn.Module | None,
    optimizer: Any,
    model_parameters: Any,
    training_data: Any,
    lr_scheduler: Any,
    collate_fn: Any,
    config: Any,
    config_params: Any,
    splits_model: bool,
) -> Any:
    """Constructs the engine in place, and returns the optimizer that it trains with."""
    launch.init_distributed()
    assert dist.group.WORLD is not None
    while isinstance(model, DistributedDataParallel):
        model = model.module
    device = launch.device_for(model if isinstance(model, nn.Module) else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group = ReducerGroup.of(dist.group.WORLD, device)
    try:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is {model!r:.60}. Pass model=, as a torch.nn.Module.")
        if splits_model:
            raise Error("bucketred lacks model parallelism. Leave out mpu and mesh_param.")
        weights.check(model)
        settings = Config(_one_source(config, config_params, args))
        basic = optimizers.choose(optimizer, model_parameters, model, settings)
        trains = basic is not None
        sizes = settings.batch_sizes(dist.get_world_size(), trains)
        max_norm = settings.max_norm() if trains else 0
        scaler = HysteresisScaler(settings) if trains and settings.dtype == torch.float16 else None
        stage, is_elementwise = 3 if settings.stage == 3 else 0, False
        if basic is not None:
            stage = settings.stage
            if not stage and settings.dtype is not None:
                _check_is_inside(basic, model)
            if stage:
                is_on_host = settings.offloads_optimizer or settings.offloads_parameters
                place = torch.device("cpu") if is_on_host else device
                sharding.check_optimizer(members_of(basic), model, False, is_per_tensor=True)
                is_elementwise = trial.vouch(basic, model, settings, place)
            if lr_scheduler is None:
                lr_scheduler = schedules.from_config(settings, basic)
            elif callable(lr_scheduler):
                lr_scheduler = lr_scheduler(basic)
            if isinstance(lr_scheduler, list | tuple):
                lr_scheduler = schedules.Schedulers(lr_scheduler)
    except Exception as error:
        agree(group.native, _CALL, problem=error)
        raise
    agreed = {
        "zero_optimization.stage": settings.stage,
        "The config's type": str(settings.dtype),
        "gradient_accumulation_steps": sizes[2],
        "gradient_clipping": max_norm,
        "fp16": settings.get("fp16") if scaler else None,
        "The optimizer's class": kind_of(basic) if basic else None,
    }
    agree(group.native, _CALL, same=agreed)
    if dist.get_rank() == 0:
        settings.give_notice()

    marks.partition_all()
    has_masters = trains and not stage and settings.dtype is not None
    mastered = [p for p in parameters_of(basic) if p.requires_grad] if has_masters else []
    former = {p: p.data for p in mastered if not _C.sharded_storage(p)}
    casts = weights.casts_for(model, settings, settings.dtype)
    weights.prepare(model, settings, casts, device)
    if basic is not None and optimizer is None and not settings.offloads_optimizer:
        optimizers.fuse_on(device, basic)
    # DeepSpeed gives buffers rank 0's values once, and then leaves each rank its own.
    options: dict[str, Any] = {"reduce_dtype": settings.reduce_dtype, "forward_sync_buffers": False}
    client, optimizer = optimizer, basic
    if stage:
        stage3 = Stage3Options()
        if stage == 3:
            stage3 = Stage3Options(
                offload_parameters=settings.offloads_parameters, device=device, is_for_engine=True
            )
        offloads = settings.offloads_optimizer
        asked = sharding.Request(
            stage,
            casts,
            stage3,
            offloads,
            is_elementwise=is_elementwise,
            is_per_tensor=not is_elementwise,
        )
        members = members_of(basic) if basic else None
        optimizer = sharding.shard_into(engine, model, members, asked, options)
    else:
        for parameter in mastered if settings.accumulates_in_fp32 else ():
            parameter.grad_dtype = torch.float32
        DDP.__init__(engine, model, **options)
    close_inside(model)
    if stage == 3:
        marks.mark(engine._reducer)
    else:
        marks.unmark(model)
    if basic is not None and has_masters:
        optimizer = MasterOptimizer(basic, engine._reducer, scaler or Scaler(1.0), former)
        optimizer.__class__, optimizer._owner = WholeEngineOptimizer, weakref.ref(engine)
    elif trains and stage:
        optimizer.__class__, optimizer._owner = EngineOptimizer, weakref.ref(engine)
        optimizer.optimizer, optimizer._scale_group.scaler = basic, scaler or optimizer._scaler
    engine._start(settings, sizes, optimizer, basic)
    engine.lr_scheduler, engine.collate_fn = lr_scheduler if trains else None, collate_fn
    engine.client_optimizer = client
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return optimizer


def _check_is_inside(optimizer: optim.Optimizer, module: nn.Module) -> None:
    if not set(module.parameters()).issuperset(parameters_of(optimizer)):
        raise ValueError(
            "The optimizer has a parameter that is not in the module. Register it there, or give "
            "it an optimizer of its own."
        )


def _one_source(config: Any, config_params: Any, args: Any) -> Any:
    given = config if config is not None else config_params
    named = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if given is None and named is None:
        raise Error("There is no config. Pass config=, or args with a deepspeed_config.")
    if given is not None and named is not None and given != named:
        raise Error("Both config and args.deepspeed_config are given. Pass one of them.")
    return named if given is None else given
