"""Finds out whether an unknown optimizer can be sharded, since a config has no `per_tensor`.

It then gets whole tensors, which is right for an elementwise one too. No trial could show that it
is elementwise: many factor or quantise only the tensors above some size.
"""

import collections
import contextlib
import copy
import warnings
from typing import Any

import torch
from torch import nn, optim

from bucketred._compat import optimizers as compat
from bucketred._errors import Error
from bucketred._shard import traits
from bucketred._shard.optimizer_list import members_of
from bucketred.integrations.deepspeed.config import Config

_STEPS, _PROBES = 8, 8
_SIDES = 16, 1 << 62  # The longest of a probe. If the optimizer fails on those, the true ones.
_FIX = "If it wraps other optimizers, pass a list of those. Otherwise use stage 0, which takes any."


def vouch(optimizer: optim.Optimizer, module: nn.Module, config: Config, on: torch.device) -> bool:
    """Raises unless its unknown members may be sharded. Returns whether they may step slices."""
    unknown = [each for each in members_of(optimizer) if traits.known(type(each)) is None]
    for each in unknown:
        name = type(each).__name__
        if _says(each, "per_tensor") or _says(each, "elementwise"):
            continue
        if not config.get("zero_allow_untested_optimizer"):
            raise Error(
                f"bucketred does not know whether {name} can be sharded. If its update of a tensor "
                'depends on that tensor alone, put "zero_allow_untested_optimizer": true in the '
                "config."
            )
        _check_per_tensor(each, module, on)
        warnings.warn(
            f"{name} will step each tensor on one rank, apart from the others. In a short trial "
            f"that gave the same updates. If it always does, set {name}.per_tensor = True.",
            stacklevel=1,
        )
    return bool(unknown) and all(_says(each, "elementwise") for each in unknown)


def _says(optimizer: optim.Optimizer, name: str) -> bool:
    return getattr(optimizer, name, None) is True


def _check_per_tensor(optimizer: optim.Optimizer, module: nn.Module, device: torch.device) -> None:
    name, failure = type(optimizer).__name__, None
    for side in _SIDES:
        if not (trial := _Trial(optimizer, module, device, side)).chosen:
            return
        try:
            together, again = trial.together(seed=0), trial.together(seed=1)
            failure = None if any(map(torch.any, together)) else "it changed no weight"
        except compat.CollectiveCalled:
            raise Error(
                f"{name} exchanges data between the ranks by itself, and sharded ranks step "
                "different tensors. Use its class for a single device, or stage 0."
            ) from None
        except Exception as error:
            failure = f"{error!r:.200}"
        else:
            break
    if failure:
        raise Error(
            f"bucketred cannot tell whether {name} can be sharded, as a trial failed: {failure}. "
            f"If its update of a tensor depends on that tensor alone, set {name}.per_tensor = True "
            "first. Otherwise use stage 0."
        )
    for number, (expected, repeated) in enumerate(zip(together, again, strict=True)):
        chance = (expected - repeated).norm()  # As of stochastic rounding.
        try:
            found = trial.apart(number)
        except Exception as error:
            raise Error(
                f"{name} cannot step a tensor apart from the others ({error!r:.200}), so it cannot "
                f"be sharded. {_FIX}"
            ) from error
        if (expected - found).norm() > 3 * chance + 1e-3 * expected.norm():
            raise Error(
                f"{name} couples tensors: in a trial, one that it stepped apart from the others "
                f"got another update. So it cannot be sharded. {_FIX}"
            )


class _Trial:
    """Steps copies of an optimizer on probes, which stand for a few of its smallest parameters."""

    def __init__(
        self, optimizer: optim.Optimizer, module: nn.Module, device: torch.device, side: int
    ) -> None:
        self._optimizer, self._module, self._device, self._side = optimizer, module, device, side
        kinds: dict[tuple[int, int], list[torch.Tensor]] = {}
        for number, group in enumerate(optimizer.param_groups):
            for p in sorted(group["params"], key=lambda p: p.numel()):
                if p.requires_grad and p.numel():
                    kinds.setdefault((number, p.dim()), []).append(p)
        self.chosen = [p for n in (0, 1) for kind in kinds.values() for p in kind[n : n + 1]]
        del self.chosen[_PROBES:]

    def together(self, seed: int) -> list[torch.Tensor]:
        replica, probes = self._replica()
        return self._changes(replica, dict(enumerate(probes)), seed)

    def apart(self, number: int) -> torch.Tensor:
        """As a sharded step does it: with new groups and state, and a tensor of its own."""
        replica, probes = self._replica()
        old, new = probes[number], self._probe(number)
        group = next(each for each in replica.param_groups if old in set(each["params"]))
        replica.param_groups = [{**group, "params": [new]}]
        others = compat.named_entries(replica.state)
        replica.state = collections.defaultdict(dict, {**others, new: replica.state[old]})
        return self._changes(replica, {number: new}, seed=2)[0]

    def _noise(self, number: int, draw: int) -> torch.Tensor:
        parameter = self.chosen[number]
        shape = [min(size, self._side) for size in parameter.shape]
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        random = torch.Generator().manual_seed(number * 100 + draw)
        return torch.randn(shape, generator=random, dtype=dtype, device="cpu").to(self._device)

    def _probe(self, number: int) -> nn.Parameter:
        probe = nn.Parameter(self._noise(number, 0) / 100)  # Or a small update would be rounded.
        vars(probe).update(vars(self.chosen[number]))
        return probe

    def _replica(self) -> tuple[optim.Optimizer, list[nn.Parameter]]:
        """It shares only the module with the original, and what cannot be copied."""
        original, module = self._optimizer, self._module
        probes = [self._probe(number) for number in range(len(self.chosen))]
        kept = (*module.modules(), *module.parameters(), *module.buffers())
        memo: dict[int, Any] = {id(each): each for each in kept}
        memo.update(zip(map(id, self.chosen), probes, strict=True))
        own = {k: v for k, v in original.state.items() if memo.get(id(k)) is not k}
        memo[id(original.state)] = collections.defaultdict(dict, copy.deepcopy(own, memo))
        replica = memo[id(original)] = compat.unhooked_copy(original)
        for name, value in vars(replica).items():
            with contextlib.suppress(*() if name == "param_groups" else (Exception,)):
                vars(replica)[name] = copy.deepcopy(value, memo)
        for group in replica.param_groups:
            group["params"] = [p for p in group["params"] if p in set(probes)]
            if group.get("lr") is not None and not group["lr"]:  # As a warm-up begins.
                group["lr"] += 1e-3
        return replica, probes

    def _changes(
        self, replica: Any, probes: dict[int, nn.Parameter], seed: int
    ) -> list[torch.Tensor]:
        """The gradients keep a direction, as an estimate of the step size needs to grow. They
        differ widely in size, so that a norm or a mean over all is unlike each one's own."""
        starts = [probe.detach().clone() for probe in probes.values()]
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus), warnings.catch_warnings(), compat.eager_and_alone():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            if callable(getattr(type(replica), "train", None)):
                type(replica).train(replica)
            for step in range(_STEPS):
                for number, probe in probes.items():
                    size = 30.0 ** ((number + step // 3) % 3 - 1)
                    probe.grad = (self._noise(number, 1) + self._noise(number, 2 + step)) * size
                compat.unhooked_step(type(replica))(replica)
        return [
            (p.detach() - start).cpu() for p, start in zip(probes.values(), starts, strict=True)
        ]
