"""Fine-tune a pretrained language model to prefer helpful replies over dismissive ones.

    torchrun --standalone --nproc-per-node 2 examples/preference.py
    torchrun --standalone --nproc-per-node 2 examples/preference.py --stock

The loss is that of direct preference optimisation (DPO). It calls the model twice a step, on the
chosen replies and on the rejected ones, with every block under reentrant checkpointing. So each
block's gradients arrive twice in one backward. That count is the same on every rank and step, so
stock DDP can train this model too if it is told `static_graph=True`, as a bare --stock does.

The first run downloads the model from the Hugging Face Hub, unless --model names a folder.
"""

import time
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import common
from preference_data import HELD_OUT, TRAINING, Pair

STEPS = 20
BATCH_SIZE = 4  # Pairs on each rank.
TRAINING_BATCHES = 5  # On each rank. The steps cycle through them.
HELD_OUT_PAIRS = 64
LEARNING_RATE = 2e-5
BETA = 0.1  # The larger, the closer the loss keeps the model to the pretrained one.


class ReplyScorer(nn.Module):
    """A causal language model that returns the log-probability of each reply after its prompt."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.language_model = AutoModelForCausalLM.from_pretrained(name).float()
        # In distilgpt2 this table is nearly half of the weights; freezing it shortens a CPU run.
        self.language_model.get_input_embeddings().requires_grad_(False)
        # A reentrant checkpoint trains nothing unless an input requires grad.
        self.language_model.enable_input_require_grads()
        # Newer releases of transformers rename this method.
        enable_checkpointing = getattr(
            self.language_model,
            "activation_checkpointing_enable",
            self.language_model.gradient_checkpointing_enable,
        )
        enable_checkpointing({"use_reentrant": True})
        # Checkpointing needs training mode, whose dropout would add noise to the margins.
        self.train()
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0

    def forward(self, prompts: list[str], replies: list[str]) -> Tensor:
        tokens, in_reply = self.encode(prompts, replies)
        # The padding follows the text, where causal attention hides it without a mask.
        logits = self.language_model(tokens[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return -(losses.view(len(tokens), -1) * in_reply[:, 1:]).sum(dim=1)

    def encode(self, prompts: list[str], replies: list[str]) -> tuple[Tensor, Tensor]:
        """The padded tokens of each prompt and reply, and a mask of the replies' tokens."""
        heads = self.tokenizer(prompts).input_ids
        tails = self.tokenizer(replies, add_special_tokens=False).input_ids
        tokens, in_reply = [], []
        for head, tail in zip(heads, tails, strict=True):
            tokens.append(torch.tensor(head + tail))
            in_reply.append(torch.arange(len(head) + len(tail)) >= len(head))
        device = self.language_model.device
        return (
            nn.utils.rnn.pad_sequence(tokens, batch_first=True).to(device),
            nn.utils.rnn.pad_sequence(in_reply, batch_first=True).to(device),
        )


def margins(model: nn.Module, pairs: list[Pair]) -> Tensor:
    """For each pair, the log-probability of the chosen reply less that of the rejected one."""
    prompts = [pair.prompt for pair in pairs]
    chosen = model(prompts, [pair.chosen for pair in pairs])
    rejected = model(prompts, [pair.rejected for pair in pairs])
    return chosen - rejected


@torch.no_grad()
def measure_margins(scorer: ReplyScorer, pairs: list[Pair]) -> Tensor:
    scorer.eval()
    measured = margins(scorer, pairs)
    scorer.train()
    return measured


def preference_losses(current: Tensor, pretrained: Tensor) -> Tensor:
    return -F.logsigmoid(BETA * (current - pretrained))


def report_held_out(when: str, current: Tensor, pretrained: Tensor) -> None:
    losses = preference_losses(current, pretrained)
    loss, preferred, pairs = common.sum_over_ranks(
        [float(losses.sum()), int((current > 0).sum()), len(current)], current.device
    )
    common.say(
        f"Held-out {when}: loss {loss / pairs:.3f}, "
        f"helpful reply preferred in {preferred / pairs:.1%} of {pairs:.0f} pairs"
    )


def train(model: nn.Module, scorer: ReplyScorer, steps: int) -> None:
    """Train `model`, the wrapper around `scorer`."""
    pairs = TRAINING.draw(TRAINING_BATCHES * BATCH_SIZE, seed=dist.get_rank())
    # Measured once up front, which saves keeping a frozen copy of the model.
    pretrained = measure_margins(scorer, pairs)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    losses = []
    start = time.perf_counter()
    for step in range(1, steps + 1):
        first = (step - 1) % TRAINING_BATCHES * BATCH_SIZE
        batch = slice(first, first + BATCH_SIZE)
        loss = preference_losses(margins(model, pairs[batch]), pretrained[batch]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        losses.append(loss.item())
        if common.is_report_step(step, steps):
            elapsed = time.perf_counter() - start
            common.say(f"step {step:>3}/{steps}  loss {fmean(losses):.3f}  {elapsed:3.0f} s")
            losses.clear()


def main() -> None:
    parser = common.argument_parser(__doc__, STEPS, "static_graph")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a causal language model's name or folder (default: %(default)s)",
    )
    args = parser.parse_args()
    disable_progress_bar()
    with common.process_group(args.stock) as device:
        scorer = ReplyScorer(args.model).to(device)
        model = common.wrap(scorer, device, args.stock, bucket_cap_mb=25)
        held_out = HELD_OUT.draw(HELD_OUT_PAIRS, seed=0)[dist.get_rank() :: dist.get_world_size()]
        pretrained = measure_margins(scorer, held_out)
        report_held_out("before", pretrained, pretrained)
        train(model, scorer, args.steps)
        report_held_out("after", measure_margins(scorer, held_out), pretrained)
        common.check_weights_match(scorer, device)
        common.report_reducer(model, device)


if __name__ == "__main__":
    main()
