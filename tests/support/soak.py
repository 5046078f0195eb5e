"""Long random runs, checked against known values or plain autograd. `make soak` runs them.

One wrapper lasts, while backward fails and parameters change. The random programs come and go
beside it, with wrappers of their own. Under "kills", ranks are killed and replaced.
Memory, threads and descriptors must stay flat: see `footprint`.
"""

import argparse
import functools
import gc
import os
import signal
import sys
import time
import warnings

import torch
import torch.distributed as dist

from support import footprint, job, trainee, world
from support.chaos import Chaos
from support.crew import Crew, report
from support.hosts import TwoHosts
from support.programs import Run
from support.sharded_programs import ShardedRun
from support.tally import Tally
from support.world import World

SAMPLES = 20
_SHOWN = ["rounds", "aborted_rounds", "plans", "late_gradients", "repeated_arrivals", "gathers"]
_STAGES = {"plain": 0, "stage1": 1, "stage2": 2, "stage3": 3}


def soak(kind, rounds, seed, samples):
    """On each rank. Returns its counters, its footprints, and the seconds of the quickest sum."""
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    stage = _STAGES[kind]
    lasting, footprints, passed = Tally(seed, stage), [], 0
    for sample in range(1, samples + 1):
        passing = ShardedRun(seed + sample, [stage]) if stage else Run(seed + sample)
        passed += passing.play(1)["wrappers"]
        del passing
        gc.collect()
        while lasting.rounds < rounds * sample // samples:
            lasting.play_era()
        world.gather(None)
        footprints.append(footprint.of_this_process())
    totals = lasting.model.stats() | {"passed": passed}
    return totals, footprints, min(_time_sum() for _ in range(5))


def _time_sum():
    began = time.monotonic()
    dist.all_reduce(torch.ones(64))
    return time.monotonic() - began


def run_programs(kind, transport, size, rounds, seed, hosts=None, samples=SAMPLES):
    """Returns rank 0's counters, and each rank's footprints."""
    program = functools.partial(soak, kind, rounds, seed, samples)
    before = hosts.bytes_carried if hosts else 0
    results = job.run(program, World(size), transport, 240 + rounds, hosts and hosts.of_ranks(size))
    totals, footprints, seconds = zip(*results, strict=True)
    assert all(bool(each["shared_memory"]) == (transport == "shm") for each in totals), totals
    if hosts:
        assert min(seconds) >= hosts.delay, f"A sum took {min(seconds)} s, so nothing delays it."
        assert hosts.bytes_carried - before > totals[0]["bytes_sent"] / 2
    if rounds >= 1000:  # A tame run would prove little.
        wanted = ["plans", "late_gradients"] if kind == "plain" else ["repeated_arrivals"]
        assert all(totals[0][key] > 5 for key in ["aborted_rounds", *wanted]), totals[0]
    shown = {key: totals[0][key] for key in _SHOWN if totals[0].get(key)}
    return shown | {"wrappers that came and went": totals[0]["passed"]}, footprints


class _Kills(Chaos):
    """Rank 0 is spared, to be measured."""

    def strike(self):
        self._draw.choice([self._anywhere, self._at_a_moment])()
        self._await_all()

    def _pick(self, count):
        return self._draw.sample([hand for hand in self._crew.hands.values() if hand.rank], count)

    def _way(self):
        return "kill"


def _train_and_report(**options):
    signal.signal(signal.SIGUSR2, lambda *_: report(footprint=footprint.of_this_process()))
    trainee.train(**options)


def run_kills(transport, size, rounds, seed, samples):
    options = {"min_ranks": 1, "peer_timeout": 60, "transport": transport}
    with Crew(_train_and_report, size, **options) as crew:
        kills, spared = _Kills(crew, seed), crew.hands[0]
        for sample in range(1, samples + 1):
            for _ in range(1 + rounds // samples // 200):
                kills.strike()
            goal = max(rounds * sample // samples, kills._last_step(spared) + 10)
            while (step := kills._last_step(spared)) < goal:
                crew.wait("a step", lambda step=step: kills._last_step(spared) > step)
            spared.signal(signal.SIGUSR2)
            crew.wait("a footprint", lambda n=sample: len(spared.reported("footprint")) == n)
        for hand in crew.hands.values():
            hand.signal(signal.SIGKILL)
            hand.process.join()
        counters = {"rounds": trainee.check(crew.all), "kills": kills.faults}
        return counters, [spared.reported("footprint")]


def _judge(footprints):
    """It shows the rank that has grown most."""
    by_rank = [footprint.early_and_late(samples) for samples in footprints]
    for key in by_rank[0]:
        early, late = max((spans[key] for spans in by_rank), key=lambda span: span[1] - span[0])
        print(f"  {key}: {early:,} early, {late:,} late")
    for samples in footprints:
        footprint.assert_flat(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20_000, help="for each kind and transport")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--kinds", nargs="+", choices=[*_STAGES, "kills"], default=[*_STAGES, "kills"]
    )
    parser.add_argument("--transports", nargs="+", choices=["shm", "c10d"], default=["shm", "c10d"])
    parser.add_argument(
        "--delay", type=float, help="in ms, between two hosts. It needs `unshare -Urn`"
    )
    parser.add_argument("--samples", type=int, default=SAMPLES, help="under 4, only results count")
    args = parser.parse_args()
    # Torch's record of its last 2,000 collectives would look like a leak while it fills.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    hosts = None if args.delay is None else TwoHosts(args.delay / 1000)
    failures = 0
    for kind in (kind for kind in args.kinds if kind != "kills" or not hosts):
        for transport in ["auto"] if hosts else args.transports:
            print(f"{kind}, {args.ranks} ranks, {'two hosts' if hosts else transport}", flush=True)
            began, terms = time.monotonic(), (transport, args.ranks, args.rounds, args.seed)
            try:
                if kind == "kills":
                    counters, footprints = run_kills(*terms, args.samples)
                else:
                    counters, footprints = run_programs(kind, *terms, hosts, args.samples)
                print("  " + ", ".join(f"{count:,} {name}" for name, count in counters.items()))
                if args.samples >= 4:
                    _judge(footprints)
                print(f"  passed in {time.monotonic() - began:.0f} s", flush=True)
            except AssertionError as error:
                print(f"  FAILED. {error}", flush=True)
                failures += 1
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
