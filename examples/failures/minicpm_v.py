"""DeepSpeed's "Gradient computed twice for this partition", on a model in the style of MiniCPM-V.

Each sample has its own number of image slices, so the vision tower is called once a sample. Under
reentrant checkpointing, each of those calls delivers the tower's gradients again.

    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/minicpm_v.py \\
        --deepspeed examples/failures/zero2.json

Try zero3.json and --lora too. Without -m bucketred.patch, DeepSpeed itself runs.
"""

from collections.abc import Sequence
from typing import Any

import shared
import torch
import transformers
from shared import WIDTH, Batch
from torch import nn

QUERIES = 4


class Resampler(nn.Module):
    """Sums up any number of patches in QUERIES tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(QUERIES, WIDTH))
        self.keys_and_values = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        keys, values = self.keys_and_values(patches).chunk(2, dim=-1)
        return self.out(nn.functional.scaled_dot_product_attention(self.queries, keys, values))


class MiniCPMV(transformers.PreTrainedModel):
    """A SigLIP tower and a resampler before a Qwen2."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self) -> None:
        super().__init__(transformers.Qwen2Config(**shared.DECODER_SIZES))
        tower = transformers.SiglipVisionConfig(**shared.TOWER_SIZES, vision_use_head=False)
        self.vpm = transformers.SiglipVisionModel(tower)
        self.resampler = Resampler()
        self.llm = transformers.Qwen2ForCausalLM(self.config)

    def get_input_embeddings(self) -> nn.Module:
        return self.llm.get_input_embeddings()

    def forward(self, data: Batch) -> torch.Tensor:
        """The logits of each token of the captions."""
        seen = [
            self.resampler(self.vpm(slices).last_hidden_state.flatten(0, 1))
            for slices in data["slices"]
        ]
        words = self.get_input_embeddings()(data["captions"][:, :-1])
        logits = self.llm(inputs_embeds=torch.cat([torch.stack(seen), words], dim=1)).logits
        return logits[:, QUERIES - 1 :]


class CaptionTrainer(transformers.Trainer):
    """Calls `self.model`, so the forward of the wrapper in `model` never runs."""

    def compute_loss(self, model: nn.Module, inputs: Batch, **unused: Any) -> torch.Tensor:
        has_lora = hasattr(self.model, "peft_config")
        logits = self.model.base_model(data=inputs) if has_lora else self.model(data=inputs)
        return nn.functional.cross_entropy(logits.float().mT, inputs["captions"])


def build_model(lora: bool) -> Any:
    torch.manual_seed(0)
    model = MiniCPMV()
    if not lora:
        return model
    import peft

    # The language model is frozen under its adapters. The tower and the resampler train in full.
    adapters = r"llm\..*\.[qkvo]_proj"
    config = peft.LoraConfig(
        target_modules=adapters, lora_alpha=32, modules_to_save=["vpm", "resampler"]
    )
    return peft.get_peft_model(model, config)


def samples(count: int = 64) -> list[Batch]:
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "slices": torch.stack([shared.picture(subject, generator) for _ in range(1 + n % 3)]),
            "caption": shared.caption(subject),
        }
        for n, subject in enumerate(shared.draw_subjects(count, generator))
    ]


def collate(batch: list[Batch]) -> Batch:
    return {
        "slices": [sample["slices"] for sample in batch],
        "captions": torch.stack([sample["caption"] for sample in batch]),
    }


def main(argv: Sequence[str] | None = None) -> CaptionTrainer:
    parser = shared.argument_parser(__doc__, steps=20)
    parser.add_argument("--deepspeed", metavar="CONFIG", help="zero2.json or zero3.json")
    parser.add_argument("--lora", action="store_true", help="adapt the language model with LoRA")
    shared.add_batch_size(parser)
    flags = parser.parse_args(argv)
    arguments = shared.training_arguments(
        transformers.TrainingArguments,
        flags.steps,
        flags.deepspeed,
        per_device_train_batch_size=flags.batch_size,
    )
    model = build_model(flags.lora)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    trainer = CaptionTrainer(
        model=model, args=arguments, train_dataset=samples(), data_collator=collate
    )
    shared.run_trainer(trainer)
    return trainer


if __name__ == "__main__":
    main()
    shared.leave()
