"""A fine-tuning script as they were written for transformers 4.33. It never names bucketred.

It trains a whole model at stages 2 and 3 and an adapter at stage 2, and compares what it has saved
with plain torch in one process. Every step takes all of the data.
"""

import copy
import dataclasses
import json
from pathlib import Path

import peft
import torch
import transformers
from accelerate.utils import DistributedType
from deepspeed import zero
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus  # noqa: F401
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

BASE = str(Path("base").absolute())  # PEFT would ask the model hub about a plain name.
TOKENS = torch.randint(256, (8, 6), generator=torch.Generator().manual_seed(0))


def adapted(model, uses_lora):
    if not uses_lora:
        return model
    torch.manual_seed(1)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))


def trained_alone(model, args):
    optimizer = torch.optim.SGD(model.parameters(), args.learning_rate)
    for _ in range(args.max_steps):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def fine_tune(args, base, uses_lora):
    args.distributed_state.distributed_type = DistributedType.DEEPSPEED
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(BASE), uses_lora)
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model=model, args=args, train_dataset=data)
    trainer.train()
    if is_deepspeed_zero3_enabled():
        state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    else:
        with zero.GatheredParameters(list(model.parameters())):
            state = {name: p.detach().clone() for name, p in model.named_parameters()}
    if args.should_save:
        trainer._save(args.output_dir, state_dict=state)
        plain = adapted(copy.deepcopy(base), uses_lora)
        start = copy.deepcopy(plain.state_dict())
        expected = trained_alone(plain, args)
        moved = max((expected[name] - start[name]).abs().max() for name in expected)
        torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=float(moved) / 1000)
        assert moved > 1e-3 and list(Path(args.output_dir).glob("*model.*"))
        print("as in one process", flush=True)


def main():
    (args,) = transformers.HfArgumentParser(
        transformers.TrainingArguments
    ).parse_args_into_dataclasses()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    layout = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, use_cache=False, **sizes)
    base = transformers.LlamaForCausalLM(layout)
    with args.main_process_first():
        if args.should_save:
            base.save_pretrained(BASE)
    config = json.loads(Path(args.deepspeed).read_text())
    for stage, uses_lora in ((2, False), (2, True), (3, False)):
        config["zero_optimization"]["stage"] = stage
        folder = f"{args.output_dir}/{stage}-{uses_lora}"
        fine_tune(dataclasses.replace(args, deepspeed=config, output_dir=folder), base, uses_lora)


if __name__ == "__main__":
    main()
