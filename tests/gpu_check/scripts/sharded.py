"""Trains in bf16 at one stage: on the card, then offloaded, then on the card again.

Each leg starts from the last one's checkpoint, in a model with other weights. All are held against
one unbroken run of plain torch, in which this rank computes every rank's batch.
"""

import argparse

import torch
import torch.distributed as dist
from ranks import flat, join, require, require_same_on_all_ranks, require_trained_as, say
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred

WIDTH, STEPS_A_LEG, MAX_NORM = 160, 3, 0.05
ADAM = {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.1}


class Model(nn.Module):
    """Ranks differ in their expert, and in how often the tower runs. One expert is never used."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.tower = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, step, rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(16, WIDTH, generator=generator).to(self.stem.bias.device, torch.bfloat16)
        hidden = self.stem(x).tanh()
        for _ in range((step + rank) % 3):
            hidden = hidden + checkpoint(self.tower, hidden, use_reentrant=True)
        return (self.experts[(2 * step + rank) % 3](hidden) - x).float().square().mean()


class Plain:
    """bf16 weights with fp32 masters."""

    def __init__(self, device):
        self.module = Model(seed=0).to(device)
        self._masters = [each.detach().clone() for each in self.module.parameters()]
        self._optimizer = torch.optim.AdamW(self._masters, **ADAM)
        self.module.bfloat16()

    def step(self, step):
        """Returns the gradient's norm."""
        self.module.zero_grad()
        for rank in range(size := dist.get_world_size()):
            self.module(step, rank).backward()
        pairs = list(zip(self._masters, self.module.parameters(), strict=True))
        for master, weight in pairs:
            master.grad = None if weight.grad is None else weight.grad.float() / size
        norm = nn.utils.clip_grad_norm_(self._masters, MAX_NORM)
        self._optimizer.step()
        for master, weight in pairs:
            weight.data.copy_(master)
        return float(norm)


def shard(module, stage, is_offloaded):
    options = {"offload_parameters" if stage == 3 else "offload_optimizer": is_offloaded}
    optimizer = torch.optim.AdamW(module.parameters(), **ADAM)
    return bucketred.shard(
        module, optimizer, stage, dtype=torch.bfloat16, bucket_cap_mb=0.1, **options
    )


def weights_of(model):
    return flat(bucketred.full_state_dict(model).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", type=int)
    parser.add_argument("folder")
    args, device = parser.parse_args(), join()
    plain, path, saved, first = Plain(device), f"{args.folder}/checkpoint", None, 0
    for leg, is_offloaded in enumerate([False, True, False]):
        say(f"Stage {args.stage}, {'offloaded' if is_offloaded else 'on the card'}")
        model, optimizer = shard(Model(seed=leg).to(device), args.stage, is_offloaded)
        if saved is not None:
            first = bucketred.load(path, model, optimizer)["step"]
            require(weights_of(model).equal(saved), "the checkpoint has the weights' bits")
        start = flat(plain.module.parameters())
        for step in range(first, first + STEPS_A_LEG):
            model(step, dist.get_rank()).backward()
            norm, expected = float(optimizer.clip_grad_norm_(MAX_NORM)), plain.step(step)
            optimizer.step()
            optimizer.zero_grad()
            require(abs(norm / expected - 1) < 0.03, f"the norm is {norm:.4f}, of {expected:.4f}")
        if args.stage == 3:
            require(model.stats()["gathers"] > 0, "the weights were sharded")
        saved = weights_of(model)
        require_trained_as(saved, flat(plain.module.parameters()), start, 0.1)
        require_same_on_all_ranks(saved, device)
        bucketred.save(path, model, optimizer, extra={"step": first + STEPS_A_LEG})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
