"""A training run that goes on whatever is done to it, and plain autograd's account of that run."""

import contextlib
import hashlib
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from support import crew, faults
from support.models import in_backward

WIDTH, WORDS = 16, 12


class Mixed(nn.Module):
    """Its gradients come late, twice or never, sparse or dense, differently on each rank."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH, sparse=True)
        self.first, self.tower = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.wide = nn.Parameter(torch.randn(64, 1024) / 8)  # Many chunks, and many packets.

    def forward(self, words, passes, expert):
        faults.reach("forward")
        x = in_backward(lambda: faults.reach("ledger"))(None, self.table(words))
        x = self.norm(self.first(x))
        for _ in range(passes):
            x = checkpoint(self.tower, x, use_reentrant=True).tanh()
        x = in_backward(lambda: faults.reach("bucket"))(None, x)
        x = self.experts[expert](x)
        return (x - 1).square().mean() + (self.wide.square().mean() - x.mean()).square()


def build(seed):
    torch.default_generator.manual_seed(seed)
    module = Mixed().double()
    dense = [p for name, p in module.named_parameters() if name != "table.weight"]
    groups = [
        {"params": dense, "momentum": 0.5, "weight_decay": 0.1},
        {"params": module.table.weight},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.02)
    return module, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 37, 0.005)


def backward(model, rank, step):
    """Some steps have two batches, of which the first stays local."""
    draw = random.Random(f"{rank}/{step}")
    for is_local in [True, False] if step % 3 == 0 else [False]:
        words = torch.tensor(draw.sample(range(WORDS), 4))
        stays = model.no_sync if is_local and hasattr(model, "no_sync") else contextlib.nullcontext
        with stays():
            model(words, draw.randrange(3), draw.randrange(5)).backward()


def clear(optimizer, step):
    optimizer.zero_grad(set_to_none=step % 7 != 0)


def _summary(tensors):
    """Each tensor's projection on a fixed direction."""
    flat = [None if t is None else t.detach().to_dense().flatten() for t in tensors]
    return [
        t if t is None else float(t @ torch.linspace(1, 2, len(t), dtype=t.dtype)) for t in flat
    ]


def _bits(module):
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def train(steps=None, **options):
    """Takes orders of the form (moment, signal), and "stop" for the step at which to."""
    rank = dist.get_rank()
    module, optimizer, scheduler = build(rank)
    model = bucketred.DDP(module, bucket_cap_mb=0.002, **options)
    model.register_ranks_callback(lambda lost, joined: crew.report(change=[lost, joined]))
    for step in model.steps(steps, optimizer=optimizer, scheduler=scheduler):
        while order := crew.next_order():
            moment, number = order
            faults.arm(
                moment, number, lambda at=moment: crew.report(fault=at)
            ) if moment else faults.disarm()
        backward(model, rank, step)
        gradients = _summary(p.grad for p in module.parameters())
        optimizer.step()
        scheduler.step()
        clear(optimizer, step)
        weights = _summary(module.parameters())
        crew.report(
            step=step, ranks=model.ranks, grads=gradients, weights=weights, bits=_bits(module)
        )
        time.sleep(0.002)
    return model.ranks


def check(hands):
    """Replays the run over the ranks that it recorded. Returns the number of its steps."""
    history = {}
    for hand in hands:
        mine = [facts for facts in hand.reports if "step" in facts]
        numbers = [facts["step"] for facts in mine]
        assert numbers == list(range(min(numbers, default=0), max(numbers, default=-1) + 1)), (
            f"Rank {hand.rank} has lost a step, or taken one twice."
        )
        for facts in mine:
            assert hand.rank in facts["ranks"], f"Rank {hand.rank} is not in its own mean: {facts}"
            assert history.setdefault(facts["step"], facts) == facts, (
                f"Ranks differ:\n{facts}\n{history[facts['step']]}"
            )
    assert sorted(history) == list(range(len(history))), "A step is missing on all ranks."

    module, optimizer, scheduler = build(0)
    for step, facts in sorted(history.items()):
        for rank in facts["ranks"]:
            backward(module, rank, step)
        for parameter in module.parameters():
            if parameter.grad is not None:
                parameter.grad /= len(facts["ranks"])
        _assert_close(_summary(p.grad for p in module.parameters()), facts["grads"], step)
        optimizer.step()
        scheduler.step()
        clear(optimizer, step)
        _assert_close(_summary(module.parameters()), facts["weights"], step)
    return len(history)


def _assert_close(expected, actual, step):
    for want, got in zip(expected, actual, strict=True):
        is_close = want is got or (None not in (want, got) and abs(want - got) < 1e-8)
        assert is_close, f"Step {step} is not plain autograd's:\n{expected}\n{actual}"
