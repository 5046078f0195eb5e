"""The models that the step benchmark trains."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class SmallTensors(nn.Module):
    """2,000 parameters of 256 floats: nearly all cost is per gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.LayerNorm(256) for _ in range(1000))

    def forward(self, generator: torch.Generator, device: torch.device) -> Tensor:
        x = torch.randn(8, 256, generator=generator).to(device)
        for layer in self.layers:
            x = layer(x)
        return x.sin().mean()


class Transformer(nn.Module):
    """28M parameters and 16 tokens: nearly all cost is per byte."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(9))
        )

    def forward(self, generator: torch.Generator, device: torch.device) -> Tensor:
        hidden: Tensor = self.layers(torch.randn(1, 16, 512, generator=generator).to(device))
        return hidden.sin().mean()


def feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Experts(nn.Module):
    """25M parameters in 16 experts, of which each rank draws 4 in every step."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(384, 384), nn.Linear(384, 384)
        self.experts = nn.ModuleList(feed_forward(384, 2048) for _ in range(16))

    def forward(self, generator: torch.Generator, device: torch.device) -> Tensor:
        tokens = self.stem(torch.randn(4, 16, 384, generator=generator).to(device))
        chosen = sorted(torch.randperm(16, generator=generator)[:4].tolist())
        outputs = [self.experts[expert](x) for expert, x in zip(chosen, tokens, strict=True)]
        hidden: Tensor = self.head(torch.cat(outputs))
        return hidden.sin().mean()


class Tower(nn.Module):
    """17M parameters, half of them in a tower that runs three times under checkpointing."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(512, 512)
        self.tower = nn.ModuleList(feed_forward(512, 2048) for _ in range(4))
        self.decoder = nn.Sequential(*(feed_forward(512, 2048) for _ in range(4)))

    def forward(self, generator: torch.Generator, device: torch.device) -> Tensor:
        features = []
        for image in torch.randn(3, 16, 512, generator=generator).to(device):
            x = self.stem(image)
            for layer in self.tower:
                x = x + checkpoint(layer, x, use_reentrant=True)
            features.append(x)
        hidden: Tensor = self.decoder(torch.stack(features).mean(0))
        return hidden.sin().mean()


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    stock_needs: dict[str, Any] = field(default_factory=dict)  # Or stock DDP raises.
    repetitions: int = 40


WORKLOADS = {
    "small": Workload(SmallTensors, repetitions=200),
    "transformer": Workload(Transformer),
    "moe": Workload(Experts, {"find_unused_parameters": True}),
    "tower": Workload(Tower, {"static_graph": True}),
}
