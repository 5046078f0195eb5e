"""The models that the benchmarks train. A forward draws its own batch, and returns the loss."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def _random(generator: Generator, like: Tensor, *shape: int) -> Tensor:
    """Made on the device from one number of the host's, so that no batch crosses the bus."""
    seed = int(torch.randint(2**31, (), generator=generator))
    there = Generator(like.device).manual_seed(seed)
    return torch.randn(shape, generator=there, device=like.device, dtype=like.dtype)


class SmallTensors(nn.Module):
    """Parameters of 256 floats: nearly all cost is per gradient."""

    def __init__(self, count: int = 2000) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.LayerNorm(256) for _ in range(count // 2))

    def forward(self, generator: Generator) -> Tensor:
        x = _random(generator, next(self.parameters()), 8, 256)
        for layer in self.layers:
            x = layer(x)
        return x.sin().mean()


class Transformer(nn.Module):
    """16 tokens: nearly all cost is per byte."""

    def __init__(self, depth: int = 9, width: int = 512) -> None:
        super().__init__()
        self.width = width
        layer = partial(nn.TransformerEncoderLayer, width, 8, 4 * width, 0.0, batch_first=True)
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))

    def forward(self, generator: Generator) -> Tensor:
        tokens = _random(generator, next(self.parameters()), 1, 16, self.width)
        hidden: Tensor = self.layers(tokens)
        return hidden.sin().mean()


def _feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class Experts(nn.Module):
    """16 experts, of which each rank draws 4 in every step."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(384, 384), nn.Linear(384, 384)
        self.experts = nn.ModuleList(_feed_forward(384, 2048) for _ in range(16))
        self.runs_idle_experts = False  # On no tokens, for sharding that needs all ranks alike.

    def forward(self, generator: Generator) -> Tensor:
        tokens = self.stem(_random(generator, self.stem.weight, 4, 16, 384))
        chosen = sorted(torch.randperm(16, generator=generator)[:4].tolist())
        routed = dict(zip(chosen, tokens, strict=True))
        if self.runs_idle_experts:
            routed = {expert: routed.get(expert, tokens[0, :0]) for expert in range(16)}
        outputs = [self.experts[expert](x) for expert, x in routed.items()]
        hidden: Tensor = self.head(torch.cat(outputs))
        return hidden.sin().mean()


class Tower(nn.Module):
    """Half of it is a tower that runs once for each image, under reentrant checkpointing."""

    def __init__(self, images: range) -> None:
        super().__init__()
        self.images = images
        self.stem = nn.Linear(512, 512)
        self.tower = nn.ModuleList(_feed_forward(512, 2048) for _ in range(4))
        self.decoder = nn.Sequential(*(_feed_forward(512, 2048) for _ in range(4)))

    def forward(self, generator: Generator) -> Tensor:
        count = self.images[int(torch.randint(len(self.images), (), generator=generator))]
        text, *images = _random(generator, self.stem.weight, 1 + count, 16, 512)
        for image in images:
            x = self.stem(image)
            for layer in self.tower:
                x = x + checkpoint(layer, x, use_reentrant=True)
            text = text + x / count
        hidden: Tensor = self.decoder(text)
        return hidden.sin().mean()


class Gpt(nn.Module):
    """GPT-2's shape: norms first, causal attention, and an embedding that is also the head."""

    def __init__(
        self, depth: int, width: int, batch_on_gpu: int, words: int = 50257, length: int = 1024
    ) -> None:
        super().__init__()
        self.shape_on_gpu = (batch_on_gpu, length)
        self.tokens, self.positions = nn.Embedding(words, width), nn.Embedding(length, width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, generator: Generator) -> Tensor:
        weight = self.tokens.weight
        batch, length = (1, 32) if weight.is_cpu else self.shape_on_gpu
        text = torch.randint(len(weight), (batch, length + 1), generator=generator)
        text = text.to(weight.device)
        mask = nn.Transformer.generate_square_subsequent_mask(length, weight.device, weight.dtype)
        x = self.tokens(text[:, :-1]) + self.positions.weight[:length]
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = functional.linear(self.norm(x), weight)
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, 4 * width, 1),
        )
        is_same = inputs == 4 * width
        self.skip = nn.Identity() if is_same else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.path(x) + self.skip(x))


class ResNet(nn.Module):
    """ResNet-50's shape. Its 159 buffers are synchronised in every step."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        inputs = 64
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(depth):
                self.layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1))
                inputs = 4 * width
        self.head = nn.Linear(inputs, 1000)

    def forward(self, generator: Generator) -> Tensor:
        batch, side = (2, 64) if self.head.weight.is_cpu else (64, 224)
        features = self.layers(_random(generator, self.head.weight, batch, 3, side, side))
        labels = torch.arange(batch, device=features.device)
        return functional.cross_entropy(self.head(features.mean((2, 3))), labels)


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[], nn.Module]
    stock_needs: dict[str, Any] = field(default_factory=dict)  # What its errors ask for.
    repetitions: int = 30
    dtype: torch.dtype = torch.float32
    is_for_gpus: bool = False
    tiny: Callable[[], nn.Module] | None = None  # Built in its place for a rehearsal.

    def shrunk(self) -> "Workload":
        return replace(self, title=f"{self.title}, shrunk", build=self.tiny) if self.tiny else self


_UNUSED, _STATIC = {"find_unused_parameters": True}, {"static_graph": True}
_TINY_GPT = partial(Gpt, 1, 128, 1, words=512, length=32)

WORKLOADS = {
    "transformer": Workload(
        "Transformer, 16 tokens", Transformer, tiny=partial(Transformer, 1, 128)
    ),
    "moe": Workload("MoE, 4 of 16 experts a rank", Experts, _UNUSED),
    "small": Workload(
        "Tensors of 256 floats", SmallTensors, repetitions=200, tiny=partial(SmallTensors, 8)
    ),
    "gpt2": Workload("GPT-2", partial(Gpt, 12, 768, 4), repetitions=10, tiny=_TINY_GPT),
    "resnet": Workload("ResNet-50", ResNet, repetitions=20),
    "tower": Workload("Tower run 3 times", partial(Tower, range(3, 4)), _STATIC, 20),
    "varying": Workload("Tower run 0 to 4 times", partial(Tower, range(5)), _UNUSED, 20),
    "gpt-1b": Workload(
        "GPT in bf16", partial(Gpt, 24, 2048, 2), {}, 10, torch.bfloat16, is_for_gpus=True
    ),
}
