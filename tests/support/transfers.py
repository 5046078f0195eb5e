"""Sending training state within one process."""

import collections

import torch
from torch import nn


class Queue(collections.deque):
    def send(self, tensor, targets):
        self.append(tensor.clone())

    def receive(self, tensor, source):
        tensor.copy_(self.popleft())


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def train(module, step, steps):
    for number in steps:
        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(number))
        module.zero_grad()
        module(x.to(module[0].weight.dtype)).sub(0.5).square().mean().backward()
        step()
