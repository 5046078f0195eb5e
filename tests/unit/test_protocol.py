"""The membership protocol's own code, in a simulation, over many interleavings.

Each rank has two threads, as generators: one runs transactions, and one regroups. A seeded
scheduler steps them, and kills, freezes, cuts off, wrongly suspects and replaces ranks in between.
"""

import collections
import random

import pytest

from bucketred._elastic import protocol, records
from bucketred._elastic.protocol import BLANK, Voter
from bucketred._elastic.records import GONE, LATE, SILENT, Generation, Member

TRANSACTIONS = 6
TURNS = 40_000


class Board:
    def __init__(self, first):
        self.history = [first]
        self._text, self.join_requests = (
            records.encode(first),
            collections.defaultdict(lambda: BLANK),
        )
        self._notes = collections.defaultdict(lambda: BLANK)

    def read(self, ranks):
        return self._text, [self._notes[rank] for rank in ranks]

    def read_join_requests(self, ranks):
        return [self.join_requests[rank] for rank in ranks]

    def swap_note(self, rank, expected, note):
        if self._notes[rank] == expected:
            self._notes[rank] = note

    def swap_generation(self, expected, generation):
        if self._text == expected:
            self._text = generation
            self.history.append(records.decode_generation(generation))


class Process:
    """`applied` has, for each transaction, the generation whose result it took."""

    def __init__(self, world, member, generation=None):
        self.world, self.me, self.applied = world, member, []
        self.voter = generation and Voter(member, generation)
        self.is_dead, self.frozen_until = False, 0
        self.threads = [self._work(), self._watch()]

    @property
    def is_done(self):
        return len(self.applied) == TRANSACTIONS

    def _watch(self):
        world = self.world
        while not (self.voter and self.voter.is_out):
            yield
            if self.voter and self.voter.generation.number in world.alarms:
                for _ in self.voter.regroup(world.board, world.has_waited):
                    yield
        self.is_dead = True

    def _work(self):
        world = self.world
        while not self.voter:
            world.board.join_requests[self.me.rank] = records.encode(self.me)
            yield
            if self.me.token in (newest := world.board.history[-1]).tokens:
                self.voter = Voter(self.me, newest)
            elif not any(each.applied and not each.is_dead for each in world.processes):
                self.is_dead = True
        voter = self.voter
        while not self.is_done:
            voter.welcomes = voter.committed if voter.committed % 2 else None
            used, number = voter.generation, voter.committed
            if not used.has_weights:
                break
            if not (yield from self._attempt(used, number)):
                world.alarms.add(used.number)
                while voter.generation is used:
                    yield
                if voter.is_out:
                    break
                if not voter.stands():
                    world.tally["undone"] += 1
                    continue
                world.tally["stood without its vote"] += 1
            assert self.me.token in world.held[used.number, number], "It has no such result."
            voter.commit()
            self.applied.append(used.number)
            assert len(self.applied) == voter.committed
        self.is_dead = not self.is_done or world.draw.random() < 0.5

    def _attempt(self, used, number):
        world, key = self.world, (used.number, number)
        world.entered[key].add(self.me.token)
        world.states[key] += [self.applied[:]] * (len(self.applied) == number)
        if not (yield from self._await_all(world.entered[key], used)):
            return False
        if len(self.applied) < number:
            self.applied = world.states[key][0][:]
            world.tally["joined"] += 1
        if not self.voter.hold(used.number):
            return False
        world.held[key].add(self.me.token)
        yield
        world.voted[key].add(self.me.token)
        return (yield from self._await_all(world.voted[key], used))

    def _await_all(self, tokens, used):
        """A rank may be told of a loss before or after it would have finished."""
        while True:
            yield
            is_over = self.voter.suspects() or used.number in self.world.alarms
            if is_over and self.world.draw.random() < 0.3:
                return False
            if tokens >= used.tokens:
                return True


