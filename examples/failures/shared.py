"""What the five examples share: flags, made-up data, both kinds of training loop, and the report.

None of them imports bucketred. The launch line decides what `import deepspeed` and torch's DDP are.
"""

import argparse
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

FOLDER = Path(__file__).resolve().parent

# The tools that fail can leave ranks waiting in different collectives. This makes that an error.
TIMEOUT = timedelta(seconds=60)

WIDTH = 64
# A WIDTH by INNER weight has over 16,384 elements, so stage 3 shards it.
INNER = 320
VOCABULARY = 320
SUBJECTS = 4
IMAGE_SIDE, PATCH_SIDE = 16, 8
CAPTION_TOKENS = 6

TOWER_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": IMAGE_SIDE,
    "patch_size": PATCH_SIDE,
}
DECODER_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}

Batch = dict[str, Any]


# Flags and processes


def argument_parser(description: str | None, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--steps", type=positive_int, default=steps, help="training steps (default: %(default)s)"
    )
    return parser


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size", type=positive_int, default=2, help="a rank (default: %(default)s)"
    )


def positive_int(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


def import_deepspeed() -> ModuleType:
    try:
        deepspeed = importlib.import_module("deepspeed")
    except ModuleNotFoundError as error:
        if error.name != "deepspeed":
            raise
        raise SystemExit(
            "DeepSpeed is not installed. Install it to see it fail, or put -m bucketred.patch "
            "before the script's name to train."
        ) from None
    # The real DeepSpeed refuses fp16 on a CPU with no instructions for it, which torch emulates.
    if cpu := sys.modules.get("deepspeed.accelerator.cpu_accelerator"):
        cpu.CPU_Accelerator.is_fp16_supported = lambda self: True
    return deepspeed


def has_a_gpu_per_rank() -> bool:
    return torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Join the other ranks, and yield this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this script with torchrun. See its --help.")
    device = torch.device("cpu")
    if has_a_gpu_per_rank():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    yield device
    leave()  # Not in a `finally`: after an error, a collective that is still open could block it.


def leave() -> None:
    """A process may abort if it exits while Gloo still holds the last collective's tensors."""
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def say(text: str) -> None:
    """Print on rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


# Data


def picture(subject: int, generator: torch.Generator) -> torch.Tensor:
    """The subject's own pattern, under noise."""
    shape = (3, IMAGE_SIDE, IMAGE_SIDE)
    pattern = torch.randn(shape, generator=torch.Generator().manual_seed(subject))
    return pattern + 0.5 * torch.randn(shape, generator=generator)


def caption(subject: int) -> torch.Tensor:
    """No two subjects have a token in common."""
    return 2 + subject * CAPTION_TOKENS + torch.arange(CAPTION_TOKENS)


def draw_subjects(count: int, generator: torch.Generator) -> list[int]:
    return torch.randint(SUBJECTS, (count,), generator=generator).tolist()


# With a Trainer


def training_arguments(
    kind: Any, steps: int, deepspeed: str | None, weight_decay: float = 0.1, **options: Any
) -> Any:
    """`kind` is `TrainingArguments`, or a subclass."""
    from accelerate import DistributedType

    if deepspeed:
        import_deepspeed()
    arguments = kind(
        output_dir=tempfile.gettempdir(),  # Nothing is written.
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
        remove_unused_columns=False,
        use_cpu=not has_a_gpu_per_rank(),
        ddp_timeout=int(TIMEOUT.total_seconds()),
        deepspeed=deepspeed,
        max_steps=steps,
        optim="adamw_torch",
        learning_rate=3e-3,
        adam_epsilon=1e-5,
        weight_decay=weight_decay,
        max_grad_norm=0.5,
        **options,
    )
    if deepspeed:
        # Accelerate starts DeepSpeed on CPU ranks only if it is told to. The fine-tuning scripts
        # of MiniCPM-V and InternLM-XComposer force this too.
        arguments.distributed_state.distributed_type = DistributedType.DEEPSPEED
    return arguments


def run_trainer(trainer: Any) -> None:
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    report(trainer.model_wrapped, losses)


# With DeepSpeed's engine


class Step(NamedTuple):
    loss: float  # The mean over ranks.
    norm: float | None  # Before clipping. A step that overflowed has none.
    scale: float  # For the next step.


def run_engine(engine: Any, batches: Iterable[Batch], loss_of: Callable[..., Any]) -> list[Step]:
    """One step a batch. `loss_of(engine, batch)` gets the batch on the engine's device."""
    steps = []
    for number, batch in enumerate(batches, 1):
        loss = loss_of(engine, {key: value.to(engine.device) for key, value in batch.items()})
        engine.backward(loss)
        engine.step()
        total = loss.detach().float().clone()
        dist.all_reduce(total)
        norm = None if engine.optimizer.overflow else float(engine.get_global_grad_norm())
        step = Step(total.item() / dist.get_world_size(), norm, engine.optimizer.cur_scale)
        outcome = "overflowed, and is skipped" if norm is None else f"gradient norm {norm:.3f}"
        say(f"step {number:2}: loss {step.loss:.3f}, {outcome}; loss scale {step.scale:,.0f}")
        steps.append(step)
    report(engine, [step.loss for step in steps])
    return steps


def report(wrapper: Any, losses: Sequence[float]) -> None:
    kind = type(wrapper)
    say(
        f"\nThe loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps, "
        f"on {kind.__module__.partition('.')[0]}'s {kind.__name__}."
    )
    if hasattr(kind, "stats"):  # Only bucketred counts these.
        stats = wrapper.stats()
        say("On rank 0:")
        for name, meaning in {
            "repeated_arrivals": "gradients had arrived before in the same backward",
            "missing_gradients": "were missing while another rank had one, and counted as zero",
            "unused_gradients": "were missing on every rank",
        }.items():
            say(f"{stats[name]:>8,} {meaning}")
