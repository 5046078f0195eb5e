"""Train a small vision-language model with routed experts to read out handwritten digits.

    torchrun --standalone --nproc-per-node 2 examples/digits.py
    torchrun --standalone --nproc-per-node 2 examples/digits.py --stock

A sample has 0 to 4 images, and the decoder answers with their digits and an end token. The samples
of a batch share an image count, which each rank draws anew every step. The vision tower runs once
per image position, on the whole batch, under reentrant checkpointing. So its gradients arrive 0 to
4 times in a backward, often a different number on each rank, and an idle expert's never arrive.

Data: Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository), in the copy that ships with scikit-learn. Nothing is downloaded.
"""

import time
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

import common
from digits_model import END, MAX_IMAGES, DigitReader

STEPS = 800
BATCH_SIZE = 32
LEARNING_RATE = 3e-3
HELD_OUT_IMAGES = 360  # Of 1,797. Every image count divides it.


@dataclass(frozen=True)
class Digits:
    """Images [..., 8, 8] and their labels [...]."""

    images: Tensor
    labels: Tensor

    def __getitem__(self, index: Tensor) -> "Digits":
        return Digits(self.images[index], self.labels[index])


@dataclass(frozen=True)
class ReadOut:
    """The digits that a sample showed, and those that the model read."""

    shown: list[int]
    read: list[int]


def load_split(device: torch.device) -> tuple[Digits, Digits]:
    """The training images and the held-out images: a random split, the same on every rank."""
    data = load_digits()
    digits = Digits(
        torch.tensor(data.images / 8 - 1, dtype=torch.float32, device=device),
        torch.tensor(data.target, dtype=torch.long, device=device),
    )
    order = torch.randperm(len(digits.labels), generator=torch.Generator().manual_seed(0))
    return digits[order[HELD_OUT_IMAGES:]], digits[order[:HELD_OUT_IMAGES]]


def draw_batch(digits: Digits, generator: torch.Generator) -> Digits:
    count = int(torch.randint(MAX_IMAGES + 1, (), generator=generator))
    return digits[torch.randint(len(digits.labels), (BATCH_SIZE, count), generator=generator)]


def read_all(reader: DigitReader, digits: Digits) -> list[ReadOut]:
    """Read every image once at each image count, and one sample that has no image."""
    indices = torch.arange(len(digits.labels))
    batches = [digits[indices[:0].view(1, 0)]]
    batches += [digits[indices.view(-1, count)] for count in range(1, MAX_IMAGES + 1)]
    return [
        ReadOut(shown, read)
        for batch in batches
        for shown, read in zip(batch.labels.tolist(), reader.read_out(batch.images), strict=True)
    ]


def digit_accuracy(read_outs: list[ReadOut]) -> float:
    """The share of digits read right and in their place. One left out counts as wrong."""
    right = sum(a == b for r in read_outs for a, b in zip(r.shown, r.read, strict=False))
    return right / sum(len(r.shown) for r in read_outs)


def optimizer_for(model: nn.Module, steps: int) -> tuple[AdamW, CosineAnnealingLR]:
    optimizer = AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    return optimizer, CosineAnnealingLR(optimizer, T_max=steps)


def learn(model: nn.Module, batch: Digits, optimizer: AdamW) -> float:
    """One step. Returns its loss."""
    logits = model(batch.images, batch.labels)
    loss = F.cross_entropy(logits.transpose(1, 2), F.pad(batch.labels, (0, 1), value=END))
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0, foreach=True)
    optimizer.step()
    return loss.item()


def train(
    model: nn.Module, reader: DigitReader, training: Digits, held_out: Digits, steps: int
) -> None:
    """Train `model`, the wrapper around `reader`."""
    optimizer, schedule = optimizer_for(model, steps)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    start = time.perf_counter()
    for step in range(1, steps + 1):
        losses.append(learn(model, draw_batch(training, generator), optimizer))
        schedule.step()

        if dist.get_rank() == 0 and common.is_report_step(step, steps):
            common.say(
                f"step {step:>4}/{steps}  loss {fmean(losses):.3f}  "
                f"held-out digits {digit_accuracy(read_all(reader, held_out)):6.1%}  "
                f"{time.perf_counter() - start:3.0f} s"
            )
            losses.clear()


def report_accuracy(read_outs: list[ReadOut]) -> None:
    common.say(
        f"\nHeld-out accuracy: {digit_accuracy(read_outs):.1%} of digits, "
        f"{fmean(r.read == r.shown for r in read_outs):.1%} of {len(read_outs)} whole read-outs"
    )
    for count in range(MAX_IMAGES + 1):
        sample = [r for r in read_outs if len(r.shown) == count][count]
        common.say(f"  shown {sample.shown!s:<12}  read {sample.read}")


def main() -> None:
    parser = common.argument_parser(__doc__, STEPS, "find_unused_parameters")
    parser.add_argument(
        "--min-accuracy", type=float, default=0, metavar="PERCENT", help="fail if it ends below"
    )
    args = parser.parse_args()
    with common.process_group(args.stock) as device:
        training, held_out = load_split(device)
        torch.manual_seed(0)
        reader = DigitReader().to(device)
        # Small buckets for a small model, so that some can leave while backward still runs.
        model = common.wrap(reader, device, args.stock, bucket_cap_mb=1)
        train(model, reader, training, held_out, args.steps)
        report_accuracy(read_outs := read_all(reader, held_out))
        common.check_weights_match(reader, device)
        common.report_reducer(model, device)
    if 100 * digit_accuracy(read_outs) < args.min_accuracy:
        raise SystemExit(f"The held-out accuracy is below {args.min_accuracy:g}%.")


if __name__ == "__main__":
    main()