class World:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        members = [Member(rank, rank, "") for rank in range(draw.randint(2, 5))]
        self.board = Board(first := Generation(0, 1, members))
        self.processes = [Process(self, member, first) for member in members]
        self.entered, self.held, self.voted = (collections.defaultdict(set) for _ in range(3))
        self.states = collections.defaultdict(list)
        self.alarms, self.cuts, self.tally = set(), set(), collections.Counter()
        self.turn, self._faults = 0, sorted(draw.sample(range(400), draw.randint(1, 6)))

    def has_waited(self, cause):
        """Timers promise nothing."""
        return self.draw.random() < (0.002 if cause == LATE else 0.2)

    def run(self):
        draw = self.draw
        for self.turn in range(TURNS):
            alive = [each for each in self.processes if not each.is_dead]
            if all(each.is_done or not each.voter for each in alive):
                return
            if self._faults and self._faults[0] <= self.turn:
                self._faults.pop(0)
                self._strike(draw.choice(alive), alive)
            process = draw.choice(alive)
            if process.frozen_until <= self.turn and not process.is_dead:
                next(draw.choice(process.threads), None)
                self._detect(process, draw.choice(self.processes))
        raise AssertionError("The ranks never finished.")

    def _strike(self, process, alive):
        draw, kind = self.draw, self.draw.choice(["kill", "freeze", "cut", "cut", "replace"])
        if kind == "kill":
            process.is_dead = True
        elif kind == "freeze":
            process.frozen_until = self.turn + draw.randrange(600)
        elif kind == "cut":  # Perhaps one way only.
            side = draw.sample(alive, draw.randint(1, len(alive)))
            pairs = [(a, b) for a in side for b in alive if b not in side]
            self.cuts.update(pairs, [pair[::-1] for pair in pairs if draw.random() < 0.8])
        member = Member(process.me.rank, len(self.processes), "")
        self.processes += [Process(self, member)] * (draw.random() < 0.7)

    def _detect(self, process, other):
        if process.voter and other is not process and self.draw.random() < 0.3:
            if other.is_dead:
                process.voter.suspect(other.me.token, GONE)
            elif other.frozen_until > self.turn + 100 or (process, other) in self.cuts:
                process.voter.suspect(other.me.token, SILENT)

    def check(self):
        history = self.board.history
        assert [each.number for each in history] == list(range(len(history)))
        # Also those that have died or were evicted since.
        longest = max((each.applied for each in self.processes), key=len)
        for process in self.processes:
            assert process.applied == longest[: len(process.applied)], "The ranks have diverged."
        for each in history:
            assert len(set(each.ranks)) == len(each.ranks) > 0
        self.tally["regroups"] += len(history) - 1
        self.tally["finished"] += len(longest) == TRANSACTIONS


def simulate(seeds):
    tally = collections.Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
            world.check()
        except AssertionError as error:
            raise AssertionError(f"Seed {seed}: {error}") from error
        tally += world.tally
    return tally


def test_ranks_never_diverge_and_always_finish():
    tally = simulate(range(1500))
    assert all(tally[name] > 50 for name in ("undone", "stood without its vote", "joined")), tally
    assert tally["finished"] > 1000, tally


def test_the_simulation_notices_a_rank_that_votes_after_its_note(monkeypatch):
    def hold(self, generation):
        self.held = self.committed + 1
        return True

    monkeypatch.setattr(Voter, "hold", hold)
    with pytest.raises(AssertionError, match="Seed"):
        simulate(range(1500))


def test_the_simulation_notices_a_store_without_compare_and_set(monkeypatch):
    swap = Board.swap_generation
    monkeypatch.setattr(Board, "swap_generation", lambda self, _, new: swap(self, self._text, new))
    with pytest.raises(AssertionError, match="Seed"):
        simulate(range(1500))


@pytest.mark.parametrize(
    ("suspects", "out"),
    [
        ({0: {1: SILENT, 2: SILENT, 3: SILENT}, 1: {}, 2: {}, 3: {}}, [0]),
        ({0: {1: GONE, 2: GONE}, 1: {}, 2: {}}, [1, 2]),
        ({0: {1: GONE, 2: GONE}, 1: {0: GONE}, 2: {0: GONE}}, [0]),
        ({0: {}, 1: {0: LATE}}, [0]),
        ({0: {1: SILENT}, 1: {0: SILENT}, 2: {}}, [1]),
    ],
)
def test_a_dispute_costs_as_few_ranks_as_it_can(suspects, out):
    notes = {
        rank: records.Note(0, rank, 0, {str(r): cause for r, cause in theirs.items()}, None)
        for rank, theirs in suspects.items()
    }
    assert sorted(map(int, protocol._settle_disputes(notes, set()))) == out


def test_a_first_charge_of_silence_waits_for_the_others_timers():
    old = Generation(0, 1, [Member(rank, rank, "") for rank in range(3)])
    notes = {r: records.Note(0, r, 0, {"2": SILENT} if r == 0 else {}, None) for r in range(3)}
    assert protocol._propose(old, notes, notes[1], lambda cause: cause == GONE) is None
    assert protocol._propose(old, notes, notes[1], lambda cause: True).ranks == [0, 1]


if __name__ == "__main__":
    print(dict(simulate(range(20_000))))
