"""Membership's part in the end of a round."""

from collections.abc import Callable

from bucketred._elastic.catch_up import CatchUp
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer, reducers_of


class MembershipListener(Listener):
    """Reports lost and joined ranks to the user, and lets a rank that is behind catch up."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[list[int], list[int]], object]] = []

    def on_connect(self, reducer: Reducer) -> None:
        self._catch_up = CatchUp.of(reducer.group)

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        if reducer.settings.min_ranks:
            reducer.group.membership.check_is_inside("train")
            announce_ranks(reducer.group)
        self._catch_up.after_round(reducer, is_void)


def announce_ranks(group: ReducerGroup) -> None:
    """Runs the callbacks of the group's wrappers if its ranks have changed."""
    lost, joined = group.membership.take_change()
    for reducer in reducers_of(group) if lost or joined else ():
        for callback in list(reducer.listener(MembershipListener).callbacks):
            callback(list(lost), list(joined))
