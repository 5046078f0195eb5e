"""All that the reducer raises."""


class Error(RuntimeError):
    """The base of bucketred's errors, and a call that it cannot serve."""

    __module__ = "bucketred"


class MismatchError(Error):
    """The ranks disagree, so no mean exists. Every rank raises it, and the step is void."""

    __module__ = "bucketred"


class StepAborted(Error):
    """Another rank voided this step. All gradients are cleared, and the next step works."""

    __module__ = "bucketred"


class PeerLost(Error):
    """A rank died or did not come in time. The group's wrappers reduce no more."""

    __module__ = "bucketred"
