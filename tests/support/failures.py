"""For the examples in examples/failures: their modules, and training in fp16 in one process."""

import dataclasses
import importlib
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parents[2] / "examples" / "failures"


def example(name):
    """As when it is run, it finds its neighbours on the path. It stays on the CPU."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    importlib.import_module("shared").has_a_gpu_per_rank = lambda: False
    return importlib.import_module(name)


def weights_of(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


@dataclasses.dataclass
class LossScale:
    """DeepSpeed's rule, with a hysteresis of 2."""

    value: float
    window: int = 1000
    _has_overflowed: bool = False  # Since it last grew.
    _good_steps: int = 0

    def update(self, overflowed):
        if overflowed:
            if self._has_overflowed:
                self.value /= 2
            self._has_overflowed, self._good_steps = True, 0
            return
        if self._good_steps and self._good_steps % self.window == 0:
            self.value, self._has_overflowed = 2 * self.value, False
        self._good_steps += 1


class PlainFp16:
    """fp16 weights and gradients, fp32 masters and AdamW, in nothing but torch.

    It takes the ranks' batches one after the other, and records what it sees in each step.
    """

    def __init__(self, module, loss_of, scale, max_norm, decays=lambda name: True, **adam):
        self.module, self._loss_of, self._scale, self._max_norm = module, loss_of, scale, max_norm
        for weight in module.parameters():  # Not `half()`, which would cast the buffers too.
            weight.data = weight.data.half()
        self.start = weights_of(module)
        self._masters = {name: weight.float() for name, weight in self.start.items()}
        groups = [
            {"params": [master]} | ({} if decays(name) else {"weight_decay": 0})
            for name, master in self._masters.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, **adam)
        self.losses, self.scales = [], []
        self.norms = []  # None where it overflowed.
        self.used = []  # For each rank, the names of the parameters that had a gradient.

    def step(self, batches_by_rank):
        """Returns whether the step was taken."""
        sums, used, loss = {}, [], 0
        for batches in batches_by_rank:
            used.append(set())
            for batch in batches:
                self.module.zero_grad()
                part = self._loss_of(self.module, batch) / len(batches)
                (part * self._scale.value).backward()
                loss += part.item() / len(batches_by_rank)
                for name, weight in self.module.named_parameters():
                    if weight.grad is not None:
                        sums[name] = sums.get(name, 0) + weight.grad.float()
                        used[-1].add(name)
        for name, master in self._masters.items():
            master.grad = None
            if name in sums:
                master.grad = (sums[name] / len(used)).half().float() / self._scale.value
        norm = torch.nn.utils.clip_grad_norm_(self._masters.values(), self._max_norm)
        is_finite = bool(norm.isfinite())
        if is_finite:
            self.optimizer.step()
            self.module.load_state_dict(self._masters)
        self._scale.update(overflowed=not is_finite)
        self.losses.append(loss)
        self.scales.append(self._scale.value)
        self.norms.append(norm.item() if is_finite else None)
        self.used.append(used)
        return is_finite
