"""All that the reducer raises."""


class Error(RuntimeError):
    """The base of bucketred's errors, and a call that it cannot serve."""


class MismatchError(Error):
    """The ranks disagree, so no mean exists. Every rank raises it, and the step is void."""


class StepAborted(Error):
    """Another rank voided this step. All gradients are cleared, and the next step works."""


class PeerLost(Error):
    """A rank died or did not come in time. The group's wrappers reduce no more."""


for _kind in (Error, MismatchError, StepAborted, PeerLost):
    _kind.__module__ = "bucketred"  # As tracebacks and pickles name them.
