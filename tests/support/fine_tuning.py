"""A small pretrained Llama, and Trainers on it as fine-tuning scripts make them."""

import copy
import functools

import torch
import transformers

from support.frameworks import training_arguments

STEPS, VOCABULARY = 4, 300

# What such scripts ship with.
CONFIG = {
    "fp16": {"enabled": "auto", "initial_scale_power": 8, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
ADAM = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
DECAY = {"type": "WarmupDecayLR", "params": dict.fromkeys(WARMUP, "auto")}


def config(stage, **more):
    zero = {
        "stage": stage,
        "reduce_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    return copy.deepcopy({**CONFIG, "zero_optimization": zero, **more})


@functools.cache
def _pretrained():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    layout = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(layout)


def pretrained():
    """Its embeddings and its feed-forward weights are large enough for stage 3 to shard."""
    return copy.deepcopy(_pretrained())


def texts(count=24):
    rows = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(1))
    labels = rows.index_fill(1, torch.tensor(0), -100)  # Or transformers 4 counts one too many.
    return [{"input_ids": row, "labels": own} for row, own in zip(rows, labels, strict=True)]


def arguments(folder, batch=2, **options):
    options = {
        "max_steps": STEPS,
        "adam_epsilon": 1e-3,  # So that the size of a gradient shows in the step.
        "max_grad_norm": 0.3,
        "warmup_steps": 2,
        **options,
    }
    return training_arguments(transformers.TrainingArguments, folder, batch, **options)


def make(kind, model, args, **more):
    return kind(model=model, args=args, train_dataset=texts(), eval_dataset=texts(8), **more)
