"""How much tensor memory a run takes, phase by phase."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile, record_function


@dataclass
class Usage:
    """Bytes beyond those in use when the recording began. They are known once it has ended."""

    begin: Callable[[str], None]  # Begins a phase, and ends the one before.
    peaks: dict[str, int] = field(default_factory=dict)
    held: int = 0


def recording(device: torch.device) -> contextlib.AbstractContextManager[Usage]:
    gc.collect()
    return _on_gpu() if device.type == "cuda" else _on_cpu()


@contextlib.contextmanager
def _on_gpu() -> Iterator[Usage]:
    before, phases = torch.cuda.memory_allocated(), list[str]()

    def begin(name: str) -> None:
        if phases:
            usage.peaks[phases[-1]] = torch.cuda.max_memory_allocated() - before
        phases.append(name)
        torch.cuda.reset_peak_memory_stats()

    usage = Usage(begin)
    yield usage
    begin("")
    usage.held = torch.cuda.memory_allocated() - before


@contextlib.contextmanager
def _on_cpu() -> Iterator[Usage]:
    """From the profiler's record of allocations, which has those in shared memory too."""
    phases = set()

    def begin(name: str) -> None:
        phases.add(name)
        with record_function(name):
            pass

    usage = Usage(begin)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        yield usage
    assert record.profiler is not None and record.profiler.kineto_results is not None
    phase = None
    for event in sorted(record.profiler.kineto_results.events(), key=lambda each: each.start_ns()):
        if event.name() in phases:
            phase = event.name()
        elif event.name() == "[memory]":
            usage.held += event.nbytes()
        if phase:
            usage.peaks[phase] = max(usage.held, usage.peaks.get(phase, 0))
