"""From what a script or its config says of the optimizer to an ordinary one of torch's."""

import collections
import copy
import re
import warnings
from typing import Any

import torch
from torch import nn, optim

from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import traits
from bucketred.integrations.deepspeed.config import BadConfig, Config
from bucketred.integrations.deepspeed.schema import ADAM, TUNING_ONLY

# Libraries' optimizers that look at whole tensors. Accelerate allows every untested one.
_NOT_ELEMENTWISE = re.compile("adafactor|lamb|lars|muon|shampoo|soap|galore|apollo|came|novo", re.I)
_SHAPE, _CUTS, _STEPS = (8, 12), (32, 64), 3  # Of the experiment on an unknown optimizer.


def adam(params: Any, *, adam_w_mode: bool = True, **options: Any) -> optim.Optimizer:
    """With DeepSpeed's defaults: it is AdamW, and has no weight decay."""
    if not options.pop("bias_correction", True):
        raise Error("bucketred lacks Adam without bias correction. Leave out bias_correction.")
    options = {key: value for key, value in options.items() if ADAM.get(key) is not TUNING_ONLY}
    if not options.pop("torch_adam", False):
        options.setdefault("weight_decay", 0.0)
    if "betas" in options:
        options["betas"] = tuple(map(float, options["betas"]))
    return (optim.AdamW if adam_w_mode else optim.Adam)(params, **options)


def choose(
    given: Any, parameters: Any, module: nn.Module, config: Config
) -> optim.Optimizer | None:
    """A script's optimizer wins over the config's."""
    if given is None and not config.get("optimizer.type"):
        return None
    if isinstance(given, optim.Optimizer):
        return _without_deepspeed(given)
    parameters = list(module.parameters() if parameters is None else parameters)
    if given is None:
        return _from_config(parameters, config)
    if not callable(given):
        raise TypeError(
            f"optimizer is {given!r:.60}. Pass a torch.optim.Optimizer, or a function that makes "
            "one from the parameters."
        )
    return _without_deepspeed(given(parameters))


def _from_config(parameters: list[Any], config: Config) -> optim.Optimizer:
    name, params = config.get("optimizer.type"), config.params_of("optimizer")
    kind: Any = getattr(optim, "Adagrad" if name.lower() == "adagrad" else name, None)
    if name.lower() in ("adam", "adamw"):
        kind = adam
        params["adam_w_mode"] = name.lower() == "adamw" or params.get("adam_w_mode", True)
    elif not isinstance(kind, type) or name == "Muon":  # DeepSpeed's Muon is not torch's.
        raise BadConfig(
            f'has optimizer.type = "{name}", which bucketred lacks. Use Adam, AdamW or another '
            "class of torch.optim, or pass an optimizer of your own."
        )
    if not parameters:
        raise Error("model_parameters is empty. Pass some to train, or remove the optimizer.")
    try:
        return kind(parameters, **params)
    except (TypeError, ValueError) as error:
        raise BadConfig(f"has an optimizer that cannot be made: {error}.") from None


def _without_deepspeed(optimizer: Any) -> Any:
    """DeepSpeed's own Adams need its kernels. The groups stay, for a scheduler that has them."""
    if not type(optimizer).__module__.startswith("deepspeed.ops.adam"):
        return optimizer
    groups = optimizer.param_groups
    corrects = all(group.get("bias_correction", True) for group in groups)
    return adam(groups, adam_w_mode=bool(optimizer.adam_w_mode), bias_correction=corrects)


def fuse_on(device: torch.device, optimizer: optim.Optimizer) -> None:
    """DeepSpeed's Adam is one kernel. On a CPU, a sharded optimizer sees to that itself."""
    if device.type == "cuda" and type(optimizer) in (optim.Adam, optim.AdamW):
        for group in optimizer.param_groups:
            is_undecided = group["fused"] is None and group["foreach"] is None
            can_fuse = not optimizer.state and all(map(torch.is_floating_point, group["params"]))
            if is_undecided and can_fuse:
                group["fused"] = True


def may_step_slices(optimizer: optim.Optimizer, config: Config) -> bool:
    """Whether an optimizer that is not torch's may be run on slices, as DeepSpeed would."""
    kind, name = type(optimizer), type(optimizer).__name__
    if traits.known(kind) or kind.__module__.startswith("torch.optim"):
        return False
    if _NOT_ELEMENTWISE.search(name) or _needs_whole_tensors(optimizer):
        raise Error(
            f"{name} needs whole tensors, and a slice of one would get another update. Use an "
            "elementwise optimizer such as AdamW, or stage 0 without fp16 and bf16."
        )
    if config.stage and not config.get("zero_allow_untested_optimizer"):
        raise Error(
            f"bucketred does not know whether {name} needs whole tensors. If it updates each "
            'element on its own, put "zero_allow_untested_optimizer": true in the config.'
        )
    warnings.warn(
        f"{name} will step flat slices of the parameters. That is right only if it updates each "
        "element on its own.",
        stacklevel=1,
    )
    return True


def _needs_whole_tensors(optimizer: optim.Optimizer) -> bool:
    """Whether slices get other updates. False if the step fails on the CPU, or is random."""
    for group in optimizer.param_groups:
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                whole, again, sliced = (_updates(optimizer, group, cut) for cut in (0, 0, 1))
        except Exception:
            continue
        if torch.equal(whole, again) and (whole - sliced).norm() > 1e-2 * whole.norm():
            return True
    return False


def _updates(optimizer: optim.Optimizer, group: dict[str, object], is_cut: int) -> torch.Tensor:
    """The change that a few steps make to a small matrix, in fp64 to leave out rounding."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, 1, _SHAPE[0], dtype=torch.float64, device="cpu").unsqueeze(1)
    start, *gradients = torch.randn(
        _STEPS + 1, *_SHAPE, generator=random, dtype=torch.float64, device="cpu"
    )

    def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [p.clone() for p in (tensor.flatten().tensor_split(_CUTS) if is_cut else [tensor])]

    weights = [nn.Parameter(part) for part in parts(start)]
    replica = compat.unhooked_copy(optimizer)
    options = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    options["lr"] = options.get("lr") or 1e-3  # A warm-up may have set it to zero.
    replica.state = collections.defaultdict(dict)
    replica.param_groups = [{**options, "params": weights}]
    for gradient in gradients:
        for weight, part in zip(weights, parts(gradient * sizes), strict=True):
            weight.grad = part
        compat.unhooked_step(type(optimizer))(replica)
    return torch.cat([weight.detach().flatten() for weight in weights]) - start.flatten()
