"""One run's settings, and how all sections measure time and tensor memory."""

import contextlib
import functools
import gc
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

T = TypeVar("T")
MIB = 2**20


def gather(mine: T) -> list[T]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def require(is_right: bool, what: str) -> None:
    """Collective. A wrong result ends the run on every rank: its time would mean nothing."""
    if not all(gather(is_right)):
        sys.exit(f"{what} gave a wrong result, so the benchmark stops.")


class Moment:
    """A point in time. On a GPU, it is when the current stream reaches this point."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()
        self._time = time.perf_counter()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000


@dataclass(frozen=True)
class Run:
    device: torch.device
    models: list[str]  # Those that were named, if any.
    fixed_repetitions: int | None
    deepspeed: bool
    is_small: bool = False  # A rehearsal, whose figures mean nothing.

    def repetitions(self, usual: int) -> int:
        return self.fixed_repetitions or usual

    @property
    def card_name(self) -> str | None:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None

    @functools.cached_property
    def second_group(self) -> dist.ProcessGroup:
        """Where no wrapper has asked for shared memory, so that the ledger goes over Gloo too."""
        group: dist.ProcessGroup = dist.new_group()
        return group

    @functools.cached_property
    def solo_group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = dist.new_subgroups(1, backend="gloo")[0]
        return group

    def seconds(self, action: Callable[[], object]) -> float:
        began = Moment(self.device)
        action()
        return Moment(self.device).seconds_since(began)

    def seconds_each(self, action: Callable[[], object], calls: int) -> float:
        """For short calls. One goes ahead untimed, to line the ranks up and fill a GPU's queue."""
        action()
        began = Moment(self.device)
        for _ in range(calls):
            action()
        return Moment(self.device).seconds_since(began) / calls

    def interleave(
        self, contenders: Mapping[str, Callable[[int], float]], numbers: range
    ) -> dict[str, list[float]]:
        """Each repetition calls every contender with its number, in a shuffled order, and keeps
        the seconds of the slowest rank. So noise that lasts hits all contenders alike."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for number in numbers:
            for name in random.Random(number).sample(list(contenders), len(contenders)):
                ready = torch.zeros(1, device=self.device)
                dist.all_reduce(ready)
                ready.item()
                times[name].append(contenders[name](number))
        everyone = gather(times)
        return {
            name: [max(each) for each in zip(*(rank[name] for rank in everyone), strict=True)]
            for name in times
        }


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
