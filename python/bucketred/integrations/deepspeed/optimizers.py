"""From what a script or its config says of the optimizer to an ordinary one."""

from typing import Any

import torch
from torch import nn, optim

from bucketred._errors import Error
from bucketred._shard.optimizer_list import OptimizerList, members_of
from bucketred.integrations.deepspeed import algorithms
from bucketred.integrations.deepspeed.config import BadConfig, Config
from bucketred.integrations.deepspeed.schema import ADAM, LION, TUNING_ONLY

_NOT_FOR_MUON = ("embed", "lm_head")  # In a parameter's name.
_ADAM_BESIDE_MUON = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}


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


def lion(params: Any, **options: Any) -> optim.Optimizer:
    used = {key: value for key, value in options.items() if LION.get(key) is not TUNING_ONLY}
    return algorithms.Lion(params, **used)


def _muon(parameters: list[Any], module: nn.Module, params: dict[str, Any]) -> optim.Optimizer:
    """Splits each group into one for Muon and one for Adam. A group's own settings go before
    `muon_lr` and `adam_lr`, and those before `lr`."""
    for name, p in module.named_parameters():
        vars(p)["use_muon"] = p.dim() > 1 and not any(key in name.lower() for key in _NOT_FOR_MUON)
    groups = [each for each in parameters if isinstance(each, dict)]
    if loose := [each for each in parameters if not isinstance(each, dict)]:
        groups.append({"params": loose})
    members: list[optim.Optimizer] = []
    for number, group in enumerate(groups):
        given = group["params"]
        trained = [p for p in ([given] if torch.is_tensor(given) else given) if p.requires_grad]
        prefix = group.get("name") or f"group{number}" * (len(groups) > 1)
        for label, keys in ("muon", algorithms.MUON_OPTIONS), ("adam", _ADAM_BESIDE_MUON):
            uses_muon = label == "muon"
            if not (half := [p for p in trained if getattr(p, "use_muon", False) == uses_muon]):
                continue
            rate = {"lr": params[f"{label}_lr"]} if f"{label}_lr" in params else {}
            options = {key: value for key, value in (params | rate | group).items() if key in keys}
            name = "-".join(filter(None, [prefix, label, "params"]))
            made = [{"params": half, "use_muon": uses_muon, "name": name}]
            if uses_muon:
                members.append(algorithms.Muon(made, **options))
            else:
                decouples = params.get("adam_w_mode", True)
                members.append(adam(made, adam_w_mode=decouples, **_ADAM_BESIDE_MUON | options))
    if not members:
        raise ValueError("none of its parameters requires a gradient")
    return OptimizerList(members)


def choose(
    given: Any, parameters: Any, module: nn.Module, config: Config
) -> optim.Optimizer | None:
    """A script's optimizer wins over the config's."""
    if given is None and not config.get("optimizer.type"):
        return None
    if given is None or (callable(given) and not isinstance(given, optim.Optimizer)):
        parameters = list(module.parameters() if parameters is None else parameters)
        given = _from_config(parameters, module, config) if given is None else given(parameters)
    if isinstance(given, list | tuple):
        given = OptimizerList([_without_deepspeed(each) for each in given])
    if not isinstance(given, optim.Optimizer):
        raise TypeError(
            f"optimizer is {given!r:.60}. Pass a torch.optim.Optimizer, a list of them, or a "
            "function that makes either from the parameters."
        )
    return _without_deepspeed(given)


def _from_config(parameters: list[Any], module: nn.Module, config: Config) -> optim.Optimizer:
    name, params = config.get("optimizer.type"), config.params_of("optimizer")
    own = {"adam": adam, "adamw": adam, "adagrad": optim.Adagrad, "lion": lion, "muon": _muon}
    kind: Any = own.get(name.lower()) or getattr(optim, name, None)
    if kind is adam:
        params["adam_w_mode"] = name.lower() == "adamw" or params.get("adam_w_mode", True)
    elif name.lower() not in own and not isinstance(kind, type):
        raise BadConfig(
            f'has optimizer.type = "{name}", which bucketred lacks. Use Adam, AdamW, Lion, Muon or '
            "a class of torch.optim, or pass an optimizer of your own."
        )
    if not parameters:
        raise Error("model_parameters is empty. Pass some to train, or remove the optimizer.")
    try:
        return _muon(parameters, module, params) if kind is _muon else kind(parameters, **params)
    except (TypeError, ValueError) as error:
        raise BadConfig(f"has an optimizer that cannot be made: {error}.") from None


def _without_deepspeed(optimizer: Any) -> Any:
    """DeepSpeed's own classes need its kernels. The groups stay, for a scheduler that has them."""
    package = type(optimizer).__module__
    if package.startswith("deepspeed.ops.lion"):
        return lion(optimizer.param_groups)
    if not package.startswith("deepspeed.ops.adam"):
        return optimizer
    groups = optimizer.param_groups
    corrects = all(group.get("bias_correction", True) for group in groups)
    return adam(groups, adam_w_mode=bool(optimizer.adam_w_mode), bias_correction=corrects)


def fuse_on(device: torch.device, optimizer: optim.Optimizer) -> None:
    """DeepSpeed's Adam is one kernel. On a CPU, a sharded optimizer sees to that itself."""
    for each in members_of(optimizer) if device.type == "cuda" else ():
        for group in each.param_groups if type(each) in (optim.Adam, optim.AdamW) else ():
            is_undecided = group["fused"] is None and group["foreach"] is None
            can_fuse = not each.state and all(map(torch.is_floating_point, group["params"]))
            if is_undecided and can_fuse:
                group["fused"] = True
