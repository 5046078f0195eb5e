"""Gives replacements all that training has changed, from the lowest rank that has it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bucketred import _C
from bucketred._elastic.connections import Connections
from bucketred._elastic.records import Generation
from bucketred._transfer.state import TrainingState


@dataclass
class Handover:
    state: TrainingState
    step: int

    def run(self, connections: Connections, generation: Generation) -> None:
        """A replacement that does not fit raises, and the others go on without it."""
        newcomers = [generation.members.index(member) for member in generation.newcomers]
        source = min(set(range(len(generation.members))) - set(newcomers))
        if connections.site.rank == source:
            self.state.send(_Post(connections), newcomers, self.step)
        elif connections.site.rank in newcomers:
            self.step = self.state.receive(_Post(connections), source)


class _Post:
    """Tensors between two ranks of a generation, through the host."""

    _TAG = 1  # The channel has 0.

    def __init__(self, connections: Connections) -> None:
        self._mail = _C.Mail(connections)

    def send(self, tensor: torch.Tensor, targets: Sequence[int]) -> None:
        for work in [self._mail.send(tensor, target, self._TAG) for target in targets]:
            work.wait()

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        self._mail.receive(tensor, source, self._TAG).wait()
