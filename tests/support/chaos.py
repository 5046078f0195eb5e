"""Seeded faults on a real job, checked against plain autograd. `make chaos` runs 500 of them."""

import argparse
import collections
import random
import signal
import time

from support import faults, trainee
from support.crew import Crew
from support.network import STORE, Network

PEER_TIMEOUT = 1.0

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


class Chaos:
    """Each `strike` is one or two faults, and the way back to all ranks."""

    def __init__(self, crew, seed, network=None):
        self._crew, self._draw, self._network = crew, random.Random(seed), network
        self.tally = collections.Counter()
        self._struck = set()
        self._await_all()

    @property
    def faults(self):
        return sum(count for name, count in self.tally.items() if not name.startswith("("))

    def strike(self):
        kinds = [self._anywhere, self._at_a_moment, self._two_at_once, self._in_regroup]
        kinds += [self._at_a_moment, self._in_hand_over, self._briefly]
        if self._network:
            kinds += [self._partition] * len(kinds)
        self._draw.choice(kinds)()
        self._await_all()

    def _pick(self, count):
        return self._draw.sample(list(self._crew.hands.values()), count)

    def _way(self):
        return self._draw.choice(["kill", "kill", "freeze"])

    def _signal(self, hand, name):
        way = self._way()
        self._struck.add(hand)
        hand.signal(_SIGNALS[way])
        self.tally[f"{way} {name}"] += 1

    def _arm(self, hand, moment):
        self._struck.add(hand)
        way = self._way()
        hand.orders.send((moment, _SIGNALS[way]))
        return way

    def _anywhere(self):
        time.sleep(self._draw.uniform(0, 0.02))
        self._signal(hand := self._pick(1)[0], "at a random time")
        self._await_out([hand])

    def _at_a_moment(self):
        hand, moment = self._pick(1)[0], self._draw.choice(faults.IN_ROUND)
        self.tally[f"{self._arm(hand, moment)} at {moment}"] += 1
        self._await_out([hand])

    def _two_at_once(self):
        for hand in (hands := self._pick(2)):
            self._signal(hand, "one of two at once")
        self._await_out(hands)

    def _in_regroup(self):
        first, second = self._pick(2)
        self._with_second(first, second, self._draw.choice(faults.IN_REGROUP))

    def _in_hand_over(self):
        """The lowest rank that is left hands over."""
        first = self._pick(1)[0]
        source = self._crew.hands[min(set(self._crew.hands) - {first.rank})]
        self._with_second(first, source, "hand_over")

    def _with_second(self, first, second, moment):
        way, step = self._arm(second, moment), self._last_step(second)
        self._crew.wait(
            "the order to be read",
            lambda: self._last_step(second) > step + 1 or not second.is_alive,
        )
        self._signal(first, "at a random time")
        self._await_out([first])
        if moment == "hand_over":
            self._crew.replace(first.rank)
            self._crew.wait(
                "the hand-over", lambda: second.reported("fault") or not second.is_alive
            )
        if second.reported("fault"):
            self.tally[f"{way} at {moment}"] += 1
            self._await_out([second])
        else:  # Another rank has proposed first.
            second.orders.send((None, None))
            step = self._last_step(second)
            self._crew.wait(
                "the order to be read",
                lambda: self._last_step(second) > step + 1 or not second.is_alive,
            )

    def _briefly(self):
        hand = self._pick(1)[0]
        hand.signal(signal.SIGSTOP)
        time.sleep(self._draw.uniform(0, PEER_TIMEOUT / 4))
        hand.signal(signal.SIGCONT)
        self.tally["freeze for less than peer_timeout"] += 1

    def _partition(self):
        size = self._crew.size
        side = self._pick(self._draw.randint(1, size // 2))
        ranks = [hand.rank for hand in side]
        others = [rank for rank in range(size) if rank not in ranks]
        kind = self._draw.choice(["with the store", "without the store", "of one pair"])
        others = {"without the store": [*others, STORE], "of one pair": others[:1]}.get(
            kind, others
        )
        ranks = ranks[:1] if kind == "of one pair" else ranks
        self._struck.update(self._crew.hands.values())
        self._network.cut(ranks, others)
        self.tally[f"partition {kind}"] += 1

        def is_decided():
            left = {hand.rank for hand in self._crew.hands.values() if hand.is_alive}
            return not (left & set(ranks) and (left | {STORE}) & set(others) - {STORE})

        self._crew.wait("one side to raise", is_decided)
        self._network.mend(ranks, others)

    def _await_out(self, hands):
        """Until the others have taken a step without them. A sleeper then wakes, and must raise."""
        crew, ranks = self._crew, {hand.rank for hand in hands}
        crew.wait("the faults", lambda: all(h.is_frozen or not h.is_alive for h in hands))
        step = max(map(self._last_step, crew.all[-4 * crew.size :] + list(crew.hands.values())))

        def has_gone_on():
            lasts = [self._last(hand) for hand in crew.hands.values()]
            return any(f["step"] > step and not ranks & set(f["ranks"]) for f in lasts)

        crew.wait(f"a step without {ranks}", has_gone_on)
        for hand in hands:
            if hand.is_alive:
                hand.signal(signal.SIGCONT)
                assert crew.error(hand).startswith("PeerLost: The others have gone on"), hand.log()
                self.tally["(sleepers that woke and raised)"] += 1

    def _await_all(self):
        crew = self._crew
        step = max(map(self._last_step, crew.hands.values()))

        def has_all():
            for hand in [hand for hand in crew.hands.values() if not hand.is_alive]:
                errors = hand.reported("raised")
                assert all(error.startswith("PeerLost") for error in errors), hand.log()
                code = hand.process.exitcode
                assert errors or code == -signal.SIGKILL, f"Exit code {code}. {hand.log()}"
                self.tally["(lost without a fault)"] += hand not in self._struck
                crew.replace(hand.rank)
            for hand in [hand for hand in crew.hands.values() if hand.is_frozen]:
                self._await_out([hand])
            lasts = [self._last(hand) for hand in crew.hands.values()]
            return all(f["step"] > step + 2 and len(f["ranks"]) == crew.size for f in lasts)

        crew.wait("all ranks to train", has_all)
        self._struck.clear()

    @staticmethod
    def _last(hand):
        return next((f for f in reversed(hand.reports) if "step" in f), {"step": -1, "ranks": []})

    def _last_step(self, hand):
        return self._last(hand)["step"]


def run(seed, count, size, transport, network=None):
    """Returns the tally of faults, and of the steps that were checked."""
    options = {"min_ranks": 1, "peer_timeout": PEER_TIMEOUT, "transport": transport}
    with Crew(trainee.train, size, network, **options) as crew:
        chaos = Chaos(crew, seed, network)
        while chaos.faults < count:
            chaos.strike()
        for hand in crew.hands.values():
            hand.signal(signal.SIGKILL)
            hand.process.join()
        chaos.tally["(steps checked)"] = trainee.check(crew.all)
    return chaos.tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--transports", nargs="+", default=["shm", "c10d", "namespaces"])
    args = parser.parse_args()
    network = Network() if "namespaces" in args.transports else None
    jobs = [(size, transport) for transport in args.transports for size in args.ranks]
    total = collections.Counter()
    for number, (size, transport) in enumerate(jobs):
        count, is_cut = -(-args.faults // len(jobs)), transport == "namespaces"
        began = time.monotonic()
        tally = run(
            f"{args.seed}/{number}",
            count,
            size,
            "c10d" if is_cut else transport,
            network if is_cut else None,
        )
        print(f"{size} ranks, {transport}: passed in {time.monotonic() - began:.0f} s", flush=True)
        total.update(tally)
    for name, count in sorted(total.items()):
        print(f"{count:7} {name}")
    print(f"{sum(n for name, n in total.items() if name[0] != '('):7} faults in all")


if __name__ == "__main__":
    main()
