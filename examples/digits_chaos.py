"""The demo, with rank 0 killed in the middle of a backward.

    bucketred run --standalone --nproc-per-node 2 examples/digits_chaos.py

The others finish that backward without it, and go on. The launcher starts a replacement, which
takes weights, optimizer, schedule and step from them. No checkpoint is written.
"""

import argparse
import os
import signal
import time
from statistics import fmean

import torch
import torch.distributed as dist

import bucketred
import common
import digits
from digits_model import DigitReader


def die_in_backward(reader: DigitReader) -> None:
    def die(_: torch.Tensor) -> None:
        print("Rank 0 gets SIGKILL inside backward.", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    for parameter in reader.parameters():
        parameter.register_post_accumulate_grad_hook(die)


def train(model: bucketred.DDP, reader: DigitReader, device: torch.device, steps: int) -> None:
    training, held_out = digits.load_split(device)
    optimizer, schedule = digits.optimizer_for(model, steps)
    generator, losses = torch.Generator(), []

    def say(text: str) -> None:
        common.say(text, model.member_group)

    def tell(lost: list[int], joined: list[int]) -> None:
        say(f"Lost {lost}, joined {joined}: now training on ranks {model.ranks}.")

    model.register_ranks_callback(tell)
    for step in model.steps(steps + 1, start=1, optimizer=optimizer, schedule=schedule):
        if step == 1 + steps // 4 and dist.get_rank() == 0:
            die_in_backward(reader)
        generator.manual_seed(step * dist.get_world_size() + dist.get_rank())
        losses.append(digits.learn(model, digits.draw_batch(training, generator), optimizer))
        schedule.step()

        if dist.get_rank() == model.ranks[0] and common.is_report_step(step, steps):
            accuracy = digits.digit_accuracy(digits.read_all(reader, held_out))
            say(
                f"step {step:>4}/{steps}  loss {fmean(losses[-50:]):.3f}  "
                f"held-out digits {accuracy:6.1%}  ranks {model.ranks}"
            )
        if len(model.ranks) < dist.get_world_size() and step > steps // 2:
            time.sleep(0.5)  # This run is so short that it could end before Python has started.
    digits.report_accuracy(digits.read_all(reader, held_out))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=common.positive_int, default=digits.STEPS)
    args = parser.parse_args()
    with common.process_group(stock=None) as device:
        torch.manual_seed(0)
        reader = DigitReader().to(device)
        model = bucketred.DDP(reader, bucket_cap_mb=1, min_ranks=1)
        train(model, reader, device, args.steps)
        common.check_weights_match(reader, device, model.member_group)


if __name__ == "__main__":
    main()
