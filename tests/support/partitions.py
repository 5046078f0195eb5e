"""Three partitions of four ranks, one after another. It runs under `network.isolated()`."""

from support import trainee
from support.chaos import PEER_TIMEOUT
from support.crew import Crew
from support.network import STORE, Network


def trains_among(crew):
    """Waits until the ranks that are alive train on their own, and returns them."""

    def alive():
        return [rank for rank, hand in sorted(crew.hands.items()) if hand.is_alive]

    def has_settled():
        ranks = alive()
        return all(crew.hands[rank].reported("ranks")[-3:] == [ranks] * 3 for rank in ranks)

    crew.wait("the ranks to train", has_settled)
    return alive()


def partition(crew, network, side, others, losses):
    """Returns the ranks that go on, and the errors of the rest."""
    assert trains_among(crew) == [0, 1, 2, 3]
    network.cut(side, others)
    crew.wait("a side to raise", lambda: sum(not h.is_alive for h in crew.hands.values()) >= losses)
    going_on = trains_among(crew)
    errors = [crew.error(hand) for hand in crew.hands.values() if hand.rank not in going_on]
    network.mend(side, others)
    for rank in {0, 1, 2, 3} - set(going_on):
        crew.replace(rank)
    return going_on, errors


def main():
    network = Network()
    options = {"min_ranks": 1, "peer_timeout": PEER_TIMEOUT, "transport": "c10d"}
    with Crew(trainee.train, 4, network, **options) as crew:
        # Either half has enough ranks, and both reach the store.
        going_on, errors = partition(crew, network, [0, 1], [2, 3], losses=2)
        assert going_on in ([0, 1], [2, 3]), going_on
        assert all("The others have gone on without" in error for error in errors), errors

        going_on, errors = partition(crew, network, [0], [1, 2, 3], losses=1)
        assert going_on == [1, 2, 3], going_on

        # The store decides, and not the majority.
        going_on, errors = partition(crew, network, [0, 1, 2], [3, STORE], losses=3)
        assert going_on == [3], going_on
        assert all("PeerLost" in error and "the store" in error for error in errors), errors

        assert trains_among(crew) == [0, 1, 2, 3]
        for hand in crew.hands.values():
            hand.process.kill()
            hand.process.join()
        print(trainee.check(crew.all), "steps checked")


if __name__ == "__main__":
    main()
