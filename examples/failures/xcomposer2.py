"""DeepSpeed's "Gradient computed twice for this partition", in the style of InternLM-XComposer2.

A batch is all text or all images, and each rank draws its own. On images, the vision tower is
called once a sample under reentrant checkpointing. On text, it and the partial LoRA are not called.
This is in fp16, with two micro-batches a step.

    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/xcomposer2.py \\
        --deepspeed examples/failures/zero2.json

Without -m bucketred.patch, DeepSpeed itself runs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import shared
import torch
import transformers
from shared import INNER, WIDTH, Batch
from torch import nn

ACCUMULATION = 2
BATCH_SIZE = 2
PATCHES = (shared.IMAGE_SIDE // shared.PATCH_SIDE) ** 2
# Ranks take batches in turn. On two, each line is a step: rank 0, rank 1, rank 0, rank 1.
KINDS = [
    *("image", "image", "text", "image"),
    *("image", "text", "image", "text"),
    *("text", "image", "image", "text"),
    *("text", "text", "text", "text"),
]


class PartialLoRA(nn.Module):
    """A linear layer with a low-rank term for the image tokens alone, which follow each other."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.base(x)
        image_tokens = x.shape[1] - shared.CAPTION_TOKENS
        if not image_tokens:
            return y
        extra = self.up(self.down(x[:, :image_tokens]))
        return torch.cat([y[:, :image_tokens] + extra, y[:, image_tokens:]], dim=1)


class XComposer2(transformers.PreTrainedModel):
    """A CLIP tower and a projector before a Llama, which InternLM2 resembles."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self) -> None:
        super().__init__(transformers.LlamaConfig(**shared.DECODER_SIZES))
        self.vit = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**shared.TOWER_SIZES))
        self.projector = nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))
        self.llm = transformers.LlamaForCausalLM(self.config)
        for layer in self.llm.model.layers:
            layer.self_attn.v_proj = PartialLoRA(layer.self_attn.v_proj)
            layer.mlp.up_proj = PartialLoRA(layer.mlp.up_proj)

    def get_input_embeddings(self) -> nn.Module:
        return self.llm.get_input_embeddings()

    def forward(self, captions: torch.Tensor, images: torch.Tensor | None = None) -> Batch:
        tokens, labels = self.get_input_embeddings()(captions), captions
        if images is not None:
            patches = [self.vit(image[None]).last_hidden_state[:, 1:] for image in images]
            tokens = torch.cat([self.projector(torch.cat(patches)), tokens], dim=1)
            labels = nn.functional.pad(captions, (PATCHES, 0), value=-100)
        return {"loss": self.llm(inputs_embeds=tokens, labels=labels).loss}


class InOrderTrainer(transformers.Trainer):
    """Does not shuffle, so that the ranks differ as KINDS says."""

    def _get_train_sampler(self, *unused: Any) -> torch.utils.data.Sampler:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def build_model() -> XComposer2:
    torch.manual_seed(0)
    return XComposer2()


def batches(count: int = 64) -> list[Batch]:
    """The data set's items are whole batches, so that each can be of one kind."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for kind in itertools.islice(itertools.cycle(KINDS), count):
        subjects = shared.draw_subjects(BATCH_SIZE, generator)
        batch = {"captions": torch.stack([shared.caption(subject) for subject in subjects])}
        if kind == "image":
            batch["images"] = torch.stack([shared.picture(each, generator) for each in subjects])
        made.append(batch)
    return made


def main(argv: Sequence[str] | None = None) -> InOrderTrainer:
    parser = shared.argument_parser(__doc__, steps=20)
    parser.add_argument("--deepspeed", metavar="CONFIG", required=True, help="zero2.json")
    flags = parser.parse_args(argv)
    arguments = shared.training_arguments(
        transformers.TrainingArguments,
        flags.steps,
        flags.deepspeed,
        fp16=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
    )
    model = build_model()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    trainer = InOrderTrainer(
        model=model, args=arguments, train_dataset=batches(), data_collator=lambda items: items[0]
    )
    shared.run_trainer(trainer)
    return trainer


if __name__ == "__main__":
    main()
    shared.leave()
