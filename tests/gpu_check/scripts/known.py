"""A model whose mean gradient is known exactly, whichever ranks take part."""

import torch
import torch.distributed as dist
from ranks import flat
from torch import nn

SMALL_BUCKETS = 0.1


class Known(nn.Module):
    """Each element's gradient is the rank's number plus one."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(1 << 15) for _ in range(6))

    def forward(self):
        return sum(weight.sum() for weight in self.weights) * (dist.get_rank() + 1)

    def has_mean_of(self, ranks):
        mean = sum(rank + 1 for rank in ranks) / len(ranks)
        return bool(flat(weight.grad for weight in self.weights).eq(mean).all())
