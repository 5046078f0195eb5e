"""Gives replacements all that training has changed, from the lowest rank that has it."""

from dataclasses import dataclass

from bucketred._elastic.communicators import ElasticCommunicators
from bucketred._elastic.records import Generation
from bucketred._elastic.transfer.state import HostChannel, TrainingState, send_problem


@dataclass
class Handover:
    state: TrainingState | Exception  # Why a member could not find it, which must not end the job.
    step: int

    def run(self, communicators: ElasticCommunicators, generation: Generation) -> None:
        """A replacement that does not fit raises, and the others go on without it."""
        newcomers = [generation.members.index(member) for member in generation.newcomers]
        source = min(set(range(len(generation.members))) - set(newcomers))
        if isinstance(self.state, Exception):
            if communicators.mesh.rank == source:
                send_problem(HostChannel(communicators), newcomers, self.state)
        elif communicators.mesh.rank == source:
            self.state.send(HostChannel(communicators), newcomers, self.step)
        elif communicators.mesh.rank in newcomers:
            self.step = self.state.receive(HostChannel(communicators), source)
