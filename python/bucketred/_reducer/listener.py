"""The events of a reducer, to which sharding, membership and diagnostics subscribe."""

from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

if TYPE_CHECKING:
    from bucketred._reducer.reducer import Reducer


class Listener:
    """Overrides the events that it needs. A reducer calls its listeners in the order in which they
    subscribed, and an error in one keeps the event from the rest.

    The user's thread and autograd's call it, never at once. The reducer owns it, so it must hold no
    strong reference to the reducer: a cycle would keep the communicators alive.
    """

    def shared_settings(self) -> dict[str, object]:
        """Those that all ranks must have, as they connect. All raise its `ValueError`."""
        return {}

    def on_connect(self, reducer: "Reducer") -> None:
        """The reducer has joined the other ranks."""

    def on_no_sync_change(self, reducer: "Reducer") -> None:
        """`reducer.no_sync` has a new value."""

    def on_forward_begin(self, reducer: "Reducer") -> None:
        """Before the module's forward, with or without gradients."""

    def on_forward_end(self, reducer: "Reducer") -> None:
        """After a forward that has not raised."""

    def on_scan(self, reducer: "Reducer") -> None:
        """The module's tensors are about to be listed. It must not call the native group."""

    def on_roster_change(self, reducer: "Reducer") -> None:
        """The ranks have agreed on other parameters. The end of that round or sync follows."""

    def on_values_synced(self, reducer: "Reducer") -> None:
        """All ranks have taken one rank's weights, as at the end of `join()`."""

    def on_comm_hook_begin(self, reducer: "Reducer") -> None:
        """The user's comm hook is about to run. `on_round_end` follows it."""

    def on_comm_hook_end(self, reducer: "Reducer", results: list[torch.Tensor]) -> None:
        """The comm hook has returned the new value of each bucket."""

    def defer_comm_hook_error(self, reducer: "Reducer", error: Exception) -> bool:
        """Returns true if this listener will raise the error itself, in `on_round_end`."""
        return False

    def on_round_end(self, reducer: "Reducer", is_void: bool) -> None:
        """All ranks are here together, and the group is idle, so it may be collective."""

    def on_gradients_cleared(self, reducer: "Reducer") -> None:
        """The step is void. This may come inside a round, so it must not call the native group."""

    def on_step_begin(self, reducer: "Reducer", optimizer: Optimizer, has_closure: bool) -> None:
        """Any optimizer of the process is about to step. An error keeps it from doing so."""

    def on_step_end(self, reducer: "Reducer", optimizer: Optimizer, has_closure: bool) -> None:
        """That step has finished."""

    def on_sharded_step(self, reducer: "Reducer") -> None:
        """All ranks are about to update their slices of the weights. It may be collective."""


EVENTS = [method for name, method in vars(Listener).items() if name.startswith("on_")]
