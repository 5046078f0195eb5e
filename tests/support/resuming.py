"""Runs that move between ranks, stages and types, with gradients whose mean is exact on any."""

import torch
from torch import nn

import bucketred
import bucketred.export
from support import world
from support.checkpoints import assert_same, last_ranks, on_first, shared_path


class Tensors(nn.Module):
    """Its gradients depend on no weight, and 16 bits hold them and their mean on 1 to 3 ranks."""

    def __init__(self, seed=0):
        super().__init__()
        random = torch.Generator().manual_seed(seed)
        shapes = {"wide": (64, 80), "tall": (90, 11), "late": (8, 9), "vector": (512,), "one": ()}
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=random).bfloat16().float()
            self.register_parameter(name, nn.Parameter(values))
        self.unused = nn.Parameter(torch.ones(3, 5))

    def forward(self, step, rank=0, ranks=1):
        random, loss = torch.Generator().manual_seed(step), 0
        for name, p in self.named_parameters():
            mean, spread = torch.randint(-4, 5, (2, *p.shape), generator=random).to(p.device)
            if name != "unused" and (name != "late" or step > 1):
                loss = loss + (p.float() * 3 * (mean + spread * (2 * rank + 1 - ranks)) / 64).sum()
        return loss


def muon_and_adamw(module):
    matrices = [p for p in module.parameters() if p.dim() == 2]
    others = [p for p in module.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def listed(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


def switch(optimizers, mode):
    for each in listed(optimizers):
        getattr(each, mode, lambda: None)()


def train(model, optimizers, steps, *place):
    switch(optimizers, "train")
    for step in steps:
        model(step, *place).backward()
        for each in listed(optimizers):
            each.step()
            each.zero_grad()


def start(make, stage, seed=0, **options):
    """Stage 0 is `DDP` with ordinary optimizers."""
    module = Tensors(seed).to(world.device())
    if not stage:
        return bucketred.DDP(module, process_group=options.get("process_group")), make(module)
    return bucketred.shard(module, make(module), stage, bucket_cap_mb=0, **options)


def assert_resumes(make, legs, mode=None, tolerance=1e-6, **options):
    """Each leg is a number of ranks, a stage and a type. It loads the last one's checkpoint into
    other weights, takes a step, and saves. The weights must be those of one process in fp32."""
    plain = Tensors().to(world.device())
    optimizers = make(plain)
    with shared_path() as path:
        for step, (ranks, stage, dtype) in enumerate(legs):
            train(plain, optimizers, [step])
            switch(optimizers, mode or "train")
            if group := last_ranks(ranks):
                model, optimizer = start(
                    make, stage, step, dtype=dtype, process_group=group, **options
                )
                if step:
                    bucketred.load(path, model, optimizer)
                train(model, optimizer, [step], group.rank(), ranks)
                switch(optimizer, mode or "train")
                bucketred.save(path, model, optimizer)
            saved = on_first(lambda: bucketred.export._read(path, masters=True))
            expected = {name: value.cpu() for name, value in plain.state_dict().items()}
            saved = {name: value.float() for name, value in saved.items()}
            torch.testing.assert_close(saved, expected, rtol=0, atol=tolerance)


def assert_state_dicts_resume(make, **options):
    """Each rank's own goes through a file to another stage, and an ordinary one is cut."""
    place = world.rank(), world.size()
    plain = Tensors().to(world.device())
    train(plain, ordinary := make(plain), range(3))
    first, optimizer = start(make, 2, **options)
    train(first, optimizer, range(3), *place)
    with shared_path() as path:
        torch.save(optimizer.state_dict(), file := path.with_name(f"rank{world.rank()}"))
        states = [torch.load(file, weights_only=True)]
    states += [] if isinstance(ordinary, list) else [ordinary.state_dict()]
    weights = bucketred.full_state_dict(first)
    train(first, optimizer, [3], *place)
    for state in states:
        second, loaded = start(make, 1, seed=1, **options)
        train(second, loaded, [9], *place)  # So that its tensors have other homes.
        second.module.load_state_dict(weights)
        loaded.load_state_dict(state)
        train(second, loaded, [3], *place)
        found, expected = map(bucketred.full_state_dict, (second, first))
        if state is states[0]:
            assert_same(found, expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
