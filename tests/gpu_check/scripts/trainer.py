"""An ordinary `Trainer` script for the patch: a small Llama in bf16, plain or sharded.

Each step's global batch is the whole data set, so plain torch can do the same steps alone.
"""

import argparse
import copy

import torch
import torch.distributed as dist
import transformers
from ranks import flat, require, require_same_on_all_ranks, require_trained_as

import bucketred

STEPS, SAMPLES, VOCABULARY = 4, 8, 300
RATE, EPSILON, MAX_NORM = 3e-3, 1e-3, 0.5  # With that epsilon, a gradient's size shows in the step.


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16().float()  # A cast then loses nothing.


def train_plainly(module, tokens, labels):
    """Returns each step's gradient norm."""
    optimizer = torch.optim.AdamW(module.parameters(), RATE, eps=EPSILON, weight_decay=0)
    norms = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        module(input_ids=tokens, labels=labels).loss.backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM)))
        optimizer.step()
    return norms


def arguments(folder, stage):
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    config = {  # As a dict, which needs no parser of Hjson.
        **dict.fromkeys([*batch, "gradient_clipping"], "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
    }
    return transformers.TrainingArguments(
        folder,
        deepspeed=config if stage else None,
        bf16=True,
        max_steps=STEPS,
        per_device_train_batch_size=SAMPLES // 4,
        gradient_accumulation_steps=2,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_epsilon=EPSILON,
        max_grad_norm=MAX_NORM,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def train(folder, stage):
    """Returns the trainer, and of plain training the model, its first weights and its norms."""
    module = llama()
    tokens = torch.randint(VOCABULARY, (SAMPLES, 8))
    labels = tokens.index_fill(1, torch.tensor(0), -100)  # Nothing predicts the first.
    plain, start = copy.deepcopy(module), flat(module.parameters())
    expected = train_plainly(plain, tokens, labels)

    data = [{"input_ids": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]
    trainer = transformers.Trainer(module, arguments(folder, stage), train_dataset=data)
    trainer.train()
    return trainer, plain, start, expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--stage", type=int, default=0)
    args = parser.parse_args()
    trainer, plain, start, expected = train(args.folder, args.stage)

    model, device = trainer.model_wrapped, trainer.args.device
    require(device.type == "cuda" and "nccl" in dist.get_backend(), "it ran on a card, over NCCL")
    require(isinstance(model, bucketred.DDP), "bucketred reduced the gradients")
    require(("gathers" in model.stats()) == (args.stage == 3), f"it ran at stage {args.stage}")
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    for norm, theirs in zip(norms, expected, strict=True):
        require(abs(norm / theirs - 1) < 0.05, f"the norm is {norm:.4f}, of {theirs:.4f}")
    state = bucketred.full_state_dict(model)
    weights = flat(state[name] for name, _ in plain.named_parameters())
    require_trained_as(weights, flat(plain.parameters()), start, 0.1)
    require_same_on_all_ranks(weights, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
