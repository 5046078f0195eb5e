"""Jobs for TRL's trainers, whose results do not depend on the number of ranks."""

import os
from unittest import mock

import torch
import transformers

from support.fine_tuning import config
from support.tiny_models import sentence, tokenizer

STEPS, MIDDLE, ROWS = 4, 2, 32
BATCH, ACCUMULATION = 4, 2  # A micro-batch on all ranks together, and how many make a step.
_GENERATING = {"num_generations": 2, "max_completion_length": 10, "beta": 0.1}
_OPTIONS = {
    "GRPO": _GENERATING,
    "RLOO": _GENERATING,
    "KTO": {"loss_type": "apo_zero_unpaired"},  # Its default pairs up the rows of one rank's batch.
}


def rows(kind):
    def row(n):
        prompt, answer = sentence(n, 2 + n % 3) + " ", sentence(100 + n, 1 + n % 4)
        if kind in ("DPO", "Reward"):
            return {"prompt": prompt, "chosen": answer, "rejected": sentence(200 + n, 3)}
        if kind == "KTO":
            return {"prompt": prompt, "completion": answer, "label": n % 3 > 0}
        return {"text": prompt + answer} if kind == "SFT" else {"prompt": prompt}

    return [row(n) for n in range(ROWS)]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


class SeededSampling(transformers.TrainerCallback):
    """Each row of a step draws from a generator of its own, whichever rank has it.

    Later rows end later, so the ranks generate different lengths.
    """

    def __init__(self):
        self._step = self._drawn = 0
        self._end = tokenizer().eos_token_id

    def on_step_begin(self, args, state, control, **_):
        self._step, self._drawn = state.global_step, 0

    def multinomial(self, probabilities, num_samples):
        self._drawn += 1
        first, picks = int(os.environ.get("RANK", 0)) * len(probabilities), []
        for row, shares in enumerate(probabilities.cpu(), first):
            generator = torch.Generator().manual_seed(hash((self._step, row, self._drawn)))
            noise = torch.empty(shares.shape).exponential_(generator=generator)
            picks.append([self._end if self._drawn > 1 + row else int((shares / noise).argmax())])
        return torch.tensor(picks, device=probabilities.device)


def arguments(kind, stage, ranks):
    """Those of the trainer's config."""
    return {
        "per_device_train_batch_size": BATCH // ranks,
        "per_device_eval_batch_size": BATCH // ranks,
        "gradient_accumulation_steps": ACCUMULATION,
        "max_steps": STEPS,
        "save_steps": MIDDLE,
        "logging_steps": 1,
        "learning_rate": 0.003,
        "adam_epsilon": 1e-3,  # So that the size of a gradient shows in the step.
        "optim": "adamw_torch",
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
        "report_to": "none",
        **({"deepspeed": config(stage)} if stage else {}),
        **_OPTIONS.get(kind, {}),
    }


def make(kind, model, folder, stage=None, given=None, **options):
    """`given` is for the trainer, and `options` for its config."""
    import datasets
    import trl

    options = {**arguments(kind, stage, int(os.environ.get("WORLD_SIZE", 1))), **options}
    args = getattr(trl, f"{kind}Config")(str(folder), **options)
    given = {
        "train_dataset": datasets.Dataset.from_list(rows(kind)),
        "eval_dataset": datasets.Dataset.from_list(rows(kind)[:8]),
        **({"reward_funcs": reward} if "num_generations" in options else {}),
        **(given or {}),
    }
    return getattr(trl, f"{kind}Trainer")(str(model), args=args, **given)


def fit(trainer, resume=None):
    """Trains and saves. Returns the norm of each step's gradient, which clipping would hide."""
    trainer.add_callback(sampling := SeededSampling())
    with mock.patch("torch.multinomial", sampling.multinomial):
        trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model()
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def train(*arguments, resume=None, **options):
    return fit(make(*arguments, **options), resume)
