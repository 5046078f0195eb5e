"""An ordinary DeepSpeed fine-tuning script: it teaches distilgpt2 to say which day comes next.

It takes the flags of `TrainingArguments`, such as `--deepspeed ds_config.json`.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import transformers
from accelerate.utils import DistributedType
from transformers.integrations import is_deepspeed_zero3_enabled

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
EVENTS = ("market", "concert", "meeting", "exam", "party", "match")


@dataclass
class Arguments(transformers.TrainingArguments):
    model_name_or_path: str = "distilbert/distilgpt2"
    max_steps: int = 20
    per_device_train_batch_size: int = 2
    learning_rate: float = 2e-4
    logging_steps: float = 5
    save_strategy: str = "no"
    report_to: str = "none"


def sentences() -> list[str]:
    pairs = itertools.pairwise((*DAYS, DAYS[0]))
    return [
        f"The {event} on {day} is a day late, so it is on {following}."
        for (day, following), event in itertools.product(pairs, EVENTS)
    ]


def main() -> None:
    (args,) = transformers.HfArgumentParser(Arguments).parse_args_into_dataclasses()
    if args.deepspeed:
        args.distributed_state.distributed_type = DistributedType.DEEPSPEED
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model_name_or_path)

    def encode(text: str) -> dict[str, Any]:
        tokens = tokenizer(text).input_ids
        return {"input_ids": tokens, "labels": [-100, *tokens[1:]]}  # Nothing predicts the first.

    held_out, *texts = sentences()
    trainer = transformers.Trainer(
        model=model,
        args=args,
        train_dataset=list(map(encode, texts)),
        eval_dataset=[encode(held_out)] * args.world_size,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

    if is_deepspeed_zero3_enabled():
        state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    else:
        state = model.state_dict()
    if args.should_save:
        trainer._save(args.output_dir, state_dict=state)
        print(f"Held-out text: {held_out}")
        print(f"Held-out loss before: {before:.4f}\nHeld-out loss after: {after:.4f}")
        print(f"The model is in {args.output_dir}")


if __name__ == "__main__":
    main()
