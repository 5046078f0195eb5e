"""DeepSpeed's "Invalid to reduce Param with None gradient", on a model in the style of BEiT-3.

A multiway layer has one copy of its weights for image tokens, and one for text. Fine-tuning on
images alone leaves the text branch without gradients. This is stage 1, in fp16, with a dynamic loss
scale that starts too high.

    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/beit3.py

Without -m bucketred.patch, DeepSpeed itself runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import shared
import torch
import torch.distributed as dist
from shared import INNER, WIDTH, Batch
from torch import nn

CONFIG = shared.FOLDER / "beit3.json"
BATCH_SIZE = 4
HEADS = 4
IMAGE_TOKENS = (shared.IMAGE_SIDE // shared.PATCH_SIDE) ** 2


class Multiway(nn.Module):
    """The image's tokens come first. Any after them are text."""

    def __init__(self, make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.vision, self.text = make(), make()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[1] == IMAGE_TOKENS:
            return self.vision(x)
        return torch.cat([self.vision(x[:, :IMAGE_TOKENS]), self.text(x[:, IMAGE_TOKENS:])], dim=1)


class Block(nn.Module):
    """Attention runs over the tokens of both kinds. Every weight is multiway."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = Multiway(lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)))
        self.out = Multiway(lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)))
        self.feed_forward = Multiway(
            lambda: nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, INNER),
                nn.GELU(),
                nn.LayerNorm(INNER),
                nn.Linear(INNER, WIDTH),
            )
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class BEiT3(nn.Module):
    """Classifies an image, with or without a text beside it."""

    def __init__(self) -> None:
        super().__init__()
        self.vision = nn.Conv2d(3, WIDTH, shared.PATCH_SIDE, stride=shared.PATCH_SIDE)
        self.text = nn.Embedding(shared.VOCABULARY, WIDTH)
        self.positions = nn.Parameter(
            0.02 * torch.randn(IMAGE_TOKENS + shared.CAPTION_TOKENS, WIDTH)
        )
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, shared.SUBJECTS))

    def forward(self, images: torch.Tensor, words: torch.Tensor | None = None) -> torch.Tensor:
        x = self.vision(images).flatten(2).mT
        if words is not None:
            x = torch.cat([x, self.text(words)], dim=1)
        x = self.blocks(x + self.positions[: x.shape[1]])
        return self.head(x[:, :IMAGE_TOKENS].mean(1))


def build_model() -> BEiT3:
    torch.manual_seed(0)
    return BEiT3()


def batches(rank: int, count: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(100 + rank)
    for _ in range(count):
        subjects = shared.draw_subjects(BATCH_SIZE, generator)
        images = [shared.picture(subject, generator) for subject in subjects]
        yield {"images": torch.stack(images), "subjects": torch.tensor(subjects)}


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch["images"].half()).float(), batch["subjects"])


def train(initialize: Callable[..., Any], steps: int) -> tuple[Any, list[shared.Step]]:
    model = build_model()
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=str(CONFIG))
    return engine, shared.run_engine(engine, batches(dist.get_rank(), steps), loss_of)


def main(argv: Sequence[str] | None = None) -> None:
    flags = shared.argument_parser(__doc__, steps=20).parse_args(argv)
    deepspeed = shared.import_deepspeed()
    with shared.process_group():
        train(deepspeed.initialize, flags.steps)


if __name__ == "__main__":
    main()
